"""The unit of work that every kernel takes."""

from dataclasses import dataclass

from ..bundle.encoding import RowType
from ..bundle.manifest import Pooling
from .store import OpenShard

POOLED_OUTPUT = 0


@dataclass(frozen=True)
class Slot:
    """One stream of ids, looked up in one band of a table's columns."""

    stream: int
    pooling: Pooling
    weighted: bool
    dtype: RowType
    dim: int
    # Where the result goes: the matrix of all pooled embeddings, or an unpooled embedding's own.
    output: int
    column: int
    # The first row of each shard that this kernel holds, in order. Other ids add nothing.
    shards: tuple[tuple[int, OpenShard], ...]
