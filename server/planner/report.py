"""Shows a plan's choices and its estimate as text, or as one HTML page."""

from collections.abc import Sequence
from typing import NamedTuple

from ..bundle.plan_file import Choices
from ..reports import page, plots, terminal
from ..sizes import format_size
from ..workload.traces.summary import trace_figure
from .estimate import Estimate, Item, Point


class _Table(NamedTuple):
    title: str
    headers: list[str]
    rows: list[Sequence[object]]
    caption: str = ""


def as_text(plan: Choices, estimate: Estimate) -> str:
    parts = [
        f"{table.title}\n{terminal.as_text(table.headers, table.rows)}{table.caption}".rstrip() + "\n"
        for table in _tables(plan, estimate)
        if table.rows
    ]
    trace = [f"{estimate.trace}\n"] if estimate.trace else []
    return "\n".join(
        [*trace, *parts, _settings(plan, estimate), *_verdict(estimate), *(f"Note: {note}" for note in estimate.notes)]
    )


def as_html(plan: Choices, estimate: Estimate) -> str:
    expected = estimate.expected
    unit, name = (1 << 30, "GiB") if estimate.curve[-1].memory_bytes >= 4 << 30 else (1 << 20, "MiB")

    def chart(title: str, axis: str, values: list[float | None], empty: str, y_max: float = 0) -> tuple[str, ...]:
        points = [
            plots.Point(point.memory_bytes / unit, y, f"{format_size(point.memory_bytes)}: {y:,.1f}", not point.sure)
            for point, y in zip(estimate.curve, values, strict=True)
            if y is not None
        ]
        chosen = [point for point in points if point.x == expected.memory_bytes / unit]
        series = [plots.Series("other cache sizes", points), plots.Series("this plan", chosen, 2)]
        caption = "At hollow points, the trace is too short to tell." if any(p.hollow for p in points) else ""
        return title, plots.line_chart(series, f"Least --memory, {name}", axis, y_max=y_max), caption, empty

    hits = [None if point.hit_rate is None else 100 * point.hit_rate for point in estimate.curve]
    rates = [point.requests_a_second for point in estimate.curve]
    charts = [
        chart("Hit rate against memory", "Cache hits, %", hits, "No table is on SSD.", 100),
        chart("Throughput against memory", "Requests a second", rates, "The speed takes an exported model."),
    ]
    tiles = {
        "set --memory": _memory_flag(plan),
        "set --cache-size": _cache_flag(estimate),
        **dict(zip(("cache hit rate", "reads a request", "requests a second"), _cells(expected)[2:], strict=False)),
        "disk": format_size(estimate.disk_bytes),
    }
    tables = [
        page.table_figure(t.title, page.table_rows(t.headers, t.rows), t.caption)
        for t in _tables(plan, estimate)
        if t.rows
    ]
    return page.document(
        title=f"Plan: {plan.model or 'a model'} in {format_size(plan.memory or 0)}",
        facts=f"Requests of {_request(estimate)}. Every figure is an estimate.",
        verdict=" ".join([_settings(plan, estimate), *_verdict(estimate)]),
        tiles=tiles,
        notes=estimate.notes,
        charts=charts,
        tables="".join(tables) + trace_figure(estimate.trace),
    )


def _tables(plan: Choices, estimate: Estimate) -> list[_Table]:
    tables: list[Sequence[object]] = []
    for name, table in estimate.tables.items():
        storage = plan.storages[name]
        where = (storage if isinstance(storage, str) else ", ".join(storage)) + (" (fixed)" if table.fixed else "")
        tables.append(
            (
                name,
                table.rows,
                table.dim,
                table.dtype,
                format_size(table.bytes),
                round(table.ids_a_request),
                where,
                table.shards,
            )
        )
    if items := estimate.catalog:
        size, ids = format_size(items.bytes), round(items.ids_a_request)
        tables.append(("(the catalog)", items.rows, "-", "records", size, ids, "ssd (fixed)", items.shards))
    curve = [(*_cells(point), "this plan" if point == estimate.expected else "") for point in estimate.curve]
    left = (plan.memory or 0) - sum(item.bytes for item in estimate.memory)
    spare = Item(name="What this plan does not need", bytes=max(0, left), reserved=True)
    return [
        _Table(
            "Tables", ["Table", ">Rows", ">Dim", "Type", ">Size", ">Ids a request", "Storage", ">Shards"], [*tables]
        ),
        _Table(
            "Memory",
            ["Item", ">Size"],
            _item_rows([*estimate.memory, spare], "Peak while serving", "--memory"),
            "Set the last line, as the peak leaves no room for a swap. The cache's items add up to --cache-size.",
        ),
        _Table("Disk", ["Item", ">Size"], _item_rows(estimate.disk, "In use", "Total")),
        _Table(
            "With other cache sizes",
            [">Least --memory", ">--cache-size", ">Hit rate", ">Reads a request", ">Requests a second", "Limit", ""],
            [*curve] if len(curve) > 1 else [],
        ),
    ]


def _item_rows(items: list[Item], used: str, total: str) -> list[Sequence[object]]:
    serving = [(item.name, item.bytes) for item in items if not item.reserved]
    reserved = [(f"Kept free: {item.name[0].lower()}{item.name[1:]}", item.bytes) for item in items if item.reserved]
    sums = [
        (f"= {name}", sum(size for _, size in group)) for name, group in ((used, serving), (total, serving + reserved))
    ]
    return [(name, format_size(size)) for name, size in (*serving, sums[0], *reserved, sums[1])]


def _cells(point: Point) -> tuple[str, ...]:
    return (
        format_size(point.memory_bytes),
        format_size(point.cache_bytes),
        "-" if point.hit_rate is None else f"{point.hit_rate:.1%}{'' if point.sure else '?'}",
        f"{point.reads_a_request:,.{1 if point.reads_a_request < 100 else 0}f}",
        "-" if point.requests_a_second is None else f"{point.requests_a_second:,.0f}",
        {"cpu": "CPU", "disk": "disk", None: "-"}[point.limit],
    )


def _memory_flag(plan: Choices) -> str:
    """The exact value for --memory, as a rounded budget may not fit the plan or the host."""
    size = plan.memory or 0
    units = {"GiB": 1 << 30, "GB": 10**9, "MiB": 1 << 20, "MB": 10**6, "KiB": 1 << 10, "": 1}
    return next(f"{size // unit}{name}" for name, unit in units.items() if size % unit == 0)


def _cache_flag(estimate: Estimate) -> str:
    """The value for --cache-size, rounded down so that the cache fits."""
    size = estimate.expected.cache_bytes
    return f"{size >> 20}MiB" if size >= 100 << 20 else f"{size >> 10}KiB"


def _settings(plan: Choices, estimate: Estimate) -> str:
    return (
        f"Set --memory {_memory_flag(plan)} and --cache-size {_cache_flag(estimate)}, which is part of that memory. "
        "A container needs a limit of at least --memory. Serving with --plan sets both flags and the tables' storage."
    )


def _request(estimate: Estimate) -> str:
    return f"one user and {estimate.batch} candidate(s)" if estimate.catalog else f"{estimate.batch} sample(s)"


def _verdict(estimate: Estimate) -> list[str]:
    _, _, hits, reads, rate, limit = _cells(estimate.expected)
    lines = [f"It fits, and should use up to {format_size(estimate.peak_bytes)} between swaps."]
    if estimate.hbm_bytes:
        lines.append(f"It takes {format_size(estimate.hbm_bytes)} of GPU memory, with room for a swap.")
    if estimate.expected.hit_rate is not None:
        lines.append(f"The cache hits {hits}, leaving {reads} reads for {_request(estimate)}.")
    if speed := estimate.speed:
        lines.append(
            f"Expect {rate} requests a second on {speed.cores} core(s). The limit is the {limit}: a request takes "
            f"{speed.cpu_ms_a_request:.2f} ms of CPU. The disk does {speed.disk_reads_a_second:,.0f} reads a second."
        )
    return lines
