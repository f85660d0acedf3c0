"""Writes layouts, the row orders that `lay_out` makes, and carries them from one version to the next."""

import contextlib
from collections.abc import Mapping

import numpy as np

from ...bundle.folder import Bundle, geometry_of
from ...bundle.manifest import FileSpec, LayoutSpec, ShardSpec, TableSpec
from ...bundle.row_layout import index_of, order_of, write_packed
from ...bundle.table_file import TableFile
from ...errors import BundleError
from .staging import Staging


def add_layout(staging: Staging, table: TableSpec, orders: Mapping[str, np.ndarray]) -> TableSpec:
    """Adds a layout to each shard whose file id is in `orders`. The shards' files must be in the staging folder."""

    def laid_out(shard: ShardSpec) -> ShardSpec:
        if (order := orders.get(shard.file_id)) is None:
            return shard
        path, stem = staging.path / shard.file, shard.file.removesuffix(".rows")
        with TableFile(path, geometry_of(table, shard)) as source:
            target = staging.place(f"{stem}.packed", path.resolve().parent if path.is_symlink() else None)
            file_id = write_packed(source, order, target)
        index = staging.add(f"{stem}.layout", index_of(order, shard.rows))
        layout = LayoutSpec(file=f"{stem}.packed", file_id=file_id, rows=len(order), index=index)
        return shard.model_copy(update={"layout": layout})

    return table.model_copy(update={"shards": [laid_out(shard) for shard in table.shards]})


def inherit_layouts(staging: Staging, tables: list[TableSpec]) -> tuple[list[TableSpec], FileSpec | None]:
    """Gives shards the layouts that they had in the previous version. Returns the tables and its seeded hot set."""
    previous, hot_set = staging.previous(), None
    if previous is None:
        return tables, None
    with contextlib.suppress(BundleError):  # A hot set only saves reads, so a damaged one is left behind.
        hot_set = staging.add(spec.file, previous.read(spec)) if (spec := previous.manifest.hot_set) else None
    return [add_layout(staging, table, _orders(previous, table)) for table in tables], hot_set


def _orders(previous: Bundle, table: TableSpec) -> dict[str, np.ndarray]:
    shards = [shard for old in previous.manifest.tables if old.name == table.name for shard in old.shards]
    olds = {(old.first_row, old.rows, old.first_column): old.layout for old in shards}
    orders = {}
    for shard in () if table.virtual else table.shards:
        if not shard.layout and (layout := olds.get((shard.first_row, shard.rows, shard.first_column))):
            with contextlib.suppress(BundleError):
                orders[shard.file_id] = order_of(previous.read(layout.index), shard.rows)
    return orders
