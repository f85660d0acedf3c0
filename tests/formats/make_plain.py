"""Writes a plain model in today's formats into a new folder: `python -m tests.formats.make_plain tests/formats/NAME`.

Run it when the manifest's or the graph's format changes, and keep the older folders as they are. The answers come
from the model itself.
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn

import coldrow
from coldrow.bundle.folder import ModelFolder
from tests.support import plain

DTYPES = {"fields": "int8", "item": "fp16", "tags": "int4", "cluster": "fp32"}


class Stored(plain.Ranker):
    """Adds a dict argument, a fixed scalar, weighted bags with a padding id, and a table that is also used whole."""

    def __init__(self):
        super().__init__()
        self.words = nn.EmbeddingBag(30, plain.DIM, mode="sum", padding_idx=0)

    def forward(self, x, item, history, tags, offsets, query, scale=1.0):
        words = self.words(query["words"], per_sample_weights=query["weights"])
        score = super().forward(x, item, history, tags, offsets)
        return {"score": scale * score + words.sum(1), "clusters": (words @ self.cluster.weight.T)[:, :3]}


def call(samples, length, seed):
    torch.manual_seed(seed)
    query = {"words": torch.randint(4, (samples, length + 1)), "weights": torch.rand(samples, length + 1)}
    return (*plain.batch(samples, length, seed), query, 2.0)


def _listed(tensor):
    return tensor.double().round(decimals=6).tolist() if tensor.is_floating_point() else tensor.tolist()


def make(folder):
    torch.manual_seed(0)
    model = Stored().eval()
    sharding, storage = {"item": ("row_wise", 2)}, {"*": "ssd", "tags": "cpu"}
    options = {"dtype": DTYPES | {"words": "fp32"}, "sharding": sharding, "storage": storage}
    version = coldrow.export(model, folder / "models/plain", call(4, 5, 0), **options)
    (folder / "digest.txt").write_text(ModelFolder.at(version).open().manifest.digest() + "\n")
    lines = []
    for arguments in (call(6, 3, 1), call(1, 8, 2)):
        with torch.no_grad():
            answer = plain.rounded(model, DTYPES)(*arguments)
        lines.append(json.dumps({"arguments": arguments, "answer": answer}, default=_listed))
    (folder / "calls.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    make(Path(sys.argv[1]))
