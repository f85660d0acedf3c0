"""The row store: one cache and one reader a disk, shared by every model of a process."""

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .. import _native
from ..bundle.documents import RESTORE
from ..bundle.folder import Bundle
from ..bundle.manifest import Manifest, ShardSpec, TableSpec
from ..bundle.table_file import Geometry, TableFile
from ..errors import StorageError
from .memory import Memory, PrivateMemory

log = logging.getLogger(__name__)

IoMode = Literal["auto", "pread"]
# A read that gets no answer for this long fails its request.
READ_PATIENCE_MS = 30_000
_READS_IN_FLIGHT = 256


@contextlib.contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except _native.ReadError as error:
        raise StorageError(f"{error}. Check the disk, and run `coldrow verify`. {RESTORE}") from None


@dataclass(eq=False)
class OpenShard:
    """A shard's rows, ready for a kernel."""

    native: _native.Shard
    resident: np.ndarray | None  # The encoded rows, unless they are on SSD.


class RowStore:
    def __init__(self, cache_bytes: int, io: IoMode = "auto", memory: Memory | None = None) -> None:
        self._memory = memory or PrivateMemory()
        self.cache_bytes = cache_bytes
        self._io = io
        self._cache: _native.RowCache | None = None
        self._readers: dict[tuple[int, bool], _native.Reader] = {}
        self._resident: weakref.WeakValueDictionary[Geometry, np.ndarray] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def prepare_cache(self, manifests: list[Manifest]) -> None:
        """Makes the cache, with an index sized for these models' rows, unless there is one already."""
        rows = sum(s.rows for m in manifests for t in m.tables for s in t.shards if s.storage == "ssd")
        with self._lock:
            if self._cache is None and rows:
                mean_row_bytes = sum(manifest.stored_bytes("ssd") for manifest in manifests) // rows
                self._cache = self._make_cache(mean_row_bytes)

    def open_on_ssd(self, bundle: Bundle, table: TableSpec, shard: ShardSpec) -> OpenShard:
        self.prepare_cache([bundle.manifest])
        assert self._cache is not None
        with bundle.open_shard(table, shard) as file:
            native = _native.Shard(
                _native.RowType.__members__[table.dtype],
                shard.columns,
                shard.rows,
                self._cache,
                self._reader_for(file),
                file.fd,
                os.fsencode(file.path).decode(errors="backslashreplace"),
                file.geometry.file_id,
                file.geometry.salt,
            )
        return OpenShard(native, None)

    def open_in_memory(self, bundle: Bundle, table: TableSpec, shard: ShardSpec) -> OpenShard:
        with bundle.open_shard(table, shard) as file:
            rows = self._resident.get(file.geometry)  # Versions that share a file share its rows.
            if rows is None:
                rows = self._resident[file.geometry] = self._read_rows(file, table.name)
        return OpenShard(_native.Shard(_native.RowType.__members__[table.dtype], shard.columns, rows), rows)

    def hot_rows(self, shards: list[OpenShard]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each SSD shard, its cached rows, and a small count of how much each was used lately."""
        return self._cache.hot_rows([shard.native for shard in shards]) if self._cache and shards else []

    def warm(self, shard: OpenShard, rows: np.ndarray, uses: np.ndarray) -> None:
        """Reads rows into the cache, as if they had been used that much."""
        with storage_errors():
            shard.native.warm(rows, uses, READ_PATIENCE_MS)

    def demote(self, shards: list[OpenShard]) -> None:
        """Lets these shards' rows be the first to leave the cache."""
        if self._cache and shards:
            self._cache.demote([shard.native for shard in shards])

    def cache_stats(self) -> dict[str, int]:
        names = ("index_bytes", "used_bytes", "rows", "row_bytes", "evictions")
        return self._cache.stats() if self._cache else {"size_bytes": self.cache_bytes} | dict.fromkeys(names, 0)

    def io_modes(self) -> list[str]:
        return sorted({"aio" if reader.uses_aio else "pread" for reader in self._readers.values()})

    def _make_cache(self, mean_row_bytes: int) -> _native.RowCache:
        size_bytes = _native.RowCache.mapping_bytes(min(self.cache_bytes, 2**60))

        def cache_in(mapping: np.ndarray) -> _native.RowCache:
            return _native.RowCache(mapping, self.cache_bytes, mean_row_bytes)

        # The first call lays the cache out, and later ones join it.
        return cache_in(self._memory.obtain("cache", size_bytes, "the row cache. Give a smaller cache size", cache_in))

    def _read_rows(self, file: TableFile, table: str) -> np.ndarray:
        shape = (file.geometry.rows, file.geometry.row_bytes)
        key, purpose = file.geometry.file_id.hex(), f"table {table!r}. Put it on SSD"
        rows = self._memory.obtain(key, shape[0] * shape[1], purpose, lambda flat: file.read_into(flat.reshape(shape)))
        return rows.reshape(shape)

    def _reader_for(self, file: TableFile) -> _native.Reader:
        want_aio = file.direct and self._io == "auto"
        key = (os.fstat(file.fd).st_dev, want_aio)
        with self._lock:
            if key not in self._readers:
                self._readers[key] = reader = _native.Reader(want_aio, _READS_IN_FLIGHT)
                if not reader.uses_aio and self._io == "auto":
                    missing = "Linux AIO" if file.direct else "direct I/O"
                    log.warning("%s is not available for %r: reading with threads and pread", missing, str(file.path))
            return self._readers[key]
