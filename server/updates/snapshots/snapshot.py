"""Snapshots: links to a base's files, and a checkpoint of the update log.

A snapshot has a hold for each table, and its folder goes when the last one is let go.
"""

import contextlib
import logging
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ...bundle.documents import Document, make_folder, open_regular_file, sync_folder, write_file
from ...bundle.folder import Bundle
from ...bundle.manifest import MANIFEST_NAME, Manifest
from ...errors import (
    BundleError,
    ColdrowError,
    InvalidArgumentError,
    NotFoundError,
    StorageError,
    listed,
    quoted,
    suggestion,
)
from ...system.scratch import scratch_folder
from ..changes import NetChange, net_changes
from ..compaction.fold import share_file
from ..live import LiveModel
from ..log import UpdateLog
from .handles import SnapshotTable

logger = logging.getLogger(__name__)

_RECORD_NAME = "snapshot.json"
_CHUNK_BYTES = 4 << 20
_COPY_AGAIN = "Copy the snapshot again, with `cp -rL` or `rsync -rL`."
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


class _Record(Document):
    model: str
    version: int
    update_sequence: int
    created: str


class Snapshot:
    """A model's rows after one update. Opening it reads two small files, and no row."""

    def __init__(self, path: Path) -> None:
        if not (path / _RECORD_NAME).exists():
            raise NotFoundError(f"{path} is not a snapshot's folder, or has been cleared. Give STATE/snapshots/NAME.")
        record = _Record.read(path / _RECORD_NAME)
        self.path, self.model, self.version = path, record.model, record.version
        self.update_sequence, self.created = record.update_sequence, record.created
        self._base = Bundle(record.model, path / "base", record.version, Manifest.read(path / "base" / MANIFEST_NAME))
        self._holds = {table.name: path / "holds" / str(n) for n, table in enumerate(self._base.manifest.tables)}

    @property
    def tables(self) -> Mapping[str, SnapshotTable]:
        """New handles of the tables that have not been cleared."""
        self._require_all_shards()
        return {t.name: SnapshotTable(self, self._base, t) for t in self._base.manifest.tables if self._has(t.name)}

    def metadata(self) -> dict[str, Any]:
        """Plain data that says where the tables are, to hand to whoever will read them."""
        held = [table for table in self._base.manifest.tables if self._has(table.name)]
        tables = {t.name: {"dim": t.dim, "row_type": t.dtype, "virtual": t.virtual, "base_rows": t.rows} for t in held}
        head = {name: getattr(self, name) for name in ("model", "version", "update_sequence", "created")}
        return {"name": self.path.name, "path": str(self.path), **head, "tables": tables}

    def clear(self, tables: Collection[str] | None = None) -> None:
        """Lets go of those tables, or of all. The files are links or the snapshot's own, so live data stays."""
        names = [tables] if isinstance(tables, str) else list(self._holds if tables is None else tables)
        for name in names:
            if name not in self._holds:
                raise InvalidArgumentError(
                    f"The snapshot has no table {quoted(name)}.{suggestion(name, self._holds)} "
                    f"Its tables are {listed(self._holds)}."
                )
        for name in names:
            self._holds[name].unlink(missing_ok=True)
        if not any(map(self._has, self._holds)):
            _remove(self.path)

    def _has(self, table: str) -> bool:
        return self._holds[table].exists()

    def _require(self, tables: Collection[str]) -> None:
        if cleared := [name for name in tables if not self._has(name)]:
            raise NotFoundError(
                f"The table(s) {listed(cleared)} have been cleared from {self.path}. Take a new snapshot."
            )

    def _require_all_shards(self) -> None:
        if part := self._base.manifest.part:
            raise BundleError(
                f"{self.path} has the rows of shard {part.shard} of {part.count} only, so it cannot stand for the "
                "model. Export a new version from the trainer instead."
            )

    def _require_whole(self) -> None:
        """Finds what an interrupted copy leaves, without reading the tables' rows."""
        self._require(self._holds)
        manifest = self._base.manifest
        self._require_all_shards()
        try:
            for spec in manifest.small_files():
                self._base.read(spec)
            for table in manifest.tables:
                for shard in table.row_files():
                    with self._base.open_shard(table, shard):
                        pass
        except BundleError as error:
            raise StorageError(f"The snapshot {self.path} is incomplete. {error}") from None
        with self._log() as log:
            for _ in log.entries(manifest.update_sequence, self.update_sequence):
                pass

    def _changes(self, scratch: Path | None, only: str | None = None) -> dict[str, NetChange]:
        with self._log() as log:
            batches = log.between(self._base.manifest.update_sequence, self.update_sequence)
            return net_changes(self._base, batches, scratch, only)

    @contextlib.contextmanager
    def _log(self) -> Iterator[UpdateLog]:
        """Through a folder of links, as rocksdict writes a file of its own even when it only reads."""
        with scratch_folder() as folder:
            for file in (self.path / "log").glob("*"):
                (folder / file.name).symlink_to(file.absolute())
            fault = StorageError(f"{self.path / 'log'} is missing, incomplete or damaged. {_COPY_AGAIN}")
            try:
                log = UpdateLog(folder, read_only=True)
            except StorageError:
                raise fault from None
            with contextlib.closing(log):
                if log.state.sequence != self.update_sequence:
                    raise fault
                yield log


def open_snapshot(path: str | Path) -> Snapshot:
    """Opens a snapshot's folder, on the server's host or wherever it has been copied to."""
    return Snapshot(Path(path).expanduser().absolute())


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
        for number in range(len(base.manifest.tables)):
            (draft / "holds" / str(number)).touch()
        created = now.isoformat(timespec="seconds")
        record = _Record(model=origin.name, version=origin.version, update_sequence=sequence, created=created)
        write_file(draft / _RECORD_NAME, record.to_bytes())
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
    """Of one of a snapshot's base files."""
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
    """Those that were being made or being cleared when a process died."""
    remove_drafts(folder)
    for snapshot in all_in(folder):
        snapshot.clear([])


def remove_drafts(folder: Path) -> None:
    """No snapshot may be under way."""
    for path in folder.glob(".*"):
        shutil.rmtree(path, ignore_errors=True)


def _path_of(folder: Path, name: str) -> Path:
    if not _NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"A snapshot's name has up to 100 letters, digits, '_', '.' and '-', and starts with a letter or a digit. "
            f"{quoted(name)} does not."
        )
    return folder / name


def _remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another process has let go of its table at the same moment.
        hidden = path.rename(path.with_name(f".{secrets.token_hex(8)}"))
        sync_folder(path.parent)
        shutil.rmtree(hidden, ignore_errors=True)
