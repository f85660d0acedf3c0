"""Health, metadata and SIGTERM work whatever else is stuck."""

import os
import signal
import threading

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2

from coldrow.clients.admin import AdminClient
from coldrow.clients.updates import update_request
from coldrow.process import ServerProcess
from coldrow.rpc.services.health import PROBES, WATCHES
from tests.support import rude
from tests.support.servers import events, eventually, export_rows, rows_of, singles
from tests.support.updates import connect


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export_rows(tmp_path_factory.mktemp("health") / "items", item=1).parent


def test_watchers_hold_nothing_up(model):
    with ServerProcess(model, cache_size="8MiB", health_port=0, drain_seconds=600) as server:
        targets = [server.target, f"127.0.0.1:{server.events[0]['health_port']}"]
        channels = [rude.channel_to(target) for target in targets]
        for channel, target in zip(channels, targets, strict=True):
            watches = [channel.unary_stream(rude.WATCH)(b"") for _ in range(WATCHES.most_calls)]
            watches = [watch for watch in watches if _first_of(watch) == rude.SERVING]
            while _first_of(more := channel.unary_stream(rude.WATCH)(b"")) == rude.SERVING:
                watches.append(more)
            assert len(watches) == WATCHES.most_calls and "256 clients watch" in more.details()
            assert rude.health_of(target) == rude.SERVING
            for watch in watches:
                watch.cancel()

        def watch_of(name):
            request = health_pb2.HealthCheckRequest(service=name).SerializeToString()
            watch = channels[0].unary_stream(rude.WATCH)(request)
            return _first_of(watch) == rude.SERVING and watch

        of_model, of_server = eventually(lambda: watch_of("items")), eventually(lambda: watch_of(""))
        with AdminClient(server.target) as admin:
            admin.unload("items")
            assert next(of_model) == next(of_server) == rude.NOT_SERVING
            admin.load("items")
            assert next(of_model) == next(of_server) == rude.SERVING
        assert server.stop() == 0
        assert list(of_server) == [rude.NOT_SERVING]


def _first_of(watch):
    try:
        return next(watch)
    except grpc.RpcError:
        return None


def test_stuck_updates_and_mute_probes_take_no_probes_thread(model, tmp_path):
    over = threading.Event()

    def nothing():
        over.wait()
        yield from ()

    with (
        ServerProcess(model, cache_size="8MiB", state_dir=tmp_path, drain_seconds=0.2) as server,
        connect(server, retries=0) as client,
        rude.channel_to(server.target) as channel,
    ):
        (writer,) = psutil.Process(server.process.pid).children()
        writer.send_signal(signal.SIGSTOP)
        try:
            update = update_request("", {"item": ([1], rows_of(2)[:1])}, None, None, None)
            send = channel.unary_unary("/coldrow.v1.Updates/Update")
            updates = [send.future(update.SerializeToString()) for _ in range(600)]
            eventually(lambda: sum(call.done() for call in updates) >= 600 - 256)
            assert grpc.StatusCode.RESOURCE_EXHAUSTED in {call.code() for call in updates if call.done()}
            mute = [channel.stream_unary(rude.CHECK).future(nothing()) for _ in range(2 * PROBES.most_calls)]
            eventually(lambda: sum(call.done() for call in mute) >= PROBES.most_calls)
            eventually(lambda: _is_healthy(server), patience=10)  # Before the mute ones' time is up.
            assert client.metadata().version == client.lookup({"item": singles([1])}).version == 1
            assert server.stop() == 0
        finally:
            over.set()
            if writer.is_running():
                writer.kill()


def _is_healthy(server):
    try:
        return rude.health_of(server.target) == rude.SERVING
    except grpc.RpcError:
        return False


def test_a_stopped_worker_does_not_hang_the_shutdown(model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from coldrow.system import signals\nsignals.STOPPING_SECONDS = 1\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with ServerProcess(model, cache_size="8MiB", workers=2, drain_seconds=0, environment=environment) as server:
        worker = psutil.Process(server.process.pid).children()[-1]
        worker.send_signal(signal.SIGSTOP)
        assert server.stop() == 1
    assert events(server, "a worker does not stop, killing it", pid=worker.pid)
