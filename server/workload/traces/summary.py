"""What was understood of a trace, as `coldrow trace` and every command that reads one show it."""

from collections.abc import Sequence
from html import escape

from pydantic import BaseModel

from ...errors import quoted
from ...reports.page import table_figure, table_rows
from ...reports.terminal import as_text, plain

HEADERS = ["Feature", "Column", "Base", ">Ids", ">Empty bags", "First ids"]
_SHOWN_IDS = 3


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
                quoted(feature.column),
                "hex" if feature.base == 16 else "decimal",
                feature.ids,
                feature.empty_bags,
                " ".join(
                    f"{value:#x}" if feature.base == 16 else str(value) for value in feature.first_ids[:_SHOWN_IDS]
                ),
            )
            for name, feature in self.features.items()
        ]

    def __str__(self) -> str:
        lines = [plain(self.title), as_text(HEADERS, self.rows).rstrip("\n"), *map(plain, self.notes)]
        return "\n".join(map(str, lines))


def trace_figure(trace: TraceSummary | None) -> str:
    if trace is None:
        return ""
    caption = escape(" ".join([trace.title, *trace.notes]))
    return table_figure("The trace", table_rows(HEADERS, trace.rows), caption)
