"""Settles each table's options. Arguments of `export` go before what a sharded module was built with."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torchrec.distributed.types import ShardingPlan

from ...bundle.plan_file import Choices
from ...errors import ExportError, quoted
from ..sharding import SSD_TABLES_KEY, Rectangle, TablePlan, check_table_names, plan_table, ssd_table_names
from ..sources.keyed import KeyedRows
from ..sources.rows import RowSource
from . import internals
from .collection import Collection, table_names

# A table is known by its collection and its name there.
TableKey = tuple[Collection, str]


class TableOptions:
    """Options name a table by its name in the bundle, or by its name in its collection."""

    def __init__(
        self, found: list[Collection], called: list[Collection], fused_params: Any, plan: Choices, **options: Any
    ) -> None:
        self.names = table_names(called)
        if not isinstance(options["dtype"], Mapping):
            options["dtype"] = dict.fromkeys(self.names.values(), options["dtype"])
        if isinstance(options["sharding"], ShardingPlan):
            options["sharding"] = self._by_table(options["sharding"], found)
        sharders = [internals.fused_params(c.module) for c in found if c.sharded and c.quantized]
        given = sharders if fused_params is None else [fused_params]
        options[SSD_TABLES_KEY] = {name: "ssd" for params in given for name in ssd_table_names(params)}

        options["plan"] = plan.tables
        self._options: dict[str, Any] = {name: {} if values is None else values for name, values in options.items()}
        known = dict.fromkeys([*self.names.values(), *(table for c in found for table in c.configs)])
        for option, values in self._options.items():
            if not isinstance(values, Mapping):
                raise ExportError(f"{option}= must be a dict by table name, not {quoted(values)}.")
            check_table_names(option, values, known)

    def get(self, option: str, key: TableKey) -> Any:
        values = self._options[option]
        return values.get(self.names[key], values.get(key[1]))

    def plan(self, key: TableKey, source: RowSource) -> TablePlan:
        name, sharding, on_ssd = self.names[key], self.get("sharding", key), self.get(SSD_TABLES_KEY, key)
        planned: Any = "cpu"
        dtype, choice, named = self.get("dtype", key), self.get("plan", key), self.get("storage", key) or on_ssd
        if sharding is None:
            sharding = _module_sharding(*key) or (choice and choice.sharding)
        if choice and not source.fixed_dtype:
            dtype = dtype or choice.dtype
        if hasattr(sharding, "sharding_spec") and isinstance(source, KeyedRows):
            sharding = ("row_wise", len(sharding.sharding_spec.shards) if sharding.sharding_spec else 1)
        elif hasattr(sharding, "sharding_spec"):
            sharding, planned = _shards(sharding, source, key[0].configs[key[1]].num_embeddings)
        plan = plan_table(name, source, dtype, sharding, named or (choice and choice.storage) or planned)
        if on_ssd and all(storage != "ssd" for _, storage in plan.shards):
            raise ExportError(f"Table {quoted(name)} is in {SSD_TABLES_KEY}, but storage= puts none of it on SSD.")
        return dataclasses.replace(plan, fixed=bool(named))

    def _by_table(self, plan: ShardingPlan, found: list[Collection]) -> dict[str, Any]:
        """Keys a plan by table. It may be for a wrapper or a part of the model, so its module paths only break ties."""
        by_table = {}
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
                if not owners:
                    by_table[table] = sharding  # `check_table_names` refuses it with the other unknown names.
                elif name := self.names.get((owners[0], table)):
                    by_table[name] = sharding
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
        return None, "cpu"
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
