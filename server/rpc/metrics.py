"""Prometheus metrics. Requests only add to plain counters, and a scrape turns those into families."""

import bisect
import itertools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from ..devices.batch import Batch
from ..errors import UnavailableError
from ..models.loaded_model import Host
from ..models.repository import Repository
from ..runtime.request import Request
from ..updates.writer.client import WriterClient
from .admission import Admission
from .version_metrics import VersionMetrics

Labels = tuple[str, ...]
_SECONDS = [scale * step for scale in (1e-4, 1e-3, 1e-2, 1e-1, 1) for step in (1, 1.5, 2.5, 4, 6)] + [10, 30]
_COUNTS = [0, *(2**power for power in range(17))]
_TABLE_COUNTERS = {
    "lookups": "Ids looked up in SSD shards.",
    "cache_hits": "Of those, the ones that the cache held.",
    "cache_misses": "Of those, the ones that it did not.",
    "unknown_ids": "Of those, the ones that a virtual table has no row for.",
    "repeated_lookups": "Of those, the ones pooled again from copies, as their cached rows may have been replaced.",
    "ssd_reads": "Pages read, warm-ups included.",
}
_UPDATE_COUNTERS = {
    "batches": "Update batches applied.",
    "duplicates": "Update batches that their publisher had sent before.",
    "skipped": "Bad messages of the shared log.",
    "unclaimed": "Update batches of a lineage that no loaded version had.",
    "upserts": "Rows written.",
    "deletes": "Rows deleted.",
    "compactions": "Compactions, those that evict included.",
    "copied_bytes": "Unchanged files that compactions copied, as the state disk has no hard links.",
}
_UPDATE_GAUGES = {
    "sequence": "The last update.",
    "log_bytes": "The batches that the update log keeps.",
    "overlay_fullness": "From 0 to 1. Compaction starts at a half, and updates wait at 1.",
    "queued": "Updates that wait or are being written. Past 64, they are refused.",
    "lag_messages": "Messages of the shared log that are known and not yet applied.",
    "lag_seconds": "Time since this server was last known to have all of the shared log.",
}
_CACHE_GAUGES = {
    "size_bytes": "The cache's budget, for rows and index.",
    "used_bytes": "How much of the budget is in use.",
    "rows": "Rows in the cache.",
}


class _Histogram:
    def __init__(self, name: str, description: str, labels: Labels, bounds: Iterable[float]) -> None:
        self._head = (f"coldrow_{name}", description)
        self._labels = labels
        self.bounds = [float(f"{bound:.6g}") for bound in bounds]
        # A count for each bound, one for the rest, and the sum.
        self.series: dict[Labels, list[float]] = defaultdict(lambda: [0] * (len(self.bounds) + 2))

    def family(self) -> Metric:
        family = HistogramMetricFamily(*self._head, labels=self._labels)
        for labels, series in self.series.items():
            bounds = [*map(str, self.bounds), "+Inf"]
            family.add_metric(labels, list(zip(bounds, itertools.accumulate(series[:-1]), strict=True)), series[-1])
        return family


class Metrics:
    """Labels hold only the names of served models and their tables, never text from a request."""

    def __init__(
        self,
        repository: Repository,
        host: Host,
        queue_depth: Callable[[], int],
        writer: WriterClient | None,
        admission: Admission,
    ) -> None:
        self._writer, self._admission = writer, admission
        self._repository = repository
        self._store, self._shard_servers = host.store, host.shard_servers
        self._queue_depth = queue_depth
        self._process = ProcessCollector(registry=None)
        self._lock = threading.Lock()
        self._requests: Counter[Labels] = Counter()
        self._out_of_range: Counter[Labels] = Counter()
        self._nan_scores: Counter[Labels] = Counter()
        self._vectors: Counter[Labels] = Counter()
        self._slow_paths: Counter[Labels] = Counter()
        model = ("model",)
        self._latency = _Histogram("request_seconds", "Time to answer a request.", ("model", "method"), _SECONDS)
        self._stages = _Histogram(
            "stage_seconds",
            "Time of a request in a stage: decode, queue, sparse, dense.",
            ("model", "stage"),
            _SECONDS,
        )
        self._batch_samples = _Histogram("batch_samples", "Samples in a batch.", model, _COUNTS)
        self._batch_requests = _Histogram("batch_requests", "Requests merged into a batch.", model, _COUNTS)
        self._reads = _Histogram("reads_per_request", "A request's share of its batch's reads.", model, _COUNTS)
        self._read_seconds = _Histogram("read_seconds", "Time until all reads of a batch are in.", model, _SECONDS)
        self._versions = VersionMetrics(self._latency.bounds)

    def count_call(
        self,
        model: str,
        version: int,
        method: str,
        status: str,
        seconds: float,
        began: float,
        request: Request | None,
        batch: Batch | None,
    ) -> None:
        """A batch is counted with the first of its requests. `version` is 0 for a call that computes nothing."""
        with self._lock:
            self._requests[model, method, status] += 1
            if version:
                self._versions.count((model, version, "answer"), status, seconds, request, batch)
            if not (request and batch):
                return
            observed: list[tuple[_Histogram, Labels, float, int]] = [
                (self._latency, (model, method), seconds, 1),
                (self._stages, (model, "decode"), request.queued_at - began, 1),
                (self._stages, (model, "queue"), request.queue_seconds, 1),
            ]
            if not batch.is_counted:
                batch.is_counted, requests = True, len(batch.bags)
                observed += [
                    (self._batch_samples, (model,), sum(batch.samples), 1),
                    (self._batch_requests, (model,), requests, 1),
                    (self._stages, (model, "sparse"), batch.sparse_seconds, requests),
                    (self._reads, (model,), batch.reads / requests, requests),
                ]
                if batch.dense_seconds:
                    observed.append((self._stages, (model, "dense"), batch.dense_seconds, requests))
                if batch.reads:
                    observed.append((self._read_seconds, (model,), batch.read_seconds, 1))
                if batch.slow_path:
                    self._slow_paths[model, batch.slow_path] += 1
                if batch.stored_vectors or batch.stale_vectors:
                    self._vectors[model, "stored"] += batch.stored_vectors
                    self._vectors[model, "stale"] += batch.stale_vectors
                if batch.ids_out_of_range:
                    self._out_of_range[model,] += batch.ids_out_of_range
                if batch.nan_scores:
                    self._nan_scores[model, str(version)] += batch.nan_scores
            for histogram, labels, value, times in observed:
                series = histogram.series[labels]
                series[bisect.bisect_left(histogram.bounds, value)] += times
                series[-1] += value * times

    def count_shadow(
        self,
        model: str,
        version: int,
        status: str,
        seconds: float,
        request: Request | None = None,
        batch: Batch | None = None,
        difference: float | None = None,
    ) -> None:
        with self._lock:
            self._versions.count((model, version, "shadow"), status, seconds, request, batch)
            if difference is not None:
                self._versions.count_difference((model, version, "shadow"), difference)

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            models = self._repository.models.items()
            self._versions.keep_only({(name, model.version) for name, served in models for model in served.loaded()})
            histograms = (self._latency, self._stages, self._batch_samples, self._batch_requests)
            families = [
                _counter("requests", "Calls by status.", ("model", "method", "status"), self._requests),
                _counter("catalog_vectors", "Vectors in candidates' records.", ("model", "state"), self._vectors),
                _counter("out_of_range_ids", "Ids answered with zeros.", ("model",), self._out_of_range),
                _counter("nan_scores", "NaN values in the outputs.", ("model", "version"), self._nan_scores),
                _counter("slow_batches", "Batches that took a slower way.", ("model", "path"), self._slow_paths),
                *(histogram.family() for histogram in (*histograms, self._reads, self._read_seconds)),
                *self._versions.families(),
            ]
        yield from families
        yield _gauge("queue_depth", "Requests waiting for a batch.", (), {(): self._queue_depth()})
        yield from self._of_callers()
        yield from self._of_models()
        yield from self._of_updates()
        if self._shard_servers:
            description = "A front's calls: ok, failed, or so slow that another replica answered first."
            yield _counter("shard_calls", description, ("shard", "replica", "outcome"), self._shard_servers.counts())
        cache = self._store.cache_stats()
        for name, description in _CACHE_GAUGES.items():
            yield _gauge(f"cache_{name}", description, (), {(): cache[name]})
        yield _counter("cache_evictions", "Rows that left the cache.", (), {(): cache["evictions"]})
        yield _counter("handed_over_reads", "Reads that an I/O thread made.", (), {(): self._store.handed_over_reads()})
        yield _gauge(
            "memory_bytes",
            "Resident memory. A page that processes share counts once.",
            (),
            {(): _memory_bytes()},
        )
        yield _counter("cpu_seconds", "CPU time of the server.", (), {(): time.process_time()})
        yield from self._process.collect()

    def _of_callers(self) -> Iterator[Metric]:
        memory, dropped = self._admission.memory, {(what,): n for what, n in self._admission.dropped.items()}
        yield _gauge("request_memory_bytes", "What calls may hold.", (), {(): memory.limit_bytes})
        yield _gauge("request_memory_used_bytes", "What calls hold.", (), {(): memory.held_bytes})
        yield _counter("dropped_transfers", "Uploads and replies that were given up.", ("kind",), dropped)

    def _of_updates(self) -> Iterator[Metric]:
        try:
            models = self._writer.stats() if self._writer else None
        except UnavailableError:
            return
        if models is None:
            return
        for family, descriptions in ((_counter, _UPDATE_COUNTERS), (_gauge, _UPDATE_GAUGES)):
            for name, description in descriptions.items():
                values = {(model,): getattr(stats, name) for model, stats in models.items()}
                yield family(f"update_{name}", description, ("model",), values)
        evicted = {
            (model, table): rows
            for model, stats in models.items()
            for table, rows in sorted(stats.evicted_rows.items())
        }
        yield _counter("update_evicted_rows", "Rows that eviction has removed.", ("model", "table"), evicted)
        overlaid = {
            (name, str(model.version)): model.version in models[name].older_than_export
            for name, served in self._repository.models.items()
            if name in models
            for model in served.loaded()
        }
        description = "1 if live updates from before a version's export lie over its rows."
        yield _gauge("update_older_than_export", description, ("model", "version"), overlaid)

    def _of_models(self) -> Iterator[Metric]:
        models = self._repository.models
        tables = {(name, t): c for name, served in models.items() for t, c in served.table_counters().items()}
        for name, description in _TABLE_COUNTERS.items():
            yield _counter(name, description, ("model", "table"), {key: c[name] for key, c in tables.items()})

        versions: dict[Labels, float] = {}
        sizes: dict[Labels, float] = {}
        shares: dict[Labels, float] = {}
        operators: dict[Labels, float] = {}
        for name, served in models.items():
            if split := served.policy.split:
                shares |= {(name, str(share.version), "answer"): share.percent / 100 for share in split.shares}
                shares |= {
                    (name, str(share.version), "shadow"): share.percent / 100 for share in [split.shadow] if share
                }
            waiting = served.waiting_versions()
            versions |= {
                (name, str(version), "waiting" if version in waiting else "failed"): 1 for version in served.failures()
            }
            for model in served.loaded():
                versions[name, str(model.version), "serving" if model is served.serving else "loaded"] = 1
                if (scorer := model.pipeline.scorer) and (found := scorer.part.back_ends()):
                    for back_end in ("onnx_runtime", "native", "pytorch"):
                        operators[name, str(model.version), back_end] = getattr(found, back_end)
            if serving := served.serving:
                for table in serving.manifest.tables:
                    for shard in (shard for shard in table.shards if shard.is_held):
                        key = (name, serving.engine.placement.storage_of(shard))
                        sizes[key] = sizes.get(key, 0) + table.shard_bytes(shard)
        yield _gauge(
            "model_version",
            "Versions that serve, are loaded, wait for other servers or failed.",
            ("model", "version", "state"),
            versions,
        )
        yield _gauge(
            "version_share", "A version's share of a split, from 0 to 1.", ("model", "version", "role"), shares
        )
        yield _gauge("dense_operators", "The dense part's operators.", ("model", "version", "back_end"), operators)
        yield _gauge("table_bytes", "The serving version's rows, by storage.", ("model", "storage"), sizes)


def _memory_bytes() -> int:
    try:
        return 1024 * int(Path("/proc/self/smaps_rollup").read_text().partition("Pss:")[2].split()[0])
    except OSError:
        return 0


def _counter(name: str, description: str, labels: Labels, values: Mapping[Any, float]) -> Metric:
    return _filled(CounterMetricFamily(f"coldrow_{name}", description, labels=labels), values)


def _gauge(name: str, description: str, labels: Labels, values: Mapping[Any, float]) -> Metric:
    return _filled(GaugeMetricFamily(f"coldrow_{name}", description, labels=labels), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[Any, float]) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family
