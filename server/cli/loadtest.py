"""`coldrow loadtest`, and the traffic flags that `coldrow compare` shares with it."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import InvalidArgumentError, quoted
from ..reports.terminal import show, show_table
from .remote import Remote, remote_command

if TYPE_CHECKING:
    from ..clients.load.runner import Progress
    from ..workload.traffic import Candidates, Traffic

_DEFAULT_CONCURRENCY = "1,4,16"
_RANKING = "Ranking a catalog's items"


def _traffic(description: str, **more: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="Traffic", **more)


def _ranking(description: str, **more: Any) -> Any:
    return typer.Option(help=description, rich_help_panel=_RANKING, **more)


def _load(description: str, **more: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="Load", **more)


Model = Annotated[str, typer.Option(help="The model. It may be left out when the server has one.")]
Batch = Annotated[
    int,
    typer.Option("--batch", "--candidates", help="Samples or candidates a request.", rich_help_panel="Traffic", min=1),
]
Zipf = Annotated[float, _traffic("The exponent of the ids' popularity. 0 is uniform.")]
BagLength = Annotated[str, _traffic("Mean ids a bag: N, FEATURE=N, or several with commas. Default: as exported.")]
Shared = Annotated[str, _traffic("Features and dense inputs to send once a request, with commas.")]
TracePath = Annotated[Path | None, _traffic("Take ids from this CSV, TSV, Parquet or raw integer file.")]
TraceFormat = Annotated[
    str, _traffic("auto, decimal, hex, int32le, int32be, int64le or int64be. FEATURE=hex,... sets single columns.")
]
TraceColumns = Annotated[str, _traffic("FEATURE=COLUMN,... by name or number, or FIRST-LAST for all features.")]
Seed = Annotated[int | None, _traffic("Repeat the requests of an earlier run.", min=0, max=2**63)]
Items = Annotated[Path | None, _ranking("Call rank, with item ids from this Parquet, CSV or .npy file.")]
ItemColumn = Annotated[str, _ranking("Its column with the ids. Default: item_id, or the only one.")]
ItemZipf = Annotated[float | None, _ranking("The exponent of the items' popularity. 0 is uniform.", show_default="0.8")]
ItemsInOrder = Annotated[
    bool,
    typer.Option("--items-in-order", help="The file is a log: send its ids once, in order.", rich_help_panel=_RANKING),
]
JsonPath = Annotated[Path | None, typer.Option("--json", help="Write the results to this file as JSON.")]


@remote_command
def loadtest(
    remote: Remote,
    model: Model = "",
    version: Annotated[int | None, typer.Option(min=1, max=2**62, help="Instead of the one being served.")] = None,
    json_path: JsonPath = None,
    html: Annotated[Path | None, typer.Option(help="Write a report with plots to this file.")] = None,
    rate: Annotated[str, _load("Open loop: Poisson arrivals a second. Several, with commas, run in order.")] = "",
    concurrency: Annotated[str, _load("Closed loop: requests in flight.", show_default=_DEFAULT_CONCURRENCY)] = "",
    p99_ms: Annotated[float | None, _load("Search for the highest rate that keeps p99 within this.")] = None,
    duration: Annotated[float, _load("Seconds measured at each load.")] = 10,
    warm_up: Annotated[float, _load("Seconds of load before the first measurement.")] = 5,
    processes: Annotated[int, _load("Processes that send.", min=1, max=256)] = 1,
    connections: Annotated[int, _load("Connections of each process.", min=1, max=256)] = 4,
    timeout: Annotated[float, _load("Each request's deadline, in seconds.")] = 10,
    http_port: Annotated[
        int | None, _load("Send the load to this HTTP port of the target's host.", min=1, max=65535)
    ] = None,
    batch: Batch = 1,
    zipf: Zipf = 1.05,
    bag_length: BagLength = "",
    shared: Shared = "",
    trace: TracePath = None,
    trace_format: TraceFormat = "auto",
    trace_columns: TraceColumns = "",
    seed: Seed = None,
    items: Items = None,
    item_column: ItemColumn = "",
    item_zipf: ItemZipf = None,
    items_in_order: ItemsInOrder = False,
    top_k: Annotated[int | None, _ranking("Ask for only the best candidates.", min=1, max=2**31)] = None,
    by: Annotated[str, _ranking("The output to rank by, if the model has several.")] = "",
) -> None:
    """Measure a running server's latency, throughput and hit rate under load."""
    from ..clients.load import page, summary
    from ..clients.load.runner import LoadRunner
    from ..clients.load.search import search, settling

    candidates = candidates_of(items, item_column, item_zipf, items_in_order, top_k, by)
    traffic = traffic_of(batch, zipf, bag_length, shared, trace, trace_format, trace_columns, seed, candidates)
    loads = _loads(rate, concurrency, searching=p99_ms is not None)
    check_writable(json_path, html)
    options: dict[str, Any] = {"processes": processes, "connections": connections, "timeout": timeout}
    options["http_port"] = http_port
    with (
        _live_progress() as on_progress,
        LoadRunner(remote.keywords(), traffic, model=model, version=version, on_progress=on_progress, **options) as run,
    ):
        interrupted = False
        try:
            if p99_ms is not None:
                search(run, p99_ms, seconds=duration, warm_up=warm_up, start=loads[0]["rate"] if loads else None)
            for number, load in enumerate(loads if p99_ms is None else []):
                if run.measure(**load, seconds=duration, warm_up=settling(warm_up) if number else warm_up).trace_ended:
                    break
        except KeyboardInterrupt:
            if not run.report.steps:
                raise
            interrupted = True
            run.report.notes.append("The test was interrupted. These are the steps that had finished.")

    report = run.report
    for line in summary.unknown_ids(report):
        show(line)
    if report.trace:
        print(report.trace)
    show(f"{report.model} version {report.version}, {report.method}: {summary.describe(traffic)}")
    show_table(summary.HEADERS, map(summary.row_of, report.steps))
    for line in (summary.verdict(report), *summary.warnings(report)):
        show(line)
    if json_path:
        write_file(json_path, report.model_dump_json(indent=1))
    if html:
        write_file(html, page.render(report))
    if interrupted or summary.best_step(report) is None:
        raise typer.Exit(130 if interrupted else 1)


def traffic_of(
    batch: int,
    zipf: float,
    bag_length: str,
    shared: str,
    trace: Path | None,
    trace_format: str,
    trace_columns: str,
    seed: int | None,
    candidates: "Candidates | None" = None,
) -> "Traffic":
    from ..workload.traffic import Traffic

    lengths = bag_lengths(bag_length)
    traffic = Traffic(
        batch, zipf, lengths, tuple(items_of(shared)), trace, trace_format, trace_columns, candidates=candidates
    )
    return traffic if seed is None else dataclasses.replace(traffic, seed=seed)


def candidates_of(
    items: Path | None, column: str, zipf: float | None, in_order: bool, top_k: int | None = None, by: str = ""
) -> "Candidates | None":
    from ..workload.traffic import Candidates

    if items is None:
        if column or zipf is not None or in_order or top_k or by:
            raise InvalidArgumentError("A flag for ranking is given without --items. Give a file of the items' ids.")
        return None
    if in_order and zipf is not None:
        raise InvalidArgumentError("--item-zipf draws the candidates, and --items-in-order replays them. Give one.")
    return Candidates(items, column, Candidates.zipf if zipf is None else zipf, in_order, top_k, by)


def bag_lengths(text: str) -> dict[str, float]:
    pairs = [item.rpartition("=") for item in items_of(text)]
    lengths = {name.strip(): _number("--bag-length", length, zero=True) for name, _, length in pairs}
    if len(lengths) < len(pairs):
        raise InvalidArgumentError("--bag-length sets a length twice. Give one N, and FEATURE=N for those that differ.")
    return lengths


def check_writable(*paths: Path | None) -> None:
    """Checks the output paths first, so that a typing mistake does not waste a long run."""
    for path in filter(None, paths):
        if path.is_dir() or not (
            os.access(path, os.W_OK) or (path.parent.is_dir() and os.access(path.parent, os.W_OK))
        ):
            raise InvalidArgumentError(
                f"{path} cannot be written. Give a file in a folder that exists and is writable."
            )


def write_file(path: Path, text: str, quietly: bool = False) -> None:
    try:
        path.write_text(text + "\n", "utf-8")
    except OSError as error:
        raise InvalidArgumentError(f"{path} cannot be written: {error.strerror}.") from None
    if not quietly:
        show(f"Wrote {path}")


def items_of(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _number(flag: str, text: str, zero: bool = False) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text)) and (value > 0 or (zero and value == 0)):
            return value
    wanted = "0 or more" if zero else "above 0, without thousands separators"
    raise InvalidArgumentError(f"{flag} takes numbers {wanted}, and has {quoted(text)}.")


def _loads(rate: str, concurrency: str, searching: bool) -> list[dict[str, Any]]:
    """Returns the keywords of `measure` for each step."""
    if concurrency and (rate or searching):
        raise InvalidArgumentError(
            "--concurrency is a closed loop, and --rate and --p99-ms an open one. Give one kind."
        )
    if rate or searching:
        rates = [_number("--rate", item) for item in rate.split(",") if rate]
        if searching and len(rates) > 1:
            raise InvalidArgumentError("With --p99-ms, --rate is where the search starts. Give one rate, or none.")
        return [{"rate": value} for value in rates]
    counts = [_number("--concurrency", item) for item in (concurrency or _DEFAULT_CONCURRENCY).split(",")]
    if not all(count.is_integer() and count <= 10_000 for count in counts):
        raise InvalidArgumentError(f"--concurrency takes whole numbers up to 10000, and has {quoted(concurrency)}.")
    return [{"concurrency": int(count)} for count in counts]


@contextlib.contextmanager
def _live_progress() -> Iterator[Callable[["Progress"], None]]:
    """Shows a progress bar on a terminal, and elsewhere a line for each phase."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, highlight=False)
    columns = ("{task.description}", progress.BarColumn(16), "{task.fields[figures]}")
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, last_phase = bar.add_task("Connecting", total=None, figures=""), ""

        def update(now: "Progress") -> None:
            nonlocal last_phase
            phase = f"{'Warming up' if now.warm_up else 'Measuring'} at {now.load}"
            hits = "" if now.hit_rate is None else f", {now.hit_rate:.1%} hits"
            figures = f"{now.succeeded / max(now.elapsed, 0.25):,.0f} OK/s, {now.failed:,} errors{hits}"
            bar.update(task, description=phase, completed=now.elapsed, total=now.total, figures=figures)
            if phase != last_phase and not console.is_terminal:
                console.print(phase)
            last_phase = phase

        yield update


def register(app: typer.Typer) -> None:
    app.command()(loadtest)
