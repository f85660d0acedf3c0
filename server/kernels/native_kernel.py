"""The C++ kernel, for rows in DRAM and rows on SSD."""

from collections.abc import Iterable

from .. import _native
from .slot import ShardList, Slot


def native_kernel(slots: Iterable[Slot]) -> _native.Kernel:
    """Its `start` pools the bags whose rows are in memory, and starts the reads for the others."""
    kernel = _native.Kernel()
    for slot in slots:
        pooling = _native.Pooling.__members__[slot.pooling]
        kernel.add_slot(slot.stream, pooling, slot.weighted, slot.output, slot.column, _ranges(slot.shards))
        for layer in slot.layers:
            kernel.add_layer(layer.changes, layer.table, _ranges(layer.shards))
        if slot.stored:
            kernel.use_stored(*slot.stored)
    return kernel


def _ranges(shards: ShardList) -> list[tuple[int, _native.Shard]]:
    return [(first, shard.native) for first, shard in shards]
