"""An overlay: the live updates that a base does not contain yet, laid out for lookups.

Its folder has an index of the changed ids, which every worker maps, and for each table and band of
columns a table file that grows. It is made from the update log, and no restart keeps it.
"""

import fcntl
import hashlib
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from .. import _native
from .folder import Bundle
from .manifest import TableSpec
from .table_file import Geometry, TableFile

INDEX_NAME = "changes"
MOST_ROWS = 1 << 36


def rows_file(folder: Path, number: int, table: TableSpec, band: int) -> tuple[Path, Geometry]:
    """Of the table with that number in the manifest. An overlay's name is random, so its files' ids are too."""
    name = f"{number}.{band}.rows"
    file_id = hashlib.sha256(f"{folder.name}/{name}".encode()).digest()[:16]
    return folder / name, Geometry(file_id, table.dtype, MOST_ROWS, table.band_spans()[band][1])


class Overlay:
    """A reader's hold on one. The writer goes on feeding an overlay for as long as anybody holds it."""

    def __init__(self, base: Bundle, folder: Path) -> None:
        self.base, self.folder = base, folder
        lock = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_SH)
        with (folder / INDEX_NAME).open("rb") as file:
            self.changes = _native.ChangeIndex(
                np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
            )

    def open_rows(self, number: int, table: TableSpec, band: int) -> TableFile:
        return TableFile(*rows_file(self.folder, number, table, band), growing=True)
