"""Streams of ids: a model's features, and the remapped or position-weighted copies of them."""

from dataclasses import dataclass

import numpy as np

from .. import _native
from ..bundle.manifest import EmbeddingSpec, Manifest
from ..bundle.remap import Remap, flat_array, make_remap
from ..errors import InvalidArgumentError, quoted

_ANY_ID = -1


@dataclass(frozen=True)
class _Derived:
    target: np.ndarray
    source: int
    remap: Remap | None
    position_weights: np.ndarray | None


class Streams:
    """Stream f is feature f. Derived streams follow, and are computed for each request."""

    def __init__(self, manifest: Manifest, tensors: dict[str, np.ndarray]) -> None:
        self.features = [feature.name for feature in manifest.features]
        self.index = {name: index for index, name in enumerate(self.features)}
        self._computed = {index for index, feature in enumerate(manifest.features) if feature.computed}
        self.of_embedding: dict[str, int] = {}
        self.remap_of_table: dict[str, Remap] = {}
        self._derived: list[_Derived] = []
        # For each feature, the table that takes the fewest ids, and how many.
        self._bounds: dict[int, tuple[int, str]] = {}

        rows = {table.name: None if table.virtual else table.rows for table in manifest.tables}
        for embedding in manifest.embeddings:
            self._add(embedding, rows[embedding.table], tensors)
        self.count = len(self.features) + len(self._derived)
        self._limits = np.array([self._bounds.get(i, (_ANY_ID,))[0] for i in range(self.count)], np.int64)

    def close(self) -> None:
        """Lets go of the remappings, which may be large."""
        self._derived.clear()
        self.remap_of_table.clear()

    def id_limit(self, feature: str) -> int | None:
        """Ids run from 0 to below this. None means that every 64-bit id is valid."""
        bound = self._bounds.get(self.index[feature])
        return bound[0] if bound else None

    def max_length(self, feature: str) -> int | None:
        """The longest bag that the feature's position weights allow."""
        derived = [stream for stream in self._derived if stream.source == self.index[feature]]
        return min((len(d.position_weights) for d in derived if d.position_weights is not None), default=None)

    def prepare(self, bags: _native.Bags, zeros_allowed: bool) -> int:
        """Adds the derived streams. It refuses ids out of range, or else counts them, and the kernels give zeros."""
        count = 0
        for stream in bags.out_of_range(self._limits):
            ids = bags.ids(stream)
            bad = ids[(ids < -1) | (ids >= self._limits[stream])]
            if not zeros_allowed:
                raise self.out_of_range_error(stream, bad[0])
            count += len(bad)
        if self._derived:
            self._derive(bags)
        return count

    def out_of_range_error(self, stream: int, bad_id: int) -> InvalidArgumentError:
        limit, table = self._bounds.get(stream, (2**63, self.features[stream]))
        if stream in self._computed:
            return InvalidArgumentError(
                f"The request's inputs lead to the id {bad_id}, which is out of range: "
                f"table {quoted(table)} takes 0 to {limit - 1}."
            )
        return InvalidArgumentError(
            f"Feature {quoted(self.features[stream])} has the id {bad_id}, which is out of range: "
            f"table {quoted(table)} takes 0 to {limit - 1}, and -1 for no row."
        )

    def _derive(self, bags: _native.Bags) -> None:
        for derived in self._derived:
            ids, lengths = bags.ids(derived.source), bags.lengths(derived.source)
            if not len(lengths):  # A lookup that leaves this feature out.
                continue
            weights = bags.weights(derived.source)
            if derived.position_weights is not None:
                weights = self._by_position(derived.source, derived.position_weights, lengths)
            rows = derived.remap.rows_of(ids) if derived.remap else ids
            added = bags.add(derived.target, rows, lengths, weights, None)
            assert added

    def _add(self, embedding: EmbeddingSpec, table_rows: int | None, tensors: dict[str, np.ndarray]) -> None:
        stream = source = self.index[embedding.feature]
        remap = make_remap(embedding.remap, tensors) if embedding.remap else None
        if remap:
            self.remap_of_table[embedding.table] = remap
        limit = remap.id_limit if remap else table_rows
        if limit is not None:
            bound = (limit, embedding.table)
            self._bounds[source] = min(bound, self._bounds.get(source, bound))
        if remap or embedding.position_weights:
            stream = len(self.features) + len(self._derived)
            by_position = flat_array(tensors, embedding.position_weights, "f") if embedding.position_weights else None
            self._derived.append(_Derived(np.array([stream]), source, remap, by_position))
        self.of_embedding[embedding.name] = stream

    def _by_position(self, feature: int, weights: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        if lengths.max() > len(weights):
            raise InvalidArgumentError(
                f"Feature {quoted(self.features[feature])} has a bag of {lengths.max()} ids, but the model has "
                f"weights for {len(weights)} positions. Cut the bag to that length."
            )
        ends = lengths.cumsum()
        return weights[np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)].astype(np.float32, copy=False)
