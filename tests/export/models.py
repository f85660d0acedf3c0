"""Small models, and a comparison of a bundle with its model."""

import numpy as np
import torch
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor, PoolingType
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host
from coldrow.models.loader import Loader
from tests.support.reference import assert_close, bag_collection, kjt, random_bags, run, table

LIMITS = {"user": 50, "item": 31}


def bags(samples=5, limits=LIMITS, seed=0, **options):
    return random_bags(np.random.default_rng(seed), limits, samples, **options)


def two_tables(**options):
    return bag_collection(table("user", 50, 8), table("item", 31, 8, pooling=PoolingType.MEAN), **options)


def sequence_table(name, rows, dim, features=None):
    return EmbeddingConfig(name=name, num_embeddings=rows, embedding_dim=dim, feature_names=features or [name])


class Around(torch.nn.Module):
    """A collection, and a function `head(collection, features)` for a forward."""

    def __init__(self, collection, head=lambda collection, features: collection(features)):
        super().__init__()
        self.collection = collection
        self.head = head

    def forward(self, features):
        return self.head(self.collection, features)


class Scorer(torch.nn.Module):
    def __init__(self, tables=None):
        super().__init__()
        torch.manual_seed(0)
        self.tables = two_tables() if tables is None else tables
        self.top = torch.nn.Linear(16, 2)

    def forward(self, features):
        pooled = self.tables(features)
        return self.top(torch.cat([pooled["user"], pooled["item"]], dim=1))


def chained(tables, features):
    """The rows of the first lookup choose the ids of the second."""
    ids = tables(features)["item"].argmax(1).repeat(2) * 3 + 1
    return tables(KeyedJaggedTensor(["user", "item"], ids, lengths=torch.ones_like(ids))).values()


TRAINED_LIMITS = {"rows": 41, "columns": 20, "whole": 9, "copied": 7, "tiny": 1, "placed": 30, "raw": 12}


class Trained(torch.nn.Module):
    """One table for each way of sharding, with position weights and managed collisions."""

    def __init__(self, device="meta"):
        super().__init__()
        device = torch.device(device)
        configs = [table(name, TRAINED_LIMITS[name], 8) for name in ("columns", "whole", "copied")]
        self.tiny = EmbeddingBagCollection([table("tiny", 1, 8)], device=device)
        self.bags = EmbeddingBagCollection([*configs, table("rows", 41, 8, pooling=PoolingType.MEAN)], device=device)
        self.placed = FeatureProcessedEmbeddingBagCollection(
            EmbeddingBagCollection([table("placed", 30, 8)], is_weighted=True, device=device),
            PositionWeightedModuleCollection({"placed": 4}, device=device),
        )
        raw = [sequence_table("raw", 32, 8)]
        remap = MCHManagedCollisionModule(32, device, LFU_EvictionPolicy(), eviction_interval=1, input_hash_size=12)
        self.raw = ManagedCollisionEmbeddingCollection(
            EmbeddingCollection(raw, device=device), ManagedCollisionCollection({"raw": remap}, raw)
        )
        self.top = torch.nn.Linear(56, 1, device=device)

    def forward(self, features):
        pooled = self.bags(features)
        parts = [pooled[name] for name in ("rows", "columns", "whole", "copied")]
        parts.append(self.tiny(features)["tiny"].detach())  # FBGEMM's CPU kernels cannot train an empty shard.
        history = self.raw(features)[0]["raw"].to_padded_dense(4).sum(dim=1)
        return self.top(torch.cat([*parts, self.placed(features)["placed"], history], dim=1))


def build_trained():
    return Trained(), kjt(bags(limits=TRAINED_LIMITS))


def manifest_of(path):
    return ModelFolder.at(path).open().manifest


def opened_as_a_server(bundle):
    """With the warm-up, but without a process."""
    return Loader(Host(RowStore(1 << 20)), 0, None, lambda: False, None).open(bundle)


def shards_of(path):
    return {
        t.name: [(s.first_row, s.rows, s.first_column, s.columns, s.storage) for s in t.shards]
        for t in manifest_of(path).tables
    }


def assert_serves(path, reference, limits=LIMITS, **options):
    """For a model that takes only features, on batches that export has not seen."""
    with coldrow.load(path, cache_size="1MiB") as served:
        for samples in (1, 23):
            sparse = bags(samples, limits, seed=samples, **options)
            assert_same(served.predict(None, sparse), run(reference, kjt(sparse)))


def assert_same(answer, expected):
    expected = expected.to_dict() if hasattr(expected, "to_dict") else expected
    expected = expected if isinstance(expected, dict) else {"default": expected}
    assert set(answer) == set(expected)
    for name, tensor in expected.items():
        assert_close(answer[name], tensor)
