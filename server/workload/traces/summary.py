"""What was understood of a trace, as `coldrow trace` and every command that reads one show it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pydantic import BaseModel

from ...errors import quoted
from ...reports.terminal import as_text, plain

if TYPE_CHECKING:
    from .reader import Trace

HEADERS = ["Feature", "Column", "Base", ">Ids", ">Empty bags", "First ids"]
_FIRST_IDS = 10
_SHOWN_IDS = 3
_PREVIEW_IDS = 1 << 21


class Column(NamedTuple):
    name: str | int  # Its number from 1, without a header.
    base: int
    is_signed: bool
    is_unsure: bool  # Of its base.


class FeatureSummary(BaseModel):
    column: str | int
    base: int
    ids: int = 0
    empty_bags: int = 0
    first_ids: list[int] = []


class TraceSummary(BaseModel):
    file: str
    format: str
    header: list[str]
    samples: int = 0
    complete: bool = True  # Otherwise the counts are those of the file's start.
    features: dict[str, FeatureSummary]
    notes: list[str]

    @property
    def title(self) -> str:
        header = " with a header" if self.header and self.format != "Parquet" else ""
        count = "It has {:,} sample(s)." if self.complete else "The counts are those of its first {:,} samples."
        return f"{self.file} is {self.format}{header}. {count.format(self.samples)}"

    @property
    def rows(self) -> list[Sequence[object]]:
        return [
            (
                name,
                quoted(own.column),
                "hex" if own.base == 16 else "decimal",
                own.ids,
                own.empty_bags,
                " ".join(f"{value:#x}" if own.base == 16 else str(value) for value in own.first_ids[:_SHOWN_IDS]),
            )
            for name, own in self.features.items()
        ]

    def __str__(self) -> str:
        lines = [plain(self.title), as_text(HEADERS, self.rows).rstrip("\n"), *map(plain, self.notes)]
        return "\n".join(map(str, lines))


def summarize(trace: "Trace", whole: bool = False) -> TraceSummary:
    """Of the start of a long trace, unless it is to be read `whole`."""
    features = {name: FeatureSummary(column=own.name, base=own.base) for name, own in trace.columns.items()}
    notes = [
        f"Column {quoted(own.name)} has digits alone. It is read as hexadecimal, as zeros pad it to the width of other "
        f"columns' hashes. If it is decimal, pass --trace-format {name}=decimal."
        for name, own in trace.columns.items()
        if own.is_unsure
    ]
    file = str(plain(trace.path.name))
    made = TraceSummary(file=file, format=trace.kind, header=trace.header, features=features, notes=notes)
    for block in trace.blocks():
        if not whole and sum(own.ids + own.empty_bags for own in features.values()) >= _PREVIEW_IDS:
            made.complete = False
            break
        for name, (values, lengths) in block.items():
            own = made.features[name]
            first = values[: _FIRST_IDS - len(own.first_ids)]
            own.first_ids += (first if trace.columns[name].is_signed else first.view(np.uint64)).tolist()
            own.ids += len(values)
            own.empty_bags += int(np.count_nonzero(lengths == 0))
        made.samples += len(lengths)
    return made
