"""Rewrites of a dense program that save work on the CPU. They change summation order at most."""

from collections.abc import Iterator
from typing import Any

import torch

from .steps import Program, Ref, Step, substitute

aten = torch.ops.aten
_MOST_FOLDED_BYTES = 16 << 20


def simplified(program: Program) -> Program:
    """Works out what depends on no input, and picks cheaper operators."""
    constants: dict[str, Any] = {}
    steps: list[Step] = []
    transposes = {Ref(step.name): step.args[0] for step in program.steps if step.operator is aten.transpose.int}
    for written in program.steps:
        step = written.with_arguments(lambda ref: constants.get(ref.name, ref))
        if next(step.operands(), None) is None:
            value = step.operator(*step.args, **step.kwargs)
            if isinstance(value, torch.Tensor) and value.nbytes <= _MOST_FOLDED_BYTES:
                constants[step.name] = value
                continue
        steps += _gram(step, transposes) or _cheaper(step)
    return Program(program.inputs, steps, substitute(program.outputs, lambda ref: constants.get(ref.name, ref)))


def _gram(step: Step, transposes: dict[Ref, Any]) -> list[Step]:
    """MKL multiplies small matrices by their own transposes, as in DLRM's interaction, faster with a copy."""
    if step.operator is not aten.bmm.default or not torch.backends.mkl.is_available():
        return []
    left, right = step.args
    if not (type(left) is Ref and type(right) is Ref and transposes.get(right) == left):
        return []
    copy = Step(f"{step.name}.right", aten.contiguous.default, [right], {})
    return [copy, step._replace(args=[left, Ref(copy.name)])]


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
