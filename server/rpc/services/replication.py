"""`coldrow.links.v1.Replication`. The writer process does the work."""

import functools
from collections.abc import Callable
from typing import Any

from ...errors import InvalidArgumentError
from ...protos import links_pb2 as pb
from ...wire.remote_servers import RemoteServer
from ..calls import Call, Method
from .updates import PROBE_SECONDS, Updates, caller_of

SERVICE = pb.DESCRIPTOR.services_by_name["Replication"]


class Replication:
    def __init__(self, this_server: RemoteServer, updates: Updates) -> None:
        self._this_server, self._updates = this_server, updates

    def methods(self) -> dict[str, Method]:
        handlers: dict[str, Callable[[Any, Call], Any]] = {
            "GetPosition": self._position,
            "CatchUp": lambda _, call: pb.Position.FromString(self._ask(call, "catch_up", call.model_name)),
            "ReadLog": self._read_log,
            "Order": self._order,
            "LendSnapshot": self._lend,
            "ReadSnapshot": self._read_snapshot,
        }
        return {name: Method("change", functools.partial(self._checked, handle)) for name, handle in handlers.items()}

    def _checked(self, handle: Callable[[Any, Call], Any], request: Any, call: Call) -> Any:
        """Two addresses of one server would otherwise acknowledge for a replica that has nothing."""
        to, server = getattr(request, "to", request), self._this_server
        is_first = (server.shard, server.replica) == (0, 0)
        if (to.shard, to.replica) != (server.shard, server.replica) or (handle == self._order and not is_first):
            raise InvalidArgumentError(
                f"This server is {server.name}, and was taken for another. "
                "Give every server the same --shard-servers or --replicas, and its own number."
            )
        call.model_name = call.repository.find(to.model).folder.name
        return handle(request, call)

    def _position(self, _: pb.Addressee, call: Call) -> pb.Position:
        return pb.Position.FromString(self._ask(call, "position", call.model_name, patience_seconds=PROBE_SECONDS))

    def _read_log(self, request: pb.ReadLogRequest, call: Call) -> pb.ReadLogResponse:
        reply = self._ask(call, "read_log", call.model_name, request.after, request.with_publishers)
        return pb.ReadLogResponse.FromString(reply)

    def _order(self, request: pb.OrderRequest, call: Call) -> pb.OrderResponse:
        if request.HasField("update"):
            return pb.OrderResponse(update=self._updates.commit(call.model_name, request.update, caller_of(call)))
        if request.HasField("discard_after"):
            count = self._updates.discard(call.model_name, request.discard_after, caller_of(call))
            return pb.OrderResponse(discarded_updates=count)
        if not 0 < request.advance_to < 2**62:
            raise InvalidArgumentError("The request names no change.")
        self._ask(call, "advance", call.model_name, request.advance_to)
        return pb.OrderResponse()

    def _lend(self, request: pb.LendSnapshotRequest, call: Call) -> pb.LendSnapshotResponse:
        return pb.LendSnapshotResponse(manifest=self._ask(call, "lend", call.model_name, request.digest, request.name))

    def _read_snapshot(self, request: pb.ReadSnapshotRequest, call: Call) -> pb.ReadSnapshotResponse:
        return pb.ReadSnapshotResponse(
            data=self._ask(call, "read_snapshot", request.name, request.file, request.offset)
        )

    def _ask(self, call: Call, question: str, *arguments: Any, patience_seconds: float | None = None) -> Any:
        writer = self._updates.writer()
        return writer.ask(question, *arguments, patience_seconds=patience_seconds, caller=caller_of(call))
