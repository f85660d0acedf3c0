"""One served model: which of its versions takes the traffic, and the changes from one to another."""

import contextlib
import functools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ..bundle.folder import Bundle, ModelFolder
from ..errors import (
    BundleError,
    ColdrowError,
    InvalidArgumentError,
    NotFoundError,
    NotYetError,
    ResourceExhaustedError,
    UnavailableError,
    quoted,
)
from ..system.patience import PatientLock
from .failures import Failures
from .loaded_model import LoadedModel
from .loaded_versions import LoadedVersions
from .loader import Loader
from .pins import Pins, RolledBack, read_pins, write_pins
from .side_versions import IDLE_SECONDS, SideVersions
from .split import Split, read_split, write_split

log = logging.getLogger(__name__)

_REFRESH_PAUSE_SECONDS = 2


@dataclass(frozen=True)
class VersionPolicy:
    """What the operator wants of a model. By default, the newest version that works."""

    pinned: int | None = None
    unloaded: bool = False
    awaits_leader: bool = False  # Load nothing: a worker waits for its leader to find a version that works.
    split: Split | None = None  # Its base is the pinned version.


class WouldBlock(Exception):
    """A call that may not block needs a version that has to be loaded first. Nothing has been done for it."""


class ServedModel:
    def __init__(self, folder: ModelFolder, loader: Loader, max_side_versions: int) -> None:
        self.folder = folder
        self.pins = read_pins(loader.state_dir, folder.name)
        self.kept_split = split = read_split(loader.state_dir, folder.name)
        self.policy = VersionPolicy(pinned=split.base if split else self.pins.pinned, split=split)
        self.is_waiting = False  # For other servers, with no version serving. It holds during another attempt.
        self._loader = loader
        self._versions, self._failures = LoadedVersions(max_side_versions), Failures(folder)
        self._sides = SideVersions(folder, loader, self._versions, self._failures)
        self._after_switch: tuple[LoadedModel, Callable[[], None]] | None = None
        self._refresh_at = 0.0
        self._log_hold = loader.log_hold(folder.name)
        self._awaits_fronts_since = -math.inf
        self._changing = PatientLock(f"Another change of model {quoted(folder.name)}")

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

    def updated_by(self, lineage: str) -> LoadedModel:
        """The version against which an update is checked: the serving one, unless only another has that lineage."""
        serving = self.get()
        if lineage in ("", serving.manifest.lineage):
            return serving
        of_lineage = (model for model in self.loaded() if model.manifest.lineage == lineage)
        return max(of_lineage, key=lambda model: model.version, default=serving)

    def hold(self, version: int = 0, may_block: bool = True) -> LoadedModel:
        """That version, or the serving one. The caller releases it.

        Like the serving version, those of a split answer from an old overlay until `refresh` has opened the next.
        """
        if not version and (model := self._versions.serving) and model.hold():
            return model
        while (model := self.hold_if_loaded(version)) is None:
            if version not in (0, self.get().version):
                return self._open_beside(version, may_block)
        return model

    def hold_if_loaded(self, version: int) -> LoadedModel | None:
        return self._versions.hold(version, if_superseded=version in self._sides.in_split)

    def draw_versions(self, split: Split, key: str) -> tuple[int, int]:
        """The version that answers a request, and the one that shadows it. Zero is the serving version, and none.

        The serving version takes the share of a version that has failed to load.
        """
        answering, shadow, sides = split.version_for(self.folder.name, key), split.draw_shadow(), self._sides.in_split
        return answering if answering in sides else 0, shadow if shadow in sides else 0

    def loaded(self) -> list[LoadedModel]:
        return self._versions.all()

    def failures(self) -> dict[int, str]:
        return self._failures.reasons()

    def waiting_versions(self) -> list[int]:
        """Returns the versions that have failed to load only because they wait for other servers."""
        return self._failures.waiting()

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

    def start_with(self, setting: VersionPolicy) -> None:
        """Of the setting `pin` and a kept split, the one that the operator chose later holds."""
        if self.kept_split and self.kept_split.pin_setting == setting.pinned:
            return
        self.policy = setting
        if self.kept_split:
            log.warning("a new pin has ended the split", extra={"model": self.folder.name, "version": setting.pinned})
            with contextlib.suppress(ResourceExhaustedError):  # A full disk must not stop the start.
                self._keep(self.pins)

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

    def split(self, split: Split) -> None:
        """Pins the split's base, and loads its other versions beside it. A pin or a rollback ends the split."""
        if len(split.versions) - 1 > self._versions.max_side_versions:
            raise InvalidArgumentError(
                f"The split has {len(split.versions)} versions. Beside the serving one, the server's "
                f"--max-side-versions allows {self._versions.max_side_versions}."
            )
        with self._changing.held():
            self._follow(VersionPolicy(pinned=split.base, split=split))
            answering = [share.version for share in split.shares]
            rolled_back = [entry for entry in self.pins.rolled_back if entry.version not in answering]
            self._keep(Pins(pinned=self.pins.pinned, rolled_back=rolled_back), split)

    def roll_back(self) -> None:
        """During a split, it leaves the newest version that has a share, for the one before it in the split."""
        with self._changing.held():
            bad, older = self.get(), self._acceptable(self.folder.versions())
            if self.policy.split and len(self.policy.split.shares) > 1:
                older = [share.version for share in self.policy.split.shares[::-1]]
                bad = max((m for m in self.loaded() if m.version in older), key=lambda m: m.version, default=bad)
            if not self._serve_first_of([v for v in older if v < bad.version]):
                raise InvalidArgumentError(
                    f"Model {quoted(self.folder.name)} has no working version older than {bad.version} to roll back to."
                )
            self.policy, on_disk = VersionPolicy(pinned=self.get().version), self.folder.versions()
            self._settle_split()
            earlier = [entry for entry in self.pins.rolled_back_but(bad.version) if entry.version in on_disk]
            rolled_back = [*earlier, RolledBack(version=bad.version, digest=bad.digest)]
            self._keep(Pins(pinned=self.pins.pinned and self.policy.pinned, rolled_back=rolled_back))

    def drop_stale_side_versions(self) -> None:
        """Drops the side versions that have been deleted or replaced on disk."""
        on_disk = self.folder.versions()
        needed = {*on_disk, *self._versions.kept}  # Like a pinned version, a split's goes on from its open files.
        stale = [side for side in self._versions.beside() if side.version not in needed or self._is_replaced(side)]
        self._versions.drop(lambda side, _: side in stale)

    def refresh(self, only_beside: bool = False) -> None:
        """Moves the serving version and those of a split on to their next overlays, as after a compaction."""
        with self._changing.held():
            for model in self._superseded(only_beside):
                if model is self.serving:
                    self._take_over(model.origin, check=False)
                else:
                    self._sides.refresh(model.version)

    def refresh_if_due(self, only_beside: bool = False) -> None:
        """A failure is logged, and tried again after a pause."""
        if self._superseded(only_beside) and time.monotonic() > self._refresh_at:
            try:
                self.refresh(only_beside)
            except ColdrowError as error:
                self._refresh_at = time.monotonic() + _REFRESH_PAUSE_SECONDS
                log.error("cannot reopen updates", extra={"model": self.folder.name, "error": str(error)})

    def tidy(self) -> None:
        """The work that no caller waits for: a refresh, the rest of a warm-up, and letting idle versions go."""
        self._sides.drop_unused()
        self.refresh_if_due(only_beside=not self._loader.is_leader)
        if self.policy.split or (self._log_hold and self._log_hold.is_taken):
            with self._changing.held():
                self._settle_split()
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
        known = {*on_disk, self.policy.pinned, *self._versions.kept}
        self._failures.keep_only(() if retry else known)
        self.drop_stale_side_versions()
        wanted = policy or self.policy
        # A shard server cannot know which of its versions the fronts serve, until they ask.
        awaits_fronts = self._is_shard and not self.serving and len(on_disk) > 1
        awaits_split = wanted.split and (wanted.unloaded or wanted.split.versions - self._sides.in_split)
        if self._log_hold and (awaits_fronts or awaits_split):
            self._log_hold.take()
        try:
            if policy and policy.split and not policy.unloaded:
                self._sides.require(policy.split)
            self._serve(wanted, policy is not None, starting)
            self.policy = wanted
        finally:
            if awaits_fronts:
                self._awaits_fronts_since = time.monotonic()
            self._settle_split()
        newer_than = self.serving.version if self.serving else 0
        for version in set(self.waiting_versions()) - self._versions.kept:
            if wanted.unloaded or not (version == wanted.pinned if wanted.pinned else version >= newer_than):
                self._failures.forget(version)
        self.is_waiting = self.serving is None and bool(self.waiting_versions())

    def _serve(self, wanted: VersionPolicy, insist: bool, starting: bool) -> None:
        if wanted.unloaded:
            self.save_hot_set()
            self._after_switch = None
            self._versions.switch_to(None)
        elif wanted.pinned is None:
            self._serve_first_of(
                [] if wanted.awaits_leader else self._acceptable(self.folder.versions()), trust_last=starting
            )
        elif not self._serve_first_of([wanted.pinned], insist, trust_last=starting) and insist:
            raise self._failures.refusal_of(wanted.pinned)

    def _settle_split(self) -> None:
        self._sides.settle(None if self.policy.unloaded else self.policy.split)
        if self._log_hold and not self._awaits_versions():
            self._log_hold.release()

    def _awaits_versions(self) -> bool:
        """A version that has failed is not awaited, or the log would grow for as long as nobody mends it."""
        if time.monotonic() - self._awaits_fronts_since < IDLE_SECONDS:
            return True
        split = self.policy.split
        return split is not None and (self.policy.unloaded or not split.versions.isdisjoint(self.waiting_versions()))

    @property
    def _is_shard(self) -> bool:
        return self.folder.part is not None and self.folder.part[0] is not None

    def _superseded(self, only_beside: bool) -> list[LoadedModel]:
        sides = self._sides.of_split()
        return [model for model in (None if only_beside else self.serving, *sides) if model and model.is_superseded]

    def _acceptable(self, versions: list[int]) -> list[int]:
        """Newest first."""
        barred = self.pins.barred_in(self.folder)
        return [version for version in versions[::-1] if version not in barred]

    def _keep(self, pins: Pins, split: Split | None = None) -> None:
        """A split hides the pins, so they change behind it. A crash then leaves the old traffic or the new."""
        if not (state_dir := self._loader.state_dir):
            return
        if split and split != self.kept_split:
            write_split(state_dir, self.folder.name, split)
            self.kept_split = split
        if pins != self.pins:
            write_pins(state_dir, self.folder.name, pins)
            self.pins = pins
        if not split and self.kept_split:
            write_split(state_dir, self.folder.name, None)
            self.kept_split = None

    def _serve_first_of(self, versions: list[int], insist: bool = False, trust_last: bool = False) -> bool:
        for version in versions:
            if self.serving and self.serving.version == version:
                if self._is_replaced(self.serving):
                    self._failures.attempt(version, insist, functools.partial(self._switch_to, version, check=True))
                else:
                    self._failures.forget(version)
                return True
            check = not (trust_last and version == versions[-1])
            if self._failures.attempt(version, insist, functools.partial(self._switch_to, version, check)):
                return True
            if self._failures.by_version[version].kind is NotYetError:  # An older version would only be passed through.
                break
        return False

    def _is_replaced(self, model: LoadedModel) -> bool:
        """Deleting the newest version and exporting again gives the same number to other contents."""
        try:
            return self.folder.open(model.version).manifest != model.origin.manifest
        except ColdrowError:
            return False

    def _switch_to(self, version: int, check: bool) -> None:
        self._take_over(self.folder.open(version), check)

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
        if (failure := self._failures.by_version.get(version)) and not failure.is_wait:
            raise BundleError(failure.reason)
        if not may_block:
            raise WouldBlock
        return self._sides.open(version)
