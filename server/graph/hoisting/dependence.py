"""Finds the values that are the same for all samples of a request, and the columns that are where others are not."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...system.torch_internals import is_operator
from ..lookups import EMBEDDING
from ..program import Program, Ref, Step, substitute
from ..sample_axis.polynomials import BATCH_SIZE, Polynomial, exact_quotient, for_one_sample, varies
from ..sample_axis.values import Axis, FixedScalar, Tensor, share_of

# These only pick and arrange the elements of their first argument.
_MOVING = (
    "view reshape _unsafe_view flatten unflatten squeeze unsqueeze expand permute transpose movedim slice narrow "
    "select split split_with_sizes chunk unbind cat concat stack index index_select contiguous clone alias detach"
)
_MOVES = frozenset([*_MOVING.split(), "getitem"])
_CASTS = frozenset(["to", "_to_copy", "dropout"])
_SIZES = frozenset(["sym_size", "sym_numel"])
_MOST_MASKED = 1 << 16  # Elements of one sample.
_SURPRISES = (IndexError, KeyError, RuntimeError, TypeError, ValueError)


class Shares(NamedTuple):
    """A sample axis as `[outer, samples, inner]`. One of the two is -1 if it is not known until a request comes."""

    axis: int
    outer: int
    inner: int


def name_of(step: Step) -> str:
    return "getitem" if step.operator is operator.getitem else str(step.operator).partition(".")[2].partition(".")[0]


def shares_of(value: Any) -> Shares | None:
    """None unless every sample has a share of the same size, which can be copied to another sample as it is."""
    if not isinstance(value, Tensor) or value.axis is None or value.shift != 0 or value.may_lose_axis:
        return None
    axis = value.shape[value.axis]
    assert isinstance(axis, Axis)
    inner = exact_quotient(axis.runs[0].size, BATCH_SIZE)
    if len(axis.runs) != 1 or inner is None or varies(inner):
        return None
    sizes = [size if isinstance(size, int) else -1 for size in (axis.runs[0].repeats, inner)]
    return None if sizes == [-1, -1] else Shares(value.axis, *sizes)


class Dependence:
    """`values` are the proof's. `given` marks each shared input with True, or its shared elements with a mask."""

    def __init__(
        self, program: Program, values: Mapping[str, Any], given: Mapping[str, Any], barred: frozenset[str]
    ) -> None:
        self._values = values
        self.fixed = {name for name in program.inputs if _is_fixed(values.get(name))}  # The same for any batch.
        self.of_user = {name for name, mask in given.items() if mask is True}  # The same for a request's samples.
        self.batch_sizes: dict[str, int] = {}  # These are that multiple of the batch size.
        self.picked: set[str] = set()  # These are the user's, but are picked out of values that are not.
        self.reads_shared = set(self.of_user)
        self.has_work: set[str] = set()  # Computing these once saves more than copying.
        self.masks: dict[str, Any] = {name: mask for name, mask in given.items() if mask is not True}
        self._known: dict[str, Any] = {}
        for step in program.steps:
            self._add(step, step.name in barred)

    def mask_of(self, argument: Any) -> Any:
        """For one sample, which elements are the user's. It raises a ValueError if that cannot be said."""
        if isinstance(argument, torch.Tensor):
            return torch.ones(argument.shape, dtype=torch.bool)
        if argument.name in self.masks:
            return self.masks[argument.name]
        is_users = argument.name in self.of_user or argument.name in self.fixed
        return torch.full(_shape_of(self._values[argument.name]), is_users)

    def _add(self, step: Step, is_barred: bool) -> None:
        name, kind, operands = step.name, name_of(step), list(step.operands())
        value: Any = self._values.get(name)
        if name not in self._values or is_barred or (isinstance(value, Tensor) and value.may_lose_axis):
            return
        if _is_fixed(value):
            self.fixed.add(name)
            self._work_out(step, value)
        elif kind in _SIZES and isinstance(multiple := exact_quotient(value, BATCH_SIZE), int):
            self.batch_sizes[name] = multiple
            self.of_user.add(name)
        elif all(operand in self.of_user or operand in self.fixed for operand in operands):
            self.of_user.add(name)
            if self.reads_shared.intersection(operands):
                self.reads_shared.add(name)
                if (kind not in _MOVES | _CASTS | _SIZES and is_operator(step.operator)) or self.has_work & {*operands}:
                    self.has_work.add(name)
        elif self.masks.keys() & {*operands} or (kind in _MOVES and self.reads_shared.intersection(operands)):
            try:
                self._add_mask(name, self._mask(step, kind), value)
            except _SURPRISES:
                return

    def _add_mask(self, name: str, mask: Any, value: Any) -> None:
        if isinstance(mask, list | tuple):
            self.masks[name] = list(mask)
        elif list(mask.shape) == _shape_of(value) and mask.any():
            self.masks[name] = mask
            if mask.all() and shares_of(value):
                for found in (self.of_user, self.picked, self.reads_shared):
                    found.add(name)

    def _mask(self, step: Step, kind: str) -> Any:
        """An operator that moves elements moves their marks in the same way."""
        first, *others = step.args
        if kind in _MOVES:
            marks = [self.mask_of(item) for item in first] if type(first) is list else self.mask_of(first)
            kwargs = {key: self._concrete(value) for key, value in step.kwargs.items()}
            return step.operator(marks, *self._concrete(others), **kwargs)
        shape = _shape_of(self._values[step.name])
        if step.operator is EMBEDDING:
            return self.mask_of(first)[..., None].expand(shape)
        if kind in ("bmm", "matmul"):
            return self.mask_of(first).all(-1)[..., None] & self.mask_of(others[0]).all(-2)[..., None, :]
        if kind not in _CASTS and torch.Tag.pointwise not in getattr(step.operator, "tags", ()):
            raise ValueError(kind)
        mask = torch.ones(shape, dtype=torch.bool)
        for operand in step.operands():
            if operand not in self.fixed:
                mask &= self.mask_of(Ref(operand))
        return mask

    def _concrete(self, argument: Any) -> Any:
        """Sizes are those of a batch of one sample."""

        def known(ref: Ref) -> Any:
            value = self._values[ref.name]
            size = for_one_sample(value) if isinstance(value, int | Polynomial) else None
            return size if isinstance(size, int) else self._known[ref.name]

        return _on_host(substitute(argument, known))

    def _work_out(self, step: Step, value: Any) -> None:
        """Indices that the graph computes from constant sizes, as DLRM's triangle does."""
        if isinstance(value, Tensor) and value.dtype == torch.int64 and self.fixed.issuperset(step.operands()):
            try:
                _shape_of(value)
                kwargs = {key: self._concrete(item) for key, item in step.kwargs.items() if key != "device"}
                self._known[step.name] = step.operator(*self._concrete(step.args), **kwargs)
            except _SURPRISES:
                return


def _is_fixed(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_fixed, value))
    if isinstance(value, Tensor):
        return value.axis is None and value.shift == 0
    return isinstance(value, FixedScalar | float) or (isinstance(value, int | Polynomial) and not varies(value))


def _shape_of(value: Any) -> list[int]:
    shape = [share_of(dim) for dim in value.shape] if isinstance(value, Tensor) else [None]
    sizes = [size for size in shape if isinstance(size, int)]
    if len(sizes) < len(shape) or torch.Size(sizes).numel() > _MOST_MASKED:
        raise ValueError("no small, fixed shape")
    return sizes


def _on_host(argument: Any) -> Any:
    if type(argument) is list:
        return [_on_host(item) for item in argument]
    return argument.cpu() if isinstance(argument, torch.Tensor) else argument
