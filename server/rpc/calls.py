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

from ..devices.batch import LATEST, Batch
from ..errors import (
    ColdrowError,
    DeadlineExceededError,
    InternalError,
    InvalidArgumentError,
    ResourceExhaustedError,
    StorageError,
    UnavailableError,
)
from ..models.loaded_model import LoadedModel
from ..models.repository import Repository
from ..models.versions import ServedModel, WouldBlock
from ..result import Result
from ..runtime.batcher import Batcher
from ..runtime.pipeline import Pipeline
from ..runtime.request import Kind, Reply, Request
from ..runtime.scoring import DenseInputError
from ..wire.channels import SPLIT_KEY_HEADER
from ..wire.inputs import Inputs
from ..wire.ranking import Ranking
from . import threads
from .access import Access, header
from .admission import CALL_BYTES, MESSAGE_COPIES, SMALL_BYTES, Admission, Share, Ticket
from .metrics import Metrics
from .shadows import Repeat, Shadows

log = logging.getLogger(__name__)

# open: probes. read: metadata. compute: a read that joins the queue. change: administration.
Level = Literal["open", "read", "compute", "change"]
_MAX_DETAILS_BYTES = 2000  # Clients drop a status whose header passes 8 KiB, and escaping can triple it.
_LOG_LINES_A_SECOND = 10
_NO_DEADLINE_SECONDS = 1e9
_UPDATE_WAIT_SECONDS, _UPDATE_POLL_SECONDS = 1, 0.002
# A large message is decoded off the event loop. Meanwhile, ids of one byte may be widened to eight.
LARGE_MESSAGE_BYTES = 256 << 10
_WIDENING = 8
_WRITERS_COPIES = 5  # Of an update: two on its way to the writer, and three there.
# Calls that name a version which is not loaded, or an update which has not come, move here and hold no others up.
LOADS = Share(256, "calls wait for a version to be loaded or for an update")


class Method(NamedTuple):
    level: Level
    handle: Callable[[Any, "Call"], Message | bytes | None]  # A `compute` handler ends with `Call.answer` instead.
    is_counted: bool = True


class Route(NamedTuple):
    name: str  # "package.Service/Method"
    request_type: Any  # None on the HTTP port, whose handlers take and give bytes.
    method: Method
    share: Share
    streams: bool


class CancelledError(ColdrowError):
    status = "CANCELLED"


Encode = Callable[[Result], Message | bytes]  # It makes a protocol's response.
Outcome = bytes | ColdrowError  # The reply, or why there is none.


@dataclass(eq=False, slots=True)
class Call:
    route: Route
    context: Any  # A grpc.ServicerContext, or the event loop's stand-in.
    respond: Callable[[Outcome], None]  # Called once, from any thread.
    calls: "Calls"
    began: float
    ticket: Ticket | None = None
    may_block: bool = True
    is_followed: bool = False  # Another call has arrived behind it.
    deadline: float | None = None
    model_name: str = ""
    request_id: str = ""
    message_bytes: int = 0
    held: LoadedModel | None = None
    drawn: tuple[ServedModel, int, int] | None = None  # From a split: the version that answers, and its shadow.

    def model(self, name: str, version: int = 0, split_key: str = "") -> LoadedModel:
        """The call holds it until it is answered."""
        served = self.calls.repository.find(name)
        self.model_name = served.folder.name
        if earlier := self.held:
            self.held = None
            earlier.release()
        if (split := served.policy.split) and not version and self.route.method.level == "compute":
            key = split_key or header(self.context, SPLIT_KEY_HEADER)
            self.drawn = self.drawn or (served, *served.draw_versions(split, key))  # A call may start twice.
            version = self.drawn[1]
        self.held = served.hold(version, self.may_block)
        return self.held

    def model_with(self, name: str, version: int, sequence: int) -> LoadedModel:
        """As `model`, once its rows include that update. Not for a front, whose rows are elsewhere."""
        while (reached := (model := self.model(name, version)).engine.sequence()) < sequence:
            if model.overlay is None or time.monotonic() > self.began + _UPDATE_WAIT_SECONDS:
                raise UnavailableError(f"This server has the updates up to {reached}, and not yet {sequence}.")
            if not self.may_block:
                raise WouldBlock
            time.sleep(_UPDATE_POLL_SECONDS)
        return model

    def answer(self, kind: Kind, inputs: Inputs | Ranking, encode: Encode, sequence: int = LATEST) -> None:
        """Sends the inputs through the pipeline of the call's model. A batch thread then responds with `encode`."""
        assert self.held
        enqueue = functools.partial(self.calls.enqueue, self)
        reply: Reply = functools.partial(self.calls.reply, self, encode)
        if self.drawn and self.drawn[2]:

            def repeat(pipeline: Pipeline, enqueue: Callable[[Request], None], reply: Reply) -> None:
                pipeline.answer(kind, inputs, enqueue, reply, sequence)

            reply = functools.partial(self.calls.reply_and_shadow, self, reply, repeat)
        self.held.pipeline.answer(kind, inputs, enqueue, reply, sequence)


class Calls:
    """`TracedCalls` in rpc/spans.py overrides a few methods, so that a server without tracing pays nothing."""

    def __init__(
        self,
        repository: Repository,
        batcher: Batcher,
        access: Access,
        admission: Admission,
        metrics: Metrics,
        slow_seconds: float,
    ) -> None:
        self.repository = repository
        self.batcher = batcher
        self._access = access
        self.admission = admission
        self._metrics = metrics
        self._shadows = Shadows(batcher, admission, metrics)
        self._slow_seconds = slow_seconds
        self._log_second = self._log_lines = 0

    def admit(
        self, route: Route, context: Any, respond: Callable[[Outcome], None], ticket: Ticket | None = None
    ) -> Call | None:
        """Refuses a call before its message is read, so that a refusal costs little. Otherwise it has a ticket."""
        call = Call(route, context, respond, self, time.monotonic(), ticket)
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
                self.batcher.check_room(call.deadline)
            call.ticket = ticket or self.admission.enter(route.share, context)
        except ColdrowError as error:
            if route.request_type:
                self.admission.note_refusal(context)
            self.fail(call, error)
            return None
        return call

    def shed(self, route: Route, context: Any, error: ResourceExhaustedError) -> ColdrowError:
        """Counts a call that an overloaded server turns away, in less time than `admit` takes. Returns its outcome."""
        outcome: ColdrowError = error
        try:
            self._access.check_read(context)
        except ColdrowError as denial:
            outcome = type(denial)(*denial.args)
        self.admission.note_refusal(context)
        self._metrics.count_call("", 0, route.name, outcome.status, 0, 0, None, None)
        return outcome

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
        """Responds now, unless the handler has passed the call on with `Call.answer`."""
        route, call.message_bytes = call.route, len(data)
        try:
            try:
                message = route.request_type.FromString(data) if route.request_type else data
            except DecodeError:
                name = route.request_type.DESCRIPTOR.full_name
                raise InvalidArgumentError(f"The message is not a valid {name}.") from None
            if (response := route.method.handle(message, call)) is None:
                return None
            reply = response if isinstance(response, bytes) else response.SerializeToString()
        except WouldBlock:
            raise
        except Exception as error:
            return self.fail(call, error)
        return self._finish(call, reply)

    def fail(
        self, call: Call, error: BaseException, request: Request | None = None, batch: Batch | None = None
    ) -> None:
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
        self._finish(
            call, kind(details.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")), request, batch
        )

    def abandon(self, call: Call) -> None:
        """For a call whose client has gone, or whose message gRPC has refused for its size."""
        expired = call.deadline is not None and time.monotonic() >= call.deadline
        self._finish(call, (DeadlineExceededError if expired else CancelledError)("The request did not arrive."))

    def threaded_handler(self, route: Route) -> Any:
        def on_refusal(error: ColdrowError) -> None:
            self.fail(Call(route, None, lambda _: None, self, time.monotonic()), error)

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

    def enqueue(self, call: Call, request: Request) -> None:
        assert call.ticket
        beyond_its_batch = request.running_bytes - self.admission.memory.batch_bytes
        if (queued_bytes := 2 * call.message_bytes + request.queued_bytes) > SMALL_BYTES or beyond_its_batch > 0:
            self.admission.hold(call.ticket, queued_bytes + max(0, beyond_its_batch))
        request.deadline, request.is_wanted = call.deadline, call.context.is_active
        self.batcher.submit(request, call.is_followed)

    def reply(
        self, call: Call, encode: Encode, request: Request, result: Result | Exception, batch: Batch | None
    ) -> None:
        if isinstance(result, Exception):
            return self.fail(call, result, request)
        try:
            response = encode(result)
            reply = response if isinstance(response, bytes) else response.SerializeToString()
        except Exception as error:
            return self.fail(call, error, request, batch)
        return self._finish(call, reply, request, batch)

    def reply_and_shadow(
        self,
        call: Call,
        reply: Reply,
        repeat: Repeat,
        request: Request,
        result: Result | Exception,
        batch: Batch | None,
    ) -> None:
        assert call.drawn
        reply(request, result, batch)
        if not isinstance(result, Exception):
            self._shadows.send(call.drawn[0], call.drawn[2], repeat, result, call.message_bytes)

    def _finish(self, call: Call, outcome: Outcome, request: Request | None = None, batch: Batch | None = None) -> None:
        model, call.held = call.held, None
        if model:
            model.release()
        ticket, reply_bytes = call.ticket, len(outcome) if isinstance(outcome, bytes) else 0
        if ticket and (reply_bytes > SMALL_BYTES or ticket.held_bytes > CALL_BYTES):
            try:
                self.admission.hold_reply(ticket, reply_bytes)
            except ResourceExhaustedError as error:
                outcome = ResourceExhaustedError(*error.args)
        # Counted first, so that a client which has its answer also finds it in the metrics.
        seconds, status = time.monotonic() - call.began, "OK" if isinstance(outcome, bytes) else outcome.status
        if call.route.method.is_counted:
            version = model.version if model and call.route.method.level == "compute" else 0
            self._metrics.count_call(
                call.model_name, version, call.route.name, status, seconds, call.began, request, batch
            )
        if request and seconds >= self._slow_seconds and self._may_log():
            _log_slow(call, status, seconds, request, batch)
        call.respond(outcome)

    def _may_log(self) -> bool:
        second = int(time.monotonic())
        self._log_lines = self._log_lines + 1 if second == self._log_second else 1
        self._log_second = second
        return self._log_lines <= _LOG_LINES_A_SECOND


def _log_slow(call: Call, status: str, seconds: float, request: Request, batch: Batch | None) -> None:
    stages = {"total": seconds, "decode": request.queued_at - call.began, "queue": request.queue_seconds}
    if batch:
        stages |= {"sparse": batch.sparse_seconds, "read": batch.read_seconds, "dense": batch.dense_seconds}
    fields = {
        "request_id": (call.request_id or header(call.context, "x-request-id") or secrets.token_hex(8))[:200],
        "method": call.route.name,
        "model": call.model_name,
        "version": request.version,
        "status": status,
        "samples": request.samples,
        "ids": request.ids,
        "batch_requests": len(batch.bags) if batch else 0,
        "reads": batch.reads if batch else 0,
    }
    log.warning("slow request", extra=fields | {f"{name}_ms": round(s * 1e3, 3) for name, s in stages.items()})
