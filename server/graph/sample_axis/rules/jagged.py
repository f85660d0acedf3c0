"""Operators on bags: the lookups, `repeat_interleave`, and the jagged operators of FBGEMM and ATen."""

from typing import Any

import torch

from ..bags import as_offsets, counted_by, offsets_of
from ..facts import Facts, Unproved
from ..polynomials import Size
from ..table import Call, covers, rule
from ..values import (
    BATCH_AXIS,
    MISALIGNED,
    Dim,
    Integers,
    Offsets,
    Tensor,
    dim_of,
    fixed,
    flattened,
    is_in_order,
    same_dim,
    share_of,
    size_of,
)

_TOO_LONG = "leaves the end of a long bag undefined"


@rule("coldrow.embedding", samples="ids")
def rows(call: Call) -> Tensor:
    return Tensor((*call["ids"].shape, call["dim"]), torch.float32)


@rule("coldrow.embedding_bag", samples="ids lengths weights")
def pooled_rows(call: Call) -> Tensor:
    ids, lengths, weights, facts = call["ids"], call["lengths"], call["weights"], call.facts
    if weights:
        same_dim(facts, flattened(ids.shape), flattened(weights.shape))
    if lengths is None:
        fixed(ids.shape[1:])
        return Tensor((ids.shape[0], call["dim"]), torch.float32)
    same_dim(facts, flattened(ids.shape), counted_by(facts, lengths))
    return Tensor((flattened(lengths.shape), call["dim"]), torch.float32)


@rule(
    "embedding_bag _embedding_bag _embedding_bag_forward_only",
    samples="indices per_sample_weights",
    positions="offsets",
    wholes="offsets",
)
def embedding_bag(call: Call) -> list[Tensor]:
    ids, weights, offsets = call["indices"], call["per_sample_weights"], as_offsets(call.facts, call["offsets"])
    covers(ids.rank == 1 and offsets.has_first and offsets.has_last == call["include_last_offset"])
    if weights:
        same_dim(call.facts, ids.shape[0], flattened(weights.shape))
    bags = _bags(call.facts, offsets._replace(has_last=True), ids)
    return [Tensor((bags, call["weight"].shape[1]), call["weight"].dtype)]


@rule("repeat_interleave", positions="self", samples="repeats", sizes="repeats output_size")
def repeat_interleave(call: Call) -> Tensor:
    source, repeats, facts = call.get("self"), call["repeats"], call.facts
    if source is None:  # The result has the place of each element's bag.
        (bags,), shape = repeats.shape, (_repeated(call, repeats),)
        if repeats.axis is None:
            return Tensor(shape, repeats.dtype)
        if not is_in_order(bags):
            raise Unproved(MISALIGNED)
        return Tensor(shape, repeats.dtype, Integers(call.unknown(shape, [0], [share_of(bags) - 1]), size_of(bags)))
    if call["dim"] is None:
        source = call.moved(source, (flattened(source.shape),), " flat")
    dim = source.dim_index(call.get("dim", 0))
    if not isinstance(repeats, Tensor):
        return call.moved(source, source.shape_with(dim, flattened([source.shape[dim], dim_of(facts, repeats)])))
    if all(size == 1 for size in repeats.shape):
        return call.moved(source, source.shape_with(dim, flattened([source.shape[dim], counted_by(facts, repeats)])))
    same_dim(facts, source.shape[dim], *repeats.shape)
    return call.moved(source, source.shape_with(dim, _repeated(call, repeats)))


def _repeated(call: Call, repeats: Tensor) -> Dim:
    counted = counted_by(call.facts, repeats)
    if repeats.axis is not None and call["output_size"] is not None:
        call.facts.equate(call["output_size"], size_of(counted), MISALIGNED)
    elif call["output_size"] is not None:
        return same_dim(call.facts, dim_of(call.facts, call["output_size"]), counted)
    return counted


@rule("segment_reduce", samples="data lengths", wholes="offsets")
def segment_reduce(call: Call) -> Tensor:
    data, lengths = call["data"], call["lengths"]
    covers(call["axis"] == 0 and call["indices"] is None)
    offsets = offsets_of(call.facts, lengths, True, True, lengths.dtype) if lengths else call["offsets"]
    return Tensor(data.shape_with(0, _bags(call.facts, offsets, data)), data.dtype)


@rule(
    "fbgemm.asynchronous_complete_cumsum fbgemm.asynchronous_inclusive_cumsum fbgemm.asynchronous_exclusive_cumsum",
    samples="t_in",
)
def running_sums(call: Call) -> Offsets:
    ends = "inclusive" not in call.operator, "exclusive" not in call.operator
    return offsets_of(call.facts, call.first, *ends, call.first.dtype)


@rule("fbgemm.offsets_range", positions="offsets", sizes="range_size", wholes="offsets")
def places_in_bags(call: Call) -> Tensor:
    offsets = as_offsets(call.facts, call.first)
    ids = counted_by(call.facts, offsets.lengths)
    covers(offsets.has_first)
    call.facts.equate(call["range_size"], size_of(ids), MISALIGNED)
    is_counting = offsets.lengths.shape == (BATCH_AXIS,)
    return Tensor((ids,), offsets.dtype, Integers(call.counting(ids, share_of(ids))) if is_counting else None)


@rule("fbgemm.segment_sum_csr", samples="values", wholes="csr_seg")
def sums_of_bags(call: Call) -> Tensor:
    values = call["values"]
    covers(call["batch_size"] == 1 and values.rank == 1)
    shape = (_bags(call.facts, call["csr_seg"], values),)
    if shape == (BATCH_AXIS,) and values.counted is not None and values.dtype != torch.bool:
        return Tensor(shape, values.dtype, Integers(share_of(values.counted)), values.counted)
    return Tensor(shape, values.dtype)


@rule(
    "fbgemm.jagged_to_padded_dense fbgemm.jagged_to_padded_dense_forward fbgemm.jagged_1d_to_dense "
    "fbgemm.jagged_2d_to_dense _jagged_to_padded_dense_forward",
    samples="values",
    wholes="offsets",
)
def padded(call: Call) -> Tensor:
    values, offsets, length = [_only(value) for value in call.arguments.values()][:3]
    return Tensor(values.shape_with(0, _bags(call.facts, offsets, values), length), values.dtype)


@rule("fbgemm.pack_segments", samples="t_in lengths")
def packed(call: Call) -> Tensor:
    values, offsets = call.first, offsets_of(call.facts, call["lengths"], True, True, torch.int64)
    return Tensor(values.shape_with(0, _bags(call.facts, offsets, values), call["max_length"]), values.dtype)


@rule(
    "fbgemm.dense_to_jagged fbgemm.dense_to_jagged_forward _padded_dense_to_jagged_forward",
    samples="dense",
    sizes="total_L",
    wholes="x_offsets offsets",
)
def unpadded(call: Call) -> Any:
    dense, offsets, total = map(_only, call.arguments.values())
    ids = counted_by(call.facts, offsets.lengths)
    if total is not None:
        call.facts.equate(total, size_of(ids), MISALIGNED)
    values = Tensor((ids, *dense.shape[2:]), dense.dtype)
    _beside_padded(call.facts, offsets, values, dense)
    return [values, [offsets]] if call.operator == "dense_to_jagged" else values


@rule(
    "fbgemm.jagged_dense_elementwise_add fbgemm.jagged_dense_elementwise_add_jagged_output "
    "fbgemm.jagged_dense_elementwise_mul",
    samples="x_values y",
    wholes="x_offsets",
)
def with_padded(call: Call) -> Any:
    values, offsets, dense = map(_only, call.arguments.values())
    _beside_padded(call.facts, offsets, values, dense)
    if call.operator == "jagged_dense_elementwise_add":
        return Tensor(dense.shape, dense.dtype)
    return [Tensor(values.shape, values.dtype), [offsets]]


@rule("fbgemm.jagged_softmax", samples="values", wholes="x_offsets")
def softmax_of_bags(call: Call) -> list[Any]:
    values, offsets, longest = call.arguments.values()
    _bags(call.facts, offsets, values, longest)
    return [Tensor(values.shape, values.dtype), offsets]


@rule("fbgemm.jagged_dense_bmm", samples="x_values y", wholes="x_offsets")
def bags_times_matrices(call: Call) -> list[Any]:
    values, offsets, matrices, longest = call.arguments.values()
    same_dim(call.facts, _bags(call.facts, offsets, values, longest), matrices.shape[0])
    return [Tensor((values.shape[0], fixed(matrices.shape[1:])[1]), values.dtype), offsets]


@rule("fbgemm.jagged_jagged_bmm", samples="x_values y_values", wholes="x_offsets")
def bags_times_bags(call: Call) -> Tensor:
    first, second, offsets, _ = call.arguments.values()
    _bags(call.facts, offsets, second)
    return Tensor((_bags(call.facts, offsets, first), first.shape[1], second.shape[1]), first.dtype)


@rule("fbgemm.batched_dense_vec_jagged_2d_mul", samples="v a_values", wholes="a_offsets")
def vectors_times_bags(call: Call) -> Tensor:
    vectors, values, offsets = call.arguments.values()
    same_dim(call.facts, _bags(call.facts, offsets, values), vectors.shape[0])  # This is the case of one head.
    return Tensor((vectors.shape[0], values.shape[1]), values.dtype)


def _bags(facts: Facts, offsets: Offsets, values: Tensor, longest: Size | None = None) -> Dim:
    """Checks that the offsets cut the values into each sample's own bags, and returns the axis of those bags."""
    covers(offsets.has_first and offsets.has_last)
    same_dim(facts, values.shape[0], counted_by(facts, offsets.lengths))
    fixed(values.shape[1:])
    if longest is not None:
        assert isinstance(offsets.lengths.known, Integers)
        facts.require(longest - offsets.lengths.known.alone, _TOO_LONG)
    return offsets.lengths.shape[0]


def _beside_padded(facts: Facts, offsets: Offsets, values: Tensor, dense: Tensor) -> None:
    same_dim(facts, _bags(facts, offsets, values, fixed(dense.shape[1:])[0]), dense.shape[0])


def _only(argument: Any) -> Any:
    """These operators take a list with an item for each level of bags, and the rules cover one level."""
    if isinstance(argument, list):
        (argument,) = argument
    return argument
