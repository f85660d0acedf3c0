"""Finds the tables whose weights the dense part uses too, such as in an output layer that is tied to a table."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ...errors import quoted
from ...system.torch_internals import registered_tensors
from .collection import Collection, walk
from .options import TableKey
from .weights import weights_of

log = logging.getLogger(__name__)


class Ties:
    """Quantizing and sharding give a table new memory, so only a float table in one process can be tied."""

    def __init__(self, model: torch.nn.Module, collections: list[Collection]) -> None:
        plain = [c for c in collections if not (c.quantized or c.sharded)]
        self._weights = [((c, table), weights_of(c, table)) for c in plain for table in c.configs]
        # A copy of the model, or a checkpoint, has other tensors under these names.
        self._by_name = [
            (path, name, key)
            for path, module in walk(model)
            for name, tensor in _tensors(module).items()
            for key in _sharing(tensor, self._weights)
        ]

    def tables_among(self, read: Iterable[torch.Tensor], copied: torch.nn.Module) -> set[TableKey]:
        """`read` has the tensors of `copied`, which is the model's copy, that the dense graph reads."""
        copies = [(key, _tensors(copied.get_submodule(path)).get(name)) for path, name, key in self._by_name]
        return {key for tensor in read for key in _sharing(tensor, self._weights + copies)}


def warn_of_copy(table: str) -> None:
    log.warning(
        f"A layer of the dense part shares its weight with table {quoted(table)}, so the dense part keeps a copy of "
        "that weight in memory, unquantized. The table takes no live updates, which would not reach the copy."
    )


def _tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    held = vars(module) | registered_tensors(module)
    return {name: value for name, value in held.items() if isinstance(value, torch.Tensor)}


def _sharing(tensor: torch.Tensor, weights: list[tuple[TableKey, Any]]) -> list[TableKey]:
    """The tables of a fused collection share one storage, so the bytes must overlap too."""
    if (span := _span(tensor)) is None:
        return []
    spans = ((key, _span(weight)) for key, weight in weights)
    return [key for key, other in spans if other and other[0] == span[0] and other[1] < span[2] and span[1] < other[2]]


def _span(tensor: Any) -> tuple[StorageWeakRef, int, int] | None:
    """Returns the tensor's storage, its first byte there, and the end of its last element."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return None
    first = tensor.storage_offset()
    end = first + 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return StorageWeakRef(tensor.untyped_storage()), first * tensor.element_size(), end * tensor.element_size()
