"""The net change to each table: a bundle's deltas and some batches, with the last word on each id."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..bundle.encoding import header_bytes, row_bytes, select_columns
from ..bundle.folder import Bundle
from ..bundle.manifest import DeltaSpec, ShardSpec, TableSpec
from ..bundle.runs import Edits, keys_of
from ..bundle.spool import Spool
from ..bundle.virtual import MOST_SCORE, records_of
from .batch import Batch, TableChange
from .id_maps import IdMaps

_DELTA_BYTES_AT_ONCE = 8 << 20


@dataclass(frozen=True)
class NetChange:
    """Its arrays have one item for each id, in the order of the table's files."""

    keys: np.ndarray  # The ids, or in a virtual table their hashes.
    ids: np.ndarray
    places: np.ndarray  # In the spool, or -1 for an id that ends up deleted.
    times: np.ndarray
    scores: np.ndarray  # Summed since the id's last deletion.
    was_deleted: np.ndarray  # It was deleted at some point, so its stored score is void.
    spool: Spool  # The rows, which need not fit in memory.

    def count(self, first_key: int, last_key: int) -> int:
        span = self._span(first_key, last_key)
        return span.stop - span.start

    def edits(self, table: TableSpec, shard: ShardSpec, first_key: int, last_key: int) -> Edits:
        span = self._span(first_key, last_key)
        keys, kept = self.keys[span], self.places[span] >= 0
        rows = np.asarray(self.spool.rows).take(self.places[span][kept], axis=0)
        if table.virtual:
            scores = np.minimum(self.scores[span][kept], MOST_SCORE)
            rows = records_of(rows, self.ids[span][kept], self.times[span][kept], scores)
        else:
            rows = select_columns(rows, table.dtype, shard.first_column, shard.columns)
        return Edits(keys[self.was_deleted[span]], keys[kept], rows)

    def _span(self, first_key: int, last_key: int) -> slice:
        first = int(self.keys.searchsorted(np.uint64(first_key)))
        return slice(
            first, first if last_key < first_key else int(self.keys.searchsorted(np.uint64(last_key), "right"))
        )


def net_changes(
    base: Bundle, batches: Iterable[Batch], scratch: Path | None, only: str | None = None
) -> dict[str, NetChange]:
    """Returns the net change of each table that the batches touch, or only of the table named `only`."""
    tables = {table.name: table for table in base.manifest.tables if only in (None, table.name)}
    id_maps = IdMaps(base)
    with contextlib.ExitStack() as files:
        lists: dict[str, _ChangeList] = {}
        spools: dict[int, Spool] = {}  # By the size of a row, so that many tables take few descriptors.

        def spool_for(table: TableSpec) -> Spool:
            if (width := row_bytes(table.dtype, table.dim)) not in spools:
                spools[width] = files.enter_context(contextlib.closing(Spool(scratch, width)))
            return spools[width]

        def add(change: TableChange, time: int) -> None:
            own = id_maps.applied(change) if change.table in tables else None
            if own and (fitted := own.fitted_to(tables[change.table])):
                if change.table not in lists:
                    lists[change.table] = _ChangeList(tables[change.table], spool_for(tables[change.table]))
                lists[change.table].add(fitted, time)

        for table in tables.values():
            for delta in table.deltas:
                for change in _changes_of(base, table, delta):
                    add(change, delta.time)
        for batch in batches:
            for change in batch.changes_in(base.manifest):
                add(change, batch.time)
        for spool in spools.values():
            spool.finish()
        return {name: listed.net() for name, listed in lists.items() if listed.size}


class _ChangeList:
    _ITEM = np.dtype([("id", "<i8"), ("place", "<i8"), ("time", "<u4"), ("score", "<f4")])

    def __init__(self, table: TableSpec, spool: Spool) -> None:
        self._table, self._spool, self._items, self.size = table, spool, bytearray(), 0

    def add(self, change: TableChange, time: int) -> None:
        count = len(change.ids)
        items = np.zeros(count + len(change.deleted_ids), self._ITEM)
        items["id"], items["place"], items["time"] = np.concatenate([change.ids, change.deleted_ids]), -1, time
        items["place"][:count], items["score"][:count] = self._spool.count + np.arange(count), change.scores
        self._items += items.tobytes()
        self._spool.write(change.rows)
        self.size += len(items)

    def net(self) -> NetChange:
        items = np.frombuffer(self._items, self._ITEM)
        keys = keys_of(self._table, items["id"])
        order = np.argsort(keys, kind="stable")
        items, keys = items[order], keys[order]
        firsts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
        lasts, numbers = np.append(firsts[1:], len(items)) - 1, np.arange(len(items))
        last_deletion = np.maximum.reduceat(np.where(items["place"] < 0, numbers, -1), firsts)
        counts = numbers > np.repeat(last_deletion, lasts + 1 - firsts)
        scores = np.add.reduceat(np.where(counts, items["score"], 0), firsts, dtype=np.float64)

        last = items[lasts]
        return NetChange(keys[lasts], last["id"], last["place"], last["time"], scores, last_deletion >= 0, self._spool)


def joined_bands(table: TableSpec, bands: list[np.ndarray]) -> np.ndarray:
    """Whole rows from their bands of columns, each of which repeats the row's scale and bias."""
    return np.hstack([bands[0], *(band[:, header_bytes(table.dtype) :] for band in bands[1:])])


def _changes_of(base: Bundle, table: TableSpec, delta: DeltaSpec) -> Iterator[TableChange]:
    ids, step = np.frombuffer(base.read(delta.ids), np.int64), _DELTA_BYTES_AT_ONCE // row_bytes(table.dtype, table.dim)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(base.open_shard(table, shard)) for shard in delta.shards]
        for first in range(0, max(1, delta.rows), step):
            chunk_ids = ids[first : min(first + step, delta.rows)]
            rows = joined_bands(table, [file.read_rows(first, len(chunk_ids)) for file in files])
            deleted = ids[:0] if first else ids[delta.rows :]
            yield TableChange(
                table.name, table.dtype, table.dim, chunk_ids, deleted, np.ones(len(chunk_ids), np.float32), rows
            )
