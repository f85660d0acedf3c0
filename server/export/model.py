"""`coldrow.export`: a bundle from a TorchRec model."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..bundle.manifest import EmbeddingSpec
from ..errors import ExportError, quoted
from .assemble import Contents, assemble, embedding_names
from .layout import SSD_TABLES_KEY, TablePlan, check_table_names, plan_table, ssd_table_names
from .reference import embed
from .samples import Samples
from .trace import GraphValues, trace_dense

try:
    from .collection import Collection, Use, find_collections
    from .signature import Signature, bags_of
    from .stand_ins import DenseCopy, collections_in_use
    from .traced_features import TracedFeatures
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"coldrow.export needs TorchRec and FBGEMM ({error}). Export where the model was trained, "
        "or use coldrow.export_tables, which needs neither.",
        name=error.name,
    ) from error

# A table is known by its collection and its name there.
TableKey = tuple[Collection, str]


def export(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any,
    *,
    dtype: str | Mapping[str, str] | None = None,
    fused_params: Mapping[str, Any] | None = None,
    sharding: Any = None,
    storage: Mapping[str, str | Sequence[str]] | None = None,
    shard_dirs: Sequence[str | os.PathLike[str]] = (),
) -> Path:
    """Adds the next version under the model's folder `path`, and returns the version's path.

    `example_inputs` are the arguments of one call of the model. `dtype` is the row type, for all
    tables or by name; without it, float tables become int8 and quantized ones stay as they are.
    Tables named in `fused_params["__register_ssd_table_list"]` go to SSD, and the others to DRAM
    unless `storage` says otherwise. docs/export.md has the rest.
    """
    found = find_collections(model)
    signature = Signature(model, example_inputs)
    copied = DenseCopy(model, found)
    names = _table_names(found)
    options = _TableOptions(names, dtype, fused_params, sharding, storage)
    called = collections_in_use(copied, signature)
    collections = [collection for collection in found if collection in called]
    plans = {key: options.plan(key) for key in names if key[0] in called}

    uses = [(collection, use) for collection in collections for use in collection.uses]
    labels = embedding_names([(use.feature, names[collection, use.table]) for collection, use in uses])
    embeddings = {
        (collection, use): EmbeddingSpec(
            name=label,
            feature=use.feature,
            table=names[collection, use.table],
            pooling=use.pooling,
            weighted=collection.weighted,
        )
        for label, (collection, use) in zip(labels, uses, strict=True)
    }

    def on_graph(values: GraphValues) -> Any:
        def lookup(collection: Collection, features: Any) -> Any:
            own = {use: embeddings[collection, use].name for use in collection.uses}
            if collection.pooled:
                return collection.pooled_output(values.pooled(own[collection.uses[0]], own[collection.uses[-1]]))
            return collection.unpooled_output(features, lambda use: values.get("rows", own[use]))

        copied.lookup = lookup
        return signature.call(
            copied.module, lambda name: values.get("dense", name), lambda like: TracedFeatures(values, like)
        )

    def look_up_sources(collection: Collection, features: Any) -> Any:
        if collection.quantized and collection.module.device.type == "cpu":
            return collection.module(features)

        def rows(use: Use) -> torch.Tensor:
            bags = bags_of(features[use.feature])
            return embed(plans[collection, use.table], use.pooling, bags, collection.weighted)

        return collection.output(features, rows)

    def reference(samples: Samples) -> Any:
        copied.lookup = look_up_sources
        return signature.call_on(copied.module, samples)

    specs = list(embeddings.values())
    dims = {plan.name: plan.source.dim for plan in plans.values()}
    dense = trace_dense(copied.module, on_graph, signature.example, specs, dims)
    return assemble(path, Contents(list(plans.values()), specs, signature.example, reference, dense), shard_dirs)


def _table_names(collections: list[Collection]) -> dict[TableKey, str]:
    """A table keeps its name, unless another collection has one of that name too."""
    keys = [(collection, table) for collection in collections for table in collection.configs]
    uses = Counter(table for _, table in keys)
    return {(c, table): table if uses[table] == 1 else f"{c.path}.{table}" for c, table in keys}


class _TableOptions:
    """Options name a table by its name in the bundle, or by its name in its collection."""

    def __init__(self, names: dict[TableKey, str], dtype: Any, fused_params: Any, sharding: Any, storage: Any):
        self._names = names
        self._dtypes = dtype if isinstance(dtype, Mapping) else dict.fromkeys(names.values(), dtype)
        self._on_ssd = dict.fromkeys(ssd_table_names(fused_params), "ssd")
        self._shardings, self._storages = sharding or {}, storage or {}
        known = dict.fromkeys([*names.values(), *(table for _, table in names)])
        for option, values in (
            ("dtype", self._dtypes),
            (SSD_TABLES_KEY, self._on_ssd),
            ("sharding", self._shardings),
            ("storage", self._storages),
        ):
            if not isinstance(values, Mapping):
                raise ExportError(f"{option}= must be a dict by table name, not {quoted(values)}.")
            check_table_names(option, values, known)

    def plan(self, key: TableKey) -> TablePlan:
        (collection, table), name = key, self._names[key]
        dtype, on_ssd, sharding, storage = (
            values.get(name, values.get(table))
            for values in (self._dtypes, self._on_ssd, self._shardings, self._storages)
        )
        plan = plan_table(name, collection.source(table), dtype, sharding, storage or on_ssd or "cpu")
        if on_ssd and all(own != "ssd" for _, own in plan.shards):
            raise ExportError(f"Table {quoted(name)} is in {SSD_TABLES_KEY}, but storage= puts none of it on SSD.")
        return plan
