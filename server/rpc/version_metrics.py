"""The metrics of each loaded version, by which a rollout is judged. Triton's statistics are made from them too."""

import bisect
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Literal

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from ..devices.batch import Batch
from ..runtime.request import Request

Role = Literal["answer", "shadow"]
_LABELS = ["model", "version", "role"]
_DIFFERENCES = [0, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1, 10]


class _Series:
    def __init__(self, bounds: int) -> None:
        self.statuses: Counter[str] = Counter()
        self.buckets, self.differences = [0] * (bounds + 1), [0] * (len(_DIFFERENCES) + 1)
        self.seconds = self.failed_seconds = self.queue_seconds = self.sparse_seconds = self.dense_seconds = 0.0
        self.batches = self.ended_at = self.difference = 0.0
        self.samples = 0


class VersionMetrics:
    """Its owner holds a lock around each call."""

    def __init__(self, seconds_bounds: Sequence[float]) -> None:
        self._bounds = seconds_bounds
        self._series: dict[tuple[str, int, Role], _Series] = defaultdict(lambda: _Series(len(seconds_bounds)))

    def count(
        self, key: tuple[str, int, Role], status: str, seconds: float, request: Request | None, batch: Batch | None
    ) -> None:
        series = self._series[key]
        series.statuses[status] += 1
        if status != "OK" or not (request and batch):
            series.failed_seconds += seconds * (status != "OK")
            return
        series.buckets[bisect.bisect_left(self._bounds, seconds)] += 1
        series.seconds += seconds
        series.queue_seconds += request.queue_seconds
        series.sparse_seconds += batch.sparse_seconds
        series.dense_seconds += batch.dense_seconds
        series.samples += request.samples
        series.batches += 1 / len(batch.bags)
        series.ended_at = time.time()

    def count_difference(self, key: tuple[str, int, Role], difference: float) -> None:
        """Infinity, for answers that cannot be compared, counts in the last bucket and not in the sum."""
        series = self._series[key]
        series.differences[bisect.bisect_left(_DIFFERENCES, difference)] += 1
        series.difference += difference if difference < float("inf") else 0

    def keep_only(self, versions: Container[tuple[str, int]]) -> None:
        """A server that gets a version every hour must not gather series for ever."""
        for key in [key for key in self._series if key[:2] not in versions]:
            del self._series[key]

    def families(self) -> Iterator[Metric]:
        def counter(name: str, description: str, *more: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"coldrow_version_{name}", description, labels=[*_LABELS, *more])

        requests = counter("requests", "A version's requests by status.", "status")
        stages = counter("stage_seconds", "Time of its successful requests in a stage, and of failed ones.", "stage")
        samples, batches = counter("samples", "Samples that it answered."), counter("batches", "Batches that it ran.")
        latency = HistogramMetricFamily("coldrow_version_request_seconds", "Its time to answer.", labels=_LABELS)
        last = GaugeMetricFamily("coldrow_version_last_answer_time_seconds", "When it last answered.", labels=_LABELS)
        differences = HistogramMetricFamily(
            "coldrow_shadow_difference", "The largest difference from the answer that was sent.", labels=_LABELS[:2]
        )
        for (model, version, role), series in self._series.items():
            labels = [model, str(version), role]
            for status, count in series.statuses.items():
                requests.add_metric([*labels, status], count)
            for stage in ("queue", "sparse", "dense", "failed"):
                stages.add_metric([*labels, stage], getattr(series, f"{stage}_seconds"))
            samples.add_metric(labels, series.samples)
            batches.add_metric(labels, series.batches)
            latency.add_metric(labels, _cumulative(self._bounds, series.buckets), series.seconds)
            last.add_metric(labels, series.ended_at)
            if role == "shadow":
                differences.add_metric(labels[:2], _cumulative(_DIFFERENCES, series.differences), series.difference)
        yield from (requests, stages, samples, batches, latency, last, differences)


def _cumulative(bounds: Sequence[float], counts: list[int]) -> list[tuple[str, float]]:
    return list(zip([*(str(float(bound)) for bound in bounds), "+Inf"], itertools.accumulate(counts), strict=True))
