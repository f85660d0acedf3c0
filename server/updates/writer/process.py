"""The writer, which alone opens the update logs. It is a process, as rocksdict holds the GIL while it writes."""

import contextlib
import functools
import json
import logging
import os
import select
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from google.protobuf.message import DecodeError

from ...bundle.folder import Bundle, model_folders
from ...bundle.manifest import MANIFEST_NAME
from ...config.settings import Settings
from ...errors import BundleError, ColdrowError, InvalidArgumentError, NotFoundError, UnavailableError, quoted
from ...protos import coldrow_v1_pb2 as pb
from ...protos import links_pb2, processes_pb2
from ...system import sockets
from ...system.allocator import keep_freed_memory
from ...system.logs import configure_logging
from ...system.patience import PatientLock
from ...wire.remote_servers import RemoteServers
from ..compaction.pace import yield_the_cpu
from ..live import LiveModel
from ..log_hold import LogHold
from ..missing_files import gone
from ..named_locks import NamedLocks
from ..os_errors import explained
from ..overlay.feed import remove_if_unheld
from ..queue import UpdateQueue
from ..replication.replica import Replica
from ..safeguards import DiskReserve, Witness
from ..shared_log.messages import SharedLog
from ..shared_log.subscriber import Subscriber
from ..snapshots import Snapshot, store
from ..state_folder import folder_of, lock_state_dir, record_name, warn_of_unused_logs
from .messages import SERVICE, bundle_from_message, bundle_to_message
from .upkeep import Upkeep

log = logging.getLogger(f"{__package__}.process")  # As a program, this module has the name __main__.

_TICK_SECONDS = 0.1


class _Model(NamedTuple):
    live: LiveModel
    replica: Replica | Subscriber | None
    queue: UpdateQueue

    @property
    def update_target(self) -> LiveModel | Replica | Subscriber:
        return self.replica or self.live


class Writer:
    """The `Writer` service of protos/processes.proto.

    `run_dir` lasts as long as the server does, so it carries what a writer must tell its successor.
    """

    def __init__(self, settings: Settings, run_dir: Path) -> None:
        assert settings.state_dir
        self._settings, self._state_dir, self._run_dir = settings, settings.state_dir.absolute(), run_dir
        self._snapshots_dir = self._state_dir / "snapshots"
        self._models: dict[str, _Model] = {}
        self._remote_servers: RemoteServers | None = None
        self._shared_log: SharedLog | None = None
        self._opening, self._snapshotting = NamedLocks("Opening the update log"), PatientLock("A snapshot")
        self._reserve = DiskReserve(self._state_dir)
        self._locked: os.stat_result | None = None  # The state folder, once this writer has started on it.

    def handlers(self) -> sockets.Handlers:
        handlers: sockets.Handlers = {
            "Start": self._start,
            "OpenOverlay": self._open_overlay,
            "Update": self._update,
            "Compact": self._compact,
            "Discard": self._discard,
            "CreateSnapshot": lambda request: self._take_snapshot(bundle_from_message(request.origin), request.name),
            "ListSnapshots": self._list_snapshots,
            "ClearSnapshot": self._clear_snapshot,
            "GetStats": self._stats,
            "GetPosition": lambda to: self._lender(to).position(),
            "CatchUp": lambda to: self._replica(to).confirm(),
            "ReadLog": lambda request: self._lender(request.to).read_log(request.after, request.with_publishers),
            "Advance": self._advance,
            "LendSnapshot": self._lend_snapshot,
            "ReadSnapshot": self._read_snapshot,
        }
        return {method: functools.partial(_explaining, method, handle) for method, handle in handlers.items()}

    def _start(self, _: processes_pb2.Empty) -> processes_pb2.Empty:
        self._remote_servers = RemoteServers(self._settings) if self._settings.replicates else None
        if self._settings.update_log:
            self._shared_log = SharedLog(self._settings.update_log, self._settings.update_log_config)
        try:
            locked = os.fstat(lock_state_dir(self._state_dir))
        except FileNotFoundError:
            raise gone(self._state_dir) from None
        store.remove_leftovers(self._snapshots_dir)
        orphans, is_short = list(self._state_dir.glob("updates/*/overlays/*")), self._reserve.is_short()
        # While readers remain, predictions go on, and the reserve is kept for a start without any.
        if not [orphan for orphan in orphans if not remove_if_unheld(orphan)] and is_short:
            self._reserve.release()
        warn_of_unused_logs(self._state_dir, [folder.name for folder in model_folders(self._settings.path)])
        self._locked = locked
        threading.Thread(target=self._keep_tidy, name="coldrow-tidy", daemon=True).start()
        return processes_pb2.Empty()

    def _open_overlay(self, request: processes_pb2.Bundle) -> sockets.WithFiles:
        origin = bundle_from_message(request)
        model = self._model(origin.name)
        feed = model.update_target.open(origin)
        overlay = processes_pb2.Overlay(base=bundle_to_message(feed.base_for(origin)), folder=os.fsencode(feed.folder))
        if self._shared_log:  # Every message has an entry, so only discards leave gaps.
            gaps = (gap for gap in model.live.log.state.gaps if gap.through > self._shared_log.address.after)
            overlay.discarded.update({gap.after: gap.through for gap in gaps})
        return sockets.WithFiles(overlay, model.live.hold(feed))

    def _update(self, request: processes_pb2.UpdateRequest) -> pb.UpdateResponse:
        """The batch is decoded once it is first in the queue, so that a waiting update takes no more than its size."""
        model = self._model(os.fsdecode(request.model))
        with model.queue.first_in_line(sockets.current_caller(), len(request.batch)) as caller:
            try:
                batch = pb.UpdateRequest.FromString(request.batch)
            except DecodeError:
                raise InvalidArgumentError("The message is not a valid coldrow.v1.UpdateRequest.") from None
            return model.update_target.commit(request.digest, batch, caller)

    def _compact(self, request: processes_pb2.CompactRequest) -> pb.CompactModelResponse:
        origin = bundle_from_message(request.origin)
        tables = [table.name for table in origin.manifest.tables if request.evict and table.eviction]
        if request.evict and not tables:
            raise InvalidArgumentError(
                f"No table of model {quoted(origin.name)} has an eviction policy. Export a virtual table with one."
            )
        live, replica, _ = self._model(origin.name)
        yield_the_cpu()
        if tables and isinstance(replica, Subscriber):
            evicted = replica.evict(origin, tables, sockets.current_caller())
        else:
            evicted = live.flush(origin, tables, is_whole=not tables)
        return pb.CompactModelResponse(name=origin.name, evicted_rows=evicted)

    def _discard(self, request: processes_pb2.DiscardRequest) -> pb.DiscardUpdatesResponse:
        """A discard queues as an update does. Otherwise one that was given up could destroy the updates sent since."""
        origin = bundle_from_message(request.origin)
        model = self._model(origin.name)
        with model.queue.first_in_line(sockets.current_caller(), 0) as caller:
            count = model.update_target.discard_after(origin, request.after_sequence, caller)
        return pb.DiscardUpdatesResponse(name=origin.name, discarded_updates=count)

    def _take_snapshot(self, origin: Bundle, name: str) -> pb.SnapshotInfo:
        model = self._model(origin.name).live
        with self._snapshotting.held():
            model.require_log()
            return _info_of(store.take(model, origin, self._snapshots_dir, name))

    def _list_snapshots(self, _: processes_pb2.Empty) -> pb.ListSnapshotsResponse:
        return pb.ListSnapshotsResponse(snapshots=map(_info_of, store.all_in(self._snapshots_dir)))

    def _clear_snapshot(self, request: pb.ClearSnapshotRequest) -> processes_pb2.Empty:
        store.named(self._snapshots_dir, request.name).clear(list(request.tables) or None)
        return processes_pb2.Empty()

    def _advance(self, request: links_pb2.OrderRequest) -> links_pb2.OrderResponse:
        self._replica(request.to).advance(request.advance_to)
        return links_pb2.OrderResponse()

    def _lend_snapshot(self, request: links_pb2.LendSnapshotRequest) -> links_pb2.LendSnapshotResponse:
        if (feed := self._model(request.to.model).live.current(request.digest)) is None:
            raise NotFoundError("This server has not loaded that version.")
        with contextlib.suppress(NotFoundError):
            store.named(self._snapshots_dir, request.name).clear()
        path = Path(self._take_snapshot(feed.copies.best(), request.name).path)
        return links_pb2.LendSnapshotResponse(manifest=(path / "base" / MANIFEST_NAME).read_bytes())

    def _read_snapshot(self, request: links_pb2.ReadSnapshotRequest) -> links_pb2.ReadSnapshotResponse:
        data = store.read_chunk(self._snapshots_dir, request.name, request.file, request.offset)
        return links_pb2.ReadSnapshotResponse(data=data)

    def _stats(self, _: processes_pb2.Empty) -> processes_pb2.WriterStats:
        response = processes_pb2.WriterStats()
        for name, (live, replica, queue) in list(self._models.items()):
            state = live.log.state
            stats = response.models.add(
                model=os.fsencode(name),
                compactions=state.compactions,
                sequence=state.sequence,
                log_bytes=state.size_bytes,
                overlay_fullness=max((feed.fullness() for feed in live.feeds), default=0),
                queued=len(queue),
                evicted_rows=state.evicted_rows,
                older_than_export=[
                    feed.copies.best().version
                    for feed in live.feeds
                    if live.log.lineages.are_older_than(feed.origin.manifest)
                ],
                **dict(live.counts),
            )
            if isinstance(replica, Subscriber):
                stats.lag_messages, stats.lag_seconds = replica.follower.lag_messages, replica.follower.lag_seconds
        return response

    @property
    def has_failed(self) -> bool:
        """After a failed write the writer must restart: only opening the log again tells whether the write is there."""
        return any(model.live.log.has_failed for model in list(self._models.values()))

    def _keep_tidy(self) -> None:
        while True:
            for step in (*(model.live.tidy for model in list(self._models.values())), self._tidy_state_dir):
                try:
                    step()
                except (ColdrowError, OSError):
                    pass  # The calls that meet the same fault report it.
                except Exception:
                    log.exception("tidying the state folder failed")
                    os._exit(1)
            time.sleep(_TICK_SECONDS)

    def _tidy_state_dir(self) -> None:
        self._require_state_dir()
        self._reserve.take()
        if self._snapshotting.is_free:
            with self._snapshotting.held():
                store.remove_drafts(self._snapshots_dir)

    def _require_state_dir(self) -> None:
        if self._locked is None:
            raise UnavailableError("The writer of updates is starting. Try again.")
        if not (self._state_dir.exists() and os.path.samestat(self._state_dir.stat(), self._locked)):
            raise gone(self._state_dir)

    def _lender(self, to: links_pb2.Addressee) -> Replica | Subscriber:
        replica = self._model(to.model).replica
        assert replica
        return replica

    def _replica(self, to: links_pb2.Addressee) -> Replica:
        if isinstance(replica := self._lender(to), Subscriber):
            raise BundleError(
                "This server follows a shared log, and the caller does not. Give all the same --update-log."
            )
        return replica

    def _is_served(self, name: str) -> bool:
        return any(folder.name == name for folder in model_folders(self._settings.path))

    def _model(self, name: str) -> _Model:
        if name not in self._models:
            with self._opening.held(name):
                if name not in self._models:
                    self._models[name] = self._open_model(name)
        return self._models[name]

    def _open_model(self, name: str) -> _Model:
        self._require_state_dir()
        folder = folder_of(self._state_dir, name)
        copy = self._run_dir / f"{folder.name}.acknowledged"
        if Witness.read(copy) and not (folder / "log").exists():
            raise gone(folder / "log")
        live = LiveModel(folder, self._settings, Witness(folder, copy), LogHold(self._run_dir, name))
        try:
            record_name(folder, name)
            replica: Replica | Subscriber | None
            if self._shared_log:
                replica = Subscriber(name, live, self._shared_log, self._remote_servers, self._is_served)
                upkeep = Upkeep(live, self._settings, replica.propose_eviction)
            else:
                replica = Replica(name, live, self._remote_servers) if self._remote_servers else None
                upkeep = Upkeep(live, self._settings)
            threading.Thread(target=_keep_up, args=(upkeep,), daemon=True).start()
        except BaseException:
            live.close()
            raise
        return _Model(live, replica, UpdateQueue(2 * self._settings.max_request_bytes, live.why_waiting))


def run(settings: Settings, socket: Path) -> NoReturn:
    """Runs until the writer is killed or its parent ends. It is safe to end at any point, so it has no clean stop."""
    for number in (signal.SIGINT, signal.SIGTERM):  # Sent to a whole group, they come while the server drains.
        signal.signal(number, signal.SIG_IGN)
    configure_logging(settings.log_format, settings.log_level, worker="writer")
    keep_freed_memory()
    writer = Writer(settings, socket.parent)
    try:
        sockets.answer(socket, SERVICE, writer.handlers(), needs_progress=True)
    except OSError as error:
        log.error("the writer cannot listen", extra={"socket": str(socket), "error": str(error)})
        os._exit(1)
    # Standard input ends when the parent does. This thread keeps off the state folder, whose disk may hang.
    while not select.select([sys.stdin], [], [], _TICK_SECONDS)[0]:
        if writer.has_failed:
            time.sleep(_TICK_SECONDS)  # For the caller to get its error.
            os._exit(1)
    shutil.rmtree(socket.parent, ignore_errors=True)
    os._exit(0)


def _keep_up(upkeep: Upkeep) -> None:
    yield_the_cpu()
    while True:
        time.sleep(_TICK_SECONDS)
        upkeep.run_once()


def _info_of(snapshot: Snapshot) -> pb.SnapshotInfo:
    metadata = snapshot.metadata()
    return pb.SnapshotInfo(tables=list(metadata.pop("tables")), **metadata)


def _explaining(method: str, handle: Callable[[Any], Any], request: Any) -> Any:
    """Calls a handler, and gives the operating system's errors a cause and a remedy."""
    try:
        return handle(request)
    except ColdrowError:
        raise
    except Exception as error:
        if (meaning := explained(error)) is None:
            raise
        # An update that meets one of these has changed nothing, and clients may send it again.
        kind = UnavailableError if method == "Update" else type(meaning)
        raise kind(*meaning.args) from None


if __name__ == "__main__":
    run(Settings(**json.loads(sys.stdin.readline())), Path(sys.argv[1]))
