"""The snapshots in a server's state folder: taking them, finding them, and removing what a crash has left."""

import logging
import os
import re
import secrets
import shutil
from datetime import UTC, datetime
from pathlib import Path

from ...bundle.documents import make_folder, open_regular_file, sync_folder, write_file
from ...bundle.folder import Bundle
from ...bundle.manifest import MANIFEST_NAME
from ...errors import (
    ColdrowError,
    InvalidArgumentError,
    NotFoundError,
    listed,
    quoted,
)
from ..compaction.fold import share_file
from ..live import LiveModel
from .folder import RECORD_NAME, SnapshotRecord
from .snapshot import Snapshot

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 4 << 20
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


def take(model: LiveModel, origin: Bundle, folder: Path, name: str) -> Snapshot:
    now = datetime.now(UTC)
    path = _path_of(folder, name or f"{now:%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}")
    draft = folder / f".{secrets.token_hex(8)}"
    if path.exists():
        raise InvalidArgumentError(f"There is a snapshot {quoted(path.name)} already. Clear it, or use another name.")
    try:
        make_folder(folder)
        (draft / "holds").mkdir(parents=True)
        with model.checkpointed(origin, draft / "log") as (base, sequence):
            (draft / "base").mkdir()
            for file in base.manifest.files():
                share_file(base, file, draft / "base", model.folder / "bases")
        write_file(draft / "base" / MANIFEST_NAME, base.manifest.to_bytes())
        for number in range(len(base.manifest.embedding_tables)):
            (draft / "holds" / str(number)).touch()
        created = now.isoformat(timespec="seconds")
        record = SnapshotRecord(model=origin.name, version=origin.version, update_sequence=sequence, created=created)
        write_file(draft / RECORD_NAME, record.to_bytes())
        for written in (draft / "base", draft / "holds", draft):
            sync_folder(written)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    sync_folder(folder)
    return Snapshot(path)


def named(folder: Path, name: str) -> Snapshot:
    if not _path_of(folder, name).exists():
        known = [snapshot.path.name for snapshot in all_in(folder)]
        raise NotFoundError(f"There is no snapshot {quoted(name)}. The server has {listed(known)}.")
    return Snapshot(folder / name)


def read_chunk(folder: Path, name: str, file: str, offset: int) -> bytes:
    """Reads the next few MiB of one of a snapshot's base files."""
    base = _path_of(folder, name) / "base"
    if offset < 0 or not base.is_dir() or file not in os.listdir(base):
        raise NotFoundError(f"There is no snapshot {quoted(name)} with a file {quoted(file)}.")
    with open(open_regular_file(base / file), "rb") as opened:
        return os.pread(opened.fileno(), _CHUNK_BYTES, offset)


def all_in(folder: Path) -> list[Snapshot]:
    found = []
    for path in sorted(folder.glob("[!.]*")):
        try:
            found.append(Snapshot(path))
        except ColdrowError as error:
            if path.exists():
                logger.warning("a snapshot cannot be opened", extra={"error": str(error)})
    return found


def remove_leftovers(folder: Path) -> None:
    """Removes the snapshots that were being made or cleared when a process died."""
    remove_drafts(folder)
    for snapshot in all_in(folder):
        snapshot.clear([])


def remove_drafts(folder: Path) -> None:
    """The caller makes sure that no snapshot is being taken."""
    for path in folder.glob(".*"):
        shutil.rmtree(path, ignore_errors=True)


def _path_of(folder: Path, name: str) -> Path:
    if not _NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"A snapshot's name has up to 100 letters, digits, '_', '.' and '-', and starts with a letter or a digit. "
            f"{quoted(name)} does not."
        )
    return folder / name
