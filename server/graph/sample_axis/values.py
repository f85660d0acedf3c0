"""What the proof knows of a value in the graph.

A `Tensor` makes this promise: the elements that belong to a sample are, in order, the tensor that the graph computes
for that sample alone. A tensor without an `Axis` is the same whoever is in the batch. `Integers.shift` is the one
exception, and the other classes here are steps on the way to such a tensor.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from .facts import Facts, Unproved
from .polynomials import BATCH_SIZE, Size, fixed_part, for_one_sample, is_additive, product, varies

INDEX_TYPES = (torch.int32, torch.int64)
MISALIGNED = "lines up elements that can belong to different samples"
BY_PLACE = "treats a sample by its place in the batch"
ACROSS = "works across the samples of a batch"
_PAIRS = "pairs each sample with every other one"
_MOST_RUNS = 1024


class Run(NamedTuple):
    """A stretch of an axis that goes through the samples in order, `repeats` times.

    `[batch, 4]` flattens to a run of the size 4 * batch, and `[4, batch]` to 4 repeats of a run of the size batch.
    A run whose size does not vary belongs to no sample, like a row of padding.
    """

    size: Size
    repeats: Size = 1


@dataclass(frozen=True)
class Axis:
    """An axis along which samples stay apart."""

    runs: tuple[Run, ...]

    @property
    def size(self) -> Size:
        return sum(run.size * run.repeats for run in self.runs)


Dim = Size | Axis
Shape = tuple[Dim, ...]
BATCH_AXIS = Axis((Run(BATCH_SIZE),))


class Integers(NamedTuple):
    """Each element is `alone`, plus the part of the size `shift` that earlier samples make up.

    Elements with a shift are positions in the batch. `arange(batch)` is 0 with the batch size as its shift, and a bag's
    end is the bag's length with the feature's number of ids as its shift.
    """

    alone: Size
    shift: Size = 0
    or_else: Size | None = None  # Some positions may be this one instead, such as that of a row of padding.


class Comparison(NamedTuple):
    """Each element is true if, and only if, `margin` is 0 or more."""

    margin: Size


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: Shape
    dtype: torch.dtype
    known: Integers | Comparison | None = None
    counted: Dim | None = None  # The elements are, in order, the lengths of the bags that this axis is cut into.
    may_lose_axis: bool = False  # A squeeze has dropped its first axis if the batch has one sample.
    axis: int | None = field(init=False)

    def __post_init__(self) -> None:
        axes = [index for index, dim in enumerate(self.shape) if type(dim) is Axis]
        if len(axes) > 1:
            raise Unproved(_PAIRS)
        object.__setattr__(self, "axis", axes[0] if axes else None)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def shift(self) -> Size:
        return self.known.shift if isinstance(self.known, Integers) else 0

    def dim_index(self, dim: int) -> int:
        return range(max(self.rank, 1))[dim]

    def shape_with(self, dim: int, *dims: Dim) -> Shape:
        """The shape with any number of axes in the place of one."""
        return (*self.shape[:dim], *dims, *self.shape[dim + 1 :])


class Offsets(NamedTuple):
    """The running sums of a vector of lengths over the whole batch, with or without the first (0) and the last."""

    lengths: Tensor
    dtype: torch.dtype
    has_first: bool
    has_last: bool


class Total(NamedTuple):
    """A tensor of one element, which is a size of the whole batch."""

    size: Size
    dtype: torch.dtype


class Spilled(NamedTuple):
    """A tensor with more rows after those of `kept`, to which any sample may have written."""

    kept: Tensor


class SizeTest(NamedTuple):
    """A truth that depends on the batch: how `margin` compares with 0."""

    margin: Size
    relation: Literal[">=", "==", "!="]


class Either(NamedTuple):
    """One number if something holds for all samples, and another otherwise."""

    if_all: Any
    otherwise: Any


class Extreme(NamedTuple):
    """The largest or the smallest of the whole batch's integers."""

    is_largest: bool


class FixedScalar:
    """A float or a truth that is not known here, but is the same for all merged requests."""


def size_of(dim: Dim) -> Size:
    return dim.size if isinstance(dim, Axis) else dim


def share_of(dim: Dim) -> Size:
    """How much of an axis a sample has."""
    return for_one_sample(size_of(dim))


def is_in_order(dim: Dim) -> bool:
    """Whether each sample has one stretch of the axis."""
    return isinstance(dim, Axis) and len(dim.runs) == 1 and dim.runs[0].repeats == 1


def has_one_a_sample(shape: Shape) -> bool:
    return [dim for dim in shape if dim != 1] == [BATCH_AXIS]


def fixed(dims: Iterable[Dim]) -> list[Size]:
    """The sizes of axes along which an operator works, so that none may be the samples'."""
    dims = list(dims)
    sizes = [dim for dim in dims if not isinstance(dim, Axis)]
    if len(sizes) < len(dims):
        raise Unproved(ACROSS)
    return sizes


def dim_of(facts: Facts, size: Size) -> Dim:
    """The axis that a new tensor of that size has."""
    if not varies(size):
        return size + 0  # The sum refuses what is not a size.
    rest = fixed_part(size)
    if not is_additive(size - rest):
        raise Unproved(_PAIRS)
    if not facts.holds(rest):
        raise Unproved(BY_PLACE)
    facts.require(for_one_sample(size - rest), BY_PLACE)
    return joined([Axis((Run(size - rest),)), rest])


def joined(dims: Iterable[Dim]) -> Dim:
    """The axis that has those axes one after another."""
    runs = [run for dim in dims for run in (dim.runs if isinstance(dim, Axis) else [Run(dim)]) if run.size != 0]
    merged = []
    for size, alike in itertools.groupby(runs, key=lambda run: run.size if varies(run.size) else None):
        if size is None:
            merged.append(Run(sum(run.size * run.repeats for run in alike)))
        else:
            merged.append(Run(size, sum(run.repeats for run in alike)))
    return Axis(tuple(merged)) if any(varies(run.size) for run in merged) else sum(run.size for run in merged)


def flattened(dims: Sequence[Dim]) -> Dim:
    """The axis that a tensor of that shape has once it is flat."""
    places = [place for place, dim in enumerate(dims) if isinstance(dim, Axis)]
    if len(places) > 1:
        raise Unproved(_PAIRS)
    if not places:
        return product(fixed(dims))
    axis, outer, inner = dims[places[0]], product(fixed(dims[: places[0]])), product(fixed(dims[places[0] + 1 :]))
    assert isinstance(axis, Axis)
    runs = tuple(Run(run.size * inner, run.repeats) for run in axis.runs)
    if len(runs) == 1 and outer != 0:
        return joined([Axis((Run(runs[0].size, runs[0].repeats * outer),))])
    if not isinstance(outer, int) or outer * len(runs) > _MOST_RUNS:
        raise Unproved(MISALIGNED)
    return joined([Axis(runs)] * outer)


def same_dim(facts: Facts, first: Dim, second: Dim) -> Dim:
    """Two axes that an operator walks together. It compares fixed sizes itself, alike for any batch."""
    if first == second:
        return first
    if isinstance(first, Axis) and isinstance(second, Axis):
        if [run.repeats for run in first.runs] != [run.repeats for run in second.runs]:
            raise Unproved(MISALIGNED)
        for one, other in zip(first.runs, second.runs, strict=True):
            facts.equate(one.size, other.size, MISALIGNED)
        return first
    if isinstance(first, Axis) or isinstance(second, Axis):
        raise Unproved(BY_PLACE)
    return second if isinstance(second, int) else first


def broadcast_dim(facts: Facts, dims: Iterable[Dim]) -> Dim:
    distinct = [dim for dim in dict.fromkeys(dims) if dim != 1]
    if len(distinct) > 1 and not any(isinstance(dim, int | Axis) for dim in distinct):  # Any of them may be 1.
        return facts.fixed_size(f"broadcast{sorted(map(repr, distinct))}")
    result = distinct[0] if distinct else 1
    for dim in distinct[1:]:
        result = same_dim(facts, result, dim)
    return result


def broadcast(facts: Facts, shapes: Sequence[Shape]) -> Shape:
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    places = range(-max(map(len, shapes)), 0)
    return tuple(broadcast_dim(facts, [shape[place] for shape in shapes if len(shape) >= -place]) for place in places)


def stretched(facts: Facts, shape: Shape, target: Shape) -> Shape:
    """Checks a broadcast that leaves `target` as it is, as in an assignment."""
    if any(dim != 1 for dim in shape[: max(len(shape) - len(target), 0)]):
        raise Unproved(MISALIGNED)
    for dim, wanted in zip(reversed(shape), reversed(target), strict=False):
        if dim != 1:
            same_dim(facts, wanted, dim)
    return target
