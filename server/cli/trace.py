"""`coldrow trace`: what is understood of a trace."""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import InvalidArgumentError, listed
from .loadtest import TraceColumns, TraceFormat, items_of


def trace(
    file: Annotated[Path, typer.Argument(help="A CSV, TSV, Parquet or raw integer file, with a sample a row.")],
    features: Annotated[
        str,
        typer.Option(help="The model's features, with commas and in its order. By default, those of --trace-columns."),
    ] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    trace_format: TraceFormat = "auto",
    trace_columns: TraceColumns = "",
) -> None:
    """Read a whole trace, and show each feature's column, base and first ids."""
    from ..workload.traces.reader import Trace

    chosen = [item.partition("=")[0].strip() for item in items_of(trace_columns) if "=" in item]
    if not (names := list(dict.fromkeys(items_of(features) or chosen))):
        # Not every column: a real log has labels, times and prices too.
        raise InvalidArgumentError("Name the columns that hold ids, as in --features user,item.")
    summary = Trace(file, names, format=trace_format, columns=trace_columns).summarize(whole=True)
    if absent := [name for name in names if name not in summary.features]:
        summary.notes.append(f"It has no column for {listed(absent)}. Choose columns with --trace-columns.")
    print(summary.model_dump_json(indent=1) if as_json else summary)


def register(app: typer.Typer) -> None:
    app.command()(trace)
