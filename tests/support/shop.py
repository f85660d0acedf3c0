import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import coldrow
from tests.support.bundles import weights


class Scorer(torch.nn.Module):
    """Its graph has weights, a constant, and tensors that it makes on its input's device."""

    def __init__(self):
        super().__init__()
        self.top = torch.nn.Linear(3 + 8 + 12 + 4 + 8, 1)

    def forward(self, dense, embeddings):
        rows, lengths = embeddings["history"]
        owners = torch.repeat_interleave(torch.arange(lengths.shape[0]), lengths, output_size=rows.shape[0])
        history = torch.zeros(dense.shape[0], 8).index_add(0, owners, rows.tanh())
        parts = [dense * torch.tensor([1.0, 2.0, 3.0]), embeddings["user"], embeddings["item"], embeddings["tags"]]
        return self.top(torch.cat([*parts, history], dim=1)).squeeze(1)


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A model with every storage and pooling. Tests that change it take a copy."""
    tables = [
        coldrow.Table("user", weights(1000, 8, 1)),
        coldrow.Table("item", weights(500, 12, 2), pooling="mean", dtype="fp16", storage="cuda"),
        coldrow.Table("tags", weights(50, 4, 3), dtype="int4", storage="cpu", weighted=True),
        coldrow.Table(
            "history", weights(300, 8, 4), pooling="none", sharding=("row_wise", 3), storage=["ssd", "cuda", "cpu"]
        ),
    ]
    torch.manual_seed(0)
    scorer, path = Scorer(), tmp_path_factory.mktemp("models") / "shop"
    coldrow.export_tables(path, tables, dense=scorer, example_dense=np.ones((2, 3), np.float32))
    return SimpleNamespace(path=path, tables=tables, scorer=scorer, limits={t.name: len(t.weights) for t in tables})


@pytest.fixture
def on_linux():
    if not os.path.isdir("/proc/self/task"):
        pytest.skip("needs Linux's /proc")
