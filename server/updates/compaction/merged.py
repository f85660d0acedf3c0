"""A table as its base and a net change make it, a stretch at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...bundle.encoding import select_columns
from ...bundle.folder import Bundle, geometry_of
from ...bundle.manifest import BUCKETS, ShardSpec, TableSpec
from ...bundle.virtual import first_hash, hashes_of, in_hash_order, records_of, tails_of
from ..changes import NetChange

_CHUNK_BYTES = 1 << 20
_MOST_SCORE = np.finfo(np.float32).max


class Chunk(NamedTuple):
    """Some rows of a shard, and the changes that fall among them."""

    shard: ShardSpec
    first: int
    rows: int
    changes: slice


class MergedTable:
    def __init__(self, base: Bundle, table: TableSpec, change: NetChange | None) -> None:
        self.base, self.table, self._change = base, table, change

    def changes_in(self, shard: ShardSpec) -> slice:
        if self._change is None:
            return slice(0, 0)
        if not self.table.virtual:
            return self._change.span(shard.first_row, shard.first_row + shard.rows - 1)
        end = min(
            (other.first_bucket for other in self.table.shards if other.first_bucket > shard.first_bucket),
            default=BUCKETS,
        )
        return self._change.span(first_hash(shard.first_bucket), first_hash(end) - 1)

    def scan(self, shard: ShardSpec) -> Iterator[tuple[Chunk, np.ndarray]]:
        """The shard's rows, or its records if the table is virtual. `read` gives a stretch again."""
        changes, step = self.changes_in(shard), self._step(shard)
        done = changes.start
        with self.base.open_shard(self.table, shard) as file:
            for first in range(0, shard.rows, step):
                stored = file.read_rows(first, min(step, shard.rows - first))
                while True:  # Far more new ids than stored ones may fall here, so those come in parts too.
                    due = self._changes_through(stored, shard.first_row + first, done)
                    count = len(stored)
                    if due - done > step and self._change and self.table.virtual:
                        due = done + step
                        count = int(hashes_of(tails_of(stored)["id"]).searchsorted(self._change.keys[due]))
                    chunk = Chunk(shard, first, count, slice(done, due))
                    yield chunk, self._merged(stored[:count], chunk)
                    first, stored, done = first + count, stored[count:], due
                    if not len(stored):
                        break
            for start in range(done, changes.stop, step):
                chunk = Chunk(shard, shard.rows, 0, slice(start, min(start + step, changes.stop)))
                yield chunk, self._merged(file.read_rows(0, 0), chunk)

    def counted(self, shard: ShardSpec) -> list[tuple[Chunk, int]]:
        """The stretches, and how many rows each comes to. A shard without changes is not read."""
        changes, step = self.changes_in(shard), self._step(shard)
        if changes.start < changes.stop:
            return [(chunk, len(rows)) for chunk, rows in self.scan(shard)]
        sizes = ((first, min(step, shard.rows - first)) for first in range(0, shard.rows, step))
        return [(Chunk(shard, first, count, changes), count) for first, count in sizes]

    def read(self, chunk: Chunk) -> np.ndarray:
        with self.base.open_shard(self.table, chunk.shard) as file:
            return self._merged(file.read_rows(chunk.first, chunk.rows), chunk)

    def read_rows(self, shard: ShardSpec, first: int, count: int) -> np.ndarray:
        """Reads a table that is not virtual. `first` counts from the table's start, and must lie in the shard."""
        changes = self._change.span(first, first + count - 1) if self._change else slice(0, 0)
        return self.read(Chunk(shard, first - shard.first_row, count, changes))

    def _step(self, shard: ShardSpec) -> int:
        geometry = geometry_of(self.table, shard)
        return geometry.rows_per_block * max(1, _CHUNK_BYTES // geometry.block_bytes)

    def _changes_through(self, stored: np.ndarray, first_row: int, done: int) -> int:
        if self._change is None:
            return done
        last = hashes_of(tails_of(stored[-1:])["id"])[0] if self.table.virtual else first_row + len(stored) - 1
        return self._change.span(0, int(last)).stop

    def _merged(self, stored: np.ndarray, chunk: Chunk) -> np.ndarray:
        change, span, shard = self._change, chunk.changes, chunk.shard
        if change is None or span.start >= span.stop:
            return stored
        places = change.places[span]
        kept = places >= 0
        rows = change.spool.rows[places[kept]]
        if not self.table.virtual:
            targets = change.ids[span] - shard.first_row - chunk.first
            stored[targets] = 0  # Zero bytes are a row of zeros in every encoding.
            stored[targets[kept]] = select_columns(rows, self.table.dtype, shard.first_column, shard.columns)
            return stored

        tails = tails_of(stored)
        _, replaced, replacing = np.intersect1d(tails["id"], change.ids[span], assume_unique=True, return_indices=True)
        scores = change.scores[span].copy()
        scores[replacing] += np.where(change.was_deleted[span][replacing], 0, tails["score"][replaced])
        fresh = records_of(rows, change.ids[span][kept], change.times[span][kept], scores[kept].clip(0, _MOST_SCORE))
        return in_hash_order(np.concatenate([np.delete(stored, replaced, axis=0), fresh]))
