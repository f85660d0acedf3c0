"""Builds a program with two sides: one has a sample for each request, and the other has all the samples."""

import functools
import itertools
import operator
from typing import Any

import torch

from ..program import Ref, Step
from .dependence import Shares

aten = torch.ops.aten
# Two more inputs: each request's number of samples, and each sample's request.
COUNTS, OWNERS = "@counts", "@owners"


class Sides:
    """Moves values between the sides. With `is_alone`, the batch is one request, and most moves are views."""

    def __init__(self, is_alone: bool) -> None:
        self.is_alone = is_alone
        self.steps: list[Step] = []
        self._numbers = itertools.count()

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Ref:
        self.steps.append(Step(f"@{next(self._numbers)}", function, list(args), kwargs))
        return Ref(self.steps[-1].name)

    @functools.cached_property
    def requests(self) -> Any:
        return 1 if self.is_alone else self.call(aten.sym_size.int, Ref(COUNTS), 0)

    @functools.cached_property
    def samples(self) -> Ref:
        return self.call(aten.sym_size.int, Ref(OWNERS), 0)

    def times(self, size: Any, multiple: int) -> Any:
        if type(size) is not Ref or multiple == 1:
            return size if type(size) is Ref else size * multiple
        return self.call(operator.mul, size, multiple)

    def repeated(self, value: Ref, shares: Shares) -> Ref:
        """Gives each sample its request's share."""
        return self._selected(value, shares, self.requests, Ref(OWNERS))

    def first_of_each(self, value: Ref, shares: Shares) -> Ref:
        """Keeps the share of each request's first sample."""
        if self.is_alone and shares[1:] == (1, 1):
            return self.call(aten.slice.Tensor, value, shares.axis, 0, 1)
        return self._selected(value, shares, self.samples, self._firsts)

    def grouped(self, value: Ref) -> Ref:
        """`[samples, ...]` becomes `[requests, most samples, ...]`. A shorter request repeats its last sample."""
        if self.is_alone:
            return self.call(aten.unsqueeze.default, value, 0)
        slots, _ = self._slots
        return self.call(aten.unflatten.int, self.call(aten.index_select.default, value, 0, slots), 0, [-1, self.most])

    def ungrouped(self, value: Ref) -> Ref:
        flat = self.call(aten.flatten.using_ints, value, 0, 1)
        return flat if self.is_alone else self.call(aten.index_select.default, flat, 0, self._slots[1])

    @functools.cached_property
    def most(self) -> Ref:
        """The number of samples in the longest request."""
        return self.samples if self.is_alone else self.call(aten.item.default, self.call(aten.max.default, Ref(COUNTS)))

    @functools.cached_property
    def _firsts(self) -> Ref:
        return self.call(aten.sub.Tensor, self.call(aten.cumsum.default, Ref(COUNTS), 0), Ref(COUNTS))

    @functools.cached_property
    def _slots(self) -> tuple[Ref, Ref]:
        """The sample in each place of the groups, and the place of each sample."""
        call, owners = self.call, Ref(OWNERS)
        numbers = call(aten.sub.Scalar, call(aten.cumsum.default, call(aten.ones_like.default, owners), 0), 1)
        lasts = call(aten.unsqueeze.default, call(aten.sub.Scalar, Ref(COUNTS), 1), 1)
        within = call(aten.minimum.default, call(aten.slice.Tensor, numbers, 0, 0, self.most), lasts)
        slots = call(aten.add.Tensor, within, call(aten.unsqueeze.default, self._firsts, 1))
        places = call(aten.sub.Tensor, numbers, call(aten.index_select.default, self._firsts, 0, owners))
        return call(aten.flatten.using_ints, slots, 0, 1), call(aten.add.Tensor, places, owners, alpha=self.most)

    def _selected(self, value: Ref, shares: Shares, count: Any, chosen: Ref) -> Ref:
        axis, outer, inner = shares
        if (outer, inner) == (1, 1):
            return self.call(aten.index_select.default, value, axis, chosen)
        apart = self.call(aten.unflatten.int, value, axis, [outer, count, inner])
        return self.call(
            aten.flatten.using_ints, self.call(aten.index_select.default, apart, axis + 1, chosen), axis, axis + 2
        )
