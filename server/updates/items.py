"""The part of an update batch that changes a catalog's items.

The log keeps items as features, and not as records, because each version has a record format of its own.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from ..bundle.catalog_spec import CatalogSpec
from ..bundle.items import conformed
from ..bundle.manifest import Manifest, TableSpec
from ..bundle.records import RecordFormat
from ..errors import InvalidArgumentError, quoted
from ..protos import coldrow_v1_pb2 as pb
from ..wire.catalog import Column, Items, check_lengths
from ..wire.inputs import LONE_DENSE_NAME, as_integers
from ..wire.messages import read_flat
from ..wire.ranking import NO_CATALOG


class RecordChange(NamedTuple):
    table: TableSpec
    ids: np.ndarray
    deleted_ids: np.ndarray
    rows: np.ndarray


class ItemChange(NamedTuple):
    items: Items
    deleted_ids: np.ndarray

    @property
    def size(self) -> int:
        return len(self.items.ids) + len(self.deleted_ids)

    def require_distinct_ids(self) -> None:
        ids = self.items.ids
        distinct, counts = np.unique(ids, return_counts=True)
        if len(twice := distinct[counts > 1]):
            raise InvalidArgumentError(f"The batch has the item {twice[0]} more than once. Give each once.")
        if len(both := np.intersect1d(ids, self.deleted_ids)):
            raise InvalidArgumentError(f"The item {both[0]} is both given and deleted. Send two batches.")

    def require_sound(self) -> None:
        """Checks what holds whatever the catalog is."""
        self.require_distinct_ids()
        meant_for = self.items.meant_for
        lists = meant_for.values() if isinstance(meant_for, dict) else [None]
        if not all(isinstance(columns, list) and all(type(c) is int for c in columns) for columns in lists):
            raise InvalidArgumentError("The items' `meant_for` does not give lists of column numbers.")
        for name, column in self._columns():
            if not isinstance(name, str) or column.values.dtype.kind not in "fiub":
                raise InvalidArgumentError("A column of the items has no name, or holds no numbers.")
            check_lengths(name, column)

    def record_changes(self, manifest: Manifest) -> list[RecordChange]:
        """An item leaves the tables that it does not go to, as its size may have changed.

        Raises an InvalidArgumentError if the items do not fit that version's catalog.
        """
        if manifest.catalog is None:
            raise InvalidArgumentError(NO_CATALOG)
        tables, ids = [table for table in manifest.tables if table.holds_records], self.items.ids
        if not len(ids):
            return [RecordChange(t, ids, self.deleted_ids, np.empty((0, t.row_bytes), np.uint8)) for t in tables]
        records = RecordFormat(manifest, manifest.catalog)
        sections = records.pack(conformed(self.items, manifest.catalog))
        return [
            RecordChange(table, ids[chosen], np.concatenate([ids[~chosen], self.deleted_ids]), rows)
            for table, (chosen, rows) in zip(tables, records.by_width(sections, [t.dim for t in tables]), strict=True)
        ]

    def record_bytes(self, manifest: Manifest) -> int:
        """The size of the rows of `record_changes`, which may be many times the items'. It raises as that does."""
        if manifest.catalog is None:
            raise InvalidArgumentError(NO_CATALOG)
        if not len(self.items.ids):
            return 0
        widths = [table.dim for table in manifest.tables if table.holds_records]
        return RecordFormat(manifest, manifest.catalog).stored_bytes(conformed(self.items, manifest.catalog), widths)

    def head(self) -> dict[str, Any]:
        columns = [[name, c.values.dtype.name, len(c.values), c.weights is not None] for name, c in self._columns()]
        sizes = {"count": len(self.items.ids), "deleted": len(self.deleted_ids)}
        return {**sizes, "columns": columns, "meant_for": self.items.meant_for}

    def arrays(self) -> Iterator[np.ndarray]:
        yield from (self.items.ids, self.deleted_ids)
        for _, column in self._columns():
            yield from (array for array in column if array is not None)

    @classmethod
    def from_bytes(cls, head: dict[str, Any], data: bytes, offset: int) -> Self:
        def take(dtype: str, count: int) -> np.ndarray:
            nonlocal offset
            array = np.frombuffer(data, dtype, count, offset).copy()
            offset += array.nbytes
            return array

        ids, deleted = take("<i8", head["count"]), take("<i8", head["deleted"])
        columns = {
            name: Column(take(dtype, size), take("<i8", len(ids)), take("<f4", size) if weighted else None)
            for name, dtype, size, weighted in head["columns"]
        }
        return cls(Items(ids, columns, meant_for=head["meant_for"]), deleted)

    def _columns(self) -> list[tuple[str, Column]]:
        return list(self.items.columns.items())


def checked_items(request: pb.UpdateRequest, manifest: Manifest) -> ItemChange | None:
    if not request.HasField("items"):
        return None
    try:
        change = _read(request.items)
        change.require_distinct_ids()
        if manifest.catalog and len(change.items.ids):
            change = change._replace(items=conformed(change.items, manifest.catalog))
            _check_shapes(request.items, manifest.catalog)
        change.record_bytes(manifest)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{error} Nothing was changed.") from None
    return change if change.size else None


def _check_shapes(message: pb.UpdateRequest.ItemChange, catalog: CatalogSpec) -> None:
    """A transposed array has the right number of values."""
    for spec in catalog.inputs:
        name = spec.name if spec.name in message.columns else LONE_DENSE_NAME
        given = message.columns[name].values.shape[1:] if name in message.columns else []
        if len(axes := [n for n in given if n != 1]) > 1 and axes != [n for n in spec.shape or [] if n != 1]:
            raise InvalidArgumentError(f"An item has the shape {given} in {quoted(spec.name)}, and needs {spec.shape}.")


def _read(message: pb.UpdateRequest.ItemChange) -> ItemChange:
    def integers(tensor: pb.Tensor, what: str) -> np.ndarray:
        return as_integers(read_flat(tensor, what), what).astype(np.int64)

    ids, deleted = integers(message.ids, "The items' ids"), integers(message.deleted_ids, "The deleted items")
    columns = {
        name: Column(
            read_flat(column.values, "The items' values").reshape(-1),
            integers(column.lengths, "The items' lengths"),
            read_flat(column.weights, "The items' weights").reshape(-1) if column.HasField("weights") else None,
        )
        for name, column in (message.columns.items() if len(ids) else ())
    }
    meant_for = {name: column.columns[:] for name, column in message.columns.items() if column.columns}
    return ItemChange(Items(ids, columns, message.is_table, meant_for), deleted)
