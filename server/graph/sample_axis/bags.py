"""Relates the three ways in which a graph describes bags: lengths, offsets and masks."""

from typing import Any

from .facts import Facts, Unproved
from .polynomials import (
    Scope,
    Size,
    Symbol,
    coefficient,
    is_additive,
    scope_of,
    summed_over_batch,
    symbols_of,
    variable,
)
from .table import USES_POSITION
from .values import (
    BATCH_AXIS,
    MISALIGNED,
    Axis,
    Comparison,
    Dim,
    Integers,
    Offsets,
    Run,
    Tensor,
    flattened,
    is_in_order,
    joined,
    share_of,
    size_of,
)


def counted_by(facts: Facts, lengths: Tensor) -> Dim:
    """The axis that bags of those lengths cut up. The caller knows that no length is negative."""
    if lengths.counted is not None:
        return lengths.counted
    flat = flattened(lengths.shape)
    if not isinstance(lengths.known, Integers) or lengths.shift != 0:
        raise Unproved(MISALIGNED)
    length, name = lengths.known.alone, f"sum({lengths.known.alone!r} over {lengths.shape!r})"
    if not isinstance(flat, Axis):
        return length * flat if scope_of(length) == Scope.BATCH else facts.fixed_size(name)
    if scope_of(length) == Scope.BATCH:
        return flattened([flat, length])
    if not is_in_order(flat):
        raise Unproved(MISALIGNED)
    if not is_additive(total := summed_over_batch(length * share_of(flat))):
        total = facts.define(Symbol(Scope.SAMPLE, name), [0])
    return Axis((Run(total),))


def selected_by(facts: Facts, mask: Tensor, name: str) -> Dim | None:
    """The axis of the elements that a mask selects, if it has one."""
    if mask.axis is None:
        return facts.fixed_size(f"true in {name}")
    flat = flattened(mask.shape[mask.axis :])
    if any(dim != 1 for dim in mask.shape[: mask.axis]) or not is_in_order(flat):
        return None
    count = _cut_off_count(facts, mask)
    if count is None:
        count = facts.define(Symbol(Scope.SAMPLE, f"true in {name}"), [0], [share_of(flat)])
    return joined([Axis((Run(summed_over_batch(count)),))])


def _cut_off_count(facts: Facts, mask: Tensor) -> Size | None:
    """How many elements of a sample are true in a mask such as `arange(n) < lengths[:, None]`."""
    if not isinstance(mask.known, Comparison) or mask.shape[:-1] not in ((), (BATCH_AXIS,)):
        return None
    margin, share = mask.known.margin, share_of(mask.shape[-1])
    for symbol in symbols_of(margin):
        step = coefficient(margin, symbol)
        first = margin - step * variable(symbol)
        if facts.ranges.get(symbol) == mask.shape[-1] and step in (1, -1) and scope_of(first) <= Scope.SAMPLE:
            count = facts.minimum(share, facts.maximum(first + 1 if step == -1 else first + share, 0))
            return count if is_additive(summed_over_batch(count)) else None
    return None


def offsets_of(facts: Facts, lengths: Tensor, has_first: bool, has_last: bool, dtype: Any) -> Offsets:
    if lengths.rank != 1 or lengths.axis is None:
        raise Unproved(MISALIGNED)
    if lengths.counted is None:
        if not isinstance(lengths.known, Integers):
            raise Unproved(MISALIGNED)
        facts.require(lengths.known.alone, "sums lengths over the batch, and they can be negative")
    counted = counted_by(facts, lengths)
    return Offsets(Tensor(lengths.shape, lengths.dtype, lengths.known, counted), dtype, has_first, has_last)


def as_offsets(facts: Facts, value: Any) -> Offsets:
    """Takes positions that are the starts or the ends of a bag for each sample, such as `arange(batch) * 4`."""
    if isinstance(value, Offsets):
        return value
    known = value.known
    if value.shape != (BATCH_AXIS,) or value.shift == 0 or known.or_else is not None:
        raise Unproved("takes offsets that can point into another sample's bags")
    length = share_of(known.shift)
    if known.alone not in (0, length):
        raise Unproved("takes offsets that can point into another sample's bags")
    lengths = Tensor(value.shape, value.dtype, Integers(length))
    return offsets_of(facts, lengths, known.alone == 0, known.alone != 0, value.dtype)


def as_positions(facts: Facts, offsets: Offsets) -> Tensor:
    """The starts or the ends of the bags, with an element for each."""
    lengths = offsets.lengths
    assert lengths.counted is not None
    if offsets.has_first == offsets.has_last or not (is_in_order(lengths.shape[0]) and is_in_order(lengths.counted)):
        raise Unproved(USES_POSITION)
    share = share_of(lengths.counted)
    if lengths.shape == (BATCH_AXIS,):
        alone = share if offsets.has_last else 0
    else:
        length = lengths.known.alone if isinstance(lengths.known, Integers) else None
        name = f"running sum to {share!r}"
        if length is None:
            raise Unproved(USES_POSITION)
        end = facts.define(Symbol(Scope.ELEMENT, f"{name} of {length!r}"), [length], [share])
        alone = end if offsets.has_last else end - length
    return Tensor(lengths.shape, offsets.dtype, Integers(alone, size_of(lengths.counted)))
