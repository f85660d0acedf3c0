"""Takes predict and lookup calls straight from gRPC's core, on one thread.

grpcio's server hands each call between two threads several times and parks one until the answer
is ready, which costs more than a small request's whole work. This loop serves the same port,
with the same TLS and limits, from a completion queue of its own, and the batcher sends the replies.

It builds on `grpc._cython.cygrpc`, which grpcio does not promise to keep. `is_available` lists
what is needed, and without it the server uses grpcio's threads.
"""

import functools
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from ..errors import DeadlineExceededError, ResourceExhaustedError
from .calls import Call, Calls, Outcome, Route, WouldBlock

log = logging.getLogger(__name__)

_core: Any = getattr(getattr(grpc, "_cython", None), "cygrpc", None)
_NEEDED = (
    "CompletionQueue.poll Server.register_completion_queue Server.register_method Server.request_registered_call "
    "Call.start_server_batch ReceiveMessageOperation ReceiveCloseOnServerOperation SendInitialMetadataOperation "
    "SendMessageOperation SendStatusFromServerOperation CompletionType.queue_shutdown auth_context"
)
# Calls that the core may hand over at once for each method. Others wait inside it, unseen.
_OPEN_SLOTS = 256
# Larger messages are decoded on another thread, so that they hold nobody up.
_INLINE_BYTES = 256 << 10
# When there is no room for a new call, one whose message has taken this long gives way.
_STALLED_SECONDS = 2
_STATUS_CODES = {code.name: code.value[0] for code in grpc.StatusCode}


def is_available(server: grpc.Server) -> bool:
    try:
        for name in _NEEDED.split():
            functools.reduce(getattr, name.split("."), _core)
        return isinstance(_core_server(server), _core.Server)
    except AttributeError:
        return False


def _core_server(server: Any) -> Any:
    return server._state.server


class _Context:
    """One call: as much of grpc.ServicerContext as the handlers use, and the way to respond."""

    __slots__ = ("_event", "_is_watched", "active")

    def __init__(self, event: Any) -> None:
        self._event = event
        self.active, self._is_watched = True, False

    def is_active(self) -> bool:
        return self.active

    def time_remaining(self) -> float:
        return self._event.call_details.deadline - time.time()

    def invocation_metadata(self) -> Any:
        return self._event.invocation_metadata

    def auth_context(self) -> dict[str, list[bytes]]:
        return {key.decode(): values for key, values in _core.auth_context(self._event.call).items()}

    def begin(self, operations: tuple[Any, ...], tag: Any) -> None:
        self._event.call.start_server_batch(operations, tag)

    def watch(self) -> None:
        """Asks to hear of the call's end. A refused call goes without, which saves it an event."""
        self._is_watched = True
        self.begin((_core.ReceiveCloseOnServerOperation(0),), self)

    def respond(self, outcome: Outcome) -> None:
        status = _core.SendStatusFromServerOperation(None, _STATUS_CODES[outcome.status], outcome.details.encode(), 0)
        message = (_core.SendMessageOperation(outcome.reply, 0),) if outcome.status == "OK" else ()
        close = () if self._is_watched else (_core.ReceiveCloseOnServerOperation(0),)
        self.begin((_core.SendInitialMetadataOperation(None, 0), *message, status, *close), None)


class EventLoop:
    """Make it before the server starts, `start` it after, and `stop` it once the server has stopped."""

    def __init__(self, server: grpc.Server, calls: Calls, routes: list[Route], most_arriving: int) -> None:
        self._server = _core_server(server)
        self._calls = calls
        self._routes = routes
        self._most_arriving = most_arriving
        # Admitted, but not yet with the batcher. The first is in the order of arrival.
        self._receiving: dict[Call, None] = {}
        self._decoding: set[object] = set()
        self._newest: Call | None = None
        self._queue = _core.CompletionQueue()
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
        if event.completion_type == _core.CompletionType.queue_shutdown:
            return False
        tag = event.tag
        try:
            if type(tag) is Route:
                self._on_call(tag, event)
            elif type(tag) is Call:
                self._on_message(tag, event.batch_operations[0].message())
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
        context = _Context(event)
        call = self._calls.admit(route, context, context.respond)
        if call is None:
            return
        # Events come in order, so calls pile up here when the loop itself is what holds them up.
        if len(self._receiving) + len(self._decoding) >= self._most_arriving and not self._drop_stalled():
            overload = "The server is overloaded: calls arrive faster than it reads them. Send less, or add --workers."
            self._calls.fail(call, ResourceExhaustedError(overload))
            return
        self._receiving[call], self._newest = None, call
        context.watch()
        context.begin((_core.ReceiveMessageOperation(0),), call)

    def _drop_stalled(self) -> bool:
        oldest = next(iter(self._receiving), None)
        if oldest is None or time.monotonic() - oldest.began < _STALLED_SECONDS:
            return False
        del self._receiving[oldest]
        self._calls.fail(oldest, DeadlineExceededError("The request's message came too slowly for a busy server."))
        return True

    def _on_message(self, call: Call, data: bytes | None) -> None:
        if call is self._newest:
            self._newest = None
        call.is_followed = self._newest is not None
        if call not in self._receiving:
            return
        del self._receiving[call]
        if data is None:
            self._calls.abandon(call)
        elif len(data) > _INLINE_BYTES:
            self._start_on(self._decoders, call, data)
        else:
            self._start(call, data)

    def _start(self, call: Call, data: bytes, may_block: bool = False) -> None:
        call.may_block = may_block
        try:
            self._calls.start(call, data)
        except WouldBlock:
            self._start_on(self._loaders, call, data)

    def _start_on(self, threads: ThreadPoolExecutor, call: Call, data: bytes) -> None:
        def start() -> None:
            try:
                if call.context.active:
                    self._start(call, data, may_block=threads is self._loaders)
                else:
                    self._calls.abandon(call)
            finally:
                self._decoding.remove(ticket)

        call.is_followed, ticket = False, object()
        self._decoding.add(ticket)
        threads.submit(start)
