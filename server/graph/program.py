"""A dense graph in memory: a list of operator calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..errors import quoted
from .operators import Operator, find_operator
from .stored import Graph

_CONSTANT_TYPES = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}


@dataclass(frozen=True)
class Ref:
    """An input, or the result of an earlier step. Weights stand in the arguments as they are."""

    name: str


class Step(NamedTuple):
    name: str
    operator: Operator
    args: list[Any]
    kwargs: dict[str, Any]

    def operands(self) -> Iterator[str]:
        return _references([self.args, list(self.kwargs.values())])

    def with_arguments(self, change: Callable[[Ref], Any]) -> "Step":
        kwargs = {key: substitute(value, change) for key, value in self.kwargs.items()}
        return Step(self.name, self.operator, substitute(self.args, change), kwargs)


class Program(NamedTuple):
    inputs: list[str]
    steps: list[Step]
    outputs: list[Any]

    def readers(self) -> dict[str, list[Step | None]]:
        """For each value, the steps that read it, in order. None stands for the program's outputs."""
        readers: dict[str, list[Step | None]] = {}
        for step in self.steps:
            for name in step.operands():
                readers.setdefault(name, []).append(step)
        for name in _references(self.outputs):
            readers.setdefault(name, []).append(None)
        return readers


def decode(graph: Graph, weights: dict[str, torch.Tensor], device: torch.device) -> Program:
    """The graph's devices are not stored: every weight and every new tensor goes to `device`."""
    known: dict[str, Any] = {name: tensor.to(device) for name, tensor in weights.items()}
    known |= {item.name: Ref(item.name) for item in graph.inputs}
    steps = []
    for node in graph.nodes:
        kwargs = {key: _argument(value, known, device) for key, value in node.kwargs.items()}
        steps.append(Step(node.name, find_operator(node.op), _argument(node.args, known, device), kwargs))
        known[node.name] = Ref(node.name)
    return Program([item.name for item in graph.inputs], steps, [known[name] for name in graph.outputs])


def _argument(stored: Any, known: dict[str, Any], device: torch.device) -> Any:
    """As a closure that calls itself, this would keep a closed version's weights until a garbage collection."""
    if isinstance(stored, list):
        return [_argument(item, known, device) for item in stored]
    if not isinstance(stored, dict):
        return stored
    ((kind, name),) = stored.items()
    if kind == "value":
        return known[name]
    if kind == "device":
        return device
    if kind == "float":
        return float(name)
    if not isinstance(constant := vars(torch).get(name), _CONSTANT_TYPES[kind]):
        raise ValueError(f"{quoted(name)} is no {kind}")
    return constant


def substitute(argument: Any, change: Callable[[Ref], Any]) -> Any:
    if type(argument) is list:
        return [substitute(item, change) for item in argument]
    return change(argument) if type(argument) is Ref else argument


def _references(argument: Any) -> Iterator[str]:
    if type(argument) is list:
        for item in argument:
            yield from _references(item)
    elif type(argument) is Ref:
        yield argument.name
