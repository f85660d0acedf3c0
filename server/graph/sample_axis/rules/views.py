"""Operators that give the same elements another shape or order, or repeat them."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from ..bags import as_positions
from ..facts import Facts, Unproved
from ..polynomials import Scope, Size, exact_quotient, is_additive, product, scope_of, varies
from ..table import Call, leaves, rule
from ..values import (
    BATCH_AXIS,
    MISALIGNED,
    Axis,
    Dim,
    Offsets,
    Run,
    Shape,
    Tensor,
    Total,
    broadcast,
    dim_of,
    flattened,
    same_dim,
    share_of,
    size_of,
)

_REGROUPS = "makes rows that hold elements of several samples"


@rule("reshape", positions="self", sizes="shape", wholes="self", squeezed="restores")
def reshape(call: Call) -> Any:
    if isinstance(call.first, Total) and call["shape"] in ([], [1], [-1]):
        return call.first
    if isinstance(call.first, Offsets) and call["shape"] == [-1]:
        return call.first
    source = as_positions(call.facts, call.first) if isinstance(call.first, Offsets) else call.first
    return reshaped(call, source, regrouped(call.facts, flattened(source.shape), call["shape"]))


@rule("view_as reshape_as", positions="self other")
def reshape_as(call: Call) -> Tensor:
    sizes = [size_of(dim) for dim in call["other"].shape]
    return reshaped(call, call.first, regrouped(call.facts, flattened(call.first.shape), sizes))


@rule("flatten ravel", positions="self")
def flatten(call: Call) -> Tensor:
    source = call.first
    first, last = source.dim_index(call.get("start_dim", 0)), source.dim_index(call.get("end_dim", -1))
    shape = (*source.shape[:first], flattened(source.shape[first : last + 1]), *source.shape[last + 1 :])
    return reshaped(call, source, shape)


@rule("unflatten", positions="self", sizes="sizes")
def unflatten(call: Call) -> Tensor:
    source, dim = call.first, call.first.dim_index(call["dim"])
    return reshaped(call, source, source.shape_with(dim, *regrouped(call.facts, source.shape[dim], call["sizes"])))


@rule("unsqueeze", positions="self", squeezed="ignores")
def unsqueeze(call: Call) -> Tensor:
    source = call.first
    dim = range(source.rank + 1)[call["dim"]]
    return reshaped(call, source, (*source.shape[:dim], 1, *source.shape[dim:]))


@rule("squeeze", positions="self", squeezed="ignores")
def squeeze(call: Call) -> Tensor:
    source, facts = call.first, call.facts
    named = {source.dim_index(dim) for dim in leaves(call.get("dim", list(range(source.rank))))}
    doubted = [dim for place, dim in enumerate(source.shape) if place in named and not isinstance(dim, int)]
    for dim in doubted:
        if dim in facts.free_sizes:
            facts.smallest_free_size = 2
        elif dim != BATCH_AXIS:
            facts.require(share_of(dim) - 2, "drops an axis whenever its size happens to be 1")
    shape = tuple(dim for place, dim in enumerate(source.shape) if not (place in named and dim == 1))
    result = reshaped(call, source, shape)
    if BATCH_AXIS in doubted and result.axis != 0:
        facts.fewest_samples = 2
    return dataclasses.replace(result, may_lose_axis=BATCH_AXIS in doubted and result.axis == 0)


@rule("permute t numpy_T mT transpose swapaxes swapdims movedim moveaxis", positions="self")
def permute(call: Call) -> Tensor:
    source, (_, *dims) = call.first, call.arguments.values()
    order = list(range(source.rank))
    if call.operator == "permute":
        order = dims[0]
    elif call.operator in ("t", "numpy_T"):
        order.reverse()
    elif call.operator in ("movedim", "moveaxis"):
        moved, places = ([source.dim_index(dim) for dim in leaves(given)] for given in dims)
        order = [dim for dim in order if dim not in moved]
        for place, dim in sorted(zip(places, moved, strict=True)):
            order.insert(place, dim)
    elif order:
        first, second = dims or (-2, -1)
        order[first], order[second] = order[second], order[first]
    return call.moved(source, tuple(source.shape[dim] for dim in order))


@rule("expand broadcast_to", positions="self", sizes="size")
@rule("expand_as", positions="self other")
def expand(call: Call) -> Tensor:
    source, facts, shape = call.first, call.facts, []
    wanted = call["other"].shape if "other" in call.arguments else call["size"]
    for dim, size in zip(_padded(source.shape, len(wanted)), wanted, strict=True):
        if size == -1 or size == size_of(dim):
            shape.append(dim)
        elif isinstance(dim, Axis):
            facts.equate(dim.size, size_of(size), MISALIGNED)
            shape.append(dim)
        else:
            new = size if isinstance(size, Axis) else dim_of(facts, size)
            shape.append(new if dim == 1 else same_dim(facts, new, dim))
    return Tensor(tuple(shape), source.dtype, source.known)


@rule("broadcast_tensors", positions="tensors")
def expand_all(call: Call) -> list[Tensor]:
    shape = broadcast(call.facts, [tensor.shape for tensor in call.first])
    return [Tensor(shape, tensor.dtype, tensor.known) for tensor in call.first]


@rule("repeat tile", positions="self", sizes="repeats dims")
def repeat(call: Call) -> Tensor:
    source, counts = call.first, tuple(dim_of(call.facts, count) for count in call.get("repeats", call.get("dims")))
    rank = max(source.rank, len(counts))
    pairs = zip(_padded(counts, rank), _padded(source.shape, rank), strict=True)
    shape = tuple(flattened(pair) for pair in pairs)
    if all(count == 1 or dim == 1 for count, dim in zip(counts[::-1], source.shape[::-1], strict=False)):
        return Tensor(shape, source.dtype, source.known)  # This is a broadcast.
    return call.moved(source, shape)


def reshaped(call: Call, source: Tensor, shape: Shape) -> Tensor:
    """A tensor with the source's elements in their order."""
    is_in_place = _without_leading_ones(shape) == _without_leading_ones(source.shape)
    known = source.known if is_in_place else call.moved(source, shape).known
    return Tensor(shape, source.dtype, known, source.counted)


def regrouped(facts: Facts, flat: Dim, sizes: Sequence[Size]) -> Shape:
    """The axes that a flat one is cut into. One of the sizes may be -1."""
    total, sizes = size_of(flat), list(sizes)
    if -1 in sizes:
        others = product(size for size in sizes if size != -1)
        rest = exact_quotient(total, others)
        if rest is None:
            rest = _inexact_quotient(facts, total, others)
        sizes[sizes.index(-1)] = rest
    places = [place for place, size in enumerate(sizes) if varies(size)]
    if not (isinstance(flat, Axis) or places):
        return tuple(size + 0 for size in sizes)
    if not isinstance(flat, Axis) or len(places) != 1:
        raise Unproved(_REGROUPS)
    before, size, after = sizes[: places[0]], sizes[places[0]], sizes[places[0] + 1 :]
    outer, inner = product(before), product(after)
    if len(flat.runs) == 1 and flat.runs[0].repeats == outer and is_additive(size):
        # If all samples have equal shares, the operator's own check of the total is a check of each.
        if any(scope_of(share_of(both)) != Scope.BATCH for both in (size, total)):
            facts.equate(total, outer * size * inner, _REGROUPS)
        return (*before, dim_of(facts, size), *after)
    runs = []
    for run in flat.runs:
        part, repeats = exact_quotient(run.size, inner), exact_quotient(run.repeats, outer)
        if part is None or repeats is None or (outer != 1 and len(flat.runs) > 1):
            facts.assume_example_lengths(total)
            raise Unproved(_REGROUPS)
        runs.append(Run(part, repeats))
    facts.equate(total, outer * size * inner, _REGROUPS)
    return (*before, Axis(tuple(runs)), *after)


def _inexact_quotient(facts: Facts, total: Size, others: Size) -> Size:
    if not (varies(total) or varies(others)):
        return facts.fixed_size(f"floordiv({total!r}, {others!r})")
    if is_additive(total) and is_additive(others) and not (varies(share_of(total)) or varies(share_of(others))):
        return facts.fixed_size(f"floordiv({share_of(total)!r}, {share_of(others)!r})")
    facts.assume_example_lengths(total)
    raise Unproved(_REGROUPS)


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _without_leading_ones(shape: Shape) -> Shape:
    return tuple(itertools.dropwhile(lambda dim: dim == 1, shape))
