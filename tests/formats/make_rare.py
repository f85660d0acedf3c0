"""Writes the manifest's fields and the log's entries that the other files lack:
`python -m tests.formats.make_rare tests/formats/NAME`.

Run it when the manifest's or the update log's format changes, and keep the older folders as they are. The answers come
from the models themselves, and for the evictions from the policies' rules.
"""

import contextlib
import dataclasses
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.clients.updates import update_request
from coldrow.models.rows_by_id import resolve_ids
from coldrow.updates.batch import Batch
from tests.export import test_modules as modules
from tests.support.reference import bag_collection, kjt, random_bags, run, table
from tests.support.servers import singles
from tests.support.updates import InProcess

DIM, ROWS, SAMPLES = 4, 20, 6
OPTIONS = {"dtype": "fp32", "storage": {"*": "ssd"}}
NUMBERS = {
    "float16": [-0.5, 1.25],
    "float64": [-0.1, 2.3],
    "int8": [-128, 127],
    "int16": [-300, 300],
    "int32": [-70000, 70000],
    "uint8": [0, 255],
    "bool": [False, True],
}


def keep_state(scratch, path):
    shutil.copytree(scratch / "state", path, ignore=shutil.ignore_patterns("overlays", "LO[CG]*"))


class Histories(nn.Module):
    """It needs bags of 1 to 3 ids, two features of the same lengths, and two samples or more."""

    def forward(self, dense, embeddings):
        (seen, lengths), (brands, _) = embeddings["seen"], embeddings["brands"]
        offsets = functional.pad(lengths.cumsum(0), (1, 0))
        padded = torch.ops.fbgemm.jagged_to_padded_dense(seen * brands, [offsets], [3])
        owners = torch.repeat_interleave(torch.arange(lengths.shape[0]), lengths, output_size=seen.shape[0])
        terms = padded[torch.arange(3) < lengths[:, None]] * seen
        sums = terms.new_zeros(lengths.shape[0], DIM).index_add(0, owners, terms)
        return sums + seen[lengths.cumsum(0) - 1] + dense.t().squeeze().t()


def histories(path, random):
    rows, dense = (random.normal(size=(count, DIM)).astype(np.float32) for count in (ROWS, SAMPLES))
    lengths = np.resize([1, 3, 2], SAMPLES)
    sparse = {name: (random.integers(ROWS, size=lengths.sum()), lengths) for name in ("seen", "brands")}
    tables = [coldrow.Table("item", rows, list(sparse), "none", "fp32")]
    coldrow.export_tables(path, tables, dense=Histories(), example_dense=dense)
    embedded = {name: (torch.tensor(rows[ids]), torch.tensor(lengths)) for name, (ids, _) in sparse.items()}
    return {"dense": dense, "sparse": sparse, "predict": {"default": run(Histories(), torch.tensor(dense), embedded)}}


class Squeezed(nn.Module):
    """It drops the axis of a history whenever that has one id."""

    def __init__(self):
        super().__init__()
        self.seen = nn.Embedding(ROWS, DIM)

    def forward(self, seen):
        return self.seen(seen).squeeze(1).sum(1)


def squeezed(path, random):
    model, seen = Squeezed().eval(), torch.tensor(random.integers(ROWS, size=(SAMPLES, 3)))
    coldrow.export(model, path, (seen,), **OPTIONS)
    return {"dense": {"seen": seen}, "sparse": {}, "predict": {"default": run(model, seen)}}


class Typed(nn.Module):
    """Its items have numbers of every type, an unpooled id, and bags that edges and lengths cut."""

    def __init__(self):
        super().__init__()
        self.seen, self.brand = nn.Embedding(ROWS, DIM), nn.Embedding(ROWS, DIM)
        self.words = nn.EmbeddingBag(ROWS, DIM, mode="sum", include_last_offset=True)
        self.tags = nn.EmbeddingBag(ROWS, DIM, mode="mean")

    def forward(self, seen, brand, words, edges, tags, lengths, numbers):
        rows = self.brand(brand) + self.words(words, edges) + self.tags(tags, lengths.cumsum(0) - lengths)
        scaled = sum(numbers[name].float() / max(values) for name, values in NUMBERS.items())
        return rows.sum(1) * self.seen(seen).sum((1, 2)) + scaled


def typed(path, random):
    model, lengths = Typed().eval(), {"words": [2, 0, 1, 4, 3, 1], "tags": [3, 1, 0, 2, 4, 4]}
    bags = {name: (random.integers(ROWS, size=sum(each)), np.array(each)) for name, each in lengths.items()}
    user = {"seen": random.integers(ROWS, size=(1, 3))}
    numbers = {name: random.permutation(np.resize(values, SAMPLES)).astype(name) for name, values in NUMBERS.items()}
    brand, (words, counts) = random.integers(ROWS, size=SAMPLES), bags["words"]
    arrays = (user["seen"].repeat(SAMPLES, 0), brand, words, np.append(0, counts.cumsum()), *bags["tags"])
    call = (*map(torch.tensor, arrays), {name: torch.tensor(array) for name, array in numbers.items()})
    catalog = coldrow.Catalog(range(SAMPLES), bags, {"brand": brand} | numbers)
    coldrow.export(model, path, call, catalog=catalog, **OPTIONS)
    return {"dense": user, "sparse": {}, "rank": run(model, *call)}


class Weighted(nn.Module):
    """Its items have a feature with weights of its own, and one with weights by position."""

    def __init__(self):
        super().__init__()
        self.user, self.tags = (bag_collection(table(name, ROWS, DIM), weighted=True) for name in ("user", "tags"))
        positions, words = PositionWeightedModuleCollection({"words": 5}), table("words", ROWS, DIM)
        positions.position_weights["words"].data.uniform_(0.5, 2)
        self.words = FeatureProcessedEmbeddingBagCollection(bag_collection(words, weighted=True, seed=1), positions)

    def forward(self, features):
        return (self.user(features)["user"] * (self.tags(features)["tags"] + self.words(features)["words"])).sum(1)


def weighted(path, random):
    model, names = Weighted().eval(), ("tags", "words")
    user = (np.array([3, 7]), np.array([2]), np.float32([0.5, 2]))
    bags = random_bags(random, dict.fromkeys(names, ROWS), SAMPLES, weighted=names)
    features = kjt({"user": tuple(np.tile(part, SAMPLES) for part in user)} | bags)
    coldrow.export(model, path, features, catalog=coldrow.Catalog(range(SAMPLES), bags), **OPTIONS)
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.closing(InProcess(Path(scratch), ModelFolder.at(path).open())) as served:
            served.update({}, items=coldrow.Catalog(range(SAMPLES, 2 * SAMPLES), bags))  # Each item's twin.
        keep_state(Path(scratch), path.with_name("weighted-state"))
    return {"dense": None, "sparse": {"user": user}, "rank": run(model, features)}


class Timed(nn.Module):
    """It hashes a feature's ids itself, and has a dense input with a value for each of them."""

    def __init__(self):
        super().__init__()
        self.seen = nn.EmbeddingBag(ROWS, DIM, mode="sum", include_last_offset=True)

    def forward(self, ages, features):
        seen = features["seen"]
        return self.seen(seen.values() % ROWS, seen.offsets().long(), ages).sum(1)


def timed(path, random):
    model, lengths = Timed().eval(), np.resize([1, 3, 0, 2], SAMPLES)
    sparse = {"seen": (random.integers(1000, size=lengths.sum()), lengths)}
    call = torch.rand(lengths.sum()), kjt(sparse)
    coldrow.export(model, path, call, **OPTIONS)
    return {"dense": {"ages": call[0]}, "sparse": sparse, "predict": {"default": run(model, *call)}}


def divided(path, _):
    """TorchRec's hash ZCH, with buckets that are ranges of ids. Half of the request's ids are known to it."""
    known, request = modules.raw_ids(bounded=True)
    remap = modules.hash_zch(known, input_hash_size=10**12, inference_dispatch_div_train_world_size=True)
    model, ids = modules.managed(remap), request["a"][0]
    sparse = {"a": singles(ids[:SAMPLES]), "b": singles(ids[-2 * SAMPLES :: 2])}
    coldrow.export(model, path, kjt(sparse))
    answer = run(modules.quantize_managed(model), kjt(sparse)).to_dict()
    return {"dense": None, "sparse": sparse, "predict": answer}


def shard_of(model, folder):
    origin = dataclasses.replace(ModelFolder.at(model), part=(0, 1)).open()
    return contextlib.closing(InProcess(folder, origin, update_index_size="64KiB"))


def update_a_shard_by_id(model, scratch):
    """The model is that of make_id_maps.py, whose newest version has the id 0 in row 3."""
    request = update_request("", {"raw": ([0], np.full((1, DIM), 7))}, None, None, None, by_id=True)
    with contextlib.closing(InProcess(scratch / "front", ModelFolder.at(model).open())) as front:
        resolve_ids(request, front.loaded)
    with shard_of(model, scratch / "shard") as shard:
        shard.model.commit(shard.loaded.digest, request)
        shard.flush()


def log_evictions(path, scratch):
    """The log has a discard, an eviction that a base contains, and one that is owed. Returns each first column."""
    hour, ids = 3600, range(4)
    now = 1000 * hour
    policies = {
        "l2_norm": {"eviction_threshold": 5},
        "count": {"eviction_threshold": 4, "decay_rate": 0.5},
        "timestamp": {"eviction_ttl_mins": 90},
        "count_and_timestamp": {"eviction_threshold": 4, "decay_rate": 0.5, "eviction_ttl_mins": 90},
    }
    rows = np.float32([[value] * DIM for value in (1, 2, 3, 4)])
    columns = {
        "ids": ids,
        "dtype": "fp32",
        "scores": [7, 8, 7, 8],
        "timestamps": [now - 2 * hour] * 2 + [now - hour] * 2,
    }
    tables = [coldrow.Table(kind, rows, eviction=rule | {"kind": kind}, **columns) for kind, rule in policies.items()]
    origin = ModelFolder.at(coldrow.export_tables(path, tables)).open()
    with contextlib.closing(InProcess(scratch, origin, update_index_size="64KiB")) as served:
        served.model.open(origin)
        served.model.take(Batch(1, now, [], evict=["l2_norm"]))
        served.flush()
        served.model.trim(0)
        kept = served.update({"l2_norm": ([0], rows[:1] / 2)})
        last = served.update({"count": ([1], -rows[:1])})
        served.model.take(Batch(last + 1, now, [], discard_after=kept))
        served.model.take(Batch(last + 2, now, [], evict=list(policies)[1:]))
    return {
        "l2_norm": [0.5, 0, 3, 4],
        "count": [0, 2, 0, 4],
        "timestamp": [0, 0, 3, 4],
        "count_and_timestamp": [0, 2, 3, 4],
    }


def make(folder, scratch):
    torch.manual_seed(0)
    random, folder, cases = np.random.default_rng(0), folder / "rare", {}
    for export in (histories, squeezed, typed, weighted, timed, divided):
        case = export(path := folder / export.__name__, random)
        cases[path.name] = case | {"digest": ModelFolder.at(path).open().manifest.digest()}
    update_a_shard_by_id(folder.parent / "models/mapped", scratch)
    evicted = log_evictions(folder / "evicting", scratch / "evicting")
    for name in ("shard", "evicting"):
        keep_state(scratch / name, folder / f"{name}-state")
    for name, content in (("answers", cases), ("evicted", evicted)):
        (folder / f"{name}.json").write_text(json.dumps(content, default=lambda array: array.tolist()) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(sys.argv[1]), Path(scratch))
