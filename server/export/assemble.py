"""Every export ends with the same steps: it writes the bundle, checks it and publishes it."""

import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch

from ..bundle.folder import Bundle
from ..bundle.manifest import Argument, DenseSpec, EmbeddingSpec, FeatureSpec, Manifest, TableSpec
from ..errors import ExportError, listed, quoted
from ..graph.merging import merging_of
from ..graph.stored import InputKind
from ..graph.wiring import check_shapes
from ..sizes import format_size
from ..wire.catalog import Catalog
from .capture.samples import Samples
from .capture.trace import TracedDense
from .catalog.write import inherited_catalog, with_catalog
from .distributed.process_group import ProcessGroup
from .distributed.sharded_table import ShardedRows, fetch_rows
from .sharding import TablePlan
from .verify.check import BundleCheck, Reference
from .verify.precision import Precision, warn_of_return_to_fp32, with_precision
from .write.deltas import History, write_deltas
from .write.row_layouts import inherit_layouts
from .write.staging import Staging, staged
from .write.tables import write_tables

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BundleContents:
    plans: list[TablePlan]
    embeddings: list[EmbeddingSpec]
    example: Samples
    # `reference` computes what `predict` must return, or what `lookup` must when there is no dense part.
    reference: Reference
    dense: TracedDense | None
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    arguments: list[Argument] = field(default_factory=list)
    merge: bool | None = None
    catalog: Catalog | None = None
    precision: Precision = field(default_factory=Precision)

    def __post_init__(self) -> None:
        if not isinstance(self.merge, bool | None):
            raise ExportError(f"merge= takes True, False or None, not {quoted(self.merge)}.")
        if self.catalog is not None and self.dense is None:
            raise ExportError("A catalog's items are ranked by the dense part. Pass dense= too.")


def check_catalog(catalog: object) -> None:
    if not isinstance(catalog, Catalog | None):
        raise ExportError(f"catalog= takes a coldrow.Catalog, or one from Catalog.from_parquet, not {quoted(catalog)}.")


def embedding_names(pairs: list[tuple[str, str]]) -> list[str]:
    """Names (feature, table) pairs as TorchRec does: `F`, or `F@T` when several tables take F."""
    uses = Counter(feature for feature, _ in pairs)
    return [feature if uses[feature] == 1 else f"{feature}@{table}" for feature, table in pairs]


def assemble(
    path: str | os.PathLike[str],
    contents: BundleContents,
    shard_dirs: Sequence[str | os.PathLike[str]],
    history: History,
    group: ProcessGroup | None = None,
) -> Path:
    """Every rank writes the shards that it holds. The leader (rank 0) writes the rest, checks and publishes."""
    group = group or ProcessGroup()
    group.require_same("the tables' types, shards or storage", [(p.name, p.dtype, p.shards) for p in contents.plans])
    sharded_sources = [plan.source for plan in contents.plans if isinstance(plan.source, ShardedRows)]
    with staged(path, shard_dirs, group) as staging:
        if history.base:
            tables = write_deltas(staging, contents.plans, history.base, history.changed)
        else:
            tables = write_tables(staging, contents.plans, group)
        if not group.is_leader:
            fetch_rows(sharded_sources, lambda: None)
            return group.all_gather(Path())[0]

        tables = [
            t.model_copy(update={"fixed": t.fixed if history.base else p.fixed, "has_dense_copy": p.has_dense_copy})
            for t, p in zip(tables, contents.plans, strict=True)
        ]
        _warn_of_leaving_ssd(staging, tables)
        tensors, (tables, hot_set) = contents.tensors, inherit_layouts(staging, tables)
        draft = staging.draft(
            tables=tables,
            hot_set=hot_set,
            update_sequence=history.update_sequence,
            lineage=history.lineage,
            tensors=staging.add("tensors.safetensors", safetensors.numpy.save(tensors)) if tensors else None,
            **_wiring(staging, contents),
        )
        if contents.dense and contents.dense.sizes.has_conditions:
            draft, contents = _with_size_conditions(staging, draft, contents, contents.dense)
        check = BundleCheck(draft, contents.example, contents.dense.untraced_sizes if contents.dense else ())
        fetch_rows(sharded_sources, lambda: check.rehearse(contents.reference))
        draft = dataclasses.replace(draft, manifest=_checked(staging, draft.manifest, contents, check, history))
        if contents.precision.dtype != "fp32":
            dense = with_precision(draft, contents.precision)
            draft = dataclasses.replace(draft, manifest=draft.manifest.model_copy(update={"dense": dense}))
        elif contents.dense:
            warn_of_return_to_fp32(history.base or staging.previous())
        return group.all_gather(staging.publish(_with_items(staging, draft, contents, history)))[0]


def _with_items(staging: Staging, draft: Bundle, contents: BundleContents, history: History) -> Manifest:
    if contents.catalog is not None:
        return with_catalog(staging, draft, contents.catalog, contents.example)
    if history.base and history.base.manifest.catalog:
        return inherited_catalog(staging, draft, history.base)
    if (previous := staging.previous()) and previous.manifest.catalog:
        log.warning(
            f"Version {previous.version} has a catalog and this one has none, so it will refuse every call of rank. "
            "Give catalog=, or --catalog."
        )
    return draft.manifest


def _warn_of_leaving_ssd(staging: Staging, tables: list[TableSpec]) -> None:
    """An export that forgets `storage` makes a version that may not fit in the servers' memory."""
    if (previous := staging.previous()) is None:
        return
    settled = {t.name for t in tables if t.fixed or any(shard.storage == "ssd" for shard in t.shards)}
    left = [
        t
        for t in previous.manifest.embedding_tables
        if t.name not in settled and any(s.storage == "ssd" for s in t.shards)
    ]
    if left:
        log.warning(
            f"Version {previous.version} serves the table(s) {listed(t.name for t in left)} "
            f"({format_size(sum(t.size_bytes for t in left))}) from SSD, and this version does not. Servers will hold "
            "them in memory, if the model still has them. To keep them on SSD, name them in storage= on every export."
        )


def _with_size_conditions(
    staging: Staging, draft: Bundle, contents: BundleContents, dense: TracedDense
) -> tuple[Bundle, BundleContents]:
    """Makes the graph refuse the sizes that its trace does not hold for. The draft answers for the doubtful ones."""
    check = BundleCheck(draft, contents.example)
    graph = dense.sizes.with_conditions(
        dense.graph, contents.example, lambda batches: check.is_exact(contents.reference, batches, dense.is_half)
    )
    contents = dataclasses.replace(contents, dense=dataclasses.replace(dense, graph=graph))
    manifest = draft.manifest.model_copy(update=_wiring(staging, contents))
    return dataclasses.replace(draft, manifest=manifest), contents


def _checked(
    staging: Staging, manifest: Manifest, contents: BundleContents, check: BundleCheck, history: History
) -> Manifest:
    is_half, fault = (contents.dense.is_half, contents.dense.likely_fault) if contents.dense else (False, "")
    check.compare(contents.reference, is_half, history.base is not None, fault)
    manifest = check.with_recipe(manifest)
    if not (contents.dense and manifest.dense):
        return manifest
    dense, unpooled = _with_merging(manifest, contents.dense, contents.merge, check), _unpooled(contents)
    manifest = manifest.model_copy(update={"dense": dense})
    if batch := check.warm_up_batch(manifest, unpooled, _unpooled(contents, ["values"])):
        data = safetensors.torch.save(contents.dense.weights, batch.metadata())
        dense = dense.model_copy(update={"weights": staging.add(dense.weights.file, data)})
    else:
        log.warning("The model takes no made-up batch, so a server will not warm it up before its first request.")
    return manifest.model_copy(update={"dense": dense})


def _with_merging(manifest: Manifest, traced: TracedDense, merge: bool | None, check: BundleCheck) -> DenseSpec:
    """The draft has merge=False, so that loading it proves nothing and logs nothing."""
    draft = manifest.dense
    assert draft
    asked = draft.model_copy(update={"merge": merge, "batchable": traced.has_row_for_each_sample})
    dense, obstacle, _ = merging_of(traced.graph, traced.weights, manifest.model_copy(update={"dense": asked}))
    if not dense.batchable and merge:
        raise ExportError(f"merge=True cannot apply, as {obstacle}. Leave merge= out, or give it a batch axis.")
    if not dense.batchable and merge is None:
        log.warning(f"A server will not merge this model's requests, because {obstacle}. See docs/merging.md.")
    if not dense.batchable or check.confirms_merging(dense, traced.is_half):
        return dense
    log.warning(
        "Some samples get other answers together than apart, "
        + ("and merge=True lets a server merge them all the same." if merge else "so a server will not merge requests.")
    )
    return dense if merge else draft


def _unpooled(
    contents: BundleContents, kinds: Sequence[InputKind] = ("rows", "values", "lengths", "weights")
) -> set[str]:
    """Returns the features that reach the dense part as a graph input of one of the given kinds."""
    feature_of = {embedding.name: embedding.feature for embedding in contents.embeddings}
    inputs = [item for item in contents.dense.graph.inputs if item.kind in kinds] if contents.dense else []
    return {feature_of[item.source] if item.kind == "rows" else item.source for item in inputs}


def _features(contents: BundleContents) -> list[FeatureSpec]:
    read = {e.feature for e in contents.embeddings} | _unpooled(contents)
    weighted = {e.feature for e in contents.embeddings if e.weighted} | _unpooled(contents, ["weights"])
    return [
        FeatureSpec(name=f, required=f in read, weighted=f in weighted, example_length=float(bags.lengths.mean()))
        for f, bags in contents.example.sparse.items()
    ]


def _wiring(staging: Staging, contents: BundleContents) -> dict[str, Any]:
    """Writes the dense part, and returns the manifest's fields that connect it with the tables."""
    computed = contents.dense.computed if contents.dense else []
    computed_features = [
        FeatureSpec(name=e.feature, required=False, weighted=e.weighted, computed=True) for e in computed
    ]
    return {
        "features": _features(contents) + computed_features,
        "embeddings": contents.embeddings + computed,
        "dense": _write_dense(staging, contents.dense, contents) if contents.dense else None,
    }


def _write_dense(staging: Staging, dense: TracedDense, contents: BundleContents) -> DenseSpec:
    used = {spec.name for spec in dense.inputs}
    given = dict.fromkeys([*contents.example.dense, *(argument.input for argument in contents.arguments)])
    spec = DenseSpec(
        graph=staging.add("dense.json", dense.graph.to_bytes()),
        weights=staging.add("dense.safetensors", safetensors.torch.save(dense.weights)),
        inputs=dense.inputs,
        outputs=dense.outputs,
        ignored_inputs=[name for name in given if name and name not in used],
        batchable=False,
        merge=False,
        arguments=contents.arguments,
    )
    try:
        check_shapes(spec)
    except ValueError as error:
        raise ExportError(f"The model cannot be served, as {error}. Reshape that input, or split it.") from None
    return spec
