"""A report in words and rows, as both the terminal and the page show it."""

from .results import Report, Step
from .traffic import Traffic

HEADERS = ["Load", ">OK/s", ">p50 ms", ">p99 ms", ">Errors", ">Hit rate", ">Reads", ">CPU ms"]
_FEW_REQUESTS = 300


def figure(value: float | None, form: str = "") -> str:
    """About three digits, unless `form` is given."""
    if value is None:
        return "-"
    return format(value, form or (",.0f" if value >= 100 else ".1f" if value >= 10 else ".2f"))


def row_of(step: Step) -> list[str]:
    return [
        step.load + (" *" if step.client_limit else ""),
        figure(step.throughput),
        figure(step.latency_ms["p50"]),
        figure(step.latency_ms["p99"]),
        f"{sum(step.errors.values()):,}",
        figure(step.server.hit_rate, ".1%"),
        figure(step.server.reads_per_request),
        figure(step.server.cpu_ms_per_request),
    ]


def describe(traffic: Traffic) -> str:
    drawn = f"Zipf {traffic.zipf:g} ids" if traffic.zipf else "uniform ids"
    ids = f"ids from {traffic.trace.name}" if traffic.trace else drawn
    return f"{traffic.batch:,} sample{'s' * (traffic.batch != 1)} a request, {ids}, seed {traffic.seed}"


def best_step(report: Report) -> Step | None:
    """The step that a search found, or else the one with the most successes a second."""
    if report.p99_bound_ms:
        return next((step for step in report.steps if step.rate and step.rate == report.best_rate), None)
    return max((step for step in report.steps if step.succeeded), key=lambda step: step.throughput, default=None)


def verdict(report: Report) -> str:
    best, bound = best_step(report), report.p99_bound_ms
    if bound and not best:
        return f"No rate that was tried kept p99 within {bound:g} ms without errors."
    if not best:
        return "No request succeeded."
    if not bound:
        p99 = figure(best.latency_ms["p99"])
        return f"Highest throughput: {figure(best.throughput)} requests/s, at {best.load}, with p99 {p99} ms."
    above = [step for step in report.steps if (step.rate or 0) > (best.rate or 0)]
    nearest = min(above, key=lambda step: step.rate or 0, default=None)
    at_least = "at least " if nearest is None or nearest.client_limit or nearest.trace_ended else ""
    return f"Highest rate with p99 within {bound:g} ms and no errors: {at_least}{figure(best.rate)} requests/s."


def warnings(report: Report) -> list[str]:
    limited = [step for step in report.steps if step.client_limit]
    lines = [f"* At {step.load} the client was the limit: {step.client_limit}." for step in limited]
    if limited:
        lines.append("Raise --processes if the client has idle cores, or else run it on another machine.")
    examples = {status: text for step in report.steps for status, text in step.error_examples.items()}
    for status, text in examples.items():
        lines.append(f"{sum(step.errors.get(status, 0) for step in report.steps):,} × {status}, such as: {text}")
    if (best := best_step(report)) and best.succeeded < _FEW_REQUESTS:
        lines.append(f"p99 at {best.load} rests on only {best.succeeded} requests. Raise --duration.")
    return lines + report.notes
