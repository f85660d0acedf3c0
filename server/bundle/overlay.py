"""An overlay: the live updates that a base does not contain yet, laid out for lookups.

Its folder has a table file that grows for each table and band of columns. Its index of the changed ids has no
checksums, so that stays off the disk, in memory that every worker maps. It is made from the update log, and no
restart keeps it.
"""

import fcntl
import hashlib
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from .. import _native
from ..system import memory_files
from .folder import Bundle
from .manifest import TableSpec
from .table_file import Geometry, TableFile

MOST_ROWS = 1 << 36


def rows_file(folder: Path, number: int, table: TableSpec, band: int) -> tuple[Path, Geometry]:
    """Of the table with that number in the manifest. An overlay's name is random, so its files' ids are too."""
    name = f"{number}.{band}.rows"
    file_id = hashlib.sha256(f"{folder.name}/{name}".encode()).digest()[:16]
    return folder / name, Geometry(file_id, table.dtype, MOST_ROWS, table.band_spans()[band][1])


def make_index(folder: Path, size_bytes: int) -> _native.ChangeIndex:
    with open(memory_files.create(_index_name(folder)), "r+b") as file:
        file.truncate(size_bytes)
        return _mapped(file.fileno(), os.O_RDWR)


def open_index(folder: Path, flags: int) -> _native.ChangeIndex:
    """From its writer or from any reader, as a mapping keeps a descriptor."""
    with open(memory_files.find(_index_name(folder), flags), "rb") as file:
        return _mapped(file.fileno(), flags)


def _index_name(folder: Path) -> str:
    return f"coldrow-overlay-{folder.name}"


def _mapped(fd: int, flags: int) -> _native.ChangeIndex:
    access = mmap.ACCESS_WRITE if flags == os.O_RDWR else mmap.ACCESS_READ
    return _native.ChangeIndex(np.frombuffer(mmap.mmap(fd, 0, access=access), np.uint8))


class Overlay:
    """A reader's hold on one. The writer goes on feeding an overlay for as long as anybody holds it."""

    def __init__(self, base: Bundle, folder: Path) -> None:
        self.base, self.folder = base, folder
        lock = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_SH)
        self.changes = open_index(folder, os.O_RDONLY)

    def open_rows(self, number: int, table: TableSpec, band: int) -> TableFile:
        return TableFile(*rows_file(self.folder, number, table, band), growing=True)
