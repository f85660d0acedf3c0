"""The writer process, which alone opens the update logs. rocksdict holds the GIL while it writes."""

import contextlib
import functools
import logging
import multiprocessing
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from google.protobuf.message import DecodeError

from ...bundle.folder import Bundle, model_folders
from ...bundle.manifest import MANIFEST_NAME
from ...config.settings import Settings
from ...errors import ColdrowError, InvalidArgumentError, NotFoundError, UnavailableError, quoted
from ...protos import coldrow_v1_pb2 as pb
from ...system import sockets
from ...system.allocator import keep_freed_memory
from ...system.logs import configure_logging
from ...system.patience import PatientLock
from ...wire.remote_servers import RemoteServers
from ..live import LiveModel
from ..missing_files import gone
from ..named_locks import NamedLocks
from ..os_errors import explained
from ..overlay.feed import remove_if_unheld
from ..queue import UpdateQueue
from ..replication.replica import Replica
from ..safeguards import DiskReserve, Witness
from ..snapshots import snapshot as snapshots
from ..state_folder import folder_of, lock_state_dir, record_name, warn_of_unused_logs
from .upkeep import Upkeep

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_UPKEEP_NICENESS = 10


class _Model(NamedTuple):
    live: LiveModel
    replica: Replica | None
    queue: UpdateQueue

    @property
    def update_target(self) -> LiveModel | Replica:
        return self.replica or self.live


class Writer:
    """`run_dir` lasts as long as the server does, so it carries what a writer must tell its successor."""

    def __init__(self, settings: Settings, run_dir: Path) -> None:
        assert settings.state_dir
        self._settings, self._state_dir, self._run_dir = settings, settings.state_dir.absolute(), run_dir
        self._models: dict[str, _Model] = {}
        self._remote_servers: RemoteServers | None = None
        self._opening, self._snapshotting = NamedLocks("Opening the update log"), PatientLock("A snapshot")
        self._reserve = DiskReserve(self._state_dir)
        self._locked: os.stat_result | None = None  # The state folder, once this writer has started on it.

    def handlers(self) -> sockets.Handlers:
        methods = (self.open, self.update, self.compact, self.discard, self.snapshot, self.snapshots, self.clear)
        for_replicas = (self.position, self.catch_up, self.read_log, self.advance, self.lend, self.read_snapshot)
        return {method.__name__: _explaining(method) for method in (self.start, *methods, *for_replicas, self.figures)}

    def start(self) -> None:
        self._remote_servers = RemoteServers(self._settings) if self._settings.replicates else None
        try:
            locked = os.fstat(lock_state_dir(self._state_dir))
        except FileNotFoundError:
            raise gone(self._state_dir) from None
        snapshots.remove_leftovers(self._state_dir / "snapshots")
        orphans, is_short = list(self._state_dir.glob("updates/*/overlays/*")), self._reserve.is_short()
        # While readers remain, predictions go on, and the reserve is kept for a start without any.
        if not [orphan for orphan in orphans if not remove_if_unheld(orphan)] and is_short:
            self._reserve.release()
        warn_of_unused_logs(self._state_dir, [folder.name for folder in model_folders(self._settings.path)])
        self._locked = locked
        threading.Thread(target=self._keep_tidy, name="coldrow-tidy", daemon=True).start()

    def open(self, origin: Bundle) -> sockets.WithFiles:
        model = self._model(origin.name)
        feed = model.update_target.open(origin)
        return sockets.WithFiles((feed.base_for(origin), feed.folder), model.live.hold(feed))

    def update(self, name: str, digest: str, data: bytes) -> bytes:
        """It is decoded in its turn, so that a waiting update takes no more than its size."""
        model = self._model(name)
        with model.queue.first_in_line(sockets.current_caller(), len(data)) as caller:
            try:
                request = pb.UpdateRequest.FromString(data)
            except DecodeError:
                raise InvalidArgumentError("The message is not a valid coldrow.v1.UpdateRequest.") from None
            return model.update_target.commit(digest, request, caller).SerializeToString()

    def compact(self, origin: Bundle, evict: bool) -> dict[str, int]:
        tables = [table.name for table in origin.manifest.tables if evict and table.eviction]
        if evict and not tables:
            raise InvalidArgumentError(
                f"No table of model {quoted(origin.name)} has an eviction policy. Export a virtual table with one."
            )
        model = self._model(origin.name).live
        _yield_the_cpu()
        return model.compact(origin, tables)

    def discard(self, origin: Bundle, after: int) -> int:
        """It queues as an update does, or one that was given up could destroy the updates sent since."""
        model = self._model(origin.name)
        with model.queue.first_in_line(sockets.current_caller(), 0) as caller:
            return model.update_target.discard_after(origin, after, caller)

    def snapshot(self, origin: Bundle, name: str) -> dict[str, Any]:
        model = self._model(origin.name).live
        with self._snapshotting.held():
            model.require_log()
            return snapshots.take(model, origin, self._state_dir / "snapshots", name).metadata()

    def snapshots(self) -> list[dict[str, Any]]:
        return [snapshot.metadata() for snapshot in snapshots.all_in(self._state_dir / "snapshots")]

    def clear(self, name: str, tables: list[str]) -> None:
        snapshots.named(self._state_dir / "snapshots", name).clear(tables or None)

    def position(self, model: str) -> bytes:
        return self._replica(model).position().SerializeToString()

    def catch_up(self, model: str) -> bytes:
        return self._replica(model).confirm().SerializeToString()

    def read_log(self, model: str, after: int, with_publishers: bool) -> bytes:
        return self._replica(model).read_log(after, with_publishers).SerializeToString()

    def advance(self, model: str, sequence: int) -> None:
        self._replica(model).advance(sequence)

    def lend(self, model: str, digest: str, name: str) -> bytes:
        """Returns the manifest of the snapshot's base."""
        if (feed := self._model(model).live.current(digest)) is None:
            raise NotFoundError("This server has not loaded that version.")
        with contextlib.suppress(NotFoundError):
            self.clear(name, [])
        return (Path(self.snapshot(feed.copies.best(), name)["path"]) / "base" / MANIFEST_NAME).read_bytes()

    def read_snapshot(self, name: str, file: str, offset: int) -> bytes:
        return snapshots.read_chunk(self._state_dir / "snapshots", name, file, offset)

    def figures(self) -> dict[str, dict[str, Any]]:
        return {
            name: live.log.state.model_dump(exclude={"bases"})
            | dict(live.counts)
            | {"fullness": max((feed.fullness() for feed in live.feeds), default=0), "queued": len(queue)}
            for name, (live, _, queue) in list(self._models.items())
        }

    @property
    def has_failed(self) -> bool:
        """Only opening a log again tells whether its last write is there."""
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
                snapshots.remove_drafts(self._state_dir / "snapshots")

    def _require_state_dir(self) -> None:
        if self._locked is None:
            raise UnavailableError("The writer of updates is starting. Try again.")
        if not (self._state_dir.exists() and os.path.samestat(self._state_dir.stat(), self._locked)):
            raise gone(self._state_dir)

    def _replica(self, name: str) -> Replica:
        replica = self._model(name).replica
        assert replica
        return replica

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
        live = LiveModel(folder, self._settings, Witness(folder, copy))
        try:
            record_name(folder, name)
            replica = Replica(name, live, self._remote_servers) if self._remote_servers else None
            threading.Thread(target=_keep_up, args=(Upkeep(live, self._settings),), daemon=True).start()
        except BaseException:
            live.close()
            raise
        return _Model(live, replica, UpdateQueue(2 * self._settings.max_request_bytes, live.why_waiting))


def run(settings: Settings, socket: Path) -> NoReturn:
    """Until it is killed or its parent ends. It is safe to end at any point, so it has no other way."""
    for number in (signal.SIGINT, signal.SIGTERM):  # Sent to a whole group, they come while the server drains.
        signal.signal(number, signal.SIG_IGN)
    configure_logging(settings.log_format, settings.log_level, worker="writer")
    keep_freed_memory()
    writer = Writer(settings, socket.parent)
    try:
        sockets.answer(socket, writer.handlers(), needs_progress=True)
    except OSError as error:
        log.error("the writer cannot listen", extra={"socket": str(socket), "error": str(error)})
        os._exit(1)
    parent = multiprocessing.parent_process()
    assert parent
    while parent.is_alive():  # This thread keeps off the state folder, whose disk may hang.
        if writer.has_failed:
            time.sleep(_TICK_SECONDS)  # For the caller to get its error.
            os._exit(1)
        parent.join(_TICK_SECONDS)
    shutil.rmtree(socket.parent, ignore_errors=True)
    os._exit(0)


def _keep_up(upkeep: Upkeep) -> None:
    _yield_the_cpu()
    while True:
        time.sleep(_TICK_SECONDS)
        upkeep.run_once()


def _yield_the_cpu() -> None:
    with contextlib.suppress(OSError):  # On Linux, this holds for the calling thread alone.
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _UPKEEP_NICENESS)


def _explaining(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def handle(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except ColdrowError:
            raise
        except Exception as error:
            if (meaning := explained(error)) is None:
                raise
            # An update that meets one of these has changed nothing, and clients may send it again.
            kind = UnavailableError if method.__name__ == "update" else type(meaning)
            raise kind(*meaning.args) from None

    return handle
