"""Trains an HSTU on MovieLens-100K to predict each user's next movie, and serves it from SSD over gRPC.

The data is by GroupLens Research, University of Minnesota: https://grouplens.org/datasets/movielens/100k/
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from hstu_model import HSTU, MAX_LENGTH
from movielens_data import DataError, Rating, read_movielens

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.process import ServerProcess
from coldrow.sizes import format_size

TOP = 10
TOLERANCE = 1e-4
USERS_A_STEP = 64
USERS_A_REQUEST = 16

History = list[Rating]


def split(ratings: list[Rating]) -> tuple[list[History], np.ndarray]:
    """Returns each user's ratings but the last, and the movie of the last.

    Many ratings share their second. Those are shuffled, as an order by id would give the next movie away.
    """
    shuffled = [ratings[index] for index in np.random.default_rng(0).permutation(len(ratings))]
    by_user = defaultdict(list)
    for rating in sorted(shuffled, key=lambda rating: rating.time):
        by_user[rating.user].append(rating)
    histories = [history for history in by_user.values() if len(history) > 2]
    if not histories:
        raise DataError("No user has the three ratings that it takes to train and to test.")
    return [history[:-1] for history in histories], np.array([history[-1].item for history in histories])


def jagged(histories: list[History]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the movies and the stars of the histories' latest events, end to end, and the number of each's."""
    latest = [history[-MAX_LENGTH:] for history in histories]
    movies, stars = zip(*((rating.item, rating.stars) for history in latest for rating in history), strict=True)
    return torch.tensor(movies), torch.tensor(stars), torch.tensor([len(history) for history in latest])


def train(model: HSTU, histories: list[History], epochs: int) -> None:
    """Every event learns to predict the next. A long history is cut into pieces that the model can take."""
    pieces = [h[max(0, end - MAX_LENGTH - 1) : end] for h in histories for end in range(len(h), 1, -MAX_LENGTH)]
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(epochs):
        losses = []
        for chosen in torch.randperm(len(pieces)).split(USERS_A_STEP):
            batch = [pieces[index] for index in chosen]
            logits = model.encode(*jagged([piece[:-1] for piece in batch])) @ model.movie.weight.T
            loss = torch.nn.functional.cross_entropy(logits, jagged([piece[1:] for piece in batch])[0])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"Epoch {epoch + 1}: loss {np.mean(losses):.4f}")
    model.eval()


def serve(model: HSTU, requests: list[tuple[torch.Tensor, ...]], folder: Path) -> np.ndarray:
    """Exports the model with its table of movies on SSD, and calls a server as one would call the model."""
    coldrow.export(model, folder, requests[0], dtype="fp32", fused_params={"__register_ssd_table_list": ["movie"]})

    table_bytes = model.movie.weight.nbytes
    with ServerProcess(folder, cache_size=table_bytes // 4) as server, AdminClient(server.target) as served:
        scores = [served(*request)["default"] for request in requests]
        reads = served.metrics().total("ssd_reads_total")
    print(f"Served {format_size(table_bytes)} of rows with a cache of a quarter of that: {reads:,.0f} SSD reads")
    return np.concatenate(scores)


def quality(scores: np.ndarray, histories: list[History], next_movies: np.ndarray) -> str:
    """Ranks each user's next movie among all that the user has not rated yet. A tie counts against it."""
    ahead = scores >= scores[np.arange(len(scores)), next_movies][:, None]
    for user, history in enumerate(histories):
        ahead[user, [next_movies[user], *(rating.item for rating in history)]] = False
    ranks = 1 + ahead.sum(axis=1)
    return f"HR@{TOP} {np.mean(ranks <= TOP):.4f}, NDCG@{TOP} {np.mean((ranks <= TOP) / np.log2(ranks + 1)):.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="ml-100k.zip, the folder in it, or RecBole's ml-100k folder")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--out", type=Path, help="export the model here and keep it")
    options = parser.parse_args()

    ratings, genres = read_movielens(options.data)
    histories, next_movies = split(ratings)
    print(f"{sum(map(len, histories)):,} ratings to train on, {len(next_movies):,} held out")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    movies = max(genres) + 1
    model = HSTU(movies)
    train(model, histories, options.epochs)

    groups = [histories[first : first + USERS_A_REQUEST] for first in range(0, len(histories), USERS_A_REQUEST)]
    requests = [(*jagged(group), torch.arange(movies).repeat(len(group), 1)) for group in groups]
    with tempfile.TemporaryDirectory() as scratch:
        served = serve(model, requests, options.out or Path(scratch, "hstu"))
    with torch.no_grad():
        expected = np.concatenate([model(*request) for request in requests])

    counts = np.bincount([rating.item for history in histories for rating in history], minlength=movies)
    for title, scores in {
        "Popularity": np.tile(counts, (len(histories), 1)),
        "PyTorch": expected,
        "coldrow": served,
    }.items():
        print(f"{title + ':':<12}{quality(scores, histories, next_movies)}")
    difference = np.abs(served - expected).max()
    print(f"Largest difference: {difference:.1e}")
    if not difference <= TOLERANCE:
        sys.exit(f"error: the served scores differ from the model's by more than {TOLERANCE}")


if __name__ == "__main__":
    try:
        main()
    except (DataError, coldrow.ColdrowError) as error:
        sys.exit(f"error: {error}")
