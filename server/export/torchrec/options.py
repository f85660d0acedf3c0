"""Adds what TorchRec knows of a table, such as its sharding plan, to the options of `export`."""

from typing import Any

from torchrec.distributed.types import ShardingPlan

from ...errors import ExportError, quoted
from ..options import TableOptions
from ..sharding import Rectangle, TablePlan
from ..sources.keyed import KeyedRows
from ..sources.rows import RowSource
from .collection import Collection, table_names

# A table is known by its collection and its name there.
TableKey = tuple[Collection, str]


class CollectionOptions:
    """Options name a table by its name in the bundle, or by its name in its collection."""

    def __init__(self, called: list[Collection], options: TableOptions) -> None:
        self.names, self._options = table_names(called), options

    def get(self, option: str, key: TableKey) -> Any:
        return self._options.get(option, self._names_of(key))

    def plan(self, key: TableKey, source: RowSource) -> TablePlan:
        """An argument of `export` goes before what a sharded module was built with."""
        sharding, storage = self.get("sharding", key), "cpu"
        if sharding is None:
            sharding = _module_sharding(*key)
        if hasattr(sharding, "sharding_spec") and isinstance(source, KeyedRows):
            sharding = ("row_wise", len(sharding.sharding_spec.shards) if sharding.sharding_spec else 1)
        elif hasattr(sharding, "sharding_spec"):
            sharding, storage = _shards(sharding, source, key[0].configs[key[1]].num_embeddings)
        return self._options.plan(self._names_of(key), source, sharding, storage)

    def _names_of(self, key: TableKey) -> list[str]:
        return [self.names[key], f"{key[0].path}.{key[1]}", key[1]]


def sharding_by_table(plan: Any, found: list[Collection]) -> Any:
    """Keys a ShardingPlan by table. It may be for a wrapper or a part of the model, so its paths only break ties."""
    if not isinstance(plan, ShardingPlan):
        return plan
    by_table, names = {}, table_names(found)
    for path, tables in plan.plan.items():
        for table, sharding in tables.items():
            owners = [c for c in found if table in c.configs]
            exact = [c for c in owners if c.path == path]
            near = [c for c in owners if path.endswith(f".{c.path}") or c.path.endswith(f".{path}")]
            owners = exact or near or owners
            if len(owners) > 1:
                raise ExportError(
                    f"The sharding plan has table {quoted(table)} in module {quoted(path)}, and the model has "
                    "several of that name elsewhere. Make the plan for the model that is exported."
                )
            # A table that the model lacks is refused with the other unknown names.
            by_table[names[owners[0], table] if owners else table] = sharding
    return by_table


def _module_sharding(collection: Collection, table: str) -> Any:
    if not collection.sharded:
        return None
    if not collection.quantized:
        return collection.inner.module_sharding_plan[table]
    groups = collection.module.sharding_type_device_group_to_sharding_infos().values()
    return next(info.param_sharding for group in groups for info in group if info.embedding_config.name == table)


def _shards(sharding: Any, source: RowSource, unpruned_rows: int) -> tuple[Any, Any]:
    """Converts a TorchRec ParameterSharding to rectangles and their storages.

    Where training kept a table says little about serving, so most shards go to "cpu".
    """
    if sharding.sharding_spec is None:  # The table is data-parallel, so it has no shards.
        return "table_wise", "cpu"
    areas, storages = [], []
    by_rows_only = not any(shard.shard_offsets[1] for shard in sharding.sharding_spec.shards)
    for shard in sharding.sharding_spec.shards:
        (top, left), (rows, columns) = shard.shard_offsets, shard.shard_sizes
        if source.rows < top + rows <= unpruned_rows:
            top, rows = min(top, source.rows), max(0, source.rows - top)
        if by_rows_only and source.fixed_dtype:  # A plan for a quantized module counts padded bytes as columns.
            columns = source.dim
        areas.append(Rectangle(top, rows, left, columns))
        on_gpu = sharding.compute_kernel == "quant" and shard.placement.device().type == "cuda"
        storages.append("ssd" if sharding.compute_kernel == "key_value" else "cuda" if on_gpu else "cpu")
    return areas, storages
