"""A server in trouble or in change: overload, a swap, a restart, and several workers."""

import contextlib
import dataclasses
import functools
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from coldrow.clients.admin import AdminClient
from coldrow.clients.load.results import Step

from .driving import Contender, p99_of, serve, traffic_of, warm_up
from .measure import MedianRange, compared, interleaved, peak_resident_bytes
from .serving import largest_difference
from .workloads import Workload, workload_named

_SHORT_QUEUE_MS = 20
_FLOOD_SECONDS = 2  # The client cannot make so many requests as it goes, and holds only 128 MiB of them.


def overload(folder: Path, scale: float = 1.0, rounds: int = 5) -> dict[str, Any]:
    """Useful requests a second, and memory, when five times the peak is offered.

    Offering that much takes the client most of a core, so the client runs once on the server's cores and once apart.
    Apart, one more server has a short queue, which bounds the latency of what it answers.
    """
    workload, cores = workload_named("rank", scale), sorted(os.sched_getaffinity(0))
    half, usual = max(1, len(cores) // 2), {"usual queue": dict[str, Any]()}
    short = {"short queue": {"max_queue_ms": _SHORT_QUEUE_MS}}
    return {
        "cores apart": _overload(workload, folder, rounds, cores[:half], cores[-half:], usual | short),
        "cores shared": _overload(workload, folder, rounds, cores, cores, usual),
    }


def _overload(
    workload: Workload, folder: Path, rounds: int, servers: list[int], clients: list[int], settings: dict[str, Any]
) -> dict[str, Any]:
    """The peak is the first server's, as a short queue would refuse some of a closed loop's requests too."""
    with contextlib.ExitStack() as stack:
        path, loads = workload.export(folder), {}
        stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        for name, given in settings.items():
            os.sched_setaffinity(0, servers)  # New processes and threads inherit it.
            server = stack.enter_context(serve(workload, path, **given))
            os.sched_setaffinity(0, clients)
            loads[name] = stack.enter_context(Contender.of(server, workload))
            warm_up(server, workload)
        saturate = next(iter(loads.values())).saturate
        steps: dict[str, list[Step]] = {name: [] for name in loads}
        peaks: dict[str, list[float]] = {name: [] for name in loads}

        def overloaded(name: str) -> float:
            peaks[name].append(saturate())  # Just before, as the machine's speed drifts.
            steps[name].append(loads[name].at_rate(5 * peaks[name][-1], min(2, _FLOOD_SECONDS / workload.step_seconds)))
            return steps[name][-1].throughput

        rates = interleaved({name: functools.partial(overloaded, name) for name in loads}, rounds)
        return {
            name: compared({"overloaded": rates[name], "peak": peaks[name]}, ours="overloaded")
            | {
                "offered": MedianRange.of([(s.succeeded + sum(s.errors.values())) / s.seconds for s in steps[name]]),
                "statuses": sorted({status for step in steps[name] for status in step.errors}),
                "p99 ms": p99_of(steps[name]),
                "the client's lag, p99 ms": MedianRange.of([step.client_lag_p99_ms or 0 for step in steps[name]]),
                "peak resident MiB": peak_resident_bytes(load.pid) / 2**20,
            }
            for name, load in loads.items()
        }


def swap(folder: Path, scale: float = 1.0, rounds: int = 5) -> dict[str, Any]:
    """p99 of `rank` at half its top rate, in windows before and during a swap in which every table changes."""
    workload = workload_named("rank", scale)
    old, new = (dataclasses.replace(workload, seed=seed).export(folder) / "1" for seed in (0, 1))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        model = Path(scratch) / "model"
        shutil.copytree(old, model / "1", copy_function=os.link)
        with (
            serve(workload, model, poll_seconds=0) as server,
            Contender.of(server, workload) as load,
            AdminClient(server.target, timeout=3600) as admin,
            ThreadPoolExecutor(1) as background,
        ):
            warm_up(server, workload)
            rate = load.saturate() / 2
            steady = [load.at_rate(rate) for _ in range(rounds)]
            shutil.copytree(new, model / "2", copy_function=os.link)
            started, loading = time.monotonic(), background.submit(admin.load, "model")
            switched = background.submit(time.monotonic)
            during = [load.at_rate(rate)]
            while not loading.done():
                during.append(load.at_rate(rate))
            after = [load.at_rate(rate) for _ in range(rounds)]  # The rest of the hot set is read now.
            version = admin.metadata().version
    shutil.rmtree(new.parent)
    phases = {"steady": steady, "before the switch": during, "after the switch": after}
    return {
        "rate": rate,
        "seconds to the switch": switched.result() - started,
        "version served": version,
        "failed requests": sum(sum(step.errors.values()) for steps in phases.values() for step in steps),
        "p99 ms": {name: p99_of(steps) for name, steps in phases.items()},
        "hit rate": {
            name: MedianRange.of([step.server.hit_rate or 0 for step in steps]) for name, steps in phases.items()
        },
    }


def restart(folder: Path, scale: float = 1.0) -> dict[str, Any]:
    """The hit rate before a restart, and in the first second after the server reports ready."""
    workload, results = workload_named("rank", scale), {}
    path = workload.export(folder)
    with tempfile.TemporaryDirectory(dir=folder) as state:
        for name in ("before", "after"):
            started = time.monotonic()
            with serve(workload, path, state_dir=state) as server:
                results[f"ready s {name}"] = time.monotonic() - started
                if name == "before":
                    warm_up(server, workload)
                with Contender.of(server, workload) as load:
                    load.saturate(share=0.25)
                    results[f"hit rate {name}"] = load.summary()["hit rate"]
    return results


def workers(folder: Path, scale: float = 1.0, rounds: int = 3) -> dict[str, Any]:
    """`single` on one process and on two, with the same cache size."""
    workload = workload_named("single", scale)
    path = workload.export(folder)
    with serve(workload, path) as one, serve(workload, path, workers=2) as two:
        servers = {"2 workers": two, "1 worker": one}
        for server in servers.values():
            warm_up(server, workload)
        with (
            Contender.of(two, workload, connections=16) as first,
            Contender.of(one, workload, connections=16) as second,
        ):
            loads = dict(zip(servers, (first, second), strict=True))
            speeds = interleaved({name: load.saturate for name, load in loads.items()}, rounds)
        results = {"saturated": compared(speeds, ours="2 workers")}
        results["largest difference"] = largest_difference(two, one.target, traffic_of(workload))
        for name, server in servers.items():
            with AdminClient(server.target) as admin:
                metrics = admin.metrics()
            results[name] = loads[name].summary() | {
                "cache MiB": metrics.total("cache_used_bytes") / 2**20,
                "memory MiB": metrics.total("memory_bytes") / 2**20,
            }
    return results
