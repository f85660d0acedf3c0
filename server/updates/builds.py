"""Makes a version's next base and its next overlay, while updates go on."""

import contextlib
import secrets
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from ..bundle.folder import Bundle
from ..errors import UnavailableError
from ..system.patience import rest
from .batch import Batch
from .compaction.bases import Bases, Fold
from .log import UpdateLog
from .log_hold import LogHold
from .overlay.feed import OverlayFeed
from .overlay.overlays import Overlays

MOST_A_BATCH = 0.25  # Of an overlay.
_BATCHES_AT_ONCE = 64
_SHARE_AT_ONCE = 1 / 512


@dataclass(eq=False)
class Build:
    """An overlay or a base in the making. It keeps the `folders` that it uses, and the log's entries `after` one."""

    folders: set[str]
    after: int
    digest: str = ""
    is_void: bool = False

    def check(self) -> None:
        if self.is_void:
            raise UnavailableError("Updates were discarded while this version was being prepared. Try again.")


@dataclass
class Builds:
    """`writing` takes the model's lock, which a build holds only at its start and its end."""

    log: UpdateLog
    bases: Bases
    overlays: Overlays
    index_bytes: int
    writing: Callable[[], contextlib.AbstractContextManager[None]]
    settled: Callable[[], int]  # The last update that may be folded in.
    hold: LogHold | None

    def __post_init__(self) -> None:
        self.running: list[Build] = []  # A build may leave this list without the lock.

    def awaits_versions(self) -> bool:
        """Whether a worker has yet to say which versions it needs: it reads an orphan, or has taken the hold."""
        return bool(self.overlays.orphans) or (self.hold is not None and self.hold.is_taken_by_any())

    def loaded(self) -> set[str]:
        """The digests of the versions that have an overlay, or may be about to."""
        unknown = {base.origin for base in self.log.state.bases} if self.awaits_versions() else set()
        return {feed.digest for feed in self.overlays.feeds} | {build.digest for build in list(self.running)} | unknown

    @contextlib.contextmanager
    def begin(self, origin: Bundle) -> Iterator[tuple[Build, Bundle]]:
        """Gives the version's newest base too."""
        with self.writing():
            base = self.bases.newest_of(origin)
            build = Build({base.path.name}, base.manifest.update_sequence, origin.manifest.digest())
            self.running.append(build)
        try:
            yield build, base
        finally:
            self.running.remove(build)

    def fold(
        self, base: Bundle, build: Build, evict: Collection[str] = (), pools: bool = False, is_whole: bool = False
    ) -> tuple[Bundle, dict[str, int]]:
        """Makes the next base, and records it. Returns the rows evicted too."""
        name, merges = secrets.token_hex(8), self.bases.merges
        with self.writing():
            build.folders = {base.path.name, name}
            if is_whole:
                merges.drop(base)
            else:  # Those that have failed, or that a restart has ended.
                merges.start(base)
        through, start, now = self.settled(), base.manifest.update_sequence, 0
        # An eviction in the log is folded in alone, so that every replica judges the same rows.
        if (eviction := self.log.next_eviction(base.manifest)) and eviction.sequence <= through:
            is_next, now = eviction.sequence == start + 1, eviction.time
            through, evict = (eviction.sequence, eviction.tables) if is_next else (eviction.sequence - 1, ())
        folded, evicted = self.bases.make(base, name, Fold(through, evict, now, is_whole), build.check)
        with self.writing():
            build.check()
            self.bases.record(build.digest, folded, evicted, self.loaded())
            merges.move_on(base, folded)
            merges.start(folded, pools)
        return folded, evicted

    def make_feed(self, origin: Bundle, base: Bundle, build: Build) -> OverlayFeed:
        """If the log has more than an overlay should start with, it is folded in first, if the disk has room."""
        most = 1 - MOST_A_BATCH
        while True:
            feed = OverlayFeed(self.overlays.folder, origin, base, self.index_bytes)
            try:
                if self._catch_up(feed, most):  # Most of it, while updates go on.
                    with self.writing():
                        build.check()
                        if self._catch_up(feed, most):
                            feed.hand_over()
                            self.overlays.add(feed)
                            return feed
            except BaseException:
                feed.remove()
                raise
            feed.remove()
            if self.settled() <= base.manifest.update_sequence:
                rest(1)  # For the other shards to catch up.
            try:
                base, _ = self.fold(base, build)
            except OSError:
                if most == 1:
                    raise
                most = 1

    def _catch_up(self, feed: OverlayFeed, most: float) -> bool:
        """Small batches are written together, as each write costs more than its rows do."""
        through, share = self.log.state.sequence, 0.0
        batches: list[Batch] = []
        for batch in self.log.between(feed.changes.sequence, through):
            batches.append(batch)
            share += feed.share_of(batch)
            if feed.fullness() + share > most:
                return False
            if len(batches) >= _BATCHES_AT_ONCE or share >= _SHARE_AT_ONCE:
                feed.publish(feed.write_rows(batches), batch.sequence)
                batches, share = [], 0.0
        feed.publish(feed.write_rows(batches) if batches else [], through)
        return True
