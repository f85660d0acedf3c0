"""Where a model's state lies, whose it is, and the lock that keeps a state folder to one process."""

import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Collection
from pathlib import Path

from ..bundle.documents import file_name_for, sync_folder, write_file
from ..errors import InvalidArgumentError, quoted
from .safeguards import Witness

log = logging.getLogger(__name__)

_LOCK_PATIENCE_SECONDS = 3  # The writer of a server that was just killed takes a moment to end.


def folder_of(state_dir: Path, model: str) -> Path:
    return state_dir / "updates" / file_name_for(model)


def record_name(folder: Path, model: str) -> None:
    """Only messages need it, so a full disk is no reason to fail."""
    with contextlib.suppress(OSError):
        if _name_of(folder) != model:
            write_file(folder / "name", os.fsencode(model))
            sync_folder(folder)


def warn_of_unused_logs(state_dir: Path, models: Collection[str]) -> None:
    """A model is known by its folder's name, so a new mount point or symlink would leave its updates behind."""
    used = {folder_of(state_dir, model): model for model in models}
    for folder in sorted(path.parent for path in state_dir.glob("updates/*/log")):
        if folder in used or (sequence := Witness.read(Witness(folder).path)) == 0:
            continue
        name = _name_of(folder)
        old_name = f"the name {quoted(name)}" if name else "its old name"
        targets = ", or ".join(f"{path} for {quoted(model)}" for path, model in list(used.items())[:20])
        remedy = (
            f"If the model was renamed, serve its folder under {old_name}, or stop the server and put {folder} in the "
            f"place of {targets or 'the folder of its new name'}. If the model is gone for good, delete {folder}."
        )
        fields = {"path": str(folder), "model": name, "sequence": sequence, "remedy": remedy}
        log.warning("an update log belongs to no served model, and its updates are not applied", extra=fields)


def _name_of(folder: Path) -> str | None:
    """Reads the model's name. The folder is named after a hash of that name, which serves as its checksum."""
    try:
        name = os.fsdecode((folder / "name").read_bytes())
    except OSError:
        return None
    return name if file_name_for(name) == folder.name else None


def lock_state_dir(folder: Path) -> int:
    """The lock lasts until the returned descriptor is closed, or the process ends."""
    fd, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + _LOCK_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return fd
        time.sleep(0.1)
    os.close(fd)
    raise InvalidArgumentError(f"Another server uses the state folder {folder}. Give each its own --state-dir.")
