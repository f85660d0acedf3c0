"""Runs several workers on one port, and replaces those that die. It serves no request itself."""

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import time
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from ..config.settings import Settings
from ..errors import ColdrowError, InvalidArgumentError, UnavailableError, UnusableGpuError
from ..models.footprint import Provision
from ..protos import processes_pb2 as pb
from ..system.error_messages import error_from_message, error_to_message
from ..system.imports import lasting_objects
from ..system.logs import configure_logging
from ..system.restarts import RestartBackoff
from ..system.scratch import scratch_folder
from ..system.signals import STOPPING_SECONDS, StopSignal
from ..updates.writer.client import WriterClient
from .listen import announce, reserve_port
from .metrics_port import Registry, serve_metrics
from .probes import ReportReady
from .worker_sockets import WorkerSockets

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.5


def supervise(settings: Settings, writer: WriterClient | None, provision: Provision, report_ready: ReportReady) -> None:
    if sys.platform != "linux":
        raise InvalidArgumentError("Several workers need Linux. Leave --workers at 1.")
    stop = StopSignal()

    with reserve_port(settings) as reserved, scratch_folder() as folder, contextlib.ExitStack() as other_ports:
        if settings.http_port is not None:
            http = other_ports.enter_context(reserve_port(settings, "http_port"))
            settings = settings.model_copy(update={"http_port": http.getsockname()[1]})
        port, sockets = reserved.getsockname()[1], WorkerSockets(folder, settings.workers)
        metrics_port = serve_metrics(settings, Registry(sockets.metrics))
        worker_settings = settings.model_copy(update={"port": port})
        workers = [_spawn(worker_settings, writer, provision, sockets, index) for index in range(settings.workers)]
        try:
            reports = [_next_report(pipe, stop) for _, pipe in workers]
            if None in reports and not stop.is_set():
                announce(settings, port, metrics_port, None)
                pairs = zip(workers, reports, strict=True)
                reports = [_next_report(pipe, stop) if first is None else first for (_, pipe), first in pairs]
            if not stop.is_set():
                report_ready(True)
                announce(settings, port, metrics_port, reports[0])
            restarts, starting = [RestartBackoff() for _ in workers], set[int]()
            while not stop.wait(_CHECK_SECONDS):
                if settings.health_port is not None:
                    report_ready(sockets.is_any_ready(stop.is_set))
                for index, (process, report) in enumerate(workers):
                    is_alive = process.is_alive()
                    if index in starting and _start_is_over(index, report, restarts[index], stop):
                        starting.remove(index)
                    if not is_alive and restarts[index].is_due:
                        starting.add(index)
                        log.error("worker ended, starting another", extra={"worker": index, "status": process.exitcode})
                        workers[index] = _spawn(worker_settings, writer, provision, sockets, index)
        finally:
            report_ready(False)
            is_clean = _stop_all([process for process, _ in workers], settings.drain_seconds + STOPPING_SECONDS + 1)
        if not is_clean:
            raise UnavailableError("A worker did not stop cleanly. The log above tells why.")


def _stop_all(processes: list[BaseProcess], seconds: float) -> bool:
    """Kills any worker that has not ended after `seconds`, such as a suspended one. Returns whether all ended well."""
    deadline = time.monotonic() + seconds
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    stuck = [process for process in processes if process.is_alive()]
    for process in stuck:
        log.error("a worker does not stop, killing it", extra={"pid": process.pid})
        process.kill()
    return not (stuck or any(process.exitcode == 1 for process in processes))


def _spawn(
    settings: Settings, writer: WriterClient | None, provision: Provision, sockets: WorkerSockets, index: int
) -> tuple[BaseProcess, Connection]:
    # Workers are never forked, because the threads of gRPC, PyTorch and coldrow would not come along.
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(
        target=_work, args=(settings, writer, provision, sockets, index, theirs), name=f"coldrow-{index}"
    )
    process.start()
    theirs.close()
    return process, ours


def _next_report(report: Connection, stop: StopSignal) -> list[str] | None:
    """Returns a ready worker's models. A worker that waits for other servers reports None first."""
    while not report.poll(0.1):
        if stop.is_set():
            return []
    try:
        outcome = pb.StartReport.FromString(report.recv_bytes())
    except EOFError:
        raise UnavailableError("A worker ended while it started. The log above tells why.") from None
    if outcome.HasField("error"):
        raise error_from_message(outcome.error)
    return [os.fsdecode(model) for model in outcome.ready.models] if outcome.HasField("ready") else None


def _start_is_over(index: int, report: Connection, restarts: RestartBackoff, stop: StopSignal) -> bool:
    try:
        while report.poll():
            if _next_report(report, stop) is not None:
                restarts.succeeded()
                return True
    except UnusableGpuError:  # Even a new process cannot use it. Only a new container, or another host, may.
        raise
    except ColdrowError:
        log.error("worker did not start", extra={"worker": index, "pause_seconds": restarts.failed()})
        return True
    return False


def _work(
    settings: Settings,
    writer: WriterClient | None,
    provision: Provision,
    sockets: WorkerSockets,
    index: int,
    report: Connection,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to all; the supervisor decides.
    configure_logging(settings.log_format, settings.log_level, worker=index)
    with lasting_objects():
        from .worker import Worker

    has_started = False

    def report_models(models: list[str] | None) -> None:
        nonlocal has_started
        has_started = models is not None
        if models is None:
            outcome = pb.StartReport(waiting=pb.Empty())
        else:
            outcome = pb.StartReport(ready=pb.StartReport.Ready(models=map(os.fsencode, models)))
        report.send_bytes(outcome.SerializeToString())

    try:
        Worker(settings, writer, provision, sockets, index, report_models).run()
    except ColdrowError as error:
        log.error("worker cannot go on" if has_started else "worker cannot start", extra={"error": str(error)})
        report.send_bytes(pb.StartReport(error=error_to_message(error)).SerializeToString())
