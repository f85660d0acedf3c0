"""Operators that cut tensors into pieces, join them or pad them."""

import itertools
from typing import Any

import torch

from ..bags import as_offsets, counted_by
from ..facts import Facts, Unproved
from ..polynomials import Size, exact_quotient, varies
from ..table import NOT_COVERED, USES_POSITION, Call, covers, rule
from ..values import (
    BY_PLACE,
    Axis,
    Dim,
    Integers,
    Offsets,
    Run,
    Spilled,
    Tensor,
    Total,
    dim_of,
    fixed,
    joined,
    same_dim,
    size_of,
    stretched,
)
from .elementwise import common_type

_NO_END = 1 << 62
_MOST_PIECES = 1 << 12


@rule("slice narrow", positions="self", sizes="start end length", wholes="self", kinds=(Offsets, Spilled))
def slice_(call: Call) -> Any:
    source, start, step = call.first, call.get("start", 0), call.get("step", 1)
    end = call.get("end", _NO_END)
    if call.operator == "narrow":
        end = _NO_END if start + call["length"] == 0 and start != 0 else start + call["length"]
    if isinstance(source, Spilled):
        covers((call["dim"], start, step) == (0, 0, 1) and end == size_of(source.kept.shape[0]))
        return source.kept
    if isinstance(source, Offsets):
        return _sliced_offsets(source, start, end, step)
    dim = source.dim_index(call["dim"])
    is_tail = isinstance(start, int) and start >= 0 and step == 1 and isinstance(end, int) and end >= _NO_END
    if is_tail and _is_zeros(source) and source.axis == dim:  # Zeros have no order to keep.
        rest = dim_of(call.facts, size_of(source.shape[dim]) - start)
        return Tensor(source.shape_with(dim, rest), source.dtype, source.known)
    piece = _piece(call.facts, source.shape[dim], start, end, step)
    return source if piece == source.shape[dim] else call.moved(source, source.shape_with(dim, piece))


def _sliced_offsets(source: Offsets, start: Size, end: Size, step: Size) -> Offsets | Total:
    count = size_of(source.lengths.shape[0]) + source.has_first + source.has_last - 1
    to_end = end == count or (isinstance(end, int) and end >= _NO_END)
    if step == 1 and start == -1 and to_end and source.has_last:
        return _last_of(source)
    drops_first, drops_last = start == 1 and source.has_first, end in (-1, count - 1) and source.has_last
    if not (step == 1 and (start == 0 or drops_first) and (to_end or drops_last)):
        raise Unproved(BY_PLACE)
    return source._replace(has_first=source.has_first and not drops_first, has_last=source.has_last and not drops_last)


def _last_of(offsets: Offsets) -> Total:
    assert offsets.lengths.counted is not None
    return Total(size_of(offsets.lengths.counted), offsets.dtype)


def _piece(facts: Facts, dim: Dim, start: Size, end: Size, step: Size = 1) -> Dim:
    size = size_of(dim)
    end = size if isinstance(end, int) and end >= _NO_END else end
    if (start, end, step) == (0, size, 1):
        return dim
    if not isinstance(dim, Axis):
        if varies(start) or varies(end):
            raise Unproved(BY_PLACE)
        if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
            return len(range(size)[start:end:step])
        first, last = (_clamped(facts, place, size) for place in (start, end))
        if step != 1 or first is None or last is None:
            return facts.fixed_size(f"slice({size!r}, {start!r}, {end!r}, {step!r})")
        return facts.maximum(last - first, 0)
    # A piece of the sample axis must consist of whole runs.
    runs = [one for run in dim.runs for one in _unrolled(run)]
    edges = list(itertools.accumulate([run.size * run.repeats for run in runs], initial=0))
    start, end = (place + size if facts.holds_for_batch(-place - 1) else place for place in (start, end))
    if step != 1 or start not in edges or end not in edges:
        raise Unproved(BY_PLACE)
    return joined([Axis(tuple(runs[edges.index(start) : edges.index(end)]))])


def _unrolled(run: Run) -> list[Run]:
    return [Run(run.size)] * run.repeats if isinstance(run.repeats, int) and run.repeats <= _MOST_PIECES else [run]


def _clamped(facts: Facts, place: Size, size: Size) -> Size | None:
    if facts.holds(place):
        return facts.minimum(place, size)
    return facts.maximum(place + size, 0) if facts.holds(-place - 1) else None


@rule("select", positions="self", wholes="self")
def select(call: Call) -> Any:
    source = call.first
    if isinstance(source, Offsets) and source.has_last and call["index"] == -1:
        return _last_of(source)
    if isinstance(source, Offsets) or source.dim_index(call["dim"]) == source.axis:
        raise Unproved(BY_PLACE)
    return call.moved(source, source.shape_with(source.dim_index(call["dim"])))


@rule("unbind", positions="self")
def unbind(call: Call) -> list[Tensor]:
    source, dim = call.first, call.first.dim_index(call["dim"])
    (count,) = fixed([source.shape[dim]])
    if not isinstance(count, int) or count > _MOST_PIECES:
        raise Unproved(NOT_COVERED)
    return [call.moved(source, source.shape_with(dim), f" {place}") for place in range(count)]


@rule(
    "split unsafe_split split_with_sizes unsafe_split_with_sizes chunk unsafe_chunk",
    positions="self",
    sizes="split_size split_sizes",
)
def split(call: Call) -> list[Tensor]:
    source, dim = call.first, call.first.dim_index(call["dim"])
    size, sizes = size_of(source.shape[dim]), call.get("split_sizes", call.get("split_size"))
    if sizes is None:
        sizes = -(-size // call["chunks"]) if isinstance(size, int) else exact_quotient(size, call["chunks"])
    if not isinstance(sizes, list):
        count = -(-size // sizes) if isinstance(size, int) else exact_quotient(size, sizes) if sizes else None
        if not (isinstance(count, int) and count <= _MOST_PIECES):
            raise Unproved(BY_PLACE)
        sizes = [sizes] * count
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    pieces = [_piece(call.facts, source.shape[dim], start, end) for start, end in edges]
    return [call.moved(source, source.shape_with(dim, piece), f" {place}") for place, piece in enumerate(pieces)]


@rule("cat concat concatenate hstack", positions="tensors", wholes="tensors", squeezed="ignores")
def cat(call: Call) -> Any:
    parts, facts = call.first, call.facts
    if not all(isinstance(part, Tensor) and part.shift == 0 for part in parts):
        return _joined_offsets(call, parts)
    if len({part.may_lose_axis for part in parts}) > 1 or (call.operator == "hstack" and parts[0].may_lose_axis):
        facts.fewest_samples = 2
    dtype = common_type(parts)
    parts = [part for part in parts if part.shape != (0,)] or parts  # PyTorch skips these whatever their rank.
    if len(parts) == 1 and parts[0].dtype == dtype:
        return parts[0]
    dim = parts[0].dim_index(call.get("dim", min(parts[0].rank - 1, 1)))
    shape = _common_shape(facts, [part.shape_with(dim, 1) for part in parts])
    counted = None
    if len(shape) == 1 and all(part.counted is not None for part in parts):
        counted = joined([counted_by(facts, part) for part in parts])
    return Tensor((*shape[:dim], joined([part.shape[dim] for part in parts]), *shape[dim + 1 :]), dtype, None, counted)


def _joined_offsets(call: Call, parts: list[Any]) -> Any:
    """Puts the 0 before the ends of bags, or the total after their starts."""
    if len(parts) == 1:
        return parts[0]
    if len(parts) > 2:
        raise Unproved(USES_POSITION)
    first, second = parts
    if _is_zeros(first) and first.shape == (1,) and not (ends := as_offsets(call.facts, second)).has_first:
        return ends._replace(has_first=True, dtype=torch.promote_types(first.dtype, second.dtype))
    if isinstance(second, Total) and not (starts := as_offsets(call.facts, first)).has_last:
        call.facts.equate(_last_of(starts).size, second.size, USES_POSITION)
        return starts._replace(has_last=True, dtype=torch.promote_types(first.dtype, second.dtype))
    raise Unproved(USES_POSITION)


@rule("stack", samples="tensors", squeezed="ignores")
def stack(call: Call) -> Tensor:
    parts = call.first
    if len({part.may_lose_axis for part in parts}) > 1:
        call.facts.fewest_samples = 2
    shape = _common_shape(call.facts, [part.shape for part in parts])
    dim = range(len(shape) + 1)[call["dim"]]
    return Tensor((*shape[:dim], len(parts), *shape[dim:]), common_type(parts))


@rule("pad constant_pad_nd", samples="self", wholes="self")
def pad(call: Call) -> Any:
    source, widths, is_constant = call.first, call["pad"], call.get("mode", "constant") == "constant"
    if isinstance(source, Offsets):
        if not (is_constant and widths == [1, 0] and call.get("value", 0) == 0 and not source.has_first):
            raise Unproved(USES_POSITION)
        return source._replace(has_first=True)
    shape = list(source.shape)
    for place, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        adds_rows = is_constant and call.facts.holds(before) and call.facts.holds(after)
        if isinstance(shape[-place], Axis) and (before, after) != (0, 0) and not adds_rows:
            raise Unproved(BY_PLACE)
        shape[-place] = joined([before, shape[-place], after])
    return Tensor(tuple(shape), source.dtype)


@rule("slice_scatter", samples="self src", sizes="end", wholes="src")
def slice_scatter(call: Call) -> Any:
    target, source, dim = call["self"], call["src"], call["self"].dim_index(call["dim"])
    bounds = call.get("start", 0), call.get("end", _NO_END), call["step"]
    if isinstance(source, Offsets):
        fits = target.shape == (joined([source.lengths.shape[0], 1]),) and source[2:] == (False, True)
        if fits and _is_zeros(target) and bounds[::2] == (1, 1):  # The operator checks that the rest is as long.
            return source._replace(has_first=True, dtype=target.dtype)
        raise Unproved(USES_POSITION)
    _common_shape(call.facts, [target.shape_with(dim, _piece(call.facts, target.shape[dim], *bounds)), source.shape])
    return Tensor(target.shape, target.dtype)


@rule("select_scatter", samples="self src")
def select_scatter(call: Call) -> Tensor:
    target, dim = call["self"], call["self"].dim_index(call["dim"])
    if dim == target.axis:
        raise Unproved(BY_PLACE)
    stretched(call.facts, call["src"].shape, target.shape_with(dim))
    return Tensor(target.shape, target.dtype)


@rule("unfold", samples="self")
def windows(call: Call) -> Tensor:
    source, dim = call.first, call.first.dim_index(call["dimension"])
    (size,) = fixed([source.shape[dim]])
    count = steps(call.facts, size - call["size"], call["step"])
    return Tensor((*source.shape_with(dim, count), call["size"]), source.dtype)


@rule("diagonal", samples="self")
def diagonal(call: Call) -> Tensor:
    source, offset = call.first, call["offset"]
    dims = [source.dim_index(call[name]) for name in ("dim1", "dim2")]
    rows, columns = fixed(source.shape[dim] for dim in dims)
    size = call.facts.maximum(call.facts.minimum(rows + min(offset, 0), columns - max(offset, 0)), 0)
    return Tensor((*(dim for place, dim in enumerate(source.shape) if place not in dims), size), source.dtype)


def steps(facts: Facts, room: Size, stride: int) -> Size:
    """How many places a window has, if it can move by `room`."""
    if stride == 1:
        return room + 1
    return room // stride + 1 if isinstance(room, int) else facts.fixed_size(f"floordiv({room!r}, {stride})") + 1


def _common_shape(facts: Facts, shapes: list[tuple[Dim, ...]]) -> tuple[Dim, ...]:
    shape = shapes[0]
    for other in shapes[1:]:
        if other != shape:
            shape = tuple(same_dim(facts, *pair) for pair in zip(shape, other, strict=True))
    return shape


def _is_zeros(value: Any) -> bool:
    return isinstance(value, Tensor) and value.known == Integers(0)
