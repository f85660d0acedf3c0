"""What users do without a server: export, plan, lay out, load, and read snapshots."""

import json
import pickle

import moved  # noqa: F401
import numpy as np
import torch
from outcomes import keys_of, outcome
from torchrec.models.dlrm import DLRM

import coldrow
from tests import reference
from tests.export.models import LIMITS, bags, two_tables
from tests.formats import make


class Timed(torch.nn.Module):
    """Beside its collection, it has small tables of PyTorch's own."""

    def __init__(self):
        super().__init__()
        self.dlrm, self.hours = DLRM(two_tables(), 3, [8], [8, 1]), torch.nn.Embedding(24, 3)

    def forward(self, dense, hour, features):
        return self.dlrm(dense + self.hours(hour), features)


def timed():
    torch.manual_seed(0)
    return Timed().eval(), {"dense": torch.rand(5, 3), "hour": torch.randint(24, [5])}, bags(5, LIMITS)


def train(shop):
    """Returns the ids that have changed."""
    items = [*shop.change("item", [0])[0], *shop.delete("item", 6)]
    return {"item": items, "shop": shop.change("shop", [0, 3])[0], "user": shop.change("user", [1, 2])[0]}


def write_models(folder):
    """The shop's versions are a whole one, a delta and a layout. Returns the arguments of a call to each model."""
    torch.manual_seed(0)
    models, shop = folder / "models", make.Shop()
    models.mkdir(parents=True)
    cases = {"remapped": make.export_remapped(models / "remapped"), "items": make.export_items(models / "items")}
    calls = {name: (case["dense"], case["sparse"]) for name, case in cases.items()}
    shop.export(models / "shop")
    shop.export(models / "shop", base=1, changed=train(shop))
    make.lay_out(models / "shop", shop)
    plan = coldrow.plan(models / "shop", memory="4GiB", cache_size="3MiB", storage={"tags": "ssd"}, updates=True)
    plan.save(folder / "plan.json")

    model, dense, sparse = timed()
    example = (*dense.values(), reference.kjt(sparse))
    coldrow.export(model, models / "timed", example, fused_params=reference.on_ssd("user"))
    coldrow.plan(model, memory="4GiB", storage={"item": "ssd"}).save(folder / "export-plan.json")
    return calls | {"shop": (shop.dense, shop.sparse), "timed": (dense, sparse)}


def read_models(folder, calls):
    found = {"plan": keys_of(json.loads((folder / "plan.json").read_text()))}
    found["export plan"] = set(json.loads((folder / "export-plan.json").read_text())["tables"])
    for name, (dense, sparse) in calls.items():
        for version in sorted((folder / "models" / name).glob("[0-9]*")):
            with coldrow.load(version, "1MiB") as model:
                answers = [outcome(model.predict, dense, sparse) for _ in range(2)], outcome(model.lookup, sparse)
                found[name, version.name] = answers, keys_of(model.stats())
    return found


def export_on_top(folder, calls):
    """A trainer goes on from the versions and the plan that are there."""
    model, dense, sparse = timed()
    example, changed = (*dense.values(), reference.kjt(sparse)), sparse["user"][0][:3]
    model.dlrm.sparse_arch.embedding_bag_collection.embedding_bags["user"].weight.data[changed] += 1
    model.hours.weight.data += 1
    coldrow.export(model, folder / "models/timed", example, base=1, changed={"user": changed})
    coldrow.export(model, folder / "models/timed", example, plan=folder / "export-plan.json")
    for base in (2, 3):
        torch.manual_seed(0)
        train(shop := make.Shop())
        changed = {name: shop.change(name, [1, 5])[0] for name in ("user", "item", "shop", "history")}
        shop.export(folder / "models/shop", base=base, changed=changed)
    return read_models(folder, calls)


def from_nothing(folder):
    return export_on_top(folder, write_models(folder))


def pickle_handles(path):
    return pickle.dumps(dict(coldrow.open_snapshot(path).tables))


def read_snapshot(path, pickled):
    snapshot = coldrow.open_snapshot(path)
    found = {"metadata": snapshot.metadata()}
    for way, tables in (("opened", snapshot.tables), ("unpickled", pickle.loads(pickled))):
        for name, table in tables.items():
            rows = table.narrow(0, 0, table.shape[0]).numpy()
            ids = np.arange(len(rows)) if table.ids is None else np.asarray(table.ids)
            found[way, name] = np.sort(ids), rows[np.argsort(ids)]
    return found
