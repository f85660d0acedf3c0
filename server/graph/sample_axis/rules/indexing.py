"""Operators that read or write at indices. Along the sample axis, an index must stay within its own sample."""

from typing import Any

import torch

from ..bags import as_positions, counted_by
from ..facts import Facts, Unproved
from ..polynomials import Scope, scope_of, varies
from ..table import NOT_COVERED, USES_POSITION, Call, covers, rule
from ..values import (
    BATCH_AXIS,
    MISALIGNED,
    Axis,
    Dim,
    Integers,
    Offsets,
    Shape,
    Spilled,
    Tensor,
    broadcast,
    fixed,
    flattened,
    is_in_order,
    joined,
    same_dim,
    share_of,
    stretched,
)

_STRAYS = "takes an index that can point into another sample"
_SHARED_ROWS = "lets several samples write to the same elements"


def _locate(facts: Facts, index: Tensor, dim: Dim, may_spill: bool = False, writes: bool = False) -> bool:
    """Checks indices into an axis. Returns whether some may point past the samples, to rows that belong to none."""
    known = index.known
    if not isinstance(known, Integers):
        raise Unproved(NOT_COVERED)
    if not isinstance(dim, Axis):
        if index.shift != 0:
            raise Unproved(USES_POSITION)
        return False
    start = 0 if varies(dim.runs[0].size) else dim.runs[0].size
    run_of_samples, *after = dim.runs[start != 0 :]
    if index.shift == 0 or run_of_samples.repeats != 1 or any(varies(run.size) for run in after):
        raise Unproved(_STRAYS)
    facts.equate(run_of_samples.size, known.shift, _STRAYS)
    facts.require(known.alone - start, _STRAYS)
    facts.require(start + share_of(run_of_samples.size) - 1 - known.alone, _STRAYS)
    if known.or_else is None:
        return False
    is_before = not varies(known.or_else) and facts.holds(known.or_else) and facts.holds(start - 1 - known.or_else)
    is_after = bool(after) and known.or_else in (start + run_of_samples.size, -1) and facts.holds(after[0].size - 1)
    if not (is_before or is_after):
        raise Unproved(_STRAYS)
    if writes and not (may_spill and is_after and start == 0):
        raise Unproved(_SHARED_ROWS)
    return True


def _selected(facts: Facts, source: Tensor, indices: list[Tensor | None], writes: bool = False) -> Shape:
    """The shape of `source[indices]`."""
    places: list[int] = []
    shapes: list[Shape] = []
    place = 0
    for index in indices:
        if index is None:
            place += 1
        elif index.dtype == torch.bool:
            dims = source.shape[place : place + index.rank]
            for pair in zip(dims, index.shape, strict=True):
                same_dim(facts, *pair)
            if index.counted is None or not index.rank:
                raise Unproved(MISALIGNED)
            shapes.append((index.counted,))
            places += range(place, place := place + index.rank)
        else:
            _locate(facts, index, source.shape[place], writes=writes)
            shapes.append(index.shape)
            places += range(place, place := place + 1)
    others = [dim for place, dim in enumerate(source.shape) if place not in places]
    first = places[0] if places[-1] - places[0] == len(places) - 1 else 0
    return (*others[:first], *broadcast(facts, shapes), *others[first:])


@rule("index _unsafe_index", positions="self indices", wholes="self indices", kinds=(Offsets,))
def index(call: Call) -> Any:
    source, indices, facts = call.first, call["indices"], call.facts
    if isinstance(source, Offsets) and source.has_first and source.has_last:
        # Running sums at the edges of bags are the running sums of each bag's total.
        (edges,), counted = indices, counted_by(facts, source.lengths)
        covers(isinstance(edges, Offsets) and edges.lengths.shape == (BATCH_AXIS,) and is_in_order(counted))
        same_dim(facts, source.lengths.shape[0], edges.lengths.counted)
        totals = Tensor((BATCH_AXIS,), source.dtype, Integers(share_of(counted)), counted)
        return edges._replace(lengths=totals, dtype=source.dtype)
    source, *indices = (as_positions(facts, x) if isinstance(x, Offsets) else x for x in (source, *indices))
    return call.moved(source, _selected(facts, source, indices))


@rule("index_select", positions="self index")
def index_select(call: Call) -> Tensor:
    source, index, dim = call.first, call["index"], call.first.dim_index(call["dim"])
    _locate(call.facts, index, source.shape[dim])
    return call.moved(source, source.shape_with(dim, flattened(index.shape)))


@rule("embedding", samples="weight", positions="indices")
def embedding(call: Call) -> Tensor:
    weight, index = call["weight"], call["indices"]
    _locate(call.facts, index, weight.shape[0])
    return Tensor((*index.shape, *weight.shape[1:]), weight.dtype)


@rule("one_hot", samples="self")
def one_hot(call: Call) -> Tensor:
    if not call.facts.holds(call["num_classes"]):
        raise Unproved("takes its number of classes from the whole batch")
    return Tensor((*call.first.shape, call["num_classes"]), torch.int64)


@rule("gather take_along_dim", positions="self index indices")
def gather(call: Call) -> Tensor:
    source, index, dim = call.first, call.get("index", call.get("indices")), call.first.dim_index(call["dim"])
    _locate(call.facts, index, source.shape[dim])
    if call.operator == "take_along_dim":
        return call.moved(source, broadcast(call.facts, [source.shape_with(dim, 1), index.shape]))
    _side_by_side(call.facts, source.shape_with(dim), index.shape_with(dim))
    return call.moved(source, index.shape)


@rule("masked_select", samples="self mask")
def masked_select(call: Call) -> Tensor:
    source, mask = call.first, call["mask"]
    covers(broadcast(call.facts, [source.shape, mask.shape]) == mask.shape and mask.counted is not None)
    return call.moved(source, (mask.counted,))


@rule("searchsorted", samples="sorted_sequence self")
def searchsorted(call: Call) -> Tensor:
    edges, values = call["sorted_sequence"], call["self"]
    fixed(edges.shape[-1:])
    if edges.rank > 1:
        _side_by_side(call.facts, edges.shape[:-1], values.shape[:-1])
    return Tensor(values.shape, torch.int32 if call["out_int32"] else torch.int64)


@rule("index_put _unsafe_index_put", samples="self values", positions="indices")
def index_put(call: Call) -> Tensor:
    target, values, indices = call.first, call["values"], call["indices"]
    mask = indices[0]
    if len(indices) == 1 and mask.dtype == torch.bool and all(dim == 1 for dim in values.shape):
        _side_by_side(call.facts, target.shape[: mask.rank], mask.shape)  # This is masked_fill.
        return Tensor(target.shape, target.dtype)
    selected = Tensor(_selected(call.facts, target, indices, writes=True), target.dtype)
    if target.axis is None and selected.axis is not None:
        raise Unproved(_SHARED_ROWS)
    stretched(call.facts, values.shape, selected.shape)
    return Tensor(target.shape, target.dtype)


@rule("masked_scatter", samples="self mask source")
def masked_scatter(call: Call) -> Tensor:
    target, mask, source = call.first, call["mask"], call["source"]
    _side_by_side(call.facts, target.shape, mask.shape)
    covers(target.shape == mask.shape and mask.counted is not None)
    same_dim(call.facts, mask.counted, flattened(source.shape))
    return Tensor(target.shape, target.dtype)


@rule("scatter scatter_add scatter_reduce", samples="self src", positions="index")
def scatter(call: Call) -> Any:
    target, index, source, dim = call.first, call["index"], call.get("src"), call.first.dim_index(call["dim"])
    _side_by_side(call.facts, target.shape_with(dim), index.shape_with(dim))
    if source:
        _side_by_side(call.facts, source.shape, index.shape)
    return _written(call, dim, index.shape[dim], source)


@rule("index_add index_copy index_reduce index_fill", samples="self source", positions="index")
def index_add(call: Call) -> Any:
    target, source, dim = call.first, call.get("source"), call.first.dim_index(call["dim"])
    written = flattened(call["index"].shape)
    if source:
        _side_by_side(call.facts, source.shape, target.shape_with(dim, written))
    return _written(call, dim, written, source)


def _written(call: Call, dim: int, written: Dim, source: Tensor | None) -> Tensor | Spilled:
    """The target after a write along `dim`, by indices that lie along the axis `written`."""
    target, facts = call.first, call.facts
    if isinstance(written, Axis) != (target.axis == dim):
        raise Unproved(_SHARED_ROWS if isinstance(written, Axis) else _STRAYS)
    if _locate(facts, call["index"], target.shape[dim], may_spill=dim == 0, writes=True):
        return Spilled(Tensor(target.shape_with(0, joined([Axis(target.shape[0].runs[:1])])), target.dtype))
    adds_to_zeros = call.operator.endswith("add") and call.get("alpha", 1) == 1 and target.known == Integers(0)
    if source and adds_to_zeros and target.shape == (BATCH_AXIS,) and source.shape == (written,):
        # This counts each sample's elements, as a model does after it has filtered its ids.
        term = source.known.alone if isinstance(source.known, Integers) else -1
        is_constant = scope_of(term) == Scope.BATCH and facts.holds(term)
        if (source.counted is not None or is_constant) and is_in_order(counted := counted_by(facts, source)):
            return Tensor(target.shape, target.dtype, Integers(share_of(counted)), counted)
    return Tensor(target.shape, target.dtype)


def _side_by_side(facts: Facts, first: Shape, second: Shape) -> None:
    for pair in zip(first, second, strict=True):
        same_dim(facts, *pair)
