"""End to end, over gRPC: coldrow with a 5% cache against two peers that have every table in DRAM."""

import contextlib
import dataclasses
import functools
import itertools
import shutil
import statistics
import time
from collections.abc import Iterator, Sequence
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import grpc
import numpy as np

import coldrow
from coldrow.clients.load.http_sender import body_of
from coldrow.process import ServerProcess
from coldrow.protos import coldrow_v1_pb2_grpc as stubs
from coldrow.wire.kserve_rest import JSON_LENGTH_HEADER
from coldrow.wire.messages import read_tensor
from coldrow.workload.rankings import requests_for
from coldrow.workload.traffic import Requests, Traffic

from . import onnx_peer, real_ids
from .baseline import Baseline, predictors, started_peers
from .driving import Contender, metadata_of, serve, traffic_of, warm_up
from .measure import compared, fio_reads_per_second, interleaved, largest_table_file, peak_resident_bytes
from .workloads import Paced, Workload, workload_named

TOLERANCE = 1e-5
_CHECKED_REQUESTS = 50
_FULL_WARM_UP_SECONDS = 200


def against_baseline(name: str, folder: Path, scale: float = 1.0, rounds: int = 3) -> dict[str, Any]:
    """With a lower precision, the peers have it too, and coldrow in float32 is one more of them."""
    workload = workload_named(name, scale)
    with contextlib.ExitStack() as stack:
        server = exact = stack.enter_context(serve(workload, workload.export(folder)))
        peers = stack.enter_context(_tuned_peers(workload, server, results := dict[str, Any]()))
        results["warm-up"] = warm_up(server, workload)
        if workload.dense_dtype != "fp32":
            as_it_was = dataclasses.replace(workload, dense_dtype="fp32").export(folder)
            exact = stack.enter_context(serve(workload, as_it_was))
            warm_up(exact, workload)
            targets = {"coldrow": server.target} | {peer: target for peer, (target, _) in peers.items()}
            results["change in the scores"] = _changes(exact, targets, traffic_of(workload))
            peers["coldrow in fp32"] = exact.target, exact.process.pid
        else:
            differences = [largest_difference(server, target, traffic_of(workload)) for target, _ in peers.values()]
            results["largest difference"] = max(differences)
        ours = stack.enter_context(Contender.of(server, workload))
        theirs = {peer: stack.enter_context(Contender(*address, workload)) for peer, address in peers.items()}
        results |= race({"coldrow": ours} | theirs, rounds)
        if name == "multihot":
            results["disk"] = _against_the_disk(ours, largest_table_file(workload.path_in(folder)), scale, rounds)
        return results


def on_real_ids(folder: Path, scale: float = 1.0, traces: Sequence[str] = (), rounds: int = 3) -> dict[str, Any]:
    """`rank`, with the ids of its SSD tables from public logs."""
    workload = workload_named("rank", scale)
    results: dict[str, Any] = {"logs": {}}
    with serve(workload, workload.export(folder)) as server, _tuned_peers(workload, server, results) as peers:
        warm_up(server, workload)  # The cache is then full of rows that the log does not want.
        for name, log in real_ids.logs(traces, scale):
            with contextlib.ExitStack() as stack:
                real_ids.write_trace(file := folder / f"rank-{name}.parquet", workload, log)
                stack.callback(file.unlink)
                traffic = dataclasses.replace(traffic_of(workload), trace=file)
                difference = max(largest_difference(server, target, traffic) for target, _ in peers.values())
                loads = {
                    peer: stack.enter_context(Contender(*address, workload, traffic=traffic))
                    for peer, address in {"coldrow": (server.target, server.process.pid), **peers}.items()
                }
                figures = {"largest difference": difference, "hit rates of the warm-up": loads["coldrow"].settle()}
                results["logs"][name] = figures | race(loads, rounds)
    return results


@contextlib.contextmanager
def _tuned_peers(
    workload: Workload, server: ServerProcess, results: dict[str, Any]
) -> Iterator[dict[str, tuple[str, int]]]:
    """Gives each peer's address with its fastest settings, and its process. `results` gets the settings' speeds."""
    makers = {"TorchRec": predictors, onnx_peer.NAME: onnx_peer.services}
    bound = {name: functools.partial(make, workload) for name, make in makers.items()}
    with started_peers(bound, metadata_of(server), workload.scale) as peers:
        results["peers' settings"] = speeds = {name: baseline_settings(peer, workload) for name, peer in peers.items()}
        yield {name: (p.targets[max(speeds[name], key=speeds[name].__getitem__)], p.pid) for name, p in peers.items()}


def _changes(exact: ServerProcess, targets: dict[str, str], traffic: Traffic) -> dict[str, float]:
    """The root mean square of each server's difference from float32, as a share of the scores' standard deviation."""
    expected, *others = _scores(exact, [exact.target, *targets.values()], traffic, _CHECKED_REQUESTS)
    changes = [float(np.sqrt(np.mean((scores - expected) ** 2)) / expected.std()) for scores in others]
    if not changes[0] < 1:  # A peer's own quantizer may do worse on random weights, which the report then shows.
        raise AssertionError(f"coldrow's scores have nothing to do with the model's: {changes}")
    return dict(zip(targets, changes, strict=True))


def full(folder: Path, scale: float = 1.0, rounds: int = 3) -> dict[str, Any]:
    """Tables that are larger than memory, against coldrow itself on `dcn`, whose tables are a tenth."""
    large, small = workload_named("full", scale), workload_named("dcn", scale)
    small_path, needed, free = small.export(folder), 1.1 * large.ssd_bytes, shutil.disk_usage(folder).free
    if not large.path_in(folder).exists() and free < needed:
        return {"skipped": f"It needs {needed / 1e9:.0f} GB in {folder}, which has {free / 1e9:.0f} GB free."}
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, large.path_in(folder), ignore_errors=True)
        path = large.export(folder)
        started = time.monotonic()
        server = stack.enter_context(serve(large, path))
        results: dict[str, Any] = {"table GB": large.ssd_bytes / 1e9, "ready s": time.monotonic() - started}
        other = stack.enter_context(serve(small, small_path))
        results["warm-up"] = warm_up(server, large, seconds=_FULL_WARM_UP_SECONDS)
        warm_up(other, small)
        results["largest difference"] = _difference_from_fbgemm(server, large)
        ours, theirs = (stack.enter_context(Contender.of(*pair)) for pair in ((server, large), (other, small)))
        return results | race({"full": ours, "dcn": theirs}, rounds)


def http(folder: Path, scale: float = 1.0, rounds: int = 3) -> dict[str, Any]:
    """`rank` in KServe's binary form over HTTP, against coldrow.v1 over gRPC, on one server."""
    workload = workload_named("rank", scale)
    with serve(workload, workload.export(folder), http_port=0) as server:
        results: dict[str, Any] = {"warm-up": warm_up(server, workload)}
        results["largest difference"] = _difference_over_http(server, workload)
        with Contender.of(server, workload, http_port=server.http_port) as ours, Contender.of(server, workload) as rpc:
            return results | race({"HTTP": ours, "gRPC": rpc}, rounds)


def _difference_over_http(server: ServerProcess, workload: Workload) -> float:
    metadata, traffic = metadata_of(server), traffic_of(workload)
    body = body_of(next(Requests(metadata, traffic).inputs()))
    with contextlib.closing(HTTPConnection("127.0.0.1", server.http_port)) as connection:
        connection.request("POST", f"/v2/models/{metadata.name}/infer", body, {JSON_LENGTH_HEADER: body.json_bytes})
        response = connection.getresponse()
        scores = np.frombuffer(response.read()[int(response.headers[JSON_LENGTH_HEADER]) :], np.float32)
    with grpc.insecure_channel(server.target) as channel:
        expected = stubs.InferenceStub(channel).Predict(next(Requests(metadata, traffic).messages()))
    return checked(scores, read_tensor(expected.outputs["default"], "").ravel())


def race(contenders: dict[str, Contender], rounds: int) -> dict[str, Any]:
    """Measures requests a second in interleaved rounds. The first contender is ours."""
    ours = next(iter(contenders))
    saturated = interleaved({name: contender.saturate for name, contender in contenders.items()}, rounds)
    bounded = interleaved({name: contender.search for name, contender in contenders.items()}, rounds)
    missed = [f"{name} in {rates.count(0)} round(s)" for name, rates in bounded.items() if 0 in rates]
    return {
        "saturated": compared(saturated, ours),
        "within p99": compared(bounded, ours),
        "the bound was met at no rate by": missed or None,
    } | {
        name: contender.summary() | {"peak resident GB": peak_resident_bytes(contender.pid) / 1e9}
        for name, contender in contenders.items()
    }


def baseline_settings(baseline: Baseline, workload: Paced, traffic: Traffic | None = None) -> dict[str, float]:
    """Returns the baseline's saturated requests a second with each of its settings, once TorchScript has compiled."""
    with contextlib.ExitStack() as stack:
        loads = {
            name: stack.enter_context(Contender(target, baseline.pid, workload, traffic=traffic))
            for name, target in baseline.targets.items()
        }
        speeds = interleaved({name: functools.partial(load.saturate, 0.25) for name, load in loads.items()}, rounds=3)
    return {name: statistics.fmean(rates[1:]) for name, rates in speeds.items()}


def largest_difference(
    server: ServerProcess, baseline_target: str, traffic: Traffic, requests: int = _CHECKED_REQUESTS
) -> float:
    """Returns the largest difference between two servers' scores."""
    return checked(*_scores(server, [server.target, baseline_target], traffic, requests))


def _scores(server: ServerProcess, targets: list[str], traffic: Traffic, requests: int) -> list[np.ndarray]:
    """The requests are sent together, so that coldrow merges them as it does under load."""
    source = requests_for(metadata_of(server), traffic)
    messages = list(itertools.islice(source.messages(), requests))
    for message in messages:
        message.model = ""  # Each server has one model, whose name depends on its precision.
    scores = []
    for target in targets:
        with grpc.insecure_channel(target) as channel:
            calls = list(map(getattr(stubs.InferenceStub(channel), source.method).future, messages))
            scores.append(np.concatenate([read_tensor(call.result().outputs["default"], "") for call in calls]))
    return scores


def _difference_from_fbgemm(server: ServerProcess, workload: Workload) -> float:
    """TorchRec cannot hold these tables, so rows from all over each are compared with its quantizer's."""
    ids = {name: np.linspace(0, rows - 1, 100).astype(np.int64) for name, rows in workload.rows.items()}
    with coldrow.Client(server.target) as client:
        served = client.lookup({name: (asked, np.ones_like(asked)) for name, asked in ids.items()})
    expected = [workload.weights(name).dequantized(asked) for name, asked in ids.items()]
    return checked(np.concatenate([served[name] for name in ids]), np.concatenate(expected))


def checked(ours: np.ndarray, theirs: np.ndarray) -> float:
    difference = float(np.abs(ours - theirs).max())
    if not (ours.shape == theirs.shape and theirs.std() > 100 * TOLERANCE and difference <= TOLERANCE):
        raise AssertionError(f"The answers differ by up to {difference}, or are all alike.")
    return difference


def _against_the_disk(ours: Contender, file: Path, scale: float, rounds: int) -> dict[str, Any]:
    """Compares coldrow's reads a second with fio's. The ratio is also that of the throughput to the disk's bound."""

    def reads_per_second() -> float:
        return ours.saturate() * (ours.saturated[-1].server.reads_per_request or 0)

    contenders = {"coldrow": reads_per_second, "fio": lambda: fio_reads_per_second(file, max(0.05, 1.5 * scale))}
    return compared(interleaved(contenders, rounds))
