"""Opens a bundle's shards and says which device group serves each."""

from collections.abc import Iterator
from typing import Literal

from ..bundle.folder import Bundle
from ..bundle.manifest import ShardSpec, Storage, TableSpec
from ..kernels.store import OpenShard, RowStore

CpuKernel = Literal["native", "fbgemm"]
ShardList = tuple[tuple[int, OpenShard], ...]


class Placement:
    def __init__(self, bundle: Bundle, store: RowStore, has_gpu: bool) -> None:
        self.tables = {table.name: table for table in bundle.manifest.tables}
        self._has_gpu = has_gpu
        self._open: dict[str, OpenShard] = {}
        for table, shard in self._with_rows():
            opener = store.open_on_ssd if shard.storage == "ssd" else store.open_in_memory
            self._open[shard.file] = opener(bundle, table, shard)

    def storage_of(self, shard: ShardSpec) -> Storage:
        """A host without a GPU keeps `cuda` shards in DRAM, so one bundle serves on both kinds."""
        return "cpu" if shard.storage == "cuda" and not self._has_gpu else shard.storage

    def groups_of(self, band: list[ShardSpec]) -> dict[Storage, ShardList]:
        """The shards of one band of columns, by the group that looks them up."""
        host: Storage = "ssd" if any(shard.storage == "ssd" and shard.rows for shard in band) else "cpu"
        groups: dict[Storage, ShardList] = {}
        for shard in band:
            if shard.rows:
                group = "cuda" if self.storage_of(shard) == "cuda" else host
                groups[group] = (*groups.get(group, ()), (shard.first_row, self._open[shard.file]))
        return groups

    def release(self, storage: Storage) -> None:
        """Lets go of the host's copy of rows that a kernel has copied."""
        for _, shard in self._with_rows():
            if self.storage_of(shard) == storage:
                self._open.pop(shard.file, None)

    def on_ssd(self) -> list[tuple[TableSpec, ShardSpec, OpenShard]]:
        return [(table, s, self._open[s.file]) for table, s in self._with_rows() if s.storage == "ssd"]

    def _with_rows(self) -> Iterator[tuple[TableSpec, ShardSpec]]:
        return ((table, shard) for table in self.tables.values() for shard in table.shards if shard.rows)
