"""One pass of a virtual table's eviction policy, by TorchRec's rules."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from ...bundle.encoding import decode
from ...bundle.manifest import TableSpec
from ...bundle.parts import held_share
from ...bundle.virtual import TAIL, tails_of

_SCORE_BIN = 0.2
_SCORE_BINS = 1 << 16
_TIME_BIN_SECONDS = 60


class EvictionPass:
    """If it `needs_survey`, it must see all of the table's records once before it judges any."""

    def __init__(self, table: TableSpec, now: float) -> None:
        assert table.eviction
        self._table, self._policy, self._now = table, table.eviction, now
        self._by_score = self._policy.kind == "feature_score" and not self._policy.ttl_minutes
        self.needs_survey = self._policy.keep_rows > 0 and (self._by_score or self._policy.kind == "timestamp")
        # Rows in lower bins go, and this many in that bin stay.
        self._cut_bin, self._quota = -1, 0
        self.evicted = 0

    def survey(self, chunks: Iterable[np.ndarray]) -> None:
        counts: Counter[int] = Counter()
        for records in chunks:
            bins, sizes = np.unique(self._bins(records[~self._breaks_rule(records)]), return_counts=True)
            counts.update(dict(zip(bins.tolist(), sizes.tolist(), strict=True)))
        room = round(self._policy.keep_rows * held_share(self._table))
        for bin_number, size in sorted(counts.items(), reverse=True):
            if size > room:
                self._cut_bin, self._quota = bin_number, room
                return
            room -= size

    def survivors(self, records: np.ndarray) -> np.ndarray:
        """Returns the records that eviction keeps, with their scores decayed."""
        stays = ~self._breaks_rule(records)
        if self._cut_bin >= 0:
            bins = self._bins(records)
            on_the_edge = np.flatnonzero(stays & (bins == self._cut_bin))
            stays &= bins >= self._cut_bin
            stays[on_the_edge[self._quota :]] = False
            self._quota = max(0, self._quota - len(on_the_edge))
        self.evicted += len(records) - int(stays.sum())
        return records[stays]

    def _breaks_rule(self, records: np.ndarray) -> np.ndarray:
        """Decays the records' scores as it goes."""
        policy, tails = self._policy, tails_of(records)
        if policy.kind == "l2_norm":
            return np.linalg.norm(decode(records[:, : -TAIL.itemsize], self._table.dtype), axis=1) < policy.threshold
        is_old = (self._now - tails["time"] > 60 * policy.ttl_minutes) & (policy.ttl_minutes > 0)
        if policy.kind == "timestamp" or (policy.kind == "feature_score" and not self._by_score):
            return is_old
        decayed = tails["score"] * np.float32(policy.decay_rate)
        tails["score"] = decayed if self._by_score else np.floor(decayed)
        is_rare = tails["score"] < policy.threshold
        return is_rare & is_old if policy.kind == "count_and_timestamp" else is_rare

    def _bins(self, records: np.ndarray) -> np.ndarray:
        tails = tails_of(records)
        if self._by_score:
            return (np.minimum(tails["score"], _SCORE_BIN * _SCORE_BINS) / _SCORE_BIN).astype(np.int64)
        return tails["time"].astype(np.int64) // _TIME_BIN_SECONDS
