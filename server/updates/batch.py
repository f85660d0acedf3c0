"""An update batch: checked and encoded from a request, and as the log keeps it."""

import json
import struct
import time
from typing import Any, NamedTuple, Self

import numpy as np

from ..bundle.encoding import (
    MAX_DIM,
    ROW_TYPES,
    RowType,
    UnencodableRowError,
    codes_per_byte,
    decode,
    encode,
    header_bytes,
    row_bytes,
)
from ..bundle.manifest import Manifest, TableSpec
from ..bundle.parts import are_held
from ..errors import BundleError, InvalidArgumentError, listed, quoted, suggestion
from ..protos import coldrow_v1_pb2 as pb
from ..wire.catalog import CATALOG_TABLE, Items
from ..wire.inputs import as_integers
from ..wire.lineage import LINEAGE_TABLE, MOST_LINEAGE_BYTES, checked_lineage
from ..wire.messages import read_flat, read_tensor
from .items import ItemChange, checked_items

_HEAD_SIZE = struct.Struct("<I")
_MOST_PUBLISHER_BYTES = 256
_MOST_ID_MAP_CHARACTERS = 64
_MOST_ROWS = 1 << 48
_NOTES = ("publisher", "publisher_sequence", "discard_after", "evict", "follows", "lineage")


class ById(NamedTuple):
    """How an update by id has named its rows."""

    id_map: str  # The name of the map that has given the row numbers.
    ids: np.ndarray  # The written ones, and then the deleted ones.


class TableChange(NamedTuple):
    table: str
    dtype: RowType
    dim: int
    ids: np.ndarray
    deleted_ids: np.ndarray
    scores: np.ndarray
    rows: np.ndarray
    by_id: ById | None = None

    @property
    def size(self) -> int:
        return len(self.ids) + len(self.deleted_ids)

    def fitted_to(self, table: TableSpec) -> Self | None:
        """Adapts the change to another version's table or a shard server's, or returns None if that cannot take it."""
        if self.dim != table.dim or table.has_dense_copy:
            return None
        change = self
        if not (table.virtual and table.is_whole):
            select = _in_range if table.is_whole else are_held
            kept, deleted = (select(ids, table) for ids in (self.ids, self.deleted_ids))
            if not (kept.all() and deleted.all()):
                change = self._replace(
                    ids=self.ids[kept],
                    deleted_ids=self.deleted_ids[deleted],
                    scores=self.scores[kept],
                    rows=self.rows[kept],
                )
        if self.dtype == table.dtype:
            return change
        values = decode(change.rows, self.dtype)
        # Half of fp16's range, so that int2's scale fits it too.
        values = values if table.dtype == "fp32" else values.clip(-32752, 32752)
        return change._replace(dtype=table.dtype, rows=encode(values, table.dtype))


class LogEnd(NamedTuple):
    """The end of a log. Each entry holds the mark before it, so logs with equal marks have one history."""

    sequence: int
    checksum: int


class Batch(NamedTuple):
    sequence: int
    time: int
    changes: list[TableChange]
    publisher: str = ""
    publisher_sequence: int | None = None
    discard_after: int | None = None  # Among replicas, a discard is an entry of the log too.
    follows: LogEnd | None = None  # The log's end before this entry. The log fills it in.
    items: ItemChange | None = None
    evict: list[str] | None = None  # In a shared log, an eviction from these tables is an entry too.
    lineage: str = ""

    @property
    def size(self) -> int:
        return sum(change.size for change in self.changes) + (self.items.size if self.items else 0)

    def is_for(self, manifest: Manifest) -> bool:
        return self.lineage in ("", manifest.lineage)

    def changes_in(self, manifest: Manifest) -> list[TableChange]:
        """The changes to rows, and those to items as changes to that version's records.

        Items that do not fit the version's catalog give a change that fits no table. Deleted items always fit.
        A version of another lineage gets no changes.
        """
        if not self.is_for(manifest):
            return []
        if self.items is None:
            return self.changes
        misfits = []
        try:
            records = self.items.record_changes(manifest)
        except InvalidArgumentError:
            none = self.items.deleted_ids[:0]
            misfits = [TableChange(CATALOG_TABLE, "raw", 0, none, none, none, none)]
            deletions = ItemChange(Items(none, {}), self.items.deleted_ids)
            records = deletions.record_changes(manifest) if manifest.catalog else []
        return [
            *self.changes,
            *misfits,
            *(
                TableChange(table.name, "raw", table.dim, ids, deleted, np.ones(len(ids), np.float32), rows)
                for table, ids, deleted, rows in records
            ),
        ]

    def require_sound(self) -> None:
        """For a batch that anybody may have written. It asks nothing of a manifest, so all servers judge alike."""
        tables = [change.table for change in self.changes]
        names = [*tables, *([] if self.evict is None else self.evict), self.publisher, self.lineage]
        rules = {
            "its time is out of range": _is_integer(self.time, 0, 2**32),
            "a name is not text": isinstance(self.evict, list | None) and all(isinstance(n, str) for n in names),
            "it has a table twice": len(set(tables)) == len(tables),
            "its publisher's name is too long": len(self.publisher.encode()) <= _MOST_PUBLISHER_BYTES,
            "its lineage is too long": len(self.lineage.encode()) <= MOST_LINEAGE_BYTES,
            "its publisher or that publisher's sequence is missing": (
                _is_integer(self.publisher_sequence, -(2**63), 2**63)
                if self.publisher
                else self.publisher_sequence is None
            ),
            "it discards updates that cannot be": self.discard_after is None
            or (_is_integer(self.discard_after, 0, self.sequence) and not self.size and self.evict is None),
        }
        for fault in (fault for fault, holds in rules.items() if not holds):
            raise InvalidArgumentError(fault)
        if self.items is not None:
            self.items.require_sound()
        for change in self.changes:
            if change.dtype not in ROW_TYPES or change.table.startswith(CATALOG_TABLE):
                raise InvalidArgumentError("it writes a catalog's records as rows")
            if not _is_integer(change.dim, 1, MAX_DIM + 1) or change.dim % codes_per_byte(change.dtype):
                raise InvalidArgumentError(f"the width of table {quoted(change.table)} is not valid")
            scores_fit = change.scores.shape == change.ids.shape and (np.isfinite(change.scores) & (change.scores >= 0))
            if not (np.all(scores_fit) and _are_finite(change.rows, change.dtype).all()):
                raise InvalidArgumentError(f"table {quoted(change.table)} has a NaN, an infinity or a negative score")
            if np.isin(change.deleted_ids, change.ids).any():
                raise InvalidArgumentError(f"in table {quoted(change.table)}, an id is both written and deleted")
            if change.by_id and not _names_its_rows(change.by_id, change):
                raise InvalidArgumentError(f"in table {quoted(change.table)}, the ids do not go with the row numbers")

    def to_bytes(self) -> bytes:
        tables = [[c.table, c.dtype, c.dim, len(c.ids), len(c.deleted_ids)] for c in self.changes]
        notes = {name: getattr(self, name) for name in _NOTES if getattr(self, name) not in (None, "")}
        arrays = [array for c in self.changes for array in (c.ids, c.deleted_ids, c.scores, c.rows)]
        if by_id := {change.table: change.by_id for change in self.changes if change.by_id}:
            notes["id_maps"] = {table: each.id_map for table, each in by_id.items()}
            arrays += [each.ids for each in by_id.values()]
        if self.items:
            notes["items"] = self.items.head()
            arrays += self.items.arrays()
        head = json.dumps({"time": self.time, "tables": tables, **notes}).encode()
        return b"".join([_HEAD_SIZE.pack(len(head)), head, *(array.tobytes() for array in arrays)])

    @staticmethod
    def is_update(data: bytes) -> bool:
        """Whether a client sent it. Among replicas, a discard or a version's jump is an entry too."""
        head, _ = _head_of(data)
        return bool(head["tables"]) or "items" in head or ("publisher" in head and "evict" not in head)

    @classmethod
    def from_bytes(cls, sequence: int, data: bytes) -> Self:
        (head, offset), changes = _head_of(data), []
        if unknown := head.keys() - {"time", "tables", "items", "id_maps", *_NOTES}:
            raise BundleError(f"Update {sequence} has {listed(sorted(unknown))}, of a newer format. Upgrade coldrow.")
        for table, dtype, dim, rows, deleted in head["tables"]:
            arrays, width = [], row_bytes(dtype, dim)
            for kind, count in (("<i8", rows), ("<i8", deleted), ("<f4", rows), ("u1", rows * width)):
                arrays.append(np.frombuffer(data, kind, count, offset).copy())
                offset += arrays[-1].nbytes
            changes.append(
                TableChange(table, dtype, dim, arrays[0], arrays[1], arrays[2], arrays[3].reshape(rows, width))
            )
        for place, change in enumerate(changes):
            if change.table in head.get("id_maps", ()):
                ids = np.frombuffer(data, "<i8", change.size, offset).copy()
                changes[place] = change._replace(by_id=ById(head["id_maps"][change.table], ids))
                offset += ids.nbytes
        notes = {name: head[name] for name in _NOTES if name in head}
        notes["follows"] = LogEnd(*head["follows"]) if "follows" in head else None
        notes["items"] = ItemChange.from_bytes(head["items"], data, offset) if "items" in head else None
        return cls(sequence, head["time"], changes, **notes)


def _head_of(data: bytes) -> tuple[dict[str, Any], int]:
    """Returns an entry's head, and the offset of the data that follows it."""
    offset = _HEAD_SIZE.size + _HEAD_SIZE.unpack_from(data)[0]
    return json.loads(data[_HEAD_SIZE.size : offset]), offset


def checked_batch(request: pb.UpdateRequest, manifest: Manifest) -> Batch:
    """The batch has no sequence yet."""
    publisher, sequence = request.publisher, request.sequence if request.HasField("sequence") else None
    if len(publisher.encode()) > _MOST_PUBLISHER_BYTES:
        raise InvalidArgumentError(f"A publisher's name has up to {_MOST_PUBLISHER_BYTES} bytes.")
    if bool(publisher) != (sequence is not None) and (request.changes or request.HasField("items") or not publisher):
        raise InvalidArgumentError("Give a batch both `publisher` and `sequence`, or neither.")
    lineage = checked_lineage(request.lineage or None)
    is_own = lineage in ("", manifest.lineage)
    try:
        changes = checked_changes(request, manifest if is_own else _stand_in(manifest, request))
        items = checked_items(request, manifest)
    except InvalidArgumentError as error:
        if is_own:
            raise
        note = f"The batch was checked against another version, as none of lineage {quoted(lineage)} is loaded."
        raise InvalidArgumentError(f"{error} {note}") from None
    return Batch(0, int(time.time()), changes, publisher, sequence, items=items, lineage=lineage)


def _stand_in(manifest: Manifest, request: pb.UpdateRequest) -> Manifest:
    """For a version that is not loaded. It may have more rows and other row types, so rows are kept as they come."""
    encoded = {change.table: change.row_type for change in request.changes if change.row_type in ROW_TYPES}
    tables = []
    for table in manifest.embedding_tables:
        dtype: Any = encoded.get(table.name, "fp32")
        dtype = "fp32" if table.dim % codes_per_byte(dtype) else dtype
        tables.append(table.model_copy(update={"dtype": dtype, "rows": _MOST_ROWS}))
    return manifest.model_copy(update={"tables": tables})


def checked_changes(request: pb.UpdateRequest, manifest: Manifest) -> list[TableChange]:
    tables, changes = {table.name: table for table in manifest.embedding_tables}, {}
    for message in request.changes:
        name = message.table
        if name == CATALOG_TABLE and request.HasField("items") and not message.HasField("ids"):
            continue
        if name == LINEAGE_TABLE and request.lineage and not message.HasField("ids"):
            continue
        if name not in tables:
            raise InvalidArgumentError(
                f"The model has no table {quoted(name)}.{suggestion(name, tables)} Its tables are {listed(tables)}."
            )
        if name in changes:
            raise InvalidArgumentError(f"The batch has table {quoted(name)} twice. Give its changes together.")
        if tables[name].has_dense_copy:
            raise InvalidArgumentError(
                f"Table {quoted(name)} takes no updates: the dense part uses its weights too and holds a copy of them, "
                "which an update would not reach. Nothing was changed. Export a whole version with the new rows."
            )
        try:
            changes[name] = _checked(message, tables[name])
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"In table {quoted(name)}, {error} Nothing was changed.") from None
    return list(changes.values())


def _checked(message: pb.UpdateRequest.TableChange, table: TableSpec) -> TableChange:
    ids, deleted = (
        as_integers(read_flat(tensor, what), what).astype(np.int64)
        for tensor, what in ((message.ids, "the ids"), (message.deleted_ids, "the deleted ids"))
    )
    for given in () if table.virtual else (ids, deleted):
        if len(bad := given[~_in_range(given, table)]):
            raise InvalidArgumentError(
                f"the id {bad[0]} is out of range: the table has the rows 0 to {table.rows - 1}."
            )
    if len(deleted) and len(both := np.intersect1d(ids, deleted)):
        raise InvalidArgumentError(f"the id {both[0]} is both given a row and deleted. Send two batches.")
    if message.row_type not in ("", table.dtype):  # Rows of two types can have the same size.
        raise InvalidArgumentError(f"the rows are encoded as {quoted(message.row_type)}, and it has {table.dtype}.")
    scores = np.ones(len(ids), np.float32)
    if message.HasField("scores"):
        with np.errstate(over="ignore"):
            scores = read_flat(message.scores, "the scores").astype(np.float32)
        if scores.shape != ids.shape or not (np.isfinite(scores) & (scores >= 0)).all():
            raise InvalidArgumentError("the scores must be one finite number from 0 for each id.")
    change = TableChange(table.name, table.dtype, table.dim, ids, deleted, scores, _encoded(message.rows, ids, table))
    if not message.HasField("request_ids"):
        return change
    sent = as_integers(read_flat(message.request_ids, "the request ids"), "the request ids").astype(np.int64)
    if not _names_its_rows(by_id := ById(message.id_map, sent), change):
        raise InvalidArgumentError("`request_ids` and `id_map` are for servers to set. Leave them out.")
    return change._replace(by_id=by_id)


def _names_its_rows(by_id: ById, change: TableChange) -> bool:
    written, deleted = np.split(by_id.ids, [len(change.ids)])
    is_named = isinstance(by_id.id_map, str) and len(by_id.id_map) <= _MOST_ID_MAP_CHARACTERS
    return is_named and by_id.ids.shape == (change.size,) and not np.isin(deleted, written).any()


def _encoded(tensor: pb.Tensor, ids: np.ndarray, table: TableSpec) -> np.ndarray:
    width = row_bytes(table.dtype, table.dim)
    if not (len(ids) or tensor.data):
        return np.empty((0, width), np.uint8)
    rows = read_tensor(tensor, "the array of rows")
    is_encoded = rows.dtype == np.uint8
    if not (is_encoded or rows.dtype.kind == "f") or rows.shape != (len(ids), width if is_encoded else table.dim):
        raise InvalidArgumentError(
            f"the rows are {rows.dtype} of the shape {list(rows.shape)}. For {len(ids)} id(s), send floats of "
            f"the shape {[len(ids), table.dim]}, or {table.dtype} rows encoded as uint8 {[len(ids), width]}."
        )
    try:
        encoded = rows if is_encoded else encode(rows, table.dtype)
        if not (sound := _are_finite(encoded, table.dtype)).all():
            raise UnencodableRowError(int(sound.argmin()))
    except UnencodableRowError as error:
        raise InvalidArgumentError(
            f"the row of id {ids[error.row]} holds a NaN, an infinity or a value that {table.dtype} cannot store."
        ) from None
    return encoded


def _are_finite(encoded: np.ndarray, dtype: RowType) -> np.ndarray:
    floats = encoded[:, : header_bytes(dtype) or None].view("<f4" if dtype == "fp32" else "<f2")
    return np.isfinite(floats).all(axis=1)


def _is_integer(value: object, first: int, end: int) -> bool:
    return type(value) is int and first <= value < end


def _in_range(ids: np.ndarray, table: TableSpec) -> np.ndarray:
    return (ids >= 0) & (ids < table.rows)
