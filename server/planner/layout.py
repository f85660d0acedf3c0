"""`coldrow.lay_out` adds a version in which rows that a trace reads together share pages on disk.

The version also lists the trace's hottest rows, so that a server's first start has a warm cache.
"""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..bundle.folder import Bundle, ModelFolder, geometry_of, versions_in
from ..bundle.manifest import Manifest, ShardSpec, TableSpec
from ..bundle.plan_file import choices_of
from ..bundle.row_layout import index_of
from ..errors import InvalidArgumentError, quoted
from ..export.distributed.process_group import ProcessGroup
from ..export.write.row_layouts import add_layout
from ..export.write.staging import staged
from ..kernels.store import cached_row_bytes
from ..models.footprint import BOOKKEEPING_BYTES
from ..models.hot_set import HotSet
from ..sizes import parse_size
from ..wire.catalog import CATALOG_TABLE
from ..workload.traces.summary import TraceSummary
from .partition import page_order
from .plan import DEFAULT_BATCH, traffic_of
from .ranked import popularity_of
from .replay import Orders, Replay, ssd_shards, uses_in_shard
from .sample import Sample, Uses, traced_sample

_LEARNED_SHARE = 0.8
_LEAST_SAMPLES = 100
_LEAST_GAIN = 0.05
_CACHE_SHARE = 0.05
_MOST_SEEDS = 1 << 22


class TableLayout(NamedTuple):
    """What a layout does for one table. Reads are per request, on the part of the trace that it was not made from."""

    reads_before: float
    reads_after: float
    rows: int
    memory_bytes: int
    reason: str  # Why it has no layout, if so.


class Layout(NamedTuple):
    path: Path
    tables: dict[str, TableLayout]
    seeded_rows: int
    notes: list[str]


def lay_out(
    path: str | os.PathLike[str],
    trace: str | os.PathLike[str],
    *,
    plan: Any = None,
    cache_size: int | str | None = None,
    batch: int = DEFAULT_BATCH,
    trace_format: str = "auto",
    trace_columns: str = "",
    on_trace: Callable[[TraceSummary], object] | None = None,
    items: str | os.PathLike[str] | None = None,
    item_column: str = "",
) -> Layout:
    """Adds a version to the model's folder `path`, with the rows of the newest. A `plan` may say what is on SSD.

    The layout learns from the first 80% of the trace and is judged on the rest, with a cache of `cache_size`, by
    default 5% of the SSD tables. A shard keeps its layout only if that saves reads, its memory taken from the cache.
    `on_trace` is given what was understood of the trace, before anything is written.
    """
    bundle = ModelFolder.at(path).open()
    choices = choices_of(plan)
    if not bundle.path.name.isdecimal():
        raise InvalidArgumentError(f"{bundle.path} is a bundle on its own. Move it to MODEL/1, and give MODEL.")
    tables = [
        t.model_copy(update={"shards": [_without_layout(shard) for shard in t.shards]}) for t in bundle.manifest.tables
    ]
    plain = bundle.manifest.model_copy(update={"tables": tables, "hot_set": None})
    _require_newest(bundle)
    plain.check_storage(choices.storages)
    manifest = plain.with_storage(choices.storages)
    cache_size = choices.cache_size if cache_size is None else cache_size
    if not manifest.stored_bytes("ssd"):
        raise InvalidArgumentError(
            f"Model {quoted(bundle.name)} has no table on SSD. Give the --plan that puts some there."
        )
    cache_bytes = int(_CACHE_SHARE * manifest.stored_bytes("ssd")) if cache_size is None else parse_size(cache_size)
    traffic = traffic_of(batch, None, 1.05, trace, trace_format, trace_columns)
    popularity = popularity_of(manifest, items, item_column)
    sample = traced_sample(bundle.name, manifest, bundle, traffic, draws_others=False, items=popularity)
    assert sample.trace
    if on_trace:
        on_trace(sample.trace)
    if sample.samples < (least := max(_LEAST_SAMPLES, 5 * sample.batch)):
        raise InvalidArgumentError(
            f"{trace} has {sample.samples} samples. Learning and judging a layout takes at least "
            f"{least}, and several for each row that matters."
        )
    orders, figures = _choose_orders({bundle.name: manifest}, sample, cache_bytes)
    hot = _hot_set_of(manifest, bundle.name, sample)
    version = _write(dataclasses.replace(bundle, manifest=plain), orders, hot)
    return Layout(version, figures, sum(len(ids) for ids, _ in hot.tables.values()), sample.notes)


def _require_newest(bundle: Bundle) -> None:
    if (newest := max(versions_in(bundle.path.parent))) != bundle.version:
        raise InvalidArgumentError(
            f"Version {newest} is newer than {bundle.path}, whose layout would bring old rows back as the newest "
            f"version. Run it again on {bundle.path.parent}."
        )


def _without_layout(shard: ShardSpec) -> ShardSpec:
    return shard.model_copy(update={"layout": None})


def _choose_orders(
    manifests: dict[str, Manifest], sample: Sample, cache_bytes: int
) -> tuple[Orders, dict[str, TableLayout]]:
    """Orders each shard's rows from the trace's start, and keeps the orders that save reads on the rest of it."""
    unseen_from = int(sample.samples * _LEARNED_SHARE)
    seen, shards = sample.before(unseen_from), list(ssd_shards(manifests))
    most_uses = _most_uses_of_a_cold_row(seen, manifests, cache_bytes)
    orders = {}
    for key, table, shard in shards:
        rows_a_page = geometry_of(table, shard).rows_per_block
        if not table.virtual and rows_a_page > 1:
            uses = uses_in_shard(seen.uses[key], table, shard)
            if len(order := _shard_order(uses, sample.batch, rows_a_page, most_uses) - shard.first_row):
                orders[shard.file_id] = order
    sizes = {
        shard.file_id: len(index_of(orders[shard.file_id], shard.rows))
        for *_, shard in shards
        if shard.file_id in orders
    }
    before = Replay(manifests, sample, None, unseen_from).reads_by_file(cache_bytes)
    while True:
        smaller = max(0, cache_bytes - sum(sizes[file_id] for file_id in orders))
        after = Replay(manifests, sample, orders, unseen_from).reads_by_file(smaller)
        kept = {
            file_id: order for file_id, order in orders.items() if after[file_id] < (1 - _LEAST_GAIN) * before[file_id]
        }
        if len(kept) == len(orders):
            if not orders or sum(after.values()) < sum(before.values()):
                break
            kept = {}
        orders = kept
    figures: dict[str, TableLayout] = {}
    for key, table, _ in shards:
        files = [shard.file_id for _, other, shard in shards if _label(other) == _label(table)]
        rows = sum(len(orders[file_id]) for file_id in files if file_id in orders)
        figures[_label(table)] = TableLayout(
            sum(before[file_id] for file_id in files),
            sum(after[file_id] for file_id in files),
            rows,
            sum(sizes[file_id] for file_id in files if file_id in orders),
            "" if rows else _why_no_layout(table, sample.uses[key]),
        )
    return orders, figures


def _most_uses_of_a_cold_row(sample: Sample, manifests: dict[str, Manifest], cache_bytes: int) -> int:
    """Rows that are asked for more often than this fill half of the cache, and will hardly ever be read."""
    counts, sizes = [np.zeros(1, np.int64)], [np.array([cache_bytes])]
    for key, table, shard in ssd_shards(manifests):
        counts.append(np.unique(uses_in_shard(sample.uses[key], table, shard).rows, return_counts=True)[1])
        sizes.append(np.full(len(counts[-1]), cached_row_bytes(table, shard) + BOOKKEEPING_BYTES))
    order = np.argsort(-(joined := np.concatenate(counts)))
    last = np.concatenate(sizes)[order].cumsum().searchsorted(cache_bytes / 2)
    return max(8, int(joined[order[last]]))


def _shard_order(uses: Uses, batch: int, rows_a_page: int, most_uses: int) -> np.ndarray:
    """Groups the rows that miss the cache by bag, or by request where samples have about one id each."""
    _, numbers, counts = np.unique(uses.rows, return_inverse=True, return_counts=True)
    missed = counts[numbers] <= most_uses
    has_bags = len(uses.rows) >= 2 * len(np.unique(uses.samples))
    bags = uses.samples if has_bags else uses.samples // batch
    return page_order(uses.rows[missed], bags[missed], rows_a_page) if missed.any() else uses.rows[:0]


def _label(table: TableSpec) -> str:
    return CATALOG_TABLE if table.holds_records else table.name


def _why_no_layout(table: TableSpec, uses: Uses) -> str:
    if table.holds_records:
        return "a candidate has one record"
    if table.virtual:
        return "it is virtual"
    if not len(uses.rows):
        return "the trace has none of its ids"
    return "a row fills a page" if geometry_of(table, table.shards[0]).rows_per_block == 1 else "it would save no reads"


def _hot_set_of(manifest: Manifest, name: str, sample: Sample) -> HotSet:
    on_ssd = {key for key, _, _ in ssd_shards({name: manifest})}
    counted = {
        key[1]: np.unique(sample.ids.get(key, sample.uses[key].rows), return_counts=True) for key in sorted(on_ssd)
    }
    every = np.concatenate([counts for _, counts in counted.values()])
    least = np.partition(every, -_MOST_SEEDS)[-_MOST_SEEDS] + 1 if len(every) > _MOST_SEEDS else 1
    uses = {table: np.log2(counts[counts >= least]).astype(np.uint8) for table, (_, counts) in counted.items()}
    return HotSet({table: (ids[counts >= least], uses[table]) for table, (ids, counts) in counted.items()})


def _write(bundle: Bundle, orders: Orders, hot: HotSet) -> Path:
    with staged(bundle.path.parent, (), ProcessGroup()) as staging:
        for file in bundle.manifest.files():
            bundle.link_or_copy(file, staging.path / file, may_point=(bundle.path / file).is_symlink())
        tables = [add_layout(staging, table, orders) for table in bundle.manifest.tables]
        fields = dict(bundle.manifest) | {"tables": tables, "hot_set": staging.add("hot.safetensors", hot.to_bytes())}
        del fields["created"]
        _require_newest(bundle)
        return staging.publish(staging.draft(**fields).manifest)
