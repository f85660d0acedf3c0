"""Merges concurrent requests into batches, and refuses those that would wait too long.

Each batch runs on a batch thread. There are more of those than the dense gate lets into the dense part at once,
so the next batch's rows are being read while this batch's dense part runs.
"""

import logging
import threading
import time
import traceback
from collections import deque
from dataclasses import dataclass

from ..devices.shard_servers import ShardOverloadedError
from ..errors import DeadlineExceededError, InternalError, ResourceExhaustedError, StalledDiskError, UnavailableError
from .request import Request

log = logging.getLogger(__name__)

# How much of each new measurement goes into the estimate of a request's cost.
_SMOOTHING = 0.1
_STOP_SECONDS = 5
# Requests that have arrived and are not yet decoded wait for the GIL, which each further batch takes from them.
_BACKLOG_WAITS = 5
_MOST_WAITS = 20
_MOMENT_SECONDS = 0.005
# A request's cost is estimated in units: one for each id and sample, and these for the work that any request takes.
_UNITS_A_REQUEST = 100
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
    spare_threads: int = 1  # For batches that wait for reads, or for shard servers.
    max_batch_bytes: int = 2**62


class Batcher:
    def __init__(self, policy: BatchPolicy) -> None:
        self._policy, self.max_queue_requests = policy, policy.max_queue_requests
        self.max_queue_seconds = policy.max_queue_seconds
        self._queue: deque[Request] = deque()
        self._changed = threading.Condition(lock := threading.Lock())
        self._filled = threading.Condition(lock)  # For the one thread that is gathering a batch.
        self._dense_gate = threading.BoundedSemaphore(policy.dense_threads)
        self._running = self._queued_samples = 0
        self._queued_seconds = self._last_expected_seconds = self.last_batch_at = 0.0
        self._more_coming = self._stopping = False
        self._gathering_until = 0.0  # When the gathering thread wakes by itself, or zero if there is none.
        self._seconds_per_unit: dict[tuple[str, str], float] = {}  # By model and kind of request.
        self._slack_seconds: dict[tuple[str, str], float] = {}  # By how much the dense part outlasts the lookups.
        self._threads = [
            threading.Thread(target=self._run_batches, name=f"coldrow-batch-{index}", daemon=True)
            for index in range(policy.dense_threads + policy.spare_threads)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def queue_depth(self) -> int:
        return len(self._queue)

    def is_backed_up(self) -> bool:
        """Whether a request that comes now may wait for more than a moment."""
        if self._running < len(self._threads):
            return False
        return max(time.monotonic() - self.last_batch_at, self._queued_seconds / len(self._threads)) > _MOMENT_SECONDS

    def check_room(self, deadline: float | None) -> None:
        """Refuses a request that the queue has no room or no time for. It is cheap, so it can come first."""
        if error := self.overload(deadline):
            raise error

    def overload(
        self, deadline: float | None, waited_seconds: float = 0, awaited: int = 0
    ) -> ResourceExhaustedError | None:
        """Why a request must be refused, if it must. It has waited so long, behind so many that are not queued yet."""
        if not (self._queue or waited_seconds or awaited):
            return None
        wait_seconds = (self._queued_seconds + awaited * self._last_expected_seconds) / len(self._threads)
        if len(self._queue) >= self._policy.max_queue_requests:
            cause = f"{len(self._queue)} requests are waiting (--max-queue)"
        elif waited_seconds + wait_seconds > self._policy.max_queue_seconds:
            cause = f"the wait would be {(waited_seconds + wait_seconds) * 1e3:.0f} ms (--max-queue-ms)"
        # Half of the time left is kept for the work itself, and for the estimate being wrong.
        elif deadline is not None and len(self._queue) > 1 and 2 * wait_seconds > deadline - time.monotonic():
            cause = f"a wait of {wait_seconds * 1e3:.0f} ms would miss the request's deadline"
        else:
            return None
        return ResourceExhaustedError(f"The server is overloaded: {cause}. Send less, or add capacity.")

    def submit(self, request: Request, is_followed: bool = False) -> None:
        """`is_followed` says that another request has arrived and is about to be submitted."""
        with self._changed:
            if self._stopping:
                raise UnavailableError("The server is shutting down.")
            if self._queue:
                self.check_room(request.deadline)
            units = request.ids + request.samples + _UNITS_A_REQUEST
            request.queued_at = time.monotonic()
            request.expected_seconds = units * self._seconds_per_unit.get((request.model, request.kind), 0)
            self._last_expected_seconds = request.expected_seconds
            self._queue.append(request)
            self._queued_samples += request.samples
            self._queued_seconds += request.expected_seconds
            self._more_coming = is_followed
            if not self._gathering_until:
                self._changed.notify()
            elif self._due_at() < self._gathering_until:
                self._filled.notify()

    def stop(self) -> bool:
        """Finishes what is queued. Returns False if a batch is stuck."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
            self._filled.notify()
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def _run_batches(self) -> None:
        while True:
            with self._changed:
                while not self._queue or (pause := (due_at := self._due_at()) - time.monotonic()) > 0:
                    if self._stopping and not self._queue:
                        return
                    # One thread watches the clock for the batch that is filling. The others sleep.
                    if not self._queue or self._gathering_until:
                        if self._queue and due_at < self._gathering_until:
                            self._filled.notify()
                        self._changed.wait()
                        continue
                    self._gathering_until = due_at
                    self._filled.wait(pause)
                    self._gathering_until = 0.0
                requests = self._take()
                self._running += 1
                if self._queue:
                    self._changed.notify()
            self._run(requests)
            del requests  # An idle thread must not keep a request's memory, or its model.
            with self._changed:
                self._running -= 1
                # This thread looks at the queue next, and takes it at once if nothing else is running.

    def _due_at(self) -> float:
        """Until when the queue, which is not empty, should go on filling."""
        first, policy = self._queue[0], self._policy
        if not (self._running or self._more_coming) or self._queued_samples >= policy.max_batch_samples:
            return 0
        seconds = policy.max_wait_seconds * (_BACKLOG_WAITS if self._more_coming else 1)
        if self._running >= policy.dense_threads:  # A batch that starts early waits at the gate, and cannot grow.
            seconds = max(seconds, self._slack_seconds.get((first.model, first.kind), 0))
        return first.queued_at + min(seconds, _MOST_WAITS * policy.max_wait_seconds)

    def _take(self) -> list[Request]:
        """The oldest request, and those behind it that can share its batch."""
        first = self._queue.popleft()
        requests, passed = [first], []
        samples, ids, room_bytes = first.samples, first.ids, self._policy.max_batch_bytes - first.running_bytes
        while self._queue and first.batch_key is not None:
            request = self._queue[0]
            if request.batch_key == first.batch_key:
                samples, ids = samples + request.samples, ids + request.ids
                room_bytes -= request.running_bytes
                if samples > self._policy.max_batch_samples or ids > MAX_BATCH_IDS or room_bytes < 0:
                    break
                requests.append(self._queue.popleft())
            else:
                passed.append(self._queue.popleft())
        self._queue.extendleft(reversed(passed))

        now = self.last_batch_at = time.monotonic()
        for request in requests:
            request.queue_seconds = now - request.queued_at
            self._queued_samples -= request.samples
            self._queued_seconds -= request.expected_seconds
        if not self._queue:
            self._queued_seconds = 0.0
        return requests

    def _run(self, taken: list[Request]) -> None:
        started, requests, units = time.monotonic(), [], 0
        for request in taken:
            is_late = request.deadline is not None and started >= request.deadline
            if is_late or (request.is_wanted and not request.is_wanted()):
                _fail(request, DeadlineExceededError("The request was cancelled or ran out of time while it waited."))
            else:
                requests.append(request)
                units += request.ids + request.samples + _UNITS_A_REQUEST
        if not requests:
            return
        first = requests[0]
        assert first.run
        try:
            _, batch = first.run(requests, self._dense_gate)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They would keep the batch's memory.
            if len(requests) == 1 or isinstance(error, _OF_THE_WHOLE_BATCH):
                for request in requests:
                    _fail(request, error)
                return
        else:
            # One stall must not close the door, so the estimate starts low and rises by bounded steps.
            key, measured = (first.model, first.kind), (time.monotonic() - started) / units
            known = self._seconds_per_unit.get(key, min(measured, 1e-6))
            self._seconds_per_unit[key] = known + _SMOOTHING * (min(measured, 4 * known) - known)
            known = self._slack_seconds.get(key, 0)
            self._slack_seconds[key] = known + _SMOOTHING * (batch.dense_seconds - batch.sparse_seconds - known)
            return
        # Something in the batch is at fault. Halving finds it, and the others get their answers.
        self._run(requests[: len(requests) // 2])
        self._run(requests[len(requests) // 2 :])


def _fail(request: Request, error: Exception) -> None:
    try:
        if request.reply:
            request.reply(request, error, None)
    except Exception:
        log.exception("a reply could not be sent")
