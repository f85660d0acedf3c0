"""Makes a version ready for traffic: opens it, checks it, and warms it."""

import contextlib
import fcntl
import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..bundle.folder import Bundle
from ..bundle.manifest import ShardSpec, TableSpec
from ..devices.remote import require_version
from ..errors import StorageError, UnavailableError
from ..updates.log_hold import LogHold
from ..updates.writer.client import WriterClient
from .hot_set import HotSet, hot_set_path
from .loaded_model import Host, LoadedModel
from .warm_up import warm_up

log = logging.getLogger(__name__)

# While requests are being served, loading works for this share of the time and rests for the rest.
_BUSY_SHARE = 0.15
# Until the switch, the old version needs its hottest rows too.
_CACHE_SHARE_BEFORE_SWITCH = 0.4
_HURRY_FROM = 0.75


class Loader:
    is_leader = True  # Whether it moves on to a new overlay unasked.

    def __init__(
        self,
        host: Host,
        check_bytes: int,
        state_dir: Path | None,
        is_busy: Callable[[], bool],
        writer: WriterClient | None,
    ) -> None:
        self.host, self._writer = host, writer
        self.stopping = threading.Event()
        self._check_bytes = check_bytes
        self.state_dir = state_dir
        self._is_busy = is_busy

    def open(self, bundle: Bundle, like: LoadedModel | None = None) -> LoadedModel:
        """The caller releases it."""
        if self.host.shard_servers:
            require_version(bundle, self.host.shard_servers)
        overlay = self._writer.open_overlay(bundle, self.stopping) if self._writer else None
        model = LoadedModel(bundle, self.host, overlay, like)
        try:
            _mark_in_use(model)
            warm_up(model, is_reopened=like is not None and like.digest == model.digest)
        except BaseException:
            model.release()
            raise
        return model

    def log_hold(self, name: str) -> LogHold | None:
        return self._writer.log_hold(name) if self._writer else None

    def check_pages(self, model: LoadedModel, old: LoadedModel | None) -> None:
        """Reads the new SSD files, or an even sample of them if they are larger than the budget.

        Opening has caught missing and truncated files. This catches those that have their full size
        before their contents, as some copying tools leave them.
        """
        # A file with a known id may still be a new copy, so only the very same file is passed over.
        known = {_inode(old, shard) for _, shard in _on_ssd(old)} - {None} if old else set()
        fresh = [(t, s) for t, s in _on_ssd(model) if _inode(model, s) not in known]
        if not (fresh and self._check_bytes):
            return
        every = -(-sum(table.shard_bytes(shard) for table, shard in fresh) // self._check_bytes)
        pace = self._pacer()
        for table, shard in fresh:
            with model.bundle.open_shard(table, shard) as file:
                for _ in file.scan(every):
                    if not pace():
                        raise UnavailableError("The server is shutting down.")

    def warm(self, name: str, model: LoadedModel, old: LoadedModel | None) -> Callable[[], None]:
        """Reads the hot rows in. Returns what is left to do once `model` has taken over from `old`."""
        store, kept = self.host.store, _file_ids(old) & _file_ids(model)
        if old is None:
            saved = HotSet.load(hot_set_path(self.state_dir, name)) if self.state_dir else HotSet({})
            if not saved.tables and model.manifest.hot_set:
                saved = HotSet.load(model.bundle.path / model.manifest.hot_set.file)
            # The saved set only guides. A damaged page is reported to the requests that need it.
            with contextlib.suppress(StorageError):
                saved.split(model, store.cache_bytes)[0].read_into(model, store, kept, self._pacer())
            return lambda: None

        # A compaction moves rows only out of the overlay and the files that it replaces.
        unmoved = kept if model.digest == old.digest else ()
        hot = HotSet.of(old, store, unmoved) if _file_ids(model) - kept else HotSet({})
        first, later = hot.split(model, int(store.cache_bytes * _CACHE_SHARE_BEFORE_SWITCH))
        pace = self._pacer()
        first.read_into(model, store, kept, lambda: pace() and not _holds_updates_up(old))
        later = hot if _holds_updates_up(old) else later
        replaced = [opened for key, opened in old.engine.placement.cached_files().items() if key not in kept]
        replaced += old.engine.placement.overlay_files() if model.digest == old.digest and old.is_superseded else []

        def finish() -> None:
            store.demote(replaced)
            with contextlib.suppress(StorageError):
                pace = self._pacer()
                later.read_into(model, store, kept, lambda: pace() and not _holds_updates_up(model))

        return finish

    def save_hot_set(self, name: str, model: LoadedModel) -> None:
        if self.state_dir and model.engine.placement.on_ssd():
            path = hot_set_path(self.state_dir, name)
            try:
                HotSet.of(model, self.host.store).save(path)
            except OSError as error:
                log.warning("the hot set cannot be saved", extra={"path": str(path), "error": str(error)})

    def _pacer(self) -> Callable[[], bool]:
        """A function to call between steps. It rests while there is traffic, and says whether to go on."""
        last = time.monotonic()

        def pace() -> bool:
            nonlocal last
            if self._is_busy():
                self.stopping.wait(min(0.1, (time.monotonic() - last) * (1 / _BUSY_SHARE - 1)))
            last = time.monotonic()
            return not self.stopping.is_set()

        return pace


def _holds_updates_up(model: LoadedModel) -> bool:
    """Whether the model's overlay is superseded and nearly full. Updates would then wait minutes for a warm-up."""
    changes = model.overlay.changes if model.overlay else None
    return changes is not None and model.is_superseded and changes.used > _HURRY_FROM * changes.capacity


def _on_ssd(model: LoadedModel) -> list[tuple[TableSpec, ShardSpec]]:
    return [(t, s) for t in model.manifest.tables for s in t.row_files() if s.storage == "ssd" and s.rows]


def _file_ids(model: LoadedModel | None) -> set[str]:
    return set(model.engine.placement.cached_files()) if model else set()


def _inode(model: LoadedModel, shard: ShardSpec) -> tuple[str, int, int] | None:
    try:
        status = (model.bundle.path / shard.file).stat()
    except OSError:
        return None
    return shard.file_id, status.st_dev, status.st_ino


def _mark_in_use(model: LoadedModel) -> None:
    """`coldrow sync` deletes no version whose folder has this lock."""
    with contextlib.suppress(OSError):
        folder = os.open(model.origin.path, os.O_RDONLY)
        model.resources.callback(os.close, folder)
        fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
