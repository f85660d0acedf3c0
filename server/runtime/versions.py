"""One served model: which of its versions takes the traffic, and the changes from one to another."""

import contextlib
import gc
import logging
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..bundle.folder import Bundle, ModelFolder
from ..errors import (
    BundleError,
    ColdrowError,
    InvalidArgumentError,
    NotFoundError,
    NotYetError,
    UnavailableError,
    quoted,
)
from .loader import Loader
from .model import LoadedModel

log = logging.getLogger(__name__)

_SIDE_VERSION_IDLE_SECONDS = 300
_RETRY_SECONDS = 300
_WAIT_SECONDS = 1
_REFRESH_PAUSE_SECONDS = 2


@dataclass(frozen=True)
class Wish:
    """What the operator wants of a model. By default, the newest version that works."""

    pinned: int | None = None
    unloaded: bool = False
    held: bool = False  # Load nothing: a worker waits for its leader to find a version that works.


class _Failure(NamedTuple):
    reason: str
    files: object  # The version is tried again when these change, or after a while.
    at: float
    kind: type[Exception]

    @property
    def is_wait(self) -> bool:
        return issubclass(self.kind, NotYetError)


class ServedModel:
    def __init__(self, folder: ModelFolder, loader: Loader, max_side_versions: int) -> None:
        self.folder = folder
        self.wish = Wish()
        self.serving: LoadedModel | None = None
        self.is_waiting = False  # For other servers, with no version serving. It holds during another attempt.
        self._loader = loader
        self._max_side_versions = max_side_versions
        # Versions that requests have asked for by number, with the time of the last one.
        self._side: dict[int, tuple[LoadedModel, float]] = {}
        self._failures: dict[int, _Failure] = {}
        self._past_counters: dict[str, Counter[str]] = {}
        self._after_switch: Callable[[], None] | None = None
        self._refresh_at = 0.0
        self._retired: weakref.WeakSet[LoadedModel] = weakref.WeakSet()
        self._changing = threading.RLock()
        self._side_lock = threading.Lock()
        # Not `_changing`: a request must not wait for the minutes that a swap may take.
        self._opening_side = threading.Lock()

    def get(self, version: int = 0) -> LoadedModel:
        serving = self.serving
        if serving is None:
            if self.wish.unloaded:
                raise NotFoundError(f"Model {quoted(self.folder.name)} is unloaded. `coldrow models load` loads it.")
            cause = self.last_failure() or "See `coldrow models list`."
            raise UnavailableError(f"Model {quoted(self.folder.name)} has no version ready. {cause}")
        return serving if version in (0, serving.version) else self._side_version(version)

    def loaded(self) -> list[LoadedModel]:
        return [model for model in (self.serving, *(side for side, _ in list(self._side.values()))) if model]

    def failures(self) -> dict[int, str]:
        return {version: failure.reason for version, failure in list(self._failures.items())}

    def waiting_versions(self) -> list[int]:
        """Those of the failures that wait for other servers."""
        return [version for version, failure in list(self._failures.items()) if failure.is_wait]

    def last_failure(self) -> str:
        """Of the newest version that failed."""
        return max(self.failures().items(), default=(0, ""))[1]

    def table_counters(self) -> dict[str, Counter[str]]:
        """Over all versions, past ones too, so that they never go down."""
        with self._side_lock:
            totals = {name: counts.copy() for name, counts in self._past_counters.items()}
            for model in self.loaded():
                _add_counters(totals, model)
        return totals

    def follow(self, wish: Wish | None = None, retry: bool = False, starting: bool = False) -> None:
        """Brings what is served in line with the folder and the wish.

        A new wish that cannot be met raises and changes nothing. Otherwise failures are only recorded.
        A server that is `starting` skips the page check of a version that has no older one to fall back on.
        """
        with self._changing:
            on_disk = self.folder.versions()
            known = {*on_disk, self.wish.pinned}
            self._failures = {v: f for v, f in self._failures.items() if v in known and not retry}
            self.drop_stale_side_versions()
            wanted = wish or self.wish
            if wanted.unloaded:
                self.save_hot_set()
                self._switch_to(None)
            elif wanted.pinned is None:
                self._serve_first_of([] if wanted.held else on_disk[::-1], trust_last=starting)
            elif not self._serve_first_of([wanted.pinned], insist=wish is not None, trust_last=starting) and wish:
                if self._failures[wanted.pinned].is_wait:
                    raise NotYetError(self._failures.pop(wanted.pinned).reason)
                if wanted.pinned in on_disk:
                    raise BundleError(self._failures[wanted.pinned].reason)
                raise NotFoundError(self._failures.pop(wanted.pinned).reason)
            self.wish = wanted
            newer_than = self.serving.version if self.serving else 0
            for version in self.waiting_versions():
                if wanted.unloaded or not (version == wanted.pinned if wanted.pinned else version >= newer_than):
                    del self._failures[version]
            self.is_waiting = self.serving is None and bool(self.waiting_versions())

    def drop_stale_side_versions(self) -> None:
        """Those that have been deleted or replaced on disk."""
        sides, on_disk = list(self._side.items()), self.folder.versions()
        stale = {version for version, (side, _) in sides if version not in on_disk or self._is_replaced(side)}
        with self._side_lock:
            self._drop_side_versions(lambda version, _: version in stale)

    def roll_back(self) -> None:
        with self._changing:
            current = self.get().version
            if not self._serve_first_of([v for v in self.folder.versions()[::-1] if v < current]):
                raise InvalidArgumentError(
                    f"Model {quoted(self.folder.name)} has no working version older than {current} to roll back to."
                )
            self.wish = Wish(pinned=self.get().version)

    def refresh(self) -> None:
        """Moves on to the overlay that has replaced the serving one, as after a compaction."""
        with self._changing:
            if self.serving and self.serving.is_superseded:
                self._take_over(self.serving.origin, check=False)

    def refresh_if_due(self) -> None:
        """A failure is logged, and tried again after a pause."""
        if self.serving and self.serving.is_superseded and time.monotonic() > self._refresh_at:
            try:
                self.refresh()
            except ColdrowError as error:
                self._refresh_at = time.monotonic() + _REFRESH_PAUSE_SECONDS
                log.error("cannot reopen updates", extra={"model": self.folder.name, "error": str(error)})

    def tidy(self) -> None:
        """The work that no caller waits for: a refresh, the rest of a warm-up, and letting idle versions go."""
        if self._retired:  # An error's traceback may hold one, and with it an overlay that updates wait for.
            gc.collect()
        with self._side_lock:
            self._drop_side_versions(lambda version, _: self._side[version][0].is_superseded)
        if self._loader.leads:
            self.refresh_if_due()
        finish, self._after_switch = self._after_switch, None
        if finish:
            finish()
        with self._side_lock:
            self._drop_side_versions(lambda _, used: time.monotonic() - used > _SIDE_VERSION_IDLE_SECONDS)

    def save_hot_set(self) -> None:
        with self._changing:
            if self.serving:
                self._loader.save_hot_set(self.folder.name, self.serving)

    def _serve_first_of(self, versions: list[int], insist: bool = False, trust_last: bool = False) -> bool:
        for version in versions:
            if self.serving and self.serving.version == version:
                if self._is_replaced(self.serving):
                    self._try(version, insist, check=True)
                else:
                    self._failures.pop(version, None)
                return True
            if self._try(version, insist, check=not (trust_last and version == versions[-1])):
                return True
            if self._failures[version].kind is NotYetError:  # An older version would only be passed through.
                break
        return False

    def _is_replaced(self, model: LoadedModel) -> bool:
        """Deleting the newest version and exporting again gives the same number to other contents."""
        try:
            return self.folder.open(model.version).manifest != model.origin.manifest
        except ColdrowError:
            return False

    def _try(self, version: int, insist: bool, check: bool) -> bool:
        files, failure = _files_of(self.folder.path_of(version)), self._failures.get(version)
        pause = _WAIT_SECONDS if failure and failure.is_wait else _RETRY_SECONDS
        if failure and not insist and failure.files == files and time.monotonic() - failure.at < pause:
            return False
        try:
            self._take_over(self.folder.open(version), check)
        except UnavailableError:
            raise
        except Exception as error:
            self._failures[version] = _Failure(str(error), files, time.monotonic(), type(error))
            fields = {"model": self.folder.name, "version": version, "error": str(error)}
            if not isinstance(error, NotYetError):
                log.error("version failed to load", extra=fields, exc_info=not isinstance(error, ColdrowError))
            elif not failure or failure.reason != str(error):
                log.warning("version waits for other servers", extra=fields)
            return False
        self._failures.pop(version, None)
        return True

    def _take_over(self, bundle: Bundle, check: bool) -> None:
        started, old, version = time.monotonic(), self.serving, bundle.version
        model = self._side.get(version, (None,))[0]
        if model is None or model.origin.manifest != bundle.manifest or model.is_superseded:
            model = self._loader.open(bundle, like=old)
        if check:
            self._loader.check_pages(model, old)
        after_switch = self._loader.warm(self.folder.name, model, old)
        self._switch_to(model)
        self._after_switch = after_switch
        seconds = round(time.monotonic() - started, 3)
        log.info("serving version", extra={"model": self.folder.name, "version": version, "seconds": seconds})

    def _switch_to(self, model: LoadedModel | None) -> None:
        """Requests under way keep the old version, which goes with the last of them."""
        with self._side_lock:
            old, self.serving, self._after_switch = self.serving, model, None
            if old and model and old.version != model.version and old.is_shard and self._max_side_versions:
                self._side[old.version] = (old, time.monotonic())  # Fronts use it until every shard has the new one.
            elif old:
                self._retire(old)
            if model and self._side.get(model.version, (None,))[0] is model:
                del self._side[model.version]  # Its counters go on.
            self._drop_side_versions(lambda version, _: model is None or version == model.version)
            self._keep_recent_side_versions()

    def _side_version(self, version: int) -> LoadedModel:
        with self._side_lock:
            # Its overlay may have updates that were discarded.
            self._drop_side_versions(lambda own, _: own == version and self._side[own][0].is_superseded)
            if version in self._side:
                self._side[version] = (self._side[version][0], time.monotonic())
                return self._side[version][0]
        if not self._max_side_versions:
            raise NotFoundError(f"Version {version} is not being served, and --max-side-versions is 0.")
        if (failure := self._failures.get(version)) and not failure.is_wait:
            raise BundleError(failure.reason)
        with self._opening_side:
            if loaded := [model for model in self.loaded() if model.version == version]:
                return loaded[0]
            model = self._loader.open(self.folder.open(version))
            with self._side_lock:
                if self.serving is None or self.serving.version == version:  # A change came in between.
                    return self.serving or model
                self._side[version] = (model, time.monotonic())
                self._keep_recent_side_versions()
            return model

    def _keep_recent_side_versions(self) -> None:
        recent = sorted(self._side, key=lambda v: self._side[v][1])[-self._max_side_versions :]
        self._drop_side_versions(lambda own, _: own not in recent)

    def _drop_side_versions(self, unwanted: Callable[[int, float], bool]) -> None:
        for version, (model, used) in list(self._side.items()):
            if unwanted(version, used):
                self._retire(model)
                del self._side[version]

    def _retire(self, model: LoadedModel) -> None:
        _add_counters(self._past_counters, model)
        self._retired.add(model)


def _add_counters(totals: dict[str, Counter[str]], model: LoadedModel) -> None:
    for name, counts in model.table_counters().items():
        totals.setdefault(name, Counter()).update(counts)


def _files_of(path: Path) -> object:
    files = set()
    with contextlib.suppress(OSError):
        for entry in os.scandir(path):
            with contextlib.suppress(OSError):
                files.add((entry.name, entry.stat().st_size, entry.stat().st_ctime_ns))
    return files
