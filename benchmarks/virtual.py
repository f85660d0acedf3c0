"""Virtual tables: lookups against an ordinary table's, and a mixed KV-ZCH workload under each eviction policy."""

import contextlib
import functools
import lzma
import shutil
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

import coldrow
from coldrow.bundle.virtual import hashes_of
from coldrow.clients.admin import AdminClient
from coldrow.process import ServerProcess
from coldrow.workload.ids import IdSampler

from .lookup import DIM, ROW_BYTES, rate_over
from .measure import compared, interleaved
from .workloads import CACHE_SHARE, ZIPF_EXPONENT, RandomRows

POLICIES = {
    "none": None,
    "count": {"kind": "count", "eviction_threshold": 2, "decay_rate": 0.99},
    "timestamp": {"kind": "timestamp", "eviction_ttl_mins": 60},
    "count_and_timestamp": {"kind": "count_and_timestamp", "eviction_threshold": 2, "eviction_ttl_mins": 60},
    "l2_norm": {"kind": "l2_norm", "eviction_threshold": 0.6},
    "feature_score": {"kind": "feature_score"},
}
_ROWS = 4_000_000
_BATCH_IDS = 4096
_BAG_IDS = 8
_MIXED_ROWS = 500_000
_MIXED_SECONDS = 5
_CALLERS = 4
_REQUEST_BAGS = 64


def raw_ids(numbers: np.ndarray) -> np.ndarray:
    return hashes_of(numbers + 1).view(np.int64)


def lookups(folder: Path, scale: float = 1.0, rounds: int = 9) -> dict[str, Any]:
    """Rows a second from the same rows as a virtual table and as an ordinary one, in bags of eight."""
    rows, random, path = max(4 * _BATCH_IDS, int(_ROWS * scale)), np.random.default_rng(0), folder / "virtual"
    weights, lengths = RandomRows(rows, DIM), np.full(_BATCH_IDS // _BAG_IDS, _BAG_IDS)
    version = coldrow.export_tables(
        path, [coldrow.Table("virtual", weights, ids=raw_ids(np.arange(rows))), coldrow.Table("ordinary", weights)]
    )

    def speed(model: Any, table: str, numbers: np.ndarray) -> float:
        ids = raw_ids(numbers) if table == "virtual" else numbers
        return rate_over(model.lookup, [{table: (batch, lengths)} for batch in ids], ids.size)

    def cold(table: str) -> float:
        with coldrow.load(path, int(rows * ROW_BYTES * CACHE_SHARE)) as model:
            return speed(model, table, random.choice(rows, (max(1, int(20 * scale)), _BATCH_IDS), replace=False))

    tables, batches = ("virtual", "ordinary"), max(1, int(600 * scale))
    hot = IdSampler([rows], ZIPF_EXPONENT).draw(np.zeros(batches * _BATCH_IDS, np.int64), random).reshape(batches, -1)
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, path)
        models = {table: stack.enter_context(coldrow.load(path, max(64 << 20, rows * ROW_BYTES))) for table in tables}
        for table, model in models.items():  # Shuffled, or rows would lie in the order in which they are asked for.
            speed(
                model,
                table,
                np.resize(random.permutation(np.unique(hot)), (len(np.unique(hot)) // _BATCH_IDS + 1, _BATCH_IDS)),
            )
            speed(model, table, hot)
        virtual = models["virtual"]
        answer = virtual.lookup({"virtual": (raw_ids(hot[0]), lengths), "ordinary": (hot[0], lengths)})
        assert np.array_equal(*answer.values())
        results = {
            "hot": compared(
                interleaved({t: functools.partial(speed, models[t], t, hot) for t in tables}, rounds), "virtual"
            ),
            "cold": compared(interleaved({t: functools.partial(cold, t) for t in tables}, rounds), "virtual"),
        }
        reads, unknown = virtual.stats()["ssd_reads"], rows + np.arange(hot.size).reshape(hot.shape)
        speed(virtual, "virtual", unknown)
        return results | {
            "reads an unknown id": (virtual.stats()["ssd_reads"] - reads) / unknown.size,
            "index bytes a row": sum(file.stat().st_size for file in version.glob("*.index")) / rows,
        }


class _Scorer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = [torch.nn.Linear(DIM, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256), torch.nn.ReLU()]
        self.layers = torch.nn.Sequential(*layers, torch.nn.Linear(256, 1))

    def forward(self, dense: None, embeddings: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.layers(embeddings["t"])


def mixed(folder: Path, scale: float = 1.0, traces: Sequence[str] = (), policies: Any = POLICIES) -> dict[str, Any]:
    """Predictions on Zipf ids, of which every tenth batch is then written, new ids included, while eviction runs.

    The table starts with half of the ids, written 1 to 8 times over the last two hours. The first trace
    is replayed too, into an empty table, with every batch written.
    """
    rows, random = max(1000, int(_MIXED_ROWS * scale)), np.random.default_rng(0)
    numbers = IdSampler([2 * rows], ZIPF_EXPONENT).draw(np.zeros(max(4096, int(8e6 * scale)), np.int64), random)
    columns = {"timestamps": time.time() - 7200 * random.random(rows), "scores": random.integers(1, 9, rows)}
    results: dict[str, Any] = {}
    for name, policy in policies.items():
        policy = policy | {"training_id_keep_count": int(0.8 * rows)} if name == "feature_score" else policy
        table = coldrow.Table("t", RandomRows(rows, DIM), ids=raw_ids(np.arange(rows)), eviction=policy, **columns)
        results[name] = _both_ways(folder, table, rows, raw_ids(numbers), 10, max(0.3, _MIXED_SECONDS * scale))
    for trace in traces[:1]:
        path, _, dtype = trace.rpartition(":")
        ids = np.frombuffer(lzma.decompress(Path(path).read_bytes()), dtype).astype(np.int64)
        distinct = len(np.unique(ids))
        policy = {"kind": "feature_score", "training_id_keep_count": distinct // 4}
        table = coldrow.Table("t", np.empty((0, DIM), np.float32), ids=[], eviction=policy)
        results[Path(path).name] = _both_ways(folder, table, distinct, ids, 1, float("inf"))
    return results


def _both_ways(folder: Path, table: coldrow.Table, rows: int, *traffic: Any) -> dict[str, Any]:
    results = {}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = coldrow.export_tables(Path(scratch) / "model", [table], dense=_Scorer())
        settings = {"cache_size": int(rows * ROW_BYTES * CACHE_SHARE), "evict_seconds": 1, "dense_threads": 1}
        for prefetch in (True, False):
            with ServerProcess(path, state_dir=Path(scratch) / str(prefetch), prefetch=prefetch, **settings) as server:
                results[f"prefetch {'on' if prefetch else 'off'}"] = _drive(server, *traffic)
    return results


def _drive(server: ServerProcess, ids: np.ndarray, written_every: int, seconds: float) -> dict[str, float]:
    size, lengths = _REQUEST_BAGS * _BAG_IDS, np.full(_REQUEST_BAGS, _BAG_IDS)
    batches, fresh = (
        enumerate(ids[: len(ids) // size * size].reshape(-1, size)),
        RandomRows(size, DIM).narrow(0, 0, size),
    )
    latencies: list[float] = []

    def call(_: int) -> None:
        for number, batch_ids in batches:
            if (began := time.monotonic()) > started + seconds:
                return
            assert np.isfinite(client.predict(None, {"t": (batch_ids, lengths)})["default"]).all()
            latencies.append(time.monotonic() - began)
            if number % written_every == 0:
                distinct, counts = np.unique(batch_ids, return_counts=True)
                client.update({"t": (distinct, fresh[: len(distinct)], counts)})

    with AdminClient(server.target) as client, ThreadPoolExecutor(_CALLERS) as pool:
        started = time.monotonic()
        list(pool.map(call, range(_CALLERS)))
        took, metrics = time.monotonic() - started, client.metrics()
    hits, misses = (metrics.total(f"cache_{name}_total") for name in ("hits", "misses"))
    return {
        "ids a second": size * len(latencies) / took,
        "p99 ms": 1e3 * float(np.quantile(latencies, 0.99)),
        "rows written a second": metrics.total("update_upserts_total") / took,
        "hit rate": hits / max(1, hits + misses),
        "unknown share": metrics.total("unknown_ids_total") / metrics.total("lookups_total"),
        "rows evicted": metrics.total("update_evicted_rows_total"),
    }
