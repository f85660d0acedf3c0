"""Reads from a trace which sizes of the inputs are the batch size, free or fixed, and what it assumed of them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import sympy
import torch

from ...errors import ExportError
from ...graph.stored import Graph, GraphInput, InputKind
from ...system.torch_internals import evaluated, symbolic_extremes
from .lowering import arguments_of, graph_node
from .samples import Samples

aten = torch.ops.aten
InputKey = tuple[InputKind, str]
Axis = tuple[InputKey, int]
SIZE_REFUSAL = "The model was traced for sizes with"
BY_SAMPLE = ("pooled", "lengths")
_MOST_TRIED_SIZES = 256
_LARGEST_TRIED_SIZE = 1 << 12


def axes_that_may_vary(example: Samples, every_input: bool) -> set[Axis]:
    """Lists the axes after the first that the trace may leave free. A size of 1 cannot be traced as free.

    Unless `every_input` is set, these are the axes of integers and flags, and any other axis of such a size.
    """
    arrays = example.dense.values()
    sizes = {size for array in arrays if every_input or array.dtype.kind != "f" for size in array.shape[1:] if size > 1}
    return {
        (("dense", name), axis)
        for name, array in example.dense.items()
        for axis, size in enumerate(array.shape)
        if axis and size in sizes
    }


def input_nodes(program: torch.export.ExportedProgram) -> list[torch.fx.Node]:
    by_name = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    return [by_name[cast(str, name)] for name in program.graph_signature.user_inputs]


def axes_of_columns(program: torch.export.ExportedProgram, keys: list[InputKey], example: Samples) -> set[Axis]:
    """Finds the free axes that the model takes apart up to the last entry. Those are columns.

    In an example of 13 columns, `x[:, 12:13]` does that, and so does `x[:, :10]` together with `x[:, -3:]`.
    """
    ends, tails = set(), set()
    for node in program.graph.nodes:
        if node.target in (aten.select.int, aten.slice.Tensor):
            given = arguments_of(node)
            first, size = given.get("index", given.get("start")) or 0, given["self"].meta["val"].shape[given["dim"]]
            if type(first) is int and first < 0:
                tails.add((_expression(size), -first))
            elif type(first) is int and type(end := given.get("end", first + 1)) is int:
                ends.add((_expression(size), end, first > 0))
    widths = {(size, end) for size, end, is_picked in ends if is_picked}
    widths |= {(size, end + count) for size, end, _ in ends for other, count in tails if other == size and end > 1}
    return {
        (key, axis)
        for key, node in zip(keys, input_nodes(program), strict=True)
        for axis, size in enumerate(node.meta["val"].shape)
        if axis and key[0] == "dense" and _expression(size).free_symbols
        if (_expression(size), example.dense[key[1]].shape[axis]) in widths
    }


class InputSizes:
    """Has each size of the graph's inputs as a number, or as an expression of the trace's symbols."""

    def __init__(
        self,
        inputs: dict[InputKey, torch.fx.Node],
        graph: Graph,
        results: list[torch.Tensor],
        assumed: list[Any],
        example: Samples,
    ) -> None:
        self._names = {key: node.name for key, node in inputs.items()}
        traced = {
            (key, axis): _expression(size)
            for key, node in inputs.items()
            for axis, size in enumerate(node.meta["val"].shape)
        }
        same = _same_sizes(traced, assumed, example)
        self._sizes = {axis: size.xreplace(same) for axis, size in traced.items()}
        assumed = [condition.xreplace(same) for condition in assumed]
        counts = [_expression(result.shape[0]).xreplace(same) for result in results if result.ndim]
        self._used = {(item.kind, item.source) for item in graph.inputs}
        self.example = example if example.sparse else self._relabelled(example, counts)
        # Each symbol is read from one axis. That of a feature or of an input that the graph reads is preferred.
        self._sources: dict[Any, Axis] = {}
        for axis in sorted(self._sizes, key=lambda axis: (axis[0] not in self._used, axis[0][0] == "dense")):
            if self._sizes[axis].is_Symbol and (axis[0] in self._used or axis[0][0] != "dense"):
                self._sources.setdefault(self._sizes[axis], axis)
        varying = [a for a, size in self._sizes.items() if a[0] in self._used and size.free_symbols]
        free = [axis for axis in varying if axis[0][0] == "dense" and not self._is_batch(axis)]
        self._numbers = dict(zip(dict.fromkeys(self._sizes[axis] for axis in free), itertools.count(-2, -1)))
        # The made-up batches cover the batch size and the numbers of ids, unless a free size depends on them.
        is_regular = all(axis[1] and not self._is_batch_size(self._sizes[axis]) for axis in free)
        self._watched = {
            symbol: axis
            for symbol, axis in self._sources.items()
            if axis in free or (axis in varying and not (is_regular or example.sparse))
        }
        self._assumed = [
            condition
            for condition in dict.fromkeys(assumed)
            if condition.free_symbols & self._watched.keys() and condition.free_symbols <= self._sources.keys()
        ]
        # A request's check compares the axes that have one number. Any other relation is a condition of the graph.
        self._relations = {
            axis: size
            for axis in (varying if free else [])
            if axis[0][0] == "dense" and (size := self._sizes[axis]).free_symbols <= self._sources.keys()
            if not size.is_Symbol or (axis in free) != (self._sources[size] in free)
        }
        self.has_conditions = bool(self._watched or self._relations)

    def shape(self, name: str) -> list[int]:
        """Returns the shape for the input's TensorSpec."""
        axes = [axis for axis in self._sizes if axis[0] == ("dense", name)]
        return [-1 if self._is_batch(a) else self._numbers.get(self._sizes[a]) or int(self._sizes[a]) for a in axes]

    def is_watched(self, size: Any) -> bool:
        """Tells whether `with_conditions` covers what the trace assumed of a size."""
        return _expression(size).free_symbols <= self._watched.keys()

    def with_conditions(self, graph: Graph, example: Samples, is_exact: Callable[[Iterator[Samples]], bool]) -> Graph:
        """Returns a graph that refuses the sizes for which its trace does not hold.

        A trace takes every size for 2 or more, and most of its other assumptions rule out a few sizes without need.
        `is_exact` is asked about each such size, with batches to try, and the graph takes the size if it says so.
        """
        conditions = [condition for condition in self._assumed if not _has_few_exceptions(condition)]
        for symbol, axis in self._watched.items():
            conditions = [sympy.Or(c, sympy.Eq(symbol, 1)) if _rules_out_one(c, symbol) else c for c in conditions]
            lifted = [c for c in self._assumed if c.free_symbols == {symbol} and _has_few_exceptions(c)]
            top = max([2, *map(_bound_of_exceptions, lifted)])
            doubted = [n for n in range(top) if n < 2 or not all(condition.subs(symbol, n) for condition in lifted)]
            traced = max(2, self._size_in(example, axis))
            for tried, size in enumerate(reversed(doubted)):
                if tried < _MOST_TRIED_SIZES and is_exact(self._resized(example, symbol, size)):
                    continue
                conditions.append(sympy.Ne(symbol, size) if size > traced else sympy.Ge(symbol, size + 1))
                if size <= traced:
                    break
        symbols = dict(self._sources)
        for axis, size in self._relations.items():
            symbols[symbol := sympy.Dummy(integer=True)] = axis
            conditions.append(sympy.Eq(symbol, size))
        return self._asserting(graph, [c for c in conditions if c is not sympy.true], symbols)

    def _asserting(self, graph: Graph, conditions: list[Any], axes: dict[Any, Axis]) -> Graph:
        if not conditions:
            return graph
        checks = torch.fx.Graph()
        tracer = torch.fx.proxy.GraphAppendingTracer(checks)
        axes = {symbol: axis for symbol, axis in axes.items() if any(symbol in c.free_symbols for c in conditions)}
        inputs = {key: checks.placeholder(self._names[key]) for key in dict.fromkeys(key for key, _ in axes.values())}
        sizes = {
            symbol: torch.fx.Proxy(checks.call_function(aten.sym_size.int, (inputs[key], axis)), tracer)
            for symbol, (key, axis) in axes.items()
        }
        titles = {s: sympy.Symbol(f"{key[1] or key[0]}.shape[{axis}]") for s, (key, axis) in axes.items()}
        for condition in conditions:
            text = str(condition.xreplace(titles))
            try:
                holds = evaluated(condition, sizes).node
            except Exception as error:
                raise ExportError(f"The model's trace holds only if {text}, which a server cannot check.") from error
            message = f"{SIZE_REFUSAL} {text}. Pad the request, or export with such an example."
            checks.call_function(aten._assert_scalar.default, (holds, message))
        calls = [node for node in checks.nodes if node.op == "call_function"]
        for number, node in enumerate(calls):
            node.name = f"size_condition_{number}"
        added = [GraphInput(name=self._names[k], kind=k[0], source=k[1]) for k in inputs if k not in self._used]
        nodes = [*map(graph_node, calls), *graph.nodes]
        return graph.model_copy(update={"inputs": [*graph.inputs, *added], "nodes": nodes})

    def _resized(self, example: Samples, symbol: Any, size: int) -> Iterator[Samples]:
        """Yields batches in which the symbol has that size. The later ones have safer values, such as lengths of 1."""
        values = {other: self._size_in(example, axis) for other, axis in self._sources.items()}
        yield from self._with_sizes(example, values, {symbol: size}, size)
        if example.boundaries and example.size > 1:  # The model may refuse bags that grew too long, or empty.
            yield from self._resized(example.select([0]), symbol, size)
        # Other inputs may have the same number of entries for each sample, as a flattened history does.
        firsts, own = (
            {s: values[s] for s, (key, axis) in self._sources.items() if key[0] == "dense" and not axis},
            values[symbol],
        )
        if size and own and symbol in firsts:
            scaled = {other: count // own * size for other, count in firsts.items() if count % own == 0}
            yield from self._with_sizes(example, values, scaled, size)

    def _with_sizes(
        self, example: Samples, before: dict[Any, int], changed: dict[Any, int], size: int
    ) -> Iterator[Samples]:
        values = before | changed
        shapes = {name: list(array.shape) for name, array in example.dense.items()}
        for ((kind, name), axis), expression in self._sizes.items():
            if (
                kind == "dense"
                and expression.free_symbols & changed.keys()
                and expression.free_symbols <= values.keys()
            ):
                shapes[name][axis] = int(expression.subs(values))
        # PyTorch's embedding_bag crashes on ids without any bag.
        has_bags = all(shapes[name][0] > (bounds.kind == "edges") for name, bounds in example.boundaries.items())
        if has_bags and all(count >= 0 for shape in shapes.values() for count in shape):
            resized = example.reshaped(shapes)
            yield from (resized, resized.with_integers_up_to(size - 1), resized.with_integers_up_to(1))
            yield resized.with_integers_up_to(0)

    def _size_in(self, samples: Samples, axis: Axis) -> int:
        (kind, name), number = axis
        if kind == "dense":
            return samples.dense[name].shape[number]
        return len(samples.sparse[name].values) if kind in ("values", "weights") else samples.size

    def _relabelled(self, example: Samples, counts: list[Any]) -> Samples:
        """Without features, the batch axes are the first axes that the outputs' first sizes are multiples of."""
        batched = [
            name
            for ((_, name), axis), size in self._sizes.items()
            if not axis and size.free_symbols and any(count != 0 and (count / size).is_integer for count in counts)
        ]
        # An input that the graph ignores, such as a label, keeps its guess.
        unused = [name for name in example.dense if ("dense", name) not in self._used and name not in example.unbatched]
        batched.sort(key=lambda name: name in example.unbatched)
        size = len(example.dense[batched[0]]) if batched else 1
        batched = [name for name in batched + unused if batched and len(example.dense[name]) == size]
        return dataclasses.replace(example, size=size, unbatched=frozenset(example.dense.keys() - batched))

    def _is_batch(self, axis: Axis) -> bool:
        (kind, name), number = axis
        return number == 0 and (kind in BY_SAMPLE or (kind == "dense" and name not in self.example.unbatched))

    def _is_batch_size(self, size: Any) -> bool:
        return any(self._is_batch(a) and other.free_symbols & size.free_symbols for a, other in self._sizes.items())


def assumptions(program: torch.export.ExportedProgram) -> Callable[[], list[Any]]:
    """Notes what the trace has assumed so far. The function returned gives that in the trace's final symbols."""
    if not (nodes := input_nodes(program)):
        return list
    shape_env = nodes[0].meta["val"].fake_mode.shape_env
    conditions = [guard.expr for guard in shape_env.guards]
    return lambda: [shape_env.replace(condition) for condition in conditions]


def _same_sizes(sizes: dict[Axis, Any], assumed: list[Any], example: Samples) -> dict[Any, Any]:
    """Joins the symbols of axes that are alike in the example, and that the trace only compares, as `gather` does."""
    kinds: dict[Any, Any] = {}
    for ((kind, name), axis), size in sizes.items():
        if kind == "dense" and size.is_Symbol:
            is_batch = not axis and name not in example.unbatched
            kinds.setdefault(size, None if is_batch else (axis, example.dense[name].shape))
    same: dict[Any, Any] = {}
    for condition in (c for c in assumed if isinstance(c, sympy.Eq | sympy.Le | sympy.Ge)):
        left, right = (sorted(side.free_symbols & kinds.keys(), key=str) for side in condition.args)
        for one, other in itertools.product(left, right):
            kept, dropped = same.get(one, one), same.get(other, other)
            if kinds[one] == kinds[other] and kept != dropped:
                same = {symbol: kept if to == dropped else to for symbol, to in same.items()} | {dropped: kept}
    return same


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _rules_out_one(condition: Any, symbol: Any) -> bool:
    """Tells whether the condition repeats that a size is not 1, as one about strides does. That size is tried apart."""
    try:
        return isinstance(condition, sympy.Ne) and sympy.expand((condition.lhs - condition.rhs).subs(symbol, 1)) == 0
    except ZeroDivisionError:
        return False


def _bound_of_exceptions(condition: Any) -> int:
    return 2 + sum(abs(int(number)) for number in condition.atoms(sympy.Integer))


def _has_few_exceptions(condition: Any) -> bool:
    """Tells whether the condition is about one size, and holds for all sizes from `_bound_of_exceptions` on."""
    linear = (sympy.Rel, sympy.Add, sympy.Mul, sympy.Symbol, sympy.Integer, *symbolic_extremes())
    if len(condition.free_symbols) != 1 or not all(isinstance(x, linear) for x in sympy.preorder_traversal(condition)):
        return False
    (symbol,), bound = condition.free_symbols, _bound_of_exceptions(condition)
    return bound <= _LARGEST_TRIED_SIZE and all(condition.subs(symbol, size) for size in (bound, 2**40))
