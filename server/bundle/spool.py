"""Rows that wait in a scratch file, to be read back in another order."""

import tempfile
from pathlib import Path

import numpy as np

from .. import _native
from ..errors import StorageError

_BYTES_AT_ONCE = 1 << 20  # The checksum holds the GIL, so small steps let updates go on meanwhile.


class Spool:
    """The scratch file has no name, so it disappears once it is closed and no longer mapped."""

    def __init__(self, folder: Path | None, row_bytes: int) -> None:
        self.count, self._row_bytes, self._checksum = 0, row_bytes, 0
        self._folder = folder or tempfile.gettempdir()
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.rows = np.empty((0, row_bytes), np.uint8)

    def write(self, rows: np.ndarray) -> None:
        data = np.ascontiguousarray(rows).reshape(-1)
        self._file.write(data.data)
        self.count, self._checksum = self.count + len(rows), _native.crc32c(data, self._checksum)

    def finish(self) -> None:
        """Maps what has been written as `rows`."""
        self._file.flush()
        if self.count:
            self.rows = np.memmap(self._file, np.uint8, "r", shape=(self.count, self._row_bytes))

    def check(self) -> None:
        """Checks that the rows read back as they were written.

        Call this after copying the rows and before publishing the copy, whose new checksums would hide any damage.
        """
        data, checksum = self.rows.reshape(-1), 0
        for first in range(0, len(data), _BYTES_AT_ONCE):
            checksum = _native.crc32c(data[first : first + _BYTES_AT_ONCE], checksum)
        if checksum != self._checksum:
            raise StorageError(f"A scratch file in {self._folder} did not read back as written. Check that disk.")

    def close(self) -> None:
        self._file.close()
