"""Sorts records by the hashes of their ids, through files, so that they need not fit in memory."""

import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from ...bundle.manifest import BUCKETS
from ...bundle.virtual import buckets_of, in_hash_order, tails_of

SORTED_BYTES = 64 << 20  # This many bytes are sorted at once, which takes three times as much memory.


class HashOrder:
    """Records go to piles, each of which is a range of buckets that can be sorted in memory."""

    def __init__(
        self, scratch: Path, width: int, most_rows: int, cuts: Iterable[int], on_repeat: Callable[[int], Exception]
    ) -> None:
        """No pile reaches across any of the buckets `cuts`."""
        piles = min(BUCKETS, 1 + math.ceil(most_rows * width / SORTED_BYTES))
        self.edges = np.array(sorted({*(BUCKETS * n // piles for n in range(piles)), *cuts}))
        self._scratch, self._width, self._on_repeat = scratch, width, on_repeat
        self._held: list[np.ndarray] = []
        self.held_bytes = self.rows = 0
        scratch.mkdir()

    def add(self, records: np.ndarray) -> None:
        self._held.append(records)
        self.held_bytes += records.nbytes
        self.rows += len(records)
        if self.held_bytes >= SORTED_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._held:
            return
        records, self._held, self.held_bytes = np.concatenate(self._held), [], 0
        records = self._sorted(records)
        bounds = np.append(buckets_of(tails_of(records)["id"]).searchsorted(self.edges), len(records))
        for number in np.flatnonzero(np.diff(bounds)):
            with (self._scratch / str(self.edges[number])).open("ab") as pile:
                pile.write(records[bounds[number] : bounds[number + 1]].data)

    def between(self, first_bucket: int, end_bucket: int) -> Iterator[np.ndarray]:
        """Yields the records of those buckets in order, once. Both must be among `edges`, or the end."""
        self.flush()
        for edge in self.edges[(first_bucket <= self.edges) & (self.edges < end_bucket)]:
            if (path := self._scratch / str(edge)).exists():
                yield self._sorted(np.fromfile(path, np.uint8).reshape(-1, self._width))
                path.unlink()

    def close(self) -> None:
        shutil.rmtree(self._scratch)

    def _sorted(self, records: np.ndarray) -> np.ndarray:
        records = in_hash_order(records)
        ids = tails_of(records)["id"]
        if len(twice := ids[1:][ids[1:] == ids[:-1]]):
            raise self._on_repeat(twice[0])
        return records
