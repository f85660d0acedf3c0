"""Trains a TorchRec model on MovieLens-100K, exports it, and serves it from SSD over gRPC.

The data is by GroupLens Research, University of Minnesota: https://grouplens.org/datasets/movielens/100k/
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from movielens_data import GENRES, DataError, Rating, read_movielens
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.inference.modules import quantize_embeddings

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.process import ServerProcess
from coldrow.sizes import format_size

FEATURES = ["user", "item", "genres", "history"]
DIM = 32
HISTORY = 20
LIKED = 4  # Stars.
HELD_OUT = 0.2  # The latest share of each user's ratings.
TOLERANCE = 1e-5


class Sample(NamedTuple):
    user: list[int]
    item: list[int]
    genres: list[int]
    history: list[int]  # The movies that the user liked last.
    dense: list[float]  # How many ratings the user gave before, and their mean.
    liked: bool


class Ranker(torch.nn.Module):
    """Will this user like this movie?"""

    def __init__(self, users: int, items: int) -> None:
        super().__init__()
        rows = {"user": users, "item": items, "genres": len(GENRES), "history": items}
        self.tables = EmbeddingBagCollection(
            [
                EmbeddingBagConfig(
                    name=name, num_embeddings=count, embedding_dim=DIM, feature_names=[name], pooling=PoolingType.MEAN
                )
                for name, count in rows.items()
            ]
        )
        self.top = torch.nn.Sequential(torch.nn.Linear(5 * DIM + 2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))

    def forward(self, dense: torch.Tensor, sparse: KeyedJaggedTensor) -> torch.Tensor:
        pooled = self.tables(sparse)
        user, item, genres, history = (pooled[name] for name in FEATURES)
        affinity = (user + history) * (item + genres)
        return self.top(torch.cat([dense, user, item, genres, history, affinity], dim=1)).squeeze(1).sigmoid()


def split(ratings: list[Rating], genres: dict[int, list[int]]) -> tuple[list[Sample], list[Sample]]:
    """The samples to train on, and those held out. Each knows only of its user's earlier ratings."""
    by_user = defaultdict(list)
    for rating in sorted(ratings, key=lambda rating: (rating.time, rating.item)):
        by_user[rating.user].append(rating)
    training: list[Sample] = []
    held_out: list[Sample] = []
    for user_ratings in by_user.values():
        liked: list[int] = []
        stars = 0
        for count, rating in enumerate(user_ratings):
            dense = [np.log1p(count) / 5, (stars + 3.5) / (count + 1) - 3.5]
            sample = Sample(
                [rating.user], [rating.item], genres[rating.item], liked[-HISTORY:], dense, rating.stars >= LIKED
            )
            (training if count < len(user_ratings) * (1 - HELD_OUT) else held_out).append(sample)
            stars += rating.stars
            if sample.liked:
                liked.append(rating.item)
    if len({sample.liked for sample in held_out}) < 2:
        raise DataError(f"{len(ratings)} ratings are too few to hold out both liked and disliked movies.")
    return training, held_out


def batches(samples: list[Sample], size: int) -> Iterator[tuple[torch.Tensor, KeyedJaggedTensor, torch.Tensor]]:
    for first in range(0, len(samples), size):
        batch = samples[first : first + size]
        bags = [getattr(sample, name) for name in FEATURES for sample in batch]
        sparse = KeyedJaggedTensor(
            keys=FEATURES,
            values=torch.tensor([row for bag in bags for row in bag]),
            lengths=torch.tensor([len(bag) for bag in bags]),
        )
        dense = torch.tensor([sample.dense for sample in batch], dtype=torch.float32)
        yield dense, sparse, torch.tensor([float(sample.liked) for sample in batch])


def train(model: Ranker, samples: list[Sample], epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for epoch in range(epochs):
        losses = []
        for dense, sparse, labels in batches([samples[i] for i in torch.randperm(len(samples)).tolist()], 512):
            loss = torch.nn.functional.binary_cross_entropy(model(dense, sparse), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"Epoch {epoch + 1}: loss {np.mean(losses):.4f}")
    model.eval()


def auc(scores: np.ndarray, liked: np.ndarray) -> float:
    """The chance that a liked movie scores above a disliked one. Ties count half."""
    disliked = np.sort(scores[~liked])
    below = np.searchsorted(disliked, scores[liked], "left") + np.searchsorted(disliked, scores[liked], "right")
    return float(below.mean() / (2 * len(disliked)))


def serve(model: Ranker, samples: list[Sample], folder: Path) -> np.ndarray:
    """Exports the model with every table on SSD, and asks a server for the samples' scores."""
    example = next(batches(samples, 8))[:2]
    coldrow.export(model, folder, example, dtype="int8", fused_params={"__register_ssd_table_list": FEATURES})

    table_bytes = sum(table.num_embeddings for table in model.tables.embedding_bag_configs()) * (DIM + 4)
    cache_bytes = table_bytes // 4
    with ServerProcess(folder, cache_size=cache_bytes) as server, AdminClient(server.target) as client:
        scores = [client.predict(dense, sparse)["default"] for dense, sparse, _ in batches(samples, 64)]
        metrics = client.metrics()
    print(
        f"Served {format_size(table_bytes)} of tables with a cache of {format_size(cache_bytes)}: "
        f"hit rate {metrics.total('cache_hits_total') / metrics.total('lookups_total'):.1%}, "
        f"{metrics.total('ssd_reads_total'):,.0f} SSD reads"
    )
    return np.concatenate(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="ml-100k.zip, the folder in it, or RecBole's ml-100k folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--out", type=Path, help="export the model here and keep it")
    options = parser.parse_args()

    ratings, genres = read_movielens(options.data)
    training, held_out = split(ratings, genres)
    print(f"{len(training):,} ratings to train on, {len(held_out):,} held out")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small to gain from more.
    model = Ranker(users=max(rating.user for rating in ratings) + 1, items=max(genres) + 1)
    train(model, training, options.epochs)

    with tempfile.TemporaryDirectory() as scratch:
        served = serve(model, held_out, options.out or Path(scratch, "movielens"))
    quantized = quantize_embeddings(model, dtype=torch.qint8, inplace=False)
    with torch.no_grad():
        expected = np.concatenate([quantized(dense, sparse) for dense, sparse, _ in batches(held_out, 512)])

    liked, difference = np.array([sample.liked for sample in held_out]), np.abs(served - expected).max()
    print(f"AUC of quantized TorchRec: {auc(expected, liked):.6f}")
    print(f"AUC of coldrow:            {auc(served, liked):.6f}")
    print(f"Largest difference:        {difference:.1e}")
    if not difference <= TOLERANCE:
        sys.exit(f"error: the served predictions differ from TorchRec's by more than {TOLERANCE}")


if __name__ == "__main__":
    try:
        main()
    except (DataError, coldrow.ColdrowError) as error:
        sys.exit(f"error: {error}")
