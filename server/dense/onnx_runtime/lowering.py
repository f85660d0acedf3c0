"""Writes each step of a program as ONNX nodes, or says why it stays in PyTorch."""

import operator
from collections.abc import Mapping
from typing import Any

import torch

from ...graph.operators import name_of
from ...graph.program import Program, Ref, Step
from ...system.torch_internals import is_operator, named_arguments
from ..chains import run_chain
from ..interaction import interaction
from ..interpreter import ValueType
from . import rules
from .builder import NUMPY_TYPES, RULES, Builder, Node, Unsupported, Value

# A rule raises these for an argument that it was not written for.
_SURPRISES = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
_STEPWISE = ("floor", "ceil", "round", "trunc", "sign", "floor_divide", "div", "remainder", "fmod")


def lowered(program: Program, types: Mapping[str, Any]) -> dict[str, Builder | str]:
    """For each step, its nodes, or a clause that says why it has none."""
    readers, before_rounding = program.readers(), _before_rounding(program, types)
    found: dict[str, Builder | str] = {}
    for step in program.steps:
        builder = Builder(step.name, types[step.name], step.name in readers)
        try:
            if step.operator is operator.getitem:
                source = found.get(step.args[0].name)
                if not isinstance(source, Builder):
                    raise Unsupported("")
                builder.nodes.append(Node("Identity", [f"{step.args[0].name}[{step.args[1]}]"], [step.name], {}))
            else:
                _write(step, builder, types, step.name in before_rounding, readers.get(step.name, []))
            found[step.name] = builder
        except Unsupported as reason:
            found[step.name] = str(reason)
        except _SURPRISES:
            found[step.name] = "has no rule for these arguments"
    return found


def is_product(step: Step) -> bool:
    return step.operator in (interaction, run_chain) or _short_name(step) in rules.layers.PRODUCTS


def _write(step: Step, builder: Builder, types: Mapping[str, Any], must_be_exact: bool, readers: list[Any]) -> None:
    if (rule := RULES.get(_short_name(step))) is None:
        raise Unsupported("has no rule")
    if rule.rounds and must_be_exact and getattr(builder.result, "dtype", torch.float32).is_floating_point:
        raise Unsupported("decides a comparison or a whole number, so its last bit counts")
    for result in builder.result if isinstance(builder.result, list) else [builder.result]:
        if result is not None and result.dtype not in NUMPY_TYPES:
            raise Unsupported(f"has no rule for {result.dtype}")
    given = named_arguments(step.operator, step.args, step.kwargs).values() if is_operator(step.operator) else step.args
    written = rule.write(builder, *(_operand(argument, types) for argument in given))
    if isinstance(written, list):
        assert all(
            reader and reader.operator is operator.getitem and 0 <= reader.args[1] < len(written) for reader in readers
        )
        named = {f"{step.name}[{number}]": item for number, item in enumerate(written)}
    else:
        named = {} if written is None else {step.name: written}
    for name, item in named.items():
        builder.add("Identity", item)
        builder.nodes[-1].outputs[0] = name


def _operand(argument: Any, types: Mapping[str, Any]) -> Any:
    if isinstance(argument, list):
        return [_operand(item, types) for item in argument]
    if isinstance(argument, torch.Tensor):
        if argument.dtype == torch.int8:  # Only the rule for quantized layers can take these.
            return argument
        if argument.dtype not in NUMPY_TYPES:
            raise Unsupported(f"has no rule for {argument.dtype}")
        return Value(f"/constant{id(argument)}", argument.dtype, argument.ndim, constant=argument.numpy(force=True))
    if type(argument) is not Ref:
        return argument
    if not isinstance(found := types[argument.name], ValueType) or found.dtype not in NUMPY_TYPES:
        raise Unsupported(f"has no rule for {getattr(found, 'dtype', 'a list')}")
    return Value(argument.name, *found)


def _short_name(step: Step) -> str:
    return name_of(step.operator).removeprefix("aten.").removesuffix(".default")


def _before_rounding(program: Program, types: Mapping[str, Any]) -> set[str]:
    """The floats that reach a whole number or a comparison, as a logarithm does on its way to a bucket.

    A product ends the search, as its last bits vary in PyTorch too.
    """

    def is_float(found: Any) -> bool:
        return all(map(is_float, found)) if isinstance(found, list) else found is None or found.dtype.is_floating_point

    reached: set[str] = set()
    for step in reversed(program.steps):
        name = _short_name(step)
        is_stepwise = name.partition(".")[0] in _STEPWISE and name not in ("div.Tensor", "div.Scalar")
        rounds = is_stepwise or not (is_float(types[step.name]) or name.startswith("sym_"))
        if rounds or (step.name in reached and not is_product(step)):
            reached.update(operand for operand in step.operands() if is_float(types[operand]))
    return reached
