"""`coldrow.export` makes a bundle from a PyTorch model."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..bundle.manifest import EmbeddingSpec
from ..bundle.plan_file import choices_of
from ..errors import ExportError
from ..wire.catalog import Catalog
from ..wire.inputs import Inputs
from .assemble import BundleContents, assemble, check_catalog
from .capture.batch_axis import with_batch_axes
from .capture.encoders import padding_shows, zeroed_padding
from .capture.modules import ModelFailure, dense_copy, running, unwrapped, walk, with_tensors
from .capture.quantized import float_layers
from .capture.samples import Samples
from .capture.signature import Signature
from .capture.sizes import axes_that_may_vary
from .capture.trace import GraphValues, TracedDense, trace_dense
from .distributed.process_group import ProcessGroup, export_group
from .options import TableOptions
from .plain.lookups import PlainLookups
from .plain.offsets import guard_bags
from .plain.tables import PlainTable, find_embeddings, stand_ins, warn_of_large
from .sharding import ssd_table_names
from .sources.checkpoint import Checkpoint
from .verify.precision import DEFAULT_TOLERANCE, precision_of
from .write.deltas import history_of

if TYPE_CHECKING:
    from .torchrec.part import TorchRecPart


def export(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any,
    *,
    method: str = "forward",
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
    merge: bool | None = None,
    catalog: Catalog | None = None,
    lineage: str | None = None,
    dense_dtype: str = "fp32",
    validation: Iterable[Any] | None = None,
    dense_tolerance: float = DEFAULT_TOLERANCE,
) -> Path:
    """Adds the next version under the model's folder `path`, and returns the version's path.

    `example_inputs` are the arguments of one call of the model, or of its `method`. Tables named in
    `fused_params["__register_ssd_table_list"]` go to SSD, and the others to DRAM unless `storage` says otherwise.
    An nn.Embedding or nn.EmbeddingBag becomes a table only if that list, `storage` or `plan` has its module path,
    or a pattern with `*` that matches it. `dtype` is the row type, for all tables or by name; without it, float
    tables become int8 and quantized ones stay as they are. `merge` overrules what the graph shows about merging
    requests. With `checkpoint`, all weights come from there. Every rank of
    a DistributedModelParallel model must make this call. With `base` and `changed`, only those rows are
    written. `update_sequence` is the last live update that the rows contain. `plan`, from
    `coldrow.plan`, settles what the other arguments leave open. `catalog` adds the items that `rank` takes by id.
    `lineage` names the training run, whose live updates other runs' versions do not take.
    `dense_dtype` "int8" or "bf16" lowers the precision of large linear layers, unless that changes the scores or their
    order on the `validation` batches by more than `dense_tolerance`. docs/export.md has the rest.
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
    check_catalog(catalog)
    history = history_of(path, base, changed, update_sequence, lineage)
    with export_group(_training_group(model)) as group:
        model = unwrapped(model)
        signature = Signature(model, example_inputs, method)
        torchrec = _torchrec_part(model, signature)
        to_inputs = functools.partial(_inputs_of, model, method)
        precision = precision_of(dense_dtype, validation, dense_tolerance, to_inputs)
        all_params = torchrec.sharders_params() if torchrec and fused_params is None else [fused_params]
        options = TableOptions(
            [name for params in all_params for name in ssd_table_names(params)],
            choices_of(plan),
            [table.name for table in history.base.manifest.tables] if history.base else [],
            dtype=dtype,
            sharding=torchrec.sharding_by_table(sharding) if torchrec else sharding,
            storage=storage,
            index_remapping=index_remapping,
        )
        copied = _CopiedModel(model, signature, torchrec, options, checkpoint, checkpoint_prefix)
        contents = dataclasses.replace(copied.contents(group), merge=merge, catalog=catalog, precision=precision)
        return assemble(path, contents, shard_dirs, history, group)


class _CopiedModel:
    """Holds two copies of a model without its tables: one to trace, and one that runs as the bundle's reference."""

    def __init__(
        self,
        model: torch.nn.Module,
        signature: Signature,
        torchrec: "TorchRecPart | None",
        options: TableOptions,
        checkpoint: str | os.PathLike[str] | None,
        checkpoint_prefix: str | None,
    ) -> None:
        self._signature, self._torchrec, self._options = signature, torchrec, options
        collections, taken = (torchrec.module_types, torchrec.table_names) if torchrec else ((), [])
        modules = [(path, module) for path, module in walk(model, collections) if not isinstance(module, collections)]
        # A name that a TorchRec table has too means that table.
        embeddings = [embedding for embedding in find_embeddings(modules) if embedding.name not in taken]
        self._tables = tables = [PlainTable(e) for e in embeddings if options.places(e.paths, by_pattern=e.has_rows)]
        others = [e for e in embeddings if not options.places(e.paths, by_pattern=e.has_rows)]
        options.check_names(
            [*taken, *(path for table in tables for path in table.paths)], [path for e in others for path in e.paths]
        )
        warn_of_large(others)

        replaced = stand_ins(tables, (module for _, module in modules))
        other_stand_ins = float_layers(modules) | (torchrec.stand_ins.by_id if torchrec else {})
        self._traced = dense_copy(model, collections, replaced | other_stand_ins)
        if not signature.keyed:  # Offsets that come from a KeyedJaggedTensor are in order.
            guard_bags(self._traced, [table.placeholder for table in tables])
        self._checkpoint = None
        if checkpoint is not None:
            keys = [*self._traced.state_dict(), *(torchrec.checkpoint_keys if torchrec else ())]
            self._checkpoint = Checkpoint(checkpoint, model, keys, checkpoint_prefix)
            self._checkpoint.load_into(self._traced, [table.placeholder for table in tables])
        for table in tables:
            table.settle(options, self._checkpoint)
        self._runnable = self._new_runnable()
        self._zeroes_padding = False

    def contents(self, group: ProcessGroup) -> BundleContents:
        torchrec = self._torchrec
        if torchrec:
            torchrec.find_called(self._runnable, group, bool(self._tables))
            torchrec.settle(self._options, self._checkpoint, group)
        else:
            self._try(Samples(1, self._signature.dense, {}))
        example = with_batch_axes(torchrec.example if torchrec else Samples(1, self._signature.dense, {}), self._takes)
        self._signature.find_unread(lambda: self._try(example))
        self._zeroes_padding = padding_shows(self._runnable, self._run, example)
        plans = list(torchrec.lookups.plans.values()) if torchrec else []
        embeddings = list(torchrec.lookups.sent.values()) if torchrec else []

        dense = None
        if group.is_leader:
            dims = {planned.name: planned.source.dim for planned in plans}
            # The last copy may have cached what it made of unread tables, and a trace leaves its tensors in the model.
            self._runnable = self._new_runnable()
            dense = self._dense_part(example, embeddings, dims)
            # Until the trace asked for its copy, a table that is used whole gave NaN, which hid what padding does.
            was_hidden = not (self._zeroes_padding or torchrec) and any(t.dense_copy is not None for t in self._tables)
            if was_hidden and padding_shows(self._runnable, self._run, example):
                self._zeroes_padding = True
                dense = self._dense_part(example, embeddings, dims)
            example = dense.sizes.example
            tied = torchrec.tied_tables(dense.sources, self._traced) if torchrec else []
            plans = [dataclasses.replace(p, has_dense_copy=True, is_tied=True) if p.name in tied else p for p in plans]
        looked_up = {spec.table for spec in dense.computed} if dense else set()
        used = [
            (t.name, t.dense_copy is not None) for t in self._tables if t.name in looked_up or t.dense_copy is not None
        ]
        has_copy = dict(group.all_gather(used)[0])
        plans += [
            dataclasses.replace(t.plan, has_dense_copy=has_copy[t.name]) for t in self._tables if t.name in has_copy
        ]
        tensors = torchrec.lookups.tensors if torchrec else {}
        return BundleContents(plans, embeddings, example, self._run, dense, tensors, self._signature.arguments())

    def _dense_part(self, example: Samples, embeddings: list[EmbeddingSpec], dims: dict[str, int]) -> TracedDense:
        may_vary = axes_that_may_vary(example, every_input=bool(self._tables) or not example.sparse)
        lookups = PlainLookups(self._tables) if self._tables else None
        return trace_dense(self._traced, self._trace, example, embeddings, dims, may_vary, lookups)

    def _new_runnable(self) -> torch.nn.Module:
        replaced = {id(table.placeholder): table.stand_in for table in self._tables}
        return with_tensors(self._traced, replaced) if replaced else self._traced

    def _trace(self, values: GraphValues) -> Any:
        with zeroed_padding(self._traced) if self._zeroes_padding else contextlib.nullcontext():
            if self._torchrec:
                return self._torchrec.trace(self._traced, values)
            return self._signature.call(self._traced, values.dense, lambda features: features)

    def _run(self, samples: Samples) -> Any:
        if self._torchrec:
            return self._torchrec.run(self._runnable, samples)
        return self._signature.call(self._runnable, samples.tensor, lambda features: features)

    def _try(self, samples: Samples) -> None:
        with running(self._runnable):
            self._run(samples)

    def _takes(self, samples: Samples) -> bool:
        try:
            self._try(samples)
        except ModelFailure:
            return False
        return True


def _inputs_of(model: torch.nn.Module, method: str, batch: Any) -> Inputs:
    """The request for a call of the model."""
    signature = Signature(model, batch, method)
    if not signature.keyed:
        return Samples(1, signature.dense, {}).inputs()
    from .torchrec.features import example_of

    return example_of(signature.dense, signature.keyed).inputs()


def _training_group(model: torch.nn.Module) -> Any:
    if "torchrec" not in sys.modules:
        return None
    from .torchrec.collection import training_group

    return training_group(model)


def _torchrec_part(model: torch.nn.Module, signature: Signature) -> "TorchRecPart | None":
    """Whoever has built a model with TorchRec has imported it, so export never needs to be the first."""
    if "torchrec" not in sys.modules:
        return None
    from .torchrec.collection import find_collections
    from .torchrec.part import TorchRecPart

    found = find_collections(model)
    return TorchRecPart(model, found, signature) if found or signature.keyed else None
