"""Runs: a shard's changed rows in the order of their keys, and the index that finds them.

A key is a row's number in its table, or in a virtual table the hash of its id. docs/format.md has the bytes.
"""

import bisect
import contextlib
import secrets
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from .. import _native
from .documents import sync_file
from .manifest import BUCKETS, FileSpec, KeySetSpec, RunSpec, ShardSpec, TableSpec
from .spool import Spool
from .table_file import Geometry, TableWriter
from .virtual import TAIL, first_hash, hashes_of, ids_with

# An index's bitmap has from half of this to this many bits a key, so it passes on about one in nine other keys.
_MOST_BITS_A_KEY = 12


class Edits(NamedTuple):
    """Changes to some keys of one shard. Both arrays of keys are sorted, and the deletions come before the writes."""

    deleted: np.ndarray
    keys: np.ndarray
    rows: np.ndarray  # Of the shard's columns. In a virtual table they have tails, whose scores add to the older ones.


class RunKeys(NamedTuple):
    """A key's position among the `written` is its row in the run's file."""

    written: _native.KeySet
    deleted: _native.KeySet

    @classmethod
    def of(cls, run: RunSpec, index: np.ndarray) -> Self:
        def key_set(data: np.ndarray, spec: KeySetSpec) -> _native.KeySet:
            return _native.KeySet(data, spec.first, spec.shift, spec.groups, spec.count)

        end = run.written.size_bytes
        return cls(key_set(index[:end], run.written), key_set(index[end:], run.deleted))


def keys_of(table: TableSpec, ids: np.ndarray) -> np.ndarray:
    return hashes_of(ids) if table.virtual else ids.astype(np.uint64)


def ids_of(table: TableSpec, keys: np.ndarray) -> np.ndarray:
    return ids_with(keys) if table.virtual else keys.astype(np.int64)


def key_range(table: TableSpec, shard: ShardSpec) -> tuple[int, int]:
    """The shard's first key and its last."""
    if not table.virtual:
        return shard.first_row, shard.first_row + shard.rows - 1
    after = bisect.bisect_right(table.shards, shard.first_bucket, key=lambda other: other.first_bucket)
    end = table.shards[after].first_bucket if after < len(table.shards) else BUCKETS
    return first_hash(shard.first_bucket), first_hash(end) - 1


def key_set_shape(first: int, last: int, count: int) -> KeySetSpec:
    shift = next(bits for bits in range(58) if (last - first) >> bits < max(128, _MOST_BITS_A_KEY * count))
    return KeySetSpec(first=first, shift=shift, groups=((last - first) >> shift >> 6) + 1, count=count)


class RunWriter:
    """Takes one run's edits in the order of their keys."""

    def __init__(self, folder: Path, table: TableSpec, shard: ShardSpec, direct: bool) -> None:
        self._file_id = secrets.token_hex(16)
        self._path = folder / f"{shard.file.partition('.')[0]}.run-{self._file_id[:16]}.rows"
        geometry = Geometry(bytes.fromhex(self._file_id), table.dtype, 0, shard.columns, TAIL.itemsize * table.virtual)
        with contextlib.ExitStack() as files:
            self._rows = files.enter_context(TableWriter(self._path, geometry, rows_known=False, direct=direct))
            self._keys = [files.enter_context(contextlib.closing(Spool(folder, 8))) for _ in RunKeys._fields]
            self._files = files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # `finish` has reported whatever could not be written.
            self._files.close()

    def write(self, edits: Edits) -> None:
        self._rows.write(edits.rows)
        for spool, keys in zip(self._keys, (edits.keys, edits.deleted), strict=True):
            spool.write(keys.view(np.uint8).reshape(-1, 8))

    def finish(self, first_sequence: int, total_rows: int) -> RunSpec:
        self._rows.finish()
        path, specs, checksum = self._path.with_suffix(".index"), [], 0
        with path.open("xb") as file:
            for spool in self._keys:
                spool.finish()
                keys = spool.rows.reshape(-1).view(np.uint64)
                specs.append(key_set_shape(int(keys[0]), int(keys[-1]), len(keys)) if len(keys) else KeySetSpec())
                data = _native.KeySet.write(keys, specs[-1].shift, specs[-1].groups)
                spool.check()
                file.write(data.data)
                checksum = _native.crc32c(data, checksum)
            sync_file(file)
        return RunSpec(
            file=self._path.name,
            file_id=self._file_id,
            index=FileSpec(file=path.name, size_bytes=sum(spec.size_bytes for spec in specs), crc32c=checksum),
            written=specs[0],
            deleted=specs[1],
            first_sequence=first_sequence,
            total_rows=total_rows,
        )
