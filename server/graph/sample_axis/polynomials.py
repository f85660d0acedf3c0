"""Sizes and indices as polynomials with integer coefficients. One without a symbol is a plain int."""

import enum
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Scope(enum.IntEnum):
    BATCH = 0  # The same for all requests that are merged, such as a padded length.
    SAMPLE = 1  # A number for each sample, such as a bag's length. In a size it stands for the sum over the batch.
    ELEMENT = 2  # A number for each element of a tensor.


class Symbol(NamedTuple):
    scope: Scope
    name: str


Monomial = tuple[Symbol, ...]


class Polynomial:
    __slots__ = ("symbols", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self.symbols = frozenset([symbol for monomial in terms for symbol in monomial])

    def __add__(self, other: "Size") -> "Size":
        return _collected([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: "Size") -> "Size":
        if other == 1:
            return self
        theirs = terms_of(other).items()
        return _collected([(tuple(sorted(a + b)), m * n) for a, m in self.terms.items() for b, n in theirs])

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        terms = sorted(self.terms.items())
        return " + ".join("*".join([str(factor), *(s.name for s in monomial)]) for monomial, factor in terms)


Size = int | Polynomial


def variable(symbol: Symbol) -> Polynomial:
    return Polynomial({(symbol,): 1})


# The batch size is the sum of a 1 for each sample.
_ONE_A_SAMPLE = Symbol(Scope.SAMPLE, "batch")
BATCH_SIZE = variable(_ONE_A_SAMPLE)


def terms_of(size: Size) -> dict[Monomial, int]:
    if isinstance(size, Polynomial):
        return size.terms
    if not isinstance(size, int):
        raise TypeError(f"{size!r} is not a size")
    return {(): int(size)} if size else {}


def symbols_of(size: Size) -> frozenset[Symbol]:
    return size.symbols if isinstance(size, Polynomial) else frozenset()


def scope_of(size: Size) -> Scope:
    return max([symbol.scope for symbol in symbols_of(size)], default=Scope.BATCH)


def varies(size: object) -> bool:
    """Whether it is a size that depends on who is in the batch."""
    return isinstance(size, Polynomial) and scope_of(size) > Scope.BATCH


def fixed_part(size: Size) -> Size:
    """The terms that do not depend on who is in the batch."""
    return _terms_where(size, lambda monomial: _degree(monomial) == 0)


def is_additive(size: Size) -> bool:
    """Whether a batch has as much of it as its samples have together."""
    return all(_degree(monomial) == 1 for monomial in terms_of(size)) and scope_of(size) == Scope.SAMPLE


def for_one_sample(size: Size) -> Size:
    return substituted(size, _ONE_A_SAMPLE, 1)


def summed_over_batch(share: Size) -> Size:
    """The inverse of `for_one_sample`."""
    fixed = fixed_part(share)
    return share - fixed + fixed * BATCH_SIZE


def substituted(size: Size, symbol: Symbol, value: Size) -> Size:
    if symbol not in symbols_of(size):
        return size
    return sum(
        product([factor, *(value if s == symbol else variable(s) for s in monomial)])
        for monomial, factor in terms_of(size).items()
    )


def coefficient(size: Size, symbol: Symbol) -> Size:
    """What multiplies the symbol. It holds the symbol itself if the size is not linear in it."""
    return _collected([(_without(m, (symbol,)), n) for m, n in terms_of(size).items() if symbol in m])


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    if divisor == 1:
        return dividend
    if divisor == 0:
        return None
    leading, factor = _leading_term(divisor)
    quotient: Size = 0
    while dividend != 0:
        monomial, count = _leading_term(dividend)
        rest = _without(monomial, leading)
        if count % factor or len(rest) + len(leading) != len(monomial):
            return None
        term = _collected([(rest, count // factor)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def _leading_term(size: Size) -> tuple[Monomial, int]:
    return max(terms_of(size).items(), key=lambda term: (len(term[0]), term[0]))


def _without(monomial: Monomial, factors: Monomial) -> Monomial:
    rest = list(monomial)
    for symbol in factors:
        if symbol in rest:
            rest.remove(symbol)
    return tuple(rest)


def _degree(monomial: Monomial) -> int:
    return sum([symbol.scope > Scope.BATCH for symbol in monomial])


def _terms_where(size: Size, keeps: Callable[[Monomial], bool]) -> Size:
    return _collected([term for term in terms_of(size).items() if keeps(term[0])])


_MOST_TERMS = 1024
_HIGHEST_DEGREE = 16


def _collected(terms: list[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    sums = {monomial: factor for monomial, factor in sums.items() if factor}
    if len(sums) > _MOST_TERMS or any(len(monomial) > _HIGHEST_DEGREE for monomial in sums):
        raise OverflowError("a size has too many terms")
    return Polynomial(sums) if any(sums) else sums.get((), 0)
