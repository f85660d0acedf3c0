"""Which updates a catalog's stored vectors may still leave out, under `--catalog-lag-seconds`."""

import threading
import time
from collections import deque

_STEPS = 256


class Lag:
    """It notes the update sequence as requests pass. A model's versions hand it on to each other."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._seen: deque[tuple[float, int]] = deque()
        self._lock = threading.Lock()

    def due(self, sequence: int) -> int:
        """Every update after the result is younger than the lag. `sequence` is the latest one."""
        if not self._seconds:
            return sequence
        now = time.monotonic()
        with self._lock:
            while self._seen and self._seen[0][0] < now - self._seconds:
                self._seen.popleft()
            if not self._seen or self._seen[-1][0] < now - self._seconds / _STEPS:
                self._seen.append((now, sequence))
            return min(sequence, self._seen[0][1])
