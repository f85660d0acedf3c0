"""The folders in which one version has been seen. Its copies share an overlay, and any of them may be deleted."""

import dataclasses
import os
import threading
from pathlib import Path

from ...bundle.folder import Bundle
from ...bundle.manifest import MANIFEST_NAME

_MOST = 64


class VersionCopies:
    def __init__(self, origin: Bundle) -> None:
        self._last, self._lock = origin, threading.Lock()
        self._seen: dict[Path, tuple[int, object]] = {}  # Each one's version and stamp, oldest first.
        self.add(origin)

    def add(self, origin: Bundle) -> None:
        stamp = _stamp(origin.path)
        with self._lock:
            others = [(path, seen) for path, seen in self._seen.items() if path != origin.path][1 - _MOST :]
            self._last, self._seen = origin, dict([*others, (origin.path, (origin.version, stamp))])

    def best(self) -> Bundle:
        """Returns the highest-numbered copy that is unchanged on disk, or else the copy that was seen last."""
        kept = [(version, path) for path, (version, stamp) in self._seen.items() if stamp and stamp == _stamp(path)]
        version, path = max(kept, default=(self._last.version, self._last.path))
        return dataclasses.replace(self._last, path=path, version=version)


def _stamp(folder: Path) -> tuple[int, int] | None:
    """Returns a value that changes when another export takes the version's number."""
    try:
        status = os.stat(folder / MANIFEST_NAME)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
