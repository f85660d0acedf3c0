"""What clients can make a server hold is bounded, and is given back."""

import contextlib
import resource
import socket
import sys
import threading
import urllib.error
import urllib.request

import grpc
import numpy as np
import psutil
import pytest

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.clients.updates import update_request
from coldrow.process import ServerProcess
from coldrow.rpc.uploads import WINDOW_BYTES
from coldrow.serve.metrics_port import MOST_CONNECTIONS
from tests.support import rude
from tests.support.reference import assert_close
from tests.support.servers import DIM, eventually, export_rows, lookup_request, metrics, rows_of, singles

REQUEST_MEMORY = 64 << 20
EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("budget")
    export_rows(folder / "items", item=1)
    return folder, {name: rude.export_history(folder / name, pairs=name == "pairs") for name in ("history", "pairs")}


@pytest.fixture(scope="module", params=["auto", "threads"])
def tight(twins, request):
    with ServerProcess(twins[0], cache_size="8MiB", request_memory=REQUEST_MEMORY, dispatch=request.param) as server:
        yield server


@pytest.fixture(autouse=True)
def all_is_given_back(request):
    server = request.getfixturevalue("tight") if "tight" in request.fixturenames else None
    yield
    eventually(lambda: not server or metrics(server).total("request_memory_used_bytes") == 0)


def assert_serves(server):
    with coldrow.Client(server.target, "items", retries=0) as client:
        assert_close(client.lookup({"item": singles([5])})["item"], rows_of(1)[5:6])
    assert rude.health_of(server.target) == rude.SERVING


def code_of(call):
    with contextlib.suppress(grpc.RpcError):
        next(call)
        return grpc.StatusCode.OK
    return call.code()


def test_unread_replies_are_bounded_and_give_way(tight):
    samples = 2**21 // (4 * DIM)
    request = lookup_request("items", {"item": singles(np.zeros(samples))}).SerializeToString()

    def answered():
        return metrics(tight).total("requests_total", method="coldrow.v1.Inference/Lookup")

    with rude.unread(tight.target) as lookup:
        calls, before = [], answered()
        while not any(call.done() and call.code() == EXHAUSTED for call in calls):
            assert len(calls) * 2**21 < REQUEST_MEMORY
            calls.append(lookup(request))
            eventually(lambda: answered() == before + len(calls))
        assert "--request-memory" in calls[-1].details()
        assert_serves(tight)
        eventually(lambda: metrics(tight).total("dropped_transfers_total", kind="reply"))
        assert code_of(calls[0]) != grpc.StatusCode.OK


@pytest.mark.parametrize("method", [rude.LOOKUP, rude.CHECK, rude.STREAM_UPDATES])
def test_unfinished_uploads_count(tight, method):
    with rude.stalled_uploads(tight.port, 6, 6 << 20, method) as calls:
        eventually(lambda: sum(call.done() for call in calls) >= 4)
        refused = [call for call in calls if call.done()]
        assert all(call.code() == EXHAUSTED and "--request-memory" in call.details() for call in refused)
        assert_serves(tight)


def test_a_stream_cannot_send_far_ahead_of_its_answers(twins, tmp_path):
    request = update_request("", {"item": (np.arange(1000), rows_of(2)[:1000])}, None, None, None)
    streams, ahead = 8, 3 + 2 * WINDOW_BYTES // request.ByteSize()
    with (
        ServerProcess(twins[0] / "items", cache_size="8MiB", state_dir=tmp_path) as server,
        rude.pipelined_updates(server.target, request, streams) as sent,
    ):
        eventually(lambda: metrics(server).total("update_batches_total") > 200)
        assert sent() <= metrics(server).total("update_batches_total") + streams * ahead


def test_an_idle_stream_is_not_blamed_for_other_calls_of_its_connection(tight):
    over = threading.Event()
    with rude.channel_to(tight.target) as channel:
        idle = channel.stream_stream(rude.STREAM_UPDATES)(iter(over.wait, True))
        for _ in range(5):
            assert channel.unary_unary(rude.LOOKUP).future(bytes(13 << 20)).code() == EXHAUSTED
        assert metrics(tight).total("request_memory_used_bytes") < 4 << 20 and not idle.done()
        over.set()


def test_a_request_that_can_never_fit_is_told_so(tight):
    with coldrow.Client(tight.target, "items") as client:
        with pytest.raises(coldrow.ResourceExhaustedError, match=r"one may take 36\.0 MiB"):
            client.lookup({"item": (np.zeros(250_000, np.uint8), [250_000])})
        assert client.lookup({"item": (np.zeros(50_000, np.uint8), [50_000])})["item"].shape == (1, DIM)


@pytest.mark.parametrize("shared", [None, ["seen"]])
def test_a_large_prediction_runs_in_parts(tight, twins, shared):
    """A shared history is read once, and then needs no parts."""
    dense, sparse = rude.history_batch(2001, 1)
    sent = sparse
    if shared:
        sent, sparse = {"seen": ([7, 8], [2])}, {"seen": (np.tile([7, 8], 2001), np.full(2001, 2))}
    before = metrics(tight).total("slow_batches_total", path="in_parts")
    with coldrow.Client(tight.target, "history") as client:
        scores = client.predict(dense, sent, shared=shared)["default"]
    assert_close(scores, rude.expected_scores(twins[1]["history"], dense, sparse))
    assert metrics(tight).total("slow_batches_total", path="in_parts") == before + (not shared)


def test_what_cannot_be_cut_borrows_or_is_refused(tight, twins):
    def ask(ids):
        dense, sparse = np.ones((1, 2), np.float32), {"seen": (np.arange(ids) % 1000, np.array([ids]))}
        return client.predict(dense, sparse)["default"], rude.expected_scores(twins[1]["pairs"], dense, sparse)

    with coldrow.Client(tight.target, "pairs") as client:
        assert_close(*ask(2000))  # Two matrices of 15 MiB, and a batch has 16 of its own.
        with pytest.raises(coldrow.ResourceExhaustedError, match="--request-memory"):
            ask(20_000)


def test_the_metrics_port_has_few_threads_and_two_paths(tight):
    def status(path):
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{tight.metrics_port}{path}").status
        except urllib.error.HTTPError as error:
            return error.code

    before = psutil.Process(tight.process.pid).num_threads()
    with contextlib.ExitStack() as idle:
        for _ in range(100):
            idle.enter_context(socket.create_connection(("127.0.0.1", tight.metrics_port)))
        assert [status(path) for path in ("/", "/metrics", "/v2/models/nosuch/ready")] == [200, 200, 404]
        assert psutil.Process(tight.process.pid).num_threads() < before + 2 * MOST_CONNECTIONS


def test_connections_are_bounded_and_the_health_port_has_its_own(twins):
    with (
        ServerProcess(twins[0] / "items", cache_size="8MiB", max_connections=4, health_port=0) as server,
        contextlib.ExitStack() as held,
    ):
        for _ in range(4):
            held.enter_context(rude.channel_to(server.target)).unary_unary(rude.CHECK)(b"")
        with pytest.raises(grpc.RpcError):
            rude.health_of(server.target)
        assert rude.health_of(f"127.0.0.1:{server.events[0]['health_port']}") == rude.SERVING
        held.close()
        with coldrow.Client(server.target, retries=20) as client:
            assert client.metadata().version == 1


def test_the_file_limit_is_raised_and_a_version_past_it_is_refused_truthfully(tmp_path):
    def export(tables):
        rows = [coldrow.Table(f"t{n}", np.full((4, 4), tables, np.float32), dtype="fp32") for n in range(tables)]
        coldrow.export_tables(tmp_path, rows)

    export(100)
    with ServerProcess(tmp_path, cache_size="1MiB", poll_seconds=0, wait=False) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (64, 512))
        with AdminClient(server.wait().target) as client:
            export(120)
            assert client.load("").serving_version == 2
            export(200)
            with pytest.raises(coldrow.BundleError, match=r"keeps 200 files open.* have 120.*ulimit -Hn"):
                client.load("")
            assert client.lookup({"t0": singles([1])})["t0"][0, 0] == 120


@pytest.mark.long
def test_silent_peers_are_given_up_from_both_sides(twins):
    """One test, as all of its cases wait for the same twenty seconds."""
    request = lookup_request("", {"item": singles(np.zeros(30_000))}).SerializeToString()
    with (
        ServerProcess(twins[0] / "items", cache_size="8MiB") as server,
        rude.unread(server.target) as lookup,
        rude.Relay(server.port) as relay,
        coldrow.Client(relay.target, timeout=None, retries=0) as client,
        rude.stalled_uploads(server.port, 1, 1 << 20),
        socket.create_connection(("127.0.0.1", server.port), 80) as mute,
    ):
        left = lookup(request)
        client.metadata()
        relay.most_bytes = 0
        with pytest.raises(coldrow.UnavailableError, match="is unavailable"):
            client.metadata(timeout=50)
        eventually(lambda: metrics(server).total("request_memory_used_bytes") == 0)
        assert code_of(left) != grpc.StatusCode.OK
        while mute.recv(1000):
            pass


def test_a_log_that_nobody_reads_stops_nothing():
    script = """
import logging, sys
from coldrow.system.logs import configure_logging
configure_logging("json", "info")
for _ in range(100):
    logging.getLogger("coldrow").info("x" * 10_000)
print(flush=True)
sys.stdin.readline()
logging.getLogger("coldrow").info("last")
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), -1)
    with psutil.Popen([sys.executable, "-c", script], **pipes) as process:
        process.stdout.readline()
        process.stderr.raw.read(1 << 20)
        assert b'"event": "last", "lines_dropped_before": 9' in process.communicate(b"\n")[1]
