"""The user's side runs once a request, and the answers are the model's."""

import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torchrec import EmbeddingCollection, EmbeddingConfig
from torchrec.models.dlrm import DLRM

import coldrow
from coldrow import _native
from coldrow.bundle.folder import ModelFolder
from coldrow.dense import user_side
from coldrow.graph.hoisting.rewrite import ONCE, hoisted
from coldrow.graph.hoisting.sides import COUNTS, OWNERS
from coldrow.graph.program import Ref, decode
from coldrow.graph.sample_axis.proof import prove
from coldrow.graph.sample_axis.values import Tensor
from coldrow.graph.simplify import simplified
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host, LoadedModel
from coldrow.runtime.request_memory import RequestMemory
from coldrow.wire.inputs import gather_inputs
from tests.graph import random_graphs
from tests.support import reference


def check_random_graph(seed):
    """Returns how many rewritten programs it has compared with the plain one."""
    draw, compared = random.Random(seed), 0
    torch.manual_seed(seed)
    builder = random_graphs.Builder(draw)
    graph = builder.graph(25)
    proof = prove(graph, builder.weights, random_graphs.MANIFEST)
    program = simplified(decode(graph, builder.weights, torch.device("cpu")))
    groups = [
        ["x"],
        ["padded", "count"],
        *([f"{kind}_{name}" for kind in ("rows", "values", "lengths")] for name in "ab"),
    ]
    shared = [name for group in draw.sample(groups, draw.randint(1, 3)) for name in group]
    columns = {} if "x" in shared else {"x": torch.tensor([[True, True, False, True]])}
    if any(rule.as_long_as for rule in proof.merge_rules) and ("rows_a" in shared) != ("rows_b" in shared):
        return 0
    for counts in ([3], [2, 4, 3]):
        length = draw.randint(proof.smallest_free_size, 4)
        users, samples = [random_graphs.sample(draw, length, proof.merge_rules) for _ in counts], []
        for user in (user for user, count in zip(users, counts, strict=True) for _ in range(count)):
            sample = random_graphs.sample(draw, length, proof.merge_rules) | {name: user[name] for name in shared}
            samples.append(sample | {name: user[name].where(mask, sample[name]) for name, mask in columns.items()})
        inputs = random_graphs.joined(samples)
        expected = random_graphs.run(program, inputs)
        names = [name for name in expected if isinstance(proof.values.get(name), Tensor)]
        trimmed = program._replace(
            steps=[step for step in program.steps if step.name in expected], outputs=list(map(Ref, names))
        )
        if (programs := hoisted(trimmed, proof.values, dict.fromkeys(shared, True) | columns)) is None:
            continue
        inputs |= {name + ONCE: tensor for name, tensor in random_graphs.joined(users).items()}
        inputs |= {
            COUNTS: torch.tensor(counts),
            OWNERS: torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)),
        }
        rewritten = programs.alone if len(counts) == 1 else programs.merged
        found = random_graphs.run(rewritten, inputs)
        for name, output in zip(names, rewritten.outputs, strict=True):
            if output.name in found:  # Otherwise a server runs the plain program.
                message = f"Seed {seed}, {name}"
                torch.testing.assert_close(
                    found[output.name], expected[name], rtol=1e-3, atol=1e-3, equal_nan=True, msg=message
                )
        compared += all(output.name in found for output in rewritten.outputs)
    return compared


def test_random_graphs_give_the_same_values_with_the_users_side_once():
    assert sum(map(check_random_graph, range(40))) > 40


class Attending(nn.Module):
    """Encodes a history, and then reads it against a candidate in each way that models do."""

    def __init__(self):
        super().__init__()
        self.history = EmbeddingCollection([EmbeddingConfig(100, 32, "seen", feature_names=["seen"])])
        self.item, self.age = nn.Embedding(100, 32), nn.Embedding(9, 32)
        self.encoder = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)
        self.cross, self.top = nn.MultiheadAttention(32, 2, batch_first=True), nn.Linear(7 * 32, 40)

    def forward(self, item, age, sparse):
        history = self.encoder(self.history(sparse)["seen"].to_padded_dense(24))
        item, heads = self.item(item), history.unflatten(2, (2, 16)).transpose(1, 2)
        weights = torch.bmm(history, item[:, :, None]).softmax(1)
        reads = [
            (weights.transpose(1, 2) @ history)[:, 0],
            functional.scaled_dot_product_attention(item.view(-1, 2, 1, 16), heads, heads).flatten(1),
            torch.einsum("bl,bld->bd", torch.einsum("bld,bd->bl", history, item).tanh(), history),
            self.cross(item[:, None], history, history)[0][:, 0],
        ]
        return self.top(torch.cat([history.mean(1), self.age(age), item, *reads], 1)).relu().sum(1)


class Work(TorchDispatchMode):
    """Counts the elements that operators make, views aside."""

    def __init__(self):
        super().__init__()
        self.elements = self.largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.elements, self.largest = self.elements + result.numel(), max(self.largest, result.numel())
        return result


@pytest.fixture(scope="module")
def attending(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Attending().eval(), tmp_path_factory.mktemp("attending")
    example = (torch.tensor([1, 2, 3]), torch.tensor([1, 2, 3]), reference.kjt({"seen": ([1, 2, 3, 4], [1, 0, 3])}))
    coldrow.export(model, path, example, dtype="fp32", storage={"item": "ssd", "age": "ssd"})
    return model, ModelFolder.at(path).open()


def requests_for(model, counts):
    draw, inputs, expected = np.random.default_rng(0), [], []
    for count in counts:
        items, age, seen = (
            draw.integers(100, size=count),
            draw.integers(9, size=1),
            draw.integers(100, size=draw.integers(25)),
        )
        inputs.append(gather_inputs({"item": items, "age": age}, {"seen": (seen, [len(seen)])}, ["age", "seen"]))
        sparse = reference.kjt({"seen": (np.tile(seen, count), [len(seen)] * count)})
        with torch.no_grad():
            expected.append(model(torch.tensor(items), torch.tensor(age.repeat(count)), sparse).numpy())
    return inputs, expected


def answered(loaded, inputs, expected):
    results, batch = loaded.run([loaded.check("predict", one) for one in inputs])
    for result, scores in zip(results, expected, strict=True):
        np.testing.assert_allclose(result["default"], scores, rtol=1e-4, atol=1e-4)
    return batch


@pytest.mark.parametrize("counts", [[200], [90, 2, 108]])
def test_a_history_is_encoded_once_and_never_copied_for_each_candidate(attending, counts):
    model, bundle = attending
    loaded, (inputs, expected) = LoadedModel(bundle, Host(RowStore(0))), requests_for(model, counts)
    batch = answered(loaded, inputs, expected)
    assert (batch.slow_path, len({loaded.check("predict", one).batch_key for one in inputs})) == ("", 1)
    with Work() as work:
        answered(loaded, inputs, expected)
    assert 0 < work.largest < 200 * 24 * 32 / 3
    assert loaded.table_counters()["age"]["lookups"] == 2 * len(counts)


def test_a_batch_that_is_too_large_runs_in_parts_of_each_request(attending):
    assert _native.meter_tensors()
    model, bundle = attending
    loaded = LoadedModel(bundle, Host(RowStore(0), request_memory=RequestMemory(1 << 24, 300_000)))
    assert answered(loaded, *requests_for(model, [300, 2, 101])).slow_path == "in_parts"


def test_the_users_columns_of_a_first_layer_and_a_bounded_number_of_sets(tmp_path, monkeypatch):
    torch.manual_seed(0)
    names, draw = [f"f{n}" for n in range(12)], np.random.default_rng(0)
    model = DLRM(reference.bag_collection(*(reference.table(name, 50, 8) for name in names)), 3, [8], [128, 1]).eval()
    bags = reference.random_bags(draw, dict.fromkeys(names, 50), 5)
    coldrow.export(model, tmp_path, (torch.ones(5, 3), reference.kjt(bags)), dtype="fp32")
    monkeypatch.setattr(user_side, "MOST_PREPARED", 2)
    loaded, paths = LoadedModel(ModelFolder.at(tmp_path).open(), Host(RowStore(0))), []
    for count in (1, 8, 9, 10, 8):
        inputs, expected = [], []
        for size in (4, 7):
            dense, bags = (
                draw.random((size, 3), np.float32),
                reference.random_bags(draw, dict.fromkeys(names, 50), size),
            )
            user = {name: ([3, size], [2]) for name in names[:count]}
            inputs.append(gather_inputs(dense, bags | user, user))
            whole = reference.kjt(bags | {name: ([3, size] * size, [2] * size) for name in user})
            expected.append(reference.run(model, torch.from_numpy(dense), whole).numpy())
        side = loaded.check("predict", inputs[0]).user_side
        paths.append(answered(loaded, inputs, expected).slow_path or bool(side))
        if side:  # The pairs of the user's features are 28 or 36 of the layer's 86 columns.
            widths = [step.args[1].shape[1] for step in side.programs.merged.steps if "linear" in str(step.operator)]
            assert count * (count - 1) // 2 in widths and 86 not in widths
    assert paths == [False, True, True, "user_side_repeated", True]


if __name__ == "__main__":
    print(sum(map(check_random_graph, range(*map(int, sys.argv[1:])))), "programs were compared.")
