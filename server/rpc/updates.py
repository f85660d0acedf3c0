"""`coldrow.v1.Updates`. The writer process does the work, so that none of it holds this process's GIL."""

from typing import Any

from ..errors import BundleError, InvalidArgumentError
from ..protos import coldrow_v1_pb2 as pb
from ..runtime.repository import Repository
from ..updates.link import WriterLink
from .calls import Call, Method

SERVICE = pb.DESCRIPTOR.services_by_name["Updates"]


class Updates:
    def __init__(self, repository: Repository, writer: WriterLink | None) -> None:
        self._repository, self._writer = repository, writer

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

    def _update(self, request: pb.UpdateRequest, call: Call) -> pb.UpdateResponse:
        # The model is not kept: the batch may have to wait until everybody has let go of its overlay.
        link, digest = self._link(), call.model(request.model).digest
        reply = link.ask("update", call.model_name, digest, request.SerializeToString())
        return pb.UpdateResponse.FromString(reply)

    def _compact(self, request: pb.CompactModelRequest, _: object) -> pb.CompactModelResponse:
        served = self._repository.find(request.model)
        evicted = self._link().ask("compact", served.get().origin, request.evict)
        served.refresh()
        return pb.CompactModelResponse(name=served.folder.name, evicted_rows=evicted)

    def _discard(self, request: pb.DiscardUpdatesRequest, _: object) -> pb.DiscardUpdatesResponse:
        if not request.HasField("after_sequence"):
            raise InvalidArgumentError("Give `after_sequence`, the last update to keep.")
        served = self._repository.find(request.model)
        self._link().ask("discard", served.get().origin, request.after_sequence)
        served.refresh()
        return pb.DiscardUpdatesResponse(name=served.folder.name)

    def _snapshot(self, request: pb.CreateSnapshotRequest, _: object) -> pb.SnapshotInfo:
        return _info(self._link().ask("snapshot", self._repository.find(request.model).get().origin, request.name))

    def _snapshots(self, *_: object) -> pb.ListSnapshotsResponse:
        return pb.ListSnapshotsResponse(snapshots=map(_info, self._link().ask("snapshots")))

    def _clear(self, request: pb.ClearSnapshotRequest, _: object) -> pb.ListSnapshotsResponse:
        self._link().ask("clear", request.name, list(request.tables))
        return self._snapshots()

    def _link(self) -> WriterLink:
        if self._writer is None:
            raise BundleError("This server has nowhere to keep updates. Start it with --state-dir.")
        return self._writer


def _info(metadata: dict[str, Any]) -> pb.SnapshotInfo:
    tables = metadata.pop("tables")
    return pb.SnapshotInfo(tables=list(tables), **metadata)
