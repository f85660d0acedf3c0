"""Waits that last as long as the awaited work makes progress, and no longer."""

import contextlib
import threading
import time
from collections.abc import Iterator

from ..errors import UnavailableError

STUCK_SECONDS = 60.0
_POLL_SECONDS = 0.5


class StuckError(UnavailableError):
    """What was waited for has made no progress for `STUCK_SECONDS`."""


class ThreadClock:
    """The CPU time of the thread that makes it. It runs during any work, and stands while a disk does not answer."""

    def __init__(self) -> None:
        self._id = time.pthread_getcpuclockid(threading.get_ident())

    def read(self) -> int:
        try:
            return time.clock_gettime_ns(self._id)
        except OSError:  # The thread has ended.
            return -1


class PatientLock:
    """Its waiters give up once its holder is stuck. `what` names the holder's work in their error."""

    def __init__(self, what: str) -> None:
        self._what, self._lock = what, threading.Lock()
        self._holder: ThreadClock | None = None

    @property
    def is_free(self) -> bool:
        return not self._lock.locked()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        seen, moved_at = None, time.monotonic()
        while not self._lock.acquire(timeout=min(_POLL_SECONDS, STUCK_SECONDS)):
            holder = self._holder
            if (state := (holder, holder and holder.read())) != seen:
                seen, moved_at = state, time.monotonic()
            elif time.monotonic() - moved_at >= STUCK_SECONDS:
                raise StuckError(
                    f"{self._what} has made no progress for {STUCK_SECONDS:g} seconds. Check the server's disks."
                )
        try:
            self._holder = ThreadClock()
            yield
        finally:
            self._lock.release()


def rest(seconds: float) -> None:
    """Sleeps, without being taken for stuck."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, _POLL_SECONDS))
