"""Reads a tensor that exists only in pieces: the shards of a live table, or the chunks of a checkpoint."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...errors import ExportError


class TensorShard(NamedTuple):
    offsets: tuple[int, ...]
    data: Any  # This is a tensor, or a handle with `shape`, `dtype` and `narrow`.


class ShardedHandle:
    """Joins shards into one handle. `narrow` reads only the rows that are asked for."""

    def __init__(self, what: str, shape: Sequence[int], dtype: torch.dtype, shards: Sequence[TensorShard]) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self._shards = [shard for shard in shards if math.prod(shard.data.shape)]
        self.is_meta = any(getattr(shard.data, "is_meta", False) for shard in self._shards)
        held = sum(math.prod(shard.data.shape) for shard in self._shards)
        if held != math.prod(shape):
            raise ExportError(
                f"The shards of {what} hold {held} values, but its shape is {list(shape)}. "
                "Every rank's shards are needed, each once."
            )

    def narrow(self, dim: int, first: int, count: int) -> torch.Tensor:
        assert dim == 0
        shape = (count, *self.shape[1:])
        rows = torch.empty(shape, dtype=self.dtype)
        for (top, *others), data in self._shards:
            start, end = max(first, top), min(first + count, top + data.shape[0])
            if start < end:
                part = torch.as_tensor(data.narrow(0, start - top, end - start)).detach()
                if part.shape == shape:
                    return part
                across = [slice(offset, offset + size) for offset, size in zip(others, part.shape[1:], strict=True)]
                rows[slice(start - first, end - first), *across] = part
        return rows


def read_all(handle: Any) -> torch.Tensor:
    """Returns all of a handle's values as a tensor on the CPU."""
    return torch.as_tensor(handle.narrow(0, 0, handle.shape[0])).detach().cpu()
