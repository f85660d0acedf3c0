"""What every call goes through, whatever its protocol: access, admission, errors, metrics, the slow log."""

import functools
import logging
import queue
import secrets
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from google.protobuf.message import DecodeError, Message

from ..errors import (
    ColdrowError,
    DeadlineExceededError,
    InternalError,
    InvalidArgumentError,
    ResourceExhaustedError,
    StorageError,
)
from ..models.loaded_model import LoadedModel
from ..models.repository import Repository
from ..models.versions import WouldBlock
from ..result import Result
from ..runtime.batcher import Batcher, Job
from ..runtime.check import Call as CallKind
from ..runtime.scoring import DenseInputError
from ..wire.inputs import Inputs
from . import threads
from .access import Access, header
from .admission import CALL_BYTES, MESSAGE_COPIES, SMALL_BYTES, Admission, Share, Ticket
from .metrics import Metrics

log = logging.getLogger(__name__)

# open: probes. read: metadata. compute: a read that joins the queue. change: administration.
Level = Literal["open", "read", "compute", "change"]
_MAX_DETAILS_BYTES = 2000  # Clients drop a status whose header passes 8 KiB, and escaping can triple it.
_LOG_LINES_A_SECOND = 10
_NO_DEADLINE_SECONDS = 1e9
# A large message is decoded off the event loop. Meanwhile, ids of one byte may be widened to eight.
LARGE_MESSAGE_BYTES = 256 << 10
_WIDENING = 8
_WRITERS_COPIES = 5  # Of an update: two on its way to the writer, and three there.
# Calls that name a version which is not loaded move here, so that a slow disk holds no others up.
LOADS = Share(256, "calls wait for a version to be loaded")


class Work(NamedTuple):
    """What a `compute` handler returns: a request for the batcher, and how to make the reply from its answer."""

    model: LoadedModel
    kind: CallKind
    inputs: Inputs
    reply: Callable[[Result], Message]
    sequence: int | None = None  # To read the rows as they were after that update.


class Method(NamedTuple):
    level: Level
    handle: Callable[[Any, "Call"], Message | Work]
    is_counted: bool = True


class Route(NamedTuple):
    name: str  # "package.Service/Method"
    request_type: Any
    method: Method
    share: Share
    streams: bool


class CancelledError(ColdrowError):
    status = "CANCELLED"


Outcome = bytes | ColdrowError  # The reply, or why there is none.


@dataclass(eq=False, slots=True)
class Call:
    route: Route
    context: Any  # A grpc.ServicerContext, or the event loop's stand-in.
    respond: Callable[[Outcome], None]  # Called once, from any thread.
    repository: Repository
    began: float
    ticket: Ticket | None = None
    may_block: bool = True
    is_followed: bool = False  # Another call has arrived behind it.
    deadline: float | None = None
    model_name: str = ""
    request_id: str = ""
    held: LoadedModel | None = None

    def model(self, name: str, version: int = 0) -> LoadedModel:
        """The call holds it until it is answered."""
        served = self.repository.find(name)
        self.model_name = served.folder.name
        if self.held:
            self.release()
        self.held = served.hold(version, self.may_block)
        return self.held

    def release(self) -> None:
        model, self.held = self.held, None
        if model:
            model.release()


class Calls:
    def __init__(
        self,
        repository: Repository,
        batcher: Batcher,
        access: Access,
        admission: Admission,
        metrics: Metrics,
        slow_seconds: float,
    ) -> None:
        self._repository = repository
        self._batcher = batcher
        self._access = access
        self.admission = admission
        self._metrics = metrics
        self._slow_seconds = slow_seconds
        self._log_second = self._log_lines = 0

    def admit(
        self, route: Route, context: Any, respond: Callable[[Outcome], None], ticket: Ticket | None = None
    ) -> Call | None:
        """Refuses a call before its message is read, so that a refusal costs little. Otherwise it has a ticket."""
        call = Call(route, context, respond, self._repository, time.monotonic(), ticket)
        try:
            level = route.method.level
            if level == "change":
                self._access.check_change(context)
            elif level != "open":
                self._access.check_read(context)
            remaining = context.time_remaining()
            if remaining is not None and remaining < _NO_DEADLINE_SECONDS:
                call.deadline = call.began + remaining
            if level == "compute":
                self._batcher.check_room(call.deadline)
            call.ticket = ticket or self.admission.enter(route.share, context)
        except ColdrowError as error:
            self.admission.note_refusal(context)
            self.fail(call, error)
            return None
        return call

    def make_room(self, call: Call, data: bytes, share: Share | None = None) -> bool:
        """Counts a message that will wait or take long to decode, perhaps in another share. False refuses the call."""
        assert call.ticket
        try:
            level = call.route.method.level
            is_widened = len(data) > LARGE_MESSAGE_BYTES and level == "compute"
            copies = MESSAGE_COPIES + _WIDENING * is_widened + _WRITERS_COPIES * (level == "change")
            self.admission.hold(call.ticket, copies * len(data))
            if share:
                self.admission.move(call.ticket, share)
        except ResourceExhaustedError as error:
            self.fail(call, error)
            return False
        return True

    def start(self, call: Call, data: bytes) -> None:
        """Responds now, or from the batcher's thread once the work is done."""
        try:
            result = call.route.method.handle(_parse(call.route.request_type, data), call)
            if isinstance(result, Work):
                return self._submit(call, result, len(data))
            reply = result.SerializeToString()
        except WouldBlock:
            raise
        except Exception as error:
            return self.fail(call, error)
        return self._finish(call, reply)

    def fail(self, call: Call, error: BaseException, job: Job | None = None) -> None:
        if isinstance(error, ColdrowError):
            kind, details = type(error), str(error)
        elif isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            kind, details = ResourceExhaustedError, "The server ran out of memory. Send smaller requests."
        else:
            kind, details = InternalError, f"The server failed with {type(error).__name__}. Its log has the details."
        is_ours = kind.status == "INTERNAL" or not isinstance(error, ColdrowError)
        if (is_ours or isinstance(error, StorageError | DenseInputError)) and self._may_log():
            level = logging.WARNING if isinstance(error, DenseInputError) else logging.ERROR
            fields = {"method": call.route.name, "model": call.model_name, "error": str(error)}
            log.log(level, "request failed", extra=fields, exc_info=error if is_ours else None)
        traceback.clear_frames(error.__traceback__)  # They would keep the request's memory.
        self._finish(call, kind(details.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")), job)

    def abandon(self, call: Call) -> None:
        """For a call whose client has gone, or whose message gRPC has refused for its size."""
        expired = call.deadline is not None and time.monotonic() >= call.deadline
        self._finish(call, (DeadlineExceededError if expired else CancelledError)("The request did not arrive."))

    def threaded_handler(self, route: Route) -> Any:
        def on_refusal(error: ColdrowError) -> None:
            self.fail(Call(route, None, lambda _: None, self._repository, time.monotonic()), error)

        answer = functools.partial(self._answer_each, route)
        return threads.handler(self.admission, route.share, answer, route.streams, on_refusal)

    def _answer_each(self, route: Route, ticket: Ticket, receive: threads.Receive) -> Iterator[bytes]:
        outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        while True:
            if call := self.admit(route, ticket.context, outcomes.put, ticket):
                ticket.may_idle = route.streams and route.method.level == "change"
                if not self._start_on_arrival(call, receive()):
                    return
            if isinstance(outcome := outcomes.get(), ColdrowError):
                raise type(outcome)(*outcome.args)
            yield outcome
            del outcome
            if not route.streams:
                return

    def _start_on_arrival(self, call: Call, data: bytes | None) -> bool:
        """False at the end of a stream."""
        if data is None and call.route.streams:
            return False
        if data is None:
            self.abandon(call)
            return True
        call.began, call.may_block = time.monotonic(), False
        try:
            if self.make_room(call, data):
                self.start(call, data)
        except WouldBlock:
            call.may_block = True
            if self.make_room(call, data, LOADS):
                self.start(call, data)
        return True

    def _submit(self, call: Call, work: Work, message_bytes: int) -> None:
        assert call.ticket
        request = work.model.check(work.kind, work.inputs)
        if work.sequence is not None:
            request = request._replace(sequence=work.sequence)
        beyond_its_batch = request.running_bytes - self.admission.memory.batch_bytes
        if (queued_bytes := 2 * message_bytes + request.queued_bytes) > SMALL_BYTES or beyond_its_batch > 0:
            self.admission.hold(call.ticket, queued_bytes + max(0, beyond_its_batch))
        on_done = functools.partial(self._reply, call, work.reply)
        self._batcher.submit(Job(work.model, request, call.deadline, call.context.is_active, on_done), call.is_followed)

    def _reply(self, call: Call, make: Callable[[Result], Message], job: Job, result: Result | Exception) -> None:
        if isinstance(result, Exception):
            return self.fail(call, result, job)
        try:
            reply = make(result).SerializeToString()
        except Exception as error:
            return self.fail(call, error, job)
        return self._finish(call, reply, job)

    def _finish(self, call: Call, outcome: Outcome, job: Job | None = None) -> None:
        call.release()
        ticket, reply_bytes = call.ticket, len(outcome) if isinstance(outcome, bytes) else 0
        if ticket and (reply_bytes > SMALL_BYTES or ticket.held_bytes > CALL_BYTES):
            try:
                self.admission.hold_reply(ticket, reply_bytes)
            except ResourceExhaustedError as error:
                outcome = ResourceExhaustedError(*error.args)
        # Counted first, so that a client which has its answer also finds it in the metrics.
        seconds, status = time.monotonic() - call.began, "OK" if isinstance(outcome, bytes) else outcome.status
        if call.route.method.is_counted:
            self._metrics.count_call(call.model_name, call.route.name, status, seconds, job, call.began)
        if job and seconds >= self._slow_seconds and self._may_log():
            _log_slow(call, status, seconds, job)
        call.respond(outcome)

    def _may_log(self) -> bool:
        second = int(time.monotonic())
        self._log_lines = self._log_lines + 1 if second == self._log_second else 1
        self._log_second = second
        return self._log_lines <= _LOG_LINES_A_SECOND


def _parse(request_type: Any, data: bytes) -> Any:
    try:
        return request_type.FromString(data)
    except DecodeError:
        raise InvalidArgumentError(f"The message is not a valid {request_type.DESCRIPTOR.full_name}.") from None


def _log_slow(call: Call, status: str, seconds: float, job: Job) -> None:
    stages = {"total": seconds, "decode": job.queued_at - call.began, "queue": job.queue_seconds}
    if job.cost:
        stages |= {"sparse": job.cost.sparse_seconds, "read": job.cost.read_seconds, "dense": job.cost.dense_seconds}
    fields = {
        "request_id": (call.request_id or header(call.context, "x-request-id") or secrets.token_hex(8))[:200],
        "method": call.route.name,
        "model": call.model_name,
        "version": job.model.version,
        "status": status,
        "samples": job.request.sparse.samples,
        "ids": job.request.ids,
        "batch_requests": job.batch_requests,
        "reads": job.cost.reads if job.cost else 0,
    }
    log.warning("slow request", extra=fields | {f"{name}_ms": round(s * 1e3, 3) for name, s in stages.items()})
