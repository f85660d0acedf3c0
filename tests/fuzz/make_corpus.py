"""Writes the models that the stored formats lack: `python -m tests.fuzz.make_corpus`.

They are stored so that an input's number means the same bytes in every run, and so that no target waits for an export.
"""

import shutil

import numpy as np
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

import coldrow

from .corpus import CORPUS, ITEMS, ROWS

DIM = 4
ON_SSD = {"storage": {"*": "ssd"}}


class Fields(nn.Module):
    """The items give columns of a matrix, and weighted flat bags. The user has a flat bag too."""

    def __init__(self):
        super().__init__()
        self.table, self.top = nn.Embedding(3 * ROWS, DIM), nn.Linear(5 * DIM, 1)
        self.words, self.seen = nn.EmbeddingBag(ROWS, DIM, mode="sum"), nn.EmbeddingBag(ROWS, DIM, mode="mean")
        self.register_buffer("starts", torch.arange(3) * ROWS)

    def forward(self, x, words, word_offsets, weights, seen, seen_offsets):
        fields = self.table(x.long() + self.starts).flatten(1)
        bags = self.words(words, word_offsets, weights), self.seen(seen, seen_offsets)
        return self.top(torch.cat([fields, *bags], 1)).sigmoid()


class Attention(nn.Module):
    """Its requests merge, and it has a user's side with a product and a linear layer to split."""

    def __init__(self):
        super().__init__()
        self.item, self.norm = nn.Embedding(ROWS, DIM), nn.LayerNorm(2 * DIM + 2)
        self.top = nn.Sequential(nn.Linear(2 * DIM + 2, 8), nn.ReLU(), nn.Linear(8, 2))

    def forward(self, history, item, price, is_new):
        seen, target = self.item(history), self.item(item % ROWS)
        shares = torch.bmm(seen, target[:, :, None]).masked_fill(history[:, :, None] == 0, -9).softmax(1)
        numbers = torch.stack([price.float().abs().log1p(), is_new.float()], 1)
        scores = self.top(self.norm(torch.cat([(shares * seen).sum(1), target, numbers], 1)))
        return {"click": scores[:, 0].sigmoid(), "buy": torch.where(is_new, scores[:, 1], 0)}


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        tables = [EmbeddingBagConfig(ROWS, DIM, name, feature_names=[name]) for name in ("user", "tags", "words")]
        self.tables, self.top = EmbeddingBagCollection(tables, is_weighted=True), nn.Linear(3 * DIM, 1)

    def forward(self, sparse):
        return self.top(self.tables(sparse).values()).squeeze(1)


def make(folder):
    torch.manual_seed(0)
    random, count = np.random.default_rng(0), len(ITEMS)

    def ids(*shape):
        return torch.randint(ROWS, shape)

    def bags():
        lengths = np.array([*random.integers(4, size=count - 1), 90])  # The last is too long for the first table.
        return random.integers(ROWS, size=lengths.sum()), lengths, random.random(lengths.sum(), np.float32)

    example = ids(3, 3).float(), ids(7), torch.tensor([0, 2, 3]), torch.rand(7), ids(5), torch.tensor([0, 1, 4])
    catalog = coldrow.Catalog(ITEMS, {"words": bags()}, {"x": ids(count, 2)}, columns={"x": [0, 2]})
    coldrow.export(Fields().eval(), folder / "fields", example, catalog=catalog, **ON_SSD)

    def items(size):
        return {"item": ids(size), "price": torch.rand(size, dtype=torch.float64), "is_new": ids(size) > ROWS // 2}

    example, catalog = (ids(3, 5), *items(3).values()), coldrow.Catalog(ITEMS, dense=items(count))
    coldrow.export(Attention().eval(), folder / "attention", example, catalog=catalog, **ON_SSD)

    example = KeyedJaggedTensor(["user", "tags", "words"], ids(18), torch.rand(18), torch.full((9,), 2))
    catalog = coldrow.Catalog(ITEMS, {"tags": bags(), "words": bags()})
    coldrow.export(Weighted().eval(), folder / "weighted", (example,), catalog=catalog, **ON_SSD)


if __name__ == "__main__":
    shutil.rmtree(CORPUS, ignore_errors=True)
    make(CORPUS)
