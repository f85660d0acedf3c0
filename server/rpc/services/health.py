"""`grpc.health.v1.Health`. No call of it holds a lock, so a client that does not read can delay only itself."""

import queue
from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2 as pb

from ...errors import InvalidArgumentError, NotFoundError, quoted
from ..admission import MESSAGE_COPIES, Admission, Share, Ticket
from ..threads import Receive, handler

SERVICE = pb.DESCRIPTOR.services_by_name["Health"]
PROBES = Share(32, "probes are under way", stalled_seconds=0.02, free_bytes=64 << 10)
WATCHES = Share(256, "clients watch its health", "Use Check instead of Watch.", 0.02)
_Status = pb.HealthCheckResponse


class Health:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._states: Mapping[str, bool] = {}
        self._has_ended = False
        self._watches: set[queue.SimpleQueue[None]] = set()

    def handlers(self) -> dict[str, Any]:
        return {
            "Check": handler(self._admission, PROBES, self._check),
            "Watch": handler(self._admission, WATCHES, self._watch),
        }

    def report(self, states: Mapping[str, bool]) -> None:
        """Whether each service serves."""
        if states != self._states and not self._has_ended:
            self._states = states
            self._wake_watches()

    def end(self) -> None:
        """Nothing serves from now on. The watches say so and end, or they would hold a shutdown up."""
        self._states, self._has_ended = dict.fromkeys(self._states, False), True
        self._wake_watches()

    def _check(self, ticket: Ticket, receive: Receive) -> Iterator[bytes]:
        service = self._service_asked_for(ticket, receive)
        if (status := self._status_of(service)) == _Status.SERVICE_UNKNOWN:
            raise NotFoundError(f"There is no service or model {quoted(service)}.")
        yield _Status(status=status).SerializeToString()

    def _watch(self, ticket: Ticket, receive: Receive) -> Iterator[bytes]:
        service, sent, woken = self._service_asked_for(ticket, receive), None, queue.SimpleQueue[None]()
        self._watches.add(woken)
        try:
            ticket.context.add_callback(lambda: woken.put(None))
            while ticket.context.is_active():
                has_ended = self._has_ended
                if (status := self._status_of(service)) != sent:
                    yield _Status(status=(sent := status)).SerializeToString()
                if has_ended:
                    return
                woken.get()
        finally:
            self._watches.discard(woken)

    def _service_asked_for(self, ticket: Ticket, receive: Receive) -> str:
        if (data := receive()) is None:
            raise InvalidArgumentError("The request did not arrive.")
        self._admission.hold(ticket, MESSAGE_COPIES * len(data))
        try:
            return pb.HealthCheckRequest.FromString(data).service[:1000]
        except DecodeError:
            raise InvalidArgumentError("The message is not a valid grpc.health.v1.HealthCheckRequest.") from None

    def _status_of(self, service: str) -> Any:
        return {True: _Status.SERVING, False: _Status.NOT_SERVING, None: _Status.SERVICE_UNKNOWN}[
            self._states.get(service)
        ]

    def _wake_watches(self) -> None:
        for woken in list(self._watches):
            woken.put(None)
