"""Reads a float table that is sharded over several ranks. Each rank writes its shards, and no shard is sent."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from ...errors import ExportError, quoted
from ..sharding import Rectangle
from ..sources.rows import FloatRows, row_ranges
from ..sources.sharded_tensor import ShardedHandle, TensorShard
from .process_group import ProcessGroup


class _RemoteShard:
    """Stands in for a shard on another rank.

    While tables are written, it returns each row's least and greatest value. Afterwards it notes which rows are asked
    for, and returns them once `fetch_asked_rows` has run.
    """

    def __init__(self, area: Rectangle) -> None:
        self.shape = (area.rows, area.columns)
        self.extremes: Path | None = None
        self.asked: dict[int, np.ndarray] = {}

    def narrow(self, dim: int, first: int, count: int) -> np.ndarray:
        if self.extremes:
            pairs = np.fromfile(self.extremes, np.float32, 2 * count, offset=8 * first).reshape(count, 2)
            return pairs[:, np.arange(self.shape[1]) % 2]
        blank = np.zeros(self.shape[1], np.float32)
        return np.stack([self.asked.setdefault(row, blank) for row in range(first, first + count)])


def fetch_rows(sources: Sequence["ShardedRows"], ask: Callable[[], None]) -> None:
    """Every rank calls this. The leader's `ask` tries to read rows, and is repeated, as rows may lead to other ids."""
    before, fetched = -1, 0
    while sources and fetched > before:
        ask()
        before, fetched = fetched, sum(source.fetch_asked_rows() for source in sources)


class ShardedRows(FloatRows):
    def __init__(
        self, table: str, shape: tuple[int, int], local_shards: Sequence[TensorShard], rows: int, group: ProcessGroup
    ) -> None:
        held = {Rectangle(top, data.shape[0], left, data.shape[1]): data for (top, left), data in local_shards}
        self._group = group
        self._rank_of: dict[Rectangle, int] = {}
        for rank, areas in enumerate(group.all_gather([area for area in held if area.rows])):
            for area in areas:
                self._rank_of.setdefault(area, rank)  # The lowest rank that has a replica writes it.
        self._local = {area: held[area] for area, rank in self._rank_of.items() if rank == group.rank}
        self._remote = {area: _RemoteShard(area) for area in self._rank_of if area not in self._local}
        shards = [TensorShard((a.first_row, a.first_column), data) for a, data in (self._local | self._remote).items()]
        super().__init__(table, ShardedHandle(f"table {quoted(table)}", shape, torch.float32, shards), rows)

    def writer_of(self, shard: Rectangle) -> int:
        ranks = {rank for area, rank in self._rank_of.items() if area.overlaps(shard)}
        if len(ranks) > 1:
            raise ExportError(
                f"sharding= asks for a shard of table {quoted(self._table)} that lies on several ranks, and each "
                "rank writes only what it holds. Leave the table out of sharding=, or reshard from a checkpoint."
            )
        return min(ranks, default=0)

    def share_extremes(self, scratch: Path) -> None:
        """Passes each row's least and greatest value between the ranks that hold its column shards.

        A row's scale and bias come from those two numbers, so the written bytes equal those of the unsharded table.
        """
        for index, area in enumerate(self._rank_of):
            path = scratch.with_name(f"{scratch.name}-{index}")
            if area in self._remote:
                self._remote[area].extremes = path
            elif any(other.first_column != area.first_column for other in self._remote):
                with path.open("xb") as file:
                    for first, count in row_ranges(0, area.rows, area.columns):
                        file.write(torch.stack(self._local_rows(area, first, count).aminmax(dim=1), dim=1).numpy().data)
        self._group.all_gather(None)

    def end_writing(self) -> None:
        for remote in self._remote.values():
            remote.extremes = None

    def fetch_asked_rows(self) -> int:
        """Sends the leader the few rows that it has tried to read, for its check of the bundle. Returns their count."""
        asked = self._group.all_gather({area: list(remote.asked) for area, remote in self._remote.items()})[0]
        sent = {a: {row: self._local_rows(a, row, 1)[0].numpy() for row in asked.get(a, ())} for a in self._local}
        for answer in self._group.gather(sent)[1:]:
            for area, rows in answer.items():
                self._remote[area].asked = rows
        return sum(map(len, asked.values()))

    def _local_rows(self, area: Rectangle, first: int, count: int) -> torch.Tensor:
        return torch.as_tensor(self._local[area].narrow(0, first, count)).detach().cpu().float()
