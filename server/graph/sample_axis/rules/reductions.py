"""Operators that work along some axes of a tensor, none of which may be the samples'."""

from typing import Any

import torch

from ..bags import counted_by, offsets_of
from ..facts import Unproved
from ..polynomials import Size, product
from ..table import Call, covers, leaves, rule
from ..values import (
    ACROSS,
    INDEX_TYPES,
    Either,
    Extreme,
    Integers,
    Offsets,
    Shape,
    Tensor,
    Total,
    fixed,
    has_one_a_sample,
    is_in_order,
    share_of,
    size_of,
)
from .elementwise import extreme


@rule(
    "mean nanmean var std logsumexp norm linalg_norm linalg_vector_norm frobenius_norm",
    samples="self",
    squeezed="ignores",
)
def statistic(call: Call) -> Tensor:
    return Tensor(_reduced(call), torch.float32)


@rule("var_mean std_mean", samples="self")
def two_statistics(call: Call) -> list[Tensor]:
    return [statistic(call)] * 2


@rule("amax amin", samples="self", squeezed="ignores")
def extreme_value(call: Call) -> Tensor:
    return call.moved(call.first, _reduced(call))


@rule("prod nansum count_nonzero", samples="self", squeezed="ignores")
def accumulation(call: Call) -> Tensor:
    return Tensor(_reduced(call), torch.int64 if call.operator == "count_nonzero" else _sum_type(call))


@rule("sum", samples="self", squeezed="ignores")
def sum_(call: Call) -> Any:
    source, dtype = call.first, _sum_type(call)
    if dtype not in INDEX_TYPES or not (source.dtype in INDEX_TYPES or source.dtype == torch.bool):
        return Tensor(_reduced(call), dtype)
    are_counts = source.counted is not None or (source.dtype in INDEX_TYPES and call.facts.holds(source.known.alone))
    if are_counts and source.axis is not None and len(_dims(call)) == source.rank and not call.get("keepdim"):
        return Total(size_of(counted_by(call.facts, source)), dtype)
    shape = _reduced(call)
    if has_one_a_sample(shape) and source.counted is not None and is_in_order(source.counted):
        return Tensor(shape, dtype, Integers(share_of(source.counted)), source.counted)
    count = product(fixed(source.shape[dim] for dim in _dims(call) if source.rank))
    return Tensor(shape, dtype, Integers(call.unknown(shape, [0], [count])) if source.dtype == torch.bool else None)


@rule("all any", samples="self", squeezed="ignores")
def truth(call: Call) -> Any:
    if call.get("dim") is None and call.first.axis is not None and call.first.dtype != torch.uint8:
        return Either(call.operator == "all", call.operator != "all")
    covers(call.get("dim") != [])  # Unlike the other reductions, these then reduce nothing.
    return Tensor(_reduced(call), torch.uint8 if call.first.dtype == torch.uint8 else torch.bool)


@rule("argmax argmin", samples="self", squeezed="ignores")
def place_of_extreme(call: Call) -> Tensor:
    return _places(call, _reduced(call))


@rule("max min median nanmedian mode kthvalue", samples="self other")
def extreme_and_place(call: Call) -> Any:
    if "other" in call.arguments:
        return extreme(call)
    is_whole = call.operator in ("max", "min") and "dim" not in call.arguments and call.first.axis is not None
    if is_whole and not call.first.dtype.is_floating_point:  # A NaN would hide the other samples' extreme.
        return Extreme(call.operator == "max")
    shape = _reduced(call)
    values = call.moved(call.first, shape)
    return [values, _places(call, shape)] if "dim" in call.arguments else values


@rule("softmax _softmax log_softmax _log_softmax _safe_softmax logcumsumexp", samples="self", squeezed="ignores")
def normalised(call: Call) -> Tensor:
    _reduced(call)
    return Tensor(call.first.shape, torch.float32)


@rule("cumsum cumprod", samples="self")
def running(call: Call) -> Any:
    source, dtype = call.first, _sum_type(call)
    if call.operator == "cumsum" and (source.rank, source.axis) == (1, 0) and dtype in INDEX_TYPES:
        return offsets_of(call.facts, source, has_first=False, has_last=True, dtype=dtype)
    _reduced(call)
    return Tensor(source.shape, dtype)


@rule("diff", samples="self", wholes="self")
def differences(call: Call) -> Tensor:
    source = call.first
    covers(call["n"] == 1 and call["prepend"] is None and call["append"] is None)
    if isinstance(source, Offsets):
        covers(source.has_first and source.has_last and source.lengths.dtype in INDEX_TYPES)
        return Tensor(source.lengths.shape, source.dtype, source.lengths.known, source.lengths.counted)
    (dim,) = _dims(call)
    (size,) = fixed([source.shape[dim]])
    return Tensor(source.shape_with(dim, call.facts.maximum(size - 1, 0)), source.dtype)


@rule("sort argsort cummax cummin topk", samples="self")
def ordered(call: Call) -> Any:
    source, (dim,) = call.first, _dims(call)
    shape = source.shape_with(dim, call.get("k", *fixed([source.shape[dim]])))
    return _places(call, shape) if call.operator == "argsort" else [call.moved(source, shape), _places(call, shape)]


@rule("flip roll", samples="self")
def reordered(call: Call) -> Tensor:
    source = call.first
    fixed(source.shape[dim] for dim in call["dims"] or range(source.rank))
    return call.moved(source, source.shape)


@rule("tril triu", samples="self")
def triangle(call: Call) -> Tensor:
    fixed(call.first.shape[-2:])
    return Tensor(call.first.shape, call.first.dtype)


@rule("glu", samples="self")
def gated(call: Call) -> Tensor:
    source, (dim,) = call.first, _dims(call)
    return Tensor(source.shape_with(dim, source.shape[dim] // 2), source.dtype)


def _dims(call: Call) -> set[int]:
    """No axes at all means every axis."""
    return {call.first.dim_index(dim) for dim in leaves(call.get("dim", []))} or set(range(call.first.rank))


def _reduced(call: Call) -> Shape:
    source, dims = call.first, _dims(call)
    if source.axis in dims:
        raise Unproved(ACROSS)
    if call.get("keepdim"):
        return tuple(1 if place in dims else dim for place, dim in enumerate(source.shape))
    return tuple(dim for place, dim in enumerate(source.shape) if place not in dims)


def _places(call: Call, shape: Shape) -> Tensor:
    count: Size = product(fixed(dim for place, dim in enumerate(call.first.shape) if place in _dims(call)))
    return Tensor(shape, torch.int64, Integers(call.unknown(shape, [0], [count - 1], " place")))


def _sum_type(call: Call) -> torch.dtype:
    return call.get("dtype", call.first.dtype if call.first.dtype.is_floating_point else torch.int64)
