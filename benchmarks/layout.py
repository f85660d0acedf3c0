"""Reads a request with and without a layout, on traffic that the layout has not seen."""

import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

import coldrow
from coldrow.workload.ids import IdSampler
from examples.movielens_data import read_movielens

from .lookup import DIM, ROW_BYTES
from .workloads import CACHE_SHARE, ZIPF_EXPONENT, RandomRows

BAG_IDS = 32
_CLUSTER_ROWS = 64
_STRAY_SHARE = 0.1


def run(folder: Path, scale: float = 1.0, movielens: Path | None = None) -> dict[str, Any]:
    rows, samples = max(64, int(4000 * scale)) * _CLUSTER_ROWS, max(4000, int(80_000 * scale))
    random = np.random.default_rng(0)
    zipf = IdSampler([rows], ZIPF_EXPONENT).draw(np.zeros(samples * BAG_IDS, np.int64), random).reshape(samples, -1)
    cases = {
        "clusters": (clustered(random, rows, samples), rows, 8),
        "independent, Zipf": (zipf, rows, 8),
        "independent, uniform": (random.integers(rows, size=zipf.shape), rows, 8),
    }
    if movielens:
        histories = _histories(movielens, random)
        cases |= {
            f"MovieLens histories, {batch} a request": (histories, histories.max() + 1, batch) for batch in (1, 8)
        }
    return {name: _compared(folder, *case) for name, case in cases.items()}


def clustered(random: np.random.Generator, rows: int, samples: int) -> np.ndarray:
    """A bag's ids come from one cluster, but for a few strays. A cluster's rows are scattered over the table."""
    clusters = IdSampler([rows // _CLUSTER_ROWS], 0.8).draw(np.zeros(samples, np.int64), random)
    places = _CLUSTER_ROWS * clusters[:, None] + random.integers(_CLUSTER_ROWS, size=(samples, BAG_IDS))
    strays = random.random(places.shape) < _STRAY_SHARE
    return random.permutation(rows)[np.where(strays, random.integers(rows, size=places.shape), places)]


def _histories(path: Path, random: np.random.Generator) -> np.ndarray:
    """A user's last films, at every fourth rating. The last quarter is of other users than the rest."""
    films = defaultdict(list)
    for rating in sorted(read_movielens(path)[0], key=lambda each: each.time):
        films[rating.user].append(rating.item)
    users = [films[user] for user in random.permutation(sorted(films))]
    bags = np.array([history[end - BAG_IDS : end] for history in users for end in range(BAG_IDS, len(history) + 1, 4)])
    return np.concatenate([random.permutation(part) for part in np.split(bags, [len(bags) * 3 // 4])])


def _compared(folder: Path, bags: np.ndarray, rows: int, batch: int) -> dict[str, Any]:
    """The layout gets three quarters of the samples, which then warm the cache. Its memory is taken from the cache."""
    seen, unseen = np.split(bags, [len(bags) * 3 // 4])
    cache_size = int(CACHE_SHARE * rows * ROW_BYTES)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path, trace = Path(scratch) / "model", Path(scratch) / "trace.csv"
        coldrow.export_tables(path, [coldrow.Table("t", RandomRows(rows, DIM))])
        trace.write_text("t\n" + "".join(f"{'|'.join(map(str, bag))}\n" for bag in seen.tolist()))
        started = time.monotonic()
        layout = coldrow.lay_out(path, trace, cache_size=cache_size, batch=batch).tables["t"]
        seconds = time.monotonic() - started
        (before, plain), (after, laid_out) = (
            _reads(path, version, size, seen[-len(unseen) :], unseen, batch)
            for version, size in ((1, cache_size), (2, max(0, cache_size - layout.memory_bytes)))
        )
    assert np.array_equal(plain, laid_out)
    figures = {"reads before": before, "reads after": after, "after / before": after / before}
    return figures | {
        "memory / cache": layout.memory_bytes / cache_size,
        "seconds": seconds,
        "none, as": layout.reason or None,
    }


def _reads(
    path: Path, version: int, cache_size: int, warm: np.ndarray, bags: np.ndarray, batch: int
) -> tuple[float, np.ndarray]:
    with coldrow.load(path, cache_size, version=version) as model:
        for part in (warm, bags):
            before, requests = model.stats()["ssd_reads"], np.array_split(part, len(part) // batch)
            answers = [
                model.lookup({"t": (request.ravel(), np.full(len(request), BAG_IDS))})["t"] for request in requests
            ]
        return (model.stats()["ssd_reads"] - before) / len(requests), np.concatenate(answers)
