"""The layers of torch.nn that have an operator to themselves: norms, convolutions, pooling and recurrent layers."""

from typing import Any

import torch

from ..facts import Unproved
from ..polynomials import Size
from ..table import Call, covers, rule
from ..values import Tensor, fixed, same_dim
from .pieces import steps


@rule("layer_norm rms_norm", samples="input", squeezed="ignores")
def layer_norm(call: Call) -> Tensor:
    fixed(call.first.shape[-len(call["normalized_shape"]) :])
    return Tensor(call.first.shape, call.first.dtype)


@rule("batch_norm _native_batch_norm_legit_no_training _batch_norm_no_update", samples="input")
def batch_norm(call: Call) -> Any:
    if call.get("training") or call.get("running_mean") is None:
        raise Unproved("normalises by the statistics of the batch")
    fixed(call.first.shape[1:2])
    result = Tensor(call.first.shape, call.first.dtype)
    return result if call.operator == "batch_norm" else [result]


@rule("group_norm instance_norm", samples="input")
def sample_norm(call: Call) -> Tensor:
    fixed(call.first.shape[1:])
    return Tensor(call.first.shape, call.first.dtype)


@rule("prelu", samples="self")
def prelu(call: Call) -> Tensor:
    if any(dim != 1 for dim in call["weight"].shape):
        fixed(call.first.shape[1:2])
    return Tensor(call.first.shape, call.first.dtype)


@rule("conv1d conv2d conv3d convolution", samples="input")
def convolution(call: Call) -> Tensor:
    covers(not call.get("transposed"))
    source, (channels, _, *kernel) = call.first, call["weight"].shape
    _, *sizes = fixed(source.shape[-len(kernel) - 1 :])
    if call["padding"] != "same":
        sizes = _window_counts(call, sizes, kernel, call["stride"])
    return Tensor((*source.shape[: -len(kernel) - 1], channels, *sizes), source.dtype)


@rule("max_pool1d max_pool2d avg_pool1d avg_pool2d", samples="self")
def pooling(call: Call) -> Tensor:
    covers(not call["ceil_mode"])
    source, rank, kernel = call.first, _pooled_axes(call), call["kernel_size"]
    sizes = _window_counts(call, fixed(source.shape[-rank:]), kernel, call["stride"] or kernel)
    return Tensor((*source.shape[:-rank], *sizes), source.dtype)


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d", samples="self")
def adaptive_pooling(call: Call) -> Any:
    source, rank = call.first, _pooled_axes(call)
    fixed(source.shape[-rank:])
    result = Tensor((*source.shape[:-rank], *_for_each(call["output_size"], rank)), source.dtype)
    return [result, Tensor(result.shape, torch.int64)] if "max" in call.operator else result


def _pooled_axes(call: Call) -> int:
    return int(call.operator[-2])


def _window_counts(call: Call, sizes: list[Size], kernel: Any, stride: Any) -> list[Size]:
    padding = 0 if call["padding"] == "valid" else call["padding"]
    settings = [_for_each(setting, len(sizes)) for setting in (kernel, stride, padding, call.get("dilation", 1))]
    return [
        steps(call.facts, size + 2 * pad - dilation * (width - 1) - 1, step)
        for size, width, step, pad, dilation in zip(sizes, *settings, strict=True)
    ]


def _for_each(setting: Any, count: int) -> list[Any]:
    settings = setting if isinstance(setting, list) else [setting]
    return settings * count if len(settings) == 1 else settings


@rule("gru lstm rnn_tanh rnn_relu", samples="input hx")
def recurrent(call: Call) -> list[Tensor]:
    source, states = call["input"], call["hx"] if call.operator == "lstm" else [call["hx"]]
    covers(source.rank == 3 and not (call["train"] and call["dropout"]))
    batch = int(not call["batch_first"])
    fixed(source.shape_with(batch))
    for state in states:
        same_dim(call.facts, source.shape[batch], state.shape[1])
        fixed(state.shape_with(1))
    width = states[0].shape[2] * (1 + call["bidirectional"])
    return [Tensor(shape, source.dtype) for shape in (source.shape_with(2, width), *(s.shape for s in states))]


@rule("gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell", samples="input hx")
def recurrent_cell(call: Call) -> Any:
    source, states = call["input"], call["hx"] if call.operator == "lstm_cell" else [call["hx"]]
    for state in states:
        same_dim(call.facts, source.shape[0], state.shape[0])
        fixed([*source.shape[1:], *state.shape[1:]])
    results = [Tensor(state.shape, source.dtype) for state in states]
    return results if call.operator == "lstm_cell" else results[0]
