"""The time from a batch's acknowledgement by a shared log until every replica shows it."""

import contextlib
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import coldrow
from coldrow.process import ServerProcess
from tests.support.brokers import NATS_SERVER, NO_NATS, NatsServer

_DIM = 64
_BATCH_ROWS = 500
_SECONDS_APART = 0.1


def visible(folder: Path, scale: float = 1.0, replicas: int = 3) -> dict[str, Any]:
    """A trainer publishes 5,000 rows a second straight to a nats-server, so that no replica has a batch sooner.

    Each time includes the lookup that shows the batch, and the same lookup is also timed alone.
    """
    if not NATS_SERVER:
        return {"skipped": NO_NATS}
    random, rows, batches = np.random.default_rng(0), max(1000, int(1e6 * scale)), max(10, int(1000 * scale))
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        table = coldrow.Table("item", np.zeros((rows, _DIM), np.float32), dtype="fp32", storage="ssd")
        model = coldrow.export_tables(scratch / "items", [table]).parent
        url = stack.enter_context(contextlib.closing(NatsServer(scratch))).create("updates")
        settings = {"update_log": url, "cache_size": "64MiB", "wait": False}
        servers = [
            stack.enter_context(ServerProcess(model, state_dir=scratch / f"state-{number}", **settings))
            for number in range(replicas)
        ]
        clients = [stack.enter_context(coldrow.Client(server.wait().target)) for server in servers]
        publisher, pool = stack.enter_context(coldrow.Publisher(url, model)), stack.enter_context(ThreadPoolExecutor())

        def read_on_all(row_id: int, row: np.ndarray, sequence: int) -> float:
            sparse, started = {"item": ([row_id], [1])}, time.perf_counter()
            answers = list(pool.map(lambda client: client.lookup(sparse, min_update_sequence=sequence), clients))
            seconds = time.perf_counter() - started
            assert all(np.array_equal(answer["item"][0], row) for answer in answers)
            return seconds

        times: dict[str, list[float]] = {"acknowledged": [], "visible on all": [], "a lookup alone": []}
        for _ in range(batches):
            ids = random.choice(rows, _BATCH_ROWS, replace=False)
            values, started = random.standard_normal((_BATCH_ROWS, _DIM), np.float32), time.perf_counter()
            sequence = publisher.update({"item": (ids, values)})
            times["acknowledged"].append(time.perf_counter() - started)
            for name in ("visible on all", "a lookup alone"):
                times[name].append(read_on_all(ids[-1], values[-1], sequence))
            time.sleep(max(0, started + _SECONDS_APART - time.perf_counter()))
    figures = {f"{name} ms": {f"p{p}": float(np.percentile(s, p)) * 1e3 for p in (50, 99)} for name, s in times.items()}
    return {"replicas": replicas, "batches": batches, **figures, "target for the p99 of visible on all, ms": 100}
