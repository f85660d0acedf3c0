"""Drives a server from spawned processes, one level of load at a time."""

import contextlib
import datetime
import multiprocessing
import signal
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Self

import numpy as np

from ...errors import ColdrowError, InvalidArgumentError
from ...protos import coldrow_v1_pb2 as pb
from ...workload.rankings import requests_for
from ...workload.traffic import Traffic, trace_notes
from ..admin import AdminClient, Metrics
from .results import Reading, Report, ServerCost, Step, load_name
from .sender import Schedule, Sender, Tally

_LEAD_SECONDS = 0.05
_PREPARED_MARGIN = 1.2
_START_SECONDS = 120
_GRACE_SECONDS = 30
# Reading the metrics takes the server's time, so it is done rarely while measuring.
_WARM_UP_READING_SECONDS = 0.5
_MEASURED_READING_SECONDS = 5


class Progress(NamedTuple):
    load: str
    warm_up: bool
    elapsed: float
    total: float
    succeeded: int
    failed: int
    hit_rate: float | None


class LoadRunner:
    """Each `measure` adds a step to `report`. No request is sent twice.

    `connection` has the `target`, `token` and `tls` of `Client`. Each process opens `connections`,
    and `timeout` is each request's deadline. With `http_port`, the load goes to that port of the target's host.
    As processes are spawned, a script that uses this
    needs `if __name__ == "__main__"`.
    """

    def __init__(
        self,
        connection: Mapping[str, Any],
        traffic: Traffic,
        *,
        model: str | None = None,
        version: int | None = None,
        processes: int = 1,
        connections: int = 1,
        timeout: float = 10,
        on_progress: Callable[[Progress], None] = lambda _: None,
        http_port: int | None = None,
    ) -> None:
        if processes < 1 or not 0 < timeout <= 3600:
            raise InvalidArgumentError("A load test needs at least one process, and a timeout of up to 3600 seconds.")
        self._timeout, self._on_progress = timeout, on_progress
        self._admin = AdminClient(**connection, model=model, timeout=5, retries=0)
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []
        try:
            metadata = self._admin.metadata(version=version, timeout=600 if version else 30)
            requests = requests_for(metadata, traffic)
            self.report = Report(
                created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
                target=connection["target"],
                model=metadata.name,
                version=metadata.version,
                method=requests.method.lower(),
                traffic=traffic,
                processes=processes,
                connections=connections,
                trace=requests.trace.summarize() if requests.trace else None,
            )
            self._traffic_notes = requests.notes()
            if not version:
                self._traffic_notes += self._split_notes(metadata.name)
            keywords = {**connection, "connections": connections, "timeout": timeout}
            if http_port:
                keywords["http_port"] = http_port
                self._traffic_notes.append(f"The requests went to the HTTP port {http_port}, in KServe's binary form.")
            context = multiprocessing.get_context("spawn")
            for part in range(processes):
                ours, theirs = context.Pipe()
                arguments = (theirs, keywords, metadata.SerializeToString(), traffic, version or 0, part, processes)
                process = context.Process(target=_work, args=arguments, daemon=True)
                process.start()
                theirs.close()
                self._processes.append(process)
                self._pipes.append(ours)
            for pipe in self._pipes:
                _receive(pipe, _START_SECONDS)
        except BaseException:
            self.close()
            raise
        self._began = time.monotonic()

    def measure(
        self, *, rate: float | None = None, concurrency: int | None = None, seconds: float = 10, warm_up: float = 0
    ) -> Step:
        """Runs an open loop at `rate` requests a second, or a closed loop with `concurrency` requests under way.

        Measuring follows the warm-up without a pause.
        """
        if (rate is None) == (concurrency is None) or not 0 < (rate or concurrency or 0) <= 1e7:
            raise InvalidArgumentError("Give either a rate or a concurrency, above 0 and up to ten million.")
        if not (0 < seconds <= 1e6 and 0 <= warm_up <= 1e6):
            raise InvalidArgumentError("The duration is above 0 and the warm-up at least 0, up to a million seconds.")
        expected_rate = rate or max((step.throughput for step in self.report.steps), default=0)
        self._prepare(_PREPARED_MARGIN * expected_rate * (warm_up + seconds))
        metrics = self._metrics()
        start, count = time.monotonic() + _LEAD_SECONDS, len(self._pipes)
        whole = Schedule(rate or 0, concurrency or 0, start, start + warm_up, start + warm_up + seconds)
        for part, pipe in enumerate(self._pipes):
            share = len(range(part, whole.concurrency, count))
            with contextlib.suppress(OSError):  # Receiving will say that the process has died.
                pipe.send(Schedule(whole.rate / count, share, start, whole.measure_from, whole.end))
        tallies, server = self._follow(whole, metrics)
        step = Step.of(rate, concurrency, tallies, server)
        if step.trace_ended and not (step.succeeded or step.errors or self.report.steps):
            raise InvalidArgumentError(
                "The trace ended during the warm-up, and is never replayed, as that would measure only the cache. "
                "Lower --warm-up, --batch or the load, or give a longer trace."
            )
        if step.succeeded or step.errors or not step.trace_ended:
            self.report.steps.append(step)
        counts = map(sum, zip(*(tally.trace_counts for tally in tallies), strict=True))
        ended = [f"The trace ended after {step.seconds:.1f} s at {step.load}, and with it the test."]
        self.report.notes = [*self._traffic_notes, *trace_notes(*counts), *(ended if step.trace_ended else [])]
        return step

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        for pipe in self._pipes:
            pipe.close()
        self._admin.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _split_notes(self, model: str) -> list[str]:
        try:
            statuses = [status for status in self._admin.models() if status.name == model]
        except ColdrowError:  # The server is too busy to list its models.
            return []
        shares = {version: share for status in statuses for version, share in status.split.shares.items()}
        if len(shares) < 2:
            return []
        parts = ", ".join(f"version {version} gets {share:g}%" for version, share in sorted(shares.items()))
        return [f"The requests are split: {parts}. To measure one version, give --version."]

    def _prepare(self, requests: float) -> None:
        for pipe in self._pipes:
            with contextlib.suppress(OSError):  # Receiving will say that the process has died.
                pipe.send(int(requests / len(self._pipes)))
        for pipe in self._pipes:
            _receive(pipe, _START_SECONDS)

    def _follow(self, schedule: Schedule, latest: Metrics | None) -> tuple[list[Tally], ServerCost]:
        """Passes on progress and reads the server's metrics, until every process has reported."""
        tallies: dict[Any, Tally] = {}
        counts: dict[Any, tuple[int, int]] = {}
        first, warming = latest, schedule.measure_from > schedule.start
        load, timeline = load_name(schedule.rate, schedule.concurrency), self.report.timeline
        warm_up_gap = max(_WARM_UP_READING_SECONDS, (schedule.measure_from - schedule.start) / 100)
        read_at = schedule.start
        while len(tallies) < len(self._pipes):
            if warming:
                due = min(read_at + warm_up_gap, schedule.measure_from)
            else:
                due = read_at + _MEASURED_READING_SECONDS
                due = due if due < schedule.end - 1 else float("inf")
            waiting = [pipe for pipe in self._pipes if pipe not in tallies]
            ready: list[Any] = wait(waiting, min(1, max(0, due - time.monotonic())))
            for pipe in ready:
                message = _receive(pipe, 0)
                (tallies if isinstance(message, Tally) else counts)[pipe] = message
            now = time.monotonic()
            if now > schedule.end + self._timeout + _GRACE_SECONDS:
                raise ColdrowError("A process of the load test stopped answering. Is this machine out of memory?")
            if now >= due or len(tallies) == len(self._pipes):
                earlier, latest, read_at = latest, self._metrics(), now
                if (hit_rate := ServerCost.between(earlier, latest, self.report.model).hit_rate) is not None:
                    timeline.append(Reading(seconds=now - self._began, hit_rate=hit_rate, warm_up=warming))
                if warming and now >= schedule.measure_from:
                    first, warming = latest, False
            succeeded, failed = (sum(count[index] for count in counts.values()) for index in (0, 1))
            elapsed, total = now - schedule.start, schedule.end - schedule.start
            hit_rate = timeline[-1].hit_rate if timeline else None
            self._on_progress(Progress(load, warming, elapsed, total, succeeded, failed, hit_rate))
        return list(tallies.values()), ServerCost.between(first, latest, self.report.model)

    def _metrics(self) -> Metrics | None:
        """Returns None when the server is too busy or gone, which the errors of the load's requests will show."""
        try:
            return self._admin.metrics()
        except ColdrowError:
            return None


def _receive(pipe: Connection, timeout: float) -> Any:
    try:
        if not pipe.poll(timeout):
            raise ColdrowError(f"A process of the load test did not start in {timeout} s. Lower --processes.")
        message = pipe.recv()
    except (EOFError, OSError):
        raise ColdrowError("A process of the load test died. Is this machine out of memory?") from None
    if isinstance(message, ColdrowError):
        raise message
    return message


def _work(
    pipe: Connection, keywords: dict[str, Any], metadata: bytes, traffic: Traffic, version: int, part: int, parts: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # When the parent is gone, the next use of the pipe fails, and so the load stops.
    with contextlib.suppress(EOFError, BrokenPipeError, ConnectionResetError):
        try:
            model = pb.ModelMetadata.FromString(metadata)
            requests = requests_for(model, traffic, version=version, part=part, parts=parts)
            sender_type: Any = Sender
            if "http_port" in keywords:
                from .http_sender import HttpSender as sender_type
            with sender_type(requests, np.random.default_rng([traffic.seed, part, 1]), **keywords) as sender:
                sender.connect()
                pipe.send(None)
                while True:
                    if isinstance(order := pipe.recv(), Schedule):
                        pipe.send(sender.run(order, lambda *counts: pipe.send(counts)))
                    else:
                        sender.prepare(order)
                        pipe.send(None)
        except ColdrowError as error:
            pipe.send(error)
