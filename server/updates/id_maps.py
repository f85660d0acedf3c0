"""Finds the rows of an update by id in a version whose id map is not the one that the update was logged under."""

import json
import mmap
import struct

import numpy as np

from .. import _native
from ..bundle.documents import RESTORE, open_regular_file
from ..bundle.folder import Bundle
from ..bundle.remap import COMPUTED_IDS, Remap, id_map_names, make_remap
from ..errors import StorageError
from .batch import TableChange

_HEADER_SIZE = struct.Struct("<Q")
_INTEGERS = {"I32": "<i4", "I64": "<i8"}


class IdMaps:
    """One version's. A map is opened only when an update needs it, and stays in the page cache, as it may be large."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._names = bundle, id_map_names(bundle.manifest)
        self._opened: dict[str, Remap] = {}

    def applied(self, change: TableChange) -> TableChange | None:
        """Leaves out the ids that have no row of their own here. Returns None if no id's row can be known."""
        name = self._names.get(change.table, "")
        if change.by_id is None or change.by_id.id_map == name:
            return change
        if name == COMPUTED_IDS or (name and self._bundle.manifest.tensors is None):  # A shard server has no maps.
            return None
        rows, kept = change.by_id.ids, np.ones(change.size, bool)
        if name:
            rows = self._remap(change.table).exclusive_rows_of(rows)
            kept = rows >= 0
        (ids, deleted), (is_written, is_deleted) = (np.split(array, [len(change.ids)]) for array in (rows, kept))
        return change._replace(
            ids=ids[is_written],
            deleted_ids=deleted[is_deleted],
            scores=change.scores[is_written],
            rows=change.rows[is_written],
            by_id=None,
        )

    def _remap(self, table: str) -> Remap:
        if table not in self._opened:
            spec = next(e.remap for e in self._bundle.manifest.embeddings if e.table == table and e.remap)
            self._opened[table] = make_remap(spec, self._integer_tensors())
        return self._opened[table]

    def _integer_tensors(self) -> dict[str, np.ndarray]:
        """The safetensors library would copy them."""
        spec = self._bundle.manifest.tensors
        assert spec
        with open(open_regular_file(path := self._bundle.path / spec.file), "rb") as file:
            is_whole = file.seek(0, 2) == spec.size_bytes
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_whole else b"", np.uint8)
        if not is_whole or _native.crc32c(data, 0) != spec.crc32c:
            raise StorageError(f"{path} is truncated or fails its checksum. {RESTORE}")
        start = _HEADER_SIZE.size + _HEADER_SIZE.unpack(data[: _HEADER_SIZE.size].tobytes())[0]
        return {
            key: data[start:][slice(*entry["data_offsets"])].view(_INTEGERS[entry["dtype"]])
            for key, entry in json.loads(data[_HEADER_SIZE.size : start].tobytes()).items()
            if entry.get("dtype") in _INTEGERS
        }
