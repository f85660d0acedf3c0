"""The sparse side of requests, as the device groups take it and give it back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .. import _native

if TYPE_CHECKING:
    import torch


class SparseRequest(NamedTuple):
    bags: _native.Bags
    samples: int
    shared: frozenset[str]  # Features that have one bag for all the samples.


@dataclass(slots=True)
class Batch:
    """Requests that are looked up together. They are not copied into one: kernels take the list."""

    bags: list[_native.Bags]
    samples: list[int]
    # Output 0 has all pooled embeddings side by side. The others are one unpooled embedding each.
    outputs: tuple[np.ndarray, ...]
    sequence: int  # The last update that every group sees.
    deadlines: Sequence[float | None] = ()
    # Shares that were computed on the GPU: (output, columns, part).
    device_parts: list[tuple[int, "torch.Tensor", "torch.Tensor"]] = field(default_factory=list)
    reads: int = 0
    read_seconds: float = 0.0
