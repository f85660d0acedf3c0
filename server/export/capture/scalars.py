"""Keeps the numbers that a model reads from tensors symbolic, and turns its checks into checks of each request."""

import contextlib
import functools
import math
import operator
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from ...system.torch_internals import assume, is_assertion, is_fake
from .bytecode import Check, calls_replaced, check_at, traced_by
from .places import is_model_code, line_at, model_frame
from .size_arrays import SizedNumpy, sized_range

aten = torch.ops.aten
_MATH = ("sqrt", "exp", "log", "log1p", "log2", "log10")
_PAIRS = {operator.lt: operator.ge, operator.gt: operator.le, operator.eq: operator.ne}
_OPPOSITES = _PAIRS | {second: first for first, second in _PAIRS.items()}
_PLAIN_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}

# This stands for aten._assert_scalar until the graph is stored. That one would narrow the sizes that the trace takes.
torch.library.define("coldrow::check", "(SymBool condition, str message) -> ()")
torch.library.impl("coldrow::check", "default", lambda condition, message: None)
torch.library.register_fake("coldrow::check", lambda condition, message: None)
_CHECK = torch.fx.has_side_effect(torch.ops.coldrow.check.default)


@contextlib.contextmanager
def symbolic_scalars(size_branches: list[str]) -> Iterator[None]:
    """Wraps the call of a model that is being traced. `size_branches` gathers the lines that branch on a size."""

    def truth(number: Any) -> bool:
        return _truth(number if isinstance(number, torch.SymBool) else number != 0, sys._getframe(1), size_branches)

    functions = {name: functools.partial(_of_math, name) for name in _MATH}
    stand_ins = {
        int: _int,
        float: _float,
        bool: _bool,
        len: _len,
        isinstance: _isinstance,
        type: _type,
        range: sized_range,
        np: SizedNumpy(),
        math: SimpleNamespace(**vars(math) | functions),
        **{getattr(math, name): stand_in for name, stand_in in functions.items()},
    }
    with (
        mock.patch.object(torch.SymBool, "__bool__", truth),
        mock.patch.object(torch.SymInt, "__bool__", truth),
        _TensorChecks(),
        calls_replaced(stand_ins, is_model_code),
    ):
        yield


def settle_checks(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """Gives the model's checks of numbers their stored operator, and returns them.

    PyTorch repeats such a check as soon as the number is read. Its copies move back, so that the model's speaks first.
    """
    checks = graph.find_nodes(op="call_function", target=_CHECK)
    for repeated in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        symbols = _symbols_of(repeated)
        if later := [check for check in checks if check > repeated and symbols and symbols <= _symbols_of(check)]:
            later[-1].append(repeated)
    for check in checks:
        check.target = aten._assert_scalar.default
    for check in (*checks, *graph.find_nodes(op="call_function", target=aten._assert_async.msg)):
        _drop_negation(check.args[0])
    return checks


def _drop_negation(condition: Any) -> None:
    """Turns `not a > b` into `a <= b`, and `not x.any()` into `(~x).all()`, which the proof of merging can read."""
    if getattr(condition, "target", None) not in (torch.sym_not, aten.logical_not.default):
        return
    test = condition.args[0]
    are_integers = all(isinstance(node.meta.get("val"), torch.SymInt) for node in test.all_input_nodes)
    if test.target in _OPPOSITES and are_integers:  # A NaN would tell the two apart.
        condition.target, condition.args = _OPPOSITES[test.target], test.args
    elif test.target is aten.any.default and len(test.users) == 1:
        test.target, condition.target = aten.logical_not.default, aten.all.default


def _symbols_of(check: torch.fx.Node) -> set[Any]:
    return {symbol for node in check.all_input_nodes for symbol in free_unbacked_symbols(node.meta.get("val"))}


def _is_symbolic(args: tuple[Any, ...]) -> bool:
    return len(args) == 1 and (type(args[0]) in _PLAIN_TYPES or is_fake(args[0]))


def _int(*args: Any, **kwargs: Any) -> Any:
    if not _is_symbolic(args):
        return int(*args, **kwargs)
    (value,) = args
    if isinstance(value, torch.Tensor):
        return (value.long() if value.is_floating_point() or value.dtype == torch.bool else value).item()
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else torch.sym_int(value)


def _float(*args: Any) -> Any:
    if not _is_symbolic(args):
        return float(*args)
    (value,) = args
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.item()
    return torch.sym_float(value if isinstance(value, torch.SymFloat) else _int(value))


def _bool(*args: Any) -> Any:
    if not _is_symbolic(args):
        return bool(*args)
    value = args[0].item() if isinstance(args[0], torch.Tensor) else args[0]
    return value if isinstance(value, torch.SymBool | bool) else value != 0


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) or (type(value) in _PLAIN_TYPES and issubclass(_PLAIN_TYPES[type(value)], kinds))


def _type(*args: Any, **kwargs: Any) -> Any:
    found = type(*args, **kwargs)
    return _PLAIN_TYPES.get(found, found)


def _of_math(name: str, *args: Any) -> Any:
    if not _is_symbolic(args):
        return getattr(math, name)(*args)
    if name == "sqrt":
        return torch.sym_sqrt(_float(*args))
    return getattr(torch, name)(torch.scalar_tensor(_float(*args), dtype=torch.float64)).item()


class _TensorChecks(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # No code of the model runs inside an operator, and watching PyTorch's would slow the trace down.
        with traced_by(None):
            if function is torch.Tensor.__bool__ and is_fake(args[0]) and (check := check_at(sys._getframe(1))):
                _require(args[0], check)
                return check.passes_if
            if is_assertion(function):
                return _require(args[0], Check(True, args[1]))
            return function(*args, **kwargs or {})


def _truth(condition: Any, frame: FrameType, size_branches: list[str]) -> bool:
    """Stands in for `bool(condition)`, which would fix a size or fail on a value."""
    if type(condition) is bool:
        return condition
    if is_model_code(frame):
        if check := check_at(frame):
            _require(condition, check)
            return check.passes_if
        size_branches.append(line_at(frame.f_code.co_filename, frame.f_lineno))
    return condition.node.bool_()


def _require(condition: Any, check: Check) -> None:
    frame = model_frame()
    place = f" at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""
    message = f"The model's check{place} fails. {check.message}".strip()
    if isinstance(condition, torch.Tensor):
        aten._assert_async.msg(condition if check.passes_if else condition.logical_not(), message)
        return
    wanted = condition if check.passes_if else torch.sym_not(condition)
    _CHECK(wanted, message)
    # The trace may need to know what holds for a value, or that two sizes are equal. A bound is for requests only.
    if type(wanted) is bool or free_unbacked_symbols(wanted) or wanted.node.expr.is_Equality:
        assume(wanted)
