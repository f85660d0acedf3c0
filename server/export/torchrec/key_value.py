"""Reads rows of a sharded virtual table by id, while it trains."""

from typing import Any, Self

import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from . import internals
from .collection import Collection


class KeyValueShard:
    """One rank's rows, which are indexed as a tensor's are, by ids that count from `first_id`.

    They lie in a key-value store behind caches. A state dict would flush those and list every id, so the rows are
    read as training reads them: by a lookup, with one id in each bag.
    """

    def __init__(self, collection: Collection, lookup: Any, shard: Any) -> None:
        self._collection, self._lookup, self._shard = collection, lookup, shard
        self.first_id = shard.local_metadata.shard_offsets[0]
        self.device = shard.local_metadata.placement.device()
        # The lookup takes all of its features in this order, and gives their columns side by side.
        uses = [(table, feature) for table in _tables_of(lookup) for feature in table.feature_names]
        self._features = [feature for _, feature in uses]
        self._place = next(place for place, (table, _) in enumerate(uses) if table is shard)
        self._first_column = sum(table.local_cols for table, _ in uses[: self._place])

    @classmethod
    def of(cls, collection: Collection, table: str) -> Self | None:
        """None if this rank has no shard of the table."""
        shards = ((lookup, shard) for lookup in internals.lookups(collection.inner) for shard in _tables_of(lookup))
        return next((cls(collection, lookup, shard) for lookup, shard in shards if shard.name == table), None)

    def __len__(self) -> int:
        return self._shard.local_rows

    def __getitem__(self, ids: torch.Tensor) -> torch.Tensor:
        width = self._shard.local_cols
        if not len(ids):
            return torch.empty(0, width, device=self.device)
        lengths = torch.zeros(len(self._features), len(ids), dtype=torch.int64, device=self.device)
        lengths[self._place] = 1
        weights = torch.ones(len(ids), device=self.device) if self._collection.takes_weights else None
        output = self._lookup(KeyedJaggedTensor(self._features, ids.clone(), weights, lengths.flatten()))
        if self._collection.pooled:
            return output[:, self._first_column : self._first_column + width]
        return output.view(len(ids), width)


def _tables_of(lookup: Any) -> list[Any]:
    """The lookup of data-parallel tables is wrapped, and has no virtual table."""
    return [table for group in getattr(lookup, "grouped_configs", ()) for table in group.embedding_tables]
