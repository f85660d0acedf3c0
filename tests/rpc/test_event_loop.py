"""Who sends a reply, and what the event loop does with a flood."""

import queue
from collections import Counter
from unittest.mock import MagicMock, Mock

import grpc
import pytest

import coldrow
from coldrow.process import ServerProcess
from coldrow.rpc import event_loop
from coldrow.rpc.calls import Call, Route
from tests.support.reference import assert_close
from tests.support.servers import (
    eventually,
    export_rows,
    lookup_request,
    lookup_unless_overloaded,
    metrics,
    rows_of,
)


def test_the_outbox_wakes_the_loop_once_and_survives_a_reply_that_fails():
    outbox, contexts = event_loop._Outbox(), [Mock() for _ in range(4)]
    contexts[0].respond_now.side_effect = RuntimeError
    for number, context in enumerate(contexts[:3]):
        outbox.put(context, bytes(number))
    outbox.send_all()
    outbox.put(contexts[3], b"")
    assert [context.wake.call_count for context in contexts] == [1, 0, 0, 1]
    assert [context.respond_now.call_args.args for context in contexts[:3]] == [(bytes(n),) for n in range(3)]


def test_the_lag_adds_up_while_the_slots_are_full_and_then_ends(monkeypatch):
    clock, lag, context = Mock(), event_loop._Lag(1), Mock()
    monkeypatch.setattr(event_loop, "time", clock)
    clock.monotonic.return_value = context.outbox.arrivals = 0
    lag.measure(context)
    for seconds, arrivals, expected in [(0.03, 250, 0.03), (0.03, 250, 0.06), (0.01, 20, 0.01), (0.001, 2, 0)]:
        clock.monotonic.return_value += seconds
        context.outbox.arrivals += arrivals
        lag.on_event()
        assert lag.seconds == pytest.approx(expected)
    assert context.wake.call_count == 4


def test_callers_that_keep_the_slots_full_are_not_refused_for_ever(monkeypatch):
    clock, lag, context = Mock(), event_loop._Lag(0.1), Mock()
    monkeypatch.setattr(event_loop, "time", clock)
    clock.monotonic.return_value = context.outbox.arrivals = 0
    lag.measure(context)
    for expected in [0.03, 0.06, 0.09, 0.12] * 3:
        clock.monotonic.return_value += 0.03
        context.outbox.arrivals += 250
        lag.on_event()
        assert lag.seconds == pytest.approx(expected)


def test_admitted_calls_count_only_under_overload_and_until_their_messages_are_late(monkeypatch):
    clock, awaited = Mock(), event_loop._Awaited()
    monkeypatch.setattr(event_loop, "time", clock)
    clock.monotonic.return_value = 5
    assert not awaited.is_counting
    awaited.note_refusal()
    awaited.admitted_at.extend([5, 5.02, 5.045])
    clock.monotonic.return_value = 5.05
    assert [awaited.count(lag_seconds) for lag_seconds in (0.05, 0.025, 0)] == [3, 2, 1] and awaited.is_counting
    clock.monotonic.return_value = 5.2
    assert awaited.count(0) == 0 and not awaited.is_counting


def test_a_stopped_loop_starts_no_operation_for_the_events_that_are_left(monkeypatch):
    """gRPC would abort the process."""
    events, calls, route = queue.SimpleQueue(), Mock(), Route("a/b", None, None, None, False)
    calls.batcher.max_queue_seconds, call = 1, Call(route, Mock(), Mock(), calls, 0, Mock())
    left = [MagicMock(tag=route), MagicMock(tag=call), Mock(completion_type="last")]
    grpc_queue = Mock(poll=events.get, last_event_type="last", shutdown=lambda: [events.put(event) for event in left])
    monkeypatch.setattr(event_loop, "ServerQueue", Mock(return_value=grpc_queue))
    loop = event_loop.EventLoop(Mock(), calls, [route])
    loop.start()
    loop.stop()
    assert events.empty() and left[0].call.mock_calls == []
    assert [name for name, *_ in calls.mock_calls] == ["admission.stop_expecting"]


def test_a_flood_is_refused_and_counted_and_leaves_the_server_open(tmp_path):
    model = export_rows(tmp_path / "items", item=1).parent
    request = lookup_request("", {"item": ([*range(50)] * 200, [10_000])}).SerializeToString()

    with (
        ServerProcess(model, cache_size="8MiB", max_queue_ms=0.01) as server,
        grpc.insecure_channel(server.target) as channel,
        coldrow.Client(server.target, retries=0) as client,
    ):
        look_up = channel.unary_unary("/coldrow.v1.Inference/Lookup")
        calls = [look_up.future(request) for _ in range(1000)]
        statuses = Counter(call.code().name for call in calls)
        assert statuses.keys() == {"OK", "RESOURCE_EXHAUSTED"}
        assert metrics(server).total("requests_total", status="RESOURCE_EXHAUSTED") == statuses["RESOURCE_EXHAUSTED"]
        assert all("overloaded" in call.details() for call in calls if call.exception())
        assert_close(eventually(lambda: lookup_unless_overloaded(client, [5]))["item"], rows_of(1)[5:6])
        assert server.stop() == 0
