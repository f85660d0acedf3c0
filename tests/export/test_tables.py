"""Row types, quantized and sharded models, and arrays."""

import copy

import numpy as np
import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.quant_embedding import QuantEmbeddingCollectionSharder
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.shard import _shard_modules
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias as split_scales

import coldrow
from coldrow.bundle.folder import ModelFolder
from tests.export.models import Around, Scorer, assert_serves, bags, sequence_table, shards_of, two_tables
from tests.support.reference import (
    TORCH_TYPES,
    assert_close,
    bag_collection,
    kjt,
    on_ssd,
    quantized,
    randomized,
    run,
    table,
)

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def shard_on_the_cpu():
    set_propogate_device(True)
    yield
    set_propogate_device(False)


def stored_rows(path):
    bundle, rows = ModelFolder.at(path).open(), {}
    for spec in bundle.manifest.tables:
        with bundle.open_shard(spec, spec.shards[0]) as file:
            rows[spec.name] = np.concatenate([chunk.copy() for chunk in file.scan()])
    return rows


def test_a_table_that_leaves_the_ssd_unasked_gets_a_warning(tmp_path, caplog):
    coldrow.export(Scorer(), tmp_path, kjt(bags()), fused_params=on_ssd("user", "item"))
    assert "from SSD" not in caplog.text
    coldrow.export(Scorer(), tmp_path, kjt(bags()), storage={"item": "cpu"})
    assert "Version 1 serves the table(s) 'user' (600 B) from SSD, and this version does not" in caplog.text


def test_rows_have_the_bytes_of_torchrecs_quantizer(tmp_path):
    model = bag_collection(*(table(dtype, 40, 16) for dtype in TORCH_TYPES))
    limits, dtypes = dict.fromkeys(TORCH_TYPES, 40), {dtype: dtype for dtype in TORCH_TYPES}
    twin = quantized(model, dtypes)
    for exported, dtype in ((model, dtypes), (twin, None)):
        version = coldrow.export(exported, tmp_path, kjt(bags(limits=limits)), dtype=dtype)
        for name, rows in stored_rows(version).items():
            theirs = twin.embedding_bags[name].weight.view(torch.uint8).numpy()
            np.testing.assert_array_equal(rows, theirs[:, : rows.shape[1]])
    assert_serves(tmp_path, twin, limits)


def test_export_leaves_the_model_unchanged(tmp_path):
    model = Scorer()
    model.top = torch.nn.Sequential(torch.nn.BatchNorm1d(16), torch.nn.Dropout(), model.top)
    modules, state, example = list(model.modules()), copy.deepcopy(model.state_dict()), kjt(bags())
    coldrow.export(model, tmp_path, example)
    assert list(model.modules()) == modules
    assert all(module.training for module in modules)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(example.values(), kjt(bags()).values())
    assert_serves(tmp_path, quantized(model))


@pytest.mark.parametrize("split", [False, True])
def test_quantize_inference_model(tmp_path, split):
    model = Scorer()
    if split:
        split_scales(model.tables)
    quantize_inference_model(model, per_table_weight_dtype={"item": torch.quint4x2})
    assert ("tables.embedding_bags.user.weight_qscale" in model.state_dict()) == split
    # The module remembers the order of its first batch's features, and this must not become that batch.
    coldrow.export(model, tmp_path, kjt(bags(limits={"item": 31, "user": 50})), fused_params=on_ssd("item"))
    assert_serves(tmp_path, model)


def plan_for(model, path, cuts, sharder, device="cpu"):
    return ShardingPlan({path: plans.construct_module_sharding_plan(model, cuts, sharder, 3, 3, device)})


def test_a_torchrec_sharding_plan(tmp_path):
    model = Scorer()
    cuts = {"user": plans.row_wise(([20, 0, 30], "cpu")), "item": plans.column_wise(ranks=[2, 0])}
    plan = plan_for(model.tables, "wrapper.tables", cuts, EmbeddingBagCollectionSharder())
    coldrow.export(model, tmp_path, kjt(bags()), sharding=plan, fused_params=on_ssd("user"))
    assert shards_of(tmp_path) == {
        "user": [(0, 20, 0, 8, "ssd"), (20, 0, 0, 8, "ssd"), (20, 30, 0, 8, "ssd")],
        "item": [(0, 31, 0, 4, "cpu"), (0, 31, 4, 4, "cpu")],
    }
    assert_serves(tmp_path, quantized(model))

    for config, message in ((table("user", 60, 8), "does not fit table 'user'"), (table("other", 5, 8), "no table")):
        other = EmbeddingBagCollection([config])
        plan = plan_for(other, "tables", {config.name: plans.row_wise()}, EmbeddingBagCollectionSharder())
        with pytest.raises(coldrow.ExportError, match=message):
            coldrow.export(model, tmp_path, kjt(bags()), sharding=plan)


def test_an_inference_plan_places_shards_on_the_gpu(tmp_path):
    model = quantized(Scorer())
    cuts = {"user": plans.row_wise(([20, 5, 25], ["cuda", "cpu", "cpu"])), "item": plans.table_wise(0, "cuda", "quant")}
    plan = plan_for(model.tables, "tables", cuts, QuantEmbeddingBagCollectionSharder(), "cuda")
    coldrow.export(model, tmp_path, kjt(bags()), sharding=plan)
    assert [shard[-1] for shards in shards_of(tmp_path).values() for shard in shards] == ["cuda", "cpu", "cpu", "cuda"]
    assert_serves(tmp_path, model)


def shard_for_inference(model, cuts, sharder):
    sharded = copy.deepcopy(model)
    plan = plan_for(sharded.collection, "collection", cuts, sharder)
    sharded = _shard_modules(sharded, ShardingEnv.from_local(3, 0), CPU, plan, [sharder])
    sharded.load_state_dict(model.state_dict())
    return sharded


def test_a_sharded_inference_model_keeps_its_plan_and_its_ssd_tables(tmp_path):
    model = Around(two_tables())
    split_scales(model.collection)
    model = quantized(model)
    cuts = {"user": plans.column_wise(ranks=[1, 0]), "item": plans.row_wise()}
    sharded = shard_for_inference(model, cuts, QuantEmbeddingBagCollectionSharder(fused_params=on_ssd("item")))
    coldrow.export(sharded, tmp_path, kjt(bags()))
    assert shards_of(tmp_path) == {
        "user": [(0, 50, 0, 4, "cpu"), (0, 50, 4, 4, "cpu")],
        "item": [(0, 11, 0, 8, "ssd"), (11, 11, 0, 8, "ssd"), (22, 9, 0, 8, "ssd")],
    }
    assert_serves(tmp_path, model)  # With MEAN over row-wise shards, which the sharded module gets wrong.


def test_shard_quant_model(tmp_path):
    model = quantize_inference_model(Scorer())
    sharders = [QuantEmbeddingBagCollectionSharder(fused_params=on_ssd("user"))]
    sharded, _ = shard_quant_model(copy.deepcopy(model), 1, "cpu", "cpu", sharders)
    for name, bag in sharded.tables.embedding_bags.items():  # Its rows have no padding.
        bag.weight.copy_(model.tables.embedding_bags[name].weight[:, : bag.weight.shape[1]])
    coldrow.export(sharded, tmp_path, kjt(bags()))
    assert shards_of(tmp_path) == {"user": [(0, 50, 0, 8, "ssd")], "item": [(0, 31, 0, 8, "cpu")]}
    assert_serves(tmp_path, model)


def test_a_sharded_inference_model_of_sequences(tmp_path):
    tables = randomized(EmbeddingCollection([sequence_table("user", 50, 8), sequence_table("item", 31, 8)]))
    split_scales(tables)
    model = quantized(Around(tables, lambda tables, f: {k: v.to_padded_dense(3) for k, v in tables(f).items()}), "int4")
    cuts = {"user": plans.row_wise(), "item": plans.table_wise(rank=2)}
    sharded = shard_for_inference(model, cuts, QuantEmbeddingCollectionSharder(fused_params=on_ssd("user")))
    coldrow.export(sharded, tmp_path, kjt(bags()), sharding={"user": ("row_wise", 2)})
    assert shards_of(tmp_path)["user"] == [(0, 25, 0, 8, "ssd"), (25, 25, 0, 8, "ssd")]
    assert_serves(tmp_path, model)


def test_a_collection_with_a_fused_optimizer(tmp_path):
    model = fuse_embedding_optimizer(Scorer(), torch.optim.SGD, {"lr": 0.1}, CPU)
    coldrow.export(model, tmp_path, kjt(bags()), dtype="fp32")
    assert_serves(tmp_path, model)


class Handle:
    """Like an SSD-trained table's weights: no tensor, and only good for ranges of rows."""

    def __init__(self, tensor):
        self._tensor, self.shape, self.dtype, self.most_rows = tensor, tensor.shape, tensor.dtype, 0

    def narrow(self, dim, start, length):
        self.most_rows = max(self.most_rows, length)
        return self._tensor.narrow(dim, start, length).clone()


def test_a_models_weights_may_be_a_handle(tmp_path):
    model = Scorer()
    reference, module = quantized(model), model.tables.embedding_bags["user"]
    module.__dict__["weight"] = Handle(module._parameters.pop("weight").detach())
    coldrow.export(model, tmp_path, kjt(bags()))
    assert_serves(tmp_path, reference)


def test_arrays_are_read_in_pieces_from_maps_and_handles(tmp_path):
    weights = np.random.default_rng(0).normal(size=(20_000, 64)).astype(np.float32)
    np.save(tmp_path / "weights.npy", weights)
    mapped, handle = np.load(tmp_path / "weights.npy", mmap_mode="r"), Handle(torch.from_numpy(weights))
    tables = [coldrow.Table("mapped", mapped, dtype="fp32"), coldrow.Table("handle", handle, dtype="fp32")]
    coldrow.export_tables(tmp_path / "model", tables)
    assert handle.most_rows < len(weights) / 2
    for rows in stored_rows(tmp_path / "model").values():
        np.testing.assert_array_equal(rows.view(np.float32), weights)


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.top = torch.nn.Linear(3 + 8, 1)

    def forward(self, dense, embeddings):
        return self.top(torch.cat([dense, embeddings["user"]], dim=1))


def test_export_tables_with_a_dense_module(tmp_path):
    tables, head = two_tables(), Head()
    user = coldrow.Table("user", tables.embedding_bags["user"].weight)
    coldrow.export_tables(tmp_path, [user], dense=head, example_dense=np.zeros((1, 3)))
    dense, sparse = torch.rand(6, 3), bags(6)
    with coldrow.load(tmp_path) as served:
        answer = served.predict(dense, {"user": sparse["user"]})
    assert_close(answer["default"], run(head, dense, run(quantized(tables), kjt(sparse))))


class Shifted(torch.nn.Module):
    def forward(self, dense, embeddings):
        return dense + embeddings["plain"] + embeddings["keyed"] + embeddings["saved"]


@pytest.mark.parametrize("floats", [">f2", ">f4", ">f8"])
def test_arrays_of_the_other_byte_order(tmp_path, floats):
    rows, ids = np.arange(12).reshape(3, 4).astype(floats), np.array([7, 2**40, 9], ">i8")
    np.save(tmp_path / "rows.npy", rows)
    tables = [
        coldrow.Table("plain", np.load(tmp_path / "rows.npy", mmap_mode="r"), dtype="fp32"),
        coldrow.Table("keyed", rows, ids=ids, scores=rows[:, 0], timestamps=np.ones(3, ">u4"), dtype="fp16"),
        coldrow.Table.from_state_dict("saved", {"weight": rows, "weight_id": ids}, dtype="fp32"),
    ]
    coldrow.export_tables(tmp_path / "m", tables, dense=Shifted(), example_dense=rows)
    one_each = np.ones(3, ">i4")
    sparse = {"plain": (np.arange(3, dtype=">i4"), one_each), "keyed": (ids, one_each), "saved": (ids, one_each)}
    with coldrow.load(tmp_path / "m") as served:
        np.testing.assert_array_equal(served.predict(rows, sparse)["default"], 4 * rows)
