"""Reads a running function's instructions, to step in where Python offers no hook.

Python insists that `int(x)` and `len(x)` give plain numbers, and does not tell `__bool__` what its answer is for.
"""

import contextlib
import dis
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

_ABSENT = object()
_NUMPY_ALIAS = "np"
_MODULES = frozenset({*sys.stdlib_module_names, "numpy", _NUMPY_ALIAS})
_LEAVING = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
_RAISING = ("RAISE_VARARGS", "RERAISE")
_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


class Check(NamedTuple):
    """An `assert`, or an `if` of which one branch can only raise."""

    passes_if: bool
    message: str  # It is empty unless the error's message is a plain string.


@contextlib.contextmanager
def calls_replaced(stand_ins: Mapping[Any, Any], applies_to: Callable[[FrameType], bool]) -> Iterator[None]:
    """Makes this thread's code call `stand_ins[f]` where it calls `f` by a global or built-in name.

    A stand-in is in a module's globals only for the one instruction that loads it. So `dtype=float` and
    `type(x) is int` keep their meaning, and nothing is left to undo.
    """
    by_id = {id(original): stand_in for original, stand_in in stand_ins.items()}
    names = frozenset(original.__name__ for original in stand_ins) | {_NUMPY_ALIAS}

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        if not (applies_to(frame) and (sites := _call_sites(frame.f_code, names))):
            return None
        hidden: dict[str, Any] = {}

        def on_instruction(frame: FrameType, event: str, argument: Any) -> Any:
            scope = frame.f_globals
            while hidden:
                name, value = hidden.popitem()
                scope.pop(name) if value is _ABSENT else scope.update({name: value})
            if event == "opcode" and (name := sites.get(frame.f_lasti, "")):
                stand_in = by_id.get(id(scope.get(name, frame.f_builtins.get(name))))
                if stand_in is not None:
                    hidden[name], scope[name] = scope.get(name, _ABSENT), stand_in
            return on_instruction

        frame.f_trace = on_instruction
        frame.f_trace_opcodes = True
        return on_instruction

    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports instructions only if a frame has asked beforehand.
    with traced_by(on_call):
        yield


@contextlib.contextmanager
def traced_by(function: Any) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)


def check_at(frame: FrameType) -> Check | None:
    """Returns the check whose condition the frame is testing, or None if it is testing for another purpose."""
    instructions = _instructions(frame.f_code)
    test, after = instructions.get(frame.f_lasti, (None, 0))
    while test and test.opname in ("TO_BOOL", "EXTENDED_ARG"):
        test, after = instructions[after]
    if not (test and test.opname.startswith("POP_JUMP_") and test.opname.endswith(("_TRUE", "_FALSE"))):
        return None
    jumps_if = test.opname.endswith("_TRUE")
    branches = {jumps_if: test.argval, not jumps_if: after}
    failing = [outcome for outcome, start in branches.items() if _only_raises(frame.f_code, start)]
    return Check(not failing[0], _message(frame.f_code, branches[failing[0]])) if len(failing) == 1 else None


def is_test(code: CodeType, offset: int) -> bool:
    """Tells whether the instruction asks for a truth value, as `if`, `while`, `and` and `not` do."""
    name = _instructions(code)[offset][0].opname if offset in _instructions(code) else ""
    return "_IF_" in name or name in ("TO_BOOL", "UNARY_NOT")


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> dict[int, tuple[dis.Instruction, int]]:
    """Maps each offset to its instruction and to the offset of the next."""
    found = list(dis.get_instructions(code))
    offsets = [instruction.offset for instruction in found]
    return dict(zip(offsets, zip(found, [*offsets[1:], -1], strict=True), strict=True))


@functools.lru_cache(maxsize=1024)
def _call_sites(code: CodeType, names: frozenset[str]) -> dict[int, str]:
    """Finds by their offsets the instructions that load one of the names to call it, or to take its attribute."""
    sites, prefix = {}, []
    instructions = _instructions(code) if names.intersection(code.co_names) else {}
    for offset, (instruction, after) in instructions.items():
        prefix.append(offset)  # Python may report a long instruction at its EXTENDED_ARG.
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in names:
            has_attribute = instructions[after][0].opname in ("LOAD_ATTR", "LOAD_METHOD")
            is_called = bool((instruction.arg or 0) & 1) and not has_attribute
            if is_called or instruction.argval in _MODULES:
                sites.update(dict.fromkeys(prefix, instruction.argval))
        if instruction.opname != "EXTENDED_ARG":
            prefix = []
    return sites


def _only_raises(code: CodeType, start: int) -> bool:
    instructions, pending, seen = _instructions(code), [start], set()
    while pending:
        if (offset := pending.pop()) in seen:
            continue
        seen.add(offset)
        instruction, after = instructions[offset]
        if instruction.opname in _LEAVING:
            return False
        if instruction.opcode in dis.hasjrel:
            pending.append(instruction.argval)
        if instruction.opname not in (*_RAISING, *_JUMPS):
            pending.append(after)
    return True


def _message(code: CodeType, start: int) -> str:
    """Reads `raise Error("message")`, which is also what an `assert` with a message compiles to."""
    steps = []
    instruction, after = _instructions(code)[start]
    while instruction.opname not in _RAISING and after >= 0:
        steps += [instruction] if instruction.opname.startswith("LOAD_") else []
        instruction, after = _instructions(code)[after]
    return (
        steps[1].argval if len(steps) == 2 and steps[1].opname == "LOAD_CONST" and type(steps[1].argval) is str else ""
    )
