"""Writes a virtual table. Its rows are sorted through files, so that it need not fit in memory."""

import itertools
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ...bundle.encoding import row_bytes
from ...bundle.folder import Bundle
from ...bundle.manifest import BUCKETS, ShardSpec, TableSpec
from ...bundle.virtual import TAIL, VirtualWriter, buckets_of, in_hash_order, tails_of
from ...errors import BundleError
from ..sharding import TablePlan
from ..sources.keyed import KeyedRows, repeated_id
from ..sources.rows import row_ranges
from .staging import Staging

SORTED_BYTES = 64 << 20  # This many bytes are sorted at once, which takes three times as much memory.


def write_virtual(
    staging: Staging, plan: TablePlan, stem: str, disks: Iterator[Path | None], advance: Callable[[int], None]
) -> TableSpec:
    source, shards, rows = plan.source, [], 0
    assert isinstance(source, KeyedRows)
    width = row_bytes(plan.dtype, source.dim) + TAIL.itemsize
    piles = min(BUCKETS, 1 + math.ceil(source.rows * width / SORTED_BYTES))
    # Each pile is a range of buckets within one shard.
    edges = sorted({*(BUCKETS * n // piles for n in range(piles)), *(area.first_row for area, _ in plan.shards)})
    scratch = staging.path / ".piles"
    scratch.mkdir()
    for records in _chunks(plan, source):
        records = _sorted(plan, records)
        bounds = [*buckets_of(tails_of(records)["id"]).searchsorted(edges), len(records)]
        for edge, (first, end) in zip(edges, itertools.pairwise(bounds), strict=True):
            if first < end:
                with (scratch / str(edge)).open("ab") as pile:
                    pile.write(records[first:end].data)
        advance(len(records) * (width - TAIL.itemsize))

    for number, (area, storage) in enumerate(plan.shards):
        listed_as = staging.path / f"{stem}.{number}.rows"
        path = staging.place(listed_as.name, next(disks) if storage == "ssd" else None)
        with VirtualWriter(path, plan.dtype, source.dim) as writer:
            for pile_path in (scratch / str(edge) for edge in edges if 0 <= edge - area.first_row < area.rows):
                if pile_path.exists():
                    writer.write(_sorted(plan, np.fromfile(pile_path, np.uint8).reshape(-1, width)))
                    pile_path.unlink()
            shards.append(writer.finish(listed_as, area.first_row, rows, storage))
        rows += shards[-1].rows
    shutil.rmtree(scratch)
    table = TableSpec(
        name=plan.name, rows=rows, dim=source.dim, dtype=plan.dtype, shards=shards, eviction=source.eviction
    )
    if previous := staging.previous():
        draft = staging.draft(tables=[table], features=[], embeddings=[])
        shards = [_relinked(previous, draft, shard, source.has_times) for shard in shards]
    return table.model_copy(update={"shards": shards})


def _chunks(plan: TablePlan, source: KeyedRows) -> Iterator[np.ndarray]:
    parts, size_bytes = [], 0
    for first, count in row_ranges(0, source.rows, source.dim):
        parts.append(source.records(first, count, plan.dtype))
        size_bytes += parts[-1].nbytes
        if size_bytes >= SORTED_BYTES or first + count == source.rows:
            joined, parts, size_bytes = np.concatenate(parts), [], 0
            yield joined


def _sorted(plan: TablePlan, records: np.ndarray) -> np.ndarray:
    records = in_hash_order(records)
    ids = tails_of(records)["id"]
    if len(twice := ids[1:][ids[1:] == ids[:-1]]):
        raise repeated_id(plan.name, twice[0])
    return records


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
