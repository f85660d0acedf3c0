"""A server with the default limits, and models on which each limit is the first that a request meets."""

import contextlib
import shutil

import numpy as np

import coldrow
from coldrow.process import ServerProcess
from tests.fuzz.corpus import CORPUS

ROWS = 1_000_000


@contextlib.contextmanager
def serving(folder):
    """Row i of `narrow` is [i % 8]. The rows of `wide` are ones. `weighted` has a catalog."""
    narrow = (np.arange(ROWS, dtype=np.float32) % 8)[:, None]
    coldrow.export_tables(folder / "models/narrow", [coldrow.Table("f", narrow, dtype="fp32")])
    for _ in range(4):
        wide = coldrow.Table("f", np.ones((2, 16384), np.float32), dtype="fp32", storage="cpu")
        coldrow.export_tables(folder / "models/wide", [wide])
    shutil.copytree(CORPUS / "weighted", folder / "models/weighted")
    # The request memory is the default of a host with 16 GiB.
    settings = {"state_dir": folder / "state", "http_port": 0, "cache_size": "64MiB", "request_memory": "8GiB"}
    with ServerProcess(folder / "models", **settings) as server:
        yield server


def client_of(server, model):
    return coldrow.Client(server.target, model, retries=0, timeout=300)


def weighted_bags(samples, length):
    return np.ones(samples * length, np.int64), np.full(samples, length), np.ones(samples * length, np.float32)


def weighted_items(ids, tags=3):
    return coldrow.Catalog(ids, {"tags": weighted_bags(len(ids), tags), "words": weighted_bags(len(ids), 0)})
