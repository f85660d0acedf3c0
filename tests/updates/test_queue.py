"""Updates that have to wait: their order, their bounds, and what becomes of those that are given up."""

import contextlib
import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import coldrow
from coldrow.clients.updates import update_request
from coldrow.system.sockets import Caller
from coldrow.updates import queue
from tests.support.servers import command, eventually, singles
from tests.support.updates import DIM, Written, connect, export_items, serve, writer_of


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    with Written.running(tmp_path_factory.mktemp("queue"), max_request_bytes="8KiB") as running:
        yield running


@contextlib.contextmanager
def full_overlay(written):
    """Its reader does not move on until the block ends. It gives a way to queue a question."""

    def enqueue(ask, *arguments, **keywords):
        before, done = written.stats().queued, threads.submit(ask, *arguments, **keywords)
        eventually(lambda: written.stats().queued > before)
        return done

    written.client.compact(written.origin, False)
    with ThreadPoolExecutor(queue.MOST_UPDATES) as threads, contextlib.closing(written.hold()) as overlay:
        while room := overlay.changes.capacity - overlay.changes.used:
            written.send(deletes=np.zeros(min(room, overlay.changes.capacity // 8), np.int64))
        eventually(lambda: overlay.is_superseded)
        with contextlib.closing(written.hold()):
            yield enqueue
            overlay.close()
            threads.shutdown()


def test_updates_land_in_order_and_those_that_were_given_up_never_do(written):
    left = threading.Event()
    with full_overlay(written) as enqueue:
        before = written.stats().sequence
        cancelled = enqueue(written.send, 1, caller=Caller(lambda: not left.is_set()))
        kept = [enqueue(written.send, value) for value in (2, 3, 4)]
        discard = enqueue(written.client.discard, written.origin, 0, caller=Caller(lambda: not left.is_set()))
        with pytest.raises(coldrow.DeadlineExceededError):
            written.send(5, caller=Caller(deadline=time.monotonic() + 0.1))
        with pytest.raises(coldrow.UnavailableError, match="wait for a compaction"):
            written.send(6, caller=Caller(began=time.monotonic() - queue.PATIENCE_SECONDS))
        left.set()
        assert all(isinstance(future.exception(), coldrow.UnavailableError) for future in (cancelled, discard))
        eventually(lambda: written.stats().queued == len(kept))
    assert [future.result().update_sequence - before for future in kept] == [1, 2, 3]
    assert (written.stats().sequence, written.value()) == (before + 3, 4)


def test_a_full_queue_names_its_limit_and_holds_up_no_probe(written):
    with full_overlay(written) as enqueue:
        waiting = [enqueue(written.send, 1, ids=np.arange(150)) for _ in range(2)]
        with pytest.raises(coldrow.ResourceExhaustedError, match="16384 bytes, twice --max-request-bytes"):
            written.send(1, ids=np.arange(150))
        waiting += [enqueue(written.send, 2) for _ in range(queue.MOST_UPDATES - 2)]
        with pytest.raises(coldrow.ResourceExhaustedError, match="limit of 64 updates"):
            written.send(3)
        assert not written.client.list_snapshots().snapshots
        written.hold().close()
    assert all(future.result() for future in waiting) and written.value() == 2


def test_an_update_that_was_overtaken_needs_its_callers_word(written):
    class Gone(Caller):
        """Its connection to the writer is still open."""

        def confirm(self):
            raise coldrow.UnavailableError("Gone.")

    gone, patient = Gone(), Caller()
    with contextlib.closing(written.hold()):
        last = written.send(7).update_sequence
        with pytest.raises(coldrow.UnavailableError, match="Gone"):
            written.send(8, caller=gone)
        assert written.send(9, caller=patient).update_sequence == last + 1


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    export_items(folder, np.zeros((200, DIM), np.float32), table={"dtype": "fp32"})
    settings = {"workers": 2, "update_index_size": "64KiB", "max_request_bytes": "8KiB", "drain_seconds": 1}
    with serve(folder, **settings) as server:
        server.version = folder / "models/items/1"
        yield server


def rows_of(value, count=1):
    return {"item": (np.arange(count), np.full((count, DIM), value, np.float32))}


def value_in(client):
    return client.lookup({"item": singles([0])})["item"][0, 0]


def test_a_streamer_waits_out_a_full_queue_and_keeps_its_batch_whole(workers):
    def refusals():
        return client.metrics().total("requests_total", status="RESOURCE_EXHAUSTED")

    with connect(workers) as client, coldrow.Streamer(workers.target) as streamer, ThreadPoolExecutor(2) as threads:
        hidden = workers.version.rename(workers.version.with_name(".hidden"))  # No compaction can make room.
        while client.metrics().total("update_overlay_fullness") < 0.9:
            client.update(deletes={"item": np.zeros(100, np.int64)})
        streamer.send(rows_of(1))
        before = streamer.flush()
        waiting = [threads.submit(client.update, rows_of(2, 190)) for _ in range(2)]
        eventually(lambda: client.metrics().total("update_queued") == 2)
        streamer.send(rows_of(3, 150))
        eventually(refusals)
        hidden.rename(workers.version)
        client.compact("items")
        assert streamer.flush() == before + 3 and all(future.result() for future in waiting)
        assert value_in(client) == 3


def test_a_discard_says_how_much_it_destroyed(workers):
    with connect(workers) as client:
        client.compact("items")
        kept, *_ = [client.update(rows_of(value)).update_sequence for value in (1, 2, 3)]
    for said in (f"Discarded 2 updates after {kept}.", f"There was no update after {kept}"):
        assert said in command("updates", "discard", "--after", kept, "--target", workers.target).stdout


def test_a_stopped_writer_keeps_no_call_and_no_shutdown_waiting(workers):
    def failed(method):
        by_status = client.metrics().by("status", "requests_total", method=f"coldrow.v1.{method}")
        return sum(count for status, count in by_status.items() if status not in ("OK", "RESOURCE_EXHAUSTED"))

    writer, request = writer_of(workers), update_request("", rows_of(5), None, None, None)
    with connect(workers) as client, connect(workers, timeout=0.3) as hasty:
        before = client.update(rows_of(4)).update_sequence
        writer.send_signal(signal.SIGSTOP)
        stream = client._updates.StreamUpdates(itertools.repeat(request, 3))
        for call in (lambda: hasty.update(rows_of(6)), lambda: hasty.discard_updates("", before - 1), hasty.snapshots):
            with pytest.raises(coldrow.DeadlineExceededError):
                call()
        stream.cancel()
        assert value_in(client) == 4
        eventually(lambda: failed("Updates/StreamUpdates"))
        writer.send_signal(signal.SIGCONT)
        assert client.update(rows_of(7)).update_sequence == before + 1

        writer.send_signal(signal.SIGSTOP)
        unanswered = client._updates.Update.future(request)
        assert value_in(client) == 7
        assert workers.stop() == 0 and not writer.is_running()
        assert unanswered.code() != grpc.StatusCode.OK
