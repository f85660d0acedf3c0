"""Chains of linear layers on the native kernel."""

import contextlib
import math

import numpy as np
import pytest
import torch
from torch import nn

import coldrow
from coldrow import _native
from coldrow.dense import chains
from coldrow.graph import precision
from tests.dense.test_back_ends import compiled, run

INSTRUCTION_SETS = _native.layer_instruction_sets()
pytestmark = pytest.mark.skipif(not INSTRUCTION_SETS, reason="this CPU's layers run on ONNX Runtime")
ADD, MULTIPLY, RELU = _native.Finish.add, _native.Finish.multiply, _native.Finish.relu


@pytest.fixture(scope="module")
def layers():
    torch.manual_seed(0)
    layers = nn.ModuleDict(
        {"a": nn.Linear(8, 8), "down": nn.Linear(8, 3, bias=False), "up": nn.Linear(3, 8), "wide": nn.Linear(16, 8)}
    )
    layers.register_buffer("vector", torch.randn(8))
    return layers


def crossed(m, x):
    last = x
    for _ in range(3):
        last = x * (m.up(m.down(last)) + m.vector) + last
    return last


def read_inside(m, x):
    hidden = m.a(x).relu()
    return m.down(hidden), hidden


def joined_and_read(m, x):
    joined = torch.cat([x, x], 2)
    return m.wide(joined), joined


# Each with the number of its operators that chains take.
MODELS = [
    (lambda m, x: m.down(m.a(x).relu()), 3),
    (lambda m, x: m.a(x[0, 0]) * m.vector, 2),
    (lambda m, x: m.a(x.transpose(0, 1)), 1),
    (lambda m, x: (x + m.a(m.a(x).relu())).relu(), 5),
    (lambda m, x: m.wide(torch.cat([x, x * 2], -1)), 2),
    (lambda m, x: m.a(torch.cat([x, x * 2], 1)), 1),
    (lambda m, x: torch.add(m.a(x), x, alpha=2), 1),
    (lambda m, x: m.a(x) + x[:1], 1),
    (lambda m, x: m.a(x) + m.a(x * 2), 2),
    (lambda m, x: (y := m.a(x)) * y, 1),
    (lambda m, x: m.a(x) * 2, 1),
    (lambda m, x: m.a(x) + m.vector.double(), 1),
    (lambda m, x: nn.functional.linear(x, x[0]), 0),
    (crossed, 15),
    (read_inside, 3),
    (joined_and_read, 1),
]


@pytest.mark.parametrize(("forward", "operators"), MODELS)
def test_the_ways_to_write_one(layers, monkeypatch, forward, operators):
    def outputs(m, x):
        return list(result) if isinstance(result := forward(m, x), tuple) else [result]

    monkeypatch.setattr(chains, "_FEWEST_WEIGHTS", 1)
    program = compiled(layers, outputs)
    assert program.native == operators
    for samples in (1, 70):
        x = torch.randn(samples, 4, 8)
        x[samples // 2, 1, 2], x[0, 2, 3] = math.inf, math.nan
        actual, slow_path = run(program, x)
        with torch.inference_mode():
            torch.testing.assert_close(actual, outputs(layers, x), atol=1e-5, rtol=1e-5, equal_nan=True)
        assert not slow_path


def test_rows_of_another_width_get_pytorchs_error(layers, monkeypatch):
    monkeypatch.setattr(chains, "_FEWEST_WEIGHTS", 1)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        run(compiled(layers, lambda m, x: m.a(x)), torch.ones(2, 4, 7))


def test_what_feeds_a_chain_stays_on_onnx_runtime_before_a_comparison(layers, monkeypatch):
    monkeypatch.setattr(chains, "_FEWEST_WEIGHTS", 1)
    program = compiled(layers, lambda m, x: [m.a(x.sigmoid().exp().tanh().softmax(-1)) > 0])
    assert program.native == 1 and not any(program.left.values())


@pytest.mark.parametrize("fewest_weights", [1, 1 << 30])
def test_the_copy_of_a_view_is_under_the_limit_on_tensors(layers, monkeypatch, fewest_weights):
    """PyTorch makes the view, as `unfold` has no rule. The chain or ONNX Runtime then needs a copy of 10 MB."""
    monkeypatch.setattr(chains, "_FEWEST_WEIGHTS", fewest_weights)
    program = compiled(layers, lambda m, x: [m.down(x.flatten(1).unfold(1, 8, 1))])
    x = torch.ones(12_500, 4, 8)
    assert "unfold" in program.left
    assert _native.meter_tensors()
    _native.limit_tensors(8 << 20)
    try:
        with contextlib.suppress(MemoryError, RuntimeError):  # PyTorch may then manage without the copy.
            run(program, x)
    finally:
        wanted_bytes = _native.unlimit_tensors()
    assert wanted_bytes >= 10**7


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.item = nn.Embedding(100, 32)
        self.top = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))

    def forward(self, user, item):
        return self.top(torch.cat([user, self.item(item)], 1))


def test_a_served_model_packs_each_layer_once(tmp_path):
    user, item = torch.randn(40, 32), torch.arange(40)
    path = coldrow.export(Tower(), tmp_path, (user[:3], item[:3]), dtype="fp32", storage={"item": "ssd"})
    with coldrow.load(path) as served, torch.inference_mode():
        np.testing.assert_allclose(served(user, item)["default"], Tower()(user, item), atol=1e-6)
        part = served._versions[1].pipeline.scorer.part
        packed = dict(part._layers)
        part._cut(part._program)
        served(user, item)
        assert part.back_ends().native >= 5 and len(packed) == 3 and part._layers == packed


def chain_of(*weights, instruction_set, finishes=()):
    return _native.Chain([(_native.LinearLayer(*weights, instruction_set=instruction_set), list(finishes))])


def random_case(seed):
    """The sizes fall on both sides of each block, panel and tile, and some rows are mostly zero."""
    random = np.random.default_rng(seed)
    rows = random.choice([0, 1, 2, 3, 7, 13, 32, 45, 129, 300])
    inputs, outputs = random.choice([1, 7, 33, 184, 256, 257, 515, 768]), random.choice([1, 16, 17, 64, 130, 200])
    x = random.normal(size=(rows, inputs)) * (random.random((rows, inputs)) < random.choice([0.05, 0.5, 1]))
    return x.astype(np.float32), random.normal(size=(outputs, inputs)).astype(np.float32)


@pytest.mark.parametrize("seed", range(60))
def test_a_row_has_the_same_bits_in_every_batch_and_instruction_set(seed):
    x, weights = random_case(seed)
    kernels = [chain_of(weights, instruction_set=name) for name in INSTRUCTION_SETS]
    whole = kernels[0].run([x])
    np.testing.assert_allclose(whole, x.astype(np.float64) @ weights.T, atol=1e-4)
    for kernel in kernels:
        assert np.array_equal(kernel.run(np.split(x, [x.shape[1] // 3], axis=1)), whole)
        for rows in (slice(0, 1), slice(1, 3), slice(3, 12)):
            assert np.array_equal(kernel.run([x[rows]]), whole[rows])


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("seed", range(40))
def test_int8_has_the_bits_of_the_plain_operator(seed, instruction_set):
    x, weights = map(torch.from_numpy, random_case(seed))
    x[:1], x[1:2, 0], x[2:3, -1], x[3:4, 1:], weights[0] = 3, math.nan, -math.inf, 1e9, 1
    arguments = (*precision._to_int8(weights), weights[:, 0].clone())
    kernel = chain_of(*(argument.numpy() for argument in arguments), instruction_set=instruction_set)
    np.testing.assert_array_equal(kernel.run([x.numpy()]), precision.int8_linear(x, *arguments))


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_zero_times_an_infinite_weight_is_nan(instruction_set):
    weights = np.ones((128, 256), np.float32)
    weights[5, 7] = math.inf
    (result,) = chain_of(weights, instruction_set=instruction_set).run([np.zeros((1, 256), np.float32)])
    assert np.isnan(result).nonzero()[0].tolist() == [5]


@pytest.mark.parametrize("finish", [(ADD, 0), (ADD, 1), (MULTIPLY, None), (ADD, np.ones(3, np.float32))])
def test_an_operand_that_does_not_fit_is_refused(finish):
    with pytest.raises(ValueError, match="does not fit"):
        chain_of(np.ones((4, 5), np.float32), instruction_set=INSTRUCTION_SETS[0], finishes=[(RELU, None), finish])


def test_the_limit_on_tensors_holds():
    kernel = chain_of(np.ones((1024, 1), np.float32), instruction_set=INSTRUCTION_SETS[0])
    _native.limit_tensors(6 << 20)
    for _ in range(5):  # What it frees no longer counts.
        kernel.run([np.ones((1024, 1), np.float32)])
    with pytest.raises(MemoryError):
        kernel.run([np.ones((2048, 1), np.float32)])
    assert _native.unlimit_tensors() >= 8 << 20
