"""The plain back end: runs a program in PyTorch, operator by operator, on any device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..graph.program import Program, substitute
from ..system.torch_internals import inference_mode

# On the CPU, a program takes and gives NumPy's arrays as well as PyTorch's tensors.
Array = np.ndarray | torch.Tensor
_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class ValueType(NamedTuple):
    dtype: torch.dtype
    rank: int
    is_number: bool


class Interpreter:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._spent: dict[str, list[str]] = {}  # For each step, the values that nothing reads after it.
        for name, readers in program.readers().items():
            if last := readers[-1]:
                self._spent.setdefault(last.name, []).append(name)

    def __call__(self, *inputs: Any, types: dict[str, Any] | None = None) -> Sequence[Any]:
        """It notes the type of every value in `types`."""
        values = dict(zip(self._program.inputs, map(as_tensor, inputs), strict=True))
        if types is not None:
            types.update({name: _type_of(value) for name, value in values.items()})
        with inference_mode(True):
            for step in self._program.steps:
                _, operator, args, kwargs = step.with_arguments(lambda ref: values[ref.name])
                values[step.name] = operator(*args, **kwargs)
                if types is not None:
                    types[step.name] = _type_of(values[step.name])
                for name in self._spent.get(step.name, ()):
                    del values[name]
        return substitute(self._program.outputs, lambda ref: values[ref.name])


def as_tensor(value: Any) -> Any:
    return torch.from_numpy(value) if type(value) is np.ndarray else value


def as_array(value: Any) -> np.ndarray:
    """A view is copied here, under the limit on tensors. A back end would copy it with NumPy, which has no limit."""
    if type(value) is np.ndarray:
        return value
    return value.contiguous().numpy(force=True) if isinstance(value, torch.Tensor) else np.array(value)


def _type_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return ValueType(value.dtype, value.ndim, False) if value.layout == torch.strided else None
    if isinstance(value, list | tuple):
        return [_type_of(item) for item in value]
    return ValueType(_NUMBER_TYPES[type(value)], 0, True) if type(value) in _NUMBER_TYPES else None
