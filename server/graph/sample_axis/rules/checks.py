"""A model's checks of its inputs, which may look at the whole batch because they change no answer.

A batch that fails runs again request by request. So it is enough that a batch passes only if each request would.
"""

from typing import Any

from ...operators import PYTHON_OPERATORS
from ..facts import Unproved
from ..polynomials import Polynomial, fixed_part, for_one_sample, is_additive, varies
from ..table import Call, rule
from ..values import Either, Extreme, FixedScalar, SizeTest

_WHOLE_BATCH = "checks the whole batch for something that need not hold for each request"
_JOINS = dict.fromkeys(["and_", "__and__", "bitwise_and", "logical_and"], Either(True, False))
_JOINS |= dict.fromkeys(["or_", "__or__", "bitwise_or", "logical_or"], Either(False, True))
_IS_LESS = {"lt": True, "le": True, "gt": False, "ge": False}


@rule("_assert_scalar _assert_async", wholes="self", kinds=(SizeTest, Either))
def assertion(call: Call) -> None:
    test, facts = call.first, call.facts
    if isinstance(test, Either) and test.otherwise and not test.if_all:
        raise Unproved(_WHOLE_BATCH)
    if not isinstance(test, SizeTest):
        return
    margin, growth = test.margin, test.margin - fixed_part(test.margin)
    if test.relation == "==":
        facts.equate(margin, 0, _WHOLE_BATCH)
        return
    if test.relation == "!=":  # The proof asks for the side of 0 that large batches are on.
        margin, growth = (-margin - 1, -growth) if facts.holds_for_batch(-growth) else (margin - 1, growth)
    if facts.holds_for_batch(-growth):
        return
    if not is_additive(growth):
        raise Unproved(_WHOLE_BATCH)
    facts.require(for_one_sample(growth), _WHOLE_BATCH)
    if not facts.holds(for_one_sample(margin)) and facts.holds(for_one_sample(margin + growth)):
        facts.fewest_samples = 2
    else:
        facts.require(for_one_sample(margin), _WHOLE_BATCH)


def toward_assertion(name: str, operands: list[Any]) -> Any:
    """The result of a step from a summary of the whole batch toward an assertion. It is None for any other step."""
    summaries = [operand for operand in operands if isinstance(operand, Either | Extreme | SizeTest)]
    base = name.partition(".")[2]
    if base in _JOINS and all(isinstance(operand, Either) and operand == _JOINS[base] for operand in operands):
        return _JOINS[base]
    if len(summaries) != 1:
        return None
    (summary,) = summaries
    others = [operand for operand in operands if operand is not summary]
    if base in ("item", "_local_scalar_dense"):
        return summary
    if isinstance(summary, SizeTest):
        return SizeTest(-summary.margin - 1, ">=") if base == "sym_not" and summary.relation == ">=" else None
    if isinstance(summary, Extreme):
        is_fixed = all(
            isinstance(other, int | float | Polynomial | FixedScalar) and not varies(other) for other in others
        )
        if is_fixed and name in ("python.add", "python.sub"):
            return Extreme(summary.is_largest ^ (base == "sub" and operands[0] is not summary))
        if base not in _IS_LESS or not is_fixed:
            return None
        holds_for_all = _IS_LESS[base] ^ (operands[0] is not summary) == summary.is_largest
        return Either(holds_for_all, not holds_for_all)
    if base in ("logical_not", "bitwise_not", "sym_not"):
        return Either(not summary.if_all, not summary.otherwise)
    if not (name.startswith("python.") and all(isinstance(other, int) for other in others)):
        return None
    return Either(*(PYTHON_OPERATORS[base](*[case if x is summary else x for x in operands]) for case in summary))
