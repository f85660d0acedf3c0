"""How a server's process learns that it should stop, and makes sure that it does."""

import logging
import os
import signal
import threading
import time

log = logging.getLogger(__name__)

STOPPING_SECONDS = 10  # After the drain, for running batches and the hot set.
_POLL_SECONDS = 0.25


class StopSignal:
    """Set by SIGTERM and SIGINT. Make it on the main thread.

    It is no threading.Event, whose lock the handler would wait for whenever it interrupted a `wait`.
    """

    def __init__(self) -> None:
        self._is_set = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._set)

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, seconds: float) -> bool:
        end = time.monotonic() + seconds
        while not self._is_set and (left := end - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS))
        return self._is_set

    def _set(self, *_: object) -> None:
        self._is_set = True


def exit_at_once_on_sigterm() -> None:
    """For the start, when there is nothing to drain. A container's first process would otherwise ignore the signal."""
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))


def exit_within(seconds: float) -> None:
    """Ends the process with status 1 if it is still there by then, whatever its other threads wait for."""

    def end() -> None:
        log.error("stopped with work still stuck", extra={"seconds": seconds})
        os._exit(1)

    timer = threading.Timer(seconds, end)
    timer.daemon = True
    timer.start()
