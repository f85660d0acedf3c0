"""What every answer must be, from a dictionary of all writes.

A row spells out its table, its slot and who wrote it, so no two rows are alike. Each export stands for a model that
was trained anew: it replaces the updates up to its `update_sequence`.
"""

import bisect
from collections import defaultdict

import numpy as np

DIM = 32
TABLES = {
    "ssd": {"sharding": ("row_wise", 2)},
    "bands": {"sharding": ("column_wise", 2)},
    "dram": {"storage": "cpu"},
    "keyed": {"sharding": ("row_wise", 2), "eviction": {"kind": "l2_norm", "eviction_threshold": 0.5}},
    "still": {},  # Never updated, so compaction links its file.
}
PLAIN, FAINT, DELETED = 1.0, 2.0**-40, 0.0  # What a row is multiplied by. Eviction takes the faint ones.
_ROWS_A_BATCH = 12


def ids_of(table, slots):
    return np.asarray(slots, np.int64) * (-0x61C8864680B583EB if table == "keyed" else 1)


def rows_of(table, slots, stamps, scales=PLAIN):
    """A stamp is an update's sequence, or minus the number of an export."""
    rows = np.empty((len(slots), DIM), np.float32)
    rows[:] = (np.asarray(slots) + stamps)[:, None] + np.arange(DIM)
    rows[:, 0], rows[:, 1], rows[:, 2] = list(TABLES).index(table) + 1, slots, stamps
    return rows * np.asarray(scales, np.float32).reshape(-1, 1)


class History:
    def __init__(self, seed, rows):
        self.seed, self.rows = seed, rows
        self.sent = self.acknowledged = 0
        self.sources = {}  # For each version, the export that its rows come from, and that one's update_sequence.
        self._writes = defaultdict(list)

    def next_batch(self):
        """It stays the same until it is acknowledged."""
        sequence, rows, deletes = self.acknowledged + 1, {}, {}
        random = np.random.default_rng([self.seed, sequence])
        for table in list(TABLES)[:-1]:
            slots = random.choice(self.rows if sequence % 2 else 200, _ROWS_A_BATCH, replace=False)
            scales = random.choice([PLAIN, PLAIN, DELETED, FAINT if table == "keyed" else PLAIN], len(slots))
            kept = scales != DELETED
            rows[table] = ids_of(table, slots[kept]), rows_of(table, slots[kept], sequence, scales[kept])
            deletes[table] = ids_of(table, slots[~kept])
            if sequence > self.sent:
                for slot, scale in zip(slots.tolist(), scales.tolist(), strict=True):
                    self._writes[table, slot].append((sequence, scale))
        self.sent = sequence
        return sequence, rows, deletes

    def check(self, table, slots, found, version, sequence, evicted_through=0):
        export, start = self.sources[version]
        stamps, scales = np.full(len(slots), -export), np.full(len(slots), PLAIN)
        for index, slot in enumerate(slots.tolist()):
            writes = self._writes.get((table, slot), ())
            if (count := bisect.bisect(writes, (sequence + 1,))) and writes[count - 1][0] > start:
                stamps[index], scales[index] = writes[count - 1]
        scales[(scales == FAINT) & (~found.any(axis=1) | (stamps <= evicted_through))] = DELETED
        expected = rows_of(table, slots, stamps, scales)
        wrong = np.flatnonzero((found != expected).any(axis=1))
        assert not len(wrong), (
            f"{len(wrong)} wrong rows of {table} in version {version} after update {sequence}: "
            f"{found[wrong[0], :3]} instead of {expected[wrong[0], :3]}"
        )
