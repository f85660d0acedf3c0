"""Export makes up batches from the user's example, to trace the model with and to check the bundle on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import torch

from ...wire.inputs import Inputs, gather_inputs

# torch.export treats sizes of 0 and 1 as constants, so the example is repeated to this many samples.
TRACE_SAMPLES = 11
Kind = Literal["offsets", "edges", "lengths"]


class Jagged(NamedTuple):
    values: np.ndarray
    lengths: np.ndarray
    weights: np.ndarray | None

    def select(self, bags: np.ndarray) -> "Jagged":
        lengths = self.lengths[bags]
        starts = (self.lengths.cumsum() - self.lengths)[bags]
        terms = np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        return Jagged(self.values[terms], lengths, None if self.weights is None else self.weights[terms])


class Sizes(NamedTuple):
    samples: int
    ids: dict[str, int]  # This counts ids by feature. A feature that is left out has one id for each sample.


class Boundaries(NamedTuple):
    """Says that an input cuts the input `values` into bags. Edges are offsets with the end of the last bag added."""

    kind: Kind
    values: str
    flat: frozenset[str] = frozenset()  # The model was seen to cut these inputs by it. A guess has none.

    def lengths(self, array: np.ndarray, count: int) -> np.ndarray:
        if self.kind == "lengths":
            return array
        return np.diff(array if self.kind == "edges" else np.append(array, count))

    def fitted(self, array: np.ndarray, count: int) -> np.ndarray:
        """Returns boundaries like `array` that are valid for `count` values."""
        if not len(array):
            return array
        edges = np.minimum(array.cumsum() if self.kind == "lengths" else np.sort(array), count)
        if self.kind != "lengths":
            edges[0] = 0
        if self.kind != "offsets":
            edges[-1] = count
        return (np.diff(edges, prepend=0) if self.kind == "lengths" else edges).astype(array.dtype)


@dataclass(frozen=True)
class Samples:
    size: int
    dense: dict[str, np.ndarray]
    sparse: dict[str, Jagged]
    # The other fields name dense inputs. Those in `by_id` have an entry for each id of a feature.
    unbatched: frozenset[str] = frozenset()
    boundaries: dict[str, Boundaries] = field(default_factory=dict)
    by_id: dict[str, str] = field(default_factory=dict)

    def tensor(self, name: str) -> torch.Tensor:
        return torch.tensor(self.dense[name])

    def inputs(self) -> Inputs:
        return gather_inputs(self.dense, self.sparse, None)

    def select(self, samples: np.ndarray | list[int] | range) -> Self:
        chosen = np.asarray(samples, np.int64)
        dense = {name: array if name in self.unbatched else array[chosen] for name, array in self.dense.items()}
        for name in self.unbatched & self.boundaries.keys():  # These may have several entries for each sample.
            has_end = self.boundaries[name].kind == "edges"
            each, rest = divmod(len(dense[name]) - has_end, self.size)
            dense[name] = dense[name] if rest else _resized(dense[name], [each * len(chosen) + has_end])
        for name in self.boundaries:
            dense |= self._whole_bags(name, chosen)
        sparse = {name: bags.select(chosen) for name, bags in self.sparse.items()}
        return replace(self, size=len(chosen), dense=dense, sparse=sparse)._fitted()

    def reshaped(self, shapes: Mapping[str, Sequence[int]]) -> Self:
        """Returns samples whose dense inputs are repeated or cut to the given shapes."""
        dense = self.dense | {name: _resized(self.dense[name], shape) for name, shape in shapes.items()}
        size = next((len(array) for name, array in dense.items() if name not in self.unbatched), self.size)
        return replace(self, size=size, dense=dense)._fitted()

    def tiled(self, size: int) -> Self:
        return self.select(np.arange(size) % self.size)

    def resized(self, sizes: Sizes) -> Self:
        places = np.arange(sizes.samples)
        lengths = {name: (sizes.ids.get(name, sizes.samples) + places) // sizes.samples for name in self.sparse}
        return self.tiled(sizes.samples).with_lengths(lengths)

    def with_lengths(self, lengths: dict[str, np.ndarray]) -> Self:
        """Returns samples with the same ids and weights, repeated or cut to fill bags of the given lengths."""
        sparse = dict(self.sparse)
        for name, bag_lengths in lengths.items():
            values, _, weights = self.sparse[name]
            count = int(bag_lengths.sum())
            weights = None if weights is None else np.resize(weights, count)
            sparse[name] = Jagged(np.resize(values, count), bag_lengths, weights)
        return replace(self, sparse=sparse)._fitted()

    def with_random_ids(self, id_limits: dict[str, int], random: np.random.Generator) -> Self:
        sparse = dict(self.sparse)
        for name, limit in id_limits.items():
            sparse[name] = sparse[name]._replace(values=random.integers(limit, size=len(sparse[name].values)))
        return replace(self, sparse=sparse)

    def with_noise(self, random: np.random.Generator) -> Self:
        """Float inputs move a little upwards, which keeps them valid for a log or a square root."""
        dense = {
            name: array + random.uniform(0, 0.5, array.shape).astype(array.dtype) if array.dtype.kind == "f" else array
            for name, array in self.dense.items()
        }
        return replace(self, dense=dense)._fitted()

    def with_smaller_integers(self, random: np.random.Generator) -> Self:
        """Integer inputs move towards 0, which keeps them valid as indices, and flags are drawn anew."""
        dense = dict(self.dense)
        for name, array in self.dense.items():
            if array.dtype.kind == "b":
                dense[name] = random.random(array.shape) < 0.5
            elif array.dtype.kind != "f":
                dense[name] = (array * random.random(array.shape)).astype(array.dtype)
        return replace(self, dense=dense)._fitted()

    def with_padding(self) -> Self:
        """Every other sample's integer rows end in zeros, as padded sequences of ids do."""
        dense = dict(self.dense)
        for name, array in self.dense.items():
            if array.dtype.kind in "iu" and array.ndim > 1:
                dense[name] = array.copy()
                dense[name][::2, (array.shape[1] + 1) // 2 :] = 0
        return replace(self, dense=dense)._fitted()

    def with_integers_up_to(self, most: int) -> Self:
        integers = {name: array for name, array in self.dense.items() if array.dtype.kind in "iu"}
        limited = {name: np.minimum(a, min(max(most, 0), np.iinfo(a.dtype).max)) for name, a in integers.items()}
        return replace(self, dense=self.dense | {name: np.asarray(a) for name, a in limited.items()})._fitted()

    def _whole_bags(self, name: str, chosen: np.ndarray) -> dict[str, np.ndarray]:
        """If that input gives each sample one bag, returns it and the flat inputs with the chosen samples' bags."""
        (kind, values, own), array = self.boundaries[name], self.dense[name]
        count = len(self.dense[values])
        lengths = self.boundaries[name].lengths(array, count)
        if len(lengths) != self.size or values not in self.unbatched:
            return {}
        terms, lengths, _ = Jagged(np.arange(count), lengths, None).select(chosen)
        edges = np.append(0, lengths.cumsum())
        of_others = {other for cut in self.boundaries.values() for other in cut.flat if own} - own
        uncut = self.unbatched - self.boundaries.keys() - of_others
        flat = [other for other in uncut if self.dense[other].shape[:1] == (count,)]
        bounds = {"lengths": lengths, "edges": edges, "offsets": edges[:-1]}[kind].astype(array.dtype)
        return {other: self.dense[other][terms] for other in flat} | {name: bounds}

    def _fitted(self) -> Self:
        """Makes the inputs that describe others agree with them."""
        dense = dict(self.dense)
        for name, feature in self.by_id.items():
            dense[name] = _resized(dense[name], [len(self.sparse[feature].values), *dense[name].shape[1:]])
        for name, bounds in self.boundaries.items():
            dense[name] = bounds.fitted(dense[name], len(dense[bounds.values]))
        return replace(self, dense=dense)


def _resized(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, count in enumerate(shape):
        array = array.take(np.arange(count), axis, mode="wrap")
    return array
