import subprocess
import sys

import numpy as np
import pytest
import torch

import coldrow
from coldrow.process import ServerProcess

USERS, ITEMS, SHIFT = 50_000, 300, 0.25


class Ranker(torch.nn.Module):
    def __init__(self, shift, sign):
        super().__init__()
        self.shift, self.sign = shift, sign

    def forward(self, dense, embeddings):
        score = (embeddings["user"] * embeddings["item"]).sum(1) + dense["price"].sum(1) + dense["hour"] * dense["new"]
        return {"shifted": score + self.shift, "flipped": score * self.sign}


@pytest.fixture(scope="package")
def target(tmp_path_factory):
    """A server of `ranker`, whose version 2 shifts one score and flips the other, of `items` and of `keyed`."""
    folder, rng = tmp_path_factory.mktemp("models"), np.random.default_rng(0)
    users, items = (rng.standard_normal((rows, 16), np.float32) for rows in (USERS, ITEMS))
    tables = [coldrow.Table("user", users), coldrow.Table("item", items, weighted=True, storage="cpu")]
    example = {"price": np.ones((2, 3), np.float32), "hour": np.ones(2, np.int64), "new": np.ones(2, bool)}
    for ranker in (Ranker(0.0, 1.0), Ranker(SHIFT, -1.0)):
        coldrow.export_tables(folder / "ranker", tables, dense=ranker, example_dense=example)
    coldrow.export_tables(folder / "items", [coldrow.Table("other", items)])
    for rows in (USERS, ITEMS):
        coldrow.export_tables(folder / "items", [coldrow.Table("item", users[:rows], pooling="none")])
    coldrow.export_tables(folder / "keyed", [coldrow.Table("key", items, ids=10**12 + np.arange(ITEMS))])
    with ServerProcess(folder, cache_size="16MiB", max_samples=1000) as server:
        yield server.target


@pytest.fixture
def cli(target, tmp_path):
    def run(command, *more):
        arguments = [sys.executable, "-m", "coldrow", *command.split(), *map(str, more), "--target", target]
        return subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path, timeout=120)

    return run
