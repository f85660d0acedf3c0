"""How a server starts its writer process, keeps it alive, and asks it."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from ...bundle.folder import Bundle
from ...bundle.overlay import Overlay
from ...config.settings import Settings
from ...errors import ColdrowError, UnavailableError
from ...protos import coldrow_v1_pb2 as pb
from ...protos import processes_pb2
from ...system import patience, sockets
from ...system.error_messages import AbsentError
from ...system.patience import StuckError
from ...system.restarts import RestartBackoff
from ...system.scratch import scratch_folder
from ...system.sockets import Caller
from ..log_hold import LogHold
from .messages import SERVICE, bundle_from_message, bundle_to_message

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.25
_OPEN_ATTEMPTS = 20
_LISTEN_CHECK_SECONDS = 0.02
_END_SECONDS = 2
_STATS_SECONDS = 2
UPDATE_SECONDS = 120  # An update is never long work, so it ends then even if the writer seems busy with it.
PROBE_SECONDS = 10  # For a question that the writer answers without waiting for anything.


@dataclass(frozen=True)
class WriterClient:
    """Calls the `Writer` service of protos/processes.proto. An `origin` is a version as it was exported."""

    socket: Path

    def ask(
        self, method: str, request: Message, patience_seconds: float | None = None, caller: Caller | None = None
    ) -> Any:
        whom, descriptor = "The writer of updates", SERVICE.methods_by_name[method]
        return sockets.ask(self.socket, whom, descriptor, request, patience_seconds=patience_seconds, caller=caller)

    def update(self, request: processes_pb2.UpdateRequest, caller: Caller | None = None) -> pb.UpdateResponse:
        return self.ask("Update", request, UPDATE_SECONDS, caller)

    def compact(self, origin: Bundle, evict: bool, caller: Caller | None = None) -> pb.CompactModelResponse:
        request = processes_pb2.CompactRequest(origin=bundle_to_message(origin), evict=evict)
        return self.ask("Compact", request, caller=caller)

    def discard(self, origin: Bundle, after: int, caller: Caller | None = None) -> pb.DiscardUpdatesResponse:
        request = processes_pb2.DiscardRequest(origin=bundle_to_message(origin), after_sequence=after)
        return self.ask("Discard", request, caller=caller)

    def create_snapshot(self, origin: Bundle, name: str, caller: Caller | None = None) -> pb.SnapshotInfo:
        request = processes_pb2.CreateSnapshotRequest(origin=bundle_to_message(origin), name=name)
        return self.ask("CreateSnapshot", request, caller=caller)

    def list_snapshots(self, caller: Caller | None = None) -> pb.ListSnapshotsResponse:
        return self.ask("ListSnapshots", processes_pb2.Empty(), PROBE_SECONDS, caller)

    def stats(self) -> dict[str, processes_pb2.ModelStats]:
        response = self.ask("GetStats", processes_pb2.Empty(), _STATS_SECONDS)
        return {os.fsdecode(stats.model): stats for stats in response.models}

    def log_hold(self, model: str) -> LogHold:
        return LogHold(self.socket.parent, model)

    def open_overlay(self, origin: Bundle, stopping: threading.Event) -> Overlay:
        """The caller must close the overlay. This waits for a writer that is restarting."""
        caller, attempts = Caller(lambda: not stopping.is_set()), 0
        while True:
            try:
                overlay, files = self.ask("OpenOverlay", bundle_to_message(origin), caller=caller)
                opened = Overlay(bundle_from_message(overlay.base), Path(os.fsdecode(overlay.folder)), *files)
                opened.discarded = dict(overlay.discarded)
                return opened
            except UnavailableError as error:
                attempts += 1
                if isinstance(error, StuckError) or attempts == _OPEN_ATTEMPTS or stopping.wait(_CHECK_SECONDS):
                    raise


@contextlib.contextmanager
def running_writer(settings: Settings) -> Iterator[WriterClient | None]:
    """A front, or a server without a state folder, has no writer and gets None."""
    if not settings.has_writer:
        yield None
        return
    with scratch_folder() as folder:
        client, stop = WriterClient(folder / "writer.sock"), threading.Event()
        process = _start(settings, client, stop)

        def keep_alive() -> None:
            nonlocal process
            restarts = RestartBackoff()
            while not stop.wait(_CHECK_SECONDS):
                if process.poll() is not None and restarts.is_due:
                    _end(process)
                    log.error("writer ended, starting another", extra={"status": process.returncode})
                    try:
                        process = _start(settings, client, stop)
                        restarts.succeeded()
                    except (ColdrowError, OSError) as error:
                        if stop.is_set():
                            return
                        fields = {"error": str(error), "pause_seconds": restarts.failed()}
                        log.error("writer cannot start", extra=fields)

        keeper = threading.Thread(target=keep_alive, name="coldrow-writer", daemon=True)
        keeper.start()
        try:
            yield client
        finally:
            stop.set()
            keeper.join()
            _end(process)


def _start(settings: Settings, client: WriterClient, stop: threading.Event) -> subprocess.Popen[bytes]:
    """The writer reads its settings from its standard input. When that pipe ends, it knows that this process has."""
    values = settings.model_dump(exclude={"cache_size", "request_memory"})  # A plan sets these without validation.
    command = [sys.executable, "-P", "-m", f"{__package__}.process", os.fspath(client.socket)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
    caller, end = Caller(lambda: not stop.is_set()), time.monotonic() + patience.STUCK_SECONDS
    try:
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):  # The writer has ended, which is reported below.
            process.stdin.write(json.dumps(values, default=os.fspath).encode() + b"\n")
        while process.poll() is None:
            with contextlib.suppress(AbsentError):
                client.ask("Start", processes_pb2.Empty(), caller=caller)
                return process
            if time.monotonic() >= end:
                raise StuckError(
                    f"The writer of updates has not started in {patience.STUCK_SECONDS:g} seconds. "
                    "Check the server's disks."
                )
            stop.wait(_LISTEN_CHECK_SECONDS)
        raise UnavailableError("The writer of updates ended while it started. The log above tells why.")
    except BaseException:
        _end(process)
        raise


def _end(process: subprocess.Popen[bytes]) -> None:
    """A process that waits for a disk may outlast SIGKILL. It keeps the state folder locked until it has gone."""
    assert process.stdin
    process.kill()
    process.stdin.close()
    try:
        process.wait(_END_SECONDS)
    except subprocess.TimeoutExpired:
        log.error("the writer does not end, and is left behind", extra={"pid": process.pid})
