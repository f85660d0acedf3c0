"""Whole models, against their quantized TorchRec twins."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRM_Projection

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host, LoadedModel
from coldrow.wire.inputs import gather_inputs
from tests.export.models import (
    Around,
    Scorer,
    assert_same,
    assert_serves,
    bags,
    manifest_of,
    sequence_table,
    two_tables,
)
from tests.support import reference
from tests.support.reference import assert_close, bag_collection, kjt, on_ssd, quantized, randomized, run, table

ZOO = {
    "DLRM": lambda tables: DLRM(tables, 3, [8], [8, 1]),
    "DLRM_DCN": lambda tables: DLRM_DCN(tables, 3, [8], [8, 1], 2, 4),
    "DLRM_Projection": lambda tables: DLRM_Projection(tables, 3, [8], [8, 1], [16], [16]),
    "SimpleDeepFMNN": lambda tables: SimpleDeepFMNN(3, tables, 8, 4),
}
SHAPES = [(1, 4), (3, 0), (17, 9)]  # Samples, and the longest bag.


@pytest.mark.parametrize("name", ZOO)
def test_torchrec_models(tmp_path, name):
    torch.manual_seed(0)
    model = ZOO[name](two_tables())
    coldrow.export(model, tmp_path, (torch.rand(1, 3), kjt(bags(1))), fused_params=on_ssd("user"))
    assert manifest_of(tmp_path).dense.batchable
    reference = quantized(model)
    with coldrow.load(tmp_path, cache_size="1MiB") as served:
        for samples, longest in SHAPES:
            dense, sparse = torch.rand(samples, 3), bags(samples, longest=longest)
            assert_same(served.predict(dense, sparse), run(reference, dense, kjt(sparse)))


def test_pytorchs_notice_to_torchrec_is_not_shown(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(torch.fx._symbolic_trace.log, "handlers", [caplog.handler])
    torch.fx._symbolic_trace.is_fx_tracing_warning.cache_clear()  # It warns once in a process.
    coldrow.export(Around(two_tables()), tmp_path, kjt(bags()))
    assert torch.fx._symbolic_trace.is_fx_tracing_warning.cache_info().misses and "is_fx_tracing" not in caplog.text


class TwoTower(torch.nn.Module):
    """Two collections, one of them weighted, and each with a table named "id"."""

    def __init__(self):
        super().__init__()
        self.users = bag_collection(table("id", 50, 8, ["user"]), table("tags", 9, 4), weighted=True)
        self.items = bag_collection(table("id", 31, 16, ["item"]), seed=1)
        self.user_tower, self.item_tower = torch.nn.Linear(12, 4), torch.nn.Linear(16, 4)

    def forward(self, user_features, item_features):
        user = self.user_tower(self.users(user_features).values())
        item = self.item_tower(self.items(item_features)["item"])
        return {"score": (user * item).sum(dim=1), "user_vector": user}


def test_two_towers_with_named_outputs_and_no_dense_input(tmp_path):
    def inputs(samples, longest):
        users = bags(samples, {"user": 50, "tags": 9}, longest=longest, weighted=("user", "tags"))
        return users, bags(samples, {"item": 31}, longest=longest)

    model = TwoTower()
    coldrow.export(model, tmp_path, tuple(map(kjt, inputs(4, 3))), fused_params=on_ssd("items.id"))
    storages = {t.name: t.shards[0].storage for t in manifest_of(tmp_path).tables}
    assert storages == {"users.id": "cpu", "tags": "cpu", "items.id": "ssd"}
    with coldrow.load(tmp_path) as served:
        for shape in SHAPES:
            users, items = inputs(*shape)
            assert_same(served.predict(None, items | users), run(quantized(model), kjt(users), kjt(items)))


class Attention(torch.nn.Module):
    """The candidate attends over the user's padded history. Both use one table."""

    def __init__(self):
        super().__init__()
        self.items = randomized(EmbeddingCollection([sequence_table("catalog", 31, 8, ["history", "item"])]))
        self.attention = torch.nn.MultiheadAttention(8, 2, batch_first=True, dropout=0.5)
        self.top = torch.nn.Linear(8 + 3, 1)

    def forward(self, dense, features):
        rows = self.items(features)
        history, item = rows["history"].to_padded_dense(6), rows["item"].to_padded_dense(1)
        padding = torch.arange(6) >= rows["history"].lengths().clamp(min=1)[:, None]
        attended, _ = self.attention(item, history, history, key_padding_mask=padding)
        return self.top(torch.cat([attended[:, 0], dense], dim=1)).squeeze(1)


def test_attention_over_padded_histories(tmp_path):
    model, limits = Attention(), {"history": 31, "item": 31}
    example = (torch.rand(5, 3), kjt(bags(5, limits)))
    coldrow.export(model, tmp_path, example, fused_params=on_ssd("catalog"), sharding={"catalog": ("row_wise", 4)})
    reference = quantized(model)
    assert manifest_of(tmp_path).dense.batchable
    with coldrow.load(tmp_path) as served:
        for samples, longest in SHAPES:
            dense, sparse = torch.rand(samples, 3), bags(samples, limits, longest=longest)
            assert_same(served.predict(dense, sparse), run(reference, dense, kjt(sparse)))

        dense, history, items = torch.rand(1, 3), np.array([30, 2, 17]), (np.arange(4), np.ones(4, int))
        answer = served.predict(dense, {"history": (history, [3]), "item": items}, shared=["history", "dense"])
        repeated = kjt({"history": (np.tile(history, 4), np.full(4, 3)), "item": items})
        assert_same(answer, run(reference, dense.expand(4, 3), repeated))


@dataclass
class Request:
    price: torch.Tensor
    hour: torch.Tensor
    is_new: torch.Tensor
    features: KeyedJaggedTensor


class ManyInputs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables, self.hours = two_tables(), torch.nn.Embedding(24, 8)

    def forward(self, batch):
        user = self.tables(batch.features)["user"] + self.hours(batch.hour)
        score = torch.where(batch.is_new, 0, user.sum(dim=1)) * batch.price[:, 0].float()
        return score, score > 0


def test_a_batch_object_with_dense_inputs_of_several_types(tmp_path):
    def dense(samples):
        price, hour = torch.rand(samples, 2, dtype=torch.float64), torch.randint(24, [samples])
        return {"price": price, "hour": hour, "is_new": hour % 3 == 0}

    model = ManyInputs()
    coldrow.export(model, tmp_path, Request(**dense(5), features=kjt(bags(5))))
    types = {spec.name: spec.dtype for spec in manifest_of(tmp_path).dense.inputs}
    assert types == {"price": "float64", "hour": "int64", "is_new": "bool"}
    inputs, sparse = dense(9), bags(9)
    score, positive = run(quantized(model), Request(**inputs, features=kjt(sparse)))
    with coldrow.load(tmp_path) as served:
        answer = served.predict(inputs, sparse)
    assert_close(answer["output_0"], score)
    assert answer["output_1"].tolist() == positive.tolist()


def test_torchrecs_batch_needs_no_labels(tmp_path):
    inner = ZOO["DLRM"](two_tables())
    model = Around(inner, lambda dlrm, batch: dlrm(batch.dense_features, batch.sparse_features).sigmoid())
    coldrow.export(model, tmp_path, Batch(torch.rand(5, 3), kjt(bags(5)), torch.zeros(5)))
    dense, sparse = torch.rand(2, 3), bags(2)
    with coldrow.load(tmp_path) as served:
        assert_same(served.predict(dense, sparse), run(quantized(inner), dense, kjt(sparse)).sigmoid())


def test_a_model_that_mixes_samples_is_not_batchable(tmp_path, caplog):
    model = Around(two_tables(), lambda tables, features: tables(features)["item"].sum(dim=1).softmax(dim=0))
    coldrow.export(model, tmp_path, kjt(bags()))
    assert not manifest_of(tmp_path).dense.batchable
    assert "works across the samples" in caplog.text
    assert_serves(tmp_path, quantized(model))


@pytest.mark.parametrize(
    "scale",
    [lambda batch: batch.features["user"].lengths().max(), lambda batch: batch.hour.max()],
    ids=["bags", "ints"],
)
def test_mixing_that_the_example_hides_is_found(tmp_path, scale):
    model = Around(two_tables(), lambda tables, batch: tables(batch.features)["user"] / scale(batch))
    features = kjt({"user": ([3], [1]), "item": ([5], [1])})
    coldrow.export(model, tmp_path, Request(torch.ones(1, 2), torch.tensor([17]), torch.tensor([True]), features))
    assert not manifest_of(tmp_path).dense.batchable


def test_a_sum_over_unpadded_histories_beside_exactly_one_candidate(tmp_path):
    def head(items, features):
        rows = items(features)
        history, candidates = rows["history"], rows["item"].values()
        owners = torch.repeat_interleave(history.lengths())
        return torch.zeros(features.stride(), 8).index_add(0, owners, history.values().tanh()) * candidates

    def inputs(samples, longest):
        return bags(samples, {"history": 31}, longest=longest) | {"item": (np.arange(samples), np.ones(samples, int))}

    model = Around(randomized(EmbeddingCollection([sequence_table("catalog", 31, 8, ["history", "item"])])), head)
    coldrow.export(model, tmp_path, kjt(inputs(4, 3)))
    assert manifest_of(tmp_path).dense.batchable
    with coldrow.load(tmp_path) as served:
        for sparse in [inputs(*shape) for shape in SHAPES]:
            assert_same(served.predict(None, sparse), run(quantized(model), kjt(sparse)))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_layer_with_weight_norm(tmp_path):
    model = Scorer()
    reference = quantized(model)
    torch.nn.utils.weight_norm(model.top)
    coldrow.export(model, tmp_path, kjt(bags()))
    assert_serves(tmp_path, reference)


class Counting(torch.nn.Module):
    def forward(self, rows):
        return rows.view(rows.size(0), 2, 8).sum(1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("compiled", [torch.jit.script, lambda top: torch.jit.trace(top.eval(), torch.rand(3, 16))])
def test_a_submodule_in_torchscript(tmp_path, compiled):
    model = Scorer()
    model.top = torch.nn.Sequential(model.top, torch.nn.BatchNorm1d(2), torch.nn.Dropout())
    reference = quantized(model).eval()
    model.top = compiled(model.top)
    coldrow.export(model, tmp_path, kjt(bags()))
    assert_serves(tmp_path, reference)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_that_cannot_be_exported_is_named(tmp_path):
    model = Scorer()
    model.top = torch.jit.script(Counting())
    with pytest.raises(coldrow.ExportError, match="TorchScript fixes any size that it reads, so give 'top'"):
        coldrow.export(model, tmp_path, kjt(bags()))
    with pytest.raises(coldrow.ExportError, match="collection 'tables' is compiled to TorchScript"):
        coldrow.export(Scorer(torch.jit.script(two_tables())), tmp_path, kjt(bags()))


def test_a_parameter_as_an_output(tmp_path):
    scale = torch.nn.Parameter(torch.tensor([2.0, 3.0]))
    model = Around(two_tables(), lambda tables, features: {"user": tables(features)["user"], "scale": scale})
    coldrow.export(model, tmp_path, kjt(bags()))
    assert_serves(tmp_path, quantized(model))


class Bags(torch.nn.Module):
    """`score` gets the unpooled features `a` and `b`, and takes something for granted of their bags."""

    def __init__(self, score):
        super().__init__()
        config = EmbeddingConfig(name="t", num_embeddings=50, embedding_dim=4, feature_names=["a", "b"])
        self.rows, self.score = EmbeddingCollection([config]), score

    def forward(self, dense, sparse):
        rows = self.rows(sparse)
        return self.score(dense, rows["a"], rows["b"]).sum(1)


def summed(values, like):
    return torch.ops.fbgemm.jagged_to_padded_dense(values, [like.offsets()], [8], 0.0).sum(1)


ASSUMPTIONS = {
    "one id": lambda dense, a, b: torch.cat([dense, a.values(), summed(b.values(), b)], 1),
    "equal lengths": lambda dense, a, b: summed(torch.cat([a.values(), b.values()], 1), a),
    "the other's offsets": lambda dense, a, b: summed(a.values(), a) * summed(b.values(), a),
    "a last id": lambda dense, a, b: a.values()[a.offsets()[1:] - 1] + summed(b.values(), b),
    "nothing": lambda dense, a, b: summed(a.values(), a) + summed(b.values(), b),
}


@pytest.mark.parametrize(
    ("assumption", "example"),
    [
        *((name, [2, 3]) for name in ASSUMPTIONS),
        *((name, sizes) for name in ("equal lengths", "the other's offsets") for sizes in ([1, 2, 3], [1, 3], [1, 1])),
    ],
)
def test_no_request_that_may_be_merged_changes_anothers_answer(tmp_path, assumption, example):
    random = np.random.default_rng(0)

    def inputs(*lengths):
        sparse = {
            n: (random.integers(50, size=sum(sizes)), np.array(sizes)) for n, sizes in zip("ab", lengths, strict=True)
        }
        return random.random((len(lengths[0]), 2), np.float32), sparse

    dense, sparse = inputs([1, 1] if assumption == "one id" else example, example)
    coldrow.export(Bags(ASSUMPTIONS[assumption]), tmp_path, (torch.from_numpy(dense), reference.kjt(sparse)))
    model = LoadedModel(ModelFolder.at(tmp_path).open(), Host(RowStore(0)))
    requests = [
        model.check("predict", gather_inputs(*inputs([a], [b]), None)) for a, b in random.integers(4, size=(60, 2))
    ]
    merged = [request for request in requests if request.can_merge]
    assert len(merged) == 60 if assumption == "nothing" else 5 < len(merged) < 60
    for request, answer in zip(merged, model.run(merged)[0], strict=True):
        np.testing.assert_allclose(answer["default"], model.run([request])[0][0]["default"], atol=1e-6)
