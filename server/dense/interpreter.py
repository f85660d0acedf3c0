"""The plain back end: runs a program operator by operator, on any device."""

from collections.abc import Sequence

import torch

from ..graph.program import Program, substitute


class Interpreter:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._spent: dict[str, list[str]] = {}  # For each step, the values that nothing reads after it.
        for name, readers in program.readers().items():
            if last := readers[-1]:
                self._spent.setdefault(last.name, []).append(name)

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        values = dict(zip(self._program.inputs, inputs, strict=True))
        for step in self._program.steps:
            _, operator, args, kwargs = step.with_arguments(lambda ref: values[ref.name])
            values[step.name] = operator(*args, **kwargs)
            for name in self._spent.get(step.name, ()):
                del values[name]
        return substitute(self._program.outputs, lambda ref: values[ref.name])
