"""The batcher's refusal of requests that could not meet their deadline."""

import math
import threading
import time
from types import SimpleNamespace

import pytest

from coldrow import ResourceExhaustedError
from coldrow.runtime.batcher import Batcher, BatchPolicy, Job
from tests.support.servers import Gate, eventually


class HeldModel:
    name = "held"

    def __init__(self):
        self.batches, self.may_finish = [], threading.Event()

    def run(self, requests, dense_gate, deadlines):
        self.batches.append(requests)
        self.may_finish.wait()
        return [{}] * len(requests), None


def test_a_wait_that_would_miss_the_deadline_is_refused():
    batcher = Batcher(BatchPolicy(1, 256, 0, 100, math.inf), lambda *_: None)
    model, answers = HeldModel(), []

    def submit(ids, seconds=None):
        request = SimpleNamespace(call="lookup", can_merge=False, ids=ids, running_bytes=0)
        request.sparse = SimpleNamespace(samples=1)
        deadline = seconds and time.monotonic() + seconds
        batcher.submit(Job(model, request, deadline, lambda: True, lambda _, answer: answers.append(answer)))

    model.may_finish.set()
    submit(1)  # From this the batcher learns what an id costs.
    eventually(lambda: answers)
    model.may_finish.clear()
    for _ in range(Gate.LANES + 2):
        submit(10**15)  # Hours of work, whatever was learnt.
    eventually(lambda: len(model.batches) == 1 + Gate.LANES)

    with pytest.raises(ResourceExhaustedError, match="would miss the request's deadline"):
        submit(1, seconds=600)
    submit(1, seconds=1e12)
    submit(1)
    model.may_finish.set()
    batcher.stop()
    assert answers == [{}] * (Gate.LANES + 5)
