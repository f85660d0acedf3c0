"""Finds a program's chains of linear layers, and gives them to a native kernel.

A chain is layers of which each feeds the next, with the ReLUs, sums and products between them. MLPs, residual blocks
and DCNv2's cross network are chains. The kernel multiplies small batches faster than a general back end does.
"""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch

from .. import _native
from ..graph.precision import int8_linear
from ..graph.program import Program, Ref, Step
from ..system.torch_internals import named_arguments
from .interpreter import Array, as_array

aten = torch.ops.aten
_FINISHES: dict[Any, _native.Finish] = {
    aten.add.Tensor: _native.Finish.add,
    aten.mul.Tensor: _native.Finish.multiply,
    aten.relu.default: _native.Finish.relu,
}
# A smaller chain would save less than it costs to leave ONNX Runtime and come back.
_FEWEST_WEIGHTS = 1 << 17

# What the programs of a version share, so that each layer's weights are packed once. The tensors keep their ids in use.
SharedLayers = MutableMapping[tuple[Any, ...], tuple[Any, list[torch.Tensor]]]


class _Link(NamedTuple):
    weights: list[torch.Tensor]  # As `_native.LinearLayer` takes them.
    finishes: list[tuple[_native.Finish, np.ndarray | int | None]]


def run_chain(blocks: Sequence[Array], chain: _native.Chain) -> np.ndarray:
    return chain.run([as_array(block) for block in blocks])


def with_chains(program: Program, types: Mapping[str, Any], shared: SharedLayers) -> Program:
    """`types` has the type of each of the program's values. A CPU for which there is no kernel gets no chains."""
    if not (instruction_sets := _native.layer_instruction_sets()):
        return program
    search, fused, taken = _Search(program, types), {}, set[str]()
    for first in program.steps:
        steps, links = search.chain_from(first, taken)
        if sum(link.weights[0].numel() for link in links) < _FEWEST_WEIGHTS:
            continue
        chain = _native.Chain([(_packed(link.weights, instruction_sets[0], shared), link.finishes) for link in links])
        blocks, joining = search.blocks_of(first.args[0], steps)
        fused[steps[-1].name] = Step(steps[-1].name, run_chain, [blocks, chain], {})
        taken.update(step.name for step in [*joining, *steps])
    kept = [fused.get(step.name, step) for step in program.steps if step.name in fused or step.name not in taken]
    return program._replace(steps=kept)


def _packed(weights: list[torch.Tensor], instruction_set: str, shared: SharedLayers) -> _native.LinearLayer:
    if (key := (run_chain, *map(id, weights))) not in shared:
        shared[key] = _native.LinearLayer(*map(as_array, weights), instruction_set=instruction_set), weights
    return shared[key][0]


class _Search:
    def __init__(self, program: Program, types: Mapping[str, Any]) -> None:
        self._types, self._readers = types, program.readers()
        self._steps = {step.name: step for step in program.steps}

    def chain_from(self, first: Step, taken: set[str]) -> tuple[list[Step], list[_Link]]:
        """The longest chain that starts with this layer, and of which nothing else reads more than the result."""
        steps, links, length = list[Step](), list[_Link](), 0
        waiting: set[str | None] = set()  # Those that read an inner value, and have not joined.
        for step, grown in self._grown(first, taken):
            steps.append(step)
            waiting.discard(step.name)
            if not waiting:
                links, length = grown, len(steps)
            waiting |= self._readers_of(step.name)
        return steps[:length], links

    def blocks_of(self, rows: Ref, steps: list[Step]) -> tuple[list[Ref], list[Step]]:
        """Looks through a step that only puts the chain's columns side by side, and also returns that step."""
        step = self._steps.get(rows.name)
        if step and step.operator is aten.cat.default and self._readers_of(rows.name) <= {s.name for s in steps}:
            pieces, axis = named_arguments(step.operator, step.args, step.kwargs).values()
            found = self._types[rows.name]
            if axis in (-1, found.rank - 1) and all(type(p) is Ref and self._types[p.name] == found for p in pieces):
                return pieces, [step]
        return [rows], []

    def _grown(self, first: Step, taken: set[str]) -> Iterator[tuple[Step, list[_Link]]]:
        """Each step that can join, and the links up to it."""
        if first.name in taken or not (link := _layer_of(first)) or not self._types[first.args[0].name]:
            return
        links, last = [link], first
        values = {first.args[0].name: (0, link.weights[0].shape[1])}  # The number and width of each layer's input.
        while True:
            yield last, links
            width = links[-1].weights[0].shape[0]
            for step in (step for step in self._readers.get(last.name, ()) if step and step.name not in taken):
                if (link := _layer_of(step)) and link.weights[0].shape[1] == width:
                    values[last.name], links = (len(links), width), [*links, link]
                    break
                if finish := _finish_of(step, Ref(last.name), width, values):
                    links = [*links[:-1], links[-1]._replace(finishes=[*links[-1].finishes, finish])]
                    break
            else:
                return
            last = step

    def _readers_of(self, name: str) -> set[str | None]:
        return {reader.name if reader else None for reader in self._readers.get(name, ())}


def _layer_of(step: Step) -> _Link | None:
    if step.operator is int8_linear:
        rows, *weights = step.args
        return _Link(weights, []) if type(rows) is Ref and weights[0].shape[1] <= _native.MOST_INT8_INPUTS else None
    if step.operator is not aten.linear.default or not step.args or type(step.args[0]) is not Ref:
        return None
    _, weight, bias = named_arguments(step.operator, step.args, step.kwargs).values()
    if not (_is_fixed(weight) and weight.ndim == 2 and weight.numel()):
        return None
    if bias is None:
        return _Link([weight], [])
    fits = _is_fixed(bias) and bias.shape == weight.shape[:1]
    return _Link([weight], [(_native.Finish.add, as_array(bias))]) if fits else None


def _finish_of(
    step: Step, last: Ref, width: int, values: Mapping[str, tuple[int, int]]
) -> tuple[_native.Finish, np.ndarray | int | None] | None:
    """An operand must be sure to fit without broadcasting, so it is a fixed vector or the input of a layer."""
    if (kind := _FINISHES.get(step.operator)) is None or step.kwargs:
        return None
    if step.operator is aten.relu.default:
        return kind, None
    others = [argument for argument in step.args if not (type(argument) is Ref and argument == last)]
    other = others[0] if len(others) == 1 else None
    if type(other) is Ref:
        number, its_width = values.get(other.name, (0, 0))
        return (kind, number) if its_width == width else None
    return (kind, as_array(other)) if _is_fixed(other) and other.shape == (width,) else None


def _is_fixed(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32
