"""Hands a dense program to PyTorch's graph interpreter, which runs it in one call without the GIL.

The graph is built node by node from operators that `find_operator` has passed. No source text
from the bundle is compiled.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..graph.operators import PYTHON_OPERATORS
from ..graph.program import Program, Ref, Step
from ..system.torch_internals import compile_graph, is_operator, jit, named_arguments, schema_of, unoptimized

_PYTHON_NAMES = {function: name for name, function in PYTHON_OPERATORS.items()}
# The interpreter's names for arithmetic on sizes.
_SIZE_ARITHMETIC = {
    **{name: f"aten::{name}" for name in ("add", "sub", "mul", "floordiv", "neg", "pow", "floor", "ceil")},
    **{name: f"aten::{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "truediv": "aten::div",
    "mod": "aten::remainder",
    "getitem": "aten::__getitem__",
    "and_": "aten::__and__",
    "or_": "aten::__or__",
    "sym_not": "aten::__not__",
    "sym_max": "prim::max",
    "sym_min": "prim::min",
    "sym_int": "aten::Int",
    "trunc": "aten::Int",
    "sym_float": "aten::Float",
    "_sym_sqrt": "aten::sqrt",
}
# The interpreter knows these by their numbers in c10::MemoryFormat.
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
# ATen lets these take a number for a tensor. The interpreter has an overload of its own for that.
_NUMBER_FOR_TENSOR = {"aten::add", "aten::sub", "aten::mul", "aten::div", "aten::floor_divide"}
# What building a graph raises for an operator or an argument that the interpreter does not take.
_REFUSALS = (RuntimeError, TypeError, AttributeError)


def scripted(
    program: Program, on_refusal: Callable[[str], object] = lambda reason: None
) -> Callable[..., Sequence[torch.Tensor]] | None:
    """None if the interpreter does not have every operator in just the form that the program calls.

    Then `on_refusal` is told why, in a line that names the operator and its node.
    """
    builder = _Builder(program)
    try:
        for step in program.steps:
            place = f"{_name_of(step)} at node {step.name!r}"
            builder.add(step)
        place = "the outputs"
        function, packed = builder.function(), builder.packed
    except _REFUSALS as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        on_refusal(f"PyTorch's interpreter does not take {place}: {cause[:200]}")
        return None
    return unoptimized(function, packed)


def _name_of(step: Step) -> str:
    return f"python.{_PYTHON_NAMES[step.operator]}" if step.operator in _PYTHON_NAMES else str(step.operator)


class _Builder:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._graph = jit.Graph()
        self.packed: list[torch.Tensor] = []  # oneDNN's tensors cannot be constants, so they are more inputs.
        self._values: dict[str, Any] = {name: self._graph.addInput() for name in program.inputs}

    def add(self, step: Step) -> None:
        self._values[step.name] = self._call(step) if is_operator(step.operator) else self._arithmetic(step)

    def function(self) -> Any:
        self._graph.registerOutput(self._value(self._program.outputs, jit.ListType.ofTensors()))
        return compile_graph("dense", self._graph)

    def _arithmetic(self, step: Step) -> Any:
        name = _PYTHON_NAMES[step.operator]
        first = self._values[step.args[0].name] if step.args and type(step.args[0]) is Ref else None
        if name == "getitem" and isinstance(first, list):
            return first[step.args[1]]
        if name == "sym_sum":
            terms = map(self._value, step.args[0])
            return functools.reduce(lambda *pair: self._graph.insert("aten::add", list(pair)), terms, self._value(0))
        if name == "sym_ite" and list(step.args[1:]) == [1, 0]:
            return self._graph.insert("aten::Int", [self._value(step.args[0])])
        if name not in _SIZE_ARITHMETIC:
            raise TypeError("it has no such operator")
        operands = [self._value(argument) for argument in step.args]
        if name == "truediv":  # Python raises, where the interpreter would give an infinity.
            self._require(self._graph.insert("aten::ne", [operands[1], self._value(0)]))
        result = self._graph.insert(_SIZE_ARITHMETIC[name], operands)
        if name == "pow" and isinstance(operands[0].type(), jit.IntType):  # The interpreter's is always a float.
            if type(step.args[1]) is Ref:
                raise TypeError("the result's type depends on the exponent's sign")
            return self._graph.insert("aten::Int", [result]) if step.args[1] >= 0 else result
        return result

    def _require(self, condition: Any) -> None:
        """The plain run that follows a failure gives the message."""
        number = self._graph.insert("aten::Int", [condition]) if condition.type() == jit.BoolType.get() else condition
        self._node("aten::_assert_scalar", [number, self._value("A check of a size has failed.")], [])

    def _call(self, step: Step) -> Any:
        """The step's value, or a list of them if it has several."""
        if step.operator is torch.ops.aten._assert_scalar.default:
            return self._require(self._value(step.args[0]))
        schema, given = schema_of(step.operator), named_arguments(step.operator, step.args, step.kwargs)
        inputs = [self._value(given[argument.name], argument.type) for argument in schema.arguments]
        node = self._node(schema.name, inputs, [result.type for result in schema.returns])
        if node.schema() == "(no schema)":
            raise TypeError(f"it has no form for the types {', '.join(str(value.type()) for value in inputs)}")
        chosen = jit.parse_schema(node.schema())  # The interpreter picks an overload by the inputs' types.
        takes_number = schema.name in _NUMBER_FOR_TENSOR and chosen.overload_name.startswith("Scalar")
        if chosen.overload_name != schema.overload_name and not takes_number:
            raise TypeError(f"it would call {chosen} instead")
        return node.output() if node.outputsSize() == 1 else list(node.outputs())

    def _value(self, argument: Any, wanted: Any = None) -> Any:
        if argument is not None and isinstance(wanted, jit.OptionalType):
            wanted = wanted.getElementType()
        if type(argument) is Ref:
            value = self._values[argument.name]
            # To the interpreter, `item` gives a number of no certain type.
            if isinstance(wanted, jit.IntType | jit.FloatType) and isinstance(value.type(), jit.NumberType):
                return self._graph.insert("aten::Int" if isinstance(wanted, jit.IntType) else "aten::Float", [value])
            return value
        if isinstance(argument, list):
            items = [self._value(item, wanted.getElementType()) for item in argument]
            return self._node("prim::ListConstruct", items, [wanted]).output()
        if isinstance(argument, torch.Tensor) and argument.is_mkldnn:
            self.packed.append(argument)
            return self._graph.addInput()
        if isinstance(argument, torch.memory_format):
            return self._graph.insertConstant(_MEMORY_FORMATS.index(argument))
        if isinstance(argument, bool) and isinstance(wanted, jit.NumberType | jit.TensorType):
            flag = self._graph.insertConstant(argument)  # To the interpreter, a bool is no number.
            return self._node("prim::unchecked_cast", [flag], [jit.NumberType.get()]).output()
        as_float = isinstance(wanted, jit.FloatType) and argument is not None
        return self._graph.insertConstant(float(argument) if as_float else argument)

    def _node(self, kind: str, inputs: list[Any], results: list[Any]) -> Any:
        node = self._graph.insertNode(self._graph.create(kind, inputs, len(results)))
        for output, result in zip(node.outputs(), results, strict=True):
            output.setType(result)
        return node
