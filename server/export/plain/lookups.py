"""Finds the lookups of plain tables in a traced graph, and rewrites them to the bundle's lookup operators."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from ...bundle.manifest import EmbeddingSpec, Pooling
from ...errors import ExportError, quoted
from ...system.torch_internals import is_operator, schema_of
from ..capture.computed import ComputedLookups
from ..capture.lowering import arguments_of, source_of
from ..sources.checkpoint import identity
from .table_weight import NEW_TENSORS, is_index_of_rows
from .tables import PlainTable

aten = torch.ops.aten
Renorm = tuple[float, float]  # These are `max_norm` and `norm_type`.
_MODES = ("sum", "mean", "max")
_BAGS = (aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
_BLOCKS = (torch.ops.higher_order.wrap_with_set_grad_enabled, torch.ops.higher_order.wrap_with_autocast)
# These keep every value in its place, if they keep the shape and the type.
_ALIASES = (aten.detach, aten.detach_, aten.alias, aten.to, aten.type_as, aten.contiguous, aten.clone, aten.slice)
_ALIASES += (aten.view, aten.reshape, aten.lift_fresh_copy)  # type: ignore[assignment]


class PlainLookups:
    def __init__(self, tables: list[PlainTable]) -> None:
        self._by_placeholder = {identity(table.placeholder): table for table in tables}
        self._by_weight = {identity(table.weight): table for table in tables}
        self._renormed: set[str] = set()

    def rewrite(self, program: torch.export.ExportedProgram, computed: ComputedLookups) -> None:
        """Each lookup becomes the call of a Python function, which the next tracing of `program` expands."""
        stored = {**program.state_dict, **program.constants}
        placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        weights: dict[PlainTable, list[Node]] = defaultdict(list)
        for item in program.graph_signature.input_specs:
            tensor = stored.get(str(item.target))
            if isinstance(tensor, torch.Tensor) and (table := self._by_placeholder.get(identity(tensor))):
                weights[table].append(placeholders[item.arg.name])
        for table, (weight, *others) in weights.items():
            for other in others:
                other.replace_all_uses_with(weight)
            self._rewrite(weight, _Rows(table, computed))

    def _rewrite(self, weight: Node, rows: "_Rows") -> None:
        module: Any = weight.graph.owning_module
        _skip_aliases(weight)
        _refuse_changes(weight, rows.table)
        for node in list(weight.users):
            if getattr(node.target, "overloadpacket", None) in NEW_TENSORS:
                with weight.graph.inserting_before(node):
                    like = weight.graph.call_function(aten.empty.memory_format, ([0],), {"dtype": rows.dtype})
                node.replace_input_with(weight, like)
            # A `with` block of autocast or of gradients is a graph of its own, and its operands follow it.
            elif node.target in _BLOCKS:
                body, *operands = node.all_input_nodes
                block = module.get_submodule(body.target).graph
                self._rewrite(block.find_nodes(op="placeholder")[operands.index(weight)], rows)
        if _rewrite_uses(weight, rows):
            self._renormed.add(rows.table.name)
        module.recompile()

    def dense_weight(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns what the dense part stores for a weight that the rewritten graph still reads."""
        if table := self._by_weight.get(identity(tensor)):
            raise ExportError(
                f"The model reaches table {quoted(table.name)} through a function or a global that holds the module "
                "itself, so export cannot replace it. Call it as an attribute of `self`."
            )
        if not (table := self._by_placeholder.get(identity(tensor))):
            return tensor
        if table.name in self._renormed:
            raise _depends_on_history(table)
        return table.keep_dense_copy()


class _Rows:
    """Writes one table's lookups with tensor operations."""

    def __init__(self, table: PlainTable, computed: ComputedLookups) -> None:
        self.table, self._computed = table, computed
        (self._rows, self._dim), self.dtype = table.weight.shape, table.weight.dtype

    def of_ids(self, ids: torch.Tensor, renorm: Renorm | None = None) -> torch.Tensor:
        rows = _cast(self._computed.rows(self._spec("none"), _cast(ids, torch.int64), self._dim), self.dtype)
        if renorm is None:
            return rows
        norms = torch.linalg.vector_norm(rows, renorm[1], dim=-1, keepdim=True)
        return torch.where(norms > renorm[0], rows * (renorm[0] / (norms + 1e-7)), rows)

    def of_index(self, index: torch.Tensor | int) -> torch.Tensor:
        """A negative index counts from the end, as in Python."""
        ids = _cast(index, torch.int64) if isinstance(index, torch.Tensor) else torch.full((), index)
        return self.of_ids(torch.where(ids < 0, ids + self._rows, ids))

    def of_bags(
        self,
        ids: torch.Tensor,
        lengths: torch.Tensor | None,
        weights: torch.Tensor | None,
        mode: Any,
        padding_id: int | None,
        renorm: Renorm | None,
    ) -> torch.Tensor:
        """Without `lengths`, `ids` has a row for each bag."""
        if mode != "max" and renorm is None:
            spec = self._spec(mode, weighted=weights is not None)
            weights = None if weights is None else _cast(weights, torch.float32)
            pooled = self._computed.bags(spec, _cast(ids, torch.int64), lengths, weights, self._dim, padding_id)
            return _cast(pooled, self.dtype)
        rows = self.of_ids(ids, renorm)
        rows = rows if weights is None else rows * weights.unsqueeze(-1)
        counted = ids != (-1 if padding_id is None else padding_id)
        return _pool_padded(rows, counted, mode) if lengths is None else _pool_flat(rows, counted, lengths, mode)

    def _spec(self, pooling: Pooling, weighted: bool = False) -> EmbeddingSpec:
        name = self.table.name
        return EmbeddingSpec(name=name, feature=name, table=name, pooling=pooling, weighted=weighted)


def _pool_padded(rows: torch.Tensor, counted: torch.Tensor, mode: str) -> torch.Tensor:
    counted = counted.unsqueeze(-1)
    if mode == "max":
        return torch.where(counted.any(1), rows.masked_fill(~counted, -torch.inf).amax(1), 0)
    sums = rows.masked_fill(~counted, 0).sum(1)
    return sums if mode == "sum" else sums / counted.sum(1).clamp(min=1)


def _pool_flat(rows: torch.Tensor, counted: torch.Tensor, lengths: torch.Tensor, mode: str) -> torch.Tensor:
    bags = lengths.shape[0]
    # Given an output_size, repeat_interleave checks only the sum of its counts, and writes out of bounds.
    aten._assert_async.msg((lengths >= 0).all(), "The offsets of bags must rise within their ids.")
    # The ids that are not counted go to one more bag, which is dropped.
    bag_of = torch.where(counted, torch.repeat_interleave(lengths, output_size=rows.shape[0]), bags)
    pooled = rows.new_zeros(bags + 1, rows.shape[1]).scatter_reduce(
        0, bag_of.unsqueeze(1).expand_as(rows), rows, "amax" if mode == "max" else mode, include_self=False
    )
    return pooled[:bags]


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _skip_aliases(weight: Node) -> None:
    """Makes the readers of `weight.detach()`, `weight.float()` and the like read the weight itself."""
    value = weight.meta["val"]

    def is_alias(node: Node) -> bool:
        if getattr(node.target, "overloadpacket", None) not in _ALIASES or node.args[0] is not weight:
            return False
        is_changed = node.target.overloadpacket is aten.clone and _writer_of(node) is not None  # type: ignore[union-attr]
        return not is_changed and (_sizes(node), node.meta["val"].dtype) == (_sizes(weight), value.dtype)

    while aliases := [node for node in weight.users if is_alias(node)]:
        for node in aliases:
            node.replace_all_uses_with(weight)
            node.graph.erase_node(node)


def _writer_of(tensor: Node) -> Node | None:
    """Returns a node that changes the tensor or a view of it in place, other than for `max_norm`."""
    for node in tensor.users:
        if not is_operator(node.target) or node.args[:1] != (tensor,) or node.target is aten.embedding_renorm_.default:
            continue
        if schema_of(node.target).is_mutable:
            return node
        is_view = getattr(node.target, "is_view", False)
        is_view = is_view and getattr(node.meta.get("val"), "dtype", None) == tensor.meta["val"].dtype
        if is_view and (writer := _writer_of(node)):
            return writer
    return None


def _refuse_changes(weight: Node, table: PlainTable) -> None:
    if writer := _writer_of(weight):
        raise ExportError(
            f"The model changes table {quoted(table.name)} on every call ({source_of(writer)}), even in eval mode, "
            "and a served model has no state. Make that change once before the export, or only `if self.training`."
        )


def _rewrite_uses(weight: Node, rows: _Rows) -> bool:
    """Returns whether the lookups have a `max_norm`."""
    renorms: dict[Any, Renorm] = {}  # These are keyed by the node of their ids.
    for node in [node for node in weight.users if node.target is aten.embedding_renorm_.default]:
        given: Any = node.args
        renorms[given[1]] = given[2], given[3]
        node.replace_all_uses_with(weight)
        node.graph.erase_node(node)

    for node in list(weight.users):
        if not (is_operator(node.target) and node.args and node.args[0] is weight):
            continue
        arguments = arguments_of(node)
        ids = arguments.get("indices")
        renorm = renorms.get(ids) if isinstance(ids, Node) else None
        if lookup := _lookup(node, arguments, rows, renorm):
            if any(other != renorm for other in renorms.values()):
                raise _depends_on_history(rows.table)
            node.target, node.args, node.kwargs = lookup[0], lookup[1:], {}
    return bool(renorms)


def _lookup(node: Any, given: dict[str, Any], rows: _Rows, renorm: Renorm | None) -> tuple[Any, ...] | None:
    """Returns a function that does what the node does, followed by its arguments. None if the node is no lookup."""
    if node.target is aten.embedding.default:
        return _named(lambda ids: rows.of_ids(ids, renorm)), given["indices"]
    if node.target is aten.index_select.default and given["dim"] in (0, -2):
        return _named(lambda ids: rows.of_ids(ids if ids.ndim else ids[None])), given["index"]
    if node.target is aten.select.int and given["dim"] in (0, -2):
        return _named(lambda index: rows.of_index(index)), given["index"]
    if node.target is aten.index.Tensor and is_index_of_rows([ids and ids.meta["val"] for ids in given["indices"]]):
        return _named(lambda index: rows.of_index(index)), given["indices"][0]
    if node.target.overloadpacket in _BAGS:
        # The other results serve the gradient.
        for unused in [user for user in node.users if user.target is operator.getitem and not user.users]:
            node.graph.erase_node(unused)
        if all(user.target is operator.getitem and user.args[1] == 0 for user in node.users):
            return _bag_lookup(given, rows, renorm)
    return None


def _bag_lookup(given: dict[str, Any], rows: _Rows, renorm: Renorm | None) -> tuple[Any, ...]:
    mode, padding_id, has_end = _MODES[given["mode"]], given.get("padding_idx"), given["include_last_offset"]
    padding_id = None if padding_id is None or padding_id < 0 else padding_id

    def of_matrix(ids: torch.Tensor, weights: torch.Tensor | None) -> list[torch.Tensor]:
        weights = None if weights is None else weights.reshape(ids.shape)
        return [rows.of_bags(ids, None, weights, mode, padding_id, renorm)]

    def of_offsets(ids: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor | None) -> list[torch.Tensor]:
        offsets = _cast(offsets, torch.int64)
        edges = offsets if has_end else torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])
        return [rows.of_bags(ids, edges[1:] - edges[:-1], weights, mode, padding_id, renorm)]

    ids, offsets, weights = given["indices"], given["offsets"], given["per_sample_weights"]
    if not has_end and (matrix := _flattened(ids)) and _are_row_starts(offsets, matrix):
        flat_weights = weights and _flattened(weights)
        return (
            _named(of_matrix),
            matrix,
            flat_weights if flat_weights and _sizes(flat_weights) == _sizes(matrix) else weights,
        )
    return _named(of_offsets), ids, offsets, weights


def _flattened(node: Node) -> Node | None:
    """If `node` flattens a matrix, returns the matrix."""
    source: Any = node.args[0] if node.target in (aten.reshape.default, aten.view.default) else None
    return source if source is not None and source.meta["val"].ndim == 2 else None


def _are_row_starts(offsets: Any, matrix: Node) -> bool:
    """Tells whether `offsets` is `arange(rows) * columns`, which is how the trace writes a bag for each row."""
    if offsets.target is not aten.mul.Tensor or offsets.args[0].target is not aten.arange.default:
        return False
    counts = [offsets.args[0].args[0], offsets.args[1]]
    values = [count.meta["val"] if isinstance(count, Node) else count for count in counts]
    return not isinstance(values[1], torch.Tensor) and list(map(str, values)) == _sizes(matrix)


def _sizes(node: Node) -> list[str]:
    """Sizes are compared as text, because comparing symbolic sizes would add an assumption to the trace."""
    return list(map(str, node.meta["val"].shape))


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.fx writes a node's function into Python code by its name."""
    function.__name__ = function.__qualname__ = "look_up"
    return function


def _depends_on_history(table: PlainTable) -> ExportError:
    return ExportError(
        f"Table {quoted(table.name)} has a max_norm, which changes its rows as they are looked up, and the model also "
        "reads it without that limit, so its answers depend on earlier calls. Apply the limit to all rows once, "
        "with weight.data.renorm_(norm_type, 0, max_norm), and set max_norm to None."
    )
