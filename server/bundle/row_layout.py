"""A shard's layout: a second copy of some of its rows, with those that are read together on one page."""

import contextlib
import secrets
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .spool import Spool
from .table_file import Geometry, TableFile, TableWriter

_BYTES_AT_ONCE = 1 << 20


def index_of(order: np.ndarray, shard_rows: int) -> bytes:
    """Returns a layout's index.

    `order` lists the shard's rows that are copied, and docs/format.md describes the arrays.
    """
    places = np.argsort(order)
    rows, words = order[places], np.zeros(-(-shard_rows // 64), "<u8")
    np.bitwise_or.at(words, rows >> 6, np.uint64(1) << (rows & 63).astype(np.uint64))
    counts = np.bitwise_count(words)
    before = counts.cumsum(dtype="<u4") - counts
    return b"".join(array.tobytes() for array in (words, before, places.astype("<u4")))


def order_of(index: bytes, shard_rows: int) -> np.ndarray:
    count = -(-shard_rows // 64)
    words, places = np.frombuffer(index, "<u8", count), np.frombuffer(index, "<u4", offset=12 * count)
    used = np.flatnonzero(words)
    bits = np.flatnonzero(np.unpackbits(words[used].view(np.uint8), bitorder="little"))
    order = np.empty(len(places), np.int64)
    order[places] = 64 * used[bits >> 6] + (bits & 63)
    return order


def write_packed(
    source: TableFile, order: np.ndarray, path: Path, pace: Callable[[int], object] = lambda _: None
) -> str:
    """Writes a layout's file and returns its id. The shard is read once, from start to end."""
    geometry = Geometry(secrets.token_bytes(16), source.geometry.dtype, len(order), source.geometry.dim)
    places, first = np.argsort(order), 0
    wanted, step = order[places], max(1, _BYTES_AT_ONCE // geometry.row_bytes)
    spool = Spool(path.parent, geometry.row_bytes)
    with contextlib.closing(spool), TableWriter(path, geometry, direct=True) as writer:
        for rows in source.scan():
            start, end = wanted.searchsorted([first, first + len(rows)])
            spool.write(rows[wanted[start:end] - first])
            first += len(rows)
            pace(rows.nbytes // 4)  # Reads disturb a server less than writes.
        spool.finish()
        for start in range(0, len(order), step):
            writer.write(rows := spool.rows[wanted.searchsorted(order[start : start + step])])
            pace(rows.nbytes)
        spool.check()
        writer.finish()
    return geometry.file_id.hex()
