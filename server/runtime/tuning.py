"""Rewrites of a dense program for the CPU. They stay in float32, and change summation order at most."""

from collections.abc import Iterator
from typing import Any

import torch

from .steps import Program, Ref, Step, substitute

aten = torch.ops.aten
# oneDNN takes about 15 µs to set a product up, and wins that back from this many multiply-adds on.
_PACKED_FROM_PRODUCTS = 600_000
_PACKED_FROM_OUTPUTS = 16
_MOST_FOLDED_BYTES = 16 << 20


def simplified(program: Program) -> Program:
    """Works out what depends on no input, and picks cheaper operators where they give the same bits."""
    constants: dict[str, Any] = {}
    steps = []
    for written in program.steps:
        step = written.with_arguments(lambda ref: constants.get(ref.name, ref))
        if next(step.operands(), None) is None:
            value = step.operator(*step.args, **step.kwargs)
            if isinstance(value, torch.Tensor) and value.nbytes <= _MOST_FOLDED_BYTES:
                constants[step.name] = value
                continue
        steps += _cheaper(step)
    return Program(program.inputs, steps, substitute(program.outputs, lambda ref: constants.get(ref.name, ref)))


def _cheaper(step: Step) -> Iterator[Step]:
    """`x[:, rows, columns]`, with which DLRM takes its triangle, is several times faster on a flat `x`."""
    indices = step.args[1] if step.operator is aten.index.Tensor else ()
    if not (len(indices) == 3 and indices[0] is None and all(map(_is_fixed_index, indices[1:]))):
        yield step
        return
    source, (_, rows, columns) = step.args
    width, flat, places = (Ref(f"{step.name}.{part}") for part in ("width", "flat", "places"))
    yield Step(width.name, aten.sym_size.int, [source, 2], {})
    yield Step(flat.name, aten.flatten.using_ints, [source, 1, 2], {})
    yield Step(places.name, aten.add.Tensor, [columns, rows], {"alpha": width})
    yield Step(step.name, aten.index_select.default, [flat, 1, places], {})


def _is_fixed_index(index: Any) -> bool:
    return (
        isinstance(index, torch.Tensor) and index.dtype == torch.int64 and index.ndim == 1 and bool((index >= 0).all())
    )


def packing_thresholds(program: Program) -> dict[str, int]:
    """For each linear layer that oneDNN can take, the batch size from which it is the faster."""
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return {}
    thresholds = {}
    for step in program.steps:
        weight = step.args[1] if step.operator is aten.linear.default and not step.kwargs else None
        if not (isinstance(weight, torch.Tensor) and weight.dtype == torch.float32 and weight.ndim == 2):
            continue
        if len(weight) >= _PACKED_FROM_OUTPUTS and weight.numel():
            thresholds[step.name] = -(-_PACKED_FROM_PRODUCTS // weight.numel())
    return thresholds


def pack_weights(program: Program, layers: dict[str, int]) -> dict[str, torch.Tensor]:
    """Lays the weights out for oneDNN once. PyTorch's usual product does the like on every call."""
    reorder = torch.ops.mkldnn._reorder_linear_weight
    return {step.name: reorder(step.args[1].contiguous(), 64) for step in program.steps if step.name in layers}


def with_packed_layers(program: Program, packed: dict[str, torch.Tensor]) -> Program:
    """Runs those layers on oneDNN, each with the ReLU after it if nothing else reads its result."""
    readers, steps, fused = program.readers(), [], set()
    for step in program.steps:
        if step.name in packed:
            first, *others = readers.get(step.name, [None])
            relu = first if first and not others and first.operator is aten.relu.default else None
            source, _, bias, *_ = (*step.args, None)
            arguments = [source, packed[step.name], bias, "relu" if relu else "none", [], ""]
            steps.append(Step((relu or step).name, torch.ops.mkldnn._linear_pointwise.default, arguments, {}))
            fused |= {relu.name} if relu else set()
        elif step.name not in fused:
            steps.append(step)
    return Program(program.inputs, steps, program.outputs)
