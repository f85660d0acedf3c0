"""Trains a TorchRec model on MovieLens-100K, serves it from SSD, and asks the server for a user's top ten movies.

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
from movielens_data import GENRES, DataError, Rating, read_movielens, read_titles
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
TOP = 10
LEAST_AUC_SHARE = 0.999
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


def split(ratings: list[Rating], genres: dict[int, list[int]]) -> tuple[list[Sample], list[Sample], dict[int, Sample]]:
    """The samples to train on, those held out, and each user as of now. A sample knows only of earlier ratings."""
    by_user = defaultdict(list)
    for rating in sorted(ratings, key=lambda rating: (rating.time, rating.item)):
        by_user[rating.user].append(rating)
    training: list[Sample] = []
    held_out: list[Sample] = []
    users = {}
    for user, user_ratings in by_user.items():
        now, stars = Sample([user], [], [], [], [0, 0], False), 0
        for count, rating in enumerate(user_ratings):
            sample = now._replace(item=[rating.item], genres=genres[rating.item], liked=rating.stars >= LIKED)
            (training if count < len(user_ratings) * (1 - HELD_OUT) else held_out).append(sample)
            stars += rating.stars
            history = now.history + sample.item if sample.liked else now.history
            dense = [np.log1p(count + 1) / 5, (stars + 3.5) / (count + 2) - 3.5]
            now = now._replace(history=history[-HISTORY:], dense=dense)
        users[user] = now
    if len({sample.liked for sample in held_out}) < 2:
        raise DataError(f"{len(ratings)} ratings are too few to hold out both liked and disliked movies.")
    return training, held_out, users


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


def export(model: Ranker, samples: list[Sample], genres: dict[int, list[int]], folder: Path, dense_dtype: str) -> None:
    """Every table goes on SSD, and so does the catalog, which has each movie's features under the movie's id."""
    features = {"item": coldrow.bags([[movie] for movie in genres]), "genres": coldrow.bags(list(genres.values()))}
    coldrow.export(
        model,
        folder,
        next(batches(samples, 8))[:2],
        dtype="int8",
        fused_params={"__register_ssd_table_list": FEATURES},
        catalog=coldrow.Catalog(list(genres), sparse=features),
        dense_dtype=dense_dtype,
        validation=(batch[:2] for batch in batches(samples, 512)),
    )


def top_movies(client: AdminClient, user: Sample, candidates: list[int]) -> dict[int, float]:
    """The request has only the user's features and the candidates' ids."""
    sparse = {"user": coldrow.bags([user.user]), "history": coldrow.bags([user.history])}
    best = client.rank(np.array([user.dense], np.float32), sparse, candidates=candidates, top_k=TOP)
    return dict(zip(best["candidates"].tolist(), best["default"].tolist(), strict=True))


def serve(
    model: Ranker, folder: Path, samples: list[Sample], user: Sample, candidates: list[int]
) -> tuple[np.ndarray, dict[int, float]]:
    """Asks a server for the samples' scores, and then for the user's best candidates."""
    table_bytes = sum(table.num_embeddings for table in model.tables.embedding_bag_configs()) * (DIM + 4)
    cache_bytes = table_bytes // 4
    with ServerProcess(folder, cache_size=cache_bytes) as server, AdminClient(server.target) as client:
        scores = [client.predict(dense, sparse)["default"] for dense, sparse, _ in batches(samples, 64)]
        metrics = client.metrics()
        best = top_movies(client, user, candidates)
    print(
        f"Served {format_size(table_bytes)} of tables with a cache of {format_size(cache_bytes)}: "
        f"hit rate {metrics.total('cache_hits_total') / metrics.total('lookups_total'):.1%}, "
        f"{metrics.total('ssd_reads_total'):,.0f} SSD reads"
    )
    return np.concatenate(scores), best


@torch.no_grad()
def scores_of(model: torch.nn.Module, samples: list[Sample]) -> np.ndarray:
    return np.concatenate([[], *(model(dense, sparse) for dense, sparse, _ in batches(samples, 512))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="ml-100k.zip, the folder in it, or RecBole's ml-100k folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--user", type=int, default=1, help="whose top ten to ask for")
    parser.add_argument("--out", type=Path, help="export the model here and keep it")
    parser.add_argument("--dense-dtype", default="fp32", help="bf16 or int8 lower the precision of the dense part")
    options = parser.parse_args()

    ratings, genres = read_movielens(options.data)
    training, held_out, users = split(ratings, genres)
    if options.user not in users:
        raise DataError(f"User {options.user} has no ratings. Give a --user from {min(users)} to {max(users)}.")
    user, titles = users[options.user], read_titles(options.data)
    unseen = sorted(genres.keys() - {rating.item for rating in ratings if rating.user == options.user})
    print(f"{len(training):,} ratings to train on, {len(held_out):,} held out")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small to gain from more.
    model = Ranker(users=max(rating.user for rating in ratings) + 1, items=max(genres) + 1)
    train(model, training, options.epochs)

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch, "movielens")
        export(model, held_out, genres, folder, options.dense_dtype)
        served, best = serve(model, folder, held_out, user, unseen)
    print(f"The top {len(best)} of the {len(unseen):,} movies that user {options.user} has not rated:")
    for place, (movie, score) in enumerate(best.items(), 1):
        print(f"{place:4}. {score:.3f}  {titles[movie]}")

    quantized = quantize_embeddings(model, dtype=torch.qint8, inplace=False)
    expected, liked = scores_of(quantized, held_out), np.array([sample.liked for sample in held_out])
    of_unseen = scores_of(quantized, [user._replace(item=[movie], genres=genres[movie]) for movie in unseen])
    top = np.array([*best.values()])  # These must be their own movies' scores, and the highest of all.
    errors = [served - expected, top - of_unseen[[*map(unseen.index, best)]], top - np.sort(of_unseen)[::-1][:TOP]]
    difference = np.abs(np.concatenate(errors)).max()
    print(f"AUC of quantized TorchRec: {auc(expected, liked):.6f}")
    print(f"AUC of coldrow:            {auc(served, liked):.6f}")
    print(f"Largest difference:        {difference:.1e}")
    if not auc(served, liked) >= LEAST_AUC_SHARE * auc(expected, liked):
        sys.exit(f"error: the served predictions have less than {LEAST_AUC_SHARE:.1%} of TorchRec's AUC")
    if options.dense_dtype == "fp32" and not difference <= TOLERANCE:
        sys.exit(f"error: the served predictions differ from TorchRec's by more than {TOLERANCE}")


if __name__ == "__main__":
    try:
        main()
    except (DataError, coldrow.ColdrowError) as error:
        sys.exit(f"error: {error}")
