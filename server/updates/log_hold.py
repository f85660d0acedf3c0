"""How a worker tells the writer that it has yet to open some versions of a model."""

import fcntl
import logging
from pathlib import Path
from typing import IO

from ..bundle.documents import file_name_for

log = logging.getLogger(__name__)


class LogHold:
    """While any worker has taken it, the writer trims nothing from the model's log, and drops none of its bases.

    It is a shared lock on a file in the server's `run_dir`, so it outlasts a writer and ends with its worker.
    """

    def __init__(self, run_dir: Path, model: str) -> None:
        self._path, self._model = run_dir / f"{file_name_for(model)}.hold", model
        self._file: IO[bytes] | None = None

    @property
    def is_taken(self) -> bool:
        return self._file is not None

    def take(self) -> None:
        """A failure must not keep a version from loading."""
        try:
            if self._file is None:
                self._file = self._path.open("ab")
                fcntl.flock(self._file, fcntl.LOCK_SH)
        except OSError as error:
            self.release()
            fields = {"model": self._model, "error": str(error)}
            log.warning("updates cannot be kept for the versions that have yet to load", extra=fields)

    def release(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def is_taken_by_any(self) -> bool:
        """For the writer. In doubt, it is."""
        try:
            with self._path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False
