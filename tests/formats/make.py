"""Writes today's formats into a new folder: `python -m tests.formats.make tests/formats/NAME`.

Run it when a format changes, and keep the older folders as they are. The answers come from TorchRec.
"""

import copy
import dataclasses
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torchrec.modules.embedding_configs import CountBasedEvictionPolicy

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.parts import part_of
from coldrow.clients.admin import AdminClient
from coldrow.process import ServerProcess
from tests.export import test_modules as modules
from tests.export.models import Around
from tests.support import reference
from tests.support.bundles import torchrec_answer, weights

SAMPLES = 8
IDS = np.array([0, -1, 2**63 - 1, -(2**63), *np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 196)])


class Scorer(torch.nn.Module):
    """With the triangle of DLRM, a constant, and tensors that it makes."""

    def __init__(self):
        super().__init__()
        self.bottom, self.top = torch.nn.Linear(3, 8), torch.nn.Linear(15 + 4, 1)
        self.register_buffer("triangle", torch.triu_indices(6, 6, 1))

    def forward(self, dense, embeddings):
        rows, lengths = embeddings["history"]
        owners = torch.repeat_interleave(torch.arange(lengths.shape[0]), lengths, output_size=rows.shape[0])
        history = torch.zeros(dense.shape[0], 8).index_add(0, owners, rows.tanh())
        parts = [self.bottom(dense).relu(), history, embeddings["user"][:, :8], embeddings["item"]]
        stacked = torch.stack([*parts, embeddings["shop"], embeddings["brand"]], dim=1)
        pairs = torch.bmm(stacked, stacked.transpose(1, 2))[:, self.triangle[0], self.triangle[1]]
        return self.top(torch.cat([pairs, embeddings["tags"].clamp(max=float("inf"))], dim=1)).squeeze(1)


class Shop:
    """A model with every row type, storage, pooling and kind of shard, and the rows that it should have."""

    def __init__(self):
        policy = CountBasedEvictionPolicy(eviction_threshold=1)
        self.tables = [
            coldrow.Table("user", weights(1200, 28, 1)),
            coldrow.Table("item", weights(200, 8, 2), ids=IDS, sharding=("row_wise", 2), eviction=policy),
            coldrow.Table("shop", weights(40, 8, 3), pooling="mean", dtype="fp16", sharding=("column_wise", 2)),
            coldrow.Table("brand", weights(30, 8, 4), dtype="int2", storage="cuda"),
            coldrow.Table("tags", weights(20, 4, 5), dtype="int4", storage="cpu", weighted=True),
            coldrow.Table(
                "history", weights(50, 8, 6), None, "none", "fp32", None, ["ssd", "cpu"], sharding=("row_wise", 2)
            ),
        ]
        self.rows = {
            t.name: dict(zip(range(len(t.weights)) if t.ids is None else t.ids.tolist(), t.weights, strict=True))
            for t in self.tables
        }
        self.random, self.scorer = np.random.default_rng(1), Scorer()
        self.dense = weights(SAMPLES, 3)
        limits = {table.name: len(table.weights) for table in self.tables}
        self.sparse = reference.random_bags(self.random, limits, SAMPLES, longest=6, weighted=["tags"])
        ids, lengths = self.sparse["item"]
        self.sparse["item"] = (np.concatenate([IDS[:4], [7, 8], IDS[ids[6:]]]), lengths)  # 7 and 8 are unknown.

    def export(self, path, **options):
        tables = [self._today(table) for table in self.tables]
        return coldrow.export_tables(path, tables, dense=self.scorer, example_dense=self.dense, **options)

    def change(self, name, places):
        """New rows for the ids at those places of the request."""
        ids = np.unique(self.sparse[name][0][places])
        rows = self.random.normal(size=(len(ids), len(next(iter(self.rows[name].values()))))).astype(np.float32)
        self.rows[name].update(zip(ids.tolist(), rows, strict=True))
        return ids, rows

    def delete(self, name, place):
        key = int(self.sparse[name][0][place])
        del self.rows[name][key]
        return [key]

    def case(self, version):
        lookup = {}
        for table in self.tables:
            ids, *rest = self.sparse[table.name]
            zeros = np.zeros(table.weights.shape[1], np.float32)
            rows = np.array([self.rows[table.name].get(key, zeros) for key in ids.tolist()])
            lookup[table.name] = torchrec_answer(dataclasses.replace(table, weights=rows), (np.arange(len(ids)), *rest))
        embedded = {name: torch.tensor(array) for name, array in lookup.items()}
        embedded["history"] = (embedded["history"], torch.tensor(self.sparse["history"][1]))
        predict = {"default": reference.run(self.scorer, torch.tensor(self.dense), embedded)}
        request = {"model": "shop", "version": version, "dense": self.dense, "sparse": self.sparse}
        return request | {"lookup": lookup, "predict": predict}

    def _today(self, table):
        rows = self.rows[table.name]
        ids = None if table.ids is None else np.array(list(rows))
        return dataclasses.replace(table, weights=np.array(list(rows.values())), ids=ids)


class Remapped(torch.nn.Module):
    """Position weights, each kind of remapping, and a graph that reads a feature's ids."""

    def __init__(self, parts):
        super().__init__()
        self.placed, self.sorted, self.hashed, self.pruned = parts

    def forward(self, features):
        pooled = [self.placed(features).values(), self.hashed(features)[0].values(), self.pruned(features).values()]
        ids = features["rare"]
        return {
            "pooled": torch.cat(pooled, dim=1),
            "padded": self.sorted(features)[0]["seen"].to_padded_dense(3).sum(dim=1),
            "ids": torch.ops.fbgemm.jagged_2d_to_dense(ids.values().float()[:, None], ids.offsets(), 2).flatten(1),
        }


def export_remapped(path):
    random, known = np.random.default_rng(2), IDS[4:40]

    def managed(remap, feature, pooled):
        config = reference.table(feature, modules.SLOTS, 8) if pooled else modules.sequence_table(feature, 64, 8)
        collisions = modules.ManagedCollisionCollection({feature: remap}, [config])
        if pooled:
            return modules.ManagedCollisionEmbeddingBagCollection(reference.bag_collection(config), collisions)
        collection = reference.randomized(modules.EmbeddingCollection([config]))
        return modules.ManagedCollisionEmbeddingCollection(collection, collisions)

    placed = modules.position_weighted("collection")
    in_order, hashed = managed(modules.mch(known), "seen", False), managed(modules.hash_zch(known), "raw", True)
    pruned = reference.bag_collection(reference.table("rare", 100, 8, num_embeddings_post_pruning=10))
    remapping = random.integers(-1, 10, 100)
    sparse = reference.random_bags(random, {"user": 50, "item": 31, "rare": 100, "seen": 60, "raw": 60}, SAMPLES)
    sparse |= {name: (IDS[sparse[name][0]], sparse[name][1]) for name in ("seen", "raw")}
    model = Remapped([placed, in_order, hashed, pruned])
    options = {"fused_params": reference.on_ssd("user", "raw"), "index_remapping": {"rare": remapping}}
    coldrow.export(model, path, reference.kjt(sparse), **options)

    pruned = reference.quantized(modules.set_pruning_data(Around(copy.deepcopy(pruned)), {"rare": 10})).collection
    pruned._emb_modules[0].set_index_remappings([torch.tensor(remapping, dtype=torch.int32)])
    narrow = reference.kjt({"rare": (sparse["rare"][0].astype(np.int32), sparse["rare"][1])})
    managed_twins = [modules.quantize_managed(Around(collection)).collection for collection in (in_order, hashed)]
    twin = Remapped([reference.quantized(placed), *managed_twins, lambda _: pruned(narrow)])
    predict = reference.run(twin, reference.kjt(sparse))
    return {"model": "remapped", "version": 1, "dense": None, "sparse": sparse, "predict": predict}


def export_items(path):
    """Without a dense part, and with a virtual table in DRAM."""
    table = coldrow.Table("item", weights(200, 4, 7), ids=IDS, storage="cpu")
    coldrow.export_tables(path, [table])
    places, lengths = np.arange(0, 200, 25), np.ones(SAMPLES, int)
    lookup = {"item": torchrec_answer(table, (places, lengths))}
    return {"model": "items", "version": 1, "dense": None, "sparse": {"item": (IDS[places], lengths)}, "lookup": lookup}


def lay_out(path, shop):
    """From a trace that reads the request's users together, and the others in groups of their own."""
    first = np.unique(shop.sparse["user"][0])[:12]
    order = np.concatenate([first, shop.random.permutation(np.setdiff1d(np.arange(1200), first))]).reshape(-1, 12)
    with tempfile.NamedTemporaryFile("w") as trace:
        print("user", *(" ".join(map(str, bag)) for bag in shop.random.choice(order[:60], 2000)), sep="\n", file=trace)
        trace.flush()
        made = coldrow.lay_out(path, trace.name, batch=1, cache_size=8192)
    assert made.tables["user"].rows and made.seeded_rows
    return int(made.path.name)


def run_server(folder, shop, version):
    """Leaves a compacted base, a snapshot between two later batches, one that was discarded, and a hot set."""
    cases = {}
    with (
        ServerProcess(folder / "models/shop", state_dir=folder / "state", update_index_size="1MiB") as server,
        AdminClient(server.target) as client,
    ):

        def case():
            return shop.case(version) | {"update_sequence": client.lookup(shop.sparse).update_sequence}

        for step in (1, 2, 3):
            rows = {name: shop.change(name, [step, step + 3]) for name in ("user", "item", "shop", "history")}
            deletes = {name: shop.delete(name, -step) for name in ("user", "item")}
            last = client.update(rows, deletes=deletes, publisher="trainer", sequence=step).update_sequence
            if step == 1:
                client.compact("shop")
            if step == 2:
                client.create_snapshot("shop", "kept")
                cases["snapshot"] = case()
        client.update(deletes={"shop": shop.sparse["shop"][0]})
        client.discard_updates("shop", last)
        cases["state"] = case()
    return cases


def make(folder):
    torch.manual_seed(0)
    models, shop = folder / "models", Shop()
    models.mkdir(parents=True)
    cases = {"remapped": export_remapped(models / "remapped"), "tables": export_items(models / "items")}
    shop.export(models / "shop")
    cases["whole"] = shop.case(1)

    changed = {
        "shop": shop.change("shop", [0, 3])[0],
        "item": [*shop.change("item", [0, 4])[0], *shop.delete("item", 6)],
    }
    shop.export(models / "shop", base=1, changed=changed)
    cases["delta"] = shop.case(2)

    cases["layout"] = shop.case(lay_out(models / "shop", shop))

    coldrow.plan(models / "shop", memory="4GiB", cache_size="3MiB", storage={"tags": "ssd"}).save(folder / "plan.json")
    cases |= run_server(folder, shop, cases["layout"]["version"])

    newest = ModelFolder.at(models / "shop").open().manifest
    cases["layout"]["digests of parts"] = [part_of(newest, shard, 3).digest() for shard in range(3)]

    lines = [f"{json.dumps(name)}: {json.dumps(case, default=_listed)}" for name, case in cases.items()]
    (folder / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _listed(array):
    array = np.asarray(array)
    return (array.astype(float).round(6) if array.dtype.kind == "f" else array).tolist()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch))
        # No start needs the overlays or the reserve, and RocksDB's LOG is a diary that names the host.
        shutil.copytree(scratch, sys.argv[1], ignore=shutil.ignore_patterns("overlays", "reserve", "LOG*"))
