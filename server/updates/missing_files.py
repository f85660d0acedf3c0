"""Whether what the writer has open is still where a restart would look. Writing to an unlinked file succeeds."""

import logging
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from ..errors import StorageError

log = logging.getLogger(__name__)

# RocksDB appends to the highest of each, and removes one only when it has made a higher one.
_APPENDED = (re.compile(r"(\d+)\.log"), re.compile(r"MANIFEST-(\d+)"))
_REMEDY = "Put it back, or restart the server, on a restored snapshot if the files are lost."


class LogFiles:
    """`tables` names the table files that RocksDB needs now."""

    def __init__(self, folder: Path, tables: Callable[[], set[str]]) -> None:
        self._folder, self._tables, self._identity = folder, tables, os.stat(folder)
        self._seen = _inodes(folder)

    def missing(self) -> Path | None:
        """The folder, or a file of it, that has been removed, moved or replaced."""
        try:
            if not os.path.samestat(os.stat(self._folder), self._identity):
                return self._folder
            found = _inodes(self._folder)
        except (FileNotFoundError, NotADirectoryError):
            return self._folder
        if found != self._seen:
            if name := self._missing_among(found):
                return self._folder / name
            self._seen = found
        return None

    def _missing_among(self, found: dict[str, int]) -> str | None:
        for pattern in _APPENDED:
            (before, name), (now, _) = _highest(pattern, self._seen), _highest(pattern, found)
            if now <= before and found.get(name) != self._seen.get(name):
                return name
        # RocksDB makes and drops tables meanwhile, but one that is needed before and after must be there between.
        absent = {name for name in self._tables() - found.keys() if not (self._folder / name).exists()}
        return min(absent & self._tables(), default=None if "CURRENT" in found else "CURRENT")


class MissingFileAlarm:
    """Turns a missing path into an error, and into one log line for as long as it is missing."""

    def __init__(self) -> None:
        self.missing: Path | None = None

    def check(self, missing: Path | None) -> None:
        before, self.missing = self.missing, missing
        if missing and not before:
            fields = {"path": str(missing), "remedy": _REMEDY}
            log.error("part of the state folder has gone, and updates are refused", extra=fields)
        elif before and not missing:
            log.info("updates are taken again", extra={"path": str(before)})
        if missing:
            raise gone(missing)


def gone(path: Path) -> StorageError:
    return StorageError(f"{path} has been removed, moved or replaced, so a restart would not find updates. {_REMEDY}")


def first_missing(folder: Path, names: Collection[str]) -> Path | None:
    try:
        absent = set(names).difference(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return folder
    return folder / min(absent) if absent else None


def _inodes(folder: Path) -> dict[str, int]:
    with os.scandir(folder) as entries:
        return {entry.name: entry.inode() for entry in entries}


def _highest(pattern: re.Pattern[str], names: Collection[str]) -> tuple[int, str]:
    return max(((int(match[1]), name) for name in names if (match := pattern.fullmatch(name))), default=(-1, ""))
