"""Finds the highest rate of Poisson arrivals that keeps p99 within a bound, without errors."""

import math
from collections.abc import Callable

from ...errors import InvalidArgumentError
from .results import Step
from .runner import LoadRunner

MAX_STEPS = 10
_PROBE_CONCURRENCY = 16
_SETTLE_SECONDS = 1


def search(
    runner: LoadRunner, p99_ms: float, *, seconds: float, warm_up: float, start: float | None = None
) -> Step | None:
    """Returns the best step that kept to the bound, if any. Without a `start` rate, a closed loop suggests one."""
    if not 0 < p99_ms < math.inf:
        raise InvalidArgumentError(f"The bound on p99 is {p99_ms}. Give milliseconds above 0.")
    report = runner.report
    report.p99_bound_ms = p99_ms
    if start is None:
        concurrency = _PROBE_CONCURRENCY * report.processes
        probe = runner.measure(concurrency=concurrency, seconds=min(seconds, 3), warm_up=warm_up)
        if probe.trace_ended or not probe.throughput:
            return None
        start, warm_up = 0.6 * probe.throughput, settling(warm_up)

    def measure(rate: float) -> Step:
        nonlocal warm_up
        step = runner.measure(rate=rate, seconds=seconds, warm_up=warm_up)
        warm_up = settling(warm_up)
        if _holds(step, p99_ms):
            report.best_rate = rate
        return step

    return bisect_rate(measure, p99_ms, start)


def settling(warm_up: float) -> float:
    """The warm-up of a step after the first, when the cache is warm and only the queues have to settle."""
    return min(warm_up, _SETTLE_SECONDS)


def bisect_rate(
    measure: Callable[[float], Step],
    p99_ms: float,
    start: float,
    *,
    precision: float = 0.05,
    steps: int = MAX_STEPS,
    stride: float = 1.5,
) -> Step | None:
    """Moves the rate by `stride` until one has held and one has failed, then narrows the gap between them."""
    best, low, high, rate = None, 0.0, math.inf, start
    for _ in range(steps):
        step = measure(rate)
        if _holds(step, p99_ms):
            best, low = step, rate
        else:
            high = rate
        if step.trace_ended or high <= low * (1 + precision) or not (low or step.succeeded or step.errors):
            break
        rate = low * stride if high == math.inf else math.sqrt(low * high) if low else high / stride**2
    return best


def _holds(step: Step, p99_ms: float) -> bool:
    """A rate counts only if it was offered in full, for the whole time."""
    return step.within(p99_ms) and not step.trace_ended and not step.unsent
