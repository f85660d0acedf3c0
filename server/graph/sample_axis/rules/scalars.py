"""Sizes, and Python's arithmetic on them."""

from typing import Any

from ...operators import PYTHON_OPERATORS
from ..facts import Unproved
from ..polynomials import Polynomial, Size, exact_quotient, varies
from ..table import ANY, USES_SIZE, Call, covers, leaves, rule
from ..values import FixedScalar, Integers, Offsets, SizeTest, Total, flattened, size_of


@rule("sym_size", positions="self", wholes="self")
def size(call: Call) -> Size:
    source = call.first
    if isinstance(source, Offsets):
        return size_of(source.lengths.shape[0]) + source.has_first + source.has_last - 1
    return size_of(source.shape[call["dim"]])


@rule("sym_numel", positions="self", squeezed="restores")
def count(call: Call) -> Size:
    return size_of(flattened(call.first.shape))


@rule("item _local_scalar_dense", wholes="self", kinds=(Total,))
def item(call: Call) -> Any:
    source = call.first
    if isinstance(source, Total):
        return source.size
    known = call.moved(source, ()).known
    return known.alone if isinstance(known, Integers) else FixedScalar()


@rule("python.getitem", positions="0", sizes="0", wholes="0", squeezed="restores")
def element(call: Call) -> Any:
    covers(type(call["0"]) is list)
    return call["0"][call["1"]]


@rule("python.add python.sub python.mul python.neg python.sym_sum", sizes=ANY)
def arithmetic(call: Call) -> Any:
    if not _are_sizes(call):
        return fixed_number(call)
    return PYTHON_OPERATORS[call.operator](*call.arguments.values())


@rule("python.floordiv python.mod", sizes=ANY)
def division(call: Call) -> Any:
    if not _are_sizes(call):
        return fixed_number(call)
    dividend, divisor = call["0"], call["1"]
    if isinstance(dividend, int) and isinstance(divisor, int):
        return PYTHON_OPERATORS[call.operator](dividend, divisor)
    if (quotient := exact_quotient(dividend, divisor)) is not None:
        return quotient if call.operator == "floordiv" else 0
    if varies(dividend) or varies(divisor):
        call.facts.assume_example_lengths(dividend)
        raise Unproved(USES_SIZE)
    if call.facts.holds(dividend) and call.facts.holds(divisor):
        return call.facts.fixed_size(f"{call.operator}({dividend!r}, {divisor!r})")
    return call.unknown(())


@rule("python.sym_max python.sym_min", sizes=ANY)
def extreme(call: Call) -> Any:
    if not _are_sizes(call):
        return fixed_number(call)
    first, second = call["0"], call["1"]
    if not (varies(first) or varies(second)):
        return (call.facts.maximum if call.operator == "sym_max" else call.facts.minimum)(first, second)
    for smaller, larger in ((first, second), (second, first)):
        if call.facts.holds_for_batch(larger - smaller):
            return larger if call.operator == "sym_max" else smaller
    raise Unproved(USES_SIZE)


@rule("python.eq python.ne python.lt python.le python.gt python.ge", sizes=ANY)
def comparison(call: Call) -> Any:
    if not (_are_sizes(call) and (varies(call["0"]) or varies(call["1"]))):
        return fixed_number(call)
    excess = call["0"] - call["1"]
    if call.operator in ("eq", "ne"):
        return SizeTest(excess, "==" if call.operator == "eq" else "!=")
    return SizeTest({"ge": excess, "gt": excess - 1, "le": -excess, "lt": -excess - 1}[call.operator], ">=")


@rule("python.truediv python.pow python.sym_float python._sym_sqrt python.sym_not python.and_ python.or_")
def fixed_number(call: Call) -> FixedScalar:
    if not all(isinstance(value, int | float | FixedScalar | Polynomial) for value in _operands(call)):
        raise Unproved(USES_SIZE)
    if any(map(varies, _operands(call))):
        raise Unproved(USES_SIZE)
    return FixedScalar()


@rule("python.sym_int python.trunc python.floor python.ceil")
def fixed_integer(call: Call) -> Size:
    fixed_number(call)
    return call.unknown(())


def _operands(call: Call) -> list[Any]:
    return list(leaves(list(call.arguments.values())))


def _are_sizes(call: Call) -> bool:
    return all(isinstance(value, int | Polynomial) for value in _operands(call))
