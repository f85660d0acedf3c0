"""`coldrow.v1.Updates`. The writer process does the work, so that none of it holds this process's GIL."""

import math
import os
import random
import threading
import time

from ...bundle.manifest import Manifest
from ...errors import (
    BundleError,
    DeadlineExceededError,
    InvalidArgumentError,
    NotLoadedError,
    UnavailableError,
    quoted,
)
from ...models.live_items import try_items
from ...models.repository import Repository
from ...models.rows_by_id import resolve_ids
from ...models.versions import ServedModel
from ...protos import coldrow_v1_pb2 as pb
from ...protos import links_pb2, processes_pb2
from ...system.sockets import Caller, current_caller
from ...updates.items import checked_items
from ...updates.writer.client import UPDATE_SECONDS, WriterClient
from ...wire.remote_servers import RemoteServer, RemoteServers
from ..calls import Call, Method

SERVICE = pb.DESCRIPTOR.services_by_name["Updates"]
_POLL_SECONDS = 0.02
_PROBE_SECONDS = 2
_RECORD_COPIES = 4  # In the writer: as sections, as rows, and twice on their way into the overlay's pages.


class Updates:
    def __init__(
        self,
        repository: Repository,
        writer: WriterClient | None,
        remote_servers: RemoteServers | None,
        has_shared_log: bool = False,
    ) -> None:
        self._repository, self._writer, self.has_shared_log = repository, writer, has_shared_log
        self._is_front = remote_servers is not None and remote_servers.this_server is None
        self._orderers: list[RemoteServer] = []  # The servers to which this one passes changes on.
        if remote_servers and has_shared_log:
            self._orderers = random.sample(remote_servers.others, len(remote_servers.others)) if self._is_front else []
        elif remote_servers and remote_servers.this_server is not remote_servers.first and (writer or self._is_front):
            self._orderers = [remote_servers.first]

    def methods(self) -> dict[str, Method]:
        return dict.fromkeys(("Update", "StreamUpdates"), Method("change", self._update))

    def admin_methods(self) -> dict[str, Method]:
        return {
            "CompactModel": Method("change", self._compact),
            "DiscardUpdates": Method("change", self._discard),
            "CreateSnapshot": Method("change", self._snapshot),
            "ListSnapshots": Method("read", self._snapshots),
            "ClearSnapshot": Method("change", self._clear),
        }

    def commit(
        self, model: str, request: processes_pb2.UpdateRequest, caller: Caller, lineage: str = ""
    ) -> pb.UpdateResponse:
        """`request` has its batch, and gets its model and digest here, so that a waiting call holds no further copy."""
        writer, served = self.writer(), self._repository.find(model)
        request.model = os.fsencode(model)
        while True:
            # The loaded model is not kept: the batch may have to wait until everybody has let go of its overlay.
            request.digest = served.updated_by(lineage).digest
            try:
                return writer.update(request, caller)
            except NotLoadedError:
                if served.updated_by(lineage).digest == request.digest:  # Otherwise a swap has overtaken the batch.
                    raise

    def discard(self, model: str, after: int, caller: Caller) -> int:
        served = self._repository.find(model)
        count = self.writer().discard(served.get().origin, after, caller).discarded_updates
        served.refresh()
        return count

    def writer(self) -> WriterClient:
        if self._is_front:
            raise BundleError("A front keeps no rows. Ask each shard server instead.")
        if self._writer is None:
            raise BundleError("This server has nowhere to keep updates. Start it with --state-dir.")
        return self._writer

    def _orderer(self, model: str) -> RemoteServer | None:
        """A change is passed on only once, or it could be applied twice. So a front first asks who can take it."""
        if not (self.has_shared_log and (servers := self._orderers)):
            return next(iter(self._orderers), None)
        fault = ""
        for place, server in enumerate(servers):
            try:
                position = server.call("GetPosition", server.addressee(model), _PROBE_SECONDS)
            except (UnavailableError, DeadlineExceededError) as error:
                fault = fault or str(error)
                continue
            if position.joined and not position.is_cut_off:
                self._orderers = servers[place:] + servers[:place]
                return server
            fault = f"The shared log is not being followed by {server.name}."
        raise UnavailableError(f"No shard server can take a change, and nothing was changed. {fault}")

    def _update(self, request: pb.UpdateRequest, call: Call) -> pb.UpdateResponse:
        served = self._repository.find(request.model)
        model = call.model_name = served.folder.name
        lineage, skipped = request.lineage, 0
        if request.HasField("items") or any(change.table_by_id for change in request.changes):
            skipped = _prepare(request, served, call)
        if (orderer := self._orderer(model)) is None:
            update = processes_pb2.UpdateRequest(batch=request.SerializeToString())
            done = self.commit(model, update, caller_of(call), lineage)
        else:
            to = orderer.addressee(model)
            order = links_pb2.OrderRequest(to=to, update=request.SerializeToString(), lineage=lineage)
            done = pb.UpdateResponse.FromString(_order(orderer, order, caller_of(call)).update)
        done.skipped_ids = skipped
        return done

    def _compact(self, request: pb.CompactModelRequest, call: Call | None) -> pb.CompactModelResponse:
        served = self._repository.find(request.model)
        response = self.writer().compact(served.get().origin, request.evict, caller_of(call))
        served.refresh()
        return response

    def _discard(self, request: pb.DiscardUpdatesRequest, call: Call | None) -> pb.DiscardUpdatesResponse:
        if not request.HasField("after_sequence"):
            raise InvalidArgumentError("Give `after_sequence`, the last update to keep.")
        served = self._repository.find(request.model)
        model, after = served.folder.name, request.after_sequence
        if (orderer := self._orderer(model)) is None:
            return pb.DiscardUpdatesResponse(name=model, discarded_updates=self.discard(model, after, caller_of(call)))
        order = links_pb2.OrderRequest(to=orderer.addressee(model), discard_after=after)
        done = _order(orderer, order, caller_of(call))
        served.refresh()
        count = done.discarded_updates if done.HasField("discarded_updates") else None
        return pb.DiscardUpdatesResponse(name=model, discarded_updates=count)

    def _snapshot(self, request: pb.CreateSnapshotRequest, call: Call | None) -> pb.SnapshotInfo:
        origin = self._repository.find(request.model).get().origin
        return self.writer().create_snapshot(origin, request.name, caller_of(call))

    def _snapshots(self, _: object, call: Call | None) -> pb.ListSnapshotsResponse:
        return self.writer().list_snapshots(caller_of(call))

    def _clear(self, request: pb.ClearSnapshotRequest, call: Call | None) -> pb.ListSnapshotsResponse:
        self.writer().ask("ClearSnapshot", request, caller=caller_of(call))
        return self._snapshots(None, call)


def _prepare(request: pb.UpdateRequest, served: ServedModel, call: Call) -> int:
    """The steps that need a loaded version's id maps or dense part. Returns how many ids it has left out."""
    is_by_id = any(change.table_by_id for change in request.changes)
    model = served.hold(served.updated_by(request.lineage).version if request.lineage else 0)
    try:
        if request.lineage in ("", model.manifest.lineage):
            skipped = resolve_ids(request, model) if is_by_id else 0
            _make_room_for_records(request, model.manifest, call)
            try_items(request, model)
            return skipped
    finally:
        model.release()
    if is_by_id:
        raise UnavailableError(
            f"An update by id needs the id maps of lineage {quoted(request.lineage)}, and no loaded version has that "
            "lineage. Nothing was changed. Load one, or stop that run's updates."
        )
    return 0


def _make_room_for_records(request: pb.UpdateRequest, manifest: Manifest, call: Call) -> None:
    """A record has room for its stored vectors, so a small message can stand for gigabytes."""
    if call.ticket and (change := checked_items(request, manifest)):
        record_bytes = _RECORD_COPIES * change.record_bytes(manifest)
        call.calls.admission.hold(call.ticket, call.ticket.held_bytes + record_bytes)


def caller_of(call: Call | None) -> Caller:
    """There is no call here when another worker has passed it on."""
    if call is None:
        return current_caller()
    remaining = call.context.time_remaining()
    return Caller(call.context.is_active, math.inf if remaining is None else time.monotonic() + remaining, call.began)


def _order(orderer: RemoteServer, request: links_pb2.OrderRequest, caller: Caller) -> links_pb2.OrderResponse:
    """That server gets the caller's deadline, and hears at once if the caller leaves."""
    caller.check()
    call = orderer.start("Order", request, min(caller.deadline - time.monotonic(), UPDATE_SECONDS))
    done = threading.Event()
    call.add_done_callback(lambda _: done.set())
    try:
        while not done.wait(_POLL_SECONDS):
            caller.check()
    except BaseException:
        call.cancel()
        raise
    return orderer.finish(call)
