"""The C++ kernel, for rows in DRAM and rows on SSD."""

from collections.abc import Iterable

import numpy as np

from .. import _native
from .slot import ShardList, Slot
from .store import READ_PATIENCE_MS, storage_errors


class NativeKernel:
    def __init__(self, slots: Iterable[Slot]) -> None:
        self._kernel = _native.Kernel()
        for slot in slots:
            pooling = _native.Pooling.__members__[slot.pooling]
            self._kernel.add_slot(slot.stream, pooling, slot.weighted, slot.output, slot.column, _ranges(slot.shards))
            for layer in slot.layers:
                self._kernel.add_layer(layer.changes, layer.table, _ranges(layer.shards))

    def start(
        self, requests: list[_native.Bags], outputs: tuple[np.ndarray, ...], sequence: int
    ) -> _native.PendingLookup:
        """Pools the bags whose rows are in memory, and starts the reads for the others."""
        return self._kernel.start(requests, outputs, sequence)

    @staticmethod
    def finish(pending: _native.PendingLookup) -> tuple[int, float]:
        """Completes the outputs. Returns the number of reads, and the seconds that they took."""
        with storage_errors():
            return pending.finish(READ_PATIENCE_MS)


def _ranges(shards: ShardList) -> list[tuple[int, _native.Shard]]:
    return [(first, shard.native) for first, shard in shards]
