"""The overlays of one model, from the moment that they are fed until their last reader has let go."""

import os
from pathlib import Path

from .feed import OverlayFeed, remove_if_unheld


class Overlays:
    """Only one thread may change it at a time. Its lists are replaced, never changed, so reading needs no lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.feeds: list[OverlayFeed] = []
        # A writer that died has left these. Nobody feeds them, so updates wait until their readers have moved on.
        self.orphans = list(folder.iterdir())
        self._lifeline = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)  # Nothing is written to it. Readers see it end.

    def current(self, digest: str) -> OverlayFeed | None:
        return next((feed for feed in self.feeds if feed.digest == digest and not feed.changes.superseded), None)

    def hold(self, feed: OverlayFeed) -> list[int]:
        return feed.hold(self._lifeline[0])

    def add(self, feed: OverlayFeed) -> None:
        """The new overlay supersedes the current overlay of its version."""
        old, self.feeds = self.current(feed.digest), [*self.feeds, feed]
        if old:
            old.changes.supersede()

    def drop_unheld(self) -> list[Path]:
        """Returns the folders to remove."""
        self.orphans = [folder for folder in self.orphans if not remove_if_unheld(folder)]
        # A version's next overlay waits for its readers, who still hold the one before.
        waited_for = {feed.digest for feed in self.feeds if feed.changes.superseded}
        due = [feed for feed in self.feeds if feed.digest not in waited_for or feed.changes.superseded]
        closed = [feed for feed in due if feed.close_if_unheld()]
        self.feeds = [feed for feed in self.feeds if feed not in closed]
        return [feed.folder for feed in closed]

    def strays(self) -> set[Path]:
        """Returns the folders that failed removals have left. No overlay may be in the making meanwhile."""
        return {*self.folder.glob("*")} - {*self.orphans, *(feed.folder for feed in self.feeds)}

    def close(self) -> None:
        for feed in self.feeds:
            feed.close()
        for fd in self._lifeline:
            os.close(fd)
