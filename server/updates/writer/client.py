"""A server's way to its writer process: starting it, keeping it alive, and asking it."""

import contextlib
import logging
import multiprocessing
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from ...bundle.folder import Bundle
from ...bundle.overlay import Overlay
from ...config.settings import Settings
from ...errors import ColdrowError, UnavailableError
from ...system import patience, sockets
from ...system.patience import StuckError
from ...system.restarts import RestartBackoff
from ...system.scratch import scratch_folder
from ...system.sockets import AbsentError, Caller

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.25
_OPEN_ATTEMPTS = 20
_LISTEN_CHECK_SECONDS = 0.02
_END_SECONDS = 2


@dataclass(frozen=True)
class WriterClient:
    socket: Path

    def ask(
        self, question: str, *arguments: Any, patience_seconds: float | None = None, caller: Caller | None = None
    ) -> Any:
        whom = "The writer of updates"
        return sockets.ask(self.socket, whom, question, *arguments, patience_seconds=patience_seconds, caller=caller)

    def open_overlay(self, origin: Bundle, stopping: threading.Event) -> Overlay:
        """The caller closes it. A writer that is restarting is waited for."""
        caller, attempts = Caller(lambda: not stopping.is_set()), 0
        while True:
            try:
                (base, folder), files = self.ask("open", origin, caller=caller)
                return Overlay(base, folder, *files)
            except UnavailableError as error:
                attempts += 1
                if isinstance(error, StuckError) or attempts == _OPEN_ATTEMPTS or stopping.wait(_CHECK_SECONDS):
                    raise


@contextlib.contextmanager
def running_writer(settings: Settings) -> Iterator[WriterClient | None]:
    """There is none without a state folder."""
    if settings.state_dir is None:
        yield None
        return
    with scratch_folder() as folder:
        client, stop = WriterClient(folder / "writer.sock"), threading.Event()
        process = _start(settings, client, stop)

        def keep_alive() -> None:
            nonlocal process
            restarts = RestartBackoff()
            while not stop.wait(_CHECK_SECONDS):
                if not process.is_alive() and restarts.is_due:
                    log.error("writer ended, starting another", extra={"status": process.exitcode})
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


def _start(settings: Settings, client: WriterClient, stop: threading.Event) -> BaseProcess:
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_write, args=(settings, client.socket), name="coldrow-writer")
    process.start()
    caller, end = Caller(lambda: not stop.is_set()), time.monotonic() + patience.STUCK_SECONDS
    try:
        while process.is_alive():
            with contextlib.suppress(AbsentError):
                client.ask("start", caller=caller)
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


def _end(process: BaseProcess) -> None:
    """A process that waits for a disk may outlast SIGKILL. It keeps the state folder locked until it has gone."""
    process.kill()
    process.join(_END_SECONDS)
    if process.is_alive():
        log.error("the writer does not end, and is left behind", extra={"pid": process.pid})
        multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]  # Or Python's exit would wait.


def _write(settings: Settings, socket: Path) -> None:
    from .process import run

    run(settings, socket)
