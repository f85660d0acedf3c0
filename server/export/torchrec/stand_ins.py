"""Provides the functions that stand in for the collections in export's copy of a model."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from ...errors import ExportError, quoted
from . import internals
from .collection import Collection
from .processors import processed, weighs_by_position

Lookup = Callable[[Collection, KeyedJaggedTensor], Any]


class _StandIn(torch.nn.Module):
    def __init__(self, collection: Collection, lookup: Lookup) -> None:
        super().__init__()
        self._look_up = lambda features: lookup(collection, features)
        if collection.processors is not None and not weighs_by_position(collection.processors):
            # The processors become part of the dense part, under the name that a checkpoint has for them.
            processors = copy.deepcopy(collection.processors)
            internals.undo_row_wise_positions(processors)
            self.add_module(internals.feature_processors_name(collection.quantized), processors)
        self._collection = lambda: collection

    def forward(self, features: KeyedJaggedTensor, *_: Any, **__: Any) -> Any:
        for processors in self.children():
            features = processed(processors, features)
        return self._look_up(features)

    def __getattr__(self, name: str) -> Any:
        """Models ask their collections for configs. Those are passed through, and weights are not."""
        if name.startswith("__") or "_collection" not in vars(self) or name in self._modules:
            return super().__getattr__(name)
        collection = self._collection()
        found = getattr(collection.module, name)
        if isinstance(found, torch.nn.Module | torch.Tensor):
            raise ExportError(
                f"The model reaches into {quoted(collection.path + '.' + name)}, but tables are served by lookup "
                "only. Look the rows up through the collection, or keep a small table in a torch.nn.Embedding."
            )
        return found


class StandIns:
    """`by_id` replaces the collections when the model is copied. `lookup` answers for them."""

    def __init__(self, collections: list[Collection]) -> None:
        self.lookup: Lookup
        self.by_id: dict[int, Any] = {}
        for collection in collections:
            # Should anything else refer to a table, the table is not copied for it.
            self.by_id |= {id(tensor): tensor for tensor in collection.module.parameters()}
            self.by_id[id(collection.module)] = _StandIn(collection, lambda called, given: self.lookup(called, given))
