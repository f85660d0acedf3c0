"""The versions of a model that have failed to load: why, and when each is worth another try."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from ..bundle.folder import ModelFolder
from ..errors import BundleError, ColdrowError, NotFoundError, NotYetError, UnavailableError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 300
_WAIT_SECONDS = 1


class Failure(NamedTuple):
    reason: str
    files: object  # The version is tried again when these change, or after a while.
    at: float
    kind: type[Exception]

    @property
    def is_wait(self) -> bool:
        return issubclass(self.kind, NotYetError)


class Failures:
    """Only one thread may change it at a time, and any may read it."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        self.by_version: dict[int, Failure] = {}

    def reasons(self) -> dict[int, str]:
        return {version: failure.reason for version, failure in list(self.by_version.items())}

    def waiting(self) -> list[int]:
        return [version for version, failure in list(self.by_version.items()) if failure.is_wait]

    def keep_only(self, versions: Collection[int | None]) -> None:
        self.by_version = {version: failure for version, failure in self.by_version.items() if version in versions}

    def forget(self, version: int) -> None:
        self.by_version.pop(version, None)

    def attempt(self, version: int, insist: bool, load: Callable[[], None]) -> bool:
        """Returns whether the version has loaded. Without `insist`, one that has just failed is not tried again."""
        files, failure = _files_of(self._folder.path_of(version)), self.by_version.get(version)
        pause = _WAIT_SECONDS if failure and failure.is_wait else _RETRY_SECONDS
        if failure and not insist and failure.files == files and time.monotonic() - failure.at < pause:
            return False
        try:
            load()
        except UnavailableError:
            raise
        except Exception as error:
            self.by_version[version] = Failure(str(error), files, time.monotonic(), type(error))
            fields = {"model": self._folder.name, "version": version, "error": str(error)}
            if not isinstance(error, NotYetError):
                log.error("version failed to load", extra=fields, exc_info=not isinstance(error, ColdrowError))
            elif not failure or failure.reason != str(error):
                log.warning("version waits for other servers", extra=fields)
            return False
        self.forget(version)
        return True

    def refusal_of(self, version: int) -> ColdrowError:
        """The error for a command that needs this version. Only a fault of its files stays on record."""
        if self.by_version[version].is_wait:
            return NotYetError(self.by_version.pop(version).reason)
        if version in self._folder.versions():
            return BundleError(self.by_version[version].reason)
        return NotFoundError(self.by_version.pop(version).reason)


def _files_of(path: Path) -> object:
    files = set()
    with contextlib.suppress(OSError):
        for entry in os.scandir(path):
            with contextlib.suppress(OSError):
                files.add((entry.name, entry.stat().st_size, entry.stat().st_ctime_ns))
    return files
