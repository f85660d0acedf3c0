"""Table files: a header page, then checksummed blocks of encoded rows.

A block is one 4 KiB page, or as many as one row needs. Rows never straddle blocks, so a row's
place is arithmetic and a miss is one read. docs/format.md has the bytes.
"""

import contextlib
import dataclasses
import fcntl
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from .. import _native
from ..errors import StorageError
from .documents import RESTORE, check_format_version, open_regular_file, sync_file
from .encoding import RowType, row_bytes

PAGE_BYTES = 4096
FORMAT_VERSION = 1
_MAGIC = b"coldrow\0"
_HEADER = struct.Struct("<8sI4s16sQII")
_CHECKSUM_BYTES = 4
_SCAN_BYTES = 1 << 20
_SYNC_BYTES = 256 << 20


@dataclass(frozen=True)
class Geometry:
    file_id: bytes
    dtype: RowType
    rows: int
    dim: int
    tail_bytes: int = 0  # These bytes follow each row, and `row_bytes` includes them.

    @cached_property
    def row_bytes(self) -> int:
        return row_bytes(self.dtype, self.dim) + self.tail_bytes

    @cached_property
    def block_bytes(self) -> int:
        return -(-(self.row_bytes + _CHECKSUM_BYTES) // PAGE_BYTES) * PAGE_BYTES

    @cached_property
    def rows_per_block(self) -> int:
        return (self.block_bytes - _CHECKSUM_BYTES) // self.row_bytes

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.rows_per_block)

    @property
    def file_bytes(self) -> int:
        return self.offset_of(self.blocks)

    @property
    def salt(self) -> int:
        return int.from_bytes(self.file_id[:4], "little")

    def offset_of(self, block: int) -> int:
        return PAGE_BYTES + block * self.block_bytes

    def sealed_blocks(self, rows: np.ndarray, first_block: int) -> np.ndarray:
        """The last block is filled up with zeros."""
        whole, rest = divmod(len(rows), self.rows_per_block)
        used_bytes = self.rows_per_block * self.row_bytes
        blocks = _aligned(whole + bool(rest), self.block_bytes)
        blocks[:whole, :used_bytes] = rows[: len(rows) - rest].reshape(whole, used_bytes)
        blocks[:whole, used_bytes:] = 0
        if rest:
            blocks[whole] = 0
            blocks[whole, : rest * self.row_bytes] = rows[-rest:].reshape(-1)
        _native.seal_blocks(blocks, self.salt + first_block)
        return blocks

    def header_page(self) -> np.ndarray:
        page = _aligned(1, PAGE_BYTES)
        page[:] = 0
        fields = (_MAGIC, FORMAT_VERSION, self.dtype.encode(), self.file_id, self.rows, self.dim, self.tail_bytes)
        _HEADER.pack_into(page.data, 0, *fields)
        _native.seal_blocks(page, 0)
        return page


class TableWriter:
    """Takes encoded rows in order. The file is complete and durable once `finish` returns."""

    def __init__(self, path: Path, geometry: Geometry, rows_known: bool = True, direct: bool = False) -> None:
        """`direct` writes are slower, but come in no bursts that would hold up a server's reads."""
        self._geometry, self._rows_known = geometry, rows_known
        self._file = path.open("x+b", buffering=0)
        if direct:
            bypass_page_cache(self._file.fileno())
        self._spare = np.empty((0, geometry.row_bytes), np.uint8)  # These rows do not fill a block yet.
        self._rows = self._blocks = self._unsynced_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # `finish` has reported whatever could not be written.
            self._file.close()

    def write(self, rows: np.ndarray) -> None:
        self._rows += len(rows)
        if len(self._spare):
            rows = np.concatenate([self._spare, rows])
        whole = len(rows) - len(rows) % self._geometry.rows_per_block
        self._write_blocks(rows[:whole])
        self._spare = rows[whole:].copy()
        if self._unsynced_bytes >= _SYNC_BYTES:
            self._sync()

    def finish(self) -> None:
        assert self._rows == self._geometry.rows or not self._rows_known
        self._write_blocks(self._spare)
        write_at(self._file.fileno(), 0, dataclasses.replace(self._geometry, rows=self._rows).header_page())
        self._sync()

    def _write_blocks(self, rows: np.ndarray) -> None:
        blocks = self._geometry.sealed_blocks(rows, self._blocks)
        write_at(self._file.fileno(), self._geometry.offset_of(self._blocks), blocks)
        self._blocks += len(blocks)
        self._unsynced_bytes += blocks.nbytes

    def _sync(self) -> None:
        sync_file(self._file)
        self._unsynced_bytes = 0
        # The server reads around the page cache, so these pages would only crowd others out.
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class TableFile:
    """An open table file whose header and size match the manifest. Opening reads one page."""

    def __init__(self, path: Path, geometry: Geometry, growing: bool = False) -> None:
        self.path, self._growing = path, growing
        self.geometry = geometry
        self.fd = open_regular_file(path)
        try:
            self.direct = bypass_page_cache(self.fd)
            self._check()
        except BaseException:
            os.close(self.fd)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def scan(self, every: int = 1) -> Iterator[np.ndarray]:
        """All rows in order, in checked chunks. Each chunk is valid until the next is asked for.

        With `every` above 1 the scan is a spot check, which yields one chunk in `every`, counted back from the last.
        """
        return (self._rows_in(blocks, first) for first, blocks in self._blocks(every))

    def read_rows(self, first: int, count: int) -> np.ndarray:
        geometry = self.geometry
        if not count:
            return np.empty((0, geometry.row_bytes), np.uint8)
        block, skipped = divmod(first, geometry.rows_per_block)
        blocks = _aligned(-(-(skipped + count) // geometry.rows_per_block), geometry.block_bytes)
        self._read(blocks, geometry.offset_of(block))
        return self._rows_in(blocks, block)[skipped : skipped + count]

    def read_into(self, rows: np.ndarray) -> None:
        filled = 0
        for chunk in self.scan():
            rows[filled : filled + len(chunk)] = chunk
            filled += len(chunk)

    def check_blocks(self) -> Iterator[tuple[int, list[int]]]:
        """For each stretch of the file, its size and the byte offsets of its damaged blocks."""
        for first, blocks in self._blocks():
            damaged = _native.damaged_blocks(blocks, self.geometry.salt + first)
            yield blocks.nbytes, [self.geometry.offset_of(first + block) for block in damaged]

    def _blocks(self, every: int = 1) -> Iterator[tuple[int, np.ndarray]]:
        geometry = self.geometry
        step = max(1, min(geometry.blocks, _SCAN_BYTES // geometry.block_bytes))
        buffer = _aligned(step, geometry.block_bytes)
        for first in range(0, geometry.blocks, step)[::-every][::-1]:
            blocks = buffer[: geometry.blocks - first]
            self._read(blocks, geometry.offset_of(first))
            yield first, blocks

    def _read(self, buffer: np.ndarray, offset: int) -> None:
        try:
            count = os.preadv(self.fd, [buffer.data], offset)
        except OSError as error:
            raise StorageError(f"{self.path} cannot be read at byte {offset}: {error.strerror}.") from None
        if count != buffer.nbytes:
            raise StorageError(f"{self.path} is truncated at byte {offset + count}. {RESTORE}")

    def _rows_in(self, blocks: np.ndarray, first: int) -> np.ndarray:
        geometry = self.geometry
        if damaged := _native.damaged_blocks(blocks, geometry.salt + first):
            offset = geometry.offset_of(first + damaged[0])
            raise StorageError(f"{self.path}: the page at byte {offset} fails its checksum. {RESTORE}")
        rows = blocks[:, : geometry.rows_per_block * geometry.row_bytes].reshape(-1, geometry.row_bytes)
        return rows[: geometry.rows - first * geometry.rows_per_block]

    def _check(self) -> None:
        page = _aligned(1, PAGE_BYTES)
        self._read(page, 0)
        magic, version, *_ = _HEADER.unpack_from(page.data)
        if magic != _MAGIC or _native.damaged_blocks(page, 0):
            raise StorageError(f"{self.path} has a damaged header, or is not a table file. {RESTORE}")
        check_format_version(version, FORMAT_VERSION, self.path)
        if not np.array_equal(page, self.geometry.header_page()):
            raise StorageError(f"{self.path} is another table's file than the manifest names. {RESTORE}")
        size, expected = os.fstat(self.fd).st_size, self.geometry.file_bytes
        if size != expected and not self._growing:
            fault = "is truncated" if size < expected else "is too long"
            raise StorageError(f"{self.path} {fault}: it has {size} bytes instead of {expected}. {RESTORE}")


def bypass_page_cache(fd: int) -> bool:
    """Turns direct I/O on, if the file system has it."""
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT)
        # Some file systems take the flag and then refuse the read.
        os.preadv(fd, [_aligned(1, PAGE_BYTES).data], 0)
    except (OSError, AttributeError):
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        return False
    return True


def write_at(fd: int, offset: int, blocks: np.ndarray) -> None:
    data = blocks.reshape(-1).data
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written


def _aligned(rows: int, columns: int) -> np.ndarray:
    """Returns a byte array that starts on a page boundary, as direct I/O requires."""
    memory = np.empty(rows * columns + PAGE_BYTES, np.uint8)
    start = -memory.ctypes.data % PAGE_BYTES
    return memory[start : start + rows * columns].reshape(rows, columns)
