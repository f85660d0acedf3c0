"""A server's way to its writer process: starting it, keeping it alive, and asking it."""

import contextlib
import logging
import multiprocessing
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from ..bundle.folder import Bundle
from ..bundle.overlay import Overlay
from ..errors import ColdrowError, UnavailableError
from ..settings import Settings
from ..system import sockets
from ..system.patience import StuckError
from ..system.restarts import Restarts
from ..system.scratch import scratch_folder
from ..system.sockets import Caller

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.25
_OPEN_ATTEMPTS = 20


@dataclass(frozen=True)
class WriterLink:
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
def running_writer(settings: Settings) -> Iterator[WriterLink | None]:
    """There is none without a state folder."""
    if settings.state_dir is None:
        yield None
        return
    with scratch_folder() as folder:
        link, stop = WriterLink(folder / "writer.sock"), threading.Event()
        process = _start(settings, link)

        def keep_alive() -> None:
            nonlocal process
            restarts = Restarts()
            while not stop.wait(_CHECK_SECONDS):
                if not process.is_alive() and restarts.is_due:
                    log.error("writer ended, starting another", extra={"status": process.exitcode})
                    try:
                        process = _start(settings, link)
                        restarts.succeeded()
                    except (ColdrowError, OSError) as error:
                        fields = {"error": str(error), "pause_seconds": restarts.failed()}
                        log.error("writer cannot start", extra=fields)

        keeper = threading.Thread(target=keep_alive, name="coldrow-writer", daemon=True)
        keeper.start()
        try:
            yield link
        finally:
            stop.set()
            keeper.join()
            process.kill()
            process.join()


def _start(settings: Settings, link: WriterLink) -> BaseProcess:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_write, args=(settings, link.socket, theirs), name="coldrow-writer")
    process.start()
    theirs.close()
    try:
        with ours:
            if error := ours.recv():
                raise error
    except BaseException as error:
        process.kill()
        process.join()
        if isinstance(error, EOFError):
            raise UnavailableError("The writer of updates ended while it started. The log above tells why.") from None
        raise
    return process


def _write(settings: Settings, socket: Path, report: Connection) -> None:
    from .writer import run

    run(settings, socket, report)
