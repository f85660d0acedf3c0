"""Rewrites of a dense program that save work on the CPU. They change summation order at most."""

from collections.abc import Iterator
from typing import Any

import torch

from .lookups import LOOKUPS
from .program import Program, Ref, Step, substitute

aten = torch.ops.aten
_MOST_FOLDED_BYTES = 16 << 20


def simplified(program: Program) -> Program:
    """Works out what depends on no input, and picks cheaper operators."""
    constants: dict[str, Any] = {}
    steps: list[Step] = []
    for written in program.steps:
        step = written.with_arguments(lambda ref: constants.get(ref.name, ref))
        if next(step.operands(), None) is None and step.operator not in LOOKUPS:
            value = step.operator(*step.args, **step.kwargs)
            if isinstance(value, torch.Tensor) and value.nbytes <= _MOST_FOLDED_BYTES:
                constants[step.name] = value
                continue
        steps += _cheaper(step)
    return Program(program.inputs, steps, substitute(program.outputs, lambda ref: constants.get(ref.name, ref)))


def _cheaper(step: Step) -> Iterator[Step]:
    """`x[:, rows, columns]`, with which DLRM takes its triangle, is several times faster on a flat `x`."""
    indices = step.args[1] if step.operator is aten.index.Tensor else []
    if not (len(indices) == 3 and indices[0] is None and all(map(_is_fixed_index, indices[1:]))):
        yield step
        return
    source, (_, rows, columns) = step.args
    width, flat, places = (Ref(f"{step.name}.{part}") for part in ("width", "flat", "places"))
    # This raises for a column beyond the width, which the flat index would take from the next row.
    yield Step(f"{step.name}.check", aten.select.int, [source, 2, int(columns.max())], {})
    yield Step(width.name, aten.sym_size.int, [source, 2], {})
    yield Step(flat.name, aten.flatten.using_ints, [source, 1, 2], {})
    yield Step(places.name, aten.add.Tensor, [columns, rows], {"alpha": width})
    yield Step(step.name, aten.index_select.default, [flat, 1, places], {})


def _is_fixed_index(index: Any) -> bool:
    return (
        isinstance(index, torch.Tensor)
        and index.dtype == torch.int64
        and index.ndim == 1
        and len(index) > 0
        and bool((index >= 0).all())
    )
