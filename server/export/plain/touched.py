"""Follows a model's nn.Embedding and nn.EmbeddingBag tables while it trains, to tell which rows have changed."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...errors import ExportError, quoted
from ..capture.modules import walk
from ..sources.rows import row_ranges
from .tables import PlainEmbedding, find_embeddings


class Touched(NamedTuple):
    table: str
    ids: torch.Tensor
    rows: torch.Tensor  # The rows are on the model's device.
    lookups: torch.Tensor | None
    by_id: bool = False  # Whether `ids` are those of requests, for the server's id map to turn into rows.


class TouchedTables:
    """Follows those of a model's embedding modules that have one of the `served` names, under any of their paths.

    It watches the weights and not the modules, so it also sees what `weight[ids]` trains. Under
    DistributedDataParallel every rank has all rows, and the first rank reports them.
    """

    def __init__(self, model: torch.nn.Module, served: Collection[str], leaves: tuple[type, ...] = ()) -> None:
        parallel = (m for m in model.modules() if isinstance(m, torch.nn.parallel.DistributedDataParallel))
        self._group = next((module.process_group for module in parallel), None)
        self.rank = self._group.rank() if self._group else 0
        embeddings = find_embeddings(walk(model, leaves))
        found = {name: embedding for embedding in embeddings for name in embedding.paths if name in served}
        for name, embedding in found.items():
            if type(embedding.weight.data) is not torch.Tensor or embedding.weight.is_meta:
                raise ExportError(
                    f"This process does not hold all rows of table {quoted(name)}. "
                    "Hand its rows to the streamer's `send` instead."
                )
        self.names = list(found)
        self._tables = {name: _Gradients(e) if e.module.sparse else _Fingerprints(e) for name, e in found.items()}

    def rows(self) -> Iterator[Touched]:
        """Yields the current values of the rows that have changed since `forget`. Every rank must make this call."""
        for name, table in self._tables.items():
            if isinstance(table, _Gradients) and self._group:
                by_rank: list[Any] = [None] * self._group.size()
                dist.all_gather_object(by_rank, [ids.cpu() for ids in table.seen], self._group)
                table.seen = [ids for of_rank in by_rank for ids in of_rank]
            if not self.rank and len(ids := table.changed()):
                yield Touched(name, ids, table.weight.detach()[ids], None)

    def forget(self) -> None:
        for table in self._tables.values():
            table.forget()

    def close(self) -> None:
        for table in self._tables.values():
            if isinstance(table, _Gradients) and table.hook:
                table.hook.remove()


class _Gradients:
    """With sparse gradients, an optimizer's step takes time for the rows that they name, and so does this."""

    def __init__(self, embedding: PlainEmbedding) -> None:
        self.weight = embedding.weight
        self.seen: list[torch.Tensor] = []
        was_trained = self.weight.requires_grad  # A frozen table takes no hook, and may be thawed later.
        self.hook = self.weight.requires_grad_().register_hook(self._note)
        self.weight.requires_grad_(was_trained)

    def changed(self) -> torch.Tensor:
        return torch.cat([torch.empty(0, dtype=torch.int64), *(ids.cpu() for ids in self.seen)]).unique()

    def forget(self) -> None:
        self.seen = []

    def _note(self, gradient: torch.Tensor) -> None:
        gradient = gradient.detach()
        self.seen.append(gradient.coalesce().indices()[0] if gradient.is_sparse else gradient.any(1).nonzero()[:, 0])


class _Fingerprints:
    """With dense gradients, momentum and weight decay move rows that no batch has used, so every row is compared."""

    def __init__(self, embedding: PlainEmbedding) -> None:
        self.weight = embedding.weight
        halves = self.weight.shape[1] * self.weight.element_size() // 2
        self._factors = torch.randint(-(2**62), 2**62, (halves,), generator=torch.Generator().manual_seed(0)) | 1
        self._sent = self._latest = self._fingerprints()

    def changed(self) -> torch.Tensor:
        self._latest = self._fingerprints()
        return (self._latest != self._sent).nonzero()[:, 0]

    def forget(self) -> None:
        self._sent = self._latest

    def _fingerprints(self) -> torch.Tensor:
        """Returns a 64-bit hash of each row's bits."""
        weight, factors = self.weight.detach(), self._factors.to(self.weight.device)
        hashes = torch.empty(len(weight), dtype=torch.int64)
        for first, count in row_ranges(0, *weight.shape):
            hashes[first : first + count] = (
                weight[first : first + count].contiguous().view(torch.int16) * factors
            ).sum(1)
        return hashes
