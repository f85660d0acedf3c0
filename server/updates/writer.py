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
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from ..bundle.folder import Bundle
from ..bundle.manifest import MANIFEST_NAME
from ..errors import (
    ColdrowError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    StorageError,
    UnavailableError,
    quoted,
)
from ..links import Links
from ..protos import coldrow_v1_pb2 as pb
from ..settings import Settings
from ..system import sockets
from ..system.allocator import keep_freed_memory
from ..system.logs import configure_logging
from . import snapshots
from .feed import remove_if_unheld
from .live import LiveModel
from .replica import Replica
from .safeguards import Reserve
from .state_folder import folder_of, lock_state_dir
from .upkeep import Upkeep

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_UPKEEP_NICENESS = 10


class Writer:
    def __init__(self, settings: Settings) -> None:
        assert settings.state_dir
        self._settings, self._state_dir = settings, settings.state_dir.absolute()
        self._models: dict[str, LiveModel] = {}
        self._links = Links(settings) if settings.replicates else None
        self._replicas: dict[str, Replica] = {}
        self._opening, self._snapshotting = threading.Lock(), threading.Lock()
        lock_state_dir(self._state_dir)
        snapshots.remove_leftovers(self._state_dir / "snapshots")
        orphans = list(self._state_dir.glob("updates/*/overlays/*"))
        self._reserve = Reserve(self._state_dir)
        is_short = self._reserve.is_short()
        # While readers remain, predictions go on, and the reserve is kept for a start without any.
        if not [orphan for orphan in orphans if not remove_if_unheld(orphan)] and is_short:
            self._reserve.release()

    def handlers(self) -> sockets.Handlers:
        methods = (self.open, self.update, self.compact, self.discard, self.snapshot, self.snapshots, self.clear)
        for_peers = (self.position, self.catch_up, self.read_log, self.advance, self.lend, self.read_snapshot)
        return {method.__name__: _explaining_disk_errors(method) for method in (*methods, *for_peers, self.figures)}

    def open(self, origin: Bundle) -> sockets.WithFiles:
        feed = self._entrance(origin.name).open(origin)
        return sockets.WithFiles((feed.base, feed.folder), self._model(origin.name).hold(feed))

    def update(self, model: str, digest: str, request: bytes) -> bytes:
        return self._entrance(model).commit(digest, pb.UpdateRequest.FromString(request)).SerializeToString()

    def compact(self, origin: Bundle, evict: bool) -> dict[str, int]:
        tables = [table.name for table in origin.manifest.tables if evict and table.eviction]
        if evict and not tables:
            raise InvalidArgumentError(
                f"No table of model {quoted(origin.name)} has an eviction policy. Export a virtual table with one."
            )
        _yield_the_cpu()
        return self._model(origin.name).compact(origin, tables)

    def discard(self, origin: Bundle, after: int) -> None:
        self._entrance(origin.name).discard_after(origin, after)

    def snapshot(self, origin: Bundle, name: str) -> dict[str, Any]:
        with self._snapshotting:
            return snapshots.take(self._model(origin.name), origin, self._state_dir / "snapshots", name).metadata()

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
        if (feed := self._model(model).current(digest)) is None:
            raise NotFoundError("This server has not loaded that version.")
        with contextlib.suppress(NotFoundError):
            self.clear(name, [])
        return (Path(self.snapshot(feed.origin, name)["path"]) / "base" / MANIFEST_NAME).read_bytes()

    def read_snapshot(self, name: str, file: str, offset: int) -> bytes:
        return snapshots.read_chunk(self._state_dir / "snapshots", name, file, offset)

    def figures(self) -> dict[str, dict[str, Any]]:
        return {
            name: model.log.state.model_dump(exclude={"bases"})
            | dict(model.counts)
            | {"fullness": max((feed.fullness() for feed in list(model.feeds)), default=0)}
            for name, model in list(self._models.items())
        }

    def tidy(self) -> None:
        for model in list(self._models.values()):
            if model.log.has_failed:
                time.sleep(_TICK_SECONDS)  # For the caller to get its error.
                os._exit(1)
            with contextlib.suppress(OSError):
                model.tidy()
        self._reserve.take()
        if self._snapshotting.acquire(blocking=False):
            with contextlib.suppress(OSError):
                snapshots.remove_drafts(self._state_dir / "snapshots")
            self._snapshotting.release()

    def _entrance(self, name: str) -> LiveModel | Replica:
        return self._replica(name) if self._links else self._model(name)

    def _replica(self, name: str) -> Replica:
        self._model(name)
        return self._replicas[name]

    def _model(self, name: str) -> LiveModel:
        with self._opening:
            if name not in self._models:
                self._models[name] = model = LiveModel(folder_of(self._state_dir, name), self._settings)
                threading.Thread(target=_keep_up, args=(Upkeep(model, self._settings),), daemon=True).start()
                if self._links:
                    self._replicas[name] = Replica(name, model, self._links)
            return self._models[name]


def run(settings: Settings, socket: Path, report: Connection) -> NoReturn:
    """Until it is killed or its parent ends. It is safe to end at any point, so it has no other way."""
    for number in (signal.SIGINT, signal.SIGTERM):  # Sent to a whole group, they come while the server drains.
        signal.signal(number, signal.SIG_IGN)
    configure_logging(settings.log_format, settings.log_level, worker="writer")
    keep_freed_memory()
    try:
        writer = Writer(settings)
        sockets.answer(socket, writer.handlers())
    except (ColdrowError, OSError) as error:
        report.send(
            error if isinstance(error, ColdrowError) else UnavailableError(f"The writer cannot start: {error}.")
        )
        os._exit(1)
    report.send(None)
    parent = multiprocessing.parent_process()
    assert parent
    while parent.is_alive():
        writer.tidy()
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


def _explaining_disk_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def handle(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except ColdrowError:
            raise
        except OSError as error:
            if isinstance(error, FileNotFoundError) and method.__name__ != "update":
                raise StorageError(f"{error.filename} is missing. Put it back, or export a new version.") from None
            # An update that meets this has changed nothing, and clients may send it again.
            kind = UnavailableError if method.__name__ == "update" else ResourceExhaustedError
            raise kind(
                f"The state folder cannot be written: {error}. Free some space there, or mend that, and try again."
            ) from None

    return handle
