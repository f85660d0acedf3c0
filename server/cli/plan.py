"""`coldrow plan` and `coldrow layout`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from ..config.settings import read_config
from ..errors import InvalidArgumentError, quoted
from ..reports.terminal import show, show_table
from ..sizes import format_size
from ..system.imports import lasting_objects
from .export import build_model, by_table, dtype_of
from .loadtest import (
    BagLength,
    Batch,
    ItemColumn,
    ItemZipf,
    TraceColumns,
    TraceFormat,
    TracePath,
    Zipf,
    bag_lengths,
    check_writable,
    write_file,
)

ItemLog = Annotated[Path | None, typer.Option(help="With a catalog: a log of the candidates' ids, in order.")]


def _server(description: str) -> Any:
    return typer.Option(help=description, rich_help_panel="Server")


def plan(
    source: Annotated[str, typer.Argument(help="A model's folder, or FILE.py:FUNCTION as for `coldrow export`.")],
    memory: Annotated[str | None, typer.Option(help="The server's DRAM. Default: this container's or host's.")] = None,
    hbm: Annotated[str, typer.Option(help="The GPU's memory.")] = "0",
    disk: Annotated[list[str] | None, typer.Option(help="A disk's size. Repeat it for each disk.")] = None,
    ssd: Annotated[list[str] | None, typer.Option(help="Tables that stay on SSD: TABLE[,TABLE...].")] = None,
    storage: Annotated[
        list[str] | None, typer.Option(help="TABLE=ssd, cpu or cuda, whatever the export fixed.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Save the plan here, for --plan of `export` and `serve`.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    html: Annotated[Path | None, typer.Option(help="Write a page with plots to this file.")] = None,
    updates: Annotated[bool, typer.Option("--updates", help="It has a --state-dir.", rich_help_panel="Server")] = False,
    workers: Annotated[int | None, _server("Its --workers.")] = None,
    cache_size: Annotated[str | None, _server("Keep the cache at this size.")] = None,
    cores: Annotated[int | None, _server("Its cores. Default: this container's or host's.")] = None,
    config: Annotated[Path | None, _server("Its config file, for the other settings.")] = None,
    dtype: Annotated[list[str] | None, typer.Option(help="Before an export: as for `coldrow export`.")] = None,
    rows: Annotated[
        list[str] | None, typer.Option(help="TABLE=N: the rows that a virtual table stores, or will.")
    ] = None,
    batch: Batch = 64,
    zipf: Zipf = 1.05,
    bag_length: BagLength = "",
    trace: TracePath = None,
    trace_format: TraceFormat = "auto",
    trace_columns: TraceColumns = "",
    items: ItemLog = None,
    item_column: ItemColumn = "",
    item_zipf: ItemZipf = None,
) -> None:
    """Choose what goes on SSD and the cache's size, and estimate memory, disk, hit rate and speed."""
    check_writable(out, html)
    flags = {"memory": memory, "workers": workers, "cache_size": cache_size}
    settings = (read_config(config) if config else {}) | {
        name: flag for name, flag in flags.items() if flag is not None
    }
    is_folder = ":" not in source or os.path.exists(os.path.expanduser(source))
    with lasting_objects():
        from ..export.sharding import SSD_TABLES_KEY
        from ..planner.plan import plan as make_plan

    made = make_plan(
        source if is_folder else build_model(source)[0],
        hbm=hbm,
        disks=disk or (),
        fused_params={SSD_TABLES_KEY: ",".join(ssd).split(",")} if ssd else None,
        storage=by_table("--storage", storage),
        dtype=dtype_of(dtype),
        rows={table: _count(text) for table, text in by_table("--rows", rows).items()},
        updates=updates,
        cores=cores,
        batch=batch,
        zipf=zipf,
        bag_length=bag_lengths(bag_length),
        trace=trace,
        trace_format=trace_format,
        trace_columns=trace_columns,
        items=items,
        item_column=item_column,
        item_zipf=item_zipf,
        **settings,
    )
    print(made.to_json() if as_json else made)
    for path, text in ((out, made.to_json), (html, made.to_html)):
        if path:
            write_file(path, text(), quietly=as_json)


def layout(
    path: Annotated[Path, typer.Argument(help="A model's folder, which gets a new version.")],
    trace: Annotated[Path, typer.Option(help="A CSV, TSV, Parquet or raw integer file, with a sample a row.")],
    plan: Annotated[Path | None, typer.Option(help="The server's plan, for the storage and the cache's size.")] = None,
    cache_size: Annotated[str | None, typer.Option(help="The server's. Default: 5% of the SSD tables.")] = None,
    batch: Batch = 64,
    trace_format: TraceFormat = "auto",
    trace_columns: TraceColumns = "",
    items: ItemLog = None,
    item_column: ItemColumn = "",
) -> None:
    """Put rows that a trace reads together on the same pages, and seed the cache for a first start."""
    with lasting_objects():
        from ..planner.layout import lay_out

    made = lay_out(
        path,
        trace,
        plan=plan,
        cache_size=cache_size,
        batch=batch,
        trace_format=trace_format,
        trace_columns=trace_columns,
        items=items,
        item_column=item_column,
        on_trace=print,
    )
    show("Reads a request, on the last fifth of the trace, which the layout has not seen:")
    show_table(
        ["Table", ">Before", ">After", ">Rows copied", ">Memory", "No layout, as"],
        [
            (name, f"{t.reads_before:,.1f}", f"{t.reads_after:,.1f}", t.rows, format_size(t.memory_bytes), t.reason)
            for name, t in made.tables.items()
        ],
    )
    for line in (*made.notes, f"A first start reads in up to {made.seeded_rows:,} hot rows.", made.path):
        show(line)


def _count(text: str) -> int:
    if not (digits := text.strip().replace("_", "").replace(",", "")).isdecimal():
        raise InvalidArgumentError(f"--rows takes TABLE=N with a whole number, not {quoted(text)}.")
    return int(digits)


def register(app: typer.Typer) -> None:
    app.command()(plan)
    app.command()(layout)
