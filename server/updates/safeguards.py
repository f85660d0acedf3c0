"""Two small files in the state folder, for the day that its disk is full or has lost something."""

import contextlib
import os
import shutil
import struct
from pathlib import Path

from ..bundle.documents import crc32c
from ..errors import StorageError

# RocksDB opens a log by writing out up to 16 MiB, and sets as much aside for what comes next.
RESERVE_BYTES = 40 << 20
_WITNESS = struct.Struct("<IQI")
_WITNESS_VERSION = 1


class DiskReserve:
    """Space that is set aside, so that a server can start on a full disk."""

    def __init__(self, state_dir: Path) -> None:
        self._path, self._is_taken = state_dir / "reserve", False

    def take(self) -> None:
        """Only from a disk that has plenty."""
        with contextlib.suppress(OSError, AttributeError):
            if not self._is_taken and self._free_bytes() >= 3 * RESERVE_BYTES:
                with self._path.open("ab") as file:
                    os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
                self._is_taken = True

    def is_short(self) -> bool:
        return self._free_bytes() < RESERVE_BYTES

    def release(self) -> None:
        self._path.unlink(missing_ok=True)

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._path.parent).free


class Witness:
    """Remembers a log's last sequence outside of it. RocksDB takes a lost end of its log for an unfinished write.

    It is written after the log has been synced, and is never synced itself: it may lag, but cannot be ahead.
    A `copy` outside the state folder keeps a writer that replaces a dead one from taking another folder for this one.
    """

    def __init__(self, model_folder: Path, copy: Path | None = None) -> None:
        self.path = model_folder / "acknowledged"
        self._paths = [self.path, copy] if copy else [self.path]

    @staticmethod
    def read(path: Path) -> int | None:
        with contextlib.suppress(OSError, struct.error):
            data = path.read_bytes()
            _, known, _ = _WITNESS.unpack(data)
            return known if data == _sealed(known) else None
        return None

    def note(self, sequence: int) -> None:
        for path in self._paths:
            with contextlib.suppress(OSError):
                fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
                try:
                    os.write(fd, _sealed(sequence))
                finally:
                    os.close(fd)

    def check(self, sequence: int) -> None:
        ahead = {str(path): known for path in self._paths if (known := self.read(path) or 0) > sequence}
        if ahead:
            raise StorageError(
                f"The update log in {self.path.parent} ends at update {sequence}, but {max(ahead.values())} was "
                "acknowledged: one of its files is damaged or missing. Restore a snapshot to a new state folder, or "
                f"delete {' and '.join(ahead)} to go on without those updates."
            )


def _sealed(sequence: int) -> bytes:
    return _WITNESS.pack(_WITNESS_VERSION, sequence, crc32c(sequence.to_bytes(8, "little")))
