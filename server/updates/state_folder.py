"""Where a model's state lies, and the lock that keeps a state folder to one process."""

import contextlib
import fcntl
import os
import time
from pathlib import Path

from ..bundle.documents import file_name_for
from ..errors import InvalidArgumentError

_LOCK_PATIENCE_SECONDS = 3  # The writer of a server that was just killed takes a moment to end.


def folder_of(state_dir: Path, model: str) -> Path:
    return state_dir / "updates" / file_name_for(model)


def lock_state_dir(folder: Path) -> int:
    """Until the descriptor that it returns is closed, or the process ends."""
    fd, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + _LOCK_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return fd
        time.sleep(0.1)
    os.close(fd)
    raise InvalidArgumentError(f"Another server uses the state folder {folder}. Give each its own --state-dir.")
