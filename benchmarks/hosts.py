"""The cost of the hop: a front and two shard servers against one server, all on this host's cores."""

import contextlib
import functools
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import coldrow
from coldrow.process import ServerProcess

from .driving import Contender, serve, traffic_of
from .measure import compared, cpu_seconds, interleaved
from .serving import largest_difference
from .workloads import CACHE_SHARE, Workload, workload_named

_SHARDS = 2
_UPDATED_ROWS = 256


def hop(folder: Path, scale: float = 1.0, rounds: int = 5) -> dict[str, Any]:
    """The shard servers divide the one server's cache between them."""
    workloads = [workload_named(name, scale) for name in ("single", "rank")]
    path = workloads[0].export(folder)
    with contextlib.ExitStack() as stack:
        states = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        ports = [stack.enter_context(_reserved()).getsockname()[1] for _ in range(_SHARDS)]
        listing = ";".join(f"127.0.0.1:{port}" for port in ports)

        def start(share: float = 1, **settings: Any) -> ServerProcess:
            return stack.enter_context(serve(workloads[0], path, share * CACHE_SHARE, wait=False, **settings))

        shards = [
            start(1 / _SHARDS, shard_servers=listing, shard=n, replica=0, port=port, state_dir=states / str(n))
            for n, port in enumerate(ports)
        ]
        setups = {"sharded": [start(shard_servers=listing), *shards], "one server": [start(state_dir=states / "one")]}
        front, *_, alone = [server.wait() for servers in setups.values() for server in servers]
        results: dict[str, Any] = {
            "largest difference": largest_difference(front, alone.target, traffic_of(workloads[1]))
        }
        results |= {workload.name: _race(setups, workload, rounds) for workload in workloads}
        updates = {name: functools.partial(_update_ms, servers[0], workloads[0]) for name, servers in setups.items()}
        return results | {f"ms an update of {_UPDATED_ROWS} rows": compared(interleaved(updates, rounds), "sharded")}


def _race(setups: dict[str, list[ServerProcess]], workload: Workload, rounds: int) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        loads = {name: stack.enter_context(Contender.of(servers[0], workload)) for name, servers in setups.items()}
        cpu_ms: dict[str, list[float]] = {name: [] for name in setups}
        fronts_share = []

        def saturate(name: str) -> float:
            before = [cpu_seconds(server.process.pid) for server in setups[name]]
            rate = loads[name].saturate(0.5)
            used = np.subtract([cpu_seconds(server.process.pid) for server in setups[name]], before)
            cpu_ms[name].append(1e3 * float(used.sum()) / loads[name].saturated[-1].succeeded)
            fronts_share.extend([used[0] / used.sum()] if len(used) > 1 else [])
            return rate

        def alone_ms(name: str) -> float:
            return loads[name].measure(concurrency=1, seconds=workload.step_seconds / 4).latency_ms["p50"] or 0

        for load in loads.values():
            load.saturate()
        rates = interleaved({name: functools.partial(saturate, name) for name in setups}, rounds)
        latencies = interleaved({name: functools.partial(alone_ms, name) for name in setups}, rounds)
    return {
        "p50 ms, one request at a time": compared(latencies, "sharded"),
        "requests a second, saturated": compared(rates, "sharded"),
        "CPU ms a request, all servers": compared(cpu_ms, "sharded"),
        "the front's share of that": float(np.median(fronts_share)),
    }


def _update_ms(server: ServerProcess, workload: Workload) -> float:
    random, times = np.random.default_rng(), []
    tables = workload.ssd_tables[:4]
    rows = random.normal(0, 0.05, (_UPDATED_ROWS // len(tables), workload.dim)).astype(np.float32)
    with coldrow.Client(server.target) as client:
        for _ in range(30):
            batch = {name: (random.integers(workload.rows[name], size=len(rows)), rows) for name in tables}
            started = time.perf_counter()
            client.update(batch)
            times.append(time.perf_counter() - started)
    return 1e3 * float(np.median(times))


def _reserved() -> socket.socket:
    """A free port, which a server can bind too."""
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    return reserved
