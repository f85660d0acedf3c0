"""Calls whose message never comes, and a batch that never ends."""

import threading

import grpc
import pytest

import coldrow
from coldrow.process import ServerProcess
from tests.support.reference import assert_close
from tests.support.servers import (
    Gate,
    events,
    eventually,
    export_rows,
    lookup_request,
    lookup_unless_overloaded,
    metrics,
    rows_of,
    singles,
)

LOOKUP = "/coldrow.v1.Inference/Lookup"
ROOM_FOR_ARRIVALS = 256


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export_rows(tmp_path_factory.mktemp("stalls") / "items", item=1).parent


def test_stalled_uploads_give_way_and_are_counted_as_their_clients_fault(model):
    over = threading.Event()

    def nothing():
        over.wait()
        yield from ()

    with (
        ServerProcess(model, cache_size="8MiB") as server,
        grpc.insecure_channel(server.target) as channel,
        coldrow.Client(server.target, retries=0) as client,
    ):
        try:
            stalled = [channel.stream_unary(LOOKUP).future(nothing()) for _ in range(ROOM_FOR_ARRIVALS)]
            eventually(lambda: lookup_unless_overloaded(client, [5]) and any(call.done() for call in stalled))
            assert_close(lookup_unless_overloaded(client, [5])["item"], rows_of(1)[5:6])
            assert {call.code() for call in stalled if call.done()} == {grpc.StatusCode.DEADLINE_EXCEEDED}
            cancelled = sum(call.cancel() for call in stalled)
        finally:
            over.set()
        eventually(lambda: metrics(server).total("requests_total", status="CANCELLED") == cancelled)


def test_a_stuck_batch_does_not_hang_the_shutdown(model, tmp_path):
    gate = Gate(tmp_path)
    with (
        ServerProcess(model, cache_size="8MiB", drain_seconds=0.1, **gate.settings) as server,
        grpc.insecure_channel(server.target) as channel,
        gate.sparse_shut() as held,
    ):
        call = channel.unary_unary(LOOKUP).future(lookup_request("", {"item": singles([5])}).SerializeToString())
        eventually(held)
        assert server.stop() == 1
        assert call.code() != grpc.StatusCode.OK
    assert events(server, "stopped with a batch still running")
