"""Merges concurrent requests into batches, and refuses those that would wait too long.

Batches run on a few lanes. There is one more lane than there are turns at the dense part, so the
next batch's rows are being read while this batch's dense part runs.
"""

import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..devices.shard_servers import ShardOverloadedError
from ..errors import DeadlineExceededError, InternalError, ResourceExhaustedError, StalledDiskError, UnavailableError
from ..models.loaded_model import BatchCost, LoadedModel
from ..result import Result
from .check import Request

log = logging.getLogger(__name__)

# How much of each new measurement goes into the estimate of a request's cost.
_SMOOTHING = 0.1
_STOP_SECONDS = 5
_MOMENT_SECONDS = 0.005
MAX_BATCH_IDS = 1 << 18
# No one request is the cause of these, so a smaller batch would only meet them again.
_OF_THE_WHOLE_BATCH = (UnavailableError, ShardOverloadedError, StalledDiskError, InternalError)


@dataclass(frozen=True)
class BatchPolicy:
    dense_threads: int
    max_batch_samples: int
    max_wait_seconds: float
    max_queue_requests: int
    max_queue_seconds: float
    spare_lanes: int = 1  # For batches that wait for reads, or for shard servers.
    max_batch_bytes: int = 2**62


@dataclass(eq=False, slots=True)
class Job:
    """One request on its way. The batcher fills in the fields after `on_done`."""

    model: LoadedModel
    request: Request
    deadline: float | None  # On the clock of time.monotonic.
    is_wanted: Callable[[], bool]
    on_done: Callable[["Job", Result | Exception], None]  # Called once, from a lane.
    queued_at: float = 0.0
    expected_seconds: float = 0.0
    queue_seconds: float = 0.0
    batch_requests: int = 0
    cost: BatchCost | None = None


class Batcher:
    def __init__(self, policy: BatchPolicy, on_batch: Callable[[list[Job], BatchCost], None]) -> None:
        self._policy = policy
        self._on_batch = on_batch
        self._queue: deque[Job] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._dense_turns = threading.BoundedSemaphore(policy.dense_threads)
        self._running = self._queued_samples = 0
        self._queued_seconds = self._taken_at = 0.0
        self._gathering = self._more_coming = self._stopping = False
        self._seconds_per_unit: dict[tuple[str, str], float] = {}  # By model and call.
        self._lanes = [
            threading.Thread(target=self._run_lane, name=f"coldrow-lane-{index}", daemon=True)
            for index in range(policy.dense_threads + policy.spare_lanes)
        ]
        for lane in self._lanes:
            lane.start()

    @property
    def queue_depth(self) -> int:
        return len(self._queue)

    def is_backed_up(self) -> bool:
        """Whether a request that comes now may wait for more than a moment."""
        if self._running < len(self._lanes):
            return False
        return max(time.monotonic() - self._taken_at, self._queued_seconds / len(self._lanes)) > _MOMENT_SECONDS

    def check_room(self, deadline: float | None) -> None:
        """Refuses a request that the queue has no room or no time for. It is cheap, so it can come first."""
        if not self._queue:
            return
        wait_seconds = self._queued_seconds / len(self._lanes)
        if len(self._queue) >= self._policy.max_queue_requests:
            cause = f"{len(self._queue)} requests are waiting (--max-queue)"
        elif wait_seconds > self._policy.max_queue_seconds:
            cause = f"the wait would be {wait_seconds * 1e3:.0f} ms (--max-queue-ms)"
        # Half of the time left is kept for the work itself, and for the estimate being wrong.
        elif deadline is not None and len(self._queue) > 1 and 2 * wait_seconds > deadline - time.monotonic():
            cause = f"a wait of {wait_seconds * 1e3:.0f} ms would miss the request's deadline"
        else:
            return
        raise ResourceExhaustedError(f"The server is overloaded: {cause}. Send less, or add capacity.")

    def submit(self, job: Job, is_followed: bool = False) -> None:
        """`is_followed` says that another request has arrived and is about to be submitted."""
        with self._changed:
            if self._stopping:
                raise UnavailableError("The server is shutting down.")
            self.check_room(job.deadline)
            job.queued_at = time.monotonic()
            job.expected_seconds = self._seconds_per_unit.get((job.model.name, job.request.call), 0) * _units(job)
            self._queue.append(job)
            self._queued_samples += job.request.sparse.samples
            self._queued_seconds += job.expected_seconds
            self._more_coming = is_followed
            if not self._gathering:
                self._changed.notify()
            elif self._pause() == 0:
                self._changed.notify_all()

    def stop(self) -> bool:
        """Finishes what is queued. Returns False if a batch is stuck."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        deadline = time.monotonic() + _STOP_SECONDS
        for lane in self._lanes:
            lane.join(max(0, deadline - time.monotonic()))
        return not any(lane.is_alive() for lane in self._lanes)

    def _run_lane(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            while (pause := self._pause()) != 0:
                if self._stopping and not self._queue:
                    return False
                # One lane watches the clock for the batch that is filling. The others sleep.
                if pause is None or self._gathering:
                    self._changed.wait()
                    continue
                self._gathering = True
                self._changed.wait(pause)
                self._gathering = False
            jobs = self._take()
            self._running += 1
            if self._queue:
                self._changed.notify()
        self._run([job for job in jobs if not _drop_if_unwanted(job)])
        with self._changed:
            self._running -= 1
            # This lane looks at the queue next, and takes it at once if nothing else is running.
        return True

    def _pause(self) -> float | None:
        """How long the queue should go on filling. None if it is empty."""
        if not self._queue:
            return None
        if not (self._running or self._more_coming) or self._queued_samples >= self._policy.max_batch_samples:
            return 0
        return max(0, self._queue[0].queued_at + self._policy.max_wait_seconds - time.monotonic())

    def _take(self) -> list[Job]:
        """The oldest job, and those behind it that can share its batch."""
        first = self._queue.popleft()
        jobs, passed = [first], []
        samples, ids = first.request.sparse.samples, first.request.ids
        room_bytes = self._policy.max_batch_bytes - first.request.running_bytes
        while self._queue and first.request.can_merge:
            job = self._queue[0]
            is_alike = job.request.call == first.request.call and job.request.sequence == first.request.sequence
            if job.model is first.model and is_alike and job.request.can_merge:
                samples, ids = samples + job.request.sparse.samples, ids + job.request.ids
                room_bytes -= job.request.running_bytes
                if samples > self._policy.max_batch_samples or ids > MAX_BATCH_IDS or room_bytes < 0:
                    break
                jobs.append(self._queue.popleft())
            else:
                passed.append(self._queue.popleft())
        self._queue.extendleft(reversed(passed))

        now = self._taken_at = time.monotonic()
        for job in jobs:
            job.queue_seconds = now - job.queued_at
            self._queued_samples -= job.request.sparse.samples
            self._queued_seconds -= job.expected_seconds
        if not self._queue:
            self._queued_seconds = 0.0
        return jobs

    def _run(self, jobs: list[Job]) -> None:
        if not jobs:
            return
        started = time.monotonic()
        try:
            requests, deadlines = [job.request for job in jobs], [job.deadline for job in jobs]
            answers, cost = jobs[0].model.run(requests, self._dense_turns, deadlines)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They would keep the batch's memory.
            if len(jobs) == 1 or isinstance(error, _OF_THE_WHOLE_BATCH):
                for job in jobs:
                    _deliver(job, error)
                return
        else:
            self._learn(jobs, time.monotonic() - started)
            self._on_batch(jobs, cost)
            for job, answer in zip(jobs, answers, strict=True):
                job.cost, job.batch_requests = cost, len(jobs)
                _deliver(job, answer)
            return
        # Something in the batch is at fault. Halving finds it, and the others get their answers.
        for half in (jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]):
            self._run([job for job in half if not _drop_if_unwanted(job)])

    def _learn(self, jobs: list[Job], seconds: float) -> None:
        rates = self._seconds_per_unit
        key, measured = (jobs[0].model.name, jobs[0].request.call), seconds / sum(map(_units, jobs))
        # One stall must not close the door, so the estimate starts low and rises by bounded steps.
        known = rates.get(key, min(measured, 1e-6))
        rates[key] = known + _SMOOTHING * (min(measured, 4 * known) - known)


def _units(job: Job) -> int:
    """A request's size. The constant stands for the work that even the smallest one takes."""
    return job.request.ids + job.request.sparse.samples + 100


def _drop_if_unwanted(job: Job) -> bool:
    if (job.deadline is None or time.monotonic() < job.deadline) and job.is_wanted():
        return False
    _deliver(job, DeadlineExceededError("The request was cancelled or ran out of time while it waited."))
    return True


def _deliver(job: Job, result: Result | Exception) -> None:
    try:
        job.on_done(job, result)
    except Exception:
        log.exception("a reply could not be sent")
