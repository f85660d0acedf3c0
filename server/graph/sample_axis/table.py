"""The table of rules by operator, and the call that a rule is given.

A rule names the arguments that may depend on the batch, and in which ways. Any other argument that does stops the proof
before the rule runs, so a rule that overlooks an argument is still sound.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .facts import Facts, Unproved
from .polynomials import Scope, Size, Symbol, scope_of, varies
from .values import (
    Comparison,
    Dim,
    Either,
    Extreme,
    Integers,
    Offsets,
    Shape,
    SizeTest,
    Spilled,
    Tensor,
    Total,
    has_one_a_sample,
)

ANY = "*"
USES_POSITION = "uses a sample's position in the batch as a value"
USES_SIZE = "uses a size of the whole batch as a value"
NOT_COVERED = "is called in a way that has no rule"
_WHOLES = {
    Offsets: USES_POSITION,
    Total: "uses a sum over the whole batch",
    Either: "uses a test of the whole batch",
    Extreme: "uses the largest or the smallest number of the whole batch",
    SizeTest: USES_SIZE,
    Spilled: "reads rows to which several samples write",
}


@dataclass(frozen=True)
class Call:
    node: str
    operator: str  # Without its namespace and overload.
    arguments: dict[str, Any]  # By their names in the operator's schema, with its defaults.
    facts: Facts

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        found = self.arguments.get(name)
        return default if found is None else found

    @property
    def first(self) -> Any:
        return next(iter(self.arguments.values()))

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in leaves(list(self.arguments.values())) if isinstance(leaf, Tensor)]

    def unknown(self, shape: Shape, lows: Iterable[Size] = (), highs: Iterable[Size] = (), part: str = "") -> Size:
        """A new symbol for the elements of this call's result, or of one part of it."""
        scope = Scope.SAMPLE if has_one_a_sample(shape) else Scope.ELEMENT
        scope = Scope.BATCH if all(dim == 1 for dim in shape) else scope
        return self.facts.define(Symbol(scope, f"{self.node!r}{part}"), lows, highs)

    def counting(self, dim: Dim, share: Size) -> Size:
        """A symbol that counts from 0 along a last axis, anew for each sample."""
        symbol = Symbol(Scope.ELEMENT, f"{self.node!r} count")
        self.facts.ranges[symbol] = dim
        return self.facts.define(symbol, [0], [share - 1])

    def moved(self, source: Tensor, shape: Shape, part: str = "") -> Tensor:
        """A tensor in which each sample has some of its elements of `source`, in any places.

        An element's symbol is tied to its place from the last axis on, so it cannot move with the element.
        """
        known = source.known
        if isinstance(known, Integers) and scope_of(known.alone) == Scope.ELEMENT:
            alone = self.unknown(shape, self.facts.lows(known.alone), self.facts.highs(known.alone), part)
            known = known._replace(alone=alone)
        elif isinstance(known, Comparison) and scope_of(known.margin) == Scope.ELEMENT:
            known = None
        return Tensor(shape, source.dtype, known)


Apply = Callable[[Call], Any]
# A squeeze() drops the batch axis of a lone sample. An operator that counts axes from the end "ignores" that, and
# one that is given its whole shape "restores" the axis. After any other, requests of one sample must run alone.
Squeezed = Literal["ignores", "restores", ""]


class Rule(NamedTuple):
    apply: Apply
    samples: frozenset[str]
    positions: frozenset[str]
    sizes: frozenset[str]
    wholes: frozenset[str]
    kinds: tuple[type, ...]
    squeezed: Squeezed

    def admit(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            if value.shift != 0:
                _check(name, self.positions, USES_POSITION)
            elif value.axis is not None:
                _check(name, self.samples, f"takes its argument {name!r} from all samples together")
        elif type(value) in _WHOLES:
            _check(name, self.wholes if type(value) in self.kinds else frozenset(), _WHOLES[type(value)])
        elif varies(value):
            _check(name, self.sizes, USES_SIZE)


RULES: dict[str, Rule] = {}


def rule(
    operators: str,
    samples: str = "",
    positions: str = "",
    sizes: str = "",
    wholes: str = "",
    kinds: tuple[type, ...] = (Offsets, Total),
    squeezed: Squeezed = "",
) -> Callable[[Apply], Apply]:
    """Enters a rule for `operators`, which are ATen's unless they have a namespace. The first five are lists of words.

    The arguments in `samples` may have a sample axis. Those in `positions` may also hold positions in the batch.
    Those in `sizes` may be sizes of the batch, and those in `wholes` may be values of the given `kinds`.
    """

    def enter(apply: Apply) -> Apply:
        names = [frozenset(text.split()) for text in (f"{samples} {positions}", positions, sizes, wholes)]
        for name in operators.split():
            key = name if "." in name else f"aten.{name}"
            assert key not in RULES, key
            RULES[key] = Rule(apply, names[0], names[1], names[2], names[3], kinds, squeezed)
        return apply

    return enter


def covers(condition: object) -> None:
    """States which calls a rule was written for."""
    if not condition:
        raise Unproved(NOT_COVERED)


def leaves(argument: Any) -> Iterator[Any]:
    if type(argument) is list:
        for item in argument:
            yield from leaves(item)
    else:
        yield argument


def allows(allowed: frozenset[str], name: str) -> bool:
    return name in allowed or ANY in allowed


def _check(name: str, allowed: frozenset[str], otherwise: str) -> None:
    if not allows(allowed, name):
        raise Unproved(otherwise)
