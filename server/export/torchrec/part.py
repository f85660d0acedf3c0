"""Does for `coldrow.export` all that a model's TorchRec collections and KeyedJaggedTensors need."""

import functools
from typing import Any

import torch

from ...errors import ExportError
from ..capture.modules import ModelFailure, running
from ..capture.samples import Samples
from ..capture.signature import Signature
from ..capture.trace import GraphValues
from ..distributed.process_group import ProcessGroup
from ..options import TableOptions
from ..sources.checkpoint import Checkpoint
from . import internals
from .calls import Calls
from .collection import Collection, table_names
from .features import example_of, features_of
from .lookups import Lookups
from .options import CollectionOptions, sharding_by_table
from .stand_ins import StandIns
from .ties import Ties, warn_of_copy
from .traced_features import TracedFeatures
from .weights import Weights, table_key


class TorchRecPart:
    """Export calls `find_called` and then `settle`. Only after those can it trace the model or run it."""

    def __init__(self, model: torch.nn.Module, found: list[Collection], signature: Signature) -> None:
        self._found, self._signature = found, signature
        self._ties = Ties(model, found)
        self._finds_parts = True
        self._calls: Calls
        self.example = example_of(signature.dense, signature.keyed)
        self.stand_ins = StandIns(found)
        self.module_types = tuple({type(collection.module) for collection in found})
        self.checkpoint_keys = [table_key(collection, table) for collection in found for table in collection.configs]
        # Options may give a table's name in the bundle, or its name in its collection.
        self.table_names = [*table_names(found).values(), *(table for c in found for table in c.configs)]
        self.lookups: Lookups

    def sharders_params(self) -> list[Any]:
        """Returns the `fused_params` that a sharded inference model was built with."""
        return [internals.fused_params(c.module) for c in self._found if c.sharded and c.quantized]

    def sharding_by_table(self, sharding: Any) -> Any:
        return sharding_by_table(sharding, self._found)

    def find_called(self, model: torch.nn.Module, group: ProcessGroup, has_other_tables: bool) -> None:
        """Runs the model on the example. The calls that make its tensors decide what is as sent, not their values."""
        example = self.example

        def sent(kind: str, feature: str) -> torch.Tensor:
            return torch.tensor(getattr(example.sparse[feature], kind))

        for self._finds_parts in (True, False):
            traced = TracedFeatures(self._finds_parts)
            self._calls = Calls(traced)
            self.stand_ins.lookup = self._calls.look_up
            try:
                with running(model), traced.entered():
                    self._signature.call(model, example.tensor, functools.partial(traced.request, sent, example.size))
            except ModelFailure:
                if traced.parts_hold:
                    raise
            if traced.parts_hold:
                break
        called = self._calls.collections
        called.sort(key=self._found.index)
        if self._found and not (called or has_other_tables):
            raise ExportError("The model's forward calls none of its embedding collections.")
        group.require_same("the tables that the model reads", [collection.path for collection in called])

    def settle(self, options: TableOptions, checkpoint: Checkpoint | None, group: ProcessGroup) -> None:
        called = self._calls.collections
        self.lookups = Lookups(self._calls, CollectionOptions(called, options), Weights(checkpoint, group))

    def trace(self, model: torch.nn.Module, values: GraphValues) -> Any:
        sizes = [size for name in self.example.dense for size in values.dense(name).shape[1:]]
        traced = TracedFeatures(self._finds_parts, [size for size in sizes if isinstance(size, torch.SymInt)])
        self.stand_ins.lookup = functools.partial(self.lookups.from_graph, values, traced)
        samples = values.get("pooled", "").shape[0] if self.example.sparse else None
        with traced.entered():
            result = self._signature.call(model, values.dense, functools.partial(traced.request, values.get, samples))
        if self._calls.computes_ids:  # A table that gets a feature as it was sent checks those ids itself.
            checked = {use.feature for _, use in self._calls.as_sent}
            for feature in (feature for feature in self.example.sparse if feature not in checked):
                traced.refuse_wide_ids(feature, values.get("values", feature))
        if not traced.parts_hold:
            raise ExportError(
                "The model changes a KeyedJaggedTensor in place, on other batches than the example. "
                "Build a new KeyedJaggedTensor from the changed tensors."
            )
        return result

    def run(self, model: torch.nn.Module, samples: Samples) -> Any:
        self.stand_ins.lookup = self.lookups.from_sources
        return self._signature.call(model, samples.tensor, functools.partial(features_of, samples))

    def tied_tables(self, read: list[torch.Tensor], model: torch.nn.Module) -> list[str]:
        """Names the tables whose weights are among the tensors that the traced `model` has `read`, with a warning."""
        tied = self._ties.tables_among(read, model)
        plans = [plan for key, plan in self.lookups.plans.items() if key in tied]
        for plan in plans:
            warn_of_copy(plan.name)
        return [plan.name for plan in plans]
