"""Whatever a TorchRec model does to its features before a collection, the server does too."""

import numpy as np
import pytest
import torch
from torchrec import EmbeddingCollection, JaggedTensor, KeyedJaggedTensor, PoolingType
from torchrec.modules.feature_processor import PositionWeightedProcessor
from torchrec.modules.feature_processor_ import (
    FeatureProcessor,
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.graph.stored import Graph
from tests.export.models import (
    Around,
    assert_same,
    assert_serves,
    bags,
    manifest_of,
    sequence_table,
)
from tests.support.reference import bag_collection, kjt, on_ssd, quantized, randomized, run, table

LIMITS = {"user": 50, "item": 50}
ANY_ID = {"user": 2**40, "item": 2**40}


def tables(**options):
    return bag_collection(table("user", 50, 8), table("item", 50, 4), **options)


def rebuilt(features, **changes):
    parts = {"values": features.values(), "weights": features.weights_or_none(), "lengths": features.lengths()}
    return KeyedJaggedTensor(**{"keys": features.keys(), **parts, **changes})


def kept(jagged, mask):
    """The values, weights and lengths that are left of a JaggedTensor or a KeyedJaggedTensor."""
    lengths = torch.nn.functional.pad(mask.cumsum(0), (1, 0))[jagged.offsets()].diff()
    return {"values": jagged.values()[mask], "weights": jagged.weights()[mask], "lengths": lengths}


def with_item(features, change):
    return KeyedJaggedTensor.from_jt_dict({"user": features["user"], "item": change(features["item"])})


def first_two(item):
    positions = torch.ops.fbgemm.offsets_range(item.offsets().long(), item.values().numel())
    return JaggedTensor(**kept(item, positions < 2))


def joined(features):
    """The item's bag gets the user's ids too."""
    padded = torch.cat([feature.to_padded_dense(4, -1) for feature in features.to_dict().values()], dim=1)
    ids = padded[padded >= 0]
    return with_item(features, lambda _: JaggedTensor(ids, torch.ones_like(ids).float(), (padded >= 0).sum(1)))


def with_offsets(features):
    starts = torch.tensor([0, 25]).repeat_interleave(features.lengths().view(2, -1).sum(1))
    return rebuilt(features, values=features.values() % 25 + starts)


def written(features, part):
    part(features).remainder_(50)
    return features


def through_the_dict(features):
    item = features["item"]
    features.to_dict()["item"] = JaggedTensor(item.values() // 2, item.weights(), item.lengths())
    return features


def assigned(features):
    features._values = features.values() % 50
    return features


VOCABULARY = torch.randperm(50, generator=torch.Generator().manual_seed(0))
BOTH, ITEM = {"user", "item"}, {"item"}
# Each case has the step, and the features whose lookups the graph then makes itself.
STEPS = {
    "hash": (lambda f: rebuilt(f, values=((f.values() * 31) ^ (f.values() >> 3)).clamp(min=99) % 50), BOTH),
    "narrow cast": (lambda f: rebuilt(f, values=(f.values() * 257).to(torch.uint8).long()), BOTH),
    "vocabulary": (lambda f: rebuilt(f, values=VOCABULARY[f.values()]), BOTH),
    "offsets": (with_offsets, BOTH),
    "filter": (lambda f: rebuilt(f, **kept(f, f.values() > 20)), BOTH),
    "truncation": (lambda f: with_item(f, first_two), ITEM),
    "join": (joined, ITEM),
    "rename": (lambda f: rebuilt(f, keys=["item", "user"]), BOTH),
    "other order": (lambda f: rebuilt(f, values=torch.cat([f["item"].values(), f["user"].values()])), BOTH),
    "weights": (lambda f: rebuilt(f, weights=f.weights().clamp(max=0.1)), BOTH),
    "half weights": (lambda f: rebuilt(f, weights=f.to("cpu", dtype=torch.half).weights().float()), BOTH),
    "cached dict": (lambda f: through_the_dict(rebuilt(f)), ITEM),
    "assignment": (lambda f: assigned(rebuilt(f)), BOTH),
}
HARMLESS_STEPS = {
    "other types": (lambda f: rebuilt(f, values=f.values().view(-1).int(), lengths=f.lengths().long()), set()),
    "offsets": (lambda f: rebuilt(rebuilt(f, lengths=None, offsets=f.offsets())), set()),
    "synced": (lambda f: KeyedJaggedTensor.from_offsets_sync(f.keys(), f.values(), f.offsets(), f.weights()), set()),
    "dict": (lambda f: KeyedJaggedTensor.from_jt_dict(f.to_dict()), set()),
    "split": (lambda f: KeyedJaggedTensor.concat(f.split([1, 1])[::-1]).permute([1, 0]), set()),
}
WRITES = {
    "one": lambda f: f["item"].values(),
    "a split": lambda f: f.split([1, 1])[1].values(),
    "data": lambda f: f.values().data,
}


class Stepped(torch.nn.Module):
    """A collection behind each step."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.tables = torch.nn.ModuleDict({name: tables(weighted=True) for name in steps})

    def forward(self, features):
        return {name: self.tables[name](step(features)).values() for name, (step, _) in self.steps.items()}


def computed_tables(path):
    manifest = manifest_of(path)
    computed = {feature.name for feature in manifest.features if feature.computed}
    return {embedding.table for embedding in manifest.embeddings if embedding.feature in computed}


def harmless_example():
    """Most steps change nothing in it, so only the graph can show that they are there."""
    return kjt({name: (np.array([21, 22]), np.array([2]), np.full(2, 0.0625, np.float32)) for name in LIMITS})


def test_steps_before_the_lookup(tmp_path):
    model = Stepped(STEPS)
    coldrow.export(model, tmp_path, harmless_example(), dtype="fp32", fused_params=on_ssd("item"))
    assert computed_tables(tmp_path) == {f"tables.{name}.{own}" for name in STEPS for own in STEPS[name][1]}
    assert_serves(tmp_path, model, LIMITS, weighted=LIMITS)
    assert_serves(tmp_path, model, LIMITS, weighted=LIMITS, longest=0)


def test_features_that_are_only_moved_about_stay_inputs_of_the_graph(tmp_path):
    model = Stepped(HARMLESS_STEPS)
    coldrow.export(model, tmp_path, harmless_example(), dtype="fp32")
    bundle = ModelFolder.at(tmp_path).open()
    assert [item.kind for item in Graph.from_bytes(bundle.read(bundle.manifest.dense.graph), bundle.path).inputs] == [
        "pooled"
    ]
    assert_serves(tmp_path, model, LIMITS, weighted=LIMITS)


@pytest.mark.parametrize("case", WRITES)
def test_a_step_in_place(tmp_path, case):
    model = Around(tables(), lambda collection, features: collection(written(features, WRITES[case])))
    coldrow.export(model, tmp_path, harmless_example(), dtype="fp32")
    assert_serves(tmp_path, model, {"user": 50, "item": 2**40})


def test_requests_still_merge_behind_hashing_and_truncation(tmp_path):
    def head(collection, features):
        hashed = rebuilt(features, values=features.values() % 50)
        user = JaggedTensor.from_dense_lengths(hashed["user"].to_padded_dense(2), hashed["user"].lengths().clamp(max=2))
        item = JaggedTensor(hashed["item"].values(), lengths=hashed["item"].lengths())
        return collection(KeyedJaggedTensor.from_jt_dict({"user": user, "item": item}))

    model = Around(tables(), head)
    coldrow.export(model, tmp_path, harmless_example(), fused_params=on_ssd("item"))
    assert manifest_of(tmp_path).dense.batchable
    assert_serves(tmp_path, quantized(model), ANY_ID)


def test_a_computed_id_that_the_table_lacks_is_named(tmp_path):
    model = quantized(Around(tables(), lambda collection, f: collection(rebuilt(f, values=f.values() * 2))))
    with pytest.raises(coldrow.ExportError, match=r"example_inputs.*'user' takes the ids 0 to 49, not 60"):
        coldrow.export(model, tmp_path, kjt({"user": ([30], [1]), "item": ([1], [1])}))
    coldrow.export(model, tmp_path, kjt({name: (np.ones(1, np.int32), [1]) for name in LIMITS}))
    with coldrow.load(tmp_path) as served:
        for wrong, message in [(30, r"id 60.*'item'"), (2**32, r"'item'.*does not fit in torch.int32")]:
            with pytest.raises(coldrow.InvalidArgumentError, match=message):
                served.predict(None, {"user": ([1], [1]), "item": ([wrong], [1])})


class FromTensors(torch.nn.Module):
    """Takes no features. The second lookup's ids come from the rows of the first."""

    def __init__(self):
        super().__init__()
        self.fields, self.history = tables(), randomized(EmbeddingCollection([sequence_table("history", 50, 4)]))
        self.clusters = bag_collection(table("cluster", 4, 4, pooling=PoolingType.MEAN))

    def forward(self, fields, history):
        ids = fields.t().reshape(-1)
        pooled = self.fields(KeyedJaggedTensor(["user", "item"], ids, lengths=torch.ones_like(ids)))
        lengths = (history > 0).sum(1)
        rows = self.history(KeyedJaggedTensor.from_lengths_sync(["history"], history[history > 0], lengths))["history"]
        clusters = KeyedJaggedTensor(["cluster"], rows.values().argmax(1), lengths=rows.lengths())
        return torch.cat([pooled.values(), self.clusters(clusters).values()], dim=1)


def test_features_built_from_tensors_and_from_another_lookup(tmp_path):
    def inputs(samples, longest):
        random = torch.Generator().manual_seed(samples)
        return [torch.randint(low, 50, (samples, n), generator=random) for low, n in ((0, 2), (-30, longest))]

    model = FromTensors()
    coldrow.export(model, tmp_path, tuple(inputs(3, 5)), dtype="fp32", fused_params=on_ssd("history", "cluster"))
    with coldrow.load(tmp_path) as served:
        for shape in [(1, 5), (9, 7)]:
            assert_same(served(*inputs(*shape)), run(model, *inputs(*shape)))


class Learned(FeatureProcessor):
    def __init__(self):
        super().__init__()
        self.scales = torch.nn.Parameter(torch.rand(3))

    def forward(self, features):
        return JaggedTensor(features.values(), self.scales[features.values() % 3], features.lengths())


class Processed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        processors = {"user": Learned(), "item": PositionWeightedModule(4)}
        self.own = FeatureProcessedEmbeddingBagCollection(tables(weighted=True), processors)
        by_position = PositionWeightedModuleCollection({"item": 4})
        self.hashed = FeatureProcessedEmbeddingBagCollection(tables(weighted=True), by_position)
        self.before, self.after = PositionWeightedProcessor({"user": 4, "item": 4}), tables(weighted=True)
        for name, weight in self.named_parameters():
            if "position" in name:
                weight.data.uniform_(0.5, 2)

    def forward(self, f):
        parts = self.own(f), self.hashed(rebuilt(f, values=f.values() * 7 % 50)), self.after(self.before(f))
        return torch.cat([part.values() for part in parts], dim=1)


def test_feature_processors_from_a_checkpoint(tmp_path):
    trained = Processed()
    torch.save(trained.state_dict(), tmp_path / "saved")
    example = kjt(bags(limits=LIMITS))
    coldrow.export(Processed().to("meta"), tmp_path / "model", example, dtype="fp32", checkpoint=tmp_path / "saved")
    assert_serves(tmp_path / "model", trained, LIMITS)


def deduplicated(samples):
    """The samples have two users between them."""
    parts = bags(2, {"user": 50}, seed=samples) | bags(samples, {"item": 50})
    values, lengths = (torch.from_numpy(np.concatenate(part)) for part in zip(*parts.values(), strict=True))
    inverse = (list(parts), torch.stack([torch.arange(samples) % 2, torch.arange(samples)]))
    strides = [[2], [samples]]
    return KeyedJaggedTensor(
        list(parts), values, lengths=lengths, stride_per_key_per_rank=strides, inverse_indices=inverse
    )


def test_a_variable_batch(tmp_path):
    def head(collection, f):
        layout = {"stride_per_key_per_rank": f.stride_per_key_per_rank(), "inverse_indices": f.inverse_indices()}
        return collection(f).values() + collection(rebuilt(f, values=f.values() // 2, **layout)).values()

    model = Around(tables(), head)
    coldrow.export(model, tmp_path, deduplicated(5), dtype="fp32")
    with coldrow.load(tmp_path) as served:
        assert_same(served(deduplicated(8)), run(model, deduplicated(8)))


def test_a_variable_batch_that_the_model_builds_is_refused(tmp_path):
    def head(collection, f):
        return collection(with_item(f, lambda item: JaggedTensor(item.values(), lengths=item.lengths().sum()[None])))

    with pytest.raises(coldrow.ExportError, match=r"builds a variable-batch.*a bag for each sample"):
        coldrow.export(Around(tables(), head), tmp_path, kjt(bags()))
