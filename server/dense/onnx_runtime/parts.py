"""Cuts a program into as few parts as it can, which take turns between ONNX Runtime and the other back ends."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...config.user_side import MOST_PACKED_COPY_BYTES
from ...graph.program import Program, Ref, Step, substitute
from ..chains import SharedLayers, run_chain, with_chains
from ..interaction import interaction, with_interactions
from ..interpreter import Interpreter, ValueType
from .builder import NUMPY_TYPES, Builder
from .lowering import is_product, lowered
from .session import Session, SessionError

_FEWEST_STEPS = 4  # A part with fewer, and with no product, would cost more to call than it saves.


class _Part(NamedTuple):
    run: Callable[..., Sequence[Any]]
    inputs: list[str]
    outputs: list[str]
    is_onnx: bool


class Parts:
    """A program that runs in parts. `left` has the steps that PyTorch runs, each with its reason, if it has one.

    `native` is the number of steps whose work a native kernel does.
    """

    def __init__(self, program: Program, types: Mapping[str, Any], shared: SharedLayers) -> None:
        written, program = program, with_chains(with_interactions(program, types), types, shared)
        self._program, self._types, self._readers = program, types, program.readers()
        native = {step.name for step in program.steps if step.operator in (interaction, run_chain)}
        self.native = len(written.steps) - len(program.steps) + len(native)
        nodes = lowered(program, types)
        self.left = {name: reason for name, reason in nodes.items() if isinstance(reason, str) and name not in native}
        builders = {name: builder for name, builder in nodes.items() if isinstance(builder, Builder)}
        large = _large_layers([step for step in program.steps if step.name in builders])
        self._parts: list[_Part] = []
        for steps in _grouped(program, builders, large | native):
            if steps[0].name in native:
                self._parts.append(_native_part(steps[0]))
            else:
                self._parts.append(self._part(steps, builders, shared if steps[0].name in large else None))
        last_use = {name: part for part in self._parts for name in part.inputs if None not in self._readers[name]}
        self._spent = [[name for name, last in last_use.items() if last is part] for part in self._parts]
        self._numbers = {name for name, found in types.items() if isinstance(found, ValueType) and found.is_number}
        del self._types, self._readers

    def runner(self) -> Callable[..., Sequence[Any]]:
        """Most programs are one session, which is then called with nothing in between."""
        program, parts = self._program, self._parts
        is_whole = len(parts) == 1 and parts[0].is_onnx and parts[0].inputs == program.inputs
        if not (is_whole and all(type(output) is Ref for output in program.outputs)):
            return self._run
        return parts[0].run if parts[0].outputs == [output.name for output in program.outputs] else self._run

    def _run(self, *inputs: Any) -> Sequence[Any]:
        values = dict(zip(self._program.inputs, inputs, strict=True))
        for part, spent in zip(self._parts, self._spent, strict=True):
            results = part.run(*[values[name] for name in part.inputs])
            for name, result in zip(part.outputs, results, strict=False):
                values[name] = result.item() if part.is_onnx and name in self._numbers else result
            for name in spent:
                del values[name]
        return substitute(self._program.outputs, lambda ref: values[ref.name])

    def _part(self, steps: list[Step], builders: dict[str, Builder], shared: SharedLayers | None) -> _Part:
        made, order = {step.name for step in steps}, {name: place for place, name in enumerate(self._program.inputs)}
        inputs = list(dict.fromkeys(name for step in steps for name in step.operands() if name not in made))
        inputs.sort(key=lambda name: order.get(name, len(order)))
        final = [output.name for output in self._program.outputs if type(output) is Ref and output.name in made]
        passed = [s.name for s in steps if any(r and r.name not in made for r in self._readers.get(s.name, ()))]
        outputs, reason = list(dict.fromkeys([*final, *passed])), ""
        is_worth_it = len(steps) >= _FEWEST_STEPS or any(map(is_product, steps))
        if steps[0].name in builders and is_worth_it and (outputs or any(builders[s.name].has_check for s in steps)):
            try:
                return _Part(self._session(steps, builders, inputs, outputs, shared), inputs, outputs, True)
            except SessionError as error:
                reason = f"is in a part that ONNX Runtime refuses: {str(error)[:200]}"
        for step in steps:
            self.left.setdefault(step.name, reason)
        return _Part(Interpreter(Program(inputs, steps, [Ref(name) for name in outputs])), inputs, outputs, False)

    def _session(
        self,
        steps: list[Step],
        builders: dict[str, Builder],
        inputs: list[str],
        outputs: list[str],
        shared: SharedLayers | None,
    ) -> Session:
        types = {name: (NUMPY_TYPES[self._types[name].dtype], self._types[name].rank) for name in inputs}
        arguments = [id(item) if isinstance(item, torch.Tensor) else type(item) for item in steps[0].args]
        key = (steps[0].operator, *arguments, *types.values())
        if shared is not None and key in shared:
            return shared[key][0]
        constants: dict[str, np.ndarray] = {}
        for step in steps:
            constants |= builders[step.name].constants
        session = Session([node for step in steps for node in builders[step.name].nodes], constants, types, outputs)
        if shared is not None and len(inputs) == 1 and outputs:
            shared[key] = session, _weights(steps[0])
        return session


def _native_part(step: Step) -> _Part:
    inputs = list(dict.fromkeys(step.operands()))

    def run(*given: Any) -> Sequence[Any]:
        values = dict(zip(inputs, given, strict=True))
        return [step.operator(*substitute(step.args, lambda ref: values[ref.name]))]

    return _Part(run, inputs, [step.name], False)


def _grouped(program: Program, builders: Mapping[str, Builder], alone: set[str]) -> list[list[Step]]:
    """Each step takes the earliest turn that it can. Even turns are sessions, and odd ones have the other steps.

    Those keep their order, and come after the checks that came before them, as PyTorch's operators may rely on those.
    A step in `alone` is a part by itself. A session that only such steps part from the next one joins it, if it can.
    """
    turns: dict[str, int] = {}
    least_odd = 0
    for step in program.steps:
        is_apart = step.name not in builders or step.name in alone
        turn = max([least_odd * is_apart, *(turns.get(name, 0) for name in step.operands())])
        turns[step.name] = turn = turn + (turn % 2 != is_apart)
        if is_apart or builders[step.name].has_check:
            least_odd = max(least_odd, turn)
    for turn in range(0, max(turns.values(), default=0) - 1, 2):
        early, between = ([step for step in program.steps if turns[step.name] == each] for each in (turn, turn + 1))
        read = {name for step in between for name in step.operands()}
        if all(step.name in alone for step in between) and not any(step.name in read for step in early):
            turns |= {step.name: turn + 2 for step in early}
    in_turns = sorted(program.steps, key=lambda step: turns[step.name])
    groups = itertools.groupby(in_turns, lambda step: (turns[step.name], step.name in alone and step.name))
    return [list(steps) for _, steps in groups]


def _large_layers(steps: list[Step]) -> set[str]:
    """A session keeps a copy of its layers' weights, so those that a program has no room for get shared sessions."""
    sizes = {step.name: sum(weight.nbytes for weight in _weights(step)) for step in steps if is_product(step)}
    names = sorted(sizes, key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[name] for name in names)
    return {name for name, total in zip(names, totals, strict=True) if total > MOST_PACKED_COPY_BYTES}


def _weights(step: Step) -> list[torch.Tensor]:
    return [argument for argument in step.args if isinstance(argument, torch.Tensor)]
