"""Matrix products and their kin. None may sum over the samples, even with weights of 0, as 0 * NaN is NaN."""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence

import torch

from ..facts import Facts
from ..table import ANY, Call, covers, leaves, rule
from ..values import Dim, Shape, Tensor, broadcast, broadcast_dim, fixed, stretched

_EQUATIONS = {"outer": "i,j->ij", "ger": "i,j->ij", "linalg_vecdot": "...i,...i->..."}


@rule("linear", samples="input", squeezed="ignores")
def linear(call: Call) -> Tensor:
    source = call["input"]
    fixed(source.shape[-1:])
    shape = (*source.shape[:-1], *call["weight"].shape[:-1])
    return Tensor(stretched(call.facts, call["bias"].shape, shape) if call["bias"] else shape, source.dtype)


@rule("matmul linalg_matmul mm bmm mv dot vdot", samples=ANY)
def matmul(call: Call) -> Tensor:
    first, second = call.tensors()
    return Tensor(_product_shape(call.facts, first.shape, second.shape), first.dtype)


@rule("addmm baddbmm addmv", samples=ANY)
def matmul_and_add(call: Call) -> Tensor:
    added, first, second = call.tensors()
    shape = _product_shape(call.facts, first.shape, second.shape)
    return Tensor(stretched(call.facts, added.shape, shape), first.dtype)


def _product_shape(facts: Facts, first: Shape, second: Shape) -> Shape:
    fixed([first[-1], second[-2:][0]])
    columns = second[-1:] if len(second) > 1 else ()
    return (*broadcast(facts, [first[:-2], second[:-2]]), *first[-2:-1], *columns)


@rule("einsum outer ger linalg_vecdot", samples=ANY)
def einsum(call: Call) -> Tensor:
    covers(call.get("dim", -1) == -1)
    tensors = call.tensors()
    left, arrow, right = call.get("equation", _EQUATIONS.get(call.operator)).replace(" ", "").partition("->")
    terms = [_labels(term, tensor.rank) for term, tensor in zip(left.split(","), tensors, strict=True)]
    dims: dict[Hashable, list[Dim]] = {}
    for term, tensor in zip(terms, tensors, strict=True):
        for label, dim in zip(term, tensor.shape, strict=True):
            dims.setdefault(label, []).append(dim)
    if not arrow:
        counts = Counter(label for label in itertools.chain(*terms) if isinstance(label, str))
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1))
    unnamed = sum(isinstance(label, int) for label in dims)
    kept = _labels(right, len(right.replace("...", "")) + unnamed)
    fixed(leaves([found for label, found in dims.items() if label not in kept]))
    return Tensor(tuple(broadcast_dim(call.facts, dims[label]) for label in kept), tensors[0].dtype)


def _labels(term: str, rank: int) -> Sequence[Hashable]:
    """The axes under an ellipsis are numbered from its end."""
    before, ellipsis, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank if ellipsis else 0, 0), *after]


@rule("tensordot", samples=ANY)
def tensordot(call: Call) -> Tensor:
    shape: list[Dim] = []
    for tensor, dims in ((call["self"], call["dims_self"]), (call["other"], call["dims_other"])):
        summed = {tensor.dim_index(dim) for dim in dims}
        fixed(tensor.shape[dim] for dim in summed)
        shape += [dim for place, dim in enumerate(tensor.shape) if place not in summed]
    return Tensor(tuple(shape), call.first.dtype)


@rule("bilinear", samples="input1 input2")
def bilinear(call: Call) -> Tensor:
    first, second = call["input1"].shape, call["input2"].shape
    fixed([first[-1], second[-1]])
    return Tensor((*broadcast(call.facts, [first[:-1], second[:-1]]), call["weight"].shape[0]), torch.float32)


@rule("cosine_similarity pairwise_distance", samples="x1 x2")
def similarity(call: Call) -> Tensor:
    both = Tensor(broadcast(call.facts, [call["x1"].shape, call["x2"].shape]), torch.float32)
    dim = both.dim_index(call.get("dim", -1))
    fixed([both.shape[dim]])
    return Tensor(both.shape_with(dim, 1) if call.get("keepdim") else both.shape_with(dim), both.dtype)


@rule("cdist _cdist_forward", samples="x1 x2")
def distances(call: Call) -> Tensor:
    *outer, rows, width = call["x2"].shape
    return Tensor(_product_shape(call.facts, call["x1"].shape, (*outer, width, rows)), torch.float32)


@rule("scaled_dot_product_attention", samples="query key value attn_mask")
def attention(call: Call) -> Tensor:
    query, key, value, mask = (call[name] for name in ("query", "key", "value", "attn_mask"))
    covers(call["dropout_p"] == 0)
    fixed([query.shape[-1], *key.shape[-2:], *value.shape[-2:], *query.shape[-2:-1] * call["is_causal"]])
    outers = [tensor.shape[:-2] for tensor in (query, key, value)]
    if call["enable_gqa"]:  # The keys and values may have fewer heads.
        fixed(outer[-1] for outer in outers)
        outers[1:] = [(*outer[:-1], 1) for outer in outers[1:]]
    rows = (*broadcast(call.facts, outers), query.shape[-2])
    if mask:
        stretched(call.facts, mask.shape, (*rows, key.shape[-2]))
    return Tensor((*rows, value.shape[-1]), query.dtype)
