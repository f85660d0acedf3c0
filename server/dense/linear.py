"""Chooses the format of each linear layer's weights, by timing the formats on this CPU.

No rule holds everywhere: oneDNN's packed format is twice as fast as MKL on AMD, and slower on Intel
for all but large layers. Every format stays in float32, and changes summation order at most.
"""

import functools
import time
from typing import Any, Literal

import torch

from ..graph.program import Program, Step
from ..system.torch_internals import has_packed_linear, pack_linear_weight, packed_linear_operator

WeightFormat = Literal["plain", "transposed", "packed"]
Copies = dict[tuple[int, WeightFormat], tuple[torch.Tensor, torch.Tensor]]  # By a weight's id: it, and its copy.
BATCH_SIZES = (1, 4, 16, 64)  # Each stands for those from it to the next.

aten = torch.ops.aten
_IN_PLACE = {getattr(aten, name).default: getattr(aten, f"{name}_").default for name in ("relu", "silu", "sigmoid")}
_TIMED_FROM_WEIGHTS = 4096
_MOST_TIMED_OUTPUTS = 1024
_MOST_TIMED_INPUTS = 4096
_TIMINGS = 4
_LEAST_GAIN = 1.05  # Each format in use is one more copy of the weights.


def formats_here() -> list[WeightFormat]:
    return ["plain", "transposed", "packed"] if has_packed_linear() else ["plain", "transposed"]


@functools.cache
def fastest_formats(outputs: int, inputs: int) -> tuple[WeightFormat, ...]:
    """For each of `BATCH_SIZES`. A swap to a model of the same shapes times nothing again."""
    chosen: list[WeightFormat] = ["plain"]
    if outputs * inputs < _TIMED_FROM_WEIGHTS:
        return tuple(chosen * len(BATCH_SIZES))
    weight = torch.ones(min(outputs, _MOST_TIMED_OUTPUTS), min(inputs, _MOST_TIMED_INPUTS))
    weights = {form: _converted(weight, form) for form in formats_here()}
    for size in BATCH_SIZES:
        rows = torch.ones(size, weight.shape[1])
        steps = {form: _layer("", rows, matrix, None) for form, matrix in weights.items()}
        rounds = [{form: _seconds(step) for form, step in steps.items()} for _ in range(_TIMINGS)]
        least = {form: min(seconds[form] for seconds in rounds) for form in steps}
        least[chosen[-1]] /= _LEAST_GAIN
        chosen.append(min(least, key=least.__getitem__))
    return tuple(chosen[1:])


def programs_by_size(program: Program, copies: Copies | None = None) -> dict[int, Program]:
    """By the first batch size that each is for. It takes converted weights from `copies`, and adds those it makes."""
    layers = {step.name: step.args[1] for step in program.steps if _is_layer(step)}
    formats = {name: fastest_formats(*weight.shape) for name, weight in layers.items()}
    programs, last, known = {}, None, {} if copies is None else copies

    def converted(weight: torch.Tensor, form: WeightFormat) -> torch.Tensor:
        if (id(weight), form) not in known:
            known[id(weight), form] = weight, _converted(weight, form)
        return known[id(weight), form][1]

    for index, size in enumerate(BATCH_SIZES):
        wanted = {name: by_size[index] for name, by_size in formats.items()}
        if wanted != last:
            programs[size] = _with_weights(program, {name: converted(layers[name], wanted[name]) for name in layers})
        last = wanted
    return programs


def _is_layer(step: Step) -> bool:
    """With constant weights, and a bias of the one form that oneDNN reads rightly, or none."""
    if step.operator is not aten.linear.default or step.kwargs:
        return False
    _, weight, bias, *_ = (*step.args, None)
    if not (isinstance(weight, torch.Tensor) and weight.dtype == torch.float32 and weight.ndim == 2):
        return False
    return bias is None or (isinstance(bias, torch.Tensor) and (bias.shape, bias.stride()) == ((len(weight),), (1,)))


def _converted(weight: torch.Tensor, form: WeightFormat) -> torch.Tensor:
    if form == "packed":
        return pack_linear_weight(weight, BATCH_SIZES[-1])
    return weight.T.contiguous().T if form == "transposed" else weight


def _layer(name: str, rows: Any, weight: torch.Tensor, bias: Any) -> Step:
    if weight.is_mkldnn:  # oneDNN could apply a ReLU too, but need not keep a NaN.
        return Step(name, packed_linear_operator(), [rows, weight, bias, "none", [], ""], {})
    return Step(name, aten.linear.default, [rows, weight, bias], {})


def _with_weights(program: Program, weights: dict[str, torch.Tensor]) -> Program:
    """An activation that alone reads a layer's result works in place."""
    readers, steps = program.readers(), {step.name: step for step in program.steps}
    for name, weight in weights.items():
        rows, _, bias, *_ = (*steps[name].args, None)
        steps[name] = _layer(name, rows, weight, bias)
        first, *others = readers.get(name, [None])
        if first and not others and first.operator is aten.add_.Tensor:  # The two parts of a split layer.
            first, *others = readers.get(first.name, [None])
        if first and not others and first.operator in _IN_PLACE:
            steps[first.name] = first._replace(operator=_IN_PLACE[first.operator])
    return Program(program.inputs, list(steps.values()), program.outputs)


def _seconds(step: Step) -> float:
    started = time.thread_time()  # Which other threads and processes disturb less than the clock.
    step.operator(*step.args)
    return time.thread_time() - started
