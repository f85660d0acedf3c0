"""The writer's side of an overlay."""

import contextlib
import fcntl
import logging
import mmap
import os
import secrets
import shutil
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import _native
from ..bundle.encoding import select_columns
from ..bundle.folder import Bundle
from ..bundle.overlay import INDEX_NAME, MOST_ROWS, rows_file
from ..bundle.table_file import bypass_page_cache, write_at
from .batch import Batch, TableChange

log = logging.getLogger(__name__)

# An overlay's rows may take this many times the index's budget on disk.
_ROW_BYTES_AN_INDEX_BYTE = 16
_HAND_OVER_SECONDS = 3


class _Entries(NamedTuple):
    table: int
    ids: np.ndarray
    rows: np.ndarray


class Feed:
    """Adding a batch has two steps, so that all that can fail comes before the log's write."""

    def __init__(self, parent: Path, origin: Bundle, base: Bundle, index_bytes: int) -> None:
        self.origin, self.base, self.digest = origin, base, origin.manifest.digest()
        self.folder = parent / secrets.token_hex(8)
        self.upserts: Counter[str] = Counter()
        self._tables = {table.name: (number, table) for number, table in enumerate(base.manifest.tables)}
        self._next_row: Counter[str] = Counter()
        self._row_bytes, self._most_row_bytes = 0, _ROW_BYTES_AN_INDEX_BYTE * index_bytes
        self._skipped: set[str] = set()
        self._is_allocated = False
        self.hand_over()

        self.folder.mkdir(parents=True)
        try:
            for number, table in self._tables.values():
                for band in range(len(table.band_spans())):
                    path, geometry = rows_file(self.folder, number, table, band)
                    path.write_bytes(geometry.header_page().tobytes())
            with (self.folder / INDEX_NAME).open("x+b") as file:
                file.write(bytes(mmap.PAGESIZE))
                file.truncate(index_bytes)
                self._index_bytes, self.changes = index_bytes, _map(file.fileno())
        except BaseException:
            self.remove()
            raise
        self.changes.publish(base.manifest.update_sequence)

    def hand_over(self) -> None:
        """A reader is about to take hold."""
        self._kept_until = time.monotonic() + _HAND_OVER_SECONDS

    def move_to(self, origin: Bundle) -> None:
        """A copy of a version has the same overlay, and the first folder may go."""
        is_compacted = self.base.path != self.origin.path
        self.base = Bundle(origin.name, self.base.path, origin.version, self.base.manifest) if is_compacted else origin
        self.origin = origin

    def fullness(self) -> float:
        numbered = 2 * max(self._next_row.values(), default=0) / MOST_ROWS  # With room for one batch's padding.
        return max(self.changes.used / self.changes.capacity, self._row_bytes / self._most_row_bytes, numbered)

    def share_of(self, batch: Batch) -> float:
        row_bytes = sum(change.rows.nbytes for change in batch.changes)
        return max(batch.size / self.changes.capacity, row_bytes / self._most_row_bytes)

    def write_rows(self, batch: Batch) -> list[_Entries]:
        """No reader can find them yet. If the batch fails, they stay unused."""
        if not self._is_allocated and hasattr(os, "posix_fallocate"):
            # A write to a mapped hole on a full disk would be a signal, not an error.
            with (self.folder / INDEX_NAME).open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, self._index_bytes)
            self._is_allocated = True
        entries = []
        for given in batch.changes:
            number, table = self._tables.get(given.table, (0, None))
            if table and (change := given.fitted_to(table)):
                rows = np.concatenate([self._append(change), np.full(len(change.deleted_ids), -1)])
                entries.append(_Entries(number, np.concatenate([change.ids, change.deleted_ids]), rows))
                self.upserts[table.name] += len(change.ids)
            elif given.table not in self._skipped:
                self._skipped.add(given.table)
                fields = {"model": self.origin.name, "version": self.origin.version, "table": given.table}
                log.warning("updates do not fit a version's tables, and are left out of it", extra=fields)
        return entries

    def publish(self, entries: list[_Entries], sequence: int) -> None:
        for table, ids, rows in entries:
            self.changes.add(table, ids, rows, sequence)
        self.changes.publish(sequence)

    def remove_if_unheld(self) -> bool:
        is_awaited = time.monotonic() < self._kept_until and not self.changes.superseded
        return not is_awaited and remove_if_unheld(self.folder)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _append(self, change: TableChange) -> np.ndarray:
        """Returns the rows' numbers, which all bands share. A block that a reader may know is never written again."""
        (number, table), count = self._tables[change.table], len(change.ids)
        first = end = self._next_row[table.name]
        for band, span in enumerate(table.band_spans() if count else ()):
            path, geometry = rows_file(self.folder, number, table, band)
            block, gap = divmod(first, geometry.rows_per_block)
            # Bands may differ in their rows a block. The rows before `first` in this one are only padding.
            rows = np.pad(select_columns(change.rows, table.dtype, *span), ((gap, 0), (0, 0)))
            blocks = geometry.sealed_blocks(rows, block)
            _write_at(path, geometry.offset_of(block), blocks)
            end = max(end, (block + len(blocks)) * geometry.rows_per_block)
            self._row_bytes += blocks.nbytes
        self._next_row[table.name] = end
        return np.arange(first, first + count)


def supersede(folder: Path) -> None:
    """Tells the readers of an overlay that a dead writer has left to move on."""
    with contextlib.suppress(OSError, ValueError), (folder / INDEX_NAME).open("r+b") as file:
        if os.fstat(file.fileno()).st_size > mmap.PAGESIZE:
            _map(file.fileno()).supersede()


def remove_if_unheld(folder: Path) -> bool:
    """It does not raise, or an overlay that has gone could stay among those that are fed."""
    try:
        lock = os.open(folder, os.O_RDONLY)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder, ignore_errors=True)
    except OSError:
        return False
    finally:
        os.close(lock)
    return True


def _map(fd: int) -> _native.ChangeIndex:
    mapping = mmap.mmap(fd, 0)
    mapping.madvise(mmap.MADV_RANDOM)
    return _native.ChangeIndex(np.frombuffer(mapping, np.uint8))


def _write_at(path: Path, offset: int, blocks: np.ndarray) -> None:
    """Directly, or a reader's direct read would have to wait for the page cache to be written out."""
    with path.open("r+b", buffering=0) as file:
        bypass_page_cache(file.fileno())
        write_at(file.fileno(), offset, blocks)
