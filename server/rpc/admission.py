"""What calls may hold of a server, from their first byte to their last: threads, memory and time."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import _native
from ..errors import ColdrowError, DeadlineExceededError, ResourceExhaustedError
from ..runtime.request_memory import RequestMemory
from ..system.allocator import return_freed_memory
from .uploads import WINDOW_BYTES, Upload, Uploads

log = logging.getLogger(__name__)

# How long a message may take to arrive, or a reply to be read. Then, how long when others need its room.
TRANSFER_SECONDS = 20.0
STALLED_SECONDS = 2.0
_SLOWEST_BYTES_A_SECOND = 1 << 20  # While there is room, a large one gets the time that it takes at this rate too.
CALL_BYTES = 16 << 10  # gRPC's and Python's records of a call, or the stack of its thread.
SMALL_BYTES = 4 << 10  # Those have room for a request or a reply of this size, which needs no counting of its own.
MESSAGE_COPIES = 3  # gRPC's, Python's, and the parsed one.
_REPLY_COPIES = 2
_SWEEP_SECONDS = 0.02
_CALM_SWEEP_SECONDS = 0.1  # Each one takes the GIL from requests several times.
_READ_SHARE = 1 / 4  # Of the request memory, between two sweeps. A late sweep then slows uploads down.
_UNCOUNTED_SHARE = 1 / 16  # Of the request memory, for messages that are on their way at the usual speed.
_SLOW_SECONDS = 1.0
_TRIMMED_SHARE = 1 / 8  # Of the request memory. Once that much has been freed, it is returned to the system.
_TRIMS = 2  # In successive sweeps, as gRPC frees a call's buffers a moment after its end.


@dataclass(frozen=True, eq=False)
class Share:
    """The calls of one kind that may be under way. Each kind has its own, so that none can shut another out."""

    most_calls: int
    what: str
    remedy: str = "Try again."
    stalled_seconds: float = STALLED_SECONDS  # When it is full, a call whose message has taken this long gives way.
    free_bytes: int = 0  # What each may hold beside the request memory, so that it is answered when that is full.


@dataclass(eq=False, slots=True)
class Ticket:
    """One call's claim. `Admission.enter` makes it, and `leave` ends it."""

    share: Share
    context: Any
    base_bytes: int
    held_bytes: int
    since: float = 0.0  # When it began to wait for its client.
    transfer_bytes: int = 0  # Of its reply, or what its connection has sent of unfinished messages.
    may_idle: bool = False  # A stream, between two messages.


GiveUp = Callable[[ColdrowError], None]


class Admission:
    def __init__(self, memory: RequestMemory) -> None:
        self.memory = memory
        self._under_way: dict[Share, set[Ticket]] = defaultdict(set)
        self._moving = threading.Lock()
        # Calls that wait for their clients, oldest first. Whichever thread pops one deals with it.
        self._arriving: dict[Ticket, GiveUp] = {}
        self._unread: dict[Ticket, GiveUp] = {}
        self._uploads = Uploads(int(_UNCOUNTED_SHARE * memory.limit_bytes))
        self._upload_bytes = self._trimmed_bytes = self._trims_due = 0
        self.dropped: dict[str, int] = {"upload": 0, "reply": 0}

    def start(self, paces_reads: bool = False) -> None:
        """`paces_reads` holds for all of the process's gRPC, so only its main server sets it."""
        threading.Thread(target=self._sweep_for_ever, args=(paces_reads,), name="coldrow-sweep", daemon=True).start()

    def enter(self, share: Share, context: Any, streams: bool = False) -> Ticket:
        """A stream's next message arrives during its last. As it may last, it leaves small requests their room."""
        if streams and self.memory.room_bytes() < WINDOW_BYTES:
            raise self.memory.note_overload()
        base_bytes, others, memory = CALL_BYTES + WINDOW_BYTES * streams, self._under_way[share], self.memory
        ticket = Ticket(share, context, base_bytes, max(0, base_bytes - share.free_bytes))
        if ticket.held_bytes and not memory.take_small(ticket.held_bytes):
            raise memory.note_overload()
        if 2 * len(others) < share.most_calls:  # Far from the limit, it needs no lock.
            others.add(ticket)
            return ticket
        try:
            self.move(ticket, share)
        except ResourceExhaustedError:
            self.leave(ticket)
            raise
        return ticket

    def move(self, ticket: Ticket, share: Share) -> None:
        stalled = None
        with self._moving:
            others = self._under_way[share]
            if len(others) >= share.most_calls:
                if (stalled := self._oldest_stalled(share)) is None:
                    raise ResourceExhaustedError(
                        f"The server is overloaded: {share.most_calls} {share.what}, which is its limit. {share.remedy}"
                    )
                self.vacate(stalled)
            self.vacate(ticket)
            ticket.share = share
            others.add(ticket)
        if stalled:
            self._drop_upload(
                stalled, DeadlineExceededError("The request's message came too slowly for a busy server.")
            )

    def vacate(self, ticket: Ticket) -> None:
        """Frees its place in its share. It keeps its memory."""
        self._under_way[ticket.share].discard(ticket)

    def hold(self, ticket: Ticket, size_bytes: int) -> None:
        """Sets what the call holds, beside its records."""
        size_bytes = max(0, size_bytes + ticket.base_bytes - ticket.share.free_bytes)
        self.memory.resize(ticket.held_bytes, size_bytes)
        ticket.held_bytes = size_bytes

    def expect_message(self, ticket: Ticket, give_up: GiveUp) -> None:
        ticket.since, ticket.transfer_bytes = time.monotonic(), 0
        self._arriving[ticket] = give_up

    def has_arrived(self, ticket: Ticket, data: bytes | None) -> bool:
        """False if the call has been given up meanwhile."""
        self._uploads.note_arrival(ticket.context, WINDOW_BYTES if data is None else len(data))
        return self._arriving.pop(ticket, None) is not None

    def stop_expecting(self, ticket: Ticket) -> None:
        """`has_arrived` for a message that gRPC has not read, whose bytes the call has counted itself."""
        self._arriving.pop(ticket, None)

    def note_refusal(self, context: Any) -> None:
        """Of a call whose message is never read. Its bytes would be taken for another's."""
        self._uploads.note_arrival(context, WINDOW_BYTES)

    def hold_reply(self, ticket: Ticket, size_bytes: int) -> None:
        self.hold(ticket, _REPLY_COPIES * size_bytes)
        ticket.transfer_bytes = size_bytes

    def expect_reading(self, ticket: Ticket, give_up: GiveUp) -> None:
        ticket.since = time.monotonic()
        self._unread[ticket] = give_up

    def was_read(self, ticket: Ticket) -> None:
        self._unread.pop(ticket, None)

    def leave(self, ticket: Ticket) -> None:
        self._unread.pop(ticket, None)
        self._under_way[ticket.share].discard(ticket)
        self.memory.resize(ticket.held_bytes, 0)
        ticket.held_bytes = 0

    def _oldest_stalled(self, share: Share) -> Ticket | None:
        stalled_since, members = time.monotonic() - share.stalled_seconds, self._under_way[share]
        for ticket in list(self._arriving):
            if ticket.since > stalled_since:
                break
            if ticket in members and not ticket.may_idle:
                return ticket
        return None

    def _sweep_for_ever(self, paces_reads: bool) -> None:
        while True:
            is_calm = self._uploads.is_calm and not self._trims_due and not self._is_short()
            time.sleep(_CALM_SWEEP_SECONDS if is_calm else _SWEEP_SECONDS)
            if paces_reads:  # First, as dropping a call may wait for a read of its connection.
                _native.allow_received(int(_READ_SHARE * self.memory.limit_bytes))
            try:
                self._count_uploads()
                self._expire()
                self._trim()
            except Exception:
                log.exception("looking for stalled calls failed")

    def _count_uploads(self) -> None:
        """If they do not fit, the connection that has sent the most loses its unfinished messages."""
        arriving, slow_since = list(self._arriving), time.monotonic() - _SLOW_SECONDS
        is_slow = any(ticket.since < slow_since and not ticket.may_idle for ticket in arriving)
        uploads = sorted(self._uploads.unfinished(arriving, is_slow), key=lambda upload: upload.size_bytes)
        for upload in uploads:
            for ticket in upload.tickets:
                ticket.transfer_bytes = 0
            for ticket in _senders(upload):
                ticket.transfer_bytes = upload.size_bytes
        while True:
            size_bytes = MESSAGE_COPIES * sum(upload.size_bytes for upload in uploads)
            try:
                self.memory.resize(self._upload_bytes, size_bytes)
            except ResourceExhaustedError as error:
                largest = uploads.pop()
                self._uploads.forget(largest)
                senders = _senders(largest)
                is_alone = len(senders) == 1 and not any(upload.size_bytes > WINDOW_BYTES for upload in uploads)
                for ticket in senders:
                    self._drop_upload(ticket, error if is_alone else self.memory.note_overload())
            else:
                self._upload_bytes = size_bytes
                return

    def _is_short(self) -> bool:
        return time.monotonic() - self.memory.short_at < 2 * STALLED_SECONDS

    def _expire(self) -> None:
        is_short = self._is_short()
        for ticket in _late(self._unread, is_short):
            if give_up := self._unread.pop(ticket, None):
                self.dropped["reply"] += 1
                give_up(DeadlineExceededError(f"The reply was not read in {_waited(ticket)}, and was dropped."))
        for ticket in _late(self._arriving, is_short):
            self._drop_upload(ticket, DeadlineExceededError(f"The request did not arrive in {_waited(ticket)}."))

    def _trim(self) -> None:
        """What one thread has freed stays in its arena, where another cannot use it."""
        if self.memory.freed_bytes - self._trimmed_bytes > _TRIMMED_SHARE * self.memory.limit_bytes:
            self._trimmed_bytes = self.memory.freed_bytes
            self._trims_due = _TRIMS
        if self._trims_due:
            self._trims_due -= 1
            return_freed_memory()

    def _drop_upload(self, ticket: Ticket, error: ColdrowError) -> None:
        if give_up := self._arriving.pop(ticket, None):
            self.dropped["upload"] += 1
            give_up(type(error)(*error.args))


def _senders(upload: Upload) -> list[Ticket]:
    """A connection's bytes are put down to its streams only if it has no other call that waits for a message."""
    return [ticket for ticket in upload.tickets if not ticket.may_idle] or upload.tickets


def _late(tickets: Mapping[Ticket, GiveUp], is_short: bool) -> list[Ticket]:
    def seconds_for(ticket: Ticket) -> float:
        return STALLED_SECONDS if is_short else TRANSFER_SECONDS + ticket.transfer_bytes / _SLOWEST_BYTES_A_SECOND

    now = time.monotonic()
    late = [ticket for ticket in list(tickets) if now - ticket.since > seconds_for(ticket)]
    # A stream may be idle, but not sit on half a message when others need the room.
    return [t for t in late if not t.may_idle or (is_short and t.transfer_bytes > 8 * WINDOW_BYTES)]


def _waited(ticket: Ticket) -> str:
    return f"{time.monotonic() - ticket.since:.0f} seconds"
