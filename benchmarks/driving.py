"""Starting, warming and loading a server for a workload."""

import itertools
import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import grpc

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.clients.load.results import Step
from coldrow.clients.load.runner import LoadRunner
from coldrow.clients.load.search import bisect_rate
from coldrow.process import ServerProcess
from coldrow.protos import coldrow_v1_pb2 as pb
from coldrow.workload.traffic import Requests, Traffic

from .measure import MedianRange, cpu_seconds
from .workloads import CACHE_SHARE, ZIPF_EXPONENT, Paced, Workload

_SEARCH_STEPS = 8
_SETTLED_HIT_RATE = 0.005
_MOST_WARM_UP_STEPS = 12
WARM_UP_IDS_A_CACHED_ROW = 20


def traffic_of(workload: Workload, zipf: float = ZIPF_EXPONENT) -> Traffic:
    """Returns traffic with a new seed each time, so that no request is ever sent twice."""
    return Traffic(batch=workload.samples, zipf=zipf, bag_lengths=workload.lengths)


def serve(workload: Workload, path: Path, cache_share: float = CACHE_SHARE, **settings: Any) -> ServerProcess:
    return ServerProcess(path, cache_size=int(workload.ssd_bytes * cache_share), **settings)


def metadata_of(server: ServerProcess) -> pb.ModelMetadata:
    with coldrow.Client(server.target) as client:
        return client.metadata()


def warm_up(
    server: ServerProcess, workload: Workload, zipf: float = ZIPF_EXPONENT, seconds: float = 90
) -> dict[str, float]:
    """Brings the cache to its steady state with lookups of the workload's ids, which skip the dense part.

    Returns how far it got, as it has a time limit.
    """
    metadata = metadata_of(server)
    features = [feature for feature in metadata.features if feature.name in workload.ssd_tables]
    lookups = pb.ModelMetadata(features=features, tables=metadata.tables, embeddings=metadata.embeddings)
    repeats = 8192 // sum(workload.lengths[name] for name in workload.ssd_tables)
    lengths = {name: workload.lengths[name] * repeats for name in workload.ssd_tables}
    requests = iter(Requests(lookups, Traffic(zipf=zipf, bag_lengths=lengths)))

    deadline = time.monotonic() + seconds
    with grpc.insecure_channel(server.target) as channel, AdminClient(server.target) as admin:
        look_up = channel.unary_unary("/coldrow.v1.Inference/Lookup")
        before = admin.metrics()
        while True:
            for call in [look_up.future(request) for request in itertools.islice(requests, 32)]:
                if call.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:  # A short queue does not take them all.
                    call.result()
            metrics = admin.metrics()
            ids_a_row = metrics.since(before).total("lookups_total") / max(1, metrics.total("cache_rows"))
            if ids_a_row >= WARM_UP_IDS_A_CACHED_ROW or time.monotonic() > deadline:
                filled = metrics.total("cache_used_bytes") / max(1, metrics.total("cache_size_bytes"))
                return {"ids a cached row": ids_a_row, "cache filled": filled}


class Contender(LoadRunner):
    """A server under a workload's traffic, and what has been measured of it."""

    def __init__(
        self,
        target: str,
        pid: int,
        workload: Paced,
        zipf: float = ZIPF_EXPONENT,
        traffic: Traffic | None = None,
        **options: Any,
    ) -> None:
        super().__init__({"target": target}, traffic or traffic_of(workload, zipf), **options)
        self.pid, self.workload = pid, workload
        self.saturated: list[Step] = []
        self._best: list[Step] = []
        self._cpu_ms: list[float] = []

    @classmethod
    def of(cls, server: ServerProcess, workload: Paced, zipf: float = ZIPF_EXPONENT, **options: Any) -> Self:
        return cls(server.target, server.process.pid, workload, zipf, **options)

    def measure(self, **load: Any) -> Step:
        step = super().measure(**load)
        if step.trace_ended:
            raise AssertionError("The trace ran out during a measurement. Give a longer one, or shorter steps.")
        return step

    def settle(self) -> list[float]:
        """Saturates the server until its hit rate has stopped rising, and returns the hit rate of each step."""
        rates: list[float] = []
        while len(rates) < (_MOST_WARM_UP_STEPS if self.workload.scale == 1 else 1):
            rates.append(self.measure(concurrency=16, seconds=self.workload.step_seconds).server.hit_rate or 0)
            if len(rates) > 2 and rates[-1] - rates[-2] < _SETTLED_HIT_RATE:
                break
        return rates

    def saturate(self, share: float = 1) -> float:
        """Requests a second in a closed loop, over that share of the usual time."""
        seconds, cpu_before = share * self.workload.step_seconds, cpu_seconds(self.pid)
        in_flight, ramp = max(self.workload.in_flight, 128 // self.workload.samples), self.workload.ramp_seconds
        step = self.measure(concurrency=in_flight, seconds=seconds, warm_up=ramp)
        if step.errors:
            raise AssertionError(f"Requests failed: {step.error_examples}")
        self.saturated.append(step)
        cpu = (cpu_seconds(self.pid) - cpu_before) * seconds / (seconds + ramp)
        self._cpu_ms.append(1e3 * cpu / max(1, step.succeeded))
        return step.throughput

    def at_rate(self, rate: float, share: float = 1) -> Step:
        seconds = self.workload.step_seconds
        return self.measure(rate=rate, seconds=share * seconds, warm_up=seconds / 8)

    def search(self) -> float:
        """The highest Poisson rate that keeps p99 within the bound without errors, to within 5%. 0 if none does."""
        guess = self._best[-1].rate if self._best else 0.75 * self.saturated[-1].throughput
        steps = _SEARCH_STEPS if self.workload.scale == 1 else 1
        best = bisect_rate(self._best_of_two, self.workload.p99_ms, guess or 1, steps=steps, stride=1.2)
        self._best += [best] if best else []
        return (best and best.rate) or 0

    def _best_of_two(self, rate: float) -> Step:
        """Gives a failed step a second try, as on a shared host one stall of a tenth of a second fails any rate."""
        step = self.at_rate(rate)
        may_be_chance = not step.within(self.workload.p99_ms) and rate < 0.9 * max(
            each.throughput for each in self.saturated
        )
        return self.at_rate(rate) if may_be_chance else step

    def summary(self) -> dict[str, float | None]:
        """Returns medians. Latency is taken at the highest rate within the bound, and the rest at saturation."""
        return {
            "hit rate": _median(step.server.hit_rate for step in self.saturated),
            "reads a request": _median(step.server.reads_per_request for step in self.saturated),
            "server CPU ms a request": _median(self._cpu_ms),
            "client CPU ms a request": _median(step.client_cpu_ms_per_request for step in self.saturated),
            "hit rate within p99": _median(step.server.hit_rate for step in self._best),
            "share of steps limited by the client": _share(step.client_limit for step in self.saturated + self._best),
            "p50 ms": _median(step.latency_ms["p50"] for step in self._best),
            "p99 ms": _median(step.latency_ms["p99"] for step in self._best),
        }


def p99_of(steps: list[Step]) -> MedianRange:
    return MedianRange.of([step.latency_ms["p99"] or 0 for step in steps])


def _share(flags: Iterable[object]) -> float:
    return statistics.fmean(map(bool, flags))


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
