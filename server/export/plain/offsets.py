"""Checks the offsets of embedding bags. PyTorch's kernels take them for granted, and read out of bounds."""

from collections.abc import Collection
from typing import Any

import torch


def check_offsets(ids: torch.Tensor, offsets: torch.Tensor, has_end: bool) -> None:
    """Raises a RuntimeError, or adds the check to the graph that is being traced."""
    end = offsets.new_full((1,), ids.shape[0])
    # Where there is no bag, the first one seems to start at the end of the ids.
    edges = torch.cat([offsets[:-1] if has_end else offsets, end])
    is_sound = (edges[0] == 0) & (torch.cat([offsets, end]).diff() >= 0).all()
    torch.ops.aten._assert_async.msg(is_sound, "The offsets of bags must start at 0, and rise within their ids.")


def guard_bags(model: torch.nn.Module, tables: Collection[torch.Tensor]) -> None:
    """Makes each nn.EmbeddingBag that stays in the dense part check its offsets, which may come from a request."""
    for module in model.modules():
        is_plain = isinstance(module, torch.nn.EmbeddingBag) and type(module).forward is torch.nn.EmbeddingBag.forward
        if is_plain and not any(module.weight is table for table in tables):
            module.register_forward_pre_hook(_check_call, with_kwargs=True)


def _check_call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    given = dict(zip(("input", "offsets"), args, strict=False)) | kwargs
    if given.get("offsets") is not None:
        check_offsets(given["input"], given["offsets"], module.include_last_offset)
