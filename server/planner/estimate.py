"""The figures that a plan expects: memory and disk item by item, hit rates and speed."""

from typing import Literal

from pydantic import BaseModel

from ..workload.traces.summary import TraceSummary


class Item(BaseModel):
    name: str
    bytes: int
    reserved: bool  # Whether the item is only kept free, for swaps and bursts.


class TableFigures(BaseModel):
    rows: int
    dim: int
    dtype: str
    bytes: int
    shards: int
    ids_a_request: float
    fixed: bool


class Point(BaseModel):
    """What to expect with one size of the cache."""

    cache_bytes: int
    memory_bytes: int
    hit_rate: float | None
    reads_a_request: float
    sure: bool
    requests_a_second: float | None
    limit: Literal["cpu", "disk"] | None


class Speed(BaseModel):
    cores: int
    cpu_ms_a_request: float
    dense_ms_a_request: float
    disk_reads_a_second: float


class Estimate(BaseModel):
    peak_bytes: int  # The memory in use while serving, without the reserved items.
    memory: list[Item]
    disk_bytes: int
    disk: list[Item]
    hbm_bytes: int | None
    tables: dict[str, TableFigures]
    catalog: TableFigures | None = None  # Its rows are items, and its `dim` the words of a usual record.
    batch: int
    expected: Point
    curve: list[Point]
    speed: Speed | None
    notes: list[str]
    trace: TraceSummary | None = None
