"""The demo: makes up a model, serves it from SSD in a server process, and checks what comes back."""

import contextlib
import functools
import itertools
import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..bundle.encoding import row_bytes
from ..clients.admin import AdminClient
from ..config.settings import ENV_PREFIX
from ..errors import ColdrowError, InvalidArgumentError, ResourceExhaustedError
from ..export.arrays import Table, export_tables
from ..process import ServerProcess
from ..result import Result
from ..sizes import format_size
from ..wire.catalog import Catalog

SAMPLES = 64
CANDIDATES = 500
TOP_K = 5
CALLERS = 4
ZIPF_EXPONENT = 1.05
CACHE_SHARE = 0.05
TOLERANCE = 1e-5
_DIM = 128
_DENSE_WIDTH = 13
_MIN_BYTES = 1_000_000
_CHECK_EVERY = 4
_MOST_CHECKED_RANKINGS = 50
# Each feature's share of the rows, and the ids in one of its bags.
_FEATURES = {"user": (0.4, 1), "item": (0.2, 1), "history": (0.3, 20), "tags": (0.1, 4)}
_OF_ITEMS = ("item", "tags")
_MOST_ITEMS = 50_000
_FIRST_ITEM = 1_000_000

Sparse = dict[str, tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Report:
    table_bytes: int
    cache_bytes: int
    memory_bytes: float
    requests_per_second: float
    ids_per_second: float
    reads_per_second: float
    p50_seconds: float
    p99_seconds: float
    hit_rate: float
    checked: int
    largest_error: float
    items: int
    rankings_per_second: float
    ranking_p50_seconds: float
    checked_rankings: int
    best: list[tuple[int, float]]  # One user's best items, with their scores.


class _Answer(NamedTuple):
    number: int
    seconds: float
    result: Result


class _Weights:
    """A table that is never in memory: each row follows from its number.

    Every row spans the same 256 levels, which int8 stores exactly. So the check needs no quantizer.
    """

    dtype = np.dtype(np.float32)

    def __init__(self, rows: int, seed: int) -> None:
        self.shape = (rows, _DIM)
        self._side = math.isqrt(rows) + 1
        self._high, self._low = np.random.default_rng(seed).integers(0, 256, (2, self._side, _DIM), np.uint8)

    def take(self, ids: np.ndarray) -> np.ndarray:
        levels = self._high[ids // self._side] + self._low[ids % self._side]
        levels[:, :2] = 0, 255
        rows = levels * np.float32(1 / 128)
        rows -= 1
        return rows

    def narrow(self, _dimension: int, first: int, count: int) -> np.ndarray:
        return self.take(np.arange(first, first + count))


class _Ranker(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(_DENSE_WIDTH + len(_FEATURES) * _DIM, 128),
            torch.nn.ReLU(),
            torch.nn.Linear(128, 1),
            torch.nn.Sigmoid(),
        )

    def forward(self, dense: torch.Tensor, embeddings: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.layers(torch.cat([dense, *(embeddings[name] for name in _FEATURES)], dim=1)).squeeze(1)


class DemoModel:
    def __init__(self, size_bytes: int) -> None:
        rows = size_bytes // row_bytes("int8", _DIM)
        self._tables = {
            name: _Weights(int(rows * share), seed) for seed, (name, (share, _)) in enumerate(_FEATURES.items())
        }
        self.table_bytes = sum(table.shape[0] for table in self._tables.values()) * row_bytes("int8", _DIM)
        self.items, random = min(_MOST_ITEMS, self._tables["item"].shape[0]), np.random.default_rng(0)
        self._bags_of_items = {
            name: random.integers(self._tables[name].shape[0], size=(self.items, _FEATURES[name][1]))
            for name in _OF_ITEMS
        }
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self._ranker = _Ranker()

    def export(self, path: Path) -> None:
        tables = [Table(name, weights, dtype="int8", storage="ssd") for name, weights in self._tables.items()]
        sparse = {name: _flat(bags) for name, bags in self._bags_of_items.items()}
        catalog = Catalog(_FIRST_ITEM + np.arange(self.items), sparse)
        export_tables(path, tables, dense=self._ranker, example_dense=self.request(0)[0], catalog=catalog)

    def request(self, number: int, samples: int = SAMPLES) -> tuple[np.ndarray, Sparse]:
        """Each number gives a fresh draw, and always the same one."""
        random = np.random.default_rng(number)
        sparse = {
            name: (_zipf_ids(random, self._tables[name].shape[0], samples * length), np.full(samples, length))
            for name, (_, length) in _FEATURES.items()
        }
        return random.random((samples, _DENSE_WIDTH), np.float32), sparse

    def ranking(self, number: int) -> tuple[np.ndarray, Sparse, np.ndarray]:
        """One user's inputs, and the ids of different candidates."""
        dense, sparse = self.request(number, 1)
        candidates = _FIRST_ITEM + np.random.default_rng([number, 1]).choice(self.items, CANDIDATES, replace=False)
        return dense, {name: bags for name, bags in sparse.items() if name not in _OF_ITEMS}, candidates

    def expected(self, number: int) -> np.ndarray:
        """That request's scores from float rows and plain PyTorch, with no file, cache or kernel of ours."""
        return self._scores(*self.request(number))

    def expected_ranking(self, number: int) -> dict[int, float]:
        """The same for each candidate of that ranking."""
        dense, user, candidates = self.ranking(number)
        sparse = {name: _flat(np.tile(ids, (CANDIDATES, 1))) for name, (ids, _) in user.items()}
        sparse |= {name: _flat(bags[candidates - _FIRST_ITEM]) for name, bags in self._bags_of_items.items()}
        return dict(zip(candidates.tolist(), self._scores(dense.repeat(CANDIDATES, 0), sparse).tolist(), strict=True))

    def _scores(self, dense: np.ndarray, sparse: Sparse) -> np.ndarray:
        pooled = {
            name: torch.from_numpy(self._tables[name].take(ids).reshape(len(dense), -1, _DIM).sum(axis=1))
            for name, (ids, _) in sparse.items()
        }
        with torch.no_grad():
            return self._ranker(torch.from_numpy(dense), pooled).numpy()


def run_demo(size_bytes: int, seconds: float, parent: Path | None, keep: bool, say: Callable[[str], None]) -> Report:
    if size_bytes < _MIN_BYTES:
        raise InvalidArgumentError(f"--size is {size_bytes} bytes, and the demo needs at least 1MB. Give a unit.")
    with _scratch_folder(parent, size_bytes, keep, say) as folder:
        model, path = DemoModel(size_bytes), folder / "demo"
        cache_bytes = int(model.table_bytes * CACHE_SHARE)
        say(f"Building a model with {format_size(model.table_bytes)} of int8 tables and a catalog in {path}")
        model.export(path)

        say(f"Starting a server with a cache of {format_size(cache_bytes)}")
        # Settings meant for the user's server, such as its address or tokens, do not apply to this one.
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
        with (
            ServerProcess(path, cache_size=cache_bytes, environment=environment) as server,
            AdminClient(server.target) as client,
        ):
            say(f"Sending Zipf traffic: {seconds / 2:g} s to fill the cache, then {seconds:g} s measured")
            numbers = itertools.count()
            early = _send(client.predict, model.request, numbers, seconds / 2)
            before, started = client.metrics(), time.perf_counter()
            answers = _send(client.predict, model.request, numbers, seconds)
            elapsed, after = time.perf_counter() - started, client.metrics()

            say(f"Ranking the catalog's items by id for {seconds / 4:g} s")
            started = time.perf_counter()
            rankings = _send(functools.partial(client.rank, top_k=TOP_K), model.ranking, numbers, seconds / 4)
            ranking_seconds = time.perf_counter() - started

    checked = (early + answers)[::_CHECK_EVERY]
    checked_rankings = rankings[::_CHECK_EVERY][:_MOST_CHECKED_RANKINGS]
    for answer in checked_rankings:
        check_ranking(model, answer.number, answer.result)
    gained = after.since(before)
    p50, p99 = np.quantile([answer.seconds for answer in answers], [0.5, 0.99])
    return Report(
        table_bytes=model.table_bytes,
        cache_bytes=cache_bytes,
        memory_bytes=after.total("memory_bytes"),
        requests_per_second=len(answers) / elapsed,
        ids_per_second=gained.total("lookups_total") / elapsed,
        reads_per_second=gained.total("ssd_reads_total") / elapsed,
        p50_seconds=p50,
        p99_seconds=p99,
        hit_rate=gained.total("cache_hits_total") / gained.total("lookups_total"),
        checked=len(checked) * SAMPLES,
        largest_error=max(check_scores(model, answer.number, answer.result["default"]) for answer in checked),
        items=model.items,
        rankings_per_second=len(rankings) / ranking_seconds,
        ranking_p50_seconds=float(np.median([answer.seconds for answer in rankings])),
        checked_rankings=len(checked_rankings),
        best=list(zip(*(rankings[0].result[name].tolist() for name in ("candidates", "default")), strict=True)),
    )


def check_scores(model: DemoModel, number: int, scores: np.ndarray) -> float:
    error = float(np.abs(scores - model.expected(number)).max())
    if not error <= TOLERANCE:
        raise ColdrowError(f"The answer to request {number} is off by {error:.1e}. This is a bug: please report it.")
    return error


def check_ranking(model: DemoModel, number: int, result: Result) -> None:
    """The answer has the highest scores in their order, and each belongs to the item beside it."""
    expected = model.expected_ranking(number)
    of_items = [expected.get(item, math.nan) for item in result["candidates"].tolist()]
    for scores in (sorted(expected.values(), reverse=True)[:TOP_K], of_items):
        if len(scores) != len(result["default"]) or not np.abs(result["default"] - scores).max() <= TOLERANCE:
            raise ColdrowError(f"The ranking of request {number} is not PyTorch's. This is a bug: please report it.")


def _flat(bags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return bags.ravel(), np.full(len(bags), bags.shape[1])


def _zipf_ids(random: np.random.Generator, rows: int, count: int) -> np.ndarray:
    """Ranks from the inverse of the power law's distribution, scattered so that hot rows share no page."""
    power = 1 - ZIPF_EXPONENT
    ranks = (1 + random.random(count) * ((rows + 1) ** power - 1)) ** (1 / power)
    stride = next(s for s in itertools.count(min(int(rows * 0.618), 2**62 // rows)) if math.gcd(s, rows) == 1)
    return ranks.astype(np.int64) * stride % rows


def _send(
    method: Callable[..., Result], arguments: Callable[[int], Sequence[object]], numbers: Iterator[int], seconds: float
) -> list[_Answer]:
    """Each caller sends its next request as soon as it has an answer."""
    stop = threading.Event()

    def call() -> list[_Answer]:
        answers: list[_Answer] = []
        try:
            while not (answers and stop.is_set()):
                number = next(numbers)
                request = arguments(number)
                started = time.perf_counter()
                result = method(*request)
                answers.append(_Answer(number, time.perf_counter() - started, result))
        finally:
            stop.set()
        return answers

    with ThreadPoolExecutor(CALLERS) as pool:
        try:
            callers = [pool.submit(call) for _ in range(CALLERS)]
            stop.wait(seconds)
        finally:
            stop.set()
    return [answer for caller in callers for answer in caller.result()]


@contextlib.contextmanager
def _scratch_folder(parent: Path | None, size_bytes: int, keep: bool, say: Callable[[str], None]) -> Iterator[Path]:
    needed_bytes = size_bytes + size_bytes // 20 + (16 << 20)  # Pages are not quite full.
    needed_bytes += min(4 * size_bytes, 160 << 20)  # Export writes the catalog's records twice.
    places = [parent.expanduser()] if parent else [Path(tempfile.gettempdir()), Path("/var/tmp"), Path.cwd()]
    free = {p: shutil.disk_usage(p).free for p in places if p.is_dir() and os.access(p, os.W_OK)}
    if not free:
        raise InvalidArgumentError(f"{places[0]} is not a folder that can be written to. Give another with --dir.")
    roomy = [place for place, free_bytes in free.items() if free_bytes >= needed_bytes]
    if not roomy:
        found = ", ".join(f"{place} has {format_size(free_bytes)}" for place, free_bytes in free.items())
        raise ResourceExhaustedError(
            f"The demo needs {format_size(needed_bytes)} of free disk, and {found}. "
            "Give a smaller --size, or another disk with --dir."
        )
    place = min(roomy, key=_is_in_memory)
    if _is_in_memory(place):
        say(f"{place} is in memory, so these figures say nothing of a disk. Name one with --dir.")

    folder = Path(tempfile.mkdtemp(prefix="coldrow-demo-", dir=place))
    try:
        yield folder
    finally:
        if keep and any(folder.glob("demo/1")):
            say(f"The model stays. Serve it with: coldrow serve {folder / 'demo'}")
        else:
            shutil.rmtree(folder, ignore_errors=True)


def _is_in_memory(folder: Path) -> bool:
    device = folder.stat().st_dev
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return False
    matching = [line for line in mounts if line.split()[2] == f"{os.major(device)}:{os.minor(device)}"]
    return any(line.partition(" - ")[2].startswith(("tmpfs ", "ramfs ")) for line in matching)
