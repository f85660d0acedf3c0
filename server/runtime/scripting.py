"""Hands a dense program to PyTorch's graph interpreter, which runs it in one call without the GIL.

The graph is built node by node from operators that `find_operator` has passed. No source text
from the bundle is compiled.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .steps import Program, Ref, Step

_jit: Any = torch._C
_SIZE_ARITHMETIC = {
    getattr(operator, name): f"aten::{name}"
    for name in ("add", "sub", "mul", "floordiv", "neg", "eq", "ne", "lt", "le", "gt", "ge")
} | {operator.mod: "aten::remainder", operator.getitem: "aten::__getitem__"}
# ATen lets these take a number for a tensor. The interpreter has an overload of its own for that.
_NUMBER_FOR_TENSOR = {"aten::add", "aten::sub", "aten::mul", "aten::div", "aten::floor_divide"}


def scripted(program: Program) -> Callable[..., Sequence[torch.Tensor]] | None:
    """None if the interpreter does not have every operator in just the form that the program calls."""
    try:
        builder = _Builder(program)
        function, packed = builder.function(), builder.packed
    except (RuntimeError, TypeError, KeyError, AttributeError):
        return None

    def run(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        # Its optimizer would profile and recompile for each batch size.
        was_on = _jit._get_graph_executor_optimize(False)
        try:
            return function(*inputs, *packed)
        finally:
            _jit._set_graph_executor_optimize(was_on)

    return run


class _Builder:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._graph = _jit.Graph()
        self.packed: list[torch.Tensor] = []  # oneDNN's tensors cannot be constants, so they are more inputs.
        self._values: dict[str, Any] = {name: self._graph.addInput() for name in program.inputs}

    def function(self) -> Any:
        for step in self._program.steps:
            self._values[step.name] = self._add(step)
        self._graph.registerOutput(self._value(self._program.outputs, _jit.ListType.ofTensors()))
        return _jit._create_function_from_graph("dense", self._graph)

    def _add(self, step: Step) -> Any:
        """The step's value, or a list of them if it has several."""
        if not isinstance(step.operator, torch._ops.OpOverload):
            first = self._values[step.args[0].name] if type(step.args[0]) is Ref else None
            if step.operator is operator.getitem and isinstance(first, list):
                return first[step.args[1]]
            return self._graph.insert(_SIZE_ARITHMETIC[step.operator], [self._value(arg) for arg in step.args])

        schema = step.operator._schema
        given = dict(zip((argument.name for argument in schema.arguments), step.args, strict=False)) | step.kwargs
        inputs = [self._value(given.get(own.name, own.default_value), own.type) for own in schema.arguments]
        node = self._node(schema.name, inputs, [result.type for result in schema.returns])
        chosen = _jit.parse_schema(node.schema())  # The interpreter picks an overload by the inputs' types.
        takes_number = schema.name in _NUMBER_FOR_TENSOR and chosen.overload_name.startswith("Scalar")
        if chosen.overload_name != schema.overload_name and not takes_number:
            raise TypeError(f"{chosen} is not {schema}")
        return node.output() if node.outputsSize() == 1 else list(node.outputs())

    def _value(self, argument: Any, wanted: Any = None) -> Any:
        if type(argument) is Ref:
            return self._values[argument.name]
        if argument is not None and isinstance(wanted, _jit.OptionalType):
            wanted = wanted.getElementType()
        if isinstance(argument, list):
            items = [self._value(item, wanted.getElementType()) for item in argument]
            return self._node("prim::ListConstruct", items, [wanted]).output()
        if isinstance(argument, torch.Tensor) and argument.is_mkldnn:
            self.packed.append(argument)
            return self._graph.addInput()
        as_float = isinstance(wanted, _jit.FloatType) and argument is not None
        return self._graph.insertConstant(float(argument) if as_float else argument)

    def _node(self, kind: str, inputs: list[Any], results: list[Any]) -> Any:
        node = self._graph.insertNode(self._graph.create(kind, inputs, len(results)))
        for output, result in zip(node.outputs(), results, strict=True):
            output.setType(result)
        return node
