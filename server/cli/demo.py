"""`coldrow demo`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from ..reports.terminal import show
from ..sizes import format_size, parse_size
from ..system.imports import lasting_objects


def demo(
    size: Annotated[str, typer.Option(help="The size of the tables.")] = "1GiB",
    seconds: Annotated[float, typer.Option(min=0.1, max=3600, help="How long to measure.")] = 10,
    folder: Annotated[
        Path | None, typer.Option("--dir", help="Where to build the model, instead of a temporary folder on disk.")
    ] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the model on disk afterwards.")] = False,
) -> None:
    """Build a model, serve it from SSD with a 5% cache, predict, rank a catalog and check the answers."""
    size_bytes = parse_size(size)
    # These end the demo as Ctrl-C does, so that the server stops and the tables go.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    with lasting_objects():
        from ..demo.run import CALLERS, CANDIDATES, SAMPLES, run_demo

    report = run_demo(size_bytes, seconds, folder, keep, show)
    memory = format_size(report.memory_bytes) if report.memory_bytes else "an unknown amount"
    lines = {
        "Throughput": f"{report.requests_per_second:,.0f} requests/s of {SAMPLES} samples, "
        f"{report.ids_per_second:,.0f} ids/s",
        "Latency": f"p50 {report.p50_seconds * 1e3:.1f} ms, p99 {report.p99_seconds * 1e3:.1f} ms, "
        f"with {CALLERS} callers on this host",
        "Hit rate": f"{report.hit_rate:.1%}, with {report.reads_per_second:,.0f} SSD reads/s",
        "Memory": f"{memory} for {format_size(report.table_bytes)} of tables, "
        f"PyTorch and the {format_size(report.cache_bytes)} cache included",
        "Answers": f"{report.checked:,} predictions match plain PyTorch "
        f"(largest difference {report.largest_error:.1g})",
        "Ranking": f"{report.rankings_per_second:,.0f} requests/s of {CANDIDATES} candidates among "
        f"{report.items:,} items, p50 {report.ranking_p50_seconds * 1e3:.1f} ms. "
        f"{report.checked_rankings:,} rankings match plain PyTorch",
        "Best items": ", ".join(f"{item} ({score:.3f})" for item, score in report.best) + ", for one of the users",
    }
    show("")
    for name, line in lines.items():
        show(f"{name:<12}{line}")
    show("")
    show("To serve a model of your own, follow docs/walkthrough.md.")


def register(app: typer.Typer) -> None:
    app.command()(demo)
