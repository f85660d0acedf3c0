"""The operators that models commonly use keep the fast interpreter, and it gives PyTorch's answers."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from coldrow.dense import linear
from coldrow.dense.torchscript import scripted
from coldrow.export.capture.samples import Samples
from coldrow.export.capture.trace import trace_dense
from coldrow.graph.program import decode
from coldrow.graph.simplify import simplified


def attention(layers, x):
    causal = nn.Transformer.generate_square_subsequent_mask(4)
    return [
        layers.encoder(x, src_key_padding_mask=x[:, :, 0] > 9),
        layers.encoder(x, mask=causal, is_causal=True),
        layers.attention(x[:, :1], x, x)[0],
        functional.scaled_dot_product_attention(x, x, x, is_causal=True),
    ]


def other_layers(layers, x):
    image = x[:, None].contiguous(memory_format=torch.channels_last)
    return [layers.gru(x)[0], layers.convolution(image), functional.gelu(x, approximate="tanh"), x.topk(2).indices]


def formats(_, x):
    return [
        x.transpose(1, 2).contiguous(),
        x.clone(memory_format=torch.preserve_format),
        x.to("cpu", torch.float64).half(),
        x.softmax(1, dtype=torch.float64),
        torch.zeros_like(x, dtype=torch.int32, memory_format=torch.contiguous_format),
        torch.ones(x.shape[0], 3, device=x.device, layout=torch.strided),
    ]


def flags(_, x):
    return [(x > 0) * True, (x > 0).masked_fill(x > 1, False), torch.where(x > 0, x, 0), 1 - x]


def sizes(_, x):
    size = x.shape[0]
    numbers = [1 / size, size**-0.5, size**2, math.ceil(size / 3), torch.sym_max(size, 3), torch.sym_sqrt(size)]
    return [x.long() * number for number in [*numbers, torch.sym_int(size / 2), torch.sym_sum([size, size, 1])]]


def sizes_from_values(_, x):
    return [x[x > 0], torch.repeat_interleave((x[:, 0, 0] > 0).long())]


@pytest.fixture(scope="module")
def layers():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    others = {"gru": nn.GRU(8, 8, batch_first=True), "convolution": nn.Conv2d(1, 2, 3)}
    return nn.ModuleDict(
        {"encoder": encoder, "attention": nn.MultiheadAttention(8, 2, batch_first=True)} | others
    ).eval()


def program_of(layers, forward):
    example = Samples(3, {"x": np.ones((3, 4, 8), np.float32)}, {})
    traced = trace_dense(layers, lambda values: forward(layers, values.get("dense", "x")), example, [], {})
    return linear.programs_by_size(simplified(decode(traced.graph, traced.weights, torch.device("cpu"))))[1]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("forward", [attention, other_layers, formats, flags, sizes, sizes_from_values])
def test_usual_operators(layers, forward):
    run = scripted(program_of(layers, forward), pytest.fail)
    for samples in (1, 5):
        x = torch.randn(samples, 4, 8)
        with torch.inference_mode():
            torch.testing.assert_close(run(x), forward(layers, x), atol=1e-5, rtol=1e-4)


def test_the_models_checks_are_kept(layers):
    def forward(_, x):
        torch._check((x > 0).sum().item() <= 40)
        return x * (1 / x[x > 0].shape[0])

    run = scripted(program_of(layers, forward), pytest.fail)
    torch.testing.assert_close(run(torch.ones(1, 4, 8)), [torch.full((1, 4, 8), 1 / 32)])
    for refused in (torch.ones(2, 4, 8), torch.zeros(1, 4, 8)):
        with pytest.raises(RuntimeError, match="check of a size"):
            run(refused)


def test_a_refusal_names_the_operator(layers):
    reasons = []
    assert scripted(program_of(layers, lambda _, x: x.view(torch.int32)), reasons.append) is None
    assert len(reasons) == 1 and "aten.view.dtype at node 'view'" in reasons[0]
