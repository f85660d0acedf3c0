"""Follows tensors through a model's forward by the calls that make them. It never looks at their values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from ...system.torch_internals import changes_in_place

_JOINS = {"cat", "concat", "concatenate", "hstack"}
_CASTS = {"to", "type", "long", "int", "short", "float", "double", "half", "cpu", "contiguous", "clone", "detach"}
# Each element of these functions' results depends only on the arguments' elements at the same place.
_ARITHMETIC = ["add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]
_FUNCTIONS = """
    remainder fmod floor_divide neg abs invert clamp clip clamp_min clamp_max minimum maximum
    bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift
    eq ne lt le gt ge where masked_fill ones_like zeros_like full_like
    log log1p log2 log10 exp sqrt square reciprocal sigmoid tanh relu floor ceil round nan_to_num
"""
_ELEMENTWISE = {*_CASTS, *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_FUNCTIONS.split()}
_RESHAPES = {"view", "reshape", "flatten", "ravel"}
_ONES = {"ones", "ones_like", "new_ones"}
# For each function, this is the place of the argument that it fills its result with.
_FILLS = {"full": 1, "full_like": 1, "new_full": 2}
_OFFSETS = "asynchronous_complete_cumsum"
_RECORDED = {*_JOINS, *_ELEMENTWISE, *_RESHAPES, *_ONES, *_FILLS, "getitem", _OFFSETS}


class WriteWatch:
    """Tells whether some tensors have been written to since it was made."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors, self._versions = tensors, [changes_in_place(tensor) for tensor in tensors]

    @property
    def holds(self) -> bool:
        return self._versions == [changes_in_place(tensor) for tensor in self.tensors]


@dataclass
class _Step:
    """One call that made a flat tensor."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: WriteWatch
    result: WriteWatch
    parts: dict[int, list[torch.Tensor] | None]  # The result's parts are kept by their count.

    @property
    def keeps_its_input(self) -> bool:
        """Tells whether the call joins or reshapes one tensor that is flat already."""
        if self.name not in _JOINS | _RESHAPES or len(self.inputs.tensors) != 1:
            return False
        return self.inputs.tensors[0].ndim == 1 and self.inputs.tensors[0].dtype == self.result.tensors[0].dtype


class Edges(TorchFunctionMode):
    """Records the calls that join, cast or map flat tensors, while it is entered.

    A KeyedJaggedTensor holds its features end to end. With the record, each feature is found again without a cut at a
    place that depends on the request, so the graph keeps the features apart and requests can still merge.
    """

    def __init__(self, finds_parts: bool) -> None:
        super().__init__()
        self.finds_parts = finds_parts
        self._steps: dict[int, _Step] = {}
        self._unshared: list[WriteWatch] = []
        self._sets_data = False

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if getattr(func, "__self__", None) is torch.Tensor.data:  # A write through it leaves the version as it is.
            self._sets_data |= name == "set"
            self.stands_for_view([alias := func(*args)])
            return alias
        if name == "diff" and len(args) == 1 and not kwargs and (lengths := self.lengths_of(args[0])) is not None:
            name, func, args, kwargs = "to", torch.Tensor.to, (lengths, args[0].dtype), {"copy": True}
        if name not in _RECORDED:
            return func(*args, **kwargs)
        given = [*args, *kwargs.values()]
        inputs = WriteWatch(
            [t for t in ((args or [kwargs["tensors"]])[0] if name in _JOINS else given) if isinstance(t, torch.Tensor)]
        )
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.ndim == 1 and not any(result is t for t in inputs.tensors):
            self._steps[id(result)] = _Step(name, func, args, kwargs, inputs, WriteWatch([result]), {})
        return result

    @property
    def missed_a_write(self) -> bool:
        """TorchRec's parts are views of the whole and these are not, so a write to one does not reach the other."""
        return self.finds_parts and (self._sets_data or not all(snapshot.holds for snapshot in self._unshared))

    def stands_for_view(self, tensors: list[torch.Tensor | None]) -> None:
        """Makes `missed_a_write` cover these tensors."""
        self._unshared.append(WriteWatch([tensor for tensor in tensors if tensor is not None]))

    def parts(self, whole: torch.Tensor, count: int) -> list[torch.Tensor] | None:
        """Returns `count` tensors that make up `whole` when they are joined, or None if the record shows none."""
        if parts := self._parts(whole, count):
            self.stands_for_view([whole, *parts])
        return parts

    def casts(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Returns the tensor, the one that it is a cast or a copy of, the one that that is a cast of, and so on."""
        step = self._step(tensor)
        is_copy = step and (step.name in _CASTS or step.keeps_its_input)
        return [tensor, *self.casts(step.inputs.tensors[0])] if step and is_copy else [tensor]

    def fill_value(self, tensor: torch.Tensor) -> int | torch.SymInt | None:
        """Returns the integer that the tensor was filled with when it was made, if it was."""
        casts = self.casts(tensor)
        if (step := self._step(casts[-1])) is None or any(cast.element_size() < 4 for cast in casts):
            return None
        value = (*step.args, step.kwargs.get("fill_value"))[_FILLS[step.name] :][:1] if step.name in _FILLS else ()
        return 1 if step.name in _ONES else value[0] if value and isinstance(value[0], int | torch.SymInt) else None

    def lengths_of(self, offsets: torch.Tensor) -> torch.Tensor | None:
        """Returns the lengths that TorchRec computed these offsets from, if it did."""
        casts = self.casts(offsets)
        step = self._step(casts[-1])
        is_lossless = all(tensor.dtype in (torch.int32, torch.int64) for tensor in casts)
        return step.args[0] if step and step.name == _OFFSETS and is_lossless else None

    def _step(self, tensor: torch.Tensor) -> _Step | None:
        step = self._steps.get(id(tensor)) if self.finds_parts else None
        return step if step and step.inputs.holds and step.result.holds else None

    def _parts(self, whole: torch.Tensor, count: int) -> list[torch.Tensor] | None:
        if (step := self._step(whole)) is None:
            return None
        if step.keeps_its_input:
            return self._parts(step.inputs.tensors[0], count)
        if count not in step.parts:
            step.parts[count] = self._joined(whole, count) if step.name in _JOINS else self._mapped(step, count)
        return step.parts[count]

    def _joined(self, whole: torch.Tensor, count: int) -> list[torch.Tensor] | None:
        """A join of joins is undone level by level, until it has as many parts as are wanted."""
        parts, earlier = [whole], None
        while earlier is None or len(earlier) < len(parts) < count:
            steps = [self._step(part) for part in parts]
            inner = [s.inputs.tensors if s and s.name in _JOINS else [p] for p, s in zip(parts, steps, strict=True)]
            earlier, parts = parts, [part for group in inner for part in group]
        if len(parts) != count or any(part.ndim != 1 for part in parts):
            return None
        return [part if part.dtype == whole.dtype else part.to(whole.dtype) for part in parts]

    def _mapped(self, step: _Step, count: int) -> list[torch.Tensor] | None:
        """Repeats an elementwise call on each part of its arguments."""
        tensors = [tensor for tensor in step.inputs.tensors if tensor.ndim]
        if step.name == "getitem":  # A lookup in a flat buffer is elementwise in its index.
            index = step.args[1]
            is_index = isinstance(index, torch.Tensor) and index.dtype in (torch.int32, torch.int64)
            tensors = [index] if is_index and index is not step.args[0] else []
        elif step.name not in _ELEMENTWISE:
            return None
        found = {id(tensor): parts for tensor in tensors if (parts := self._parts(tensor, count))}
        if not tensors or any(id(tensor) not in found for tensor in tensors):
            return None
        for first, *others in zip(*found.values(), strict=True):
            if not all(statically_known_true(first.shape[0] == other.shape[0]) for other in others):
                return None

        def on_part(place: int) -> torch.Tensor:
            def part(argument: Any) -> Any:
                return found[id(argument)][place] if id(argument) in found else argument

            return step.function(*map(part, step.args), **{key: part(value) for key, value in step.kwargs.items()})

        return [on_part(place) for place in range(count)]
