"""Makes the dense inputs of requests by a bundle's recipe, with ids that are drawn or come from a trace."""

import math
import zlib
from collections.abc import Collection, Mapping

import numpy as np

from ..bundle.recipe import DenseInputs, FreeSize, IdField, Recipe
from ..errors import InvalidArgumentError, quoted
from .ids import Bags, Block, IdSampler, TraceCounts, fold_ids

_PADDING_ID = 0


class DenseMaker:
    """`tables` maps each computed feature to its table. Fields of one table agree on which ids are popular."""

    def __init__(
        self,
        recipe: Recipe,
        inputs: Mapping[str, tuple[np.dtype, list[int]]],
        tables: Mapping[str, str],
        counts: TraceCounts,
        zipf: float = 0,
        bag_lengths: Mapping[str, float] | None = None,
        shared: Collection[str] = (),
    ) -> None:
        self._dense = DenseInputs(_with_lengths(recipe, inputs, bag_lengths or {}), inputs)
        self._shared, self.fields = shared, self._dense.fields
        self._counts = counts
        for name in shared:
            if name in inputs and inputs[name][1][:1] != [-1]:
                raise InvalidArgumentError(f"--shared names {quoted(name)}, which has no batch axis. Leave it out.")
        keys = [zlib.crc32(tables.get(field.lookups[0], "").encode()) for field in self.fields]
        self._first_ids = np.array([field.least_drawn_id for field in self.fields], np.int64)
        self._sampler = IdSampler([field.id_limit - field.least_drawn_id for field in self.fields], zipf, keys)

    def count_values(self, samples: int, id_counts: Mapping[str, int]) -> int:
        return sum(map(math.prod, self._dense.shapes(self._dense.recipe.sizes(samples, id_counts)).values()))

    def make(
        self, samples: int, id_counts: Mapping[str, int], traced: Block, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """`id_counts` has the request's count of ids for each feature, and `traced` its bags for some fields."""
        sizes, bag_lengths = self._dense.recipe.sizes(samples, id_counts), {}
        for field in reversed(self.fields) if traced else ():
            if field.name in traced and self._is_flat(field):  # The trace's bags are sent as long as they are.
                sizes[self._dense.inputs[field.input][1][0]] = len(traced[field.name].values)
                bag_lengths[field.input] = traced[field.name].lengths
        shapes = self._dense.shapes(sizes)
        for name in shapes.keys() & self._shared:
            shapes[name][0] = 1
        counts = self._dense.id_counts(shapes)
        fields = np.repeat(np.arange(len(counts)), counts)
        drawn = self._sampler.draw(fields, rng) + self._first_ids[fields]
        ids = np.split(drawn, np.cumsum(counts, dtype=np.int64))[:-1]
        for number, field in enumerate(self.fields) if traced else ():
            if field.name in traced:
                ids[number] = self._fitted(field, traced[field.name], shapes[field.input], counts[number])
        return self._dense.make(shapes, ids, lambda shape: rng.random(shape, np.float32), bag_lengths)

    def _is_flat(self, field: IdField) -> bool:
        shape, cuts = self._dense.inputs[field.input][1], self._dense.recipe.cuts
        return len(shape) == 1 and shape[0] < -1 and any(cut.values == field.input for cut in cuts)

    def _fitted(self, field: IdField, bags: Bags, shape: list[int], count: int) -> np.ndarray:
        """Returns `count` ids. Where each sample has its own places, its bag is cut or padded to them."""
        values, lengths = bags
        self._counts.ids += len(values)
        if not field.takes_any_id:
            below = int(np.count_nonzero(values == -1))  # A plain table has no id for "no row".
            values, folded = fold_ids(np.where(values == -1, 0, values), field.id_limit)
            values = np.maximum(values, field.first_id)
            self._counts.folded_ids += folded + below
        padding = max(_PADDING_ID, field.first_id)
        if self._dense.inputs[field.input][1][:1] != [-1]:
            return np.resize(values, count) if len(values) else np.full(count, padding)
        lengths, places = lengths[: shape[0]], np.arange(count // shape[0])
        self._counts.cut_bags += int(np.count_nonzero(lengths > len(places)))
        ids, is_filled = np.full((shape[0], len(places)), padding), places < lengths[:, None]
        ids[is_filled] = values[((lengths.cumsum() - lengths)[:, None] + places)[is_filled]]
        return ids


def _with_lengths(
    recipe: Recipe, inputs: Mapping[str, tuple[np.dtype, list[int]]], lengths: Mapping[str, float]
) -> Recipe:
    """A field's bag length sets the last free size of its input. A length by name goes before the one for all."""
    sizes = {size.number: size for size in recipe.free_sizes}
    for field in sorted(recipe.fields, key=lambda field: field.name in lengths):
        if field.is_feature or (length := lengths.get(field.name, lengths.get(""))) is None:
            continue
        if not 0 <= length < 2**31:
            raise InvalidArgumentError(f"{quoted(field.name)} cannot have {length:g} ids in a sample.")
        if free := [size for size in inputs[field.input][1] if size < -1 and not sizes[size].feature]:
            is_flat = sizes[free[-1]].per_sample > 0
            sizes[free[-1]] = FreeSize(
                number=free[-1], fixed=0 if is_flat else round(length), per_sample=float(length * is_flat)
            )
        elif field.name in lengths and length != field.columns:
            raise InvalidArgumentError(
                f"--bag-length names {quoted(field.name)}, which always has {field.columns} id(s). Leave it out."
            )
    return recipe.model_copy(update={"free_sizes": list(sizes.values())})
