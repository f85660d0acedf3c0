"""Opens the versions beside a model's serving one, and keeps those of a split loaded and up to date."""

import contextlib
import functools
import logging
import weakref

from ..bundle.folder import ModelFolder
from ..errors import BundleError, StorageError, quoted
from ..system.patience import PatientLock
from .failures import Failures
from .loaded_model import LoadedModel
from .loaded_versions import LoadedVersions
from .loader import Loader
from .split import Split

log = logging.getLogger(__name__)

IDLE_SECONDS = 300  # A side version that no split keeps goes after this long without a request.


class SideVersions:
    """Any thread may call `open` and `drop_unused`. The other changes need the model's lock for changes."""

    def __init__(self, folder: ModelFolder, loader: Loader, versions: LoadedVersions, failures: Failures) -> None:
        self._folder, self._loader, self._versions, self._failures = folder, loader, versions, failures
        self.in_split: frozenset[int] = frozenset()  # The split's versions, once they can take traffic.
        self._prepared: weakref.WeakSet[LoadedModel] = weakref.WeakSet()  # Those that have been warmed.
        # Not the lock for changes: a request must not wait for the minutes that a swap may take.
        self._opening = PatientLock(f"Loading a version of model {quoted(folder.name)}")

    def open(self, version: int) -> LoadedModel:
        """The caller releases it."""
        with self._opening.held(), contextlib.ExitStack() as lent:
            if model := self._versions.hold(version):
                return model
            self._versions.drop(lambda side, _: side.is_superseded and side.version not in self._versions.kept)
            # After a compaction, a split's version keeps its dense part, and needs no folder of its own any more.
            if like := next(
                (side for side in self._versions.beside() if side.version == version and side.hold()), None
            ):
                lent.callback(like.release)
            model = self._loader.open(like.origin if like else self._folder.open(version), like)
            self._versions.add_beside(model)
            return model

    def drop_unused(self) -> None:
        self._versions.drop(
            lambda side, idle_seconds: (
                (side.is_superseded and side.version not in self.in_split)
                or (idle_seconds > IDLE_SECONDS and side.version not in self._versions.kept)
            )
        )

    def require(self, split: Split) -> None:
        """Loads a new split's versions before anything changes, so that one which fails leaves the traffic as it is."""
        self._versions.kept |= split.versions
        for version in sorted(split.versions) if self._versions.serving else ():
            if not self._load(version, insist=True):
                raise self._failures.refusal_of(version)

    def settle(self, split: Split | None) -> None:
        """Loads the versions that the split lacks, and lets those of an earlier split go."""
        before = self._versions.kept
        self._versions.kept = kept = split.versions if split else frozenset()
        self.in_split &= kept
        self._versions.drop(lambda side, _: side.version in before - kept)
        self.in_split = frozenset(v for v in sorted(kept) if self._versions.serving and self._load(v, insist=False))

    def of_split(self) -> list[LoadedModel]:
        return [side for side in self._versions.beside() if side.version in self.in_split]

    def refresh(self, version: int) -> None:
        """A disk's fault passes. A version that can no longer be brought up to date, as after a discard, must go."""
        try:
            self._prepare(version)
        except BundleError as error:
            if isinstance(error, StorageError):
                raise
            self.in_split -= {version}
            self._versions.drop(lambda side, _: side.version == version)
            self._load(version, insist=True)  # It records the failure.

    def _load(self, version: int, insist: bool) -> bool:
        for model in self._versions.all():
            is_current = not model.is_superseded or version in self.in_split  # Those are `refresh`'s to reopen.
            is_ready = model is self._versions.serving or (model in self._prepared and is_current)
            if model.version == version and is_ready:
                return True
        return self._failures.attempt(version, insist, functools.partial(self._prepare, version))

    def _prepare(self, version: int) -> None:
        """Checks and warms a side version as a swap would. A compaction's files need no check."""
        is_refresh = any(side.version == version and side in self._prepared for side in self._versions.beside())
        model, name = self.open(version), self._folder.name
        try:
            if not is_refresh:
                self._loader.check_pages(model, self._versions.serving)
            self._loader.warm(name, model, self._versions.serving)  # The rest is for a version that takes over.
            self._prepared.add(model)
        except BaseException:
            self._versions.drop(lambda side, _: side is model)
            raise
        finally:
            model.release()
        log.info("version is in the split", extra={"model": name, "version": version})
