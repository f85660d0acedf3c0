"""A report in words and rows, as both the terminal and the page show it."""

from collections import defaultdict

from ...errors import listed
from ...workload.traffic import Traffic
from .results import Report, Step

HEADERS = ["Load", ">OK/s", ">p50 ms", ">p99 ms", ">Errors", ">Hit rate", ">Reads", ">CPU ms"]
_FEW_REQUESTS = 300
_MOSTLY_UNKNOWN = 0.5
_KEPT_UP = 0.95


def figure(value: float | None, form: str = "") -> str:
    """Formats a value to about three digits, unless `form` is given."""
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
    def drawn(zipf: float) -> str:
        return f"Zipf {zipf:g}" if zipf else "uniform"

    ids = f"ids from {traffic.trace.name}" if traffic.trace else f"{drawn(traffic.zipf)} ids"
    if candidates := traffic.candidates:
        order = "in order" if candidates.in_order else drawn(candidates.zipf)
        best = f", the best {candidates.top_k:,} returned" if candidates.top_k else ""
        return (
            f"{traffic.batch:,} candidate{'s' * (traffic.batch != 1)} a request from {candidates.items.name} "
            f"({order}){best}, users with {ids}, seed {traffic.seed}"
        )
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
        return _throughput_verdict(best, max(report.steps, key=lambda step: step.rate or step.concurrency or 0))
    above = [step for step in report.steps if (step.rate or 0) > (best.rate or 0)]
    nearest = min(above, key=lambda step: step.rate or 0, default=None)
    at_least = "at least " if nearest is None or nearest.client_limit or nearest.trace_ended else ""
    return f"Highest rate with p99 within {bound:g} ms and no errors: {at_least}{figure(best.rate)} requests/s."


def _throughput_verdict(best: Step, heaviest: Step) -> str:
    """In an open loop, throughput is only what was offered until the server falls behind."""

    def figures(step: Step) -> str:
        return f"{figure(step.throughput)} requests/s, at {step.load}, with p99 {figure(step.latency_ms['p99'])} ms."

    answered_in_time = heaviest.throughput * heaviest.seconds
    if heaviest.rate and not heaviest.errors and answered_in_time >= _KEPT_UP * heaviest.succeeded > 0:
        return (
            f"The server kept up with the highest rate that was sent: {figures(heaviest)} "
            "That is not its limit. To find it, raise --rate or give --p99-ms."
        )
    more = " More in flight may give more." if best is heaviest and best.concurrency and not best.errors else ""
    return f"Highest throughput of these steps: {figures(best)}{more}"


def unknown_ids(report: Report) -> list[str]:
    """Returns warnings of unknown ids.

    They are shown before any figure, as unknown ids make all figures look too good.
    """
    shares: dict[str, float] = defaultdict(float)
    answered = sum(step.succeeded for step in report.steps)
    for step in report.steps if answered else ():
        for table, share in step.server.unknown_ids.items():
            shares[table] += share * step.succeeded / answered
    if not (tables := {table: share for table, share in shares.items() if share >= _MOSTLY_UNKNOWN}):
        return []
    amount = " to ".join(dict.fromkeys(f"{pick(tables.values()):.0%}" for pick in (min, max)))
    fix = "Check the trace's columns and bases." if report.traffic.trace else "Give a --trace of ids that it stores."
    return [
        f"{amount} of the ids were unknown to the virtual table(s) {listed(tables, 5)}. Such ids cost no read and are "
        f"left out of the hit rate, so these figures are not those of stored ids. {fix}"
    ]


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
