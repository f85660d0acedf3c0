"""The bases that compaction has made of a model's versions, in the state folder."""

import contextlib
import logging
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ...bundle.documents import sync_folder, write_file
from ...bundle.folder import Bundle
from ...bundle.manifest import MANIFEST_NAME, Manifest
from ...errors import BundleError
from ...system.patience import rest
from ..batch import Batch
from ..changes import net_changes
from ..log import BaseRecord, UpdateLog
from .fold import Folding
from .merges import Merges
from .pace import Pace
from .tiers import Tiers

log = logging.getLogger(__name__)


class Fold(NamedTuple):
    """What a new base is to have."""

    through: int  # The last update.
    evict: Collection[str] = ()
    now: int = 0  # The time against which eviction measures the rows' age, if that is not the present.
    is_whole: bool = False  # Whether it leaves no runs. Otherwise it is a flush.


class Bases:
    """A base counts once the log records it. Any other folder here is a leftover, or is still being made."""

    def __init__(self, folder: Path, log: UpdateLog, bytes_a_second: int, tiers: Tiers, counts: Counter[str]) -> None:
        self.folder, self._log, self._pace, self._tiers = folder, log, Pace(bytes_a_second), tiers
        self.merges, self._counts = Merges(folder, self._pace, tiers), counts

    def newest_of(self, origin: Bundle) -> Bundle:
        """The version itself, if it has none."""
        base, digest, state = origin, origin.manifest.digest(), self._log.state
        if records := [record for record in state.bases if record.origin == digest]:
            path = self.folder / records[-1].folder
            # The part of a base of format 1 lacks the names of the id maps.
            manifest = Manifest.read(path / MANIFEST_NAME).model_copy(update={"part": origin.manifest.part})
            base = Bundle(origin.name, path, origin.version, manifest)
        if base.manifest.update_sequence < (earliest := self._log.earliest_start(origin.manifest)):
            raise BundleError(
                f"Version {origin.version} contains the updates up to {base.manifest.update_sequence}, but those up to "
                f"{earliest} have left the log (--update-log-size). Export it with update_sequence= set to the "
                "last update that it stands for, or publish a snapshot."
            )
        require_files(base, origin)
        return base

    def start_of(self, digest: str, origin: Bundle) -> int:
        """The sequence of `newest_of`."""
        starts = [record.sequence for record in self._log.state.bases if record.origin == digest]
        return starts[-1] if starts else origin.manifest.update_sequence

    def make(self, base: Bundle, name: str, fold: Fold, check: Callable[[], None]) -> tuple[Bundle, dict[str, int]]:
        """Folds the log's batches in, as many as memory allows. Returns the rows evicted too. `check` may raise."""
        path, through = self.folder / name, max(fold.through, base.manifest.update_sequence)
        own_pace = Pace(self._pace.bytes_a_second)

        def batches() -> Iterator[Batch]:
            nonlocal through
            size = 0
            for batch in self._log.between(base.manifest.update_sequence, through):
                if size >= self._tiers.flush_keys:
                    through = batch.sequence - 1
                    return
                size += batch.size if batch.is_for(base.manifest) else 0
                yield batch

        def pace(size_bytes: int) -> None:
            """Updates wait for a flush, so the merges get only the part of the rate that it leaves."""
            check()
            self._pace.charge(size_bytes)
            rest(own_pace.charge(size_bytes))

        self.merges.wait(base)
        path.mkdir()
        try:
            changes = net_changes(base, batches(), path)
            folding = Folding(path, pace, self.folder, None if fold.is_whole else self._tiers)
            with self.merges.taken(base, path / "merge-results") as merged:
                manifest, evicted = folding.run(merged, changes, through, fold.evict, fold.now)
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)  # At once, as the disk may be full.
            raise
        write_file(path / MANIFEST_NAME, manifest.to_bytes())
        sync_folder(path)
        sync_folder(self.folder)
        if base.path.parent == self.folder and (copied := _copied_bytes(base, manifest, path)):
            self._counts["copied_bytes"] += copied
            fields = {"path": str(self.folder), "bytes": copied}
            log.warning("a compaction copied unchanged files, as the state disk has no hard links", extra=fields)
        return Bundle(base.name, path, base.version, manifest), evicted

    def record(self, digest: str, base: Bundle, evicted: dict[str, int], loaded: Collection[str]) -> None:
        """The bases of the `loaded` versions stay, and the newest of the others, for a rollback."""
        state = self._log.state
        others = [other for other in state.bases if other.origin != digest]
        spare = [other for other in others if other.origin not in loaded and other.sequence >= state.trimmed][-1:]
        record = BaseRecord(origin=digest, folder=base.path.name, sequence=base.manifest.update_sequence)
        totals = state.evicted_rows | {name: state.evicted_rows.get(name, 0) + n for name, n in evicted.items()}
        self._log.record(
            bases=[*(other for other in others if other.origin in loaded or other in spare), record],
            compactions=state.compactions + 1,
            evicted_rows=totals,
            evicted_at=time.time() if evicted else state.evicted_at,
        )

    def leftovers(self, in_use: Collection[str], loaded: Collection[str]) -> list[Path]:
        """It ends the merges of all but the `loaded` versions."""
        records = self._log.state.bases
        merging = self.merges.keep_only([record.folder for record in records if record.origin in loaded])
        kept = {*in_use, *merging, *(record.folder for record in records)}
        return [path for path in self.folder.iterdir() if path.name not in kept]


def _copied_bytes(base: Bundle, manifest: Manifest, path: Path) -> int:
    """The size of the rows that the base in `path` has kept from `base`, but does not share with it."""
    kept = {spec.file_id for table in base.manifest.tables for spec in table.row_files()}
    files = (spec.file for table in manifest.tables for spec in table.row_files() if spec.file_id in kept)
    pairs = ((path / file, base.path / file) for file in files)
    return sum(new.stat().st_size for new, old in pairs if new.exists() and old.exists() and not new.samefile(old))


def require_files(base: Bundle, origin: Bundle) -> None:
    """A base on another disk points to the version's unchanged files, and follows a version that has moved."""
    for file in base.manifest.files():
        path = base.path / file
        if path.exists() or not (base is origin or path.is_symlink()):
            continue
        if not origin.path.exists():
            raise BundleError(
                f"{origin.path} has gone, and updates need its rows. Put it back, or export a new version."
            )
        if base is not origin:
            draft = base.path / f".{secrets.token_hex(8)}"
            with contextlib.suppress(FileNotFoundError):  # Whoever reads the file will name it.
                origin.link_or_copy(file, draft, may_point=True)
                draft.replace(path)
