"""The lookup operators of graph/lookups.py, with the shapes that a trace needs of them."""

import torch

from ...graph.lookups import EMBEDDING, EMBEDDING_BAG

__all__ = ["EMBEDDING", "EMBEDDING_BAG"]


@torch.library.register_fake(EMBEDDING)
def _rows(ids: torch.Tensor, embedding: str, dim: int, allows_no_row: bool) -> torch.Tensor:
    return ids.new_empty((*ids.shape, dim), dtype=torch.float32)


@torch.library.register_fake(EMBEDDING_BAG)
def _bags(
    ids: torch.Tensor,
    lengths: torch.Tensor | None,
    weights: torch.Tensor | None,
    embedding: str,
    dim: int,
    allows_no_row: bool,
    padding_id: int | None,
) -> torch.Tensor:
    return ids.new_empty(((ids if lengths is None else lengths).shape[0], dim), dtype=torch.float32)
