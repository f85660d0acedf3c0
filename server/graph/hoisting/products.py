"""Products of which one factor is the user's: linear layers over joined columns, and attention to a history."""

import string
from typing import TYPE_CHECKING, Any

import torch

from ...system.torch_internals import named_arguments
from ..program import Ref, Step
from ..sample_axis.values import BATCH_AXIS, Tensor
from .dependence import name_of, shares_of

if TYPE_CHECKING:
    from .rewrite import Rewrite

aten = torch.ops.aten
_LEAST_SAVED_COLUMNS = 24  # Below this, or this share of a layer, adding the two parts costs more than they save.
_LEAST_SAVED_SHARE = 1 / 4


class SplitWeights:
    """The user's columns of each split layer, and the others. They are copies, so their size is bounded."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._by_layer: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def of(self, layer: str, weight: torch.Tensor, is_users: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        held_bytes = sum(part.nbytes for parts in self._by_layer.values() for part in parts)
        if layer not in self._by_layer and held_bytes + weight.nbytes <= self._most_bytes:
            is_users = is_users.to(weight.device)
            self._by_layer[layer] = weight[:, is_users].contiguous(), weight[:, ~is_users].contiguous()
        return self._by_layer.get(layer)


def without_copies(rewrite: "Rewrite", step: Step) -> Ref | None:
    """Writes the step in a form that does not repeat the user's factor for each sample, if it has one."""
    write = _FORMS.get(name_of(step))
    return write(rewrite, step, named_arguments(step.operator, step.args, step.kwargs)) if write else None


def _linear(rewrite: "Rewrite", step: Step, given: dict[str, Any]) -> Ref | None:
    rows, weight, bias, call = given["input"], given["weight"], given["bias"], rewrite.sides.call
    if not (type(rows) is Ref and isinstance(weight, torch.Tensor) and weight.ndim == 2 and type(bias) is not Ref):
        return None
    shares, result = shares_of(rewrite.values[rows.name]), shares_of(rewrite.values[step.name])
    pieces, by_piece = _pieces(rewrite, rows)
    mask = rewrite.dependence.masks.get(rows.name)
    is_users = by_piece if mask is None else mask.reshape(-1, weight.shape[1]).all(0)
    if not (shares and result) or is_users is None or is_users.all():
        return None
    saved = int(is_users.sum())
    if saved < _LEAST_SAVED_COLUMNS or saved < _LEAST_SAVED_SHARE * len(is_users):
        return None
    if (weights := rewrite.weights.of(step.name, weight, is_users)) is None:
        return None

    if by_piece is not None and torch.equal(by_piece, is_users):
        users = call(aten.cat.default, [rewrite.once(piece) for piece in pieces if rewrite.is_users(piece)], -1)
        others = call(aten.cat.default, [rewrite.all(piece) for piece in pieces if not rewrite.is_users(piece)], -1)
    else:
        users = _columns(rewrite, rewrite.sides.first_of_each(rewrite.all(rows), shares), is_users, weight.device)
        others = _columns(rewrite, rewrite.all(rows), ~is_users, weight.device)
    once = call(aten.linear.default, users, weights[0], bias)
    if not (rewrite.sides.is_alone and result[1:] == (1, 1)):
        once = rewrite.sides.repeated(once, result)
    return call(aten.add_.Tensor, call(aten.linear.default, others, weights[1], None), once)


def _pieces(rewrite: "Rewrite", rows: Ref) -> tuple[list[Ref], torch.Tensor | None]:
    """If `rows` are tensors of one type side by side: those, and which columns are the user's."""
    join, whole = rewrite.steps.get(rows.name), rewrite.values[rows.name]
    if join is None or name_of(join) not in ("cat", "concat"):
        return [], None
    pieces, dim = named_arguments(join.operator, join.args, join.kwargs).values()
    values = [rewrite.values[piece.name] for piece in pieces if type(piece) is Ref]
    are_alike = all(v.dtype == whole.dtype and v.rank == whole.rank and isinstance(v.shape[-1], int) for v in values)
    if len(values) < len(pieces) or whole.dim_index(dim) != whole.rank - 1 or not are_alike:
        return [], None
    marks = [torch.full([v.shape[-1]], rewrite.is_users(piece)) for piece, v in zip(pieces, values, strict=True)]
    return pieces, torch.cat(marks)


def _columns(rewrite: "Rewrite", rows: Ref, chosen: torch.Tensor, device: torch.device) -> Ref:
    """Copying a few stretches is much faster than gathering single columns."""
    call, edges = rewrite.sides.call, torch.diff(chosen.int(), prepend=torch.zeros(1), append=torch.zeros(1)).nonzero()
    stretches = edges.reshape(-1, 2).tolist()
    if len(stretches) > 4:
        return call(aten.index_select.default, rows, -1, chosen.nonzero()[:, 0].to(device))
    return call(aten.cat.default, [call(aten.slice.Tensor, rows, -1, *stretch) for stretch in stretches], -1)


def _matmul(rewrite: "Rewrite", step: Step, given: dict[str, Any]) -> Ref | None:
    call, (left, right) = rewrite.sides.call, list(given.values())[:2]
    if not _line_up(rewrite, left, right) or rewrite.is_users(left) == rewrite.is_users(right):
        return None
    if rewrite.is_users(right):
        return _unfolded(rewrite, call(aten.matmul.default, _folded(rewrite, rewrite.all(left)), rewrite.once(right)))
    first, second = (call(aten.transpose.int, factor, -1, -2) for factor in (rewrite.all(right), rewrite.once(left)))
    product = _unfolded(rewrite, call(aten.matmul.default, _folded(rewrite, first), second))
    return call(aten.transpose.int, product, -1, -2)


def _baddbmm(rewrite: "Rewrite", step: Step, given: dict[str, Any]) -> Ref | None:
    if (given["alpha"], given["beta"]) != (1, 1) or type(given["self"]) is not Ref:
        return None
    product = _matmul(rewrite, step, {"left": given["batch1"], "right": given["batch2"]})
    return product and rewrite.sides.call(aten.add.Tensor, product, rewrite.all(given["self"]))


def _attention(rewrite: "Rewrite", step: Step, given: dict[str, Any]) -> Ref | None:
    """All of a request's queries attend to one copy of the keys and values."""
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    are_users = [rewrite.is_users(tensor) for tensor in (query, key, value)]
    if are_users != [False, True, True] or given["is_causal"] or not _line_up(rewrite, query, key, value):
        return None
    if mask is not None:
        is_users = rewrite.is_users(mask) and _line_up(rewrite, query, mask)
        if not (is_users and rewrite.values[mask.name].shape[-2] == 1):
            return None
    once = [_folded(rewrite, rewrite.all(query)), rewrite.once(key), rewrite.once(value), mask and rewrite.once(mask)]
    options = {name: given[name] for name in ("scale", "enable_gqa")}
    return _unfolded(rewrite, rewrite.sides.call(step.operator, *once, **options))


def _einsum(rewrite: "Rewrite", step: Step, given: dict[str, Any]) -> Ref | None:
    tensors, sides = given["tensors"], rewrite.sides
    terms, arrow, result = given["equation"].replace(" ", "").partition("->")
    values = [rewrite.values[ref.name] for ref in (*tensors, step) if isinstance(ref, Ref | Step)]
    if not (arrow and len(values) == 3 and all(v.shape[:1] == (BATCH_AXIS,) and shares_of(v) for v in values)):
        return None
    are_users = [rewrite.is_users(tensor) for tensor in tensors]
    if len(set(are_users)) < 2 or not result[:1].isalpha() or {term[:1] for term in terms.split(",")} != {result[0]}:
        return None
    within = next(letter for letter in string.ascii_letters if letter not in given["equation"])
    marked = zip((*terms.split(","), result), (*are_users, False), strict=True)
    first, second, result = (term if is_users else term[0] + within + term[1:] for term, is_users in marked)
    factors = [rewrite.once(ref) if rewrite.is_users(ref) else sides.grouped(rewrite.all(ref)) for ref in tensors]
    return sides.ungrouped(sides.call(step.operator, f"{first},{second}->{result}", factors))


def _line_up(rewrite: "Rewrite", *factors: Any) -> bool:
    """Whether they are stacks of matrices, whose first axis goes through the samples in order."""
    values = [rewrite.values[factor.name] if type(factor) is Ref else None for factor in factors]
    all_shares = [shares_of(value) for value in values]
    if not all(shares and shares[:2] == (0, 1) for shares in all_shares):
        return False
    tensors = [value for value in values if isinstance(value, Tensor)]
    return all(value.rank == tensors[0].rank >= 3 and value.shape[0] == tensors[0].shape[0] for value in tensors)


def _folded(rewrite: "Rewrite", stack: Ref) -> Ref:
    """`[samples * heads, ..., rows, columns]` becomes `[requests * heads, ..., most samples * rows, columns]`."""
    sides, call = rewrite.sides, rewrite.sides.call
    grouped = sides.grouped(call(aten.unflatten.int, stack, 0, [sides.samples, -1]))
    return call(
        aten.flatten.using_ints, call(aten.flatten.using_ints, call(aten.movedim.int, grouped, 1, -3), -3, -2), 0, 1
    )


def _unfolded(rewrite: "Rewrite", stack: Ref) -> Ref:
    sides, call = rewrite.sides, rewrite.sides.call
    apart = call(aten.unflatten.int, call(aten.unflatten.int, stack, 0, [sides.requests, -1]), -2, [sides.most, -1])
    return call(aten.flatten.using_ints, sides.ungrouped(call(aten.movedim.int, apart, -3, 1)), 0, 1)


_FORMS = {
    "linear": _linear,
    "bmm": _matmul,
    "matmul": _matmul,
    "baddbmm": _baddbmm,
    "scaled_dot_product_attention": _attention,
    "einsum": _einsum,
}
