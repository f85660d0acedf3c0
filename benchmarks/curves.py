"""`rank` against the size of the cache and the skew of the ids, each point interleaved with TorchRec in DRAM."""

from pathlib import Path
from typing import Any

import numpy as np

import coldrow
from coldrow.process import ServerProcess

from .baseline import started_baseline
from .driving import Contender, metadata_of, serve, traffic_of, warm_up
from .measure import compared, interleaved
from .serving import baseline_settings, largest_difference
from .workloads import CACHE_SHARE, ZIPF_EXPONENT, Workload, workload_named

CACHE_SHARES = (0.01, CACHE_SHARE, 0.2, 1.0)
EXPONENTS = (1.2, ZIPF_EXPONENT, 0.9, 0.6, 0.0)
# Latency is taken at this share of the baseline's saturated rate on the usual traffic, at every point.
_LOAD = 0.3
_SWEEP_IDS = 1 << 16
_SHARE_FOR_ALL_ROWS = 1.7
_WARM_UP_SECONDS = 30


def curves(
    folder: Path, scale: float = 1.0, rounds: int = 3, shares: Any = CACHE_SHARES, exponents: Any = EXPONENTS
) -> dict[str, Any]:
    workload = workload_named("rank", scale)
    path = workload.export(folder)
    with serve(workload, path) as usual, started_baseline(workload, metadata_of(usual)) as baseline:
        settings = baseline_settings(baseline, workload)
        target, rate = baseline.targets[max(settings, key=settings.__getitem__)], _LOAD * max(settings.values())

        def point(server: ServerProcess, zipf: float) -> dict[str, Any]:
            result = {"warm-up": warm_up(server, workload, zipf, _WARM_UP_SECONDS)}
            result |= {"largest difference": largest_difference(server, target, traffic_of(workload))}
            with (
                Contender.of(server, workload, zipf) as ours,
                Contender(target, baseline.pid, workload, zipf) as theirs,
            ):
                return result | _measure({"coldrow": ours, "TorchRec": theirs}, rate, rounds)

        by_skew = {f"{zipf:g}": point(usual, zipf) for zipf in exponents}
        by_cache = {}
        for share in shares:
            if share == CACHE_SHARE and ZIPF_EXPONENT in exponents:
                by_cache[f"{100 * share:g}"] = by_skew[f"{ZIPF_EXPONENT:g}"]
                continue
            # The last point holds every row, so it gets room for their bookkeeping too.
            with serve(workload, path, share if share < 1 else _SHARE_FOR_ALL_ROWS) as server:
                if share >= 1:
                    _sweep(server, workload)
                by_cache[f"{100 * share:g}"] = point(server, ZIPF_EXPONENT)
    return {"rate for latency": rate, "by cache %": by_cache, "by Zipf exponent": by_skew}


def _measure(contenders: dict[str, Contender], rate: float, rounds: int) -> dict[str, Any]:
    speeds = interleaved(
        {name: lambda contender=contender: contender.saturate(0.5) for name, contender in contenders.items()}, rounds
    )
    results: dict[str, Any] = {"saturated": compared(speeds)}
    for name, contender in contenders.items():
        step = contender.at_rate(rate)
        latency = {f"{quantile} ms": step.latency_ms[quantile] for quantile in ("p50", "p99")}
        results[name] = contender.summary() | latency | {"failed requests": sum(step.errors.values())}
    return results


def _sweep(server: ServerProcess, workload: Workload) -> None:
    """Reads every row once. Traffic alone would take hours to fill so large a cache."""
    with coldrow.Client(server.target) as client:
        for name in workload.ssd_tables:
            for first in range(0, workload.rows[name], _SWEEP_IDS):
                ids = np.arange(first, min(first + _SWEEP_IDS, workload.rows[name]))
                client.lookup({name: (ids, [len(ids)])})
