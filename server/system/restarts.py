"""When to start a process again."""

import time

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30


class RestartBackoff:
    """A process that has worked is replaced at once. After each start that fails, the pause doubles."""

    def __init__(self) -> None:
        self._pause_seconds = self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def succeeded(self) -> None:
        self._pause_seconds = 0

    def failed(self) -> float:
        """Returns the pause."""
        self._pause_seconds = min(2 * self._pause_seconds or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        self._due_at = time.monotonic() + self._pause_seconds
        return self._pause_seconds
