"""One snapshot's folder: hard links to a base's files, and a checkpoint of the update log.

The folder has a hold, an empty file, for each table. It is removed when the last hold is released.
"""

import contextlib
import secrets
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ...bundle.documents import Document, sync_folder
from ...bundle.folder import Bundle
from ...bundle.manifest import MANIFEST_NAME, Manifest
from ...errors import (
    BundleError,
    InvalidArgumentError,
    NotFoundError,
    StorageError,
    listed,
    quoted,
    suggestion,
)
from ...system.scratch import scratch_folder
from ..changes import NetChange, net_changes
from ..log import UpdateLog

RECORD_NAME = "snapshot.json"
_COPY_AGAIN = "Copy the snapshot again, with `cp -rL` or `rsync -rL`."


class SnapshotRecord(Document):
    model: str
    version: int
    update_sequence: int
    created: str


class SnapshotFolder:
    """The part of a `Snapshot` that its handles need. Pickled handles hold these attributes, so their names stay."""

    def __init__(self, path: Path) -> None:
        if not (path / RECORD_NAME).exists():
            raise NotFoundError(f"{path} is not a snapshot's folder, or has been cleared. Give STATE/snapshots/NAME.")
        record = SnapshotRecord.read(path / RECORD_NAME)
        self.path, self.model, self.version = path, record.model, record.version
        self.update_sequence, self.created = record.update_sequence, record.created
        self._base = Bundle(record.model, path / "base", record.version, Manifest.read(path / "base" / MANIFEST_NAME))
        self._holds = {
            table.name: path / "holds" / str(n) for n, table in enumerate(self._base.manifest.embedding_tables)
        }

    def metadata(self) -> dict[str, Any]:
        """Plain data that says where the tables are, to hand to whoever will read them."""
        held = [table for table in self._base.manifest.embedding_tables if self._has(table.name)]
        tables = {t.name: {"dim": t.dim, "row_type": t.dtype, "virtual": t.virtual, "base_rows": t.rows} for t in held}
        head = {name: getattr(self, name) for name in ("model", "version", "update_sequence", "created")}
        return {"name": self.path.name, "path": str(self.path), **head, "tables": tables}

    def clear(self, tables: Collection[str] | None = None) -> None:
        """Releases those tables, or all. The snapshot's files are hard links or copies, so live data is not touched."""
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
        """Opens the log through a folder of symbolic links, as rocksdict writes a file even when it only reads."""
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


def _remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another process has let go of its table at the same moment.
        hidden = path.rename(path.with_name(f".{secrets.token_hex(8)}"))
        sync_folder(path.parent)
        shutil.rmtree(hidden, ignore_errors=True)
