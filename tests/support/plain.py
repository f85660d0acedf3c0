"""A plain PyTorch model with ids in every usual place, and two rounds of lookups. This file needs no TorchRec."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import coldrow
from coldrow.bundle.encoding import decode, encode

USERS, CITIES, ITEMS, TAGS, CLUSTERS, DIM = 3000, 40, 2000, 500, 64, 8
TABLES = ("fields", "item", "tags", "cluster")


class Ranker(nn.Module):
    """The columns of `x` are a user, a city and a price. An item's row chooses the cluster that is looked up next."""

    def __init__(self, sparse=False):
        super().__init__()
        self.fields = nn.Embedding(USERS + CITIES, DIM, sparse=sparse)
        self.item = nn.Embedding(ITEMS, DIM, padding_idx=0, sparse=sparse)
        self.tags = nn.EmbeddingBag(TAGS, DIM, mode="mean", sparse=sparse)
        self.cluster = nn.Embedding(CLUSTERS, DIM, sparse=sparse)
        self.top = nn.Linear(6 * DIM + 1, 1)
        self.register_buffer("starts", torch.tensor([0, USERS]))

    def forward(self, x, item, history, tags, offsets):
        fields = self.fields(x[:, :2].long() + self.starts).flatten(1)
        target = self.item(item)
        seen = (self.item(history) * (history > 0).unsqueeze(2)).sum(1)
        cluster = self.cluster.weight[((target[:, :6] > 0) * 2 ** torch.arange(6)).sum(1)]
        return self.top(torch.cat([fields, target, seen, self.tags(tags, offsets), cluster, x[:, 2:]], 1)).squeeze(1)


def ranker(seed=0, **options):
    torch.manual_seed(seed)
    return Ranker(**options)


def batch(samples=4, length=5, seed=0):
    """Returns the arguments of a call. A sample has three tags on average."""
    random = np.random.default_rng(seed)
    x = np.stack([random.integers(USERS, size=samples), random.integers(CITIES, size=samples), random.random(samples)])
    history = random.integers(1, ITEMS, (samples, length)) * (np.arange(length) <= np.arange(samples)[:, None])
    offsets = np.sort([0, *random.integers(3 * samples, size=samples - 1)])
    arrays = (
        x.T.astype(np.float32),
        random.integers(1, ITEMS, samples),
        history,
        random.integers(TAGS, size=3 * samples),
    )
    return tuple(torch.tensor(array) for array in (*arrays, offsets))


def build():
    """This is a builder for the command line, whose model has no weights."""
    with torch.device("meta"):
        model = Ranker()
    return model, batch()


@torch.no_grad()
def rounded(model, dtype):
    """Returns a copy of the model with its tables rounded to a row type, or to one for each table."""
    model = copy.deepcopy(model)
    for name in TABLES:
        weight, row_type = getattr(model, name).weight, dtype if isinstance(dtype, str) else dtype[name]
        weight.copy_(torch.tensor(decode(encode(weight.numpy(), row_type), row_type)))
    return model.requires_grad_(False)


def assert_serves(served, model, dtype="fp32", seed=1):
    for arguments in (batch(9, 7, seed), batch(1, 2, seed), batch(300, 3, seed)):
        np.testing.assert_allclose(served(*arguments)["default"], rounded(model, dtype)(*arguments), atol=1e-5)


def export(model, path, **options):
    return coldrow.export(model, path, batch(), **{"storage": {"*": "ssd"}, "dtype": "fp32"} | options)


def without_torchrec(folder):
    """Returns the environment of a process in which TorchRec and FBGEMM cannot be imported."""
    folder.mkdir()
    for name in ("torchrec", "fbgemm_gpu"):
        (folder / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="session")
def plain_version(tmp_path_factory):
    """Version 1 of `ranker()`, with fp32 tables on SSD. A test that changes anything works on a copy."""
    sharding = {"item": ("row_wise", 2), "fields": ("column_wise", 2), "tags": ("row_wise", 2)}
    return export(ranker(), tmp_path_factory.mktemp("plain") / "plain", sharding=sharding)
