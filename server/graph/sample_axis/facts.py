"""The bounds of a proof's symbols, and what the proof asks of a request.

Bounds speak of one sample, so the batch size in them is 1 and a feature's symbol is the length of that sample's bag.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...bundle.manifest import FeatureSpec, MergeRule
from .polynomials import (
    Scope,
    Size,
    Symbol,
    coefficient,
    fixed_part,
    for_one_sample,
    is_additive,
    scope_of,
    substituted,
    symbols_of,
    terms_of,
    variable,
)

_MOST_SEARCH_STEPS = 200
_MOST_BOUNDS = 4


class Unproved(Exception):
    """The message continues a sentence that begins with the operator's name."""


class Assumed(Exception):
    """The proof now asks more of these features, so it must follow the values that come from them again."""

    def __init__(self, features: set[str]) -> None:
        self.features = features


class _Bounds(NamedTuple):
    lows: tuple[Size, ...]
    highs: tuple[Size, ...]
    magnitude: float
    order: int  # Bounds name only symbols that were defined earlier.


@dataclass
class _Bags:
    example_length: float
    shortest: int = 0
    longest: int | None = None
    as_long_as: str | None = None


class Facts:
    def __init__(self, features: Iterable[FeatureSpec]) -> None:
        self._bags = {feature.name: _Bags(feature.example_length) for feature in features}
        self._feature_of = {_length_symbol(name): name for name in self._bags}
        self._bounds: dict[Symbol, _Bounds] = {}
        self._minima: dict[Symbol, tuple[Size, Size]] = {}
        self._orders = itertools.count(1)
        self.ranges: dict[Symbol, object] = {}  # These count 0, 1, 2 and so on along a last axis, which is given.
        self.free_sizes: set[Size] = set()
        self.fewest_samples = self.smallest_free_size = 1

    def merge_rules(self) -> list[MergeRule]:
        rules = [
            MergeRule(feature=name, as_long_as=bags.as_long_as)
            if bags.as_long_as
            else MergeRule(feature=name, shortest=bags.shortest, longest=bags.longest)
            for name, bags in self._bags.items()
        ]
        return [rule for rule in rules if rule != MergeRule(feature=rule.feature)]

    def bag_length(self, feature: str) -> Size:
        feature = self._bags[feature].as_long_as or feature
        bags = self._bags[feature]
        return bags.shortest if bags.shortest == bags.longest else variable(_length_symbol(feature))

    def define(self, symbol: Symbol, lows: Iterable[Size] = (), highs: Iterable[Size] = ()) -> Size:
        lows, highs = (tuple(dict.fromkeys(bounds))[:_MOST_BOUNDS] for bounds in (lows, highs))
        if tight := [low for low in lows if low in highs]:
            return tight[0]
        magnitude = max(min(map(self.magnitude, bounds), default=math.inf) for bounds in (lows, highs))
        order = self._bounds[symbol].order if symbol in self._bounds else next(self._orders)
        self._bounds[symbol] = _Bounds(lows, highs, magnitude, order)
        return variable(symbol)

    def fixed_size(self, name: str, least: int = 0) -> Size:
        """A size that is the same for all merged requests. The name says how it is computed."""
        symbol = Symbol(Scope.BATCH, f"({name})")
        self._bounds.setdefault(symbol, _Bounds((least,), (), 1, next(self._orders)))
        return variable(symbol)

    def free_size(self, number: int) -> Size:
        """A size that requests choose, such as a padded length. Only requests that agree on it are merged."""
        self.free_sizes.add(size := self.fixed_size(f"free size {number}", least=1))
        return size

    def minimum(self, first: Size, second: Size) -> Size:
        if self.holds(second - first):
            return first
        if self.holds(first - second):
            return second
        name = "min({}, {})".format(*sorted([repr(first), repr(second)]))
        symbol = Symbol(max(scope_of(first), scope_of(second)), name)
        self._minima[symbol] = (first, second)
        return self.define(symbol, self.common_lows([first, second]), [first, second])

    def maximum(self, first: Size, second: Size) -> Size:
        if self.holds(first - second):
            return first
        if self.holds(second - first):
            return second
        name = "max({}, {})".format(*sorted([repr(first), repr(second)]))
        highs = [-low for low in self.common_lows([-first, -second])]
        return self.define(Symbol(max(scope_of(first), scope_of(second)), name), [first, second], highs)

    def magnitude(self, value: Size) -> float:
        """How large it can be, in multiples of the sizes of tensors. Arithmetic on a large value may overflow."""
        return sum(
            abs(factor) * math.prod([self._bounds_of(symbol).magnitude for symbol in monomial])
            for monomial, factor in terms_of(value).items()
        )

    def lows(self, value: Size, scope: Scope = Scope.SAMPLE) -> list[Size]:
        """Lower bounds that have no symbol of a narrower scope."""
        return list(itertools.islice((b for b in self._lower_bounds(value) if scope_of(b) <= scope), _MOST_BOUNDS))

    def highs(self, value: Size, scope: Scope = Scope.SAMPLE) -> list[Size]:
        return [-low for low in self.lows(-value, scope)]

    def common_lows(self, values: list[Size]) -> list[Size]:
        candidates = dict.fromkeys(low for value in values for low in self.lows(value))
        return [low for low in candidates if all(self.holds(value - low) for value in values)]

    def holds(self, value: Size) -> bool:
        """Whether the value is sure to be 0 or more."""
        if isinstance(value, int):
            return value >= 0
        return any(isinstance(bound, int) and bound >= 0 for bound in self._lower_bounds(value))

    def holds_for_batch(self, size: Size) -> bool:
        """Whether a size of the whole batch is sure to be 0 or more."""
        growth = size - fixed_part(size)
        grows = growth == 0 or (is_additive(growth) and self.holds(for_one_sample(growth)))
        return grows and self.holds(for_one_sample(size))

    def require(self, value: Size, otherwise: str) -> None:
        """The value must be 0 or more, if need be by a rule for requests."""
        if self.holds(value):
            return
        for bound in self._lower_bounds(value):
            match self._in_lengths(bound):
                case [(feature, factor)], rest if factor > 0 > rest:
                    self._limit(feature, shortest=-(rest // factor))
                case [(feature, factor)], rest if rest >= -factor > 0:
                    self._limit(feature, longest=rest // -factor)
                case [(feature, factor), (other, opposite)], rest if factor == -opposite and rest >= 0:
                    self._join(feature, other)
        raise Unproved(otherwise)

    def equate(self, first: Size, second: Size, otherwise: str) -> None:
        """Two sizes must be equal, and made up of equal shares of each sample."""
        if first == second:
            return
        if fixed_part(first - second) != 0:
            raise Unproved(otherwise)
        if not is_additive(first - second):
            self.assume_example_lengths(first - second)
            raise Unproved(otherwise)
        difference = for_one_sample(first - second)
        match self._in_lengths(difference):
            case [(feature, factor)], rest if rest % factor == 0 and -rest // factor > 0:
                self._limit(feature, -rest // factor, -rest // factor)
            case [(feature, factor), (other, opposite)], 0 if factor == -opposite:
                self._join(feature, other)
        for symbol in sorted(symbols_of(difference) & self._minima.keys()):
            for smaller, larger in itertools.permutations(self._minima[symbol]):
                if substituted(difference, symbol, smaller) == 0:
                    self.require(larger - smaller, otherwise)
                    return
        raise Unproved(otherwise)

    def assume_example_lengths(self, size: Size) -> None:
        """Asks for the example's bags, where the graph only makes sense if all bags have one length."""
        for symbol in sorted(symbols_of(size) & self._feature_of.keys()):
            length = self._bags[self._feature_of[symbol]].example_length
            if length >= 1 and length.is_integer():
                self._limit(self._feature_of[symbol], int(length), int(length))

    def _in_lengths(self, value: Size) -> tuple[list[tuple[str, int]], int] | None:
        """The value as multiples of bags' lengths, and a rest."""
        terms = dict(terms_of(value))
        rest = terms.pop((), 0)
        if not all(len(monomial) == 1 and monomial[0] in self._feature_of for monomial in terms):
            return None
        return [(self._feature_of[monomial[0]], factor) for monomial, factor in sorted(terms.items())], rest

    def _limit(self, feature: str, shortest: int = 0, longest: int | None = None) -> None:
        """Returns only if the limits add nothing, or if no bag could meet them."""
        feature = self._bags[feature].as_long_as or feature
        bags = self._bags[feature]
        limits = _narrowed(bags, shortest, longest)
        if limits and limits != (bags.shortest, bags.longest):
            bags.shortest, bags.longest = limits
            raise Assumed(self._as_long_as(feature))

    def _join(self, first: str, second: str) -> None:
        first, second = (self._bags[name].as_long_as or name for name in (first, second))
        kept, joined = self._bags[first], self._bags[second]
        if first != second and (limits := _narrowed(kept, joined.shortest, joined.longest)):
            kept.shortest, kept.longest = limits
            for name in self._as_long_as(second):
                self._bags[name].as_long_as = first
            raise Assumed(self._as_long_as(first))

    def _as_long_as(self, feature: str) -> set[str]:
        return {name for name, bags in self._bags.items() if feature in (name, bags.as_long_as)}

    def _bounds_of(self, symbol: Symbol) -> _Bounds:
        if symbol in self._feature_of:
            bags = self._bags[self._feature_of[symbol]]
            return _Bounds((bags.shortest,), () if bags.longest is None else (bags.longest,), 1, 0)
        return self._bounds.get(symbol, _Bounds((), (), math.inf, 0))

    def _lower_bounds(self, value: Size) -> Iterator[Size]:
        """The value, and then ever looser bounds, each with the latest symbol replaced by one of its bounds."""
        pending = [value]
        for _ in range(_MOST_SEARCH_STEPS):
            if not pending:
                return
            yield (bound := pending.pop())
            for symbol in sorted(symbols_of(bound), key=lambda s: (self._bounds_of(s).order, s), reverse=True):
                bounds, factor = self._bounds_of(symbol), coefficient(bound, symbol)
                sign = 0 if symbol in symbols_of(factor) else self._sign(factor)
                if ends := bounds.lows if sign > 0 else bounds.highs if sign < 0 else ():
                    pending += [substituted(bound, symbol, end) for end in reversed(ends)]
                    break

    def _sign(self, value: Size) -> int:
        """1 if the value is never negative, -1 if it is never positive, and 0 if that is not plain to see."""
        signs = {1 if factor > 0 else -1 for factor in terms_of(value).values()}
        lows = [self._bounds_of(symbol).lows for symbol in symbols_of(value)]
        is_plain = all(any(isinstance(low, int) and low >= 0 for low in bounds) for bounds in lows)
        return signs.pop() if is_plain and len(signs) == 1 else 0


def _length_symbol(feature: str) -> Symbol:
    return Symbol(Scope.SAMPLE, f"length({feature!r})")


def _narrowed(bags: _Bags, shortest: int, longest: int | None) -> tuple[int, int | None] | None:
    shortest = max(shortest, bags.shortest)
    longest = min((limit for limit in (longest, bags.longest) if limit is not None), default=None)
    return (shortest, longest) if longest is None or shortest <= longest else None
