"""Writes table files, or links those of the version before when their rows have not changed."""

import contextlib
import itertools
import os
import re
import secrets
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...bundle.documents import sync_folder
from ...bundle.encoding import row_bytes, select_columns
from ...bundle.folder import Bundle, geometry_of
from ...bundle.manifest import ShardSpec, TableSpec
from ...bundle.table_file import TableWriter
from ...errors import BundleError
from ...reports.progress import byte_progress
from ..distributed.process_group import ProcessGroup
from ..distributed.sharded_table import ShardedRows
from ..sharding import Rectangle, TablePlan
from ..sources.keyed import KeyedRows
from ..sources.rows import row_ranges
from .staging import Staging
from .virtual import write_virtual

Advance = Callable[[int], None]
_SCRATCH = ".extremes"


def write_tables(staging: Staging, plans: list[TablePlan], group: ProcessGroup) -> list[TableSpec]:
    """Each rank writes the shards that it holds. No rank returns until all shards are written."""
    stems = {plan.name: f"{re.sub(r'[^A-Za-z0-9_]+', '_', plan.name)[:64]}.{n}" for n, plan in enumerate(plans)}
    virtual = [plan for plan in plans if isinstance(plan.source, KeyedRows) and group.is_leader]
    plans = [plan for plan in plans if not isinstance(plan.source, KeyedRows)]
    drafts = [_draft(stems[plan.name], plan) for plan in plans]
    local_bytes = {
        shard.file: table.shard_bytes(shard)
        for plan, table in zip(plans, drafts, strict=True)
        for (area, _), shard in zip(plan.shards, table.shards, strict=True)
        if _writer_of(plan, area) == group.rank
    }
    sharded_sources = [plan.source for plan in plans if isinstance(plan.source, ShardedRows)]
    for index, source in enumerate(sharded_sources):
        source.share_extremes(staging.path / f"{_SCRATCH}-{index}")

    writer = _Writer(staging, local_bytes)
    written: dict[str, ShardSpec] = {}
    quiet: Any = contextlib.nullcontext(lambda _: None)
    size_bytes = sum(local_bytes.values()) + sum(
        plan.source.rows * row_bytes(plan.dtype, plan.source.dim) for plan in virtual
    )
    with byte_progress("Writing tables", size_bytes) if group.is_leader else quiet as advance:
        for plan, draft in zip(plans, drafts, strict=True):
            written |= writer.write(plan, draft, advance)
        tables = {plan.name: write_virtual(staging, plan, stems[plan.name], writer.disks, advance) for plan in virtual}
    for folder in (*staging.disks, staging.path):
        sync_folder(folder)
    shards = {file: shard for of_rank in group.all_gather(written) for file, shard in of_rank.items()}

    for source in sharded_sources:
        source.end_writing()
    for scratch in staging.path.glob(f"{_SCRATCH}-*") if group.is_leader else ():
        scratch.unlink()
    tables |= {
        draft.name: draft.model_copy(update={"shards": [shards[s.file] for s in draft.shards]}) for draft in drafts
    }
    return [tables[name] for name in stems if name in tables]


def _writer_of(plan: TablePlan, area: Rectangle) -> int:
    return plan.source.writer_of(area) if isinstance(plan.source, ShardedRows) else 0


def _draft(stem: str, plan: TablePlan) -> TableSpec:
    shards = [
        ShardSpec(
            file=f"{stem}.{number}.rows",
            file_id=secrets.token_hex(16),
            storage=storage,
            **area._asdict(),
        )
        for number, (area, storage) in enumerate(plan.shards)
    ]
    return TableSpec(name=plan.name, rows=plan.source.rows, dim=plan.source.dim, dtype=plan.dtype, shards=shards)


def _chunks(plan: TablePlan, first: int, count: int) -> Iterator[np.ndarray]:
    return (plan.source.read(*rows, plan.dtype) for rows in row_ranges(first, count, plan.source.dim))


class _Writer:
    def __init__(self, staging: Staging, local_files: Container[str]) -> None:
        self._staging, self._local_files = staging, local_files
        self._previous = staging.previous()
        self.disks: Iterator[Path | None] = itertools.cycle(staging.disks or [None])

    def write(self, plan: TablePlan, table: TableSpec, advance: Advance) -> dict[str, ShardSpec]:
        """Writes this rank's shards of the table, and returns them by file name."""
        shards = {}
        # Column shards of the same rows are written together, so each row is read and quantized once.
        unwritten: dict[tuple[int, int], list[tuple[ShardSpec, Path]]] = {}
        for shard in table.shards:
            disk = next(self.disks) if shard.storage == "ssd" else None
            if shard.file not in self._local_files:
                continue
            path = self._staging.place(shard.file, disk)
            if self._previous and (file_id := _link_unchanged(self._previous, plan, shard, path)):
                shard = shard.model_copy(update={"file_id": file_id})
                advance(table.shard_bytes(shard))
            else:
                unwritten.setdefault((shard.first_row, shard.rows), []).append((shard, path))
            shards[shard.file] = shard

        for (first, count), targets in unwritten.items():
            with contextlib.ExitStack() as stack:
                writers = [stack.enter_context(TableWriter(p, geometry_of(table, s))) for s, p in targets]
                for rows in _chunks(plan, first, count):
                    for (shard, _), writer in zip(targets, writers, strict=True):
                        writer.write(select_columns(rows, plan.dtype, shard.first_column, shard.columns))
                        advance(len(rows) * row_bytes(plan.dtype, shard.columns))
                for writer in writers:
                    writer.finish()
        return shards


def _link_unchanged(previous: Bundle, plan: TablePlan, shard: ShardSpec, path: Path) -> str | None:
    """Links the previous version's file to `path` if it holds the same rows, and returns its id."""
    area = {"first_row", "rows", "first_column", "columns"}
    twins = [
        (table, old)
        for table in previous.manifest.tables
        if (table.name, table.dtype, table.virtual) == (plan.name, plan.dtype, False)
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
