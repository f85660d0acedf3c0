"""How long the batcher lets requests wait, and which it refuses."""

import math
import threading
import time

import pytest

from coldrow import ResourceExhaustedError
from coldrow.devices.batch import Batch
from coldrow.runtime.batcher import Batcher, BatchPolicy
from tests.runtime.requests import made_up_request
from tests.support.servers import Gate, eventually


class HeldModel:
    def __init__(self):
        self.batches, self.may_finish, self.dense_seconds = [], threading.Event(), 0

    def run(self, requests, dense_gate):
        self.batches.append(requests)
        self.may_finish.wait()
        for request in requests:
            request.reply(request, {}, None)
        return [], Batch([], [], [], [], 0, dense_seconds=self.dense_seconds)


def test_a_wait_that_would_miss_the_deadline_is_refused():
    batcher = Batcher(BatchPolicy(1, 256, 0, 100, math.inf))
    model, answers = HeldModel(), []

    def submit(ids, seconds=None):
        batcher.submit(made_up_request(model.run, answers, ids=ids, deadline=seconds and time.monotonic() + seconds))

    model.may_finish.set()
    submit(1)  # From this the batcher learns what an id costs.
    eventually(lambda: batcher._seconds_per_unit)
    model.may_finish.clear()
    for _ in range(Gate.BATCH_THREADS + 2):
        submit(10**15)  # Hours of work, whatever was learnt.
    eventually(lambda: len(model.batches) == 1 + Gate.BATCH_THREADS)

    with pytest.raises(ResourceExhaustedError, match="would miss the request's deadline"):
        submit(1, seconds=600)
    submit(1, seconds=1e12)
    submit(1)
    model.may_finish.set()
    batcher.stop()
    assert answers == [{}] * (Gate.BATCH_THREADS + 5)


def test_the_time_that_a_request_has_waited_counts_against_the_bound():
    batcher = Batcher(BatchPolicy(1, 256, 0, 100, 0.05))
    assert batcher.overload(None, 0.04) is None
    assert "the wait would be 60 ms (--max-queue-ms)" in str(batcher.overload(None, 0.06))
    batcher.stop()


def test_requests_that_are_not_queued_yet_count_as_much_as_the_last_one():
    batcher = Batcher(BatchPolicy(1, 256, 0, 100, 60))
    model, answers = HeldModel(), []
    model.may_finish.set()
    for ids in (1, 10**15):  # The first teaches the batcher what an id costs, and the second is hours of work.
        batcher.submit(made_up_request(model.run, answers, ids=ids))
        eventually(lambda: batcher._seconds_per_unit and not batcher.queue_depth)
    assert batcher.overload(None) is None
    assert "--max-queue-ms" in str(batcher.overload(None, awaited=1))
    batcher.stop()


@pytest.mark.parametrize(("dense_seconds", "is_followed", "waits"), [(0, False, 1), (0, True, 5), (1e6, False, 20)])
def test_a_batch_fills_for_longer_behind_a_backlog_or_a_long_dense_part(dense_seconds, is_followed, waits):
    batcher = Batcher(BatchPolicy(1, 256, 1000, 100, math.inf))
    model, answers = HeldModel(), []
    model.dense_seconds = dense_seconds
    model.may_finish.set()
    batcher.submit(made_up_request(model.run, answers))
    eventually(lambda: batcher._slack_seconds and not batcher._running)
    model.may_finish.clear()
    batcher.submit(made_up_request(model.run, answers))
    eventually(lambda: len(model.batches) == 2)

    batcher.submit(request := made_up_request(model.run, answers), is_followed)
    assert batcher._due_at() == request.queued_at + 1000 * waits
    model.may_finish.set()
    batcher.submit(made_up_request(model.run, answers))  # Nothing follows it, so the batch goes once the other is done.
    eventually(lambda: len(answers) == 4)
    batcher.stop()
