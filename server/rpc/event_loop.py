"""Takes predict and lookup calls straight from gRPC's core, on one thread.

grpcio's server hands each call between two threads several times and parks one until the answer
is ready, which costs more than a small request's whole work. This loop serves the same port,
with the same TLS and limits, from a completion queue that it has to itself.

It builds on the internals of wire/grpc_internals.py. Without them, the server uses grpcio's threads.
"""

import functools
import logging
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from ..models.versions import WouldBlock
from ..wire.channels import ERROR_HEADER
from ..wire.grpc_internals import ServerCall, ServerQueue
from .admission import Admission, Ticket
from .calls import LARGE_MESSAGE_BYTES, LOADS, Call, Calls, Outcome, Route

log = logging.getLogger(__name__)

# Calls that the core may hand over at once for each method. Others wait inside it, unseen.
_OPEN_SLOTS = 256
_LEAST_LAG_SECONDS = 0.005
_MEASURED_EVERY = 16  # Of so many refusals, about one measures the lag.
_OVERLOAD_SECONDS = 0.1  # For so long after a refusal, the loop counts as overloaded.
_MOST_LAG_FACTOR = 4  # Of the longest wait that is allowed.


class _Context(ServerCall):
    __slots__ = ("admission", "arrival", "outbox", "ticket")
    admission: Admission
    arrival: int  # Its number among the loop's calls.
    outbox: "_Outbox"
    ticket: Ticket | None  # From its admission until it responds.

    def respond(self, outcome: Outcome) -> None:
        if isinstance(outcome, bytes) and self.outbox.arrivals != self.arrival:
            self.outbox.put(self, outcome)
        else:
            self.respond_now(outcome)

    def respond_now(self, outcome: Outcome) -> None:
        ticket, self.ticket = self.ticket, None
        if ticket:
            self.admission.expect_reading(ticket, self.cancel)
        self.send(outcome, None if isinstance(outcome, bytes) else ((ERROR_HEADER, type(outcome).__name__),), ticket)


class _Outbox:
    """Replies that batch threads leave for the loop to send, unless no other call has come since theirs.

    Each call into gRPC lets go of the GIL. If two threads make such calls, they take turns with it for every request,
    and each turn costs a wake-up.
    """

    def __init__(self) -> None:
        self.arrivals = 0
        self._replies: deque[tuple[_Context, bytes]] = deque()
        self._is_announced = False
        self._sending = threading.Lock()

    def put(self, context: _Context, reply: bytes) -> None:
        self._replies.append((context, reply))
        if not self._is_announced:
            self._is_announced = True
            context.wake(self)

    def send_all(self) -> None:
        self._is_announced = False
        with self._sending:
            while self._replies:
                context, reply = self._replies.popleft()
                try:
                    context.respond_now(reply)
                except Exception:
                    log.exception("a reply could not be sent")


class _Lag:
    """How long calls wait for an overloaded loop to see them. The batcher's estimate of the wait leaves that out.

    It is the time that an event takes from the end of the loop's queue to its front. While many slots fill in that
    time, more calls wait inside the core, so the times of successive events add up.

    Callers that answer each refusal with a new call keep the slots full for ever, although their calls wait no longer.
    So the sum starts again at `most_seconds`, when refusing every call has had time to clear a real backlog.
    """

    def __init__(self, most_seconds: float) -> None:
        self.seconds, self._most_seconds = 0.0, most_seconds
        self._context: _Context | None = None  # Only a call can ask for an event.
        self._asked_at, self._arrivals = 0.0, 0

    def measure(self, context: _Context) -> None:
        if self._context is None:
            context.wake(self)
            self._context, self._asked_at, self._arrivals = context, time.monotonic(), context.outbox.arrivals

    def on_event(self) -> None:
        """It goes on measuring until the loop has caught up."""
        context, self._context = self._context, None
        assert context
        is_full = 2 * (context.outbox.arrivals - self._arrivals) > _OPEN_SLOTS
        earlier = self.seconds if is_full and self.seconds < self._most_seconds else 0
        seconds, self.seconds = time.monotonic() - self._asked_at + earlier, 0.0
        if is_full or seconds > _LEAST_LAG_SECONDS:
            self.measure(context)
            self.seconds = seconds


class _Awaited:
    """Calls that an overloaded loop has admitted, and whose messages it is about to get.

    They will fill the batcher's queue, so the calls behind them are refused at once, which costs half as much as later.
    """

    def __init__(self) -> None:
        self.is_counting, self._refused_at = False, 0.0
        self.admitted_at: deque[float] = deque()

    def note_refusal(self) -> None:
        self.is_counting, self._refused_at = True, time.monotonic()

    def count(self, lag_seconds: float) -> int:
        """A message that takes longer than the loop's lag is a slow client's, which must not keep others out."""
        now = time.monotonic()
        self.is_counting = now - self._refused_at < _OVERLOAD_SECONDS
        while self.admitted_at and now - self.admitted_at[0] > lag_seconds + 2 * _LEAST_LAG_SECONDS:
            self.admitted_at.popleft()
        return len(self.admitted_at)


class EventLoop:
    """Make it before the server starts, `start` it after, and `stop` it once the server has stopped."""

    def __init__(self, server: grpc.Server, calls: Calls, routes: list[Route]) -> None:
        self._calls, self._admission, self._batcher = calls, calls.admission, calls.batcher
        self._routes = routes
        self._newest: Call | None = None
        self._outbox, self._lag = _Outbox(), _Lag(_MOST_LAG_FACTOR * self._batcher.max_queue_seconds)
        self._awaited = _Awaited()
        self._queue = ServerQueue(server, [f"/{route.name}" for route in routes])
        # Their queues are bounded by the routes' share, in which a call stays until it is with the batcher.
        self._decoders = ThreadPoolExecutor(4, "coldrow-decode")
        self._loaders = ThreadPoolExecutor(4, "coldrow-load")  # For calls that name a version not yet loaded.
        # gRPC aborts the process if an operation starts on a queue that has been shut down.
        self._handling, self._is_stopped = threading.Lock(), False
        self._thread = threading.Thread(target=self._run, name="coldrow-calls", daemon=True)

    def start(self) -> None:
        for route in self._routes * _OPEN_SLOTS:
            self._queue.invite(f"/{route.name}", route)
        self._thread.start()

    def stop(self) -> None:
        """Nothing may respond to a call after this, so the batcher stops first."""
        with self._handling:
            self._is_stopped = True
        self._decoders.shutdown()
        self._loaders.shutdown()
        self._outbox.send_all()
        self._queue.shutdown()
        self._thread.join()

    def _run(self) -> None:
        while (event := self._queue.poll()).completion_type != self._queue.last_event_type:
            tag = event.tag
            try:
                with self._handling:
                    if self._is_stopped:  # The events that are left are of calls whose connections have closed.
                        if type(tag) is Call and tag.ticket:
                            self._admission.stop_expecting(tag.ticket)
                    elif type(tag) is Route:
                        self._on_call(tag, event)
                    elif type(tag) is Call:
                        self._on_message(tag, event.batch_operations[0].message())
                    elif type(tag) is Ticket:  # The reply has been sent, or never will be.
                        self._admission.leave(tag)
                    elif type(tag) is _Outbox:
                        tag.send_all()
                    elif type(tag) is _Context:  # The call has ended: answered, cancelled or out of time.
                        tag.active = False
                    elif type(tag) is _Lag:
                        tag.on_event()
            except Exception:
                log.exception("the event loop failed on a call")
            del event, tag  # An idle loop must not keep the last call's memory.

    def _on_call(self, route: Route, event: Any) -> None:
        if not event.success:
            return
        try:  # noqa: SIM105, as `suppress` costs every request three calls.
            self._queue.invite(f"/{route.name}", route)
        except ValueError:  # The server is stopping.
            pass
        context = _Context(event)
        context.admission, context.outbox, context.ticket = self._admission, self._outbox, None
        context.arrival = self._outbox.arrivals = self._outbox.arrivals + 1
        awaited = self._awaited.count(self._lag.seconds) if self._awaited.is_counting else 0
        if error := self._batcher.overload(None, self._lag.seconds, awaited):
            if not context.arrival % _MEASURED_EVERY:
                self._lag.measure(context)
                self._awaited.note_refusal()
            context.respond_now(self._calls.shed(route, context, error))
            return
        # Events come in order, so calls pile up in their share when the loop itself is what holds them up.
        call = self._calls.admit(route, context, context.respond)
        if call is None:
            return
        assert call.ticket
        context.ticket, self._newest = call.ticket, call
        if self._awaited.is_counting:
            self._awaited.admitted_at.append(time.monotonic())
        context.receive(call)
        self._admission.expect_message(call.ticket, functools.partial(self._calls.fail, call))

    def _on_message(self, call: Call, data: bytes | None) -> None:
        assert call.ticket
        if call is self._newest:
            self._newest = None
        call.is_followed = self._newest is not None
        if self._awaited.admitted_at:
            self._awaited.admitted_at.popleft()
        if not self._admission.has_arrived(call.ticket, data):
            return
        if data is None:
            self._calls.abandon(call)
        elif error := self._batcher.overload(call.deadline):  # The calls that came with it have filled the queue.
            self._calls.fail(call, error)
        elif len(data) <= LARGE_MESSAGE_BYTES:
            if self._batcher.is_backed_up():
                call.context.watch()
            self._start(call, data)
        elif self._calls.make_room(call, data):  # Decoded on another thread, it holds nobody up.
            self._start_on(self._decoders, call, data)

    def _start(self, call: Call, data: bytes, may_block: bool = False) -> None:
        assert call.ticket
        call.may_block = may_block
        try:
            self._calls.start(call, data)
        except WouldBlock:
            if self._calls.make_room(call, data, LOADS):
                self._start_on(self._loaders, call, data)
        else:
            self._admission.vacate(call.ticket)

    def _start_on(self, threads: ThreadPoolExecutor, call: Call, data: bytes) -> None:
        def start() -> None:
            if call.context.active:
                self._start(call, data, may_block=threads is self._loaders)
            else:
                self._calls.abandon(call)

        call.is_followed = False
        call.context.watch()
        threads.submit(start)
