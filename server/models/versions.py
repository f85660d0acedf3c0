"""One served model: which of its versions takes the traffic, and the changes from one to another."""

import contextlib
import logging
import os
import time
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
from ..system.patience import PatientLock
from .loaded_model import LoadedModel
from .loaded_versions import LoadedVersions
from .loader import Loader
from .pins import Pins, RolledBack, read_pins, write_pins

log = logging.getLogger(__name__)

_SIDE_VERSION_IDLE_SECONDS = 300
_RETRY_SECONDS = 300
_WAIT_SECONDS = 1
_REFRESH_PAUSE_SECONDS = 2


@dataclass(frozen=True)
class VersionPolicy:
    """What the operator wants of a model. By default, the newest version that works."""

    pinned: int | None = None
    unloaded: bool = False
    awaits_leader: bool = False  # Load nothing: a worker waits for its leader to find a version that works.


class WouldBlock(Exception):
    """A call that may not block needs a version that has to be loaded first. Nothing has been done for it."""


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
        self.pins = read_pins(loader.state_dir, folder.name)
        self.policy = VersionPolicy(pinned=self.pins.pinned)
        self.is_waiting = False  # For other servers, with no version serving. It holds during another attempt.
        self._loader = loader
        self._versions = LoadedVersions(max_side_versions)
        self._failures: dict[int, _Failure] = {}
        self._after_switch: tuple[LoadedModel, Callable[[], None]] | None = None
        self._refresh_at = 0.0
        self._changing = PatientLock(f"Another change of model {quoted(folder.name)}")
        # Not `_changing`: a request must not wait for the minutes that a swap may take.
        self._opening_side = PatientLock(f"Loading a version of model {quoted(folder.name)}")

    @property
    def serving(self) -> LoadedModel | None:
        return self._versions.serving

    def get(self) -> LoadedModel:
        """The serving version, for its name and manifest. To run it, `hold` it."""
        if serving := self.serving:
            return serving
        if self.policy.unloaded:
            raise NotFoundError(f"Model {quoted(self.folder.name)} is unloaded. `coldrow models load` loads it.")
        cause = self.last_failure() or "See `coldrow models list`."
        raise UnavailableError(f"Model {quoted(self.folder.name)} has no version ready. {cause}")

    def hold(self, version: int = 0, may_block: bool = True) -> LoadedModel:
        """That version, or the serving one. The caller releases it."""
        if not version and (model := self._versions.serving) and model.hold():
            return model
        while (model := self._versions.hold(version)) is None:
            if version not in (0, self.get().version):
                return self._open_beside(version, may_block)
        return model

    def loaded(self) -> list[LoadedModel]:
        return self._versions.all()

    def failures(self) -> dict[int, str]:
        return {version: failure.reason for version, failure in list(self._failures.items())}

    def waiting_versions(self) -> list[int]:
        """Returns the versions that have failed to load only because they wait for other servers."""
        return [version for version, failure in list(self._failures.items()) if failure.is_wait]

    def last_failure(self) -> str:
        """Returns the error of the newest version that failed to load."""
        return max(self.failures().items(), default=(0, ""))[1]

    def table_counters(self) -> dict[str, Counter[str]]:
        return self._versions.table_counters()

    def follow(self, policy: VersionPolicy | None = None, retry: bool = False, starting: bool = False) -> None:
        """Brings what is served in line with the folder and the policy.

        A new policy that cannot be met raises and changes nothing. Otherwise failures are only recorded.
        A server that is `starting` skips the page check of a version that has no older one to fall back on.
        """
        with self._changing.held():
            self._follow(policy, retry, starting)

    def pin(self, version: int | None, keep: bool) -> None:
        """Pins a version, or follows the newest if it is None. That version is served even if it was rolled back."""
        if keep and not (version and self._loader.state_dir):
            raise InvalidArgumentError("Only a pin to a version can be kept, and only by a server with --state-dir.")
        with self._changing.held():
            before, wanted = self.pins, version or max(self.folder.versions(), default=None)
            self.pins = after = Pins(pinned=version if keep else None, rolled_back=before.rolled_back_but(wanted))
            try:
                self._follow(VersionPolicy(pinned=version))
            finally:
                self.pins = before
            self._keep(after)

    def roll_back(self) -> None:
        with self._changing.held():
            bad = self.get()
            if not self._serve_first_of([v for v in self._acceptable(self.folder.versions()) if v < bad.version]):
                raise InvalidArgumentError(
                    f"Model {quoted(self.folder.name)} has no working version older than {bad.version} to roll back to."
                )
            self.policy, on_disk = VersionPolicy(pinned=self.get().version), self.folder.versions()
            earlier = [entry for entry in self.pins.rolled_back_but(bad.version) if entry.version in on_disk]
            rolled_back = [*earlier, RolledBack(version=bad.version, digest=bad.digest)]
            self._keep(Pins(pinned=self.pins.pinned and self.policy.pinned, rolled_back=rolled_back))

    def drop_stale_side_versions(self) -> None:
        """Drops the side versions that have been deleted or replaced on disk."""
        on_disk = self.folder.versions()
        stale = [side for side in self._versions.beside() if side.version not in on_disk or self._is_replaced(side)]
        self._versions.drop(lambda side, _: side in stale)

    def refresh(self) -> None:
        """Moves on to the overlay that has replaced the serving one, as after a compaction."""
        with self._changing.held():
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
        self._versions.drop(lambda side, idle_seconds: side.is_superseded or idle_seconds > _SIDE_VERSION_IDLE_SECONDS)
        if self._loader.is_leader:
            self.refresh_if_due()
        after_switch, self._after_switch = self._after_switch, None
        if after_switch and after_switch[0].hold():
            try:
                after_switch[1]()
            finally:
                after_switch[0].release()

    def save_hot_set(self) -> None:
        if model := self._versions.hold(0):
            try:
                self._loader.save_hot_set(self.folder.name, model)
            finally:
                model.release()

    def _follow(self, policy: VersionPolicy | None, retry: bool = False, starting: bool = False) -> None:
        on_disk = self.folder.versions()
        known = {*on_disk, self.policy.pinned}
        self._failures = {v: f for v, f in self._failures.items() if v in known and not retry}
        self.drop_stale_side_versions()
        wanted = policy or self.policy
        if wanted.unloaded:
            self.save_hot_set()
            self._after_switch = None
            self._versions.switch_to(None)
        elif wanted.pinned is None:
            self._serve_first_of([] if wanted.awaits_leader else self._acceptable(on_disk), trust_last=starting)
        elif not self._serve_first_of([wanted.pinned], insist=policy is not None, trust_last=starting) and policy:
            if self._failures[wanted.pinned].is_wait:
                raise NotYetError(self._failures.pop(wanted.pinned).reason)
            if wanted.pinned in on_disk:
                raise BundleError(self._failures[wanted.pinned].reason)
            raise NotFoundError(self._failures.pop(wanted.pinned).reason)
        self.policy = wanted
        newer_than = self.serving.version if self.serving else 0
        for version in self.waiting_versions():
            if wanted.unloaded or not (version == wanted.pinned if wanted.pinned else version >= newer_than):
                del self._failures[version]
        self.is_waiting = self.serving is None and bool(self.waiting_versions())

    def _acceptable(self, versions: list[int]) -> list[int]:
        """Newest first."""
        barred = self.pins.barred_in(self.folder)
        return [version for version in versions[::-1] if version not in barred]

    def _keep(self, pins: Pins) -> None:
        if self._loader.state_dir and pins != self.pins:
            write_pins(self._loader.state_dir, self.folder.name, pins)
            self.pins = pins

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
        model = self._versions.hold(version) if old and old.version != version else None
        if model and model.origin.manifest != bundle.manifest:
            model.release()
            model = None
        model = model or self._loader.open(bundle, like=old)
        try:
            if check:
                self._loader.check_pages(model, old)
            finish = self._loader.warm(self.folder.name, model, old)
        except BaseException:
            model.release()
            raise
        self._versions.switch_to(model)
        self._after_switch = (model, finish)
        seconds = round(time.monotonic() - started, 3)
        log.info("serving version", extra={"model": self.folder.name, "version": version, "seconds": seconds})

    def _open_beside(self, version: int, may_block: bool) -> LoadedModel:
        if not self._versions.max_side_versions:
            raise NotFoundError(f"Version {version} is not being served, and --max-side-versions is 0.")
        if (failure := self._failures.get(version)) and not failure.is_wait:
            raise BundleError(failure.reason)
        if not may_block:
            raise WouldBlock
        with self._opening_side.held():
            if model := self._versions.hold(version):
                return model
            self._versions.drop(lambda side, _: side.is_superseded)
            self._versions.add_beside(model := self._loader.open(self.folder.open(version)))
            return model


def _files_of(path: Path) -> object:
    files = set()
    with contextlib.suppress(OSError):
        for entry in os.scandir(path):
            with contextlib.suppress(OSError):
                files.add((entry.name, entry.stat().st_size, entry.stat().st_ctime_ns))
    return files
