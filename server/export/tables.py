"""Writes table files, or links those of the version before when their rows have not changed."""

import contextlib
import itertools
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ..bundle.encoding import row_bytes, select_columns
from ..bundle.folder import Bundle, geometry_of
from ..bundle.manifest import ShardSpec, TableSpec
from ..bundle.table_file import TableWriter
from ..errors import BundleError
from ..progress import byte_progress
from .layout import TablePlan
from .staging import Staging

_CHUNK_VALUES = 1 << 19
Advance = Callable[[int], None]


def write_tables(staging: Staging, plans: list[TablePlan]) -> list[TableSpec]:
    drafts = [_draft(index, plan) for index, plan in enumerate(plans)]
    writer = _Writer(staging)
    with byte_progress("Writing tables", sum(draft.size_bytes for draft in drafts)) as advance:
        return [writer.write(plan, draft, advance) for plan, draft in zip(plans, drafts, strict=True)]


def _draft(index: int, plan: TablePlan) -> TableSpec:
    stem = re.sub(r"[^A-Za-z0-9_]+", "_", plan.name)[:64]
    shards = [
        ShardSpec(
            file=f"{stem}.{index}.{number}.rows",
            file_id=secrets.token_hex(16),
            storage=storage,
            **area._asdict(),
        )
        for number, (area, storage) in enumerate(plan.shards)
    ]
    return TableSpec(name=plan.name, rows=plan.source.rows, dim=plan.source.dim, dtype=plan.dtype, shards=shards)


def _chunks(plan: TablePlan, first: int, count: int) -> Iterator[np.ndarray]:
    step = max(1, _CHUNK_VALUES // plan.source.dim)
    for start in range(first, first + count, step):
        yield plan.source.read(start, min(step, first + count - start), plan.dtype)


class _Writer:
    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._previous = staging.previous()
        self._disks: Iterator[Path | None] = itertools.cycle(staging.disks or [None])

    def write(self, plan: TablePlan, table: TableSpec, advance: Advance) -> TableSpec:
        shards = []
        # Column shards of the same rows are written together, so each row is read and quantized once.
        unwritten: dict[tuple[int, int], list[tuple[ShardSpec, Path]]] = {}
        for shard in table.shards:
            path = self._staging.place(shard.file, next(self._disks) if shard.storage == "ssd" else None)
            if self._previous and (file_id := _link_unchanged(self._previous, plan, shard, path)):
                shard = shard.model_copy(update={"file_id": file_id})
                advance(table.shard_bytes(shard))
            else:
                unwritten.setdefault((shard.first_row, shard.rows), []).append((shard, path))
            shards.append(shard)

        for (first, count), targets in unwritten.items():
            with contextlib.ExitStack() as stack:
                writers = [stack.enter_context(TableWriter(p, geometry_of(table, s))) for s, p in targets]
                for rows in _chunks(plan, first, count):
                    for (shard, _), writer in zip(targets, writers, strict=True):
                        writer.write(select_columns(rows, plan.dtype, shard.first_column, shard.columns))
                        advance(len(rows) * row_bytes(plan.dtype, shard.columns))
                for writer in writers:
                    writer.finish()
        return table.model_copy(update={"shards": shards})


def _link_unchanged(previous: Bundle, plan: TablePlan, shard: ShardSpec, path: Path) -> str | None:
    """Links the previous version's file to `path` if it holds the same rows, and returns its id."""
    area = {"first_row", "rows", "first_column", "columns"}
    twins = [
        (table, old)
        for table in previous.manifest.tables
        if (table.name, table.dtype) == (plan.name, plan.dtype)
        for old in table.shards
        if old.model_dump(include=area) == shard.model_dump(include=area)
    ]
    if not twins or not shard.rows:
        return None
    try:
        with previous.open_shard(*twins[0]) as file:
            first = shard.first_row
            for stored in file.scan():
                rows = np.concatenate(list(_chunks(plan, first, len(stored))))
                if not np.array_equal(select_columns(rows, plan.dtype, shard.first_column, shard.columns), stored):
                    return None
                first += len(stored)
    except BundleError:
        return None
    try:
        os.link(file.path.resolve(), path)
    except OSError:
        return None
    return twins[0][1].file_id
