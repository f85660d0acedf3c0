"""Converts torch.export's program to the bundle's graph format."""

import itertools
import math
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ...errors import BundleError, ExportError, quoted
from ...graph.operators import find_operator
from ...graph.stored import Graph, GraphInput, GraphNode
from ...system.torch_internals import is_operator, named_arguments
from .refusals import LAST_RESORT, PLAIN_OPERATORS
from .scalars import settle_checks

aten = torch.ops.aten
_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_CHECKS = (aten._assert_scalar.default, aten._assert_async.msg)


def lower(
    program: torch.export.ExportedProgram, inputs: list[GraphInput], stored_as: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[Graph, dict[str, torch.Tensor], list[torch.Tensor]]:
    """Returns the graph without the nodes that no output needs, its weights, and a fake tensor for each output.

    `stored_as` gives the values to store for each tensor of the model that the graph reads.
    """
    signature = program.graph_signature
    checks = settle_checks(program.graph)
    nodes = list(program.graph.nodes)
    for node in nodes:
        if (whole := _rejoined(node)) is not None:
            node.replace_all_uses_with(whole)

    returned = list(zip(signature.output_specs, nodes[-1].args[0], strict=True))
    results = [node for spec, node in returned if spec.kind == OutputKind.USER_OUTPUT]
    needed = {*results, *(node for node in nodes if node.target in _CHECKS and not _asks_for_two(node))}
    needed.update(checks)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    needed = _with_fewest_inputs(needed, inputs)
    names = {node.name for node in needed}

    # A buffer that the model only writes, such as its last loss, is no state.
    read = {
        item.target for item in signature.input_specs if item.kind != InputKind.USER_INPUT and item.arg.name in names
    }
    for spec, node in returned:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION) and spec.target in read:
            raise ExportError(
                f"{_owner(node)} changes {quoted(str(spec.target).removeprefix('model.'))} on every call, even in "
                f"eval mode, and a served model has no state. Make that change only `if self.training`. {LAST_RESORT}"
            )

    stored = {**program.state_dict, **program.constants}
    weights = {}
    for item in signature.input_specs:
        if item.kind != InputKind.USER_INPUT and item.arg.name in names:
            weights[item.arg.name] = _weight(str(item.target), stored.get(str(item.target)), stored_as)

    graph = Graph(
        inputs=[item for item in inputs if item.name in names],
        nodes=[graph_node(node) for node in nodes if node in needed and node.op == "call_function"],
        outputs=[node.name for node in results],
    )
    return graph, weights, [node.meta["val"] for node in results]


def _with_fewest_inputs(needed: set[Node], inputs: list[GraphInput]) -> set[Node]:
    """Reads a size that several of the features' inputs share from the one that costs least, and drops the others.

    A feature's weights would have to be sent for their size alone, and ids that wait for embeddings cost a round.
    """
    kinds = {item.name: item.kind for item in inputs if item.kind != "dense"}
    features = [node for node in next(iter(needed)).graph.find_nodes(op="placeholder") if node.name in kinds]
    size_readers = {n for n in needed if n.target is aten.sym_size.int and n.args[0] in features and n.args[1] == 0}
    users = needed - size_readers
    read = {node for node in features if any(user in users or user.op == "output" for user in node.users)}
    for reader in size_readers:
        size = str(reader.meta["val"])
        alike = [node for node in features if str(node.meta["val"].shape[0]) == size] or [reader.args[0]]
        cheapest = min(alike, key=lambda node: (node not in read, kinds[node.name] in ("pooled", "rows", "weights")))
        reader.update_arg(0, cheapest)
    return needed - set(features) | read | {source for reader in size_readers for source in reader.all_input_nodes}


def _asks_for_two(check: Node) -> bool:
    """torch.export takes every input's size for 2 or more, and asserts the same of a computed size that equals one."""
    condition: Any = check.args[0]
    return isinstance(condition, Node) and condition.target is operator.ge and _is_least(*condition.args)


def _is_least(size: Any, bound: Any) -> bool:
    """Tells whether `bound` is what a size comes to when every size of an input is 2, such as 4 for a sum of two."""
    value = size.meta["val"] if isinstance(size, Node) else size
    if isinstance(value, torch.SymInt) and not has_free_unbacked_symbols(value):
        return bool(value.node.expr.subs(dict.fromkeys(value.node.expr.free_symbols, 2)) == bound or bound == 2)
    return bool(bound == 2)


def _rejoined(node: Node) -> Node | None:
    """If `node` is a `cat` that only undoes a split, returns the tensor that was split. DLRM has such a `cat`."""
    if node.target != aten.cat.default:
        return None
    parts: Any = node.args[0]
    split = parts[0].args[0] if parts[0].target is operator.getitem else None
    if split is None or split.target != aten.split_with_sizes.default:
        return None
    rank = node.meta["val"].ndim
    same_dim = (*node.args[1:], 0)[0] % rank == (*split.args[2:], 0)[0] % rank
    in_order = [(part.target, part.args) for part in parts] == list(
        zip(itertools.repeat(operator.getitem), ((split, index) for index in range(len(split.args[1]))))
    )
    return split.args[0] if same_dim and in_order and not node.kwargs and not split.kwargs else None


def _weight(name: str, tensor: Any, stored_as: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    name = name.removeprefix("model.")
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
        raise ExportError(f"{quoted(name)} in the dense part is not a plain tensor. Export the dense part in floats.")
    if (tensor := stored_as(tensor)).is_meta:
        raise ExportError(f"{quoted(name)} is on the meta device and has no values. Load it, or pass checkpoint=.")
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)


def graph_node(node: Node) -> GraphNode:
    target = node.target
    name = str(target) if is_operator(target) else f"python.{getattr(target, '__name__', '')}"
    try:
        find_operator(name)
    except BundleError:
        raise ExportError(
            f"{_owner(node)} calls {quoted(name.removeprefix('python.'))}, which a server cannot run without "
            f"your code. {PLAIN_OPERATORS} Stay outside autocast, and use torch.where for torch.cond. {LAST_RESORT}"
        ) from None
    if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) and not _has_dropout_off(node):
        raise ExportError(
            f"{_owner(node)} draws random numbers ({name}), even in eval mode, so its answers cannot be "
            f"checked or repeated. Draw them only `if self.training`, or pass them in as an input. {LAST_RESORT}"
        )
    kwargs = {key: _argument(value, node) for key, value in node.kwargs.items()}
    return GraphNode(name=node.name, op=name, args=_argument(node.args, node), kwargs=kwargs, source=source_of(node))


def source_of(node: Node) -> str:
    """Returns "file.py:123" for the innermost line outside PyTorch and coldrow that made the node, or ""."""
    frame = _FRAME.search(node.meta.get("stack_trace") or "")
    return f"{Path(frame[1]).name}:{frame[2]}" if frame else ""


def arguments_of(node: Any) -> dict[str, Any]:
    """Returns all arguments of an ATen node by name, with the defaults of those that it leaves out."""
    return named_arguments(node.target, node.args, node.kwargs)


def _has_dropout_off(node: Any) -> bool:
    """Attention and recurrent layers are marked as random for their dropout, which is off in eval mode."""
    given = arguments_of(node)
    switches = [given[name] for name in ("dropout_p", "train", "training") if name in given]
    return bool(switches) and not (all(switches) and given.get("p", given.get("dropout", 1)))


def _argument(value: Any, node: Node) -> Any:
    if isinstance(value, Node):
        return {"value": value.name}
    if isinstance(value, list | tuple):
        return [_argument(item, node) for item in value]
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {type(value).__name__: str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": None}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise ExportError(f"{_owner(node)} passes a {type(value).__name__} to {node.target}, which cannot be saved.")


def _owner(node: Node) -> str:
    path, kind = list((node.meta.get("nn_module_stack") or {"": ("", "")}).values())[-1]
    path = path.removeprefix("model").lstrip(".")
    owner = f"Module {quoted(path)} ({kind.rpartition('.')[2]})" if path else "The model"
    return f"{owner} at {source}" if (source := source_of(node)) else owner
