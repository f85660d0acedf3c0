"""One process's share of the load: sends requests on a schedule, and times the answers."""

import functools
import math
import queue
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np

from ..client import Client
from ..connection import typed_error
from .traffic import Requests

NOT_SENT = "NOT_SENT"  # The status of a request that fell due while too many were unanswered.
_MAX_PENDING = 4096
_MAX_PENDING_BYTES = 256 << 20
_PROGRESS_SECONDS = 0.25
_CATCH_UP_SECONDS = 0.25
_BUCKETS_PER_E = 200


class Histogram:
    """Durations, to within 0.3%, in memory that does not grow with their number."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()

    def add(self, seconds: float) -> None:
        self.counts[round(math.log(max(seconds, 1e-6)) * _BUCKETS_PER_E)] += 1

    def quantile_ms(self, share: float) -> float | None:
        """The least duration that this share of them do not exceed."""
        if not self.counts:
            return None
        buckets, counts = zip(*sorted(self.counts.items()), strict=True)
        index = np.searchsorted(np.cumsum(counts), share * sum(counts) - 1e-9)
        return 1e3 * math.exp(buckets[index] / _BUCKETS_PER_E)


@dataclass(frozen=True)
class Schedule:
    """Times are of `time.monotonic`, which processes share. Measuring runs from `measure_from` to `end`."""

    rate: float  # Of Poisson arrivals, or 0 for a closed loop
    concurrency: int  # with this many requests under way.
    start: float
    measure_from: float
    end: float


@dataclass
class Tally:
    """Of the requests that were due while measuring."""

    latency: Histogram = field(default_factory=Histogram)  # Of those that succeeded.
    lag: Histogram = field(default_factory=Histogram)  # From due to sent.
    statuses: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)  # A message for each failing status.
    completed: int = 0  # Successes that arrived while measuring, whenever they were due.
    behind: int = 0  # Due, but the time ran out before the sender got to them.
    seconds: float = 0
    cpu_seconds: float = 0
    trace_ended: bool = False
    trace_counts: tuple[int, int, int] = (0, 0, 0)  # The arguments of `trace_notes`, since the sender began.


class Sender(Client):
    """Sends bytes and never parses an answer. The keywords are those of `Client`."""

    def __init__(self, requests: Requests, rng: np.random.Generator, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._requests, self._payloads, self._rng = requests, iter(requests), rng
        self._methods = [c.unary_unary(f"/coldrow.v1.Inference/{requests.method}") for c in self._channels]
        self._answers: queue.SimpleQueue[tuple[float, float, Any]] = queue.SimpleQueue()

    def connect(self) -> None:
        """Tries each connection, so that a request which can never work fails with the server's reason."""
        for method, payload in zip(self._methods, self._requests.without_trace(), strict=False):
            try:
                method(payload, metadata=self._metadata, timeout=max(self._timeout or 0, 60))
            except grpc.RpcError as error:
                raise typed_error(error, self._target) from None

    def run(self, schedule: Schedule, progress: Callable[[int, int], None]) -> Tally:
        """`progress` is told now and then how many requests have succeeded and failed, warm-up included."""
        self._schedule, self._tally = schedule, Tally()
        self._pending = self._succeeded = self._failed = 0
        tally, rate, end = self._tally, schedule.rate, schedule.end
        payload = next(self._payloads, None)
        time.sleep(max(0, schedule.start - time.monotonic()))
        due, report_at, cpu_before, sent = schedule.start + self._gap(), schedule.start, None, 0

        while (now := time.monotonic()) < end + (
            _CATCH_UP_SECONDS if rate and due < end else 0
        ) and payload is not None:
            if cpu_before is None and now >= schedule.measure_from:
                cpu_before = time.process_time()
            if now >= report_at:
                progress(self._succeeded, self._failed)
                report_at = now + _PROGRESS_SECONDS
            if not (due <= now if rate else self._pending < schedule.concurrency):
                self._collect(min(due if rate else end, end, report_at) - now)
                continue
            due = due if rate else now
            if rate and (self._pending >= _MAX_PENDING or self._pending * len(payload) > _MAX_PENDING_BYTES):
                self._count(due, now, NOT_SENT, "Too many requests were unanswered for the client to send more.")
            else:
                method = self._methods[sent % len(self._methods)]
                call = method.future(payload, metadata=self._metadata, timeout=self._timeout)
                call.add_done_callback(functools.partial(self._on_answer, due))
                if due >= schedule.measure_from:
                    tally.lag.add(now - due)
                self._pending, sent, payload = self._pending + 1, sent + 1, next(self._payloads, None)
            due += self._gap()
            self._collect(0)

        tally.trace_ended = payload is None
        if rate and not tally.trace_ended:
            tally.behind = max(0, math.ceil((end - max(due, schedule.measure_from)) * rate))
        tally.cpu_seconds = 0 if cpu_before is None else time.process_time() - cpu_before
        while self._pending:  # Each has a deadline.
            self._collect(_PROGRESS_SECONDS)
        tally.seconds = max(0, min(time.monotonic(), end) - schedule.measure_from)
        tally.trace_counts = (self._requests.trace_ids, self._requests.folded_ids, self._requests.cut_bags)
        progress(self._succeeded, self._failed)
        return tally

    def _gap(self) -> float:
        return self._rng.exponential(1 / self._schedule.rate) if self._schedule.rate else 0

    def _on_answer(self, due: float, call: Any) -> None:
        self._answers.put((due, time.monotonic(), call))

    def _collect(self, wait: float) -> None:
        """Counts the answers that have come, waiting this long for the first."""
        while wait > 0 or not self._answers.empty():
            try:
                due, answered, call = self._answers.get(timeout=max(wait, 0))
            except queue.Empty:
                return
            self._pending, wait = self._pending - 1, 0
            status = call.code().name
            self._count(due, answered, status, "" if status == "OK" else call.details())

    def _count(self, due: float, answered: float, status: str, message: str) -> None:
        tally, schedule, ok = self._tally, self._schedule, status == "OK"
        self._succeeded, self._failed = self._succeeded + ok, self._failed + (not ok)
        tally.completed += ok and schedule.measure_from <= answered < schedule.end
        if due >= schedule.measure_from:
            tally.statuses[status] += 1
            if ok:
                tally.latency.add(answered - due)
            else:
                tally.examples.setdefault(status, message or status)
