"""Cuts a program at its lookups, into stages: compute ids, look them up, compute more ids, ..., the rest.

All the lookups that follow one stage are a round, and their reads go out together.
"""

import operator
from collections.abc import Collection
from typing import NamedTuple

from ..system.torch_internals import is_operator, schema_of
from .lookups import LOOKUPS
from .program import Program, Ref, Step


class Stage(NamedTuple):
    """Only tensors pass between stages. Every stage but the last gives those that `results` names."""

    program: Program
    results: list[str]
    lookups: list[Step]  # The round that follows it.


def stages_of(program: Program, embedded_inputs: Collection[str]) -> list[Stage]:
    """`embedded_inputs` are the embeddings of the request's features, which arrive with the first round."""
    if not any(step.operator in LOOKUPS for step in program.steps):
        return [Stage(program, [], [])]
    steps = {step.name: step for step in program.steps}
    places = _places(program, embedded_inputs)
    last = max(places.values())
    stages: list[Stage] = []
    wanted: list[str] = []  # What the stages after this one take.
    for place in range(last, -1, -1):
        here = [step for step in program.steps if places[step.name] == place and step.operator not in LOOKUPS]
        lookups = [step for step in program.steps if places[step.name] == place + 1 and step.operator in LOOKUPS]
        wanted += [name for lookup in lookups for name in lookup.operands()]
        made = {step.name for step in here}
        results = [name for name in dict.fromkeys(wanted) if name in made]
        outputs = program.outputs if place == last else [Ref(name) for name in results]
        stage = _with_inputs(here, outputs, steps)
        wanted += stage.inputs
        stages.append(Stage(stage, results, lookups))
    return stages[::-1]


def _places(program: Program, embedded_inputs: Collection[str]) -> dict[str, int]:
    """For each step, the number of rounds before it. What no lookup needs waits for the last stage."""
    earliest = {name: int(name in embedded_inputs) for name in program.inputs}
    for step in program.steps:
        after = max((earliest[name] for name in step.operands()), default=0)
        earliest[step.name] = after + (step.operator in LOOKUPS)
    needed: set[str] = set()
    for step in reversed(program.steps):
        if step.operator in LOOKUPS or step.name in needed:
            needed.update([step.name, *step.operands()])
    for step in program.steps:  # A list of tensors cannot pass between stages, so its items are taken at once.
        if step.operator is operator.getitem and next(step.operands(), None) in needed:
            needed.add(step.name)
    last = max(earliest.values())
    return {step.name: earliest[step.name] if step.name in needed else last for step in program.steps}


def _with_inputs(here: list[Step], outputs: list[Ref], steps: dict[str, Step]) -> Program:
    """A size that an earlier stage has worked out is worked out again, from the tensors that it came from."""
    included, inputs = {step.name for step in here}, []
    pending = list(Program([], here, outputs).readers())
    while pending:
        name = pending.pop()
        if name in included or name in inputs:
            continue
        if name in steps and not _gives_tensor(steps[name], steps):
            included.add(name)
            pending += steps[name].operands()
        else:
            inputs.append(name)
    return Program(inputs, [step for step in steps.values() if step.name in included], outputs)


def _gives_tensor(step: Step, steps: dict[str, Step]) -> bool:
    if is_operator(step.operator):
        return _result_types(step) == ["Tensor"]
    source = steps.get(next(step.operands(), "")) if step.operator is operator.getitem else None
    if source is None or not is_operator(source.operator):
        return False
    types = _result_types(source)
    return types == ["List[Tensor]"] or (len(types) > 1 and types[step.args[1]] == "Tensor")


def _result_types(step: Step) -> list[str]:
    return [str(result.type) for result in schema_of(step.operator).returns]
