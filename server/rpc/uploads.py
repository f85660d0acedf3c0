"""The bytes of messages that are still arriving.

gRPC buffers a message until it is whole, and tells nobody its size before that. So these are worked out for each
connection: the bytes that gRPC has read from it, less the messages that it has handed over.
"""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Protocol

from .. import _native

log = logging.getLogger(__name__)

# What a client may send on a call before the server asks for it. gRPC would let that grow to many megabytes.
WINDOW_BYTES = 128 << 10
_LOOKS_BACK = 3
_HEADER_BYTES = 512  # More than a call's headers and frames usually take, so that they do not add up.


class Arriving(Hashable, Protocol):
    context: Any


class Upload(NamedTuple):
    """Of one connection."""

    port: int
    size_bytes: int
    tickets: list[Any]


class Uploads:
    """A connection is known by its remote port. Two hosts that happen to use the same one count together."""

    def __init__(self) -> None:
        if not _native.meter_received():
            log.warning("this grpcio's reads cannot be measured: unfinished uploads do not count against the memory")
        # A call's first bytes are read before it is seen, so the counts of a few looks back are kept.
        self._received = deque([_native.received_by_port()], _LOOKS_BACK)
        self._ports: dict[Arriving, int] = {}  # Zero at the first look, which is the last for most calls.
        self._sizes: dict[int, int] = {}
        self._arrived: deque[tuple[int, int]] = deque()

    def note_arrival(self, context: Any, size_bytes: int) -> None:
        if self._sizes:
            self._arrived.append((_port_of(context), size_bytes + _HEADER_BYTES))

    def forget(self, upload: Upload) -> None:
        """Once the calls that it came from have been dropped."""
        self._sizes[upload.port] = 0

    def unfinished(self, tickets: Iterable[Arriving]) -> list[Upload]:
        """Call it at short intervals, from one thread, with the calls whose messages are due. It errs upwards."""
        known, by_port = self._ports, defaultdict(list)
        self._ports = {own: (known[own] or _port_of(own.context)) if own in known else 0 for own in tickets}
        for ticket, port in self._ports.items():
            if port:
                by_port[port].append(ticket)
        arrived: Counter[int] = Counter()
        while self._arrived:
            port, size_bytes = self._arrived.popleft()
            arrived[port] += size_bytes

        received, sizes = _native.received_by_port(), {}
        for port, own in by_port.items():
            # Once the calls that a count began with have gone, what is left of it is theirs.
            goes_on = any(known[ticket] for ticket in own)
            before = self._received[-1 if goes_on else 0]
            new_bytes = (int(received[port]) - int(before[port])) % 2**32
            sizes[port] = max(0, self._sizes[port] + new_bytes - arrived[port]) if goes_on else new_bytes
        self._sizes = sizes
        self._received.append(received)
        return [Upload(port, sizes[port], own) for port, own in by_port.items()]


def _port_of(context: Any) -> int:
    port = context.peer().rpartition(":")[2]
    return int(port) if port.isdigit() else 0
