"""Starting, warming and loading a server for a workload."""

import itertools
import time
from pathlib import Path
from typing import Any

import grpc

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.clients.load.results import Step
from coldrow.clients.load.runner import LoadRunner
from coldrow.clients.load.search import bisect_rate
from coldrow.clients.load.traffic import Requests, Traffic
from coldrow.process import ServerProcess
from coldrow.protos import coldrow_v1_pb2 as pb

from .workloads import CACHE_SHARE, ZIPF_EXPONENT, Workload

P99_BOUND_MS = 60
_WARM_UP_IDS_A_CACHED_ROW = 20
_MOST_WARM_UP_SECONDS = 90


def step_seconds(workload: Workload) -> float:
    return 4 if workload.scale == 1 else 0.15


def traffic_of(workload: Workload, zipf: float = ZIPF_EXPONENT) -> Traffic:
    """With a new seed each time, so that no request is ever sent twice."""
    return Traffic(batch=workload.samples, zipf=zipf, bag_lengths=workload.lengths)


def serve(workload: Workload, path: Path, cache_share: float = CACHE_SHARE, **settings: Any) -> ServerProcess:
    return ServerProcess(path, cache_size=int(workload.ssd_bytes * cache_share), **settings)


def metadata_of(server: ServerProcess) -> pb.ModelMetadata:
    with coldrow.Client(server.target) as client:
        return client.metadata()


def warm_up(server: ServerProcess, workload: Workload, zipf: float = ZIPF_EXPONENT) -> None:
    """Brings the cache to its steady state with lookups of the workload's ids, which skip the dense part."""
    metadata = metadata_of(server)
    features = [feature for feature in metadata.features if feature.name in workload.ssd_tables]
    lookups = pb.ModelMetadata(features=features, tables=metadata.tables, embeddings=metadata.embeddings)
    repeats = 8192 // sum(workload.lengths[name] for name in workload.ssd_tables)
    lengths = {name: workload.lengths[name] * repeats for name in workload.ssd_tables}
    requests = iter(Requests(lookups, Traffic(zipf=zipf, bag_lengths=lengths)))

    deadline = time.monotonic() + _MOST_WARM_UP_SECONDS
    with grpc.insecure_channel(server.target) as channel, AdminClient(server.target) as admin:
        look_up = channel.unary_unary("/coldrow.v1.Inference/Lookup")
        while time.monotonic() < deadline:
            for call in [look_up.future(request) for request in itertools.islice(requests, 32)]:
                call.result()
            metrics = admin.metrics()
            if metrics.total("lookups_total") >= _WARM_UP_IDS_A_CACHED_ROW * metrics.total("cache_rows"):
                return


def runner_for(target: str, workload: Workload, zipf: float = ZIPF_EXPONENT, **options: Any) -> LoadRunner:
    return LoadRunner({"target": target}, traffic_of(workload, zipf), **options)


def saturated(runner: LoadRunner, workload: Workload, seconds: float | None = None) -> Step:
    seconds = seconds or step_seconds(workload)
    return runner.measure(concurrency=64 if workload.samples == 1 else 16, seconds=seconds, warm_up=seconds / 8)


def at_rate(runner: LoadRunner, workload: Workload, rate: float) -> Step:
    return runner.measure(rate=rate, seconds=step_seconds(workload), warm_up=step_seconds(workload) / 8)


def highest_rate(runner: LoadRunner, workload: Workload, guess: float) -> Step | None:
    """The highest Poisson rate that keeps p99 within the bound without errors, to within 5%."""
    steps = 7 if workload.scale == 1 else 1
    return bisect_rate(lambda rate: at_rate(runner, workload, rate), P99_BOUND_MS, guess, steps=steps)
