"""Rewrites FBGEMM's most common jagged operators in plain ATen, so that serving them needs no FBGEMM."""

from collections.abc import Callable
from typing import Any

import torch


def _complete_cumsum(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths.cumsum(-1, dtype=lengths.dtype), (1, 0))


def _pad_bags(values: torch.Tensor, offsets: torch.Tensor, length: int, padding: float = 0) -> torch.Tensor:
    terms = offsets[:-1, None].long() + torch.arange(length, device=offsets.device)
    padded = torch.cat([values.new_full((1, *values.shape[1:]), padding), values])
    return padded[torch.where(terms < offsets[1:, None], terms + 1, 0)]


def _to_padded_dense(
    values: torch.Tensor, offsets: list[torch.Tensor], max_lengths: list[int], padding_value: float = 0.0
) -> Any:
    return _pad_bags(values, offsets[0], max_lengths[0], padding_value) if len(offsets) == 1 else NotImplemented


def decompositions() -> dict[Any, Callable[..., Any]]:
    plain: dict[str, Callable[..., Any]] = {
        "asynchronous_complete_cumsum": _complete_cumsum,
        "jagged_1d_to_dense": _pad_bags,
        "jagged_2d_to_dense": _pad_bags,
        "jagged_to_padded_dense": _to_padded_dense,
        "jagged_to_padded_dense_forward": _to_padded_dense,
    }
    fbgemm = torch.ops.fbgemm
    return {getattr(fbgemm, name).default: steps for name, steps in plain.items() if hasattr(fbgemm, name)}
