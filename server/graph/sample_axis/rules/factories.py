"""Operators that make a tensor from sizes and numbers."""

from typing import Any

import torch

from ..bags import offsets_of
from ..facts import Unproved
from ..polynomials import Polynomial, exact_quotient, varies
from ..table import USES_POSITION, USES_SIZE, Call, covers, rule
from ..values import (
    INDEX_TYPES,
    Axis,
    FixedScalar,
    Integers,
    Shape,
    Tensor,
    Total,
    dim_of,
    is_in_order,
    joined,
    share_of,
)

_FILLS = {"zeros": 0, "ones": 1}


@rule("zeros ones empty full", sizes="size fill_value")
@rule("new_zeros new_ones new_empty new_full", positions="self", sizes="size fill_value", wholes="self")
def filled(call: Call) -> Any:
    value = call.get("fill_value", _FILLS.get(call.operator.removeprefix("new_")))
    if "self" in call.arguments:
        dtype = call["self"].dtype
    else:
        dtype = number_type(value) if call.operator == "full" else torch.float32
    shape = tuple(dim_of(call.facts, size) for size in call["size"])
    return _filled(shape, call.get("dtype", dtype), value)


@rule("zeros_like ones_like empty_like full_like fill", positions="self", squeezed="ignores")
def filled_like(call: Call) -> Any:
    value = call.get("fill_value", call.get("value", _FILLS.get(call.operator.removesuffix("_like"))))
    return _filled(call.first.shape, call.get("dtype", call.first.dtype), value)


@rule("scalar_tensor", sizes="s")
def scalar(call: Call) -> Any:
    return _filled((), call.get("dtype", torch.float32), call["s"])


@rule("eye")
def identity(call: Call) -> Tensor:
    return Tensor((call["n"], call.get("m", call["n"])), call.get("dtype", torch.float32))


@rule("arange", sizes="end")
def arange(call: Call) -> Any:
    start, end, step = call.get("start", 0), call["end"], call.get("step", 1)
    are_integers = all(isinstance(number, int | Polynomial) for number in (start, end, step))
    dtype = call.get("dtype", torch.int64 if are_integers else torch.float32)
    count = exact_quotient(end - start, step) if are_integers else None
    if not varies(end):
        if count is None or not call.facts.holds(count):
            return Tensor((call.facts.fixed_size(f"arange {call.node!r}"),), dtype)
        known = Integers(start + step * call.counting(count, count)) if dtype in INDEX_TYPES else None
        return Tensor((count,), dtype, known)
    if count is None or dtype not in INDEX_TYPES:
        raise Unproved(USES_POSITION)
    dim = dim_of(call.facts, count)
    if is_in_order(dim):
        return Tensor((dim,), dtype, Integers(start + step * call.counting(dim, share_of(dim)), step * count))
    assert isinstance(dim, Axis)
    if start != 0 or dim.runs[-1].size != 1:
        raise Unproved(USES_POSITION)
    return offsets_of(call.facts, Tensor((joined([Axis(dim.runs[:1])]),), dtype, Integers(step)), True, True, dtype)


def number_type(number: Any) -> torch.dtype:
    if isinstance(number, bool):
        return torch.bool
    return torch.int64 if isinstance(number, int | Polynomial) else torch.float32


def _filled(shape: Shape, dtype: torch.dtype, value: Any) -> Tensor | Total:
    is_known = dtype in INDEX_TYPES and number_type(value) == torch.int64
    if not varies(value):
        covers(value is None or isinstance(value, int | float | Polynomial | Tensor | FixedScalar))
        return Tensor(shape, dtype, Integers(value) if is_known else None)
    if not (is_known and shape in ((), (1,))):
        raise Unproved(USES_SIZE)
    return Total(value, dtype)
