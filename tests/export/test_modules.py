"""Collections that change ids or weights on the way to their tables."""

import copy

import numpy as np
import pytest
import torch
from torchrec import EmbeddingCollection, KeyedJaggedTensor, PoolingType
from torchrec.distributed import ShardingEnv, global_settings
from torchrec.distributed.mc_modules import InferManagedCollisionCollectionSharder
from torchrec.distributed.quant_embeddingbag import (
    QuantEmbeddingBagCollectionSharder,
    QuantManagedCollisionEmbeddingBagCollectionSharder,
)
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.inference.modules import quantize_inference_model, set_pruning_data
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule
from torchrec.quant import embedding_modules as quant

import coldrow
from tests.export.models import Around, assert_same, assert_serves, bags, manifest_of, sequence_table, two_tables
from tests.support.reference import assert_close, bag_collection, kjt, on_ssd, quantized, randomized, run, table

CPU = torch.device("cpu")
SLOTS = 64


def position_weighted(form):
    processors = {"user": PositionWeightedModule(4), "item": PositionWeightedModule(6)}
    if form == "collection":
        processors = PositionWeightedModuleCollection({"user": 4})
    module = FeatureProcessedEmbeddingBagCollection(two_tables(weighted=True), processors)
    for weight in module._feature_processors.parameters():
        weight.data.uniform_(0.5, 2)
    return module


@pytest.mark.parametrize("form", ["dict", "collection"])
@pytest.mark.parametrize("already_quantized", [False, True])
def test_position_weights(tmp_path, form, already_quantized):
    model = reference = Around(position_weighted(form))
    if already_quantized:
        model.collection._feature_processors = model.collection.split()[0]
        quantize_inference_model(Around(model))
        assert isinstance(model.collection, quant.FeatureProcessedEmbeddingBagCollection)
    else:
        reference = quantized(model)
    coldrow.export(model, tmp_path, kjt(bags()), fused_params=on_ssd("user"), sharding={"user": ("row_wise", 3)})
    assert_serves(tmp_path, reference)

    with coldrow.load(tmp_path) as served:
        shared = served.lookup({"user": ([1, 2, 3], [3]), "item": ([1, 2], [1, 1])}, shared=["user"])
        assert_close(shared["user"], served.lookup({"user": ([1, 2, 3] * 2, [3, 3])})["user"])
        with pytest.raises(coldrow.InvalidArgumentError, match=r"'user'.*4 positions"):
            served.lookup({"user": ([1] * 5, [5])})


def mch(known, **options):
    module = MCHManagedCollisionModule(SLOTS, CPU, LFU_EvictionPolicy(), eviction_interval=1, **options)
    module({"raw": kjt({"raw": (known, np.array([len(known)]))})["raw"]})
    module.evict()
    return module


def hash_zch(known, **options):
    """Training needs a GPU, so each id is put where it would go: at its hash, or after a collision further on."""
    module = HashZchManagedCollisionModule(SLOTS, CPU, total_num_buckets=4, max_probe=3, **options)
    values, sizes, starts = module.input_mapper(torch.from_numpy(known))
    sizes = sizes - max(0, module.get_reserved_slots_per_bucket())
    slots = module._hash_zch_identities.data
    homes, _ = torch.ops.fbgemm.zero_collision_hash(
        values, slots, 1, True, readonly=True, local_sizes=sizes, offsets=starts
    )
    for value, home, size, start in zip(values, homes, sizes, starts, strict=True):
        places = [start + (home - start + step) % size for step in range(size)]
        if free := [place for place in places if slots[place] == -1]:
            slots[free[0]] = value
    return module


def managed(remap, pooled=True):
    configs = [table("raw", SLOTS, 8, ["a", "b"])] if pooled else [sequence_table("raw", SLOTS, 8, ["a", "b"])]
    collisions = ManagedCollisionCollection({"raw": remap}, configs)
    if pooled:
        return Around(ManagedCollisionEmbeddingBagCollection(bag_collection(*configs), collisions), first_result)
    return Around(ManagedCollisionEmbeddingCollection(randomized(EmbeddingCollection(configs)), collisions), padded)


def first_result(collection, features):
    return collection(features)[0]


def padded(collection, features):
    return {name: rows.to_padded_dense(3) for name, rows in collection(features)[0].items()}


def quantize_managed(model):
    twin = quantized(model)
    module = twin.collection
    module.qconfig = torch.ao.quantization.QConfig(
        activation=torch.ao.quantization.PlaceholderObserver.with_args(dtype=torch.float32),
        weight=torch.ao.quantization.PlaceholderObserver.with_args(dtype=torch.qint8),
    )
    pooled = isinstance(module, ManagedCollisionEmbeddingBagCollection)
    kind = (
        quant.QuantManagedCollisionEmbeddingBagCollection if pooled else quant.QuantManagedCollisionEmbeddingCollection
    )
    twin.collection = kind.from_float(module)
    return twin.eval()


def raw_ids(bounded=False):
    """Ids that training saw, and a request with those and others."""
    random = np.random.default_rng(0)
    ids = random.integers(0 if bounded else -(2**63), 10**12 if bounded else 2**63, 300)
    ids[-6:] = [0, 1, 2, 3, 4, 10**12 - 1] if bounded else [-1, -2, -4, 0, 2**63 - 1, -(2**63)]
    return ids[:40], {"a": (ids, np.tile([0, 1, 2, 3], 50)), "b": (ids[:200], np.ones(200, np.int64))}


@pytest.mark.parametrize("remap", [mch, hash_zch])
@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("already_quantized", [False, True])
def test_managed_collisions(tmp_path, remap, pooled, already_quantized):
    known, request = raw_ids()
    model = managed(remap(known), pooled)
    reference = quantize_managed(model)
    model = reference if already_quantized else model
    before = copy.deepcopy(model.state_dict())
    coldrow.export(model, tmp_path, kjt(bags(limits={"b": 99, "a": 99})), fused_params=on_ssd("raw"))

    torch.testing.assert_close(model.state_dict(), before)
    with coldrow.load(tmp_path) as served:
        assert_same(served.predict(None, request), run(reference, kjt(request)))
        rows = served.lookup({"a": (known.view(np.uint64), np.ones(len(known), int))})["a"]
        assert len(np.unique(rows, axis=0)) > 30


def with_ids(change, head):
    return lambda collection, f: head(collection, KeyedJaggedTensor(f.keys(), change(f.values()), lengths=f.lengths()))


@pytest.mark.parametrize("pooled", [True, False])
def test_managed_collisions_behind_computed_ids(tmp_path, pooled):
    known, request = raw_ids()
    if pooled:  # A narrower type loses bits that these tables go by.
        model = managed(hash_zch(known.astype(np.int32).astype(np.int64)))
        model.head = with_ids(lambda ids: ids.int().long(), model.head)
    else:
        model = managed(mch(known, input_hash_func=lambda ids, _: ids % 1000), pooled)
    coldrow.export(model, tmp_path, kjt(bags(limits={"a": 99, "b": 99})), fused_params=on_ssd("raw"))
    with coldrow.load(tmp_path) as served:
        assert_same(served.predict(None, request), run(quantize_managed(model), kjt(request)))


def test_hash_zch_from_a_checkpoint(tmp_path):
    known, request = raw_ids()
    trained = managed(hash_zch(known))
    torch.save(trained.state_dict(), tmp_path / "saved")
    model = managed(hash_zch(known[:1])).to("meta")
    coldrow.export(model, tmp_path / "model", kjt(request), checkpoint=tmp_path / "saved")
    with coldrow.load(tmp_path / "model") as served:
        assert_same(served.predict(None, request), run(quantize_managed(trained), kjt(request)))


def test_managed_collisions_in_a_sharded_inference_model(tmp_path, monkeypatch):
    monkeypatch.setattr(global_settings, "PROPOGATE_DEVICE", True)
    known, request = raw_ids()
    model = managed(hash_zch(known))
    quant.quant_prep_enable_quant_state_dict_split_scale_bias(model.collection._embedding_module)
    reference, sharded = quantize_managed(model), quantize_managed(model)
    tables = QuantEmbeddingBagCollectionSharder(fused_params=on_ssd("raw"))
    sharder = QuantManagedCollisionEmbeddingBagCollectionSharder(tables, InferManagedCollisionCollectionSharder())
    plan = construct_module_sharding_plan(sharded.collection, {"raw": row_wise()}, sharder, 2, 2, "cpu")
    sharded.collection = sharder.shard(sharded.collection, plan, ShardingEnv.from_local(2, 0), CPU)
    ((codes, scales),) = reference.collection._emb_modules[0].split_embedding_weights()
    for rank, kernel in enumerate(sharded.collection.tbes_configs()):  # Its load_state_dict fails.
        kernel.assign_embedding_weights([(codes.chunk(2)[rank], scales.chunk(2)[rank])])
    coldrow.export(sharded, tmp_path, kjt(request))
    assert [shard.storage for shard in manifest_of(tmp_path).tables[0].shards] == ["ssd", "ssd"]
    with coldrow.load(tmp_path) as served:
        assert_same(served.predict(None, request), run(reference, kjt(request)))


@pytest.mark.parametrize(
    "options",
    [
        {"input_hash_size": 10**12},
        {"input_hash_size": 10**12, "inference_dispatch_div_train_world_size": True},
        {"inference_dispatch_div_train_world_size": True, "output_segments": [0, 10, 30, 45, SLOTS]},
        {"opt_in_prob": 50, "percent_reserved_slots": 25},
    ],
    ids=["bounded", "bounded-divided", "divided-uneven", "reserved"],
)
def test_hash_zch_settings(tmp_path, options):
    known, request = raw_ids(bounded="input_hash_size" in options)
    model = managed(hash_zch(known, **options))
    coldrow.export(model, tmp_path, kjt(request))
    with coldrow.load(tmp_path) as served:
        assert_same(served.predict(None, request), run(quantize_managed(model), kjt(request)))
        if "input_hash_size" in options:
            with pytest.raises(coldrow.InvalidArgumentError, match="out of range"):
                served.lookup({"a": ([10**12], [1])})


def test_hash_zch_without_fallback_drops_unknown_ids(tmp_path):
    known, request = raw_ids()
    request = {"a": request["b"], "b": request["b"]}  # Unsharded, TorchRec takes only one id in each bag.
    model = managed(hash_zch(known, disable_fallback=True))
    coldrow.export(model, tmp_path, kjt(request))
    with coldrow.load(tmp_path) as served:
        answer = served.predict(None, request)
    assert_same(answer, run(quantize_managed(model), kjt(request)))
    assert answer["a"][0].any() and not answer["a"][40:].any()


def test_managed_collisions_that_cannot_be_served(tmp_path):
    known, request = raw_ids()
    using_ids = managed(mch(known))
    using_ids.collection._return_remapped_features = True
    using_ids.head = lambda collection, features: collection(features)[1]["a"].values()
    for model, message in [
        (managed(hash_zch(known, disable_fallback=True), pooled=False), "disable_fallback=False"),
        (using_ids, "returns remapped ids"),
    ]:
        with pytest.raises(coldrow.ExportError, match=f"'collection'.*{message}"):
            coldrow.export(model, tmp_path, kjt(request))


@pytest.mark.parametrize("already_quantized", [False, True])
def test_a_pruned_table_keeps_its_first_rows(tmp_path, already_quantized):
    model = set_pruning_data(Around(two_tables()), {"user": 20})
    limits, reference = {"user": 20, "item": 31}, quantized(model)
    coldrow.export(reference if already_quantized else model, tmp_path, kjt(bags(limits=limits)))
    assert [t.rows for t in manifest_of(tmp_path).tables] == [20, 31]
    assert_serves(tmp_path, reference, limits)


@pytest.mark.parametrize("in_kernel", [False, True])
def test_index_remapping(tmp_path, in_kernel):
    config = table("item", 100, 8, pooling=PoolingType.MEAN, num_embeddings_post_pruning=10)
    model, limits = Around(bag_collection(config)), {"item": 100}
    if in_kernel:
        model.head = with_ids(lambda ids: 99 - ids, model.head)
    remapping = np.random.default_rng(0).integers(-1, 10, 100)
    reference = quantized(set_pruning_data(copy.deepcopy(model), {"item": 10}))
    reference.collection._emb_modules[0].set_index_remappings([torch.tensor(remapping, dtype=torch.int32)])
    if in_kernel:
        coldrow.export(reference, tmp_path, kjt(bags(limits=limits)))
    else:
        coldrow.export(model, tmp_path, kjt(bags(limits=limits)), index_remapping={"item": remapping})

    assert manifest_of(tmp_path).tables[0].rows == 10
    request = {"item": (np.arange(100), np.full(50, 2))}
    with coldrow.load(tmp_path) as served:
        narrow = kjt({"item": (np.arange(100, dtype=np.int32), np.full(50, 2))})
        assert_same(served.predict(None, request), run(reference, narrow))
        with pytest.raises(coldrow.InvalidArgumentError, match="0 to 99"):
            served.predict(None, {"item": ([101], [1])})
    with pytest.raises(coldrow.ExportError, match="from 0 to 9"):
        coldrow.export(model, tmp_path, kjt(request), index_remapping={"item": remapping + 1})
