"""`coldrow compare`: how the scores move between two versions of a served model."""

from typing import Annotated

import typer

from ..reports.terminal import show, show_table
from . import loadtest as flags
from .remote import Remote, remote_command


@remote_command
def compare(
    remote: Remote,
    old: Annotated[int, typer.Argument(min=1, max=2**62, help="The version to compare against.")],
    new: Annotated[int, typer.Argument(min=1, max=2**62, help="The version to judge.")],
    model: flags.Model = "",
    requests: Annotated[int, typer.Option(min=1, max=10**9, help="Requests to send to each version.")] = 200,
    json_path: flags.JsonPath = None,
    batch: flags.Batch = 32,
    zipf: flags.Zipf = 1.05,
    bag_length: flags.BagLength = "",
    shared: flags.Shared = "",
    trace: flags.TracePath = None,
    trace_format: flags.TraceFormat = "auto",
    trace_columns: flags.TraceColumns = "",
    seed: flags.Seed = 0,
    items: flags.Items = None,
    item_column: flags.ItemColumn = "",
    item_zipf: flags.ItemZipf = None,
    items_in_order: flags.ItemsInOrder = False,
) -> None:
    """Send the same requests to two versions of a served model, and show how the scores moved."""
    from rich.console import Console
    from rich.progress import Progress

    from ..clients.load.compare import CompareClient
    from ..clients.load.summary import describe, figure

    candidates = flags.candidates_of(items, item_column, item_zipf, items_in_order)
    traffic = flags.traffic_of(batch, zipf, bag_length, shared, trace, trace_format, trace_columns, seed, candidates)
    flags.check_writable(json_path)
    console = Console(stderr=True)
    with (
        CompareClient(**remote.keywords(), model=model) as client,
        Progress(console=console, transient=True, disable=not console.is_terminal) as bar,
    ):
        task = bar.add_task("Comparing", total=requests)
        result = client.compare(old, new, traffic, requests, lambda: bar.advance(task))

    def figures(*values: float | None) -> list[str]:
        return [figure(value, ".4g") for value in values]

    if result.trace:
        print(result.trace)
    show(f"{result.model} version {old} against {new}: {result.requests:,} requests, {describe(traffic)}")
    quantiles = ("p1", "p50", "p99")
    show_table(
        ["Output", ">Version", ">Mean", *(f">{name}" for name in quantiles)],
        [
            (name, str(version), *figures(mean, *map(values.get, quantiles)))
            for name, m in result.outputs.items()
            for version, mean, values in ((old, m.old_mean, m.old_quantiles), (new, m.new_mean, m.new_quantiles))
        ],
    )
    show_table(
        ["Output", ">Mean |Δ|", ">p99 |Δ|", ">Max |Δ|", ">Pearson", ">Spearman", ">Same top"],
        [
            (
                name,
                *figures(m.mean_abs_diff, m.abs_diff_quantiles.get("p99"), m.max_abs_diff),
                *(figure(value, ".5f") for value in (m.pearson, m.spearman)),
                figure(m.same_top, ".1%"),
            )
            for name, m in result.outputs.items()
        ],
    )
    for note in result.notes:
        show(note)
    if json_path:
        flags.write_file(json_path, result.model_dump_json(indent=1))


def register(app: typer.Typer) -> None:
    app.command()(compare)
