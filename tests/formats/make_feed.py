"""Writes a plain model with a catalog, and all that a rollout of it leaves behind:
`python -m tests.formats.make_feed tests/formats/NAME`.

That is a delta version, a plan, and a state folder with a split, runs, live items and a snapshot. A shard server's
state folder comes with it. Run it when any of these formats changes, and keep the older folders as they are.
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

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.clients.admin import AdminClient
from coldrow.process import ServerProcess
from tests.support.servers import singles
from tests.support.updates import InProcess

DIM, ROWS = 4, 60
USER = {"user": [1234], "hour": [7]}


class Feed(nn.Module):
    """With a hashed id, whole numbers that are no ids, flat weighted bags, and arguments that a call may leave out."""

    def __init__(self):
        super().__init__()
        self.user, self.words = nn.Embedding(ROWS, DIM), nn.EmbeddingBag(ROWS, DIM, mode="sum")
        self.top = nn.Linear(2 * DIM + 1, 1)

    def forward(self, user, hour, words, offsets, weights, label=None, scale=1.0):
        parts = [self.user(user % ROWS), self.words(words, offsets, weights), hour[:, None] / 24]
        return scale * self.top(torch.cat(parts, 1)).squeeze(1)


class World:
    def __init__(self):
        torch.manual_seed(0)
        self.model, self.random, self.items = Feed().eval(), np.random.default_rng(0), {}
        self.add(range(20))

    def add(self, ids):
        for item in ids:
            words = self.random.integers(ROWS, size=self.random.integers(1, 6))
            self.items[item] = words, self.random.random(len(words)).astype(np.float32)
        return self.catalog(ids)

    def bags(self, ids):
        return coldrow.bags(*zip(*(self.items[item] for item in ids), strict=True))

    def catalog(self, ids):
        return coldrow.Catalog(list(ids), {"words": self.bags(ids)})

    def call(self):
        values, lengths, weights = self.bags(self.items)
        user = (np.repeat(value, len(lengths)) for value in USER.values())
        return tuple(map(torch.tensor, (*user, values, lengths.cumsum() - lengths, weights)))

    def train(self):
        ids, rows = self.random.choice(ROWS, 8, replace=False), self.random.normal(size=(8, DIM)).astype(np.float32)
        self.model.words.weight.data[ids] = torch.tensor(rows)
        return ids, rows

    def export(self, path, **options):
        options |= {"dtype": "fp32", "storage": {"*": "ssd"}, "merge": False, "catalog": self.catalog(self.items)}
        return coldrow.export(self.model, path, (*self.call(), torch.zeros(len(self.items)), 1.0), **options)

    def case(self):
        scores = self.model(*self.call()).detach().double().round(decimals=6)
        return {"user": USER, "candidates": list(self.items), "scores": scores.tolist()}


def shard_of(model, folder):
    """The second of two shard servers."""
    origin = dataclasses.replace(ModelFolder.at(model), part=(1, 2)).open()
    return contextlib.closing(InProcess(folder, origin, update_index_size="64KiB"))


def held_rows(served):
    """A shard server answers for its own rows alone, so this reference is the writing release's."""
    features = [feature.name for feature in served.base.manifest.features]
    return {name: rows.tolist() for name, rows in served.lookup(dict.fromkeys(features, singles(range(9)))).items()}


def make(folder, scratch):
    world, model = World(), folder / "models/feed"
    world.export(model)
    world.export(model, base=1, changed={"words": world.train()[0]})
    cases = {"delta": world.case()}
    coldrow.plan(model, "4GiB", cache_size="3MiB", storage={"user": "cpu"}, updates=True).save(
        folder / "feed-plan.json"
    )

    settings = {"state_dir": scratch / "feed-state", "update_index_size": "1MiB"}
    with ServerProcess(model, **settings) as server, AdminClient(server.target) as client:
        for step in range(3):
            del world.items[step]
            client.update({"words": world.train()}, items=world.add([10 + step, 100 + step]), deleted_items=[step])
            if step == 0:
                client.compact("feed")
            if step == 1:
                client.create_snapshot("feed", "kept")
                cases["snapshot"] = world.case()
        client.split("feed", {1: 25, 2: 75})
        server.process.kill()
    cases["state"] = world.case()

    policy = {"kind": "feature_score", "training_id_keep_count": 50, "training_id_eviction_trigger_count": 90}
    rows, halves = world.random.normal(size=(9, DIM)), ("row_wise", 2)
    tables = [coldrow.Table("rows", rows, sharding=halves)]
    tables += [coldrow.Table("ids", rows, ids=range(9), sharding=halves, eviction=policy | {"eviction_ttl_mins": 60})]
    with shard_of(coldrow.export_tables(folder / "models/halves", tables).parent, scratch) as served:
        served.update(dict.fromkeys(("rows", "ids"), (range(8), -rows[:8])))
        served.flush()
        served.update({}, dict.fromkeys(("rows", "ids"), (2, 3, 6)))
        cases["shard"] = held_rows(served)

    passing = shutil.ignore_patterns("overlays", "reserve", "lock", "LOCK", "LOG*")
    shutil.copytree(scratch / "feed-state", folder / "feed-state", ignore=passing)
    shutil.copytree(scratch / "state", folder / "shard-state", ignore=passing)
    (folder / "feed.json").write_text(json.dumps(cases) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(sys.argv[1]), Path(scratch))
