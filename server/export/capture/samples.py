"""Export makes up batches from the user's example, to trace the model with and to check the bundle on."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ...wire.inputs import Inputs, gather_inputs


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


@dataclass(frozen=True)
class Samples:
    size: int
    dense: dict[str, np.ndarray]
    sparse: dict[str, Jagged]

    def inputs(self) -> Inputs:
        return gather_inputs(self.dense, self.sparse, None)

    def select(self, samples: np.ndarray | list[int] | range) -> Self:
        chosen = np.asarray(samples, np.int64)
        dense = {name: array[chosen] for name, array in self.dense.items()}
        return type(self)(len(chosen), dense, {name: bags.select(chosen) for name, bags in self.sparse.items()})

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
        return type(self)(self.size, self.dense, sparse)

    def with_random_ids(self, id_limits: dict[str, int], random: np.random.Generator) -> Self:
        sparse = dict(self.sparse)
        for name, limit in id_limits.items():
            sparse[name] = sparse[name]._replace(values=random.integers(limit, size=len(sparse[name].values)))
        return type(self)(self.size, self.dense, sparse)

    def with_noise(self, random: np.random.Generator) -> Self:
        """Float inputs move a little upwards, which keeps them valid for a log or a square root."""
        dense = {
            name: array + random.uniform(0, 0.5, array.shape).astype(array.dtype) if array.dtype.kind == "f" else array
            for name, array in self.dense.items()
        }
        return type(self)(self.size, dense, self.sparse)

    def with_smaller_integers(self, random: np.random.Generator) -> Self:
        """Integer inputs move towards 0, which keeps them valid as indices, and flags are drawn anew."""
        dense = dict(self.dense)
        for name, array in self.dense.items():
            if array.dtype.kind == "b":
                dense[name] = random.random(array.shape) < 0.5
            elif array.dtype.kind != "f":
                dense[name] = (array * random.random(array.shape)).astype(array.dtype)
        return type(self)(self.size, dense, self.sparse)
