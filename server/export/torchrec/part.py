"""Does for `coldrow.export` all that a model's TorchRec collections and KeyedJaggedTensors need."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...errors import ExportError
from ..capture.samples import Samples
from ..capture.signature import Signature
from ..capture.trace import GraphValues
from ..distributed.process_group import ProcessGroup
from ..options import TableOptions
from ..sources.checkpoint import Checkpoint
from . import internals
from .collection import Collection, table_names
from .features import example_of, features_of
from .lookups import Lookups
from .options import CollectionOptions, sharding_by_table
from .stand_ins import StandIns, collections_in_use
from .traced_features import TracedFeatures
from .weights import Weights, table_key


class TorchRecPart:
    """Export calls `find_called` and then `settle`. Only after those can it trace the model or run it."""

    def __init__(self, found: list[Collection], signature: Signature) -> None:
        self._found, self._signature = found, signature
        self._called: list[Collection] = []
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

    def find_called(self, run: Callable[[Samples], Any], group: ProcessGroup, has_other_tables: bool) -> None:
        self._called = sorted(collections_in_use(self.stand_ins, run, self.example), key=self._found.index)
        if self._found and not (self._called or has_other_tables):
            raise ExportError("The model's forward calls none of its embedding collections.")
        group.require_same("the tables that the model reads", [collection.path for collection in self._called])

    def settle(self, options: TableOptions, checkpoint: Checkpoint | None, group: ProcessGroup) -> None:
        self.lookups = Lookups(self._called, CollectionOptions(self._called, options), Weights(checkpoint, group))

    def trace(self, model: torch.nn.Module, values: GraphValues) -> Any:
        self.stand_ins.lookup = functools.partial(self.lookups.from_graph, values)
        return self._signature.call(model, values.dense, functools.partial(TracedFeatures, values))

    def run(self, model: torch.nn.Module, samples: Samples) -> Any:
        """Before `settle`, whoever calls this has set the stand-ins' lookup."""
        if hasattr(self, "lookups"):
            self.stand_ins.lookup = self.lookups.from_sources
        return self._signature.call(model, samples.tensor, functools.partial(features_of, samples))
