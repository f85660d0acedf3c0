"""A plan with its estimates."""

import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from ..bundle.plan_file import Choices
from ..errors import InvalidArgumentError
from ..workload.traces.summary import TraceSummary


class Item(BaseModel):
    name: str
    bytes: int
    reserved: bool  # Kept free for swaps and bursts.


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
    peak_bytes: int  # While it serves, without what is reserved.
    memory: list[Item]
    disk_bytes: int
    disk: list[Item]
    hbm_bytes: int | None
    tables: dict[str, TableFigures]
    batch: int
    expected: Point
    curve: list[Point]
    speed: Speed | None
    notes: list[str]
    trace: TraceSummary | None = None


class Plan(Choices):
    """Made by `coldrow.plan`. Printing it gives the tables that `coldrow plan` shows."""

    estimate: Estimate

    def __str__(self) -> str:
        from .report import as_text

        return as_text(self)

    def to_json(self) -> str:
        return self.model_dump_json(indent=1)

    def to_html(self) -> str:
        from .report import as_html

        return as_html(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """For `export(plan=...)` and `coldrow serve --plan`."""
        try:
            Path(path).expanduser().write_text(self.to_json() + "\n", "utf-8")
        except OSError as error:
            raise InvalidArgumentError(f"{path} cannot be written: {error.strerror}.") from None
