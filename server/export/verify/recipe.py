"""Finds out where a model's inputs hold ids, and so how to make up requests that it takes.

It changes one column of the example at a time, and watches the ids that the graph computes. A wrong guess can only
make the made-up traffic less like real traffic: no answer depends on a recipe.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from ...bundle.recipe import Constant, Cut, FreeSize, IdField, Recipe, as_columns, count_columns, from_columns
from ...errors import ColdrowError
from ...models.loaded_model import LoadedModel
from ...runtime.rounds import ComputedBags
from ...workload.dense_inputs import DenseMaker
from ...workload.ids import TraceCounts
from ..capture.samples import Samples

T = TypeVar("T")
_PROBED_SAMPLES = 8
_MOST_PROBED_COLUMNS = 2048  # The columns of a wider input are changed all at once.
_TRIED_SAMPLES = (2, 7)


class _Place(NamedTuple):
    """Columns of a dense input, or all the ids of a feature."""

    input: str
    first: int = 0
    width: int = 1
    is_feature: bool = False


class _Effect(NamedTuple):
    """What a place does to the lookups. `shifts` has the first round's whose ids are its values plus a constant."""

    lookups: tuple[str, ...]
    shifts: tuple[tuple[str, int], ...]


def needs_recipe(model: LoadedModel) -> bool:
    """Without one, made-up requests have random features, and dense inputs with a batch axis and fixed sizes."""
    shapes = [spec.shape for spec in model.dense_spec.inputs] if model.dense_spec else []
    return any(f.computed for f in model.manifest.features) or any(s[:1] != [-1] or min(s) < -1 for s in shapes)


class RecipeFinder:
    def __init__(self, model: LoadedModel, example: Samples) -> None:
        assert model.dense_spec and model.pipeline.scorer
        self._model, self._scorer, self._whole_example = model, model.pipeline.scorer, example
        self._example = example.tiled(min(example.size, _PROBED_SAMPLES))
        self._inputs = {spec.name: (np.dtype(spec.dtype), spec.shape) for spec in model.dense_spec.inputs}
        self._tables = {embedding.feature: embedding.table for embedding in model.manifest.embeddings}
        rows = {table.name: max(1, table.rows) for table in model.manifest.tables}
        self._rows = {feature: rows[table] for feature, table in self._tables.items()}
        self._cuts = [
            Cut(input=name, kind=bounds.kind, values=bounds.values)
            for name, bounds in example.boundaries.items()
            if name in self._inputs and bounds.values in self._inputs
        ]
        has_batch_axis = example.sparse or any(shape[:1] == [-1] for _, shape in self._inputs.values())
        self._samples = example.size if has_batch_axis or not self._cuts else max(1, self._bags(self._cuts[0]))

    def ids_a_sample(self) -> dict[str, float]:
        """Returns the mean number of ids that each computed feature has for one of the example's samples."""
        rounds = self._rounds(self._whole_example) or []
        return {name: bags.ids.size / self._samples for found in rounds for name, bags in found.items()}

    def recipe(self) -> Recipe | None:
        """Returns a recipe whose requests the model has taken, or None."""
        places, read = list(self._whole_places()), self._scorer.part.id_sources()
        effects = {place: effect for place in places if place.input in read and (effect := self._effect(place))}
        fields = self._fields(effects)
        taken = {(f.input, column) for f in fields for column in range(f.first_column, f.span.stop)}
        others = [place for place in places if not place.is_feature and (place.input, place.first) not in taken]
        for constants in self._constants(others):
            for sizes in (self._free_sizes(all_grow=False), self._free_sizes(all_grow=True)):
                recipe = Recipe(fields=fields, constants=constants, cuts=self._cuts, free_sizes=sizes)
                if self._is_followed(recipe):
                    return recipe
        return None

    def _whole_places(self) -> Iterator[_Place]:
        """Yields the places that hold only whole numbers in the example, in the order of the example."""
        yield from (_Place(name, is_feature=True) for name, bags in self._example.sparse.items() if len(bags.values))
        for name in self._example.dense:
            if name in self._inputs and all(name != cut.input for cut in self._cuts):
                if not (columns := count_columns(self._inputs[name][1])):
                    continue
                matrix = as_columns(self._whole_example.dense[name], self._inputs[name][1])
                is_whole = (np.isfinite(matrix) & (matrix == np.rint(matrix))).all(axis=0)
                if columns <= _MOST_PROBED_COLUMNS:
                    yield from (_Place(name, int(column)) for column in np.flatnonzero(is_whole))
                elif is_whole.all():
                    yield _Place(name, 0, columns)

    def _effect(self, place: _Place) -> _Effect | None:
        """Returns None for a place that changes no id, or that changes the number of ids, as a length does."""
        if self._values(place).dtype == bool:
            return None
        largest = int(self._values(place).max(initial=1))
        for value in dict.fromkeys((1, max(1, largest - 1), 0)):
            before, after = (self._rounds(self._with({place: value + step})) for step in (0, 1))
            changed = [
                [(name, bags.ids, new[name].ids) for name, bags in old.items() if not bags.equals(new[name])]
                for old, new in zip(before or [], after or [], strict=False)
            ]
            if not (earliest := next(filter(None, changed), None)):
                continue
            if any(old.shape != new.shape for _, old, new in earliest):
                return None
            moved = [(name, np.unique(old[old != new]), np.unique(new[old != new])) for name, old, new in earliest]
            shifts = [(name, int(a[0]) - value) for name, a, b in moved if len(a) == len(b) == 1 and a[0] + 1 == b[0]]
            return _Effect(tuple(name for found in changed for name, *_ in found), tuple(shifts))
        return None

    def _fields(self, effects: Mapping[_Place, _Effect]) -> list[IdField]:
        joined = _joined(effects)
        ranges = {place: self._guessed_range(place, effect, effects.values()) for place, effect in joined.items()}
        ends = [{place: ids[end] for place, ids in ranges.items()} for end in (0, -1)]
        are_right = all(self._takes(self._with(values)) for values in ends)
        fields = []
        for place, effect in joined.items():
            ids = ranges[place] if are_right else self._taken_range(place, ranges[place])
            if not effect.shifts and len({self._key(place, value) for value in (*ids[-2:], ids[len(ids) // 2])}) < 2:
                continue  # All large values mean the same, as those of a length do.
            beyond = 2 * ids.stop + 1
            fields.append(
                IdField(
                    name=self._name(place),
                    input=place.input,
                    first_column=place.first,
                    columns=place.width,
                    is_feature=place.is_feature,
                    first_id=ids.start,
                    id_limit=ids.stop,
                    takes_any_id=beyond < self._most(place) and self._takes(self._with({place: beyond})),
                    lookups=list(effect.lookups),
                )
            )
        return fields

    def _guessed_range(self, place: _Place, effect: _Effect, others: Iterable[_Effect]) -> range:
        """Where fields share a table at different shifts, each ends where the next one starts."""
        starts = {shift for other in others for shift in other.shifts}
        ends = [
            min([self._rows[name], *(start for other, start in starts if other == name and start > shift)]) - shift
            for name, shift in effect.shifts
        ]
        first = max([0, *(-shift for _, shift in effect.shifts)])
        return range(first, max(first + 1, min(*ends or [self._rows[effect.lookups[0]]], self._most(place))))

    def _taken_range(self, place: _Place, guess: range) -> range:
        """Narrows a range down to the values that the model takes, as a smaller table in the dense part may require."""
        known = min(max(int(self._values(place).max(initial=0)), guess[0]), guess[-1])

        def last_taken(wanted: int) -> int:
            taken, refused = known, wanted
            if self._takes(self._with({place: wanted})):
                return wanted
            while abs(refused - taken) > 1:
                middle = (taken + refused) // 2
                taken, refused = (middle, refused) if self._takes(self._with({place: middle})) else (taken, middle)
            return taken

        return range(last_taken(guess[0]), last_taken(guess[-1]) + 1)

    def _constants(self, places: list[_Place]) -> Iterator[list[Constant]]:
        """Yields choices, the best first. Numbers that could be lengths keep their mean. No other value is kept."""
        longest = max((size for array in self._example.dense.values() for size in array.shape[1:]), default=1)
        usual = {}
        for place in places:
            values = self._values(place)
            is_length = values.size and values.min() >= 0 and 1 < values.max() <= longest
            usual[place] = int(np.ceil(values.mean(dtype=float))) if is_length else 1
        yield _as_constants(usual)
        chosen: dict[_Place, int] = {}
        for place in places:
            taken = (value for value in (usual[place], 1, 0) if self._takes(self._with(chosen | {place: value})))
            chosen[place] = next(taken, 0)
        yield _as_constants(chosen)
        yield _as_constants(dict.fromkeys(places, 0))

    def _free_sizes(self, all_grow: bool) -> list[FreeSize]:
        """Flat ids grow with the batch. With `all_grow`, so does the last axis of any input without a batch axis."""
        example, sizes = self._whole_example, {}
        flat = {len(example.dense[cut.values]) for cut in self._cuts if self._inputs[cut.input][1][0] < 0}
        for name, (_, shape) in self._inputs.items():
            for axis, (number, size) in enumerate(zip(shape, example.dense[name].shape, strict=True)):
                if number < -1:
                    is_flat = (axis == 0 and size in flat) or (all_grow and shape[0] != -1 and axis == len(shape) - 1)
                    sizes[number] = FreeSize(
                        number=number,
                        fixed=0 if is_flat else size,
                        per_sample=size / self._samples * is_flat,
                        feature=None if axis else example.by_id.get(name),
                    )
        for cut in self._cuts:
            if (number := self._inputs[cut.input][1][0]) < -1:
                per_sample = self._bags(cut) / self._samples
                sizes[number] = FreeSize(number=number, fixed=int(cut.kind == "edges"), per_sample=per_sample)
        return list(sizes.values())

    def _is_followed(self, recipe: Recipe) -> bool:
        maker, random = DenseMaker(recipe, self._inputs, self._tables, TraceCounts()), np.random.default_rng(0)
        for samples in _TRIED_SAMPLES:
            sparse = self._example.tiled(samples).sparse
            dense = maker.make(samples, {name: len(bags.values) for name, bags in sparse.items()}, {}, random)
            if not self._takes(Samples(samples, dense, sparse)):
                return False
        return True

    def _bags(self, cut: Cut) -> int:
        return len(self._whole_example.dense[cut.input]) - (cut.kind == "edges")

    def _name(self, place: _Place) -> str:
        if place.is_feature or place.width == count_columns(self._inputs[place.input][1]):
            return place.input
        return f"{place.input}[{place.first}{f':{place.first + place.width}' if place.width > 1 else ''}]"

    def _most(self, place: _Place) -> int:
        """Returns the number of ids that the place's type can tell apart."""
        dtype = self._values(place).dtype
        return 2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else min(2**62, np.iinfo(dtype).max + 1)

    def _values(self, place: _Place) -> np.ndarray:
        if place.is_feature:
            return self._example.sparse[place.input].values
        matrix = as_columns(self._example.dense[place.input], self._inputs[place.input][1])
        return matrix[:, place.first : place.first + place.width]

    def _with(self, values: Mapping[_Place, int]) -> Samples:
        """Returns the example with one value throughout each of the places."""
        dense, sparse = dict(self._example.dense), dict(self._example.sparse)
        for (name, first, count, is_feature), value in values.items():
            if is_feature:
                sparse[name] = sparse[name]._replace(values=np.full(len(sparse[name].values), value))
            else:
                matrix = as_columns(dense[name], shape := self._inputs[name][1]).copy()
                matrix[:, first : first + count] = np.array(value)
                dense[name] = from_columns(matrix, shape, dense[name].shape)
        return dataclasses.replace(self._example, dense=dense, sparse=sparse)

    def _key(self, place: _Place, value: int) -> bytes:
        rounds = self._rounds(self._with({place: value})) or []
        return b"".join(bags.ids.tobytes() for found in rounds for bags in found.values())

    def _rounds(self, samples: Samples) -> list[dict[str, ComputedBags]] | None:
        try:
            return self._scorer.computed_ids(self._model.check("predict", samples.inputs()))
        except ColdrowError:
            return None

    def _takes(self, samples: Samples) -> bool:
        try:
            self._model.run([self._model.check("predict", samples.inputs())])
        except ColdrowError:
            return False
        return True


def _joined(by_place: Mapping[_Place, T]) -> dict[_Place, T]:
    """Joins neighbouring columns that have the same value."""
    joined: dict[_Place, T] = {}
    last = None
    for place, value in by_place.items():
        if last and (last.input, last.first + last.width, joined[last]) == (place.input, place.first, value):
            del joined[last]
            place = last._replace(width=last.width + place.width)
        joined[last := place] = value
    return joined


def _as_constants(values: Mapping[_Place, int]) -> list[Constant]:
    return [Constant(input=p.input, first_column=p.first, columns=p.width, value=v) for p, v in _joined(values).items()]
