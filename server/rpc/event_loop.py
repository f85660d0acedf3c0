"""Takes predict and lookup calls straight from gRPC's core, on one thread.

grpcio's server hands each call between two threads several times and parks one until the answer
is ready, which costs more than a small request's whole work. This loop serves the same port,
with the same TLS and limits, from a completion queue of its own, and the batcher sends the replies.

It builds on the internals that `core.py` lists. Without them, the server uses grpcio's threads.
"""

import functools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from ..errors import ColdrowError
from ..models.versions import WouldBlock
from ..wire.channels import ERROR_HEADER
from ..wire.grpc_internals import STATUS_CODES, core_server, cygrpc
from .admission import Admission, Ticket
from .calls import LARGE_MESSAGE_BYTES, LOADS, Call, Calls, Outcome, Route

log = logging.getLogger(__name__)

# Calls that the core may hand over at once for each method. Others wait inside it, unseen.
_OPEN_SLOTS = 256


class _Context:
    """One call: as much of grpc.ServicerContext as the handlers use, and the way to respond."""

    __slots__ = ("_admission", "_event", "_is_watched", "active", "ticket")

    def __init__(self, event: Any, admission: Admission) -> None:
        self._event, self._admission = event, admission
        self.active, self._is_watched = True, False
        self.ticket: Ticket | None = None  # From its admission until it responds.

    def is_active(self) -> bool:
        return self.active

    def time_remaining(self) -> float:
        return self._event.call_details.deadline - time.time()

    def invocation_metadata(self) -> Any:
        return self._event.invocation_metadata

    def auth_context(self) -> dict[str, list[bytes]]:
        return {key.decode(): values for key, values in cygrpc.auth_context(self._event.call).items()}

    def peer(self) -> str:
        return self._event.call.peer().decode()

    def begin(self, operations: tuple[Any, ...], tag: Any) -> None:
        self._event.call.start_server_batch(operations, tag)

    def watch(self) -> None:
        """Asks to hear of the call's end. That costs an event, so only a call that may have to wait does."""
        if not self._is_watched:
            self._is_watched = True
            self.begin((cygrpc.ReceiveCloseOnServerOperation(0),), self)

    def respond(self, outcome: Outcome) -> None:
        ticket, self.ticket = self.ticket, None
        if isinstance(outcome, bytes):
            last = [cygrpc.SendMessageOperation(outcome, 0), cygrpc.SendStatusFromServerOperation(None, 0, b"", 0)]
        else:
            kind, code = ((ERROR_HEADER, type(outcome).__name__),), STATUS_CODES[outcome.status]
            last = [cygrpc.SendStatusFromServerOperation(kind, code, str(outcome).encode(), 0)]
        if ticket:
            self._admission.expect_reading(ticket, self._cancel)
        if not self._is_watched:
            last.append(cygrpc.ReceiveCloseOnServerOperation(0))
        self.begin((cygrpc.SendInitialMetadataOperation(None, 0), *last), ticket)

    def _cancel(self, error: ColdrowError) -> None:
        self._event.call.cancel(STATUS_CODES[error.status], str(error))


class EventLoop:
    """Make it before the server starts, `start` it after, and `stop` it once the server has stopped."""

    def __init__(
        self, server: grpc.Server, calls: Calls, routes: list[Route], is_backed_up: Callable[[], bool]
    ) -> None:
        self._is_backed_up = is_backed_up
        self._server = core_server(server)
        self._calls, self._admission = calls, calls.admission
        self._routes = routes
        self._newest: Call | None = None
        self._queue = cygrpc.CompletionQueue()
        # Their queues are bounded by the routes' share, in which a call stays until it is with the batcher.
        self._decoders = ThreadPoolExecutor(4, "coldrow-decode")
        self._loaders = ThreadPoolExecutor(4, "coldrow-load")  # For calls that name a version not yet loaded.
        self._thread = threading.Thread(target=self._run, name="coldrow-calls", daemon=True)
        self._server.register_completion_queue(self._queue)
        for route in routes:
            self._server.register_method(f"/{route.name}")

    def start(self) -> None:
        for route in self._routes * _OPEN_SLOTS:
            self._invite(route)
        self._thread.start()

    def stop(self) -> None:
        """Nothing may respond to a call after this, so the batcher stops first."""
        self._decoders.shutdown()
        self._loaders.shutdown()
        self._queue.shutdown()
        self._thread.join()

    def _run(self) -> None:
        while self._step(self._queue.poll()):
            pass

    def _step(self, event: Any) -> bool:
        if event.completion_type == cygrpc.CompletionType.queue_shutdown:
            return False
        tag = event.tag
        try:
            if type(tag) is Route:
                self._on_call(tag, event)
            elif type(tag) is Call:
                self._on_message(tag, event.batch_operations[0].message())
            elif type(tag) is Ticket:  # The reply has been sent, or never will be.
                self._admission.leave(tag)
            elif type(tag) is _Context:  # The call has ended: answered, cancelled or out of time.
                tag.active = False
        except Exception:
            log.exception("the event loop failed on a call")
        return True

    def _invite(self, route: Route) -> None:
        try:
            self._server.request_registered_call(self._queue, self._queue, f"/{route.name}", route)
        except ValueError:  # The server is stopping.
            return

    def _on_call(self, route: Route, event: Any) -> None:
        if not event.success:
            return
        self._invite(route)
        context = _Context(event, self._admission)
        # Events come in order, so calls pile up in their share when the loop itself is what holds them up.
        call = self._calls.admit(route, context, context.respond)
        if call is None:
            return
        assert call.ticket
        context.ticket, self._newest = call.ticket, call
        context.begin((cygrpc.ReceiveMessageOperation(0),), call)
        self._admission.expect_message(call.ticket, functools.partial(self._calls.fail, call))

    def _on_message(self, call: Call, data: bytes | None) -> None:
        assert call.ticket
        if call is self._newest:
            self._newest = None
        call.is_followed = self._newest is not None
        if not self._admission.has_arrived(call.ticket, data):
            return
        if data is None:
            self._calls.abandon(call)
        elif len(data) <= LARGE_MESSAGE_BYTES:
            if self._is_backed_up():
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
