"""Decides which runs to merge, so that a row is written only a few times and a shard keeps few runs.

Runs of like size are merged with each other. A shard is rewritten only when its runs are a fair share of it.
"""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple, Self

from ...bundle.manifest import MOST_RUN_KEYS, Manifest, RunSpec, ShardSpec, TableSpec
from ...bundle.pooling import outdated_tables
from ...config.settings import Settings

FAN_IN = 6
# Near either of these limits, updates are slowed. Beyond it, a flush waits for the shard's merges.
MOST_RUNS = 32
_MOST_SHARES = 2
_POOLED_FROM = 0.25  # The changes that call for new vectors, as a share of the catalog's bytes.


class Merge(NamedTuple):
    """Neighbouring runs of a shard, which become one run or go `into_shard`."""

    table: TableSpec
    shard: ShardSpec
    runs: list[RunSpec]
    into_shard: bool

    @property
    def inputs(self) -> set[str]:
        return {spec.file_id for spec in self.runs} | ({self.shard.file_id} if self.into_shard else set())


class Tiers(NamedTuple):
    """The rules for a server. A shard below `small_bytes` is not worth a run. A flush has at most `flush_keys`."""

    small_bytes: int
    flush_keys: int
    share: float

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.update_index_size // 128, settings.update_index_size // 32, settings.compaction_share)

    def is_rewritten_at_once(self, table: TableSpec, shard: ShardSpec, changed: int) -> bool:
        """Whether a flush rewrites the shard, as that costs little more than a run of its changes."""
        return self._is_small(table, shard) or shard.rows + keys_in(shard.runs) <= 2 * changed

    def merges(self, manifest: Manifest, busy: Collection[str]) -> Iterator[Merge]:
        """Returns merges that share no file, and that leave the files with `busy` ids alone."""
        pooled = manifest.pooled_tables
        for table, shard in _with_runs(manifest):
            # A rewrite keeps a catalog's vectors valid only if it takes no other runs than they have been pooled from.
            is_free = (run.file_id not in busy and (run.pooled or table.name not in pooled) for run in shard.runs)
            oldest = shard.runs[: sum(itertools.takewhile(bool, is_free))]
            may_rewrite = shard.file_id not in busy and not (pooled and table.holds_records)
            if oldest and may_rewrite and keys_in(oldest) >= self.share_of(table) * shard.rows:
                yield Merge(table, shard, oldest, into_shard=True)
            else:
                oldest = []
            groups = itertools.groupby(shard.runs[len(oldest) :], lambda run: (run.file_id in busy, run.pooled))
            for (is_busy, _), group in groups:
                if not is_busy and (runs := of_like_size(list(group))):
                    yield Merge(table, shard, runs, into_shard=False)

    def needs_pooling(self, manifest: Manifest) -> bool:
        """Whether so much has changed that it pays to rewrite the catalog with new vectors."""
        changed_bytes = 0
        for table, shard in _with_runs(manifest) if manifest.pooled_tables else ():
            runs = [run for run in shard.runs if not run.pooled]
            if table.holds_records or table.name in manifest.pooled_tables:
                changed_bytes += sum(run.rows * table.row_bytes + run.index.size_bytes for run in runs)
            is_waiting = table.name in manifest.pooled_tables and not self._is_small(table, shard)
            if is_waiting and keys_in(runs) >= self.share_of(table) * shard.rows:
                return True
        catalog_bytes = sum(table.size_bytes for table in manifest.tables if table.holds_records)
        return changed_bytes > _POOLED_FROM * catalog_bytes or bool(outdated_tables(manifest))

    def most_run_keys(self, manifest: Manifest, table: TableSpec, shard: ShardSpec) -> int:
        """What a plan allows for: the limit, and one more flush. A larger one would rewrite the shard."""
        rows = _rows_of(manifest, table, shard)
        return int(_MOST_SHARES * self.share_of(table) * rows) + min(self.flush_keys, rows // 2)

    def backlog_of(self, manifest: Manifest, merge: Merge) -> float:
        """How near the merge's shard is, in `manifest`, to the limit that the merge keeps it from. The limit is 1."""
        table = next(table for table in manifest.tables if table.name == merge.table.name)
        shard = next(shard for shard in table.shards if shard.file == merge.shard.file)
        if not merge.into_shard:
            return len(shard.runs) / MOST_RUNS
        return keys_in(shard.runs) / max(1, _MOST_SHARES * self.share_of(table) * _rows_of(manifest, table, shard))

    def share_of(self, table: TableSpec) -> float:
        """A virtual table's runs have larger indexes, so its shards are rewritten sooner."""
        return self.share / 2 if table.virtual else self.share

    def _is_small(self, table: TableSpec, shard: ShardSpec) -> bool:
        return (shard.rows + keys_in(shard.runs)) * table.row_bytes <= self.small_bytes


def of_like_size(runs: list[RunSpec]) -> list[RunSpec]:
    """Returns the longest tail of the runs that is worth merging: its oldest run would grow about FAN_IN times."""
    for first in range(len(runs) + 1 - FAN_IN):
        if (FAN_IN - 0.5) * keys_in([runs[first]]) <= keys_in(runs[first:]) <= MOST_RUN_KEYS:
            return runs[first:]
    return []


def keys_in(runs: list[RunSpec]) -> int:
    return sum(run.written.count + run.deleted.count for run in runs)


def _rows_of(manifest: Manifest, table: TableSpec, shard: ShardSpec) -> int:
    """Each of a catalog's tables has a deletion for every item that is written to another."""
    if not (table.holds_records and (shard.rows or shard.runs)):
        return shard.rows
    return sum(other.rows for other in manifest.tables if other.holds_records) // len(table.shards)


def _with_runs(manifest: Manifest) -> Iterator[tuple[TableSpec, ShardSpec]]:
    return ((table, shard) for table in manifest.tables for shard in table.shards if shard.is_held and shard.runs)
