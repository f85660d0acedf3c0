"""The one queue in which a model's updates wait, whichever worker, stream or server they have come through."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from ..errors import ResourceExhaustedError, UnavailableError
from ..system.sockets import Caller

MOST_UPDATES = 64
PATIENCE_SECONDS = 20.0
_POLL_SECONDS = 0.1


class _Place(Caller):
    def __init__(self, caller: Caller, size_bytes: int) -> None:
        super().__init__(deadline=caller.deadline, began=caller.began)
        self._caller, self.size_bytes = caller, size_bytes
        self.is_first, self.is_overtaken = threading.Event(), False

    def check(self) -> None:
        self._caller.check()

    def confirm(self) -> None:
        """Only an update that was overtaken on its way here can land over a later one, so only it pays for asking."""
        (self._caller.confirm if self.is_overtaken else self._caller.check)()


class UpdateQueue:
    """First come, first served. An update leaves when it is done, its caller has gone, or its patience has run out."""

    def __init__(self, most_bytes: int, why_waiting: Callable[[], str]) -> None:
        self._most_bytes, self._why_waiting = most_bytes, why_waiting
        self._lock = threading.Lock()  # Never held during a wait.
        self._places: deque[_Place] = deque()
        self._latest = 0.0  # When the youngest call that has been first in line reached the server.

    def __len__(self) -> int:
        return len(self._places)

    @contextlib.contextmanager
    def first_in_line(self, caller: Caller, size_bytes: int) -> Iterator[Caller]:
        """Gives the caller to `confirm` at the moment of applying."""
        place = self._enter(caller, size_bytes)
        try:
            while not place.is_first.wait(_POLL_SECONDS):
                keep_waiting(caller, self._why_waiting)
            caller.check()
            place.is_overtaken, self._latest = caller.began < self._latest, max(self._latest, caller.began)
            yield place
        finally:
            with self._lock:
                self._places.remove(place)
                if self._places:
                    self._places[0].is_first.set()

    def _enter(self, caller: Caller, size_bytes: int) -> _Place:
        with self._lock:
            if len(self._places) >= MOST_UPDATES:
                raise _full(f"{MOST_UPDATES} updates")
            if self._places and size_bytes + sum(other.size_bytes for other in self._places) > self._most_bytes:
                raise _full(f"{self._most_bytes} bytes, twice --max-request-bytes")
            self._places.append(place := _Place(caller, size_bytes))
            self._places[0].is_first.set()
        return place


def keep_waiting(caller: Caller, why: Callable[[], str]) -> None:
    """Raises if an update should wait no longer."""
    caller.check()
    if time.monotonic() >= caller.began + PATIENCE_SECONDS:
        raise UnavailableError(why())


def _full(limit: str) -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"The model's queue of updates is at its limit of {limit}. Nothing was changed. Send it again after a pause."
    )
