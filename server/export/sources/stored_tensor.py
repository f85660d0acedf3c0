"""Reads tensors from a checkpoint's files through handles, a range of rows at a time."""

import math
from pathlib import Path
from typing import NamedTuple

import torch

from ...errors import ExportError


class UnusableTensor(NamedTuple):
    """Marks a tensor that export cannot read, such as sparse optimizer state. Only using it is an error."""

    fault: str


class StoredTensor:
    """Reads a tensor from a file without mapping it, so the file may be larger than memory."""

    def __init__(self, path: Path, offset: int, like: torch.Tensor) -> None:
        self._path, self._offset = path, offset + int(like.storage_offset()) * like.element_size()
        self._like = like if like.ndim else like[None]
        self.shape, self.dtype = tuple(self._like.shape), like.dtype

    def narrow(self, dim: int, first: int, count: int) -> torch.Tensor:
        assert dim == 0
        shape, strides = (count, *self.shape[1:]), self._like.stride()
        if not math.prod(shape):
            return torch.empty(shape, dtype=self.dtype)
        if count > 1 and len(shape) == 2 and strides[1] > strides[0] * count:  # It was saved transposed.
            columns = [self._read(first * strides[0] + c * strides[1], (count,), strides[:1]) for c in range(shape[1])]
            return torch.stack(columns, dim=1)
        return self._read(first * strides[0], shape, strides)

    def _read(self, start: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        values = torch.empty(span, dtype=self.dtype)
        with self._path.open("rb") as file:
            file.seek(self._offset + start * self.dtype.itemsize)
            if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise ExportError(f"The checkpoint file {self._path} is truncated. Copy or save it again.")
        return values.as_strided(shape, strides).contiguous()
