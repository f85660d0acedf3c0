"""One model's live state, in the writer process: its log, and an overlay for each version that is loaded."""

import contextlib
import logging
import secrets
import shutil
import time
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ..bundle.documents import make_folder, sync_folder
from ..bundle.folder import Bundle
from ..config.settings import Settings
from ..errors import InvalidArgumentError, NotLoadedError, ResourceExhaustedError, StorageError, UnavailableError
from ..protos import coldrow_v1_pb2 as pb
from ..system.patience import PatientLock
from ..system.sockets import Caller
from .batch import Batch, checked_batch
from .builds import MOST_A_BATCH, Build, Builds
from .compaction.bases import Bases, require_files
from .compaction.tiers import Tiers
from .log import BaseRecord, Offset, UpdateLog
from .log_hold import LogHold
from .missing_files import LogFiles, MissingFileAlarm
from .named_locks import NamedLocks
from .overlay.feed import OverlayFeed
from .overlay.overlays import Overlays
from .queue import keep_waiting
from .safeguards import Witness

log = logging.getLogger(__name__)

# Compaction starts when an overlay is this full. The rest of the overlay takes the updates that come meanwhile.
COMPACTED_FROM = 0.5
_POLL_SECONDS = 0.02


class LiveModel:
    """Reading its figures, and opening a version that has an overlay, take no lock."""

    def __init__(
        self, folder: Path, settings: Settings, witness: Witness | None = None, hold: LogHold | None = None
    ) -> None:
        self.folder, index_bytes = folder, settings.update_index_size
        self._is_replicated = settings.replicates and not settings.update_log
        self.on_all_shards: int | None = None  # With a shared log: the last update that every other shard has.
        # Overlays that a shared log's entry has made obsolete. They keep their sequence until their readers move on.
        self._frozen: weakref.WeakSet[OverlayFeed] = weakref.WeakSet()
        for name in ("overlays", "bases", "log"):
            make_folder(folder / name)
        self.log = UpdateLog(folder / "log", witness=witness or Witness(folder))
        try:
            self._log_files = LogFiles(self.log.path, self.log.table_files)
            self._overlays = Overlays(folder / "overlays")
        except BaseException:
            self.log.close()
            raise
        self.counts: Counter[str] = Counter()
        self._bases = Bases(folder / "bases", self.log, settings.compaction_rate, Tiers.of(settings), self.counts)
        self.merges = self._bases.merges
        self._lock = PatientLock("A write to the state folder")  # For the log's changes, and all that follows.
        self._version_locks = NamedLocks("A compaction")  # By version.
        self._log_alarm, self._base_alarm = MissingFileAlarm(), MissingFileAlarm()
        self._builds = Builds(
            self.log, self._bases, self._overlays, index_bytes, self._writing, lambda: self.settled, hold
        )
        self.upkeep_error = ""
        with contextlib.suppress(OSError, StorageError):
            self.tidy()  # The first overlay may need the space.

    def close(self) -> None:
        self.merges.close()
        self._overlays.close()
        self.log.close()

    def hold(self, feed: OverlayFeed) -> list[int]:
        """The descriptors that an `Overlay` takes over."""
        return self._overlays.hold(feed)

    def current(self, digest: str) -> OverlayFeed | None:
        return self._overlays.current(digest)

    @property
    def feeds(self) -> list[OverlayFeed]:
        return self._overlays.feeds

    @property
    def has_orphans(self) -> bool:
        return bool(self._overlays.orphans)

    @property
    def has_lost_its_log(self) -> bool:
        return self._log_alarm.missing is not None

    @property
    def settled(self) -> int:
        """The last update that may be folded in. While a server lacks the last entry, fronts read before it."""
        state = self.log.state
        if self.on_all_shards is not None and self.feeds:  # No front reads a server that has no overlay yet.
            return min(state.sequence, self.on_all_shards)
        return state.previous if self._is_replicated else state.sequence

    def open(self, origin: Bundle) -> OverlayFeed:
        """The version's overlay, with every update in it."""
        digest = origin.manifest.digest()
        if not self.has_lost_its_log and (feed := self._handed_over(digest, origin)):
            return feed
        with self._version_locks.held(digest):
            with self._writing():
                if feed := self._handed_over(digest, origin):
                    return feed
                if origin.manifest.update_sequence > self.log.state.sequence:
                    self.log.skip_to(origin.manifest.update_sequence)
                    for other in self.feeds:
                        other.changes.publish(origin.manifest.update_sequence)
            with self._builds.begin(origin) as (build, base):
                self._warn_of_older_updates(origin)
                return self._builds.make_feed(origin, base, build)

    def compact(self, origin: Bundle) -> None:
        """Rewrites every shard that has an update or a run."""
        self.flush(origin, is_whole=True)

    def flush(
        self, origin: Bundle, evict: Collection[str] = (), pools: bool = False, is_whole: bool = False
    ) -> dict[str, int]:
        """Empties the overlay into runs. Returns the rows evicted from each table. `pools` is as in `Merges.start`."""
        with self._version_locks.held(origin.manifest.digest()), self._builds.begin(origin) as (build, base):
            started = time.monotonic()
            base, evicted = self._builds.fold(base, build, evict, pools, is_whole)
            while self.owes_eviction(base):
                base, more = self._builds.fold(base, build, (), pools, is_whole)
                evicted = {table: evicted.get(table, 0) + more.get(table, 0) for table in evicted | more}
            self._builds.make_feed(origin, base, build)
        fields = {"model": origin.name, "version": origin.version, "sequence": base.manifest.update_sequence}
        log.info("compacted", extra=fields | {"evicted": evicted, "seconds": round(time.monotonic() - started, 3)})
        return evicted

    def owes_eviction(self, base: Bundle) -> bool:
        """Whether the log has an eviction that could be folded into this base."""
        eviction = self.log.next_eviction(base.manifest)
        return eviction is not None and eviction.sequence <= self.settled

    def checked(self, digest: str, request: pb.UpdateRequest) -> Batch:
        """`digest` is that of the version against which the batch is checked."""
        serving = next((feed for feed in self.feeds if feed.digest == digest), None)
        if serving is None:
            raise NotLoadedError("The server is reopening this model's updates. Try again.")
        batch = checked_batch(request, serving.base.manifest)
        self._check_size(batch._replace(lineage=""), serving)  # Also if its lineage's version has yet to load.
        return batch

    def commit(self, digest: str, request: pb.UpdateRequest, caller: Caller | None = None) -> pb.UpdateResponse:
        batch = self.checked(digest, request)
        publisher, sequence = batch.publisher, batch.publisher_sequence
        with self._room_for(batch, caller or Caller()):
            last = self.log.last_of(publisher) if publisher else None
            is_duplicate = last is not None and sequence is not None and sequence <= last
            if is_duplicate:
                self.counts["duplicates"] += 1
            elif batch.changes or batch.items or sequence is not None:
                self._apply(batch._replace(sequence=self.log.state.sequence + 1), caller)
                last = sequence
            return pb.UpdateResponse(
                update_sequence=self.log.state.sequence, duplicate=is_duplicate, publisher_sequence=last
            )

    def take(self, batch: Batch) -> None:
        """Applies an entry that has its sequence already."""
        with self._room_for(batch, Caller()):
            self._apply(batch)

    def follow(self, batch: Batch, offset: Offset, sync: bool) -> None:
        """Applies a shared log's entry. That log has it, so lookups may see it before it has been synced here.

        Such an entry cannot be refused. If an overlay could never take it, the next overlay has it folded in.
        """
        is_huge = any(feed.share_of(batch) > 1 - COMPACTED_FROM for feed in self.feeds)
        if is_huge:
            log.warning(
                "an update is too large for the overlay, and is compacted in", extra={"sequence": batch.sequence}
            )
        with self._room_for(Batch(0, 0, []) if is_huge else batch, Caller()):
            if is_huge or batch.discard_after is not None:
                for feed in self.feeds:
                    self._frozen.add(feed)
                    feed.changes.supersede()
            self._apply(batch, offset=offset, sync=sync)

    def has_applied(self, sequence: int) -> bool:
        """Whether lookups see that update, unless they have yet to move to a new overlay."""
        return all(last >= sequence for last in (self.log.state.sequence, *(f.changes.sequence for f in self._fed)))

    def wait_for_readers(self) -> None:
        """A writer that died may have logged an entry that the readers of its overlays lack."""
        with self._room_for(Batch(0, 0, []), Caller()):
            pass

    def why_waiting(self) -> str:
        if self.has_orphans:
            return "Updates wait for the server to reopen them. If this lasts, its log tells why."
        if not self.merges.are_behind and all(feed.fullness() < COMPACTED_FROM for feed in self.feeds):
            cause = "the state folder's disk or another server" if self._is_replicated else "the state folder's disk"
            return f"Updates wait behind earlier ones, which {cause} holds up. Try again."
        if self.upkeep_error:
            return f"Updates wait for a compaction, which fails: {self.upkeep_error.rstrip('.')}."
        return "Updates wait for a compaction. Try again, or raise --update-index-size or --compaction-rate."

    def require_log(self) -> None:
        with self._writing():
            pass

    def discard_after(self, origin: Bundle, sequence: int, caller: Caller | None = None) -> int:
        """Returns the number of updates that it has destroyed."""
        with self._writing():
            count = self.count_discarded(origin, sequence)
            if sequence >= self.log.state.sequence:
                return 0
            if self._is_replicated:
                self._apply(Batch(self.log.state.sequence + 1, int(time.time()), [], discard_after=sequence), caller)
            else:
                (caller or Caller()).confirm()
                self.log.discard_after(sequence)
                self._void_overlays()
            return count

    def count_discarded(self, origin: Bundle, sequence: int) -> int:
        """The updates that a discard would destroy. It raises if the discard is not possible."""
        if sequence < (oldest := self.oldest_discard(origin)):
            raise InvalidArgumentError(
                f"The updates up to {oldest} are part of version {origin.version}'s rows, or have left the "
                "log. Discard after that one or a later one, or serve an older version first."
            )
        return self.log.count_updates(sequence)

    def can_discard_after(self, sequence: int, origin: Bundle) -> bool:
        """Whether the version could still be opened afterwards."""
        state, digest = self.log.state, origin.manifest.digest()
        starts = [r.sequence for r in state.bases if r.origin == digest and r.sequence <= sequence]
        return max([origin.manifest.update_sequence, *starts]) >= self.log.earliest_start(origin.manifest)

    def oldest_discard(self, origin: Bundle) -> int:
        state, earliest = self.log.state, self.log.earliest_start(origin.manifest)
        starts = [r.sequence for r in state.bases if r.origin == origin.manifest.digest()]
        usable = (start for start in (*starts, origin.manifest.update_sequence) if start >= earliest)
        return max(state.trimmed, min(usable, default=0))

    def mark_joined(
        self, origin: Bundle, base: Bundle | None, publishers: Mapping[str, int], offset: Offset | None = None
    ) -> None:
        """`base` is what another replica has compacted the version into. Its folder moves among the bases."""
        with self._writing():
            records = []
            if base:
                folder = base.path.rename(self._bases.folder / secrets.token_hex(8))
                sync_folder(folder.parent)
                digest, sequence = origin.manifest.digest(), base.manifest.update_sequence
                records = [BaseRecord(origin=digest, folder=folder.name, sequence=sequence)]
            self.log.mark_joined(publishers, records, offset)

    @contextlib.contextmanager
    def checkpointed(self, origin: Bundle, path: Path) -> Iterator[tuple[Bundle, int]]:
        """Checkpoints the log, and gives the base that goes with it, whose files stay meanwhile, and the sequence."""
        with self._builds.begin(origin) as (build, base):
            with self._writing():
                build.check()
                self.log.checkpoint(path)
                sequence = self.log.state.sequence
            yield base, sequence

    def trim(self, most_bytes: int) -> None:
        """Drops the oldest batches that every loaded version has folded in, if the log is too large."""
        with self._writing():
            excess = self.log.state.size_bytes - most_bytes
            if excess <= 0 or not self.feeds or self._needed_after() <= self.log.state.trimmed:
                return
            build = Build(set(), self._needed_after())
            self._builds.running.append(build)
        try:
            through, size_bytes = self.log.oldest(excess + most_bytes // 8, build.after)
            with self._writing():
                if build.is_void or through > self._needed_after() or not size_bytes:
                    return
                self.log.trim(through, size_bytes)
        finally:
            self._builds.running.remove(build)
        self.log.free_trimmed_space()

    def tidy(self) -> None:
        """Removes the overlays that no reader holds, and the bases that nothing needs."""
        with self._writing():
            if self.log.has_failed:  # It may have recorded a base that its state lacks.
                return
            builds = list(self._builds.running)
            leftovers = {*self._overlays.drop_unheld(), *(() if builds else self._overlays.strays())}
            in_use = {feed.base.path.name for feed in self.feeds}.union(*(build.folders for build in builds))
            with contextlib.suppress(FileNotFoundError):
                leftovers.update(self._bases.leftovers(in_use, self._builds.loaded()))
        for path in leftovers:
            shutil.rmtree(path, ignore_errors=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Takes the lock. Nothing is written or removed unless the log is where a restart would look for it."""
        with self._lock.held():
            self._log_alarm.check(self._log_files.missing())
            yield

    @property
    def _fed(self) -> list[OverlayFeed]:
        return [feed for feed in self.feeds if feed not in self._frozen]

    def _needed_after(self) -> int:
        """After a discard, a version may start from an older base than its overlay has."""
        if self._builds.awaits_versions():
            return self.log.state.trimmed
        starts = (self._bases.start_of(feed.digest, feed.origin) for feed in self.feeds)
        return min([self.settled, *starts, *(build.after for build in list(self._builds.running))])

    def _handed_over(self, digest: str, origin: Bundle) -> OverlayFeed | None:
        if feed := self.current(digest):
            feed.hand_over()
            feed.copies.add(origin)
            if feed.is_compacted:
                require_files(feed.base, origin)
        return feed

    def _warn_of_older_updates(self, origin: Bundle) -> None:
        if self.log.lineages.are_older_than(origin.manifest):
            remedy = f"If its rows should replace them, export it with update_sequence={self.log.state.sequence}."
            fields = {"model": origin.name, "version": origin.version, "remedy": remedy}
            log.warning("updates from before a version's export are applied over its rows", extra=fields)

    def _check_size(self, batch: Batch, serving: OverlayFeed) -> None:
        if serving.share_of(batch) > MOST_A_BATCH:
            most = int(batch.size * MOST_A_BATCH / serving.share_of(batch))
            raise ResourceExhaustedError(
                f"The batch changes {batch.size} rows, and the limit is {most} such rows. "
                "Split it, or raise the server's --update-index-size."
            )

    @contextlib.contextmanager
    def _room_for(self, batch: Batch, caller: Caller) -> Iterator[None]:
        """Takes the lock, once every overlay that is read can take the batch."""
        self._let_merges_keep_up(batch, caller)
        while True:
            with self._writing():
                lost = (feed.missing_from_base() for feed in self.feeds if not feed.changes.superseded)
                self._base_alarm.check(next(filter(None, lost), None))
                if not self.has_orphans and all(feed.fullness() + feed.share_of(batch) <= 1 for feed in self._fed):
                    yield
                    return
            keep_waiting(caller, self.why_waiting)
            time.sleep(_POLL_SECONDS)

    def _let_merges_keep_up(self, batch: Batch, caller: Caller) -> None:
        until = time.monotonic() + self.merges.delay_for(sum(change.rows.nbytes for change in batch.changes))
        while (left := until - time.monotonic()) > 0 and self.merges.are_behind:
            keep_waiting(caller, self.why_waiting)
            time.sleep(min(left, _POLL_SECONDS))

    def _void_overlays(self) -> None:
        for build in list(self._builds.running):
            build.is_void = True
        for feed in self.feeds:
            feed.changes.supersede()

    def _apply(
        self, batch: Batch, caller: Caller | None = None, offset: Offset | None = None, sync: bool = True
    ) -> None:
        feeds = self._fed
        written = [feed.write_rows([batch]) for feed in feeds]
        if caller:
            caller.confirm()
        try:
            self.log.append(batch, sync, offset)
        except StorageError as error:  # Nothing is lost: a full disk is the usual cause.
            raise UnavailableError(f"{error} The batch may be there once the log has been reopened.") from None
        if batch.discard_after is not None:
            self._void_overlays()
        for feed, entries in zip(feeds, written, strict=True):
            feed.publish(entries, batch.sequence)
        upserts = sum(len(change.ids) for change in batch.changes) + (len(batch.items.items.ids) if batch.items else 0)
        is_counted = not offset or bool(batch.changes or batch.items or (batch.publisher and not batch.evict))
        self.counts.update(batches=int(is_counted), upserts=upserts, deletes=batch.size - upserts)
        if batch.lineage and feeds and all(feed.base.manifest.lineage != batch.lineage for feed in feeds):
            self.counts["unclaimed"] += 1
        self._log_alarm.check(self._log_files.missing())
