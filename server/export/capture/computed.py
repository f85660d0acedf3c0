"""Declares lookups whose ids the graph computes, while the graph is being traced."""

import itertools
from collections.abc import Collection

import torch

from ...bundle.manifest import EmbeddingSpec
from ...graph.stored import Graph
from . import lookup_ops  # noqa: F401

# For each lookup operator, this is the place of the argument that names its embedding.
_NAME_PLACES = {"coldrow.embedding.default": 1, "coldrow.embedding_bag.default": 3}


class ComputedLookups:
    """Each call adds one node. Its `spec` says how to look up, and its name is the one that the node would like.

    With `allows_no_row`, the id -1 gives zeros. Without it, a negative id is an error.
    """

    def __init__(self) -> None:
        self._specs: list[EmbeddingSpec] = []

    def rows(self, spec: EmbeddingSpec, ids: torch.Tensor, dim: int, allows_no_row: bool = False) -> torch.Tensor:
        return torch.ops.coldrow.embedding.default(ids, self._declare(spec), dim, allows_no_row)

    def bags(
        self,
        spec: EmbeddingSpec,
        ids: torch.Tensor,
        lengths: torch.Tensor | None,
        weights: torch.Tensor | None,
        dim: int,
        padding_id: int | None = None,
        allows_no_row: bool = False,
    ) -> torch.Tensor:
        """With `lengths`, the ids are flat. Without, they have a row for each bag."""
        key = self._declare(spec)
        return torch.ops.coldrow.embedding_bag.default(ids, lengths, weights, key, dim, allows_no_row, padding_id)

    def named(self, graph: Graph, taken: Collection[str]) -> tuple[Graph, list[EmbeddingSpec]]:
        """Gives each lookup that is left in the graph an embedding and a feature of one name: `x`, `x#2` and so on."""
        nodes, specs, used = [], [], set(taken)
        for node in graph.nodes:
            if (place := _NAME_PLACES.get(node.op)) is not None:
                spec = self._specs[int(node.args[place])]
                names = itertools.chain([spec.name], (f"{spec.name}#{number}" for number in itertools.count(2)))
                used.add(name := next(name for name in names if name not in used))
                specs.append(spec.model_copy(update={"name": name, "feature": name}))
                node = node.model_copy(update={"args": [*node.args[:place], name, *node.args[place + 1 :]]})
            nodes.append(node)
        return graph.model_copy(update={"nodes": nodes}), specs

    def _declare(self, spec: EmbeddingSpec) -> str:
        self._specs.append(spec)
        return str(len(self._specs) - 1)
