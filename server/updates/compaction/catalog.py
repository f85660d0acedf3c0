"""Brings a catalog's stored vectors up to date with the tables that a compaction has written."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping

import numpy as np

from ...bundle.folder import Bundle
from ...bundle.manifest import CatalogSpec
from ...bundle.records import RecordFormat
from ...bundle.virtual import hashes_of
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
        for table in (table for table in base.manifest.tables if table.name in pooler.pooled_from):
            if table.name in evicted or catalog.pooled_from.get(table.name) != table.shards_id():
                changed[table.name] = functools.partial(np.ones_like, dtype=bool)
            elif table.name in changes:
                changed[table.name] = functools.partial(_is_among, changes[table.name], table.virtual)
        self.has_new_rows = bool(changed)
        self.refresh: Callable[[np.ndarray], np.ndarray] = functools.partial(pooler.refresh, changed=changed)
        self.catalog: CatalogSpec = catalog.model_copy(update={"pooled_from": pooler.pooled_from})


def _is_among(change: NetChange, is_virtual: bool, ids: np.ndarray) -> np.ndarray:
    keys = hashes_of(ids) if is_virtual else ids
    return change.keys.take(change.keys.searchsorted(keys), mode="clip") == keys
