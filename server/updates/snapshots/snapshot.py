"""`coldrow.open_snapshot`, and the snapshot that it returns."""

from collections.abc import Mapping
from pathlib import Path

from .folder import SnapshotFolder
from .handles import SnapshotTable


class Snapshot(SnapshotFolder):
    """A model's rows after one update. Opening it reads two small files, and no row."""

    @property
    def tables(self) -> Mapping[str, SnapshotTable]:
        """New handles of the tables that have not been cleared."""
        self._require_all_shards()
        return {
            t.name: SnapshotTable(self, self._base, t)
            for t in self._base.manifest.embedding_tables
            if self._has(t.name)
        }


def open_snapshot(path: str | Path) -> Snapshot:
    """Opens a snapshot's folder, on the server's host or wherever it has been copied to."""
    return Snapshot(Path(path).expanduser().absolute())
