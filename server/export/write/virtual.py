"""Writes a virtual table. Its rows are sorted through files, so that it need not fit in memory."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ...bundle.encoding import row_bytes
from ...bundle.folder import Bundle
from ...bundle.manifest import ShardSpec, TableSpec
from ...bundle.virtual import TAIL, VirtualWriter, tails_of
from ...errors import BundleError
from ..sharding import TablePlan
from ..sources.keyed import KeyedRows, repeated_id
from ..sources.rows import row_ranges
from .hash_order import HashOrder
from .staging import Staging


def write_virtual(
    staging: Staging, plan: TablePlan, stem: str, disks: Iterator[Path | None], advance: Callable[[int], None]
) -> TableSpec:
    source, shards, rows = plan.source, [], 0
    assert isinstance(source, KeyedRows)
    width = row_bytes(plan.dtype, source.dim) + TAIL.itemsize
    cuts, on_repeat = (area.first_row for area, _ in plan.shards), functools.partial(repeated_id, plan.name)
    sorter = HashOrder(staging.path / ".piles", width, source.rows, cuts, on_repeat)
    for first, count in row_ranges(0, source.rows, source.dim):
        sorter.add(source.records(first, count, plan.dtype))
        advance(count * (width - TAIL.itemsize))

    for number, (area, storage) in enumerate(plan.shards):
        listed_as = staging.path / f"{stem}.{number}.rows"
        path = staging.place(listed_as.name, next(disks) if storage == "ssd" else None)
        with VirtualWriter(path, plan.dtype, source.dim) as writer:
            for records in sorter.between(area.first_row, area.first_row + area.rows):
                writer.write(records)
            shards.append(writer.finish(listed_as, area.first_row, rows, storage))
        rows += shards[-1].rows
    sorter.close()
    table = TableSpec(
        name=plan.name, rows=rows, dim=source.dim, dtype=plan.dtype, shards=shards, eviction=source.eviction
    )
    if previous := staging.previous():
        draft = staging.draft(tables=[table], features=[], embeddings=[])
        shards = [_relinked(previous, draft, shard, source.has_times) for shard in shards]
    return table.model_copy(update={"shards": shards})


def _relinked(previous: Bundle, draft: Bundle, shard: ShardSpec, with_times: bool) -> ShardSpec:
    """If the version before has the same records, its file replaces the new one, and keeps its cached rows."""
    (table,) = draft.manifest.tables
    olds = [
        (t, s)
        for t in previous.manifest.tables
        if (t.name, t.dtype, t.dim) == (table.name, table.dtype, table.dim)
        for s in t.shards
    ]
    twin = next(
        ((t, s) for t, s in olds if s.index and (s.first_bucket, s.rows) == (shard.first_bucket, shard.rows)), None
    )
    path = (draft.path / shard.file).resolve()
    if twin is None:
        return shard
    try:
        with previous.open_shard(*twin) as old, draft.open_shard(table, shard) as new:
            for theirs, ours in zip(old.scan(), new.scan(), strict=True):
                if not with_times:
                    tails_of(ours)["time"] = tails_of(theirs)["time"]
                if not np.array_equal(theirs, ours):
                    return shard
        path.with_suffix(".old").hardlink_to(old.path.resolve())
    except (BundleError, OSError):
        return shard
    path.with_suffix(".old").replace(path)
    return shard.model_copy(update={"file_id": twin[1].file_id})
