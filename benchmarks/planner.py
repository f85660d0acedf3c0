"""The planner's estimates against what a server then does."""

import contextlib
import dataclasses
import functools
import lzma
import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.clients.load.runner import LoadRunner
from coldrow.process import ServerProcess
from coldrow.workload.ids import IdSampler
from coldrow.workload.traffic import Traffic

from .driving import Contender, warm_up
from .measure import MedianRange, family, family_memory
from .updates import Batches, at_a_steady_rate
from .workloads import CACHE_SHARE, ZIPF_EXPONENT, RandomRows, workload_named

_MIB = 1 << 20
_FILL_STEPS = 100
_TRACE_BATCH = 256


def memory(folder: Path, scale: float = 1.0, names: Sequence[str] = ()) -> dict[str, Any]:
    """Each model is served with `--memory` and saturated, with uniform ids until its cache is full."""
    rank, dcn = workload_named("rank", scale), workload_named("dcn", scale)

    def exported(name: str, rows: int, dim: int, count: int = 1, virtual: bool = False, **options: Any) -> Path:
        rows, path = int(rows * scale), folder / f"{name}-{scale:g}"
        options |= {"ids": np.arange(rows)} if virtual else {}
        if not path.exists():
            coldrow.export_tables(
                path, [coldrow.Table(f"t{n}", RandomRows(rows, dim, n), **options) for n in range(count)]
            )
        return path

    small_index = {} if scale == 1 else {"update_index_size": "1MiB"}
    cases = {
        "DLRM": lambda: _peak(rank.export(folder), 600, Traffic(64), scale),
        "DCNv2": lambda: _peak(dcn.export(folder), 1300, Traffic(8, bag_lengths=dcn.lengths), scale),
        "in DRAM": lambda: _peak(exported("resident", 10**6, 64, 3, dtype="fp16"), 1300, Traffic(64), scale),
        "sequences, two workers": lambda: _peak(
            exported("sequences", 8 * 10**6, 32, pooling="none"),
            1000,
            Traffic(16, bag_lengths={"": 50}),
            scale,
            workers=2,
        ),
        "virtual, under updates": lambda: _peak(
            exported("keyed", 10**7, 32, virtual=True),
            1200,
            Traffic(64, bag_lengths={"": 20}),
            scale,
            True,
            **small_index,
        ),
    }
    return {name: run() for name, run in cases.items() if name in (names or cases)}


def _peak(
    path: Path, mib: int, traffic: Traffic, scale: float, updates: bool = False, **settings: Any
) -> dict[str, Any]:
    plan = coldrow.plan(
        path, mib * _MIB, updates=updates, batch=traffic.batch, bag_length=traffic.bag_lengths, **settings
    )
    readings, random = [], np.random.default_rng(0)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=path.parent)))
        plan.save(scratch / "plan.json")
        settings |= {"plan": scratch / "plan.json", "state_dir": scratch / "state" if updates else None}
        server = stack.enter_context(ServerProcess(path, **settings))
        stack.enter_context(at_a_steady_rate(lambda: readings.append(family_memory(server.process.pid)), 0.5))
        admin = stack.enter_context(AdminClient(server.target))
        uniform = Traffic(traffic.batch, 0, traffic.bag_lengths)
        load = stack.enter_context(LoadRunner({"target": server.target}, uniform, connections=16))
        step = functools.partial(load.measure, concurrency=32, seconds=3 if scale == 1 else 0.3)
        for _ in range(_FILL_STEPS if scale == 1 else 1):
            step()
            metrics = admin.metrics()
            if metrics.total("cache_used_bytes") >= 0.97 * metrics.total("cache_size_bytes") or not metrics.total(
                "cache_rows"
            ):
                break
        if updates:
            with at_a_steady_rate(functools.partial(_update, admin, random), 0.1):
                while sum(event["event"] == "serving version" for event in list(server.events)) < 2:
                    step()
                step()
    peak = max(readings)
    assert peak <= mib * _MIB, f"The server took {peak / _MIB:.0f} MiB of {mib}."
    estimate = plan.estimate.peak_bytes
    return {
        "budget MiB": mib,
        "estimate MiB": estimate / _MIB,
        "peak MiB": peak / _MIB,
        "estimate / peak": estimate / peak,
    }


def _update(client: coldrow.Client, random: np.random.Generator) -> None:
    with contextlib.suppress(coldrow.UnavailableError):  # They come faster than a saturated server compacts.
        client.update({"t0": (random.integers(2 * 10**7, size=5000), random.random((5000, 32), np.float32))})


def budget(folder: Path, scale: float = 1.0) -> dict[str, Any]:
    """`rank` in a tight `--memory`, with a full cache, under updates and overload, while every table is swapped."""
    workload, mib, readings = workload_named("rank", scale), 720, []
    versions = [dataclasses.replace(workload, seed=seed).export(folder) / "1" for seed in (0, 1)]
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        shutil.copytree(versions[0], scratch / "m/1", copy_function=os.link)
        settings = {"state_dir": scratch / "state", "update_index_size": "16MiB", "check_bytes": "64MiB"}
        server = stack.enter_context(ServerProcess(scratch / "m", memory=mib * _MIB, poll_seconds=0, **settings))
        stack.enter_context(at_a_steady_rate(lambda: readings.append(family_memory(server.process.pid)), 0.5))
        admin, batches = stack.enter_context(AdminClient(server.target, timeout=3600)), Batches(workload)
        stack.enter_context(at_a_steady_rate(lambda: admin.update(batches.make(50)), 0.1))
        load, background = stack.enter_context(Contender.of(server, workload, 0)), ThreadPoolExecutor(1)
        for number in (2, 3):
            while (metrics := admin.metrics()).total("cache_used_bytes") < 0.97 * metrics.total("cache_size_bytes"):
                load.measure(concurrency=400, seconds=workload.step_seconds)
            shutil.copytree(versions[(number + 1) % 2], scratch / f"m/{number}", copy_function=os.link)
            swap = background.submit(admin.load, "m")
            while not swap.done():
                load.measure(concurrency=4, seconds=workload.step_seconds)
            assert swap.result().serving_version == number
    assert max(readings) <= mib * _MIB
    return {"budget MiB": mib, "peak MiB": max(readings) / _MIB, "seconds": len(readings) / 2}


def hit_rates(folder: Path, scale: float = 1.0, traces: Sequence[str] = ()) -> dict[str, Any]:
    """The server is sent the whole trace, and its second half counts. Each trace is `PATH:TYPE`, as in `hit-rates`."""
    rows, results = int(2e6 * scale), {}
    zipf = IdSampler([rows], ZIPF_EXPONENT).draw(np.zeros(int(4e6 * scale), np.int64), np.random.default_rng(0))
    cases = {"zipf": (zipf, coldrow.Table("t", RandomRows(rows, 64)))}
    for trace in traces:
        path, _, dtype = trace.rpartition(":")
        ids = np.frombuffer(lzma.decompress(Path(path).read_bytes()), dtype).astype(np.int64)
        cases[Path(path).name] = (ids, coldrow.Table("t", RandomRows(len(keys := np.unique(ids)), 64), ids=keys))
    for name, (ids, table) in cases.items():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            path = coldrow.export_tables(Path(scratch) / "model", [table])
            ids.tofile(file := Path(scratch) / "trace")
            for share in (0.01, CACHE_SHARE, 0.25) if scale == 1 else (CACHE_SHARE,):
                size = int(share * table.weights.shape[0] * 100)
                plan = functools.partial(coldrow.plan, path, cache_size=size, storage={"t": "ssd"}, batch=_TRACE_BATCH)
                expected = plan(trace=file, trace_format="int64le").estimate.expected
                results[f"{name}, {share:.0%} of the rows"] = {
                    "server %": 100 * _served_hit_rate(path, size, ids),
                    "from the trace %": 100 * expected.hit_rate,
                    "without one %": 100 * plan().estimate.expected.hit_rate if name == "zipf" and scale == 1 else None,
                    "called too short": not expected.sure,
                }
    return results


def _served_hit_rate(path: Path, cache_size: int, ids: np.ndarray) -> float:
    with ServerProcess(path, cache_size=cache_size) as server, AdminClient(server.target) as client:
        for half in np.array_split(ids, 2):
            before = client.metrics()
            for first in range(0, len(half), _TRACE_BATCH):
                client.lookup({"t": (part := half[first : first + _TRACE_BATCH], [len(part)])})
        gained = client.metrics().since(before)
    return gained.total("cache_hits_total") / gained.total("lookups_total")


def speed(
    folder: Path, scale: float = 1.0, rounds: int = 3, names: Sequence[str] = ("rank", "multihot")
) -> dict[str, Any]:
    """Compares the estimated speed with a saturated server's.

    A plan assumes that the server has its cores to itself, so the server is tried on one core as well as on all.
    """
    results, cores = {}, sorted(os.sched_getaffinity(0))
    for workload in (workload_named(name, scale) for name in names):
        path, cache_size = workload.export(folder), int(workload.ssd_bytes * CACHE_SHARE)
        storage = {name: "ssd" if name in workload.ssd_tables else "cpu" for name in workload.rows}
        traffic = {"batch": workload.samples, "bag_length": workload.lengths}
        ways = {
            "one core, the client on another": (cores[:1], cores[1:] or cores),
            "all cores, with the client": (cores, cores),
        }
        for way, (server_cores, others) in ways.items() if scale == 1 else list(ways.items())[1:]:
            with ServerProcess(path, cache_size=cache_size, dense_threads=len(server_cores)) as server:
                warm_up(server, workload, seconds=5 * workload.step_seconds)
                ratios, measured = [], []
                with Contender.of(server, workload) as load:
                    for _ in range(rounds):
                        plan = coldrow.plan(
                            path, cache_size=cache_size, storage=storage, cores=len(server_cores), **traffic
                        )
                        _pin(os.getpid(), others)
                        _pin(server.process.pid, server_cores)
                        measured.append(load.saturate())
                        _pin(os.getpid(), cores)
                        ratios.append(plan.estimate.expected.requests_a_second / measured[-1])
                    results[f"{workload.name}, {way}"] = {
                        "measured": MedianRange.of(measured),
                        "estimate / measured": MedianRange.of(ratios),
                        "the client's CPU ms": load.summary()["client CPU ms a request"],
                        "limit": plan.estimate.expected.limit,
                        "reads a request": [plan.estimate.expected.reads_a_request, load.summary()["reads a request"]],
                        "CPU ms": [plan.estimate.speed.cpu_ms_a_request, load.summary()["server CPU ms a request"]],
                    }
    return results


def _pin(pid: int, cores: list[int]) -> None:
    for thread in (thread for process in family(pid) for thread in process.threads()):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
