"""Requests for `rank`: a user whose inputs are made up as for `predict`, and candidates from a file of item ids."""

import copy
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InvalidArgumentError, quoted
from ..protos import coldrow_v1_pb2 as pb
from ..wire.messages import write_ranking
from ..wire.ranking import MOST_CANDIDATES, Ranking
from .ids import IdSampler
from .traffic import Requests, Traffic, recipe_of

_ITEM_ID = "item_id"
_DRAWN_AT_ONCE = 4096


def requests_for(model: pb.ModelMetadata, traffic: Traffic, **options: int) -> Requests:
    return (Rankings if traffic.candidates else Requests)(model, traffic, **options)


class Rankings(Requests):
    """Each request has `traffic.batch` candidates. A row of `traffic.trace` is one request's user."""

    def __init__(self, model: pb.ModelMetadata, traffic: Traffic, *, version: int = 0, part: int = 0, parts: int = 1):
        assert traffic.candidates
        if not model.HasField("catalog"):
            raise InvalidArgumentError(
                f"Version {model.version} of {quoted(model.name)} has no catalog to rank items from. "
                "Export it with one, or leave --items out."
            )
        if traffic.shared:
            raise InvalidArgumentError("A rank request always sends the user's inputs once. Leave --shared out.")
        if not 1 <= traffic.batch <= MOST_CANDIDATES:
            raise InvalidArgumentError(f"Give 1 to {MOST_CANDIDATES:,} --candidates, not {traffic.batch:,}.")
        one_user = dataclasses.replace(traffic, batch=1)
        super().__init__(user_side(model), one_user, version=version, part=part, parts=parts)
        self.method, self._count, self._candidates = "Rank", traffic.batch, traffic.candidates
        self.dense_names = [tensor.name for tensor in model.dense_inputs]
        ids = item_ids(self._candidates.items, self._candidates.column)
        self._ids = ids if self._candidates.in_order else _distinct(ids)
        self._sampler = IdSampler([len(self._ids)], self._candidates.zipf)
        self._users: Requests | None = None

    def without_trace(self) -> "Rankings":
        other = copy.copy(self)
        other._users = super().without_trace()
        other._rng, other._candidates = other._users._rng, dataclasses.replace(self._candidates, in_order=False)
        return other

    def messages(self) -> Iterator[Any]:
        for ranking in self.rankings():
            message = pb.RankRequest(model=self.model_name, version=self.version)
            write_ranking(message, ranking)
            yield message

    def rankings(self) -> Iterator[Ranking]:
        lists = self._in_order() if self._candidates.in_order else self._drawn()
        for user, candidates in zip((self._users or self).inputs(), lists, strict=False):
            yield Ranking(user, candidates, self._candidates.top_k, self._candidates.by or None, False)

    def _in_order(self) -> Iterator[np.ndarray]:
        part, parts = self._part
        for first in range(part * self._count, len(self._ids), parts * self._count):
            yield self._ids[first : first + self._count]

    def _drawn(self) -> Iterator[np.ndarray]:
        tables = np.zeros(self._count * max(1, _DRAWN_AT_ONCE // self._count), np.int64)
        while True:
            yield from self._ids[self._sampler.draw(tables, self._rng)].reshape(-1, self._count)


def item_ids(path: Path, column: str = "") -> np.ndarray:
    """Reads a .npy array, or one column of a trace or of a folder of them, such as a catalog's Parquet files."""
    path = path.expanduser()
    ids = _array_in(path) if path.suffix == ".npy" else _column_in(path, column)
    if not len(ids):
        raise InvalidArgumentError(f"{path} has no item ids. Give --items a file with the ids of the catalog's items.")
    return ids


def _column_in(path: Path, column: str) -> np.ndarray:
    from ..system.parquet_files import files_in
    from .traces.reader import Trace

    traces = (Trace(file, [_ITEM_ID], columns=column and f"{_ITEM_ID}={column}") for file in files_in(path))
    try:
        blocks = [block[_ITEM_ID].values for trace in traces for block in trace.blocks()]
    except InvalidArgumentError as error:
        before, flag, _ = str(error).partition("--trace-")
        if not flag:
            raise
        cause = before.rsplit(". ", 1)[0]  # The flags of a trace do nothing for --items, so their sentence goes.
        raise InvalidArgumentError(
            f"{cause}. Name the column of the items' ids with --item-column, or give --items a .npy array of them."
        ) from None
    return np.concatenate([np.empty(0, np.int64), *blocks])


def _array_in(path: Path) -> np.ndarray:
    try:
        ids = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"{path} cannot be read as a numpy array: {error}") from None
    if ids.dtype.kind not in "iu":
        raise InvalidArgumentError(f"{path} holds {ids.dtype}. Save the items' ids as integers.")
    return np.asarray(ids).reshape(-1).astype(np.int64, copy=False)


def _distinct(ids: np.ndarray) -> np.ndarray:
    ids = np.sort(ids)
    return ids[np.concatenate([[True], ids[1:] != ids[:-1]])]


def user_side(model: pb.ModelMetadata) -> pb.ModelMetadata:
    """The model without what its items give. An input of which they give some columns stays, and is sent whole."""
    user, recipe = copy.deepcopy(model), recipe_of(model)
    of_items = {tensor.name for tensor in model.catalog.dense_inputs if not tensor.columns}
    of_items |= {cut.input for cut in (recipe.cuts if recipe else ()) if cut.values in of_items}
    del user.features[:], user.dense_inputs[:]
    user.features.extend(feature for feature in model.features if feature.name not in model.catalog.features)
    user.dense_inputs.extend(tensor for tensor in model.dense_inputs if tensor.name not in of_items)
    if recipe:
        sizes = {size for tensor in user.dense_inputs for size in tensor.declared_shape}
        kept = {
            "fields": [
                f for f in recipe.fields if f.input not in (model.catalog.features if f.is_feature else of_items)
            ],
            "constants": [constant for constant in recipe.constants if constant.input not in of_items],
            "cuts": [cut for cut in recipe.cuts if cut.input not in of_items],
            "free_sizes": [size for size in recipe.free_sizes if size.number in sizes],
        }
        user.recipe = recipe.model_copy(update=kept).model_dump_json()
    return user
