"""The memory that callers can make a server hold."""

import math
import time

from .. import _native
from ..errors import ResourceExhaustedError
from ..sizes import format_size

# Large requests may fill only a share of it, so that they cannot shut small ones out.
_LARGE_SHARE = 0.75
_LARGE_FROM = 1 / 64
_USUAL_BYTES = 256 << 10


class RequestMemory:
    """Bytes are taken before they are allocated, and whoever took them gives them back.

    Beside it, each running batch has `batch_bytes` of its own, so a request that has been queued can always run.
    """

    def __init__(self, limit_bytes: int, batch_bytes: int) -> None:
        self.limit_bytes, self.batch_bytes = limit_bytes, batch_bytes
        self.most_bytes = int(_LARGE_SHARE * limit_bytes)  # For one request.
        self._held = _native.Count(0)
        self.freed_bytes = 0  # By holders of more than a usual request, in all.
        self.short_at = -math.inf  # When a request was last refused for what others hold.
        self._small_bytes = int(_LARGE_FROM * limit_bytes)

    @property
    def held_bytes(self) -> int:
        return self._held.value

    def take_small(self, size_bytes: int) -> bool:
        """For a call's records, which may use all the room that there is. `resize` gives them back."""
        return self._held.add_up_to(size_bytes, self.limit_bytes)

    def resize(self, held_bytes: int, wanted_bytes: int) -> None:
        """Changes one holder's part. If there is no room, it raises and nothing changes."""
        if wanted_bytes <= held_bytes:
            self._held.add(wanted_bytes - held_bytes)
            if held_bytes > _USUAL_BYTES:
                self.freed_bytes += held_bytes - wanted_bytes
            return
        limit = self.limit_bytes if wanted_bytes <= self._small_bytes else self.most_bytes
        if wanted_bytes > limit or not self._held.add_up_to(wanted_bytes - held_bytes, limit):
            raise self._refusal(wanted_bytes)

    def room_bytes(self) -> int:
        """For one more large request."""
        return max(0, self.most_bytes - self.held_bytes)

    def _refusal(self, wanted_bytes: int) -> ResourceExhaustedError:
        if wanted_bytes > self.most_bytes:
            return ResourceExhaustedError(
                f"The request needs {format_size(wanted_bytes)} of memory or more, and one may take "
                f"{format_size(self.most_bytes)}. Split it, or raise the server's --request-memory or --memory."
            )
        return self.note_overload()

    def note_overload(self) -> ResourceExhaustedError:
        """Remembers the shortage, which makes stalled calls give way sooner, and returns the error for it."""
        self.short_at = time.monotonic()
        return ResourceExhaustedError(
            f"The server is overloaded: requests and unread replies fill its {format_size(self.limit_bytes)} of "
            "--request-memory. Send less, or add capacity."
        )
