"""Writes a base and its changes as a new bundle. The files that stay as they are get links."""

import contextlib
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from ...bundle.folder import Bundle
from ...bundle.manifest import Manifest, ShardSpec, TableSpec
from ...bundle.pooling import as_pooled
from ..changes import NetChange
from .catalog import CatalogRefresh
from .eviction import EvictionPass
from .merged import MergedShard
from .rewrite import Rewriter
from .tiers import Tiers


class Folded(NamedTuple):
    manifest: Manifest  # For the caller to write, which completes the bundle.
    evicted: dict[str, int]


def share_file(base: Bundle, file: str, folder: Path, bases: Path | None) -> None:
    """Hard-links a base's file into `folder`, or copies it where that is impossible.

    If `bases` is given, a file outside that folder gets a symbolic link instead of a copy.
    """
    is_lasting = bases is not None and not (base.path / file).resolve().is_relative_to(bases.resolve())
    base.link_or_copy(file, folder / file, may_point=is_lasting)


class Folding:
    """With `tiers` it is a flush, which adds runs. Without, it rewrites every shard that has a change or a run.

    `pace` is as in `Rewriter`, and `bases` as in `share_file`.
    """

    def __init__(
        self, target: Path, pace: Callable[[int], object], bases: Path | None = None, tiers: Tiers | None = None
    ) -> None:
        self._rewriter, self._target, self._bases, self._tiers = Rewriter(target, pace), target, bases, tiers

    def run(
        self, base: Bundle, changes: Mapping[str, NetChange], sequence: int, evict: Collection[str] = (), now: int = 0
    ) -> Folded:
        """`now` is the time against which eviction measures the rows' age, if that is not the present."""
        tables, pooled = [], base.manifest.pooled_tables
        evicted: dict[str, int] = {}
        for table in base.manifest.embedding_tables:
            eviction = EvictionPass(table, now or time.time()) if table.name in evict and table.eviction else None
            tables.append(self._table(base, table, changes.get(table.name), eviction))
            evicted |= {table.name: eviction.evicted} if eviction else {}
        manifest = base.manifest.model_copy(update={"tables": tables, "update_sequence": sequence})
        with contextlib.ExitStack() as owner:
            refresh = None
            if pooled and (self._tiers is None or pooled & evicted.keys()):
                folded = Bundle(base.name, self._target, base.version, manifest)
                refresh = CatalogRefresh(base, folded, changes, [name for name in evicted if evicted[name]], owner)
            records = [table for table in base.manifest.tables if table.holds_records]
            tables = tables + [self._table(base, table, changes.get(table.name), refresh=refresh) for table in records]
        manifest = manifest.model_copy(update={"tables": tables})
        for spool in {change.spool for change in changes.values()}:
            spool.check()
        for spec in base.manifest.non_table_files():
            base.link_or_copy(spec.file, self._target / spec.file)
        return Folded(as_pooled(manifest) if refresh else manifest, evicted)

    def _table(
        self,
        base: Bundle,
        table: TableSpec,
        change: NetChange | None,
        eviction: EvictionPass | None = None,
        refresh: CatalogRefresh | None = None,
    ) -> TableSpec:
        if eviction and eviction.needs_survey:
            held = (MergedShard(base, table, shard, change) for shard in table.shards if shard.is_held)
            eviction.survey(records for merged in held for records in self._rewriter.paced(merged))
        shards = [self._shard(MergedShard(base, table, shard, change), eviction, refresh) for shard in table.shards]
        return table.with_shards(shards).model_copy(update={"deltas": []})

    def _shard(self, merged: MergedShard, eviction: EvictionPass | None, refresh: CatalogRefresh | None) -> ShardSpec:
        shard = merged.shard
        if not shard.is_held:
            return shard
        if eviction:
            return self._rewriter.shard_of(merged, eviction.survivors)
        if refresh and (merged.changed or refresh.is_due(shard)):
            return self._rewriter.shard_of(merged, refresh.refresh)
        if self._is_rewritten(merged):
            return self._rewriter.shard_of(merged)
        for file in shard.files():
            share_file(merged.base, file, self._target, self._bases)
        first_sequence = 0 if merged.table.deltas else merged.base.manifest.update_sequence + 1
        return self._rewriter.flushed(merged, first_sequence) if merged.changed else shard

    def _is_rewritten(self, merged: MergedShard) -> bool:
        """A flush rewrites nothing that would mean pooling a catalog's vectors again."""
        if self._tiers is None:
            return bool(merged.changed or merged.shard.runs)
        table, pooled = merged.table, merged.base.manifest.pooled_tables
        if not merged.changed or table.name in pooled or (pooled and table.holds_records):
            return False
        return self._tiers.is_rewritten_at_once(table, merged.shard, merged.changed)
