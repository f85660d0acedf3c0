"""Trains a DLRM while a server follows it: rows through the streamer, dense weights as new versions.

Usage: python examples/online_training.py
"""

import copy
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.process import ServerProcess

TABLES = {"user": 2000, "item": 500}
DIM = 16


class Gaps(NamedTuple):
    """The largest difference between the trainer's scores and the server's."""

    frozen: float  # Had the server kept the first version as it was.
    with_rows: float
    with_dense: float


def made_up_batch(size: int, random: np.random.Generator) -> tuple[torch.Tensor, KeyedJaggedTensor, torch.Tensor]:
    """Users click on the items that share their parity."""
    users, items = (random.zipf(1.3, size) % rows for rows in TABLES.values())
    ids = torch.from_numpy(np.concatenate([users, items]))
    features = KeyedJaggedTensor(list(TABLES), ids, lengths=torch.ones_like(ids))
    dense = torch.from_numpy(random.random((size, 4), np.float32))
    return dense, features, torch.from_numpy(users % 2 == items % 2).float()


def run(folder: Path, rounds: int = 4, steps: int = 100) -> list[Gaps]:
    torch.manual_seed(0)
    random, path = np.random.default_rng(0), folder / "model"
    configs = [
        EmbeddingBagConfig(name=n, feature_names=[n], num_embeddings=r, embedding_dim=DIM) for n, r in TABLES.items()
    ]
    model = DLRM(EmbeddingBagCollection(configs), 4, [DIM], [32, 1])
    # Plain SGD changes only the rows that were looked up. Momentum or weight decay would change the others too.
    dense_weights = [*model.dense_arch.parameters(), *model.over_arch.parameters()]
    optimizers = [torch.optim.SGD(model.sparse_arch.parameters(), 20), torch.optim.Adam(dense_weights, 0.003)]
    *probe, _ = made_up_batch(256, random)

    def export(**options: Any) -> None:
        # fp32 rows, so that the two can agree to the last digits.
        coldrow.export(
            model, path, tuple(probe), dtype="fp32", fused_params={"__register_ssd_table_list": TABLES}, **options
        )

    def gap(scores: Any) -> float:
        with torch.no_grad():
            return float(np.abs(model(*probe).numpy() - np.asarray(scores)).max())

    export()
    first_scores, gaps = copy.deepcopy(model)(*probe).detach(), []
    with (
        ServerProcess(path, state_dir=folder / "state", cache_size="8MiB", poll_seconds=0) as server,
        AdminClient(server.target) as client,
        coldrow.Streamer(server.target, publisher="example").follow(model) as streamer,
    ):
        for _ in range(rounds):
            for _ in range(steps):
                dense, features, clicks = made_up_batch(256, random)
                model.zero_grad()
                torch.nn.functional.binary_cross_entropy_with_logits(model(dense, features)[:, 0], clicks).backward()
                for optimizer in optimizers:
                    optimizer.step()
                streamer.step()
            sequence = streamer.flush()
            with_rows = gap(client.predict(*probe)["default"])
            export(update_sequence=sequence)
            client.load("model")
            gaps.append(Gaps(gap(first_scores), with_rows, gap(client.predict(*probe)["default"])))
    return gaps


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results = run(Path(scratch))
    print("The largest difference from the trainer's scores:")
    print(f"{'Round':>5} {'No updates':>12} {'Rows streamed':>14} {'Dense published':>16}")
    for number, result in enumerate(results, 1):
        print(f"{number:>5} {result.frozen:>12.2g} {result.with_rows:>14.2g} {result.with_dense:>16.2g}")
