"""What every call goes through, whatever its protocol: access, admission, errors, metrics, the slow log."""

import functools
import logging
import queue
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import grpc
from google.protobuf.message import DecodeError, Message

from ..errors import ColdrowError, InvalidArgumentError, StorageError
from ..inputs import Inputs
from ..result import Result
from ..runtime.batcher import Batcher, Job
from ..runtime.model import LoadedModel
from ..runtime.repository import Repository
from ..runtime.request import Call as CallKind
from .access import Access, header
from .metrics import Metrics

log = logging.getLogger(__name__)

# open: probes. read: metadata. compute: a read that joins the queue. change: administration.
Level = Literal["open", "read", "compute", "change"]
_MAX_DETAILS_BYTES = 2000  # Clients drop a status whose header passes 8 KiB, and escaping can triple it.
_LOG_LINES_A_SECOND = 10
_NO_DEADLINE_SECONDS = 1e9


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


class Route(NamedTuple):
    name: str  # "package.Service/Method"
    request_type: Any
    method: Method


class Outcome(NamedTuple):
    status: str
    details: str = ""
    reply: bytes = b""


class WouldBlock(Exception):
    """A call that may not block needs a version that has to be loaded first. Nothing has been done for it."""


@dataclass(eq=False, slots=True)
class Call:
    route: Route
    context: Any  # A grpc.ServicerContext, or the event loop's stand-in.
    respond: Callable[[Outcome], None]  # Called once, from any thread.
    repository: Repository
    began: float
    may_block: bool = True
    is_followed: bool = False  # Another call has arrived behind it.
    deadline: float | None = None
    model_name: str = ""
    request_id: str = ""

    def model(self, name: str, version: int = 0) -> LoadedModel:
        served = self.repository.find(name)
        self.model_name = served.folder.name
        if version and not self.may_block and all(model.version != version for model in served.loaded()):
            raise WouldBlock
        return served.get(version)


class Calls:
    def __init__(
        self, repository: Repository, batcher: Batcher, access: Access, metrics: Metrics, slow_seconds: float
    ) -> None:
        self._repository = repository
        self._batcher = batcher
        self._access = access
        self._metrics = metrics
        self._slow_seconds = slow_seconds
        self._log_second = self._log_lines = 0

    def admit(self, route: Route, context: Any, respond: Callable[[Outcome], None]) -> Call | None:
        """Refuses a call before its message is parsed, so that a refusal costs little."""
        call = Call(route, context, respond, self._repository, time.monotonic())
        try:
            level = route.method.level
            if level == "change":
                self._access.check_change(context)
            elif level != "open":
                self._access.check_read(context)
            if level == "compute":
                remaining = context.time_remaining()
                if remaining is not None and remaining < _NO_DEADLINE_SECONDS:
                    call.deadline = call.began + remaining
                self._batcher.check_room(call.deadline)
        except ColdrowError as error:
            self.fail(call, error)
            return None
        return call

    def start(self, call: Call, data: bytes) -> None:
        """Responds now, or from the batcher's thread once the work is done."""
        try:
            result = call.route.method.handle(_parse(call.route.request_type, data), call)
            if isinstance(result, Work):
                request = result.model.check(result.kind, result.inputs)
                if result.sequence is not None:
                    request = request._replace(sequence=result.sequence)
                on_done = functools.partial(self._reply, call, result.reply)
                job = Job(result.model, request, call.deadline, call.context.is_active, on_done)
                return self._batcher.submit(job, call.is_followed)
            reply = result.SerializeToString()
        except WouldBlock:
            raise
        except Exception as error:
            return self.fail(call, error)
        return self._finish(call, Outcome("OK", reply=reply))

    def fail(self, call: Call, error: BaseException, job: Job | None = None) -> None:
        if isinstance(error, ColdrowError):
            status, details = error.status, str(error)
        elif isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            status, details = "RESOURCE_EXHAUSTED", "The server ran out of memory. Send smaller requests."
        else:
            status, details = "INTERNAL", f"The server failed with {type(error).__name__}. Its log has the details."
        if (status == "INTERNAL" or isinstance(error, StorageError)) and self._may_log():
            fields = {"method": call.route.name, "model": call.model_name, "error": str(error)}
            log.error("request failed", extra=fields, exc_info=error if status == "INTERNAL" else None)
        details = details.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")
        self._finish(call, Outcome(status, details), job)

    def abandon(self, call: Call) -> None:
        """For a call whose client has gone, or whose message gRPC has refused for its size."""
        expired = call.deadline is not None and time.monotonic() >= call.deadline
        self._finish(call, Outcome("DEADLINE_EXCEEDED" if expired else "CANCELLED", "The request did not arrive."))

    def threaded_handler(self, route: Route, streams: bool) -> Any:
        """For grpcio's own server, where a thread waits for each call."""

        def handle(data: bytes, context: grpc.ServicerContext) -> bytes:
            outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
            if call := self.admit(route, context, outcomes.put):
                self.start(call, data)
            outcome = outcomes.get()
            if outcome.status != "OK":
                context.abort(grpc.StatusCode[outcome.status], outcome.details)
            return outcome.reply

        def handle_each(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            for data in messages:
                yield handle(data, context)

        if streams:
            return grpc.stream_stream_rpc_method_handler(handle_each)
        return grpc.unary_unary_rpc_method_handler(handle)

    def _reply(self, call: Call, make: Callable[[Result], Message], job: Job, result: Result | Exception) -> None:
        if isinstance(result, Exception):
            return self.fail(call, result, job)
        try:
            reply = make(result).SerializeToString()
        except Exception as error:
            return self.fail(call, error, job)
        return self._finish(call, Outcome("OK", reply=reply), job)

    def _finish(self, call: Call, outcome: Outcome, job: Job | None = None) -> None:
        # Counted first, so that a client which has its answer also finds it in the metrics.
        seconds = time.monotonic() - call.began
        self._metrics.count_call(call.model_name, call.route.name, outcome.status, seconds, job, call.began)
        if job and seconds >= self._slow_seconds and self._may_log():
            _log_slow(call, outcome.status, seconds, job)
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
