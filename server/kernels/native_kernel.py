"""The C++ kernel, for rows in DRAM and rows on SSD."""

from collections.abc import Iterable

import numpy as np

from .. import _native
from .slot import Slot
from .store import READ_PATIENCE_MS, storage_errors


class NativeKernel:
    def __init__(self, slots: Iterable[Slot]) -> None:
        self._kernel = _native.Kernel()
        for slot in slots:
            pooling = _native.Pooling.__members__[slot.pooling]
            shards = [(first_row, shard.native) for first_row, shard in slot.shards]
            self._kernel.add_slot(slot.stream, pooling, slot.weighted, slot.output, slot.column, shards)

    def start(self, requests: list[_native.Bags], outputs: tuple[np.ndarray, ...]) -> _native.PendingLookup:
        """Pools the bags whose rows are in memory, and starts the reads for the others."""
        return self._kernel.start(requests, outputs)

    @staticmethod
    def finish(pending: _native.PendingLookup) -> tuple[int, float]:
        """Completes the outputs. Returns the number of reads, and the seconds that they took."""
        with storage_errors():
            return pending.finish(READ_PATIENCE_MS)
