"""`coldrow status`: a server's metrics, in a terminal."""

import time
from collections.abc import Iterator
from typing import Annotated

import typer

from ..clients.admin import Metrics
from ..protos import coldrow_v1_pb2 as pb
from ..reports.terminal import show, show_table
from ..sizes import format_size
from .models import show_models
from .remote import Remote, remote_command

_STAGES = ("decode", "queue", "sparse", "dense")


@remote_command
def status(
    remote: Remote,
    interval: Annotated[
        float,
        typer.Option(min=0, max=3600, help="Measure over this many seconds, instead of since the start."),
    ] = 0,
) -> None:
    """Show a running server's models, requests, stage times, cache and memory."""
    with remote.admin() as client:
        earlier = client.metrics() if interval else None
        time.sleep(interval)
        now, models = client.metrics(), client.models()
    counted = now.since(earlier) if earlier else now

    show_models(models)
    show(f"Over the last {interval:g} s:" if interval else "Since the start:")
    names = [model.name for model in models]
    show_table(
        ["Model", ">Answered", ">p50 ms", ">p99 ms", *(f">{stage} ms" for stage in _STAGES)],
        [
            (
                name,
                int(counted.total("request_seconds_count", model=name)),
                *(f"{counted.quantile('request_seconds', q, model=name) * 1e3:.1f}" for q in (0.5, 0.99)),
                *(f"{counted.mean('stage_seconds', model=name, stage=stage) * 1e3:.2f}" for stage in _STAGES),
            )
            for name in names
        ],
    )
    show_table(
        ["Model", ">Samples a batch", ">Requests a batch", ">Reads a request", ">Read wait ms"],
        [
            (
                name,
                *(
                    f"{counted.mean(m, model=name):.1f}"
                    for m in ("batch_samples", "batch_requests", "reads_per_request")
                ),
                f"{counted.mean('read_seconds', model=name) * 1e3:.2f}",
            )
            for name in names
        ],
    )
    show_table(["Model", "Table, rows on SSD", ">Lookups", ">Hit rate", ">Reads"], _table_rows(counted, names))

    if splits := [model for model in models if model.HasField("split")]:
        headers = ["Model", ">Version", "Role", ">Answered", ">Failed", ">Skipped", ">p50 ms", ">p99 ms", ">Difference"]
        show_table(headers, [row for model in splits for row in _split_rows(counted, model)])

    if sequences := now.by("model", "update_sequence"):
        figures = ("update_batches_total", "update_upserts_total", "update_deletes_total", "update_evicted_rows_total")
        show_table(
            ["Model", ">Update sequence", ">Batches", ">Upserts", ">Deletes", ">Evicted"],
            [(m, int(last), *(int(counted.total(f, model=m)) for f in figures)) for m, last in sequences.items()],
        )

    statuses = counted.by("status", "requests_total")
    show("Calls: " + (", ".join(f"{count:,.0f} {name}" for name, count in statuses.items() if count) or "none"))
    show(f"Queue: {now.total('queue_depth'):.0f} waiting")
    used, budget = (format_size(now.total(f"cache_{name}_bytes")) for name in ("used", "size"))
    show(f"Cache: {used} of {budget}, {now.total('cache_rows'):,.0f} rows")
    tables = [f"{format_size(size)} on {storage}" for storage, size in now.by("storage", "table_bytes").items()]
    show(f"Tables: {', '.join(tables) or 'none'}")
    show(f"Memory: {format_size(now.total('memory_bytes'))} resident")


def _table_rows(metrics: Metrics, models: list[str]) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = []
    for model in models:
        names = ("cache_hits", "cache_misses", "ssd_reads")
        hits, misses, reads = (metrics.by("table", f"{name}_total", model=model) for name in names)
        for table, lookups in metrics.by("table", "lookups_total", model=model).items():
            rows.append(
                (
                    model,
                    table,
                    int(lookups),
                    f"{hits[table] / (hits[table] + misses[table]):.1%}" if hits[table] + misses[table] else "-",
                    int(reads[table]),
                )
            )
    return rows


def _split_rows(metrics: Metrics, model: pb.ModelStatus) -> Iterator[tuple[object, ...]]:
    shadows = [(model.split.shadow_version, "shadow")] if model.split.shadow_version else []
    for version, role in [*((version, "answer") for version in sorted(model.split.shares)), *shadows]:
        of_version = {"model": model.name, "version": str(version)}
        statuses = metrics.by("status", "version_requests_total", **of_version, role=role)
        answered, skipped = statuses.pop("OK", 0), statuses.pop("SKIPPED", 0)
        yield (
            model.name,
            str(version),
            role,
            *map(int, (answered, sum(statuses.values()), skipped)),
            *(
                f"{metrics.quantile('version_request_seconds', q, **of_version, role=role) * 1e3:.1f}"
                for q in (0.5, 0.99)
            ),
            f"{metrics.mean('shadow_difference', **of_version):.2g}" if role == "shadow" else "-",
        )


def register(app: typer.Typer) -> None:
    app.command()(status)
