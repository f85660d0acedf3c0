"""What a load test found. A `Report` is also the JSON that `coldrow loadtest` writes."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from ...workload.traces.summary import TraceSummary
from ...workload.traffic import Traffic
from ..admin import Metrics
from .sender import Histogram, Tally

QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999, "max": 1.0}
_BUSY_SHARE = 0.9
_HARMLESS_LAG_MS = 5


class ServerCost(BaseModel):
    """What the load cost the server. The figures come from its metrics, so other clients' traffic counts too."""

    hit_rate: float | None = None  # This is None if no SSD table was looked up.
    reads_per_request: float | None = None
    cpu_ms_per_request: float | None = None
    unknown_ids: dict[str, float] = {}  # For each virtual table that lacked some, their share of its lookups.

    @classmethod
    def between(cls, before: Metrics | None, after: Metrics | None, model: str) -> "ServerCost":
        if before is None or after is None:
            return cls()
        gained = after.since(before)
        names = ("cache_hits_total", "cache_misses_total", "request_seconds_count")
        hits, misses, answered = (gained.total(name, model=model) for name in names)
        lookups, unknown = (gained.by("table", name, model=model) for name in ("lookups_total", "unknown_ids_total"))
        return cls(
            unknown_ids={table: n / max(n, lookups.get(table, 0)) for table, n in unknown.items() if n > 0},
            hit_rate=hits / (hits + misses) if hits + misses > 0 else None,
            reads_per_request=gained.mean("reads_per_request", model=model) if answered > 0 else None,
            cpu_ms_per_request=1e3 * gained.total("cpu_seconds_total") / answered if answered > 0 else None,
        )


class Step(BaseModel):
    """One level of load."""

    rate: float | None  # Offered requests a second, in an open loop.
    concurrency: int | None  # Requests under way, in a closed loop.
    seconds: float
    succeeded: int
    unsent: int  # These requests were due, but the client was too far behind to send them.
    throughput: float  # Successes a second.
    latency_ms: dict[str, float | None]  # Latency counts successes only, each from the time at which it was due.
    errors: dict[str, int]
    error_examples: dict[str, str]
    server: ServerCost
    client_cpu_ms_per_request: float | None
    client_lag_p99_ms: float | None
    client_limit: str | None  # Why the client, and not the server, set these figures.
    trace_ended: bool

    @classmethod
    def of(cls, rate: float | None, concurrency: int | None, tallies: Sequence[Tally], server: ServerCost) -> "Step":
        latency, lag, statuses = Histogram(), Histogram(), Counter[str]()
        for tally in tallies:
            latency.counts += tally.latency.counts
            lag.counts += tally.lag.counts
            statuses += tally.statuses
        requests, seconds = statuses.total(), max(tally.seconds for tally in tallies)
        return cls(
            rate=rate,
            concurrency=concurrency,
            seconds=seconds,
            succeeded=statuses.pop("OK", 0),
            unsent=sum(tally.behind for tally in tallies),
            throughput=sum(tally.completed for tally in tallies) / seconds if seconds else 0,
            latency_ms={name: latency.quantile_ms(share) for name, share in QUANTILES.items()},
            errors=dict(statuses),
            error_examples={status: text for tally in tallies for status, text in tally.examples.items()},
            server=server,
            client_cpu_ms_per_request=1e3 * sum(t.cpu_seconds for t in tallies) / requests if requests else None,
            client_lag_p99_ms=lag.quantile_ms(0.99),
            client_limit=_client_limit(tallies, requests, lag.quantile_ms(0.99) or 0, latency.quantile_ms(0.99) or 0),
            trace_ended=any(tally.trace_ended for tally in tallies),
        )

    @property
    def load(self) -> str:
        return load_name(self.rate, self.concurrency)

    def within(self, p99_ms: float) -> bool:
        """Whether p99 kept to the bound, without errors."""
        p99 = self.latency_ms["p99"]
        return p99 is not None and p99 <= p99_ms and not self.errors


class Reading(BaseModel):
    """The server's hit rate since the reading before."""

    seconds: float  # From the start of the test.
    hit_rate: float
    warm_up: bool


class Report(BaseModel):
    format_version: Literal[1] = 1
    created: str
    target: str
    model: str
    version: int
    method: str
    traffic: Traffic
    trace: TraceSummary | None = None
    processes: int
    connections: int
    p99_bound_ms: float | None = None  # A search keeps p99 within this bound.
    best_rate: float | None = None  # This is the highest rate that the search found.
    steps: list[Step] = []
    timeline: list[Reading] = []
    notes: list[str] = []


def load_name(rate: float | None, concurrency: int | None) -> str:
    return f"{rate:,.{0 if rate >= 10 else 1}f}/s" if rate else f"{concurrency} in flight"


def _client_limit(tallies: Sequence[Tally], requests: int, lag_ms: float, p99_ms: float) -> str | None:
    behind = sum(tally.behind for tally in tallies)
    if behind > 0.01 * requests:
        return f"it never sent {behind / (behind + requests):.0%} of the requests that were due"
    if lag_ms > max(_HARMLESS_LAG_MS, p99_ms / 2):
        return f"it sent requests {lag_ms:.0f} ms late at p99, which counts as latency"
    busiest = max((tally.cpu_seconds / tally.seconds for tally in tallies if tally.seconds), default=0)
    return f"one of its processes used {busiest:.0%} of a core" if busiest > _BUSY_SHARE else None
