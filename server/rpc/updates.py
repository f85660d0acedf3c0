"""`coldrow.v1.Updates`. The writer process does the work, so that none of it holds this process's GIL."""

from typing import Any

from ..errors import BundleError, InvalidArgumentError, NotLoadedError
from ..links import Links
from ..protos import coldrow_v1_pb2 as pb
from ..protos import links_pb2
from ..runtime.repository import Repository
from ..updates.link import WriterLink
from .calls import Call, Method

SERVICE = pb.DESCRIPTOR.services_by_name["Updates"]
_ORDER_SECONDS = 120


class Updates:
    def __init__(self, repository: Repository, writer: WriterLink | None, links: Links | None) -> None:
        self._repository, self._writer = repository, writer
        self._is_front = links is not None and links.own is None
        self._orderer = links.first if links and links.own is not links.first and (writer or self._is_front) else None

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

    def commit(self, model: str, request: bytes) -> bytes:
        # The model is not kept: the batch may have to wait until everybody has let go of its overlay.
        writer, served = self.writer(), self._repository.find(model)
        while True:
            digest = served.get().digest
            try:
                return writer.ask("update", model, digest, request)
            except NotLoadedError:
                if served.get().digest == digest:  # Otherwise a swap has overtaken the batch.
                    raise

    def discard(self, model: str, after: int) -> None:
        served = self._repository.find(model)
        self.writer().ask("discard", served.get().origin, after)
        served.refresh()

    def writer(self) -> WriterLink:
        if self._is_front:
            raise BundleError("A front keeps no rows. Ask each shard server instead.")
        if self._writer is None:
            raise BundleError("This server has nowhere to keep updates. Start it with --state-dir.")
        return self._writer

    def _update(self, request: pb.UpdateRequest, call: Call) -> pb.UpdateResponse:
        model = call.model_name = self._repository.find(request.model).folder.name
        if self._orderer is None:
            return pb.UpdateResponse.FromString(self.commit(model, request.SerializeToString()))
        order = links_pb2.OrderRequest(to=self._orderer.addressee(model), update=request.SerializeToString())
        timeout = min(call.context.time_remaining() or _ORDER_SECONDS, _ORDER_SECONDS)
        return pb.UpdateResponse.FromString(self._orderer.call("Order", order, timeout).update)

    def _compact(self, request: pb.CompactModelRequest, _: object) -> pb.CompactModelResponse:
        served = self._repository.find(request.model)
        evicted = self.writer().ask("compact", served.get().origin, request.evict)
        served.refresh()
        return pb.CompactModelResponse(name=served.folder.name, evicted_rows=evicted)

    def _discard(self, request: pb.DiscardUpdatesRequest, _: object) -> pb.DiscardUpdatesResponse:
        if not request.HasField("after_sequence"):
            raise InvalidArgumentError("Give `after_sequence`, the last update to keep.")
        served = self._repository.find(request.model)
        model, after = served.folder.name, request.after_sequence
        if self._orderer:
            order = links_pb2.OrderRequest(to=self._orderer.addressee(model), discard_after=after)
            self._orderer.call("Order", order, _ORDER_SECONDS)
            served.refresh()
        else:
            self.discard(model, after)
        return pb.DiscardUpdatesResponse(name=model)

    def _snapshot(self, request: pb.CreateSnapshotRequest, _: object) -> pb.SnapshotInfo:
        return _info(self.writer().ask("snapshot", self._repository.find(request.model).get().origin, request.name))

    def _snapshots(self, *_: object) -> pb.ListSnapshotsResponse:
        return pb.ListSnapshotsResponse(snapshots=map(_info, self.writer().ask("snapshots")))

    def _clear(self, request: pb.ClearSnapshotRequest, _: object) -> pb.ListSnapshotsResponse:
        self.writer().ask("clear", request.name, list(request.tables))
        return self._snapshots()


def _info(metadata: dict[str, Any]) -> pb.SnapshotInfo:
    tables = metadata.pop("tables")
    return pb.SnapshotInfo(tables=list(tables), **metadata)
