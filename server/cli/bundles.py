"""`coldrow inspect` and `coldrow verify`."""

import contextlib
import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ..bundle.catalog_spec import CatalogSpec
from ..bundle.folder import Bundle, ModelFolder, geometry_of
from ..bundle.manifest import STORAGES, EmbeddingSpec, MergeRule, TableSpec
from ..bundle.warm_up_batch import WarmUpBatch
from ..errors import BundleError, StorageError, listed, quoted
from ..reports.progress import byte_progress
from ..reports.terminal import show, show_table
from ..sizes import format_size
from ..system.imports import lasting_objects

ModelPath = Annotated[Path, typer.Argument(help="A model's folder, or one version in it.")]
Version = Annotated[int | None, typer.Option(help="The version, instead of the newest.")]
_MOST_REASONS = 10


def inspect(
    path: ModelPath,
    version: Version = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the manifest as JSON.")] = False,
) -> None:
    """Show a bundle's tables, features, inputs, outputs and stages, and whether its requests are merged."""
    folder = ModelFolder.at(path)
    bundle = folder.open(version)
    manifest = bundle.manifest
    if as_json:
        print(json.dumps({"name": folder.name, "version": bundle.version} | manifest.model_dump(), indent=1))
        return

    versions = ", ".join(map(str, folder.versions()))
    show(f"{folder.name}, version {bundle.version} (of {versions}), exported {manifest.created}")
    if manifest.lineage:
        show(f"Its lineage is {quoted(manifest.lineage)}.")
    if manifest.update_sequence:
        show(f"It contains the live updates up to {manifest.update_sequence}.")
    sizes = {storage: manifest.stored_bytes(storage) for storage in STORAGES}
    show("Rows: " + ", ".join(f"{format_size(size)} on {storage}" for storage, size in sizes.items() if size))
    show_table(
        ["Table", ">Rows", ">Dim", "Type", ">Size", "Storage"],
        [
            (
                t.name,
                t.rows,
                t.dim,
                t.dtype,
                format_size(t.size_bytes),
                ", ".join([_storage([s.storage for s in t.shards]), *_notes(t)]),
            )
            for t in manifest.embedding_tables
        ],
    )
    records = {table.name: table for table in manifest.tables if table.holds_records}
    show_table(
        ["Embedding", "Feature", "Table", "Pooling"],
        [(e.name, e.feature, e.table, _pooling(e)) for e in manifest.embeddings if e.table not in records],
    )
    if manifest.catalog:
        _show_catalog(manifest.catalog, list(records.values()))
    if not manifest.dense:
        show("No dense part: the model answers lookup only.")
        return
    sides = {"input": manifest.dense.inputs, "output": manifest.dense.outputs}
    show_table(
        ["Dense", "Name", "Type", "Shape"],
        [(side, spec.name, spec.dtype, spec.shape) for side, specs in sides.items() for spec in specs],
    )
    if (recipe := manifest.dense.recipe) and recipe.fields:
        show_table(
            ["Field", "Ids", "Goes into"],
            [
                (f.name, "any" if f.takes_any_id else f"{f.first_id} to {f.id_limit - 1}", ", ".join(f.lookups))
                for f in recipe.fields
            ],
        )
    show(f"The dense part has {format_size(manifest.dense.weights.size_bytes)} of weights.")
    _show_graph(bundle)


def _show_catalog(catalog: CatalogSpec, tables: list[TableSpec]) -> None:
    size = format_size(sum(table.size_bytes for table in tables))
    by_width = ", ".join(f"{table.rows:,} of {format_size(table.row_bytes)}" for table in tables if table.rows)
    show(f"The catalog has {sum(table.rows for table in tables):,} items in {size}. Its records: {by_width or 'none'}.")
    inputs = [spec.name + (f"{spec.columns}" if spec.columns else "") for spec in catalog.inputs]
    show(f"The items give {listed([*(feature.name for feature in catalog.features), *inputs])}.")
    show(f"The records store the vectors of {listed(spec.embedding for spec in catalog.stored)}.")


def _show_graph(bundle: Bundle) -> None:
    """Shows the stages, their back ends and whether requests merge. Only this part of the command needs PyTorch."""
    with lasting_objects():
        import torch

        from ..dense.dense_part import DensePart
        from ..dense.made_up import compile_ahead
        from ..system.torch_internals import named_arguments

    part = DensePart.load(bundle, torch.device("cpu"), is_quiet=True)
    spec, obstacle, rows = part.spec, part.obstacle, []
    for number, (stage, _) in enumerate(part.id_stages, 1):
        names = [named_arguments(step.operator, step.args, step.kwargs)["embedding"] for step in stage.lookups]
        rows.append((number, len(stage.program.steps), f"looks up {listed(names)}"))
    rows.append((len(rows) + 1, len(part.last_stage.program.steps), "gives the outputs"))
    show_table([">Stage", ">Operators", "Then"], rows)

    warm_up_batch = None
    with contextlib.suppress(BundleError):
        warm_up_batch = WarmUpBatch.of(bundle)
    compile_ahead(part, bundle.manifest, warm_up_batch)
    if found := part.back_ends():
        native = f", coldrow's native kernels {found.native}," if found.native else ""
        show(f"On a CPU, ONNX Runtime runs {found.onnx_runtime} operator(s){native} and PyTorch {found.pytorch}.")
        for reason in found.reasons[:_MOST_REASONS]:
            show(f"  {reason}.")
        if found.pytorch and not found.reasons:
            show("  They are too few to gain from ONNX Runtime.")
    else:
        show("The model takes no made-up batch, so its first request settles which back ends run it.")
    if spec.dtype != "fp32":
        show(f"Its large linear layers multiply in {spec.dtype}.")
        for change in spec.changes:
            show(f"  At export, {change}.")

    conditions = [_condition(rule) for rule in spec.merge_rules]
    conditions += ["a request has two or more samples"] * (spec.fewest_merged_samples > 1)
    conditions += ["every free size is 2 or more"] * (spec.smallest_merged_size > 1)
    if not spec.batchable:
        show(f"Requests run apart, because {obstacle}.")
        return
    show(f"Requests can be merged if {', and '.join(conditions)}." if conditions else "Requests can be merged.")
    if obstacle:
        show(f"That rests on merge=True and has no proof, because {obstacle}.")


def verify(path: ModelPath, version: Version = None) -> None:
    """Check every page and file of a bundle against its checksum."""
    bundle = ModelFolder.at(path).open(version)
    files = [geometry_of(table, shard) for table in bundle.manifest.tables for shard in table.row_files()]
    with byte_progress("Verifying", sum(file.file_bytes for file in files)) as advance:
        faults = bundle.verify(advance)
    if faults:
        raise StorageError("\n".join([f"{bundle.path} is damaged.", *faults]))
    show(f"{bundle.path} is sound: {len(files)} table file(s), {format_size(sum(f.file_bytes for f in files))}.")


def _storage(storages: list[str]) -> str:
    if len(storages) == 1:
        return storages[0]
    return "shards: " + ", ".join(f"{count} on {storage}" for storage, count in Counter(storages).items())


def _notes(table: TableSpec) -> list[str]:
    notes = ["virtual"] if table.virtual else []
    notes += [f"evicts by {table.eviction.kind}"] if table.eviction else []
    copied = sum(shard.layout.rows for shard in table.shards if shard.layout)
    notes += [f"{copied:,} rows laid out"] if copied else []
    in_runs = sum(run.rows for shard in table.column_bands()[0] for run in shard.runs)
    notes += [f"{in_runs:,} rows in {len(table.runs)} run(s)"] if table.runs else []
    changed = sum(delta.ids.size_bytes // 8 for delta in table.deltas)
    return notes + ([f"{changed:,} rows in {len(table.deltas)} delta(s)"] if table.deltas else [])


def _pooling(embedding: EmbeddingSpec) -> str:
    notes = {
        "weighted": embedding.weighted,
        "by position": embedding.position_weights,
        "remapped": embedding.remap,
    }
    return ", ".join([embedding.pooling, *(note for note, applies in notes.items() if applies)])


def _condition(rule: MergeRule) -> str:
    if rule.as_long_as:
        return f"{quoted(rule.feature)} has the lengths of {quoted(rule.as_long_as)}"
    count = f"at least {rule.shortest}" if rule.longest is None else f"{rule.shortest} to {rule.longest}"
    return f"each bag of {quoted(rule.feature)} has {rule.shortest if rule.shortest == rule.longest else count} id(s)"


def register(app: typer.Typer) -> None:
    app.command()(inspect)
    app.command()(verify)
