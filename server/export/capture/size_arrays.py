"""Traces the ranges and NumPy arrays that a model builds from sizes, as in `np.tile(range(length), [batch, 1])`.

Python and NumPy would take each size as a plain number, and so fix it. Here such an array is a tensor of the trace.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...system.torch_internals import numpy_in_torch, tree_leaves, tree_map_only

# These take the sizes of their result. Others, such as np.prod(x.shape), compute with sizes as they are.
_SIZED = frozenset({"arange", "broadcast_to", "eye", "full", "identity", "ones", "repeat", "tile", "tri", "zeros"})
_SHAPING = frozenset({"array", "asarray", "concatenate", "expand_dims", "reshape", "stack", "tril", "triu"})


class SizedRange:
    """A range that fixes its bounds only when Python asks for its items.

    It has no `__getitem__`, because PyTorch asks for the items of any index that has one.
    """

    def __init__(self, *bounds: Any) -> None:
        self.bounds = bounds

    def __iter__(self) -> Iterator[int]:
        return iter(range(*self.bounds))

    def __len__(self) -> int:
        return len(range(*self.bounds))

    def __reversed__(self) -> Iterator[int]:
        return reversed(range(*self.bounds))


def sized_range(*bounds: Any) -> SizedRange | range:
    return SizedRange(*bounds) if torch.SymInt in map(type, bounds) else range(*bounds)


def ranges_as_tensors(values: Any) -> Any:
    return tree_map_only(SizedRange, lambda steps: torch.arange(*steps.bounds), values)


class SizedNumpy:
    """Stands in for the module `numpy`."""

    def __getattr__(self, name: str) -> Any:
        return functools.partial(_call, name) if name in _SIZED | _SHAPING else getattr(np, name)


def _call(name: str, *args: Any, **kwargs: Any) -> Any:
    def is_sized(value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return hasattr(value, "astype")
        return isinstance(value, SizedRange) or (isinstance(value, torch.SymInt) and name in _SIZED)

    given = [tuple(value) if isinstance(value, torch.Size) else value for value in (*args, *kwargs.values())]
    if not any(map(is_sized, tree_leaves(given))):
        return getattr(np, name)(*args, **kwargs)
    return _in_torch(name, *args, **kwargs)


def _in_torch(name: str, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The result has an array's `astype`, which also tells it from the model's own tensors."""
    args, kwargs = tree_map_only((type, np.dtype), lambda kind: np.dtype(kind).name, ranges_as_tensors((args, kwargs)))
    tensor: Any = numpy_in_torch(name, args, kwargs).clone()
    tensor.astype = functools.partial(_in_torch, "array", tensor)
    return tensor
