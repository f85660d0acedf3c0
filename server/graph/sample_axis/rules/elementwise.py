"""Operators that work on each element by itself, with broadcasting."""

import dataclasses
import functools
from typing import Any

import torch

from ..bags import as_positions
from ..facts import Unproved
from ..polynomials import Polynomial, Scope, Size, exact_quotient, scope_of, varies
from ..table import ANY, USES_POSITION, USES_SIZE, Call, covers, rule
from ..values import (
    INDEX_TYPES,
    Comparison,
    Integers,
    Offsets,
    Shape,
    Tensor,
    Total,
    broadcast,
    share_of,
    stretched,
)
from .factories import number_type

# Integers of a greater magnitude could overflow, so the proof forgets how they were computed.
_GREATEST_MAGNITUDE = {torch.int32: 1 << 12, torch.int64: 1 << 24}


@rule(
    "relu relu6 leaky_relu elu selu celu gelu silu mish hardtanh hardsigmoid hardswish hardshrink softshrink softplus "
    "log_sigmoid threshold abs absolute sign sgn floor ceil round trunc fix frac nan_to_num positive bitwise_not "
    "masked_fill lerp",
    samples=ANY,
    squeezed="ignores",
)
def of_first_type(call: Call) -> Tensor:
    return Tensor(_shape(call), call.first.dtype)


@rule(
    "sigmoid tanh exp exp2 expm1 log log2 log10 log1p logit sqrt rsqrt reciprocal erf erfc erfinv sin cos tan asin "
    "acos atan atan2 sinh cosh asinh acosh atanh sinc lgamma digamma xlogy logaddexp hypot true_divide copysign "
    "float_power deg2rad rad2deg special_expit special_logit special_erf special_ndtr special_log1p special_expm1",
    samples=ANY,
    squeezed="ignores",
)
def of_floats(call: Call) -> Tensor:
    return Tensor(_shape(call), torch.float32)


@rule(
    "isnan isinf isfinite isposinf isneginf isclose signbit logical_and logical_or logical_xor logical_not",
    samples=ANY,
    squeezed="ignores",
)
def of_truths(call: Call) -> Tensor:
    return Tensor(_shape(call), torch.bool)


@rule(
    "pow square fmod floor_divide fmax fmin addcmul addcdiv heaviside bitwise_and bitwise_or bitwise_xor __and__ "
    "__or__ __xor__ bitwise_left_shift bitwise_right_shift __lshift__ __rshift__ div divide",
    samples=ANY,
    squeezed="ignores",
)
def of_common_type(call: Call) -> Tensor:
    is_true_division = call.operator in ("div", "divide") and call.get("rounding_mode") is None
    operands = [call.get(name) for name in ("self", "other", "exponent", "tensor1", "tensor2")]
    dtype = common_type([*operands, 2] if call.operator == "square" else operands)
    return Tensor(_shape(call), torch.float32 if is_true_division else dtype)


@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout", samples="input", squeezed="ignores")
def dropout(call: Call) -> Any:
    if call["train"] and call["p"] != 0:
        raise Unproved("draws random numbers")
    return call.first


@rule("bucketize", samples="self", squeezed="ignores")
def bucketize(call: Call) -> Tensor:
    return Tensor(call.first.shape, torch.int32 if call["out_int32"] else torch.int64)


@rule("isin", samples="elements", squeezed="ignores")
def is_among(call: Call) -> Tensor:
    return Tensor(call["elements"].shape, torch.bool)


@rule("clone contiguous alias detach lift_fresh_copy", positions="self", wholes="self", squeezed="ignores")
def unchanged(call: Call) -> Any:
    return call.first


@rule("to _to_copy", positions="self", wholes="self", squeezed="ignores")
@rule("type_as", positions="self other", wholes="self other")
def cast(call: Call) -> Any:
    dtype = call["other"].dtype if "other" in call.arguments else call.get("dtype", call.first.dtype)
    return _converted(call, call.first, dtype)


@rule("copy", positions="self src", wholes="src")
def copy(call: Call) -> Any:
    target, source = call["self"], _converted(call, call["src"], call["self"].dtype)
    if isinstance(source, Offsets) and source.has_first != source.has_last and source.lengths.shape == target.shape:
        return source
    covers(isinstance(source, Tensor))
    return call.moved(source, stretched(call.facts, source.shape, target.shape), " copied")


@rule(
    "add sub subtract rsub mul multiply neg negative", positions="self other", wholes="self other", squeezed="ignores"
)
def arithmetic(call: Call) -> Tensor:
    first, second, alpha = call["self"], call.get("other", -1), call.get("alpha", 1)
    are_edges = isinstance(first, Offsets) and isinstance(second, Offsets) and first.lengths is second.lengths
    if are_edges and (call.operator, alpha, first[2:], second[2:]) == ("sub", 1, (False, True), (True, False)):
        return _converted(call, first.lengths, first.dtype)  # These are the bags' ends less their starts.
    first, second = (as_positions(call.facts, x) if isinstance(x, Offsets) else x for x in (first, second))
    if any(isinstance(operand, tuple) for operand in (first, second)):
        raise Unproved("uses a sum over the whole batch")
    shape = broadcast(call.facts, [x.shape for x in (first, second) if isinstance(x, Tensor)])
    dtype, a, b = common_type([first, second]), _integers(first), _integers(second)
    if a and b and dtype in INDEX_TYPES and number_type(alpha) == torch.int64:
        known = _combined(call.operator, a, b, alpha)
        if known and _fits(call, known, dtype):
            return Tensor(shape, dtype, known)
    _refuse_positions(first, second)
    return Tensor(shape, dtype)


def _combined(operator: str, a: Integers, b: Integers, alpha: Size) -> Integers | None:
    if operator in ("mul", "multiply", "neg", "negative"):
        a, b = (b, a) if b.shift != 0 else (a, b)
        is_linear = a.shift == 0 or (b.shift == 0 and scope_of(b.alone) == Scope.BATCH)
        return Integers(a.alone * b.alone, a.shift * b.alone) if is_linear else None
    a, b = (b, a) if operator == "rsub" else (a, b)
    factor = alpha if operator == "add" else -alpha
    return Integers(a.alone + factor * b.alone, a.shift + factor * b.shift)


@rule("remainder", positions="self", samples="other", squeezed="ignores")
def remainder(call: Call) -> Tensor:
    shape, dtype = _shape(call), common_type([call["self"], call["other"]])
    dividend, divisor = _integers(call["self"]), _integers(call["other"])
    if not (dividend and divisor and dtype in INDEX_TYPES and call.facts.holds(divisor.alone - 1)):
        _refuse_positions(call["self"])
        return Tensor(shape, dtype)
    if dividend.shift != 0 and (varies(divisor.alone) or exact_quotient(dividend.shift, divisor.alone) is None):
        raise Unproved(USES_POSITION)
    known = Integers(call.unknown(shape, [0], [divisor.alone - 1]))
    return Tensor(shape, dtype, known if _fits(call, divisor, dtype) else None)


@rule("eq ne lt le gt ge less less_equal greater greater_equal not_equal", positions="self other", squeezed="ignores")
def comparison(call: Call) -> Tensor:
    a, b, dtype = _integers(call["self"]), _integers(call["other"]), common_type([call["self"], call["other"]])
    shape = _shape(call)
    if not (a and b and a.shift == b.shift and _fits(call, a, dtype) and _fits(call, b, dtype)):
        _refuse_positions(call["self"], call["other"])
        return Tensor(shape, torch.bool)
    excess = a.alone - b.alone
    margin = {"ge": excess, "gt": excess - 1, "le": -excess, "lt": -excess - 1}.get(call.operator)
    return Tensor(shape, torch.bool, None if margin is None else Comparison(margin))


@rule("clamp clip clamp_min clamp_max", positions="self", samples="min max", sizes="max", squeezed="ignores")
def clamp(call: Call) -> Tensor:
    return limited(call, call.get("min"), call.get("max"))


@rule("maximum minimum", samples=ANY, squeezed="ignores")
def extreme(call: Call) -> Tensor:
    return limited(call, call["other"], None) if call.operator.startswith("max") else limited(call, None, call["other"])


def limited(call: Call, low: Any, high: Any) -> Tensor:
    source, facts = call["self"], call.facts
    shape, dtype = _shape(call), common_type([source, low, high])
    if source.shift != 0:  # Limits at the ends of the batch must change nothing.
        known = _integers(source)
        if not (known and low in (0, None) and (high is None or high == known.shift - 1) and dtype in INDEX_TYPES):
            raise Unproved(USES_POSITION)
        facts.require(share_of(known.shift), USES_POSITION)
        facts.require(known.alone, USES_POSITION)
        facts.require(0 if high is None else share_of(high) - known.alone, USES_POSITION)
        return Tensor(shape, dtype, known)
    if varies(high):
        raise Unproved(USES_SIZE)
    known = _integers(source) if dtype == source.dtype else None
    for limit, apply in ((low, facts.maximum), (high, facts.minimum)):
        if known and limit is not None:
            bound = _integers(limit)
            is_exact = bound and (dtype == torch.int64 or _fits(call, bound, dtype))
            known = Integers(apply(known.alone, bound.alone)) if bound and is_exact else None
    return Tensor(shape, dtype, known)


@rule("where", samples="condition", positions="self other", sizes="other", wholes="other", squeezed="ignores")
def where(call: Call) -> Tensor:
    condition, chosen, other, facts = call["condition"], call["self"], call["other"], call.facts
    other = as_positions(facts, other) if isinstance(other, Offsets) else other
    shape = broadcast(facts, [x.shape for x in (condition, chosen, other) if isinstance(x, Tensor)])
    other = other.size if isinstance(other, Total) else other
    covers(not isinstance(other, tuple))
    dtype, a, b = common_type([chosen, other]), _integers(chosen), _integers(other)
    if varies(other) and not (a and a.shift != 0):
        raise Unproved(USES_SIZE)
    if not (a and b and dtype in INDEX_TYPES and _fits(call, a, dtype) and (varies(other) or _fits(call, b, dtype))):
        _refuse_positions(chosen, other)
        return Tensor(shape, dtype)
    margin = condition.known.margin if isinstance(condition.known, Comparison) else None
    if_true = _given(call, a.alone, margin, " if true")
    if a.shift != b.shift:
        if b.shift != 0 or not (varies(other) or scope_of(b.alone) == Scope.BATCH):
            raise Unproved(USES_POSITION)
        return Tensor(shape, dtype, Integers(if_true, a.shift, b.alone))
    both = [if_true, _given(call, b.alone, None if margin is None else -margin - 1, " if false")]
    highs = [-low for low in facts.common_lows([-value for value in both])]
    return Tensor(shape, dtype, Integers(call.unknown(shape, facts.common_lows(both), highs), a.shift))


def _given(call: Call, value: Size, margin: Size | None, part: str) -> Size:
    """The value, with the bounds that it has where the margin is 0 or more."""
    if margin is None or isinstance(value, int):
        return value
    lows = [*call.facts.lows(value - margin)[:2], *call.facts.lows(value)]
    highs = [*call.facts.highs(value + margin)[:2], *call.facts.highs(value)]
    return call.unknown((2,), lows, highs, part)  # Its scope is an element's, whatever the result's shape.


def common_type(operands: list[Any]) -> torch.dtype:
    """Follows PyTorch: a scalar or a tensor without axes counts only if it is of a wider kind."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    groups = (
        [tensor.dtype for tensor in tensors if tensor.rank],
        [tensor.dtype for tensor in tensors if not tensor.rank],
        [number_type(operand) for operand in operands if operand is not None and not isinstance(operand, Tensor)],
    )
    types = [functools.reduce(torch.promote_types, group) for group in groups if group]
    return max(types, key=lambda dtype: dtype.is_floating_point + (dtype != torch.bool))


def _converted(call: Call, source: Any, dtype: torch.dtype) -> Any:
    if dtype == source.dtype:
        return source
    if isinstance(source, Offsets | Total):
        if dtype not in INDEX_TYPES:
            raise Unproved(USES_POSITION if isinstance(source, Offsets) else USES_SIZE)
        return source._replace(dtype=dtype)
    if dtype in INDEX_TYPES and source.dtype == torch.bool:
        return Tensor(source.shape, dtype, Integers(call.unknown(source.shape, [0], [1])), source.counted)
    if isinstance(source.known, Integers) and (dtype == torch.int64 or _fits(call, source.known, dtype)):
        return dataclasses.replace(source, dtype=dtype)
    _refuse_positions(source)
    return Tensor(source.shape, dtype)


def _shape(call: Call) -> Shape:
    return broadcast(call.facts, [tensor.shape for tensor in call.tensors()])


def _integers(operand: Any) -> Integers | None:
    if isinstance(operand, Tensor):
        return operand.known if isinstance(operand.known, Integers) and operand.known.or_else is None else None
    return Integers(operand) if type(operand) in (int, Polynomial) else None


def _fits(call: Call, known: Integers, dtype: torch.dtype) -> bool:
    magnitude = call.facts.magnitude(known.alone) + call.facts.magnitude(share_of(known.shift))
    return magnitude <= _GREATEST_MAGNITUDE.get(dtype, -1)


def _refuse_positions(*operands: Any) -> None:
    if any(isinstance(operand, Tensor) and operand.shift != 0 for operand in operands):
        raise Unproved("computes a position that can lie in another sample, or uses a position as a value")
