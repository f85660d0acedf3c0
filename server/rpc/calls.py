"""What every call goes through, whatever its protocol: access, admission, errors, metrics, the slow log."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError, Message

from ..errors import ColdrowError, InvalidArgumentError, StorageError
from ..inputs import Inputs
from ..runtime.batcher import Batcher, Job
from ..runtime.model import Answer, LoadedModel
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


class Method(NamedTuple):
    level: Level
    handle: Callable[[Any, "Call"], Message]


class Call:
    """A handler's view of one call."""

    __slots__ = ("_calls", "context", "deadline", "job", "model_name", "request_id")

    def __init__(self, calls: "Calls", context: grpc.ServicerContext) -> None:
        self._calls = calls
        self.context = context
        self.deadline: float | None = None
        self.job: Job | None = None
        self.model_name = self.request_id = ""

    def model(self, name: str, version: int = 0) -> LoadedModel:
        served = self._calls.repository.find(name)
        self.model_name = served.folder.name
        return served.get(version)

    def answer(self, model: LoadedModel, kind: CallKind, inputs: Inputs) -> Answer:
        self.job = Job(model, model.check(kind, inputs), self.deadline, self.context.is_active)
        return self._calls.batcher.answer(self.job)


class Calls:
    def __init__(
        self, repository: Repository, batcher: Batcher, access: Access, metrics: Metrics, slow_seconds: float
    ) -> None:
        self.repository = repository
        self.batcher = batcher
        self._access = access
        self._metrics = metrics
        self._slow_seconds = slow_seconds
        self._log_second = self._log_lines = 0

    def add_service(self, server: grpc.Server, service: ServiceDescriptor, methods: Mapping[str, Method]) -> None:
        handlers: dict[str, Any] = {}
        for name, method in methods.items():
            request_type = message_factory.GetMessageClass(service.methods_by_name[name].input_type)
            handlers[name] = grpc.unary_unary_rpc_method_handler(
                self._handler(f"{service.full_name}/{name}", request_type, method)
            )
        server.add_registered_method_handlers(service.full_name, handlers)

    def _handler(self, name: str, request_type: Any, method: Method) -> Callable[[bytes, Any], bytes]:
        def handle(data: bytes, context: grpc.ServicerContext) -> bytes:
            began, call, status, reply = time.monotonic(), Call(self, context), "OK", b""
            try:
                # The message is parsed only now, so a refusal costs little.
                self._admit(method.level, call, began)
                reply = method.handle(_parse(request_type, data), call).SerializeToString()
            except Exception as error:
                status = self._fail(name, call, error)
            seconds = time.monotonic() - began
            self._metrics.count_call(call.model_name, name, status, seconds, call.job, began)
            if seconds >= self._slow_seconds and call.job and self._may_log():
                _log_slow(name, status, seconds, call, call.job, began)
            return reply

        return handle

    def _admit(self, level: Level, call: Call, now: float) -> None:
        if level == "change":
            self._access.check_change(call.context)
        elif level != "open":
            self._access.check_read(call.context)
        if level == "compute":
            remaining = call.context.time_remaining()
            if remaining is not None and remaining < _NO_DEADLINE_SECONDS:
                call.deadline = now + remaining
            self.batcher.check_room(call.deadline)

    def _fail(self, method: str, call: Call, error: Exception) -> str:
        if isinstance(error, ColdrowError):
            status, details = error.status, str(error)
        elif isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            status, details = "RESOURCE_EXHAUSTED", "The server ran out of memory. Send smaller requests."
        else:
            status, details = (
                "INTERNAL",
                f"The server failed with {type(error).__name__}. Its log has the details.",
            )
        if (status == "INTERNAL" or isinstance(error, StorageError)) and self._may_log():
            fields = {"method": method, "model": call.model_name, "error": str(error)}
            log.error("request failed", extra=fields, exc_info=status == "INTERNAL")
        call.context.set_code(grpc.StatusCode[status])
        call.context.set_details(details.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore"))
        return status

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


def _log_slow(method: str, status: str, seconds: float, call: Call, job: Job, began: float) -> None:
    stages = {"total": seconds, "decode": max(0, job.queued_at - began), "queue": job.queue_seconds}
    if job.cost:
        stages |= {
            "sparse": job.cost.sparse_seconds,
            "read": job.cost.read_seconds,
            "dense": job.cost.dense_seconds,
        }
    fields = {
        "request_id": (call.request_id or header(call.context, "x-request-id") or secrets.token_hex(8))[:200],
        "method": method,
        "model": call.model_name,
        "version": job.model.version,
        "status": status,
        "samples": job.request.sparse.samples,
        "ids": job.request.ids,
        "batch_requests": job.batch_requests,
        "reads": job.cost.reads if job.cost else 0,
    }
    log.warning("slow request", extra=fields | {f"{name}_ms": round(s * 1e3, 3) for name, s in stages.items()})
