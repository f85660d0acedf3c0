"""OpenTelemetry spans for calls. Only a server with --otlp-endpoint imports this file.

The request's way knows nothing of spans. A batch's stages are seen from outside: its dense part runs inside the dense
gate, and what comes before the gate is lookups.
"""

import functools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, Tracer, get_current_span, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ..devices.batch import Batch
from ..devices.shard_servers import CALL_WATCHER
from ..errors import ColdrowError, ResourceExhaustedError
from ..result import Result
from ..runtime.request import Gate, Request, Run
from ..wire.remote_servers import RemoteServer
from ..wire.trace_context import Headers, trace_headers
from .access import header
from .calls import Call, Calls, Outcome, Route

_POOL = "coldrow.links.v1.Shards/Pool"
_LONGEST_TEXT = 200
_PROPAGATOR = TraceContextTextMapPropagator()


@dataclass(eq=False, slots=True)
class _Trace:
    """One call's part of a trace."""

    span: Span
    began_ns: int  # On the wall clock.
    request: Request | None = None
    stages: "_Stages | None" = None  # Of the batch that has taken the request.


class TracedCalls(Calls):
    def __init__(self, tracer: Tracer, sample_percent: float, *of_calls: Any) -> None:
        super().__init__(*of_calls)
        self._tracer, self._sample_percent = tracer, sample_percent
        # Both hold only what is between `enqueue` and `_finish`. None stands for a call that is not traced.
        self._of_call: dict[Call, _Trace | None] = {}
        self._of_request: dict[Request, _Trace] = {}

    def enqueue(self, call: Call, request: Request) -> None:
        self._of_call[call] = trace = self._begin(call)
        if trace:
            trace.request, self._of_request[request] = request, trace
        assert request.run
        request.run = functools.partial(self._run, request.run)  # Any request may lead a batch that has a traced one.
        super().enqueue(call, request)

    def shed(self, route: Route, context: Any, error: ResourceExhaustedError) -> ColdrowError:
        outcome, call = (
            super().shed(route, context, error),
            Call(route, context, lambda _: None, self, time.monotonic()),
        )
        if trace := self._begin(call):
            self._describe(trace, call, None)
            _respond(call.respond, trace.span, outcome)
        return outcome

    def _run(self, run: Run, requests: list[Request], dense_gate: Gate) -> tuple[list[Result], Batch]:
        if not (traces := [trace for request in requests if (trace := self._of_request.get(request))]):
            return run(requests, dense_gate)
        stages = _Stages(self._tracer, [trace.span for trace in traces], dense_gate)
        for trace in traces:
            trace.stages = stages
        watching = CALL_WATCHER.set(stages.shard_call)
        try:
            return run(requests, stages)
        except Exception as error:
            stages.end(error)
            raise
        finally:
            CALL_WATCHER.reset(watching)

    def _finish(self, call: Call, outcome: Outcome, request: Request | None = None, batch: Batch | None = None) -> None:
        if trace := self._of_call.pop(call) if call in self._of_call else self._begin(call):
            self._describe(trace, call, batch)
            call.respond = functools.partial(_respond, call.respond, trace.span)
        super()._finish(call, outcome, request, batch)

    def _begin(self, call: Call) -> _Trace | None:
        """A caller that has a trace decides. Of the other requests, a share starts one."""
        route, caller = call.route, Context()
        if call.context and (parent := header(call.context, "traceparent")):
            caller = _PROPAGATOR.extract({"traceparent": parent, "tracestate": header(call.context, "tracestate")})
        if (of_caller := get_current_span(caller).get_span_context()).is_valid:
            is_traced = of_caller.trace_flags.sampled
        else:  # For a shard server's calls, the front has decided.
            is_request = route.method.level == "compute" and route.name != _POOL
            is_traced = is_request and 100 * random.random() < self._sample_percent
        if not is_traced:
            return None
        began_ns = time.time_ns() - round(1e9 * (time.monotonic() - call.began))
        return _Trace(self._tracer.start_span(route.name, caller, SpanKind.SERVER, start_time=began_ns), began_ns)

    def _describe(self, trace: _Trace, call: Call, batch: Batch | None) -> None:
        span, request = trace.span, trace.request
        facts: dict[str, Any] = {"model": call.model_name, "version": call.held and call.held.version}
        if call.context:
            facts["request_id"] = (call.request_id or header(call.context, "x-request-id"))[:_LONGEST_TEXT]
        if trace.stages:
            trace.stages.end()
        if request:
            del self._of_request[request]
            facts |= {"samples": request.samples, "ids": request.ids}
        if request and request.queued_at:
            inside, queued_ns = (
                set_span_in_context(span),
                trace.began_ns + round(1e9 * (request.queued_at - call.began)),
            )
            self._tracer.start_span("decode", inside, start_time=trace.began_ns).end(queued_ns)
            taken_ns = queued_ns + round(1e9 * request.queue_seconds)
            self._tracer.start_span("queue", inside, start_time=queued_ns).end(taken_ns)
        if batch:
            facts |= {
                "batch.requests": len(batch.samples),
                "batch.samples": sum(batch.samples),
                "batch.reads": batch.reads,
                "batch.read_seconds": batch.read_seconds,
                "batch.nan_scores": batch.nan_scores,
                "batch.slow_path": batch.slow_path,
                "update_sequence": batch.sequence,
            }
        span.set_attributes({f"coldrow.{name}": fact for name, fact in facts.items() if fact not in (None, "")})


class _Stages:
    """Stands in for one batch's dense gate, and gives each traced request a span for each stage of the batch."""

    def __init__(self, tracer: Tracer, calls: list[Span], gate: Gate) -> None:
        self._tracer, self._calls, self._gate = tracer, calls, gate
        self._open: list[Span] = []
        self._ended_ns = time.time_ns()
        self._begin("lookups", self._ended_ns)

    def __enter__(self) -> None:
        self._look_up()
        self.end()
        self._gate.__enter__()
        self._begin("dense part", time.time_ns())

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._gate.__exit__(kind, error, traceback)
        self.end(error)

    def end(self, error: BaseException | None = None) -> None:
        """Ends the stage that is under way. An error's text may hold another caller's ids, so it stays out."""
        spans, self._open, self._ended_ns = self._open, [], time.time_ns()
        for span in spans:
            if error:
                span.set_status(StatusCode.ERROR, type(error).__name__)
            span.end(self._ended_ns)

    def shard_call(self, replica: RemoteServer) -> tuple[Headers, Callable[[Any], None]]:
        """A call carries one trace, which is the first request's. The others' spans link to that one."""
        self._look_up()
        facts = {"coldrow.shard": replica.shard, "coldrow.replica": replica.replica}
        spans: list[Span] = []
        for stage in self._open:
            links = [Link(span.get_span_context()) for span in spans[:1]]
            spans.append(self._tracer.start_span(_POOL, set_span_in_context(stage), SpanKind.CLIENT, facts, links))

        def end(call: Any) -> None:
            code, ended_ns = call.code(), time.time_ns()
            for span in spans:
                span.set_attribute("coldrow.status", code.name)
                if code not in (grpc.StatusCode.OK, grpc.StatusCode.CANCELLED):  # The slower of two replicas is.
                    span.set_status(StatusCode.ERROR, code.name)
                span.end(ended_ns)

        return trace_headers(spans[0]), end

    def _look_up(self) -> None:
        """`rank` takes many candidates in slices, so lookups may have followed a dense part."""
        if not self._open:
            self._begin("lookups", self._ended_ns)

    def _begin(self, name: str, at_ns: int) -> None:
        self._open = [self._tracer.start_span(name, set_span_in_context(c), start_time=at_ns) for c in self._calls]


def _respond(respond: Callable[[Outcome], None], span: Span, outcome: Outcome) -> None:
    span.set_attribute("coldrow.status", outcome.status if isinstance(outcome, ColdrowError) else "OK")
    if isinstance(outcome, ColdrowError):
        span.set_status(StatusCode.ERROR, str(outcome))
    span.end()
    respond(outcome)
