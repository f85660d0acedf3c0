"""Finds a model's nn.Embedding and nn.EmbeddingBag modules, and holds what export knows of those that are tables."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

import torch

from ...bundle.encoding import decode
from ...errors import ExportError, quoted
from ...sizes import format_size
from ...system.limits import host_memory, memory_limit
from ...system.torch_internals import registered_tensors
from ..options import TableOptions
from ..sharding import SSD_TABLES_KEY, TablePlan
from ..sources.checkpoint import Checkpoint, identity
from ..sources.rows import FloatRows, row_ranges
from .table_weight import TableWeight

log = logging.getLogger(__name__)
_LARGE_BYTES = 16 << 20
_COPIES = 4  # Export holds a dense weight this many times while it writes and checks the bundle.


@dataclasses.dataclass
class PlainEmbedding:
    """One weight, with the paths of all the embedding modules that have it. The first path is its name."""

    paths: list[str]
    module: Any

    @property
    def name(self) -> str:
        return self.paths[0]

    @property
    def has_rows(self) -> bool:
        """An embedding of integers maps ids to ids, and a parametrized one stores no rows."""
        weight = _stored_weight(self.module)
        return weight is not None and weight.is_floating_point()

    @property
    def weight(self) -> torch.Tensor:
        """Raises if the module computes its weight."""
        if (weight := _stored_weight(self.module)) is None:
            raise ExportError(
                f"Module {quoted(self.name)} computes its weight, with a parametrization or a hook, so it has no rows "
                "to store. Remove that first, as torch.nn.utils.parametrize.remove_parametrizations does."
            )
        return weight


def find_embeddings(modules: Iterable[tuple[str, torch.nn.Module]]) -> list[PlainEmbedding]:
    """`modules` are a model's, with their paths. A model that is itself an embedding module has the name "weight"."""
    found: dict[object, PlainEmbedding] = {}
    for path, module in modules:
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
            weight = _stored_weight(module)
            key = id(module) if weight is None else identity(weight)
            found.setdefault(key, PlainEmbedding([], module)).paths.append(path or "weight")
    return list(found.values())


def warn_of_large(in_dense_part: Iterable[PlainEmbedding]) -> None:
    for embedding in in_dense_part:
        weight = _stored_weight(embedding.module)
        if weight is not None and embedding.has_rows and weight.nbytes >= _LARGE_BYTES:
            log.warning(
                f"Module {quoted(embedding.name)} ({format_size(weight.nbytes)}) stays in the dense part, which a "
                f"server holds in memory, unquantized. To serve it as a table, name it in {SSD_TABLES_KEY} or storage=."
            )


def _stored_weight(module: Any) -> torch.Tensor | None:
    return registered_tensors(module).get("weight")


class PlainTable:
    """The model's copies hold no rows: the traced one has `placeholder`, and the one that runs has `stand_in`."""

    def __init__(self, embedding: PlainEmbedding) -> None:
        self.name, self.paths, self.weight = embedding.name, embedding.paths, embedding.weight
        self.key = "weight" if embedding.paths == ["weight"] else f"{self.name}.weight"  # In a checkpoint.
        shape, dtype = self.weight.shape, self.weight.dtype
        self.placeholder = torch.nn.Parameter(torch.zeros((), dtype=dtype).expand(shape), requires_grad=False)
        self.stand_in = torch.nn.Parameter(
            TableWeight(shape, dtype, self._fetch, lambda: self.dense_copy), requires_grad=False
        )
        self.plan: TablePlan
        self.dense_copy: torch.Tensor | None = None

    def settle(self, options: TableOptions, checkpoint: Checkpoint | None) -> None:
        weights = checkpoint.get(self.key, tuple(self.weight.shape)) if checkpoint else self.weight.detach()
        self.plan = options.plan(self.paths, FloatRows(self.name, weights))

    def keep_dense_copy(self) -> torch.Tensor:
        """Returns all rows with the values that the bundle's lookups give, for the dense part to hold."""
        if self.dense_copy is None:
            source, dtype = self.plan.source, self.plan.dtype
            size = format_size(self.weight.nbytes)
            if self.weight.nbytes > (memory_limit() or host_memory()) // _COPIES:
                raise ExportError(
                    f"The model uses all of table {quoted(self.name)} at once, as `x @ weight.T` does, and a copy of "
                    f"it ({size}) does not fit in memory. Export a method that scores given candidates, with method=."
                )
            log.warning(
                f"The model uses all of table {quoted(self.name)} at once, as `x @ weight.T` does, so the dense part "
                f"keeps a copy of it ({size}) in memory. The table takes no live updates and no deltas."
            )
            self.dense_copy = torch.empty(self.weight.shape, dtype=self.weight.dtype)
            for first, count in row_ranges(0, source.rows, source.dim):
                self.dense_copy[first : first + count] = torch.tensor(decode(source.read(first, count, dtype), dtype))
        return self.dense_copy

    def _fetch(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.tensor(decode(self.plan.source.take(ids.numpy(), self.plan.dtype), self.plan.dtype))


def stand_ins(tables: list[PlainTable], modules: Iterable[torch.nn.Module]) -> dict[int, torch.Tensor]:
    """Maps the `id` of each tensor of the modules that is a table's weight to that table's placeholder."""
    placeholders = {identity(table.weight): table.placeholder for table in tables}
    held = (value for m in modules for value in (*m.parameters(False), *m.buffers(False), *vars(m).values()))
    tensors = [value for value in held if isinstance(value, torch.Tensor)]
    return {id(tensor): placeholders[identity(tensor)] for tensor in tensors if identity(tensor) in placeholders}
