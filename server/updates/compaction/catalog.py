"""Brings a catalog's stored vectors up to date with its embedding tables."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping

import numpy as np

from ... import _native
from ...bundle.folder import Bundle
from ...bundle.manifest import ShardSpec, TableSpec
from ...bundle.pooling import outdated_tables
from ...bundle.records import RecordFormat
from ...bundle.runs import RunKeys, key_range, keys_of
from ...kernels.record_pooling import HasChanged, RecordPooler
from ..changes import NetChange

POOLING_CACHE_BYTES = 32 << 20  # The writer takes this much while it pools.


class CatalogRefresh:
    """`folded` has the new embedding tables. Only the vectors with a changed row are pooled again."""

    def __init__(
        self,
        base: Bundle,
        folded: Bundle,
        changes: Mapping[str, NetChange],
        evicted: Collection[str],
        owner: contextlib.ExitStack,
    ) -> None:
        catalog = base.manifest.catalog
        assert catalog
        pooler = RecordPooler(folded, RecordFormat(folded.manifest, catalog), 0, POOLING_CACHE_BYTES, owner)
        changed: dict[str, HasChanged] = {}
        for table in (table for table in base.manifest.tables if table.name in base.manifest.pooled_tables):
            if table.name in evicted or table.name in outdated_tables(base.manifest):
                changed[table.name] = functools.partial(np.ones_like, dtype=bool)
            elif table.name in changes or any(not run.pooled for run in table.runs):
                changed[table.name] = functools.partial(
                    _is_among, table, _unpooled(base, table), changes.get(table.name)
                )
        self._has_new_rows = bool(changed)
        self.refresh: Callable[[np.ndarray], np.ndarray] = functools.partial(pooler.refresh, changed=changed)

    def is_due(self, shard: ShardSpec) -> bool:
        """Whether a shard of records may have a vector to pool. The records in runs have none yet."""
        return bool(shard.runs or (self._has_new_rows and shard.rows))


def _unpooled(base: Bundle, table: TableSpec) -> _native.RunIndex:
    """Every band has such a run for the same ids, so the first band is enough."""
    index = _native.RunIndex(table.virtual)
    for shard in table.column_bands()[0]:
        for run in (run for run in shard.runs if not run.pooled):
            index.add(key_range(table, shard)[0], *RunKeys.of(run, np.frombuffer(base.read(run.index), np.uint8)), 0)
    return index


def _is_among(table: TableSpec, runs: _native.RunIndex, change: NetChange | None, ids: np.ndarray) -> np.ndarray:
    found = runs.has_changed(0, ids, 0)
    if change:
        keys = keys_of(table, ids)
        found |= change.keys.take(change.keys.searchsorted(keys), mode="clip") == keys
    return found
