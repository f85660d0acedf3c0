"""`coldrow.export` makes a bundle from a TorchRec model."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..bundle.plan_file import choices_of
from ..errors import ExportError
from .assemble import BundleContents, assemble
from .capture.samples import Samples
from .capture.trace import GraphValues, trace_dense
from .distributed.process_group import export_group
from .write.deltas import lineage_of

try:
    from .sources.checkpoint import Checkpoint
    from .torchrec.collection import find_collections, training_group, unwrapped
    from .torchrec.lookups import Lookups
    from .torchrec.options import TableOptions
    from .torchrec.signature import Signature
    from .torchrec.stand_ins import DenseCopy, collections_in_use
    from .torchrec.traced_features import TracedFeatures
    from .torchrec.weights import Weights, table_key
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"coldrow.export needs TorchRec and FBGEMM ({error}). Export where the model was trained, "
        "or use coldrow.export_tables, which needs neither.",
        name=error.name,
    ) from error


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
    index_remapping: Mapping[str, Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_prefix: str | None = None,
    base: int | str | os.PathLike[str] | None = None,
    changed: Mapping[str, Any] | None = None,
    update_sequence: int | None = None,
    plan: Any = None,
) -> Path:
    """Adds the next version under the model's folder `path`, and returns the version's path.

    `example_inputs` are the arguments of one call of the model. `dtype` is the row type, for all
    tables or by name; without it, float tables become int8 and quantized ones stay as they are.
    Tables named in `fused_params["__register_ssd_table_list"]` go to SSD, and the others to DRAM
    unless `storage` says otherwise. With `checkpoint`, all weights come from there. Every rank of
    a DistributedModelParallel model must make this call. With `base` and `changed`, only those rows are
    written. `update_sequence` is the last live update that the rows contain. `plan`, from
    `coldrow.plan`, settles what the other arguments leave open. docs/export.md has the rest.
    """
    if not isinstance(model, torch.nn.Module):
        raise ExportError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise ExportError(
            f"checkpoint= takes the path of a file or folder, not a {type(checkpoint).__name__}. "
            "For weights in memory, call model.load_state_dict(weights, assign=True) and leave checkpoint= out."
        )
    if checkpoint is None and checkpoint_prefix is not None:
        raise ExportError("checkpoint_prefix= means nothing without checkpoint=. Pass both, or neither.")
    lineage = lineage_of(path, base, changed, update_sequence)
    with export_group(training_group(model)) as group:
        model = unwrapped(model)
        found = find_collections(model)
        signature = Signature(model, example_inputs)
        copied = DenseCopy(model, found)
        stored = None
        if checkpoint is not None:
            tables = [table_key(collection, table) for collection in found for table in collection.configs]
            stored = Checkpoint(checkpoint, model, [*copied.module.state_dict(), *tables], checkpoint_prefix)
            stored.load_into(copied.module)

        called = sorted(collections_in_use(copied, signature), key=found.index)
        group.require_same("the tables that the model reads", [collection.path for collection in called])
        options = TableOptions(
            found,
            called,
            fused_params,
            choices_of(plan),
            dtype=dtype,
            sharding=sharding,
            storage=storage,
            index_remapping=index_remapping,
        )
        lookups = Lookups(called, options, Weights(stored, group))

        def on_graph(values: GraphValues) -> Any:
            copied.lookup = functools.partial(lookups.from_graph, values)
            return signature.call(
                copied.module, lambda name: values.get("dense", name), lambda like: TracedFeatures(values, like)
            )

        def reference(samples: Samples) -> Any:
            copied.lookup = lookups.from_sources
            return signature.call_on(copied.module, samples)

        plans, embeddings = list(lookups.plans.values()), list(lookups.embeddings.values())
        dims = {planned.name: planned.source.dim for planned in plans}
        dense = trace_dense(copied.module, on_graph, signature.example, embeddings, dims) if group.is_leader else None
        contents = BundleContents(plans, embeddings, signature.example, reference, dense, lookups.tensors)
        return assemble(path, contents, shard_dirs, lineage, group)
