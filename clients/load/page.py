"""A load test's report as an HTML page."""

from collections.abc import Callable
from html import escape

from ...reports.page import document, table_figure
from ...reports.plots import Point, Series, line_chart
from ...workload.traces.summary import trace_figure
from . import summary
from .results import Report, Step
from .summary import figure

_STEPS_CAPTION = (
    "Latency runs from the time at which a request was due. Reads and CPU are the server's, for one request. "
    "Orange rows had errors or missed the bound."
)


def render(report: Report) -> str:
    facts = (
        f"{report.method} on {report.target} · {summary.describe(report.traffic)} · "
        f"{report.processes} process(es) with {report.connections} connection(s) each · {report.created}"
    )
    return document(
        title=f"Load test: {report.model}, version {report.version}",
        facts=facts,
        verdict=" ".join([*summary.unknown_ids(report), summary.verdict(report)]),
        tiles=_tiles(summary.best_step(report)),
        notes=summary.warnings(report),
        charts=_charts(report),
        tables=table_figure("Steps, in the order run", _table(report), _STEPS_CAPTION) + trace_figure(report.trace),
    )


def _tiles(step: Step | None) -> dict[str, str]:
    if step is None:
        return {}
    return {
        "answers a second": figure(step.throughput),
        "p50, ms": figure(step.latency_ms["p50"]),
        "p99, ms": figure(step.latency_ms["p99"]),
        "cache hit rate": figure(step.server.hit_rate, ".1%"),
        "reads a request": figure(step.server.reads_per_request),
        "CPU ms a request": figure(step.server.cpu_ms_per_request),
    }


def _charts(report: Report) -> list[tuple[str, ...]]:
    # A search's closed-loop probe does not lie on the curve of its open-loop steps.
    steps = [step for step in report.steps if step.rate] or report.steps
    load = "Offered requests a second" if any(step.rate for step in steps) else "Answers a second"

    def series(name: str, colour: int, unit: str, value_of: Callable[[Step], float | None]) -> Series:
        points = [
            Point(s.rate or s.throughput, y, f"{s.load}: {figure(y)} {unit}", bool(s.errors or s.client_limit))
            for s in steps
            if (y := value_of(s)) is not None
        ]
        return Series(name, points, colour)

    def quantile(name: str, colour: int) -> Series:
        return series(name, colour, "ms", lambda step: step.latency_ms[name])

    bound = (report.p99_bound_ms, f"p99 bound, {report.p99_bound_ms:g} ms") if report.p99_bound_ms else None
    latency = [quantile(name, colour) for colour, name in enumerate(["p50", "p90", "p99"])]
    hits = series("", 0, "%", lambda step: step.server.hit_rate and 100 * step.server.hit_rate)
    readings = [
        Point(r.seconds, 100 * r.hit_rate, f"{r.seconds:.1f} s: {r.hit_rate:.1%}", r.warm_up) for r in report.timeline
    ]
    cpu = [
        series("server", 0, "ms", lambda step: step.server.cpu_ms_per_request),
        series("client", 1, "ms", lambda step: step.client_cpu_ms_per_request),
    ]
    hollow, no_hits = "Hollow points had errors, or were limited by the client.", "No SSD table was looked up."
    return [
        (
            "Latency against load",
            line_chart(latency, load, "Latency, ms (log scale)", logarithmic=True, rule=bound),
            hollow,
            "No request succeeded.",
        ),
        (
            "Hit rate over time",
            line_chart([Series("", readings)], "Seconds", "Cache hits, %", y_max=100),
            "Hollow points are warm-up. A line that still climbs calls for a longer one.",
            no_hits,
        ),
        ("Hit rate against load", line_chart([hits], load, "Cache hits, %", y_max=100), hollow, no_hits),
        ("CPU time against load", line_chart(cpu, load, "CPU ms a request"), hollow, "No request was sent."),
    ]


def _table(report: Report) -> str:
    headers = [*(header.lstrip(">") for header in summary.HEADERS), "Client CPU ms", "Max ms", "Succeeded"]
    rows = ["<tr>" + "".join(f"<th>{header}</th>" for header in headers) + "</tr>"]
    best, bound = summary.best_step(report), report.p99_bound_ms
    for step in report.steps:
        more = [figure(step.client_cpu_ms_per_request), figure(step.latency_ms["max"]), f"{step.succeeded:,}"]
        failed = step.errors or (bound and step.rate and not step.within(bound))
        cells = "".join(f"<td>{escape(cell)}</td>" for cell in (*summary.row_of(step), *more))
        rows.append(f'<tr class="{"best" if step is best else "failed" if failed else ""}">{cells}</tr>')
    return "\n".join(rows)
