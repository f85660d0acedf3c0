"""The bytes of messages that are still arriving.

gRPC buffers a message until it is whole, and tells nobody its size before that. So these are worked out for each
connection: the bytes that gRPC has read from it, less the messages that it has handed over.
"""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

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
    """A connection is known by its remote port. Two hosts that happen to use the same one count together.

    Asking a call for its port lets go of the GIL, which would cost a busy server a fifth of its speed. So connections
    are only told apart while a message is slow, or more than `usual_bytes` have been read and not handed over.
    """

    def __init__(self, usual_bytes: int) -> None:
        if not _native.meter_received():
            log.warning("this grpcio's reads cannot be measured: unfinished uploads do not count against the memory")
        self._usual_bytes = usual_bytes
        # A call's first bytes are read before it is seen, so the counts of a few looks back are kept.
        self._counts = deque([_native.received_by_port()], _LOOKS_BACK)
        self._total = int(self._counts[0].sum())
        self._handed_over = _native.Count(0)
        self._read_bytes = self._unexplained = 0
        self._rises = deque([0], _LOOKS_BACK)
        self._ports: dict[Arriving, int] = {}  # Zero at the first look.
        self._sizes: dict[int, int] = {}
        self._arrived: deque[tuple[int, int]] = deque()

    @property
    def is_calm(self) -> bool:
        """Whether little is being read, and no connection is being watched."""
        return not self._ports and self._read_bytes < self._usual_bytes

    def note_arrival(self, context: Any, size_bytes: int) -> None:
        self._handed_over.add(size_bytes + _HEADER_BYTES)
        if self._sizes:
            self._arrived.append((_port_of(context), size_bytes + _HEADER_BYTES))

    def forget(self, upload: Upload) -> None:
        """Once the calls that it came from have been dropped."""
        self._sizes[upload.port] = 0

    def unfinished(self, tickets: Sequence[Arriving], is_slow: bool) -> list[Upload]:
        """Call it at short intervals, from one thread, with the calls whose messages are due."""
        counts, handed_over = _native.received_by_port(), self._handed_over.value
        self._handed_over.add(-handed_over)
        self._total, before = int(counts.sum()), self._total
        self._read_bytes = (self._total - before) % 2**32
        self._rises.append(self._read_bytes - handed_over)
        self._unexplained = max(0, self._unexplained + self._rises[-1]) if tickets else 0
        if is_slow or self._unexplained > self._usual_bytes or max(self._sizes.values(), default=0) > WINDOW_BYTES:
            uploads = self._by_connection(tickets, counts)
            not_seen_yet = sum(max(0, rise) for rise in self._rises)
            self._unexplained = min(self._unexplained, sum(self._sizes.values()) + not_seen_yet)
            return uploads
        self._ports, self._sizes = {}, {}
        self._arrived.clear()
        if not self._unexplained:
            self._counts.append(counts)
        return []

    def _by_connection(self, tickets: Sequence[Arriving], counts: np.ndarray) -> list[Upload]:
        known, by_port = self._ports, defaultdict(list)
        self._ports = {call: (known[call] or _port_of(call.context)) if call in known else 0 for call in tickets}
        for ticket, port in self._ports.items():
            if port:
                by_port[port].append(ticket)
        arrived: Counter[int] = Counter()
        while self._arrived:
            port, size_bytes = self._arrived.popleft()
            arrived[port] += size_bytes

        sizes = {}
        for port, calls in by_port.items():
            if any(known[ticket] for ticket in calls):
                sizes[port] = max(0, self._sizes[port] + _rise(self._counts[-1], counts, port) - arrived[port])
            else:  # What is left of an earlier count has gone with its calls.
                sizes[port] = min(_rise(self._counts[0], counts, port), self._unexplained)
        self._sizes = sizes
        self._counts.append(counts)
        return [Upload(port, sizes[port], calls) for port, calls in by_port.items()]


def _rise(before: np.ndarray, after: np.ndarray, port: int) -> int:
    return (int(after[port]) - int(before[port])) % 2**32


def _port_of(context: Any) -> int:
    port = context.peer().rpartition(":")[2]
    return int(port) if port.isdigit() else 0
