"""Small models, and ways to watch and hold a real server."""

import contextlib
import fcntl
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.protos import coldrow_v1_pb2 as pb
from coldrow.wire.inputs import gather_inputs
from coldrow.wire.messages import write_inputs

ROWS, DIM = 4000, 16
ROOT = Path(__file__).parents[2]


def rows_of(seed, rows=ROWS):
    return np.random.default_rng(seed).normal(size=(rows, DIM)).astype(np.float32)


def export_rows(path, rows=ROWS, storage="ssd", **seeds):
    """A version with an fp32 table for each keyword, whose row i is `rows_of(seed)[i]`."""
    tables = [coldrow.Table(name, rows_of(seed, rows), dtype="fp32", storage=storage) for name, seed in seeds.items()]
    return coldrow.export_tables(path, tables)


def singles(ids):
    """One bag for each id."""
    return np.asarray(ids, np.int64), np.ones(len(ids), np.int32)


def lookup_request(model, sparse):
    request = pb.LookupRequest(model=model)
    write_inputs(request, gather_inputs(None, sparse, None))
    return request


def lookup_unless_overloaded(client, ids):
    with contextlib.suppress(coldrow.ResourceExhaustedError):
        return client.lookup({"item": singles(ids)})


def table_file(version):
    return max(version.iterdir(), key=lambda path: path.stat().st_size)


def wipe_rows(file):
    """Leaves the header and the size, as a copy that was cut short may."""
    with file.open("r+b") as opened:
        opened.seek(4096)
        opened.write(bytes(file.stat().st_size - 4096))


def eventually(condition, patience=90, pause=0.01):
    """The bound only ends a test that has failed."""
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return result


def events(server, name, **fields):
    return [event for event in list(server.events) if event.items() >= (fields | {"event": name}).items()]


def metrics(server):
    with AdminClient(server.target) as admin:
        return admin.metrics()


def status_of(server, model):
    with AdminClient(server.target) as admin:
        return {status.name: status for status in admin.models()}[model]


def command(*arguments, **environment):
    line = [sys.executable, "-m", "coldrow", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | environment, timeout=180)


class Gate:
    """Holds a server's batches before their first read, so that a test decides what is in the queue."""

    BATCH_THREADS = 2  # Of a server with one dense thread.

    def __init__(self, folder):
        self._path = folder / "gate"
        self._path.touch()
        paths = [str(Path(__file__).with_name("gate")), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "BATCH_GATES": str(folder)}
        self.settings = {"environment": environment, "dense_threads": 1}

    def sparse_shut(self):
        """Gives a function that counts the batches that are held."""
        return self._locked(self._path)

    def dense_shut(self):
        """Holds batches inside their dense part instead."""
        return self._locked(self._path.with_name("dense-gate"))

    @contextlib.contextmanager
    def _locked(self, path):
        with path.open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield lambda: path.stat().st_size

    @contextlib.contextmanager
    def shut(self, server, model, sparse):
        """Fills every batch thread with a lookup. Gives a function that queues a call, and returns its future."""
        with coldrow.Client(server.target, model, retries=0) as client, ThreadPoolExecutor(64) as pool:

            def enqueue(call, *arguments, **keywords):
                depth = metrics(server).total("queue_depth")
                future = pool.submit(call, *arguments, **keywords)
                eventually(lambda: future.done() or metrics(server).total("queue_depth") > depth)
                return future

            plugs = []
            with self.sparse_shut() as held:
                for _ in range(self.BATCH_THREADS):
                    plugs.append(pool.submit(client.lookup, sparse))
                    eventually(lambda: held() == len(plugs))
                yield enqueue
            for plug in plugs:
                plug.result()
