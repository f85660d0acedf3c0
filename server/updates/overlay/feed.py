"""The writer's side of an overlay."""

import contextlib
import fcntl
import logging
import mmap
import os
import secrets
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...bundle.encoding import select_columns
from ...bundle.folder import Bundle
from ...bundle.manifest import MANIFEST_NAME, TableSpec
from ...bundle.overlay import MOST_ROWS, map_index, rows_file
from ...bundle.table_file import bypass_page_cache, write_at
from ...errors import NotLoadedError, UnavailableError
from ...system import memory_files
from ..batch import Batch, TableChange
from ..id_maps import IdMaps
from ..missing_files import first_missing
from .version_copies import VersionCopies

log = logging.getLogger(__name__)

# An overlay's rows may take this many times the index's budget on disk.
ROW_BYTES_AN_INDEX_BYTE = 16
_HAND_OVER_SECONDS = 3


class _Entries(NamedTuple):
    sequence: int
    table: int
    ids: np.ndarray
    rows: np.ndarray


class OverlayFeed:
    """Adding a batch has two steps, so that all that can fail comes before the log's write.

    It has three descriptors, whatever the number of tables, until it is closed.
    """

    def __init__(self, parent: Path, origin: Bundle, base: Bundle, index_bytes: int) -> None:
        self.origin, self.base, self.digest = origin, base, origin.manifest.digest()
        self.copies, self.is_compacted = VersionCopies(origin), base.path != origin.path
        self.folder = parent / secrets.token_hex(8)
        self.upserts: Counter[str] = Counter()
        self.changed_tables: frozenset[str] = frozenset()
        self._tables = {table.name: (number, table) for number, table in enumerate(base.manifest.tables)}
        self._next_row: Counter[str] = Counter()
        self._row_bytes, self._most_row_bytes = 0, ROW_BYTES_AN_INDEX_BYTE * index_bytes
        self._base_files = {MANIFEST_NAME, *base.manifest.files()}
        self._skipped: set[str] = set()
        self._id_maps = IdMaps(base)
        self.hand_over()

        parent.mkdir(exist_ok=True)
        self.folder.mkdir()
        self._files = contextlib.ExitStack()
        try:
            for number, table in self._tables.values():
                for band in range(len(table.band_spans())):
                    path, geometry = rows_file(self.folder, number, table, band)
                    path.write_bytes(geometry.header_page().tobytes())
            self._index_fd = memory_files.create(f"coldrow-overlay-{self.folder.name}")
            self._files.callback(os.close, self._index_fd)
            os.ftruncate(self._index_fd, index_bytes)
            self.changes = map_index(self._index_fd, mmap.ACCESS_WRITE)
            self._folder_fd = os.open(self.folder, os.O_RDONLY)  # Readers' locks show on it even if it is deleted.
            self._files.callback(os.close, self._folder_fd)
        except BaseException:
            self.remove()
            raise
        self.changes.publish(base.manifest.update_sequence)

    def hand_over(self) -> None:
        """A hold is about to be taken."""
        self._kept_until = time.monotonic() + _HAND_OVER_SECONDS

    def hold(self, lifeline: int) -> list[int]:
        """New descriptors for an `Overlay`. The lock counts from now on, so also while it is on its way to a reader."""
        with contextlib.ExitStack() as undo:

            def closed_on_failure(fd: int) -> int:
                undo.callback(os.close, fd)
                return fd

            with contextlib.suppress(FileNotFoundError, BlockingIOError):
                lock = closed_on_failure(os.open(self.folder, os.O_RDONLY))
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if not self.changes.superseded:  # So it has not been closed, and the lock now keeps it open.
                    files = [lock, closed_on_failure(os.dup(self._index_fd)), closed_on_failure(os.dup(lifeline))]
                    self._kept_until = 0
                    undo.pop_all()
                    return files
        raise NotLoadedError("The server is reopening this model's updates. Try again.")

    def base_for(self, origin: Bundle) -> Bundle:
        """Returns the overlay's base, as a reader of that copy of the version sees it."""
        return Bundle(origin.name, self.base.path, origin.version, self.base.manifest) if self.is_compacted else origin

    def missing_from_base(self) -> Path | None:
        """Returns a missing file of a compacted base. It matters, as the base's updates may have left the log."""
        return first_missing(self.base.path, self._base_files) if self.is_compacted else None

    def fullness(self) -> float:
        numbered = 2 * max(self._next_row.values(), default=0) / MOST_ROWS  # With room for one batch's padding.
        return max(self.changes.used / self.changes.capacity, self._row_bytes / self._most_row_bytes, numbered)

    def share_of(self, batch: Batch) -> float:
        changes = batch.changes_in(self.base.manifest)
        size, row_bytes = sum(change.size for change in changes), sum(change.rows.nbytes for change in changes)
        return max(size / self.changes.capacity, row_bytes / self._most_row_bytes)

    def write_rows(self, batches: Sequence[Batch]) -> list[_Entries]:
        """No reader can find them yet. If a batch fails, they stay unused."""
        by_table: defaultdict[str, list[tuple[int, TableChange]]] = defaultdict(list)
        for batch in batches:
            for given in batch.changes_in(self.base.manifest):
                if change := self._fitted(given):
                    by_table[given.table].append((batch.sequence, change))
        entries = []
        self.changed_tables |= {name for name, changes in by_table.items() if any(c.size for _, c in changes)}
        for name, changes in by_table.items():
            number, table = self._tables[name]
            first = self._append(number, table, np.concatenate([change.rows for _, change in changes]))
            for sequence, change in changes:
                count, ids = len(change.ids), np.concatenate([change.ids, change.deleted_ids])
                rows = np.arange(first, first + len(ids))
                rows[count:] = -1
                entries.append(_Entries(sequence, number, ids, rows))
                self.upserts[name] += count
                first += count
        return entries

    def publish(self, entries: list[_Entries], sequence: int) -> None:
        for entry in entries:
            self.changes.add(entry.table, entry.ids, entry.rows, entry.sequence)
        self.changes.publish(sequence)

    def close_if_unheld(self) -> bool:
        """Closes the overlay if no reader holds it. The caller removes its folder."""
        if not os.path.exists(self.folder):
            self.changes.supersede()
        is_awaited = time.monotonic() < self._kept_until and not self.changes.superseded
        if is_unheld := not is_awaited and _lock_alone(self._folder_fd):
            self.close()
        return is_unheld

    def close(self) -> None:
        self.changes.supersede()
        self._files.close()

    def remove(self) -> None:
        """Removes an overlay that no reader has been given."""
        self._files.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _fitted(self, given: TableChange) -> TableChange | None:
        _, table = self._tables.get(given.table, (0, None))
        own = self._id_maps.applied(given)
        change = own.fitted_to(table) if own and table else None
        if change is None and given.table not in self._skipped:
            self._skipped.add(given.table)
            fields = {"model": self.origin.name, "version": self.origin.version, "table": given.table}
            log.warning("updates do not fit a version's tables, and are left out of it", extra=fields)
        return change

    def _append(self, number: int, table: TableSpec, rows: np.ndarray) -> int:
        """Returns the first row's number, which all bands share. A block that a reader may know is never rewritten."""
        first = end = self._next_row[table.name]
        if not len(rows):
            return first
        for band, span in enumerate(table.band_spans()):
            path, geometry = rows_file(self.folder, number, table, band)
            block, gap = divmod(first, geometry.rows_per_block)
            band_rows = select_columns(rows, table.dtype, *span)
            # Bands may differ in their rows a block. The rows before `first` in this one are only padding.
            blocks = geometry.sealed_blocks(np.pad(band_rows, ((gap, 0), (0, 0))) if gap else band_rows, block)
            try:
                _write_directly(path, geometry.offset_of(block), blocks)
            except FileNotFoundError:
                self.changes.supersede()
                raise UnavailableError(f"{path} has gone. The server is making that overlay anew: try again.") from None
            end = max(end, (block + len(blocks)) * geometry.rows_per_block)
            self._row_bytes += blocks.nbytes
        self._next_row[table.name] = end
        return first


def _write_directly(path: Path, offset: int, blocks: np.ndarray) -> None:
    """Or a reader's direct read would have to wait for the page cache to be written out."""
    fd = os.open(path, os.O_RDWR)
    try:
        bypass_page_cache(fd)
        write_at(fd, offset, blocks)
    finally:
        os.close(fd)


def remove_if_unheld(folder: Path) -> bool:
    """Returns whether the overlay is gone. If this raised, the writer could wait for a vanished overlay for ever."""
    try:
        fd = os.open(folder, os.O_RDONLY)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    try:
        if is_unheld := _lock_alone(fd):
            shutil.rmtree(folder, ignore_errors=True)
        return is_unheld
    finally:
        os.close(fd)


def _lock_alone(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
