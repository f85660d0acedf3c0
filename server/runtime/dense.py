"""Runs a bundle's dense graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import safetensors.torch
import torch

from ..bundle.documents import RESTORE
from ..bundle.folder import Bundle
from ..bundle.graph import Graph
from ..errors import BundleError, quoted
from .operators import Operator, find_operator

Values = list[Any]
_CONSTANT_TYPES = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}


class _Value(NamedTuple):
    """An argument that is known only at run time."""

    fetch: Callable[[Values], Any]


class _Step(NamedTuple):
    operator: Operator
    args: list[Any]
    kwargs: dict[str, Any]
    target: int
    last_uses: list[int]


class DenseProgram:
    """The graph's devices are not stored: every weight and every new tensor goes to `device`."""

    def __init__(self, graph: Graph, weights: dict[str, torch.Tensor], device: torch.device) -> None:
        self.inputs = graph.inputs
        self._device = device
        self._weights = {name: tensor.to(device) for name, tensor in weights.items()}
        self._index = {item.name: index for index, item in enumerate(graph.inputs)}
        self._steps: list[_Step] = []

        last_reader = {name: node.name for node in graph.nodes for name in node.operands()}
        for node in graph.nodes:
            args = [self._decode(argument) for argument in node.args]
            kwargs = {key: self._decode(argument) for key, argument in node.kwargs.items()}
            spent = {n for n in node.operands() if last_reader[n] == node.name and n not in graph.outputs}
            last_uses = [self._index[name] for name in spent if name in self._index]
            self._index[node.name] = target = len(graph.inputs) + len(self._steps)
            self._steps.append(_Step(find_operator(node.op), args, kwargs, target, last_uses))
        self._outputs = [self._decode({"value": name}) for name in graph.outputs]

    @classmethod
    def load(cls, bundle: Bundle, device: torch.device) -> "DenseProgram":
        spec = bundle.manifest.dense
        assert spec
        graph = Graph.from_bytes(bundle.read(spec.graph), bundle.path / spec.graph.file)
        try:
            return cls(graph, safetensors.torch.load(bundle.read(spec.weights)), device)
        except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise BundleError(f"The dense part of {bundle.path} is not valid: {error!r}. {RESTORE}") from None

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        values: Values = [*inputs, *[None] * len(self._steps)]
        with torch.inference_mode():
            for operator, args, kwargs, target, last_uses in self._steps:
                values[target] = operator(
                    *_resolve(args, values),
                    **dict(zip(kwargs, _resolve(kwargs.values(), values), strict=True)),
                )
                for index in last_uses:
                    values[index] = None
        return _resolve(self._outputs, values)

    def _decode(self, argument: Any) -> Any:
        if isinstance(argument, list):
            items = [self._decode(item) for item in argument]
            return _Value(functools.partial(_resolve, items)) if any(type(i) is _Value for i in items) else items
        if not isinstance(argument, dict):
            return argument
        ((kind, name),) = argument.items()
        if kind == "value":
            if name not in self._index:
                return self._weights[name]
            index = self._index[name]
            return _Value(lambda values: values[index])
        if kind == "device":
            return self._device
        if kind == "float":
            return float(name)
        if not isinstance(constant := vars(torch).get(name), _CONSTANT_TYPES[kind]):
            raise ValueError(f"{quoted(name)} is no {kind}")
        return constant


def _resolve(arguments: Any, values: Values) -> list[Any]:
    return [item.fetch(values) if type(item) is _Value else item for item in arguments]
