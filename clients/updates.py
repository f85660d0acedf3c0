"""Turns the arguments of `update` into a request."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import InvalidArgumentError, listed, quoted
from ..protos import coldrow_v1_pb2 as pb
from ..wire.catalog import CATALOG_TABLE, Catalog, Column, item_shape
from ..wire.inputs import as_array, as_integers, as_weights
from ..wire.messages import write_tensor


class Acknowledgement(NamedTuple):
    # This is the model's sequence number after the batch. Later answers carry this number or a higher one.
    update_sequence: int
    duplicate: bool  # If True, the server had this batch of the publisher's already, so nothing was changed.


def unpacked(table: str, given: Any) -> tuple[np.ndarray, Any, np.ndarray | None]:
    """Returns the ids, the rows and the scores.

    Ids and scores are moved to the host, and the rows stay where they are.
    """
    if not (isinstance(table, str) and isinstance(given, tuple | list) and len(given) in (2, 3)):
        raise InvalidArgumentError(
            f"Table {quoted(table)} must be named by text and given as (ids, rows) or (ids, rows, scores)."
        )
    ids, rows, scores = (*given, None)[:3]
    ids = as_integers(ids, f"The ids of table {quoted(table)}")
    if scores is not None and len(scores := as_weights(scores, f"The scores of table {quoted(table)}")) != len(ids):
        raise InvalidArgumentError(f"Table {quoted(table)} has {len(ids)} ids but {len(scores)} scores.")
    return ids, rows, scores


def by_table(rows: Any, deletes: Any) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    rows, deletes = ({} if given is None else given for given in (rows, deletes))
    if not (isinstance(rows, Mapping) and isinstance(deletes, Mapping)):
        raise InvalidArgumentError("An update is {table: (ids, rows)}, and its `deletes` are {table: ids}.")
    return rows, deletes


def _tables_by_id(by_id: Any, tables: list[str]) -> list[str]:
    if isinstance(by_id, bool):
        return tables if by_id else []
    names = list(by_id) if isinstance(by_id, Iterable) and not isinstance(by_id, str) else [by_id]
    if unknown := [name for name in names if name not in tables]:
        raise InvalidArgumentError(
            f"`by_id` is True, or names tables of the batch, and {quoted(unknown[0])} is not among {listed(tables)}."
        )
    return names


def add_items(request: pb.UpdateRequest, items: Catalog | None, deleted_items: Any) -> pb.UpdateRequest:
    if items is None and deleted_items is None:
        return request
    if not isinstance(items, Catalog | None):
        raise InvalidArgumentError(f"`items` must be a coldrow.Catalog, not a {type(items).__name__}.")
    request.changes.add(table=CATALOG_TABLE)
    message, chunks = request.items, [] if items is None else list(items.chunks())
    deleted = as_integers([] if deleted_items is None else deleted_items, "The deleted items")
    write_tensor(message.deleted_ids, deleted, flat=True)
    if chunks:
        write_tensor(message.ids, np.concatenate([chunk.ids for chunk in chunks]), flat=True)
        message.is_table = chunks[0].is_table
        for name in (name for name in chunks[0].columns if all(name in chunk.columns for chunk in chunks)):
            column, sent = Column.joined([chunk.columns[name] for chunk in chunks]), message.columns[name]
            sent.columns.extend(items.columns.get(name, []) if items else [])
            for tensor, array in zip((sent.values, sent.lengths, sent.weights), column, strict=True):
                if array is not None:
                    write_tensor(tensor, array, flat=True)
            if items and (shape := item_shape(items, name)):
                sent.values.shape.extend([len(items), *shape])
    return request


def update_request(
    model: str, rows: Any, deletes: Any, publisher: str | None, sequence: int | None, by_id: Any = False
) -> pb.UpdateRequest:
    rows, deletes = by_table(rows, deletes)
    try:
        request = pb.UpdateRequest(model=model, publisher=publisher, sequence=sequence)
        changes = {name: request.changes.add(table=name) for name in dict.fromkeys([*rows, *deletes])}
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            "Tables and `publisher` are named by text, and `sequence` is a 64-bit integer."
        ) from None
    for name in _tables_by_id(by_id, list(changes)):
        changes[name].table, changes[name].table_by_id = "", name
    for name, given in rows.items():
        ids, values, scores = unpacked(name, given)
        values = as_array(values, f"The rows of table {quoted(name)}")
        if values.dtype.kind not in "fiub":
            raise InvalidArgumentError(f"The rows of table {quoted(name)} must be numbers, not {values.dtype}.")
        write_tensor(changes[name].ids, ids, flat=True)
        write_tensor(changes[name].rows, values if values.dtype == np.uint8 else values.astype(np.float32, copy=False))
        if scores is not None:
            write_tensor(changes[name].scores, scores, flat=True)
    for name, given in deletes.items():
        write_tensor(
            changes[name].deleted_ids, as_integers(given, f"The deleted ids of table {quoted(name)}"), flat=True
        )
    return request
