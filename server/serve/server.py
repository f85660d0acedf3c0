"""Puts a server together, and runs it until it is told to stop."""

import dataclasses
import functools
import gc
import logging
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _native
from ..config.settings import Settings
from ..devices.gpu_health import GpuWatch
from ..devices.shard_servers import ShardServers
from ..errors import InvalidArgumentError
from ..kernels.memory import Memory
from ..models.footprint import Budget, Provision
from ..models.loaded_model import Host
from ..models.loader import Loader
from ..models.repository import Repository
from ..models.versions import VersionPolicy
from ..rpc import routes
from ..rpc.access import Access, server_credentials, tls_context
from ..rpc.admission import Admission
from ..rpc.calls import Calls, Method
from ..rpc.event_loop import EventLoop
from ..rpc.metrics import Metrics
from ..rpc.services import admin, health, inference, kserve, predictor, replication, shards, triton, updates
from ..rpc.threads import threaded_server
from ..runtime.batcher import Batcher, BatchPolicy
from ..system.allocator import keep_freed_memory, limit_arenas
from ..system.signals import STOPPING_SECONDS, StopSignal, exit_within
from ..updates.writer.client import WriterClient
from ..wire import grpc_internals
from ..wire.remote_servers import RemoteServers
from .capacity import Capacity, capacity_of
from .host import make_host
from .listen import address_of, announce, bind_port, cannot_listen, connection_options, reserve_port
from .metrics_port import Registry, serve_metrics
from .probes import ReportReady

if TYPE_CHECKING:
    from ..rpc.http.port import HttpPort
    from .otlp import SpanExport

log = logging.getLogger(__name__)

_MOST_UNSEEN_CALLS = 10_000
_TICK_SECONDS = 0.25
_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # Calls leave no cycles, and those under way would keep passing the usual 700.


class Server:
    """A server of one process. `Worker` overrides the steps that differ when there are several."""

    def __init__(
        self,
        settings: Settings,
        writer: WriterClient | None,
        provision: Provision,
        memory: Memory | None = None,
        loader_type: type[Loader] = Loader,
    ) -> None:
        self._settings = settings
        if provision.batch_bytes:
            limit_arenas(settings.batch_threads(has_gpu=False))
        self._draining = self._has_started = False
        self._report_ready: ReportReady = lambda _: None
        self._metrics_port: int | None = None
        if settings.workers == 1:
            reserve_port(settings).close()  # Loading may take minutes, so a taken port is reported first.
            if settings.http_port:
                reserve_port(settings, "http_port").close()
        access, self._credentials = Access(settings), server_credentials(settings)
        self._span_export: SpanExport | None
        calls_type, self._span_export = _traced_calls(settings) if settings.otlp_endpoint else (Calls, None)
        self._remote_servers = RemoteServers(settings) if settings.addresses else None
        capacity = capacity_of(settings, provision)
        host = make_host(
            settings, memory, Budget(dataclasses.replace(provision, workers=settings.workers), capacity.files)
        )
        host = dataclasses.replace(host, request_memory=capacity.memory)
        self._gpu = host.gpu
        if not _native.meter_tensors():
            log.warning("the dense part's tensors cannot be measured, so they do not count against the memory")
        if self._remote_servers and settings.is_front:
            host = dataclasses.replace(host, shard_servers=ShardServers(self._remote_servers, settings.hedge_ms / 1e3))
        self._batcher = Batcher(_batch_policy(settings, host, capacity.memory.batch_bytes))
        loader = loader_type(host, settings.check_bytes, settings.state_dir, self._is_busy, writer)
        self._repository = Repository(
            settings.path, loader, self._first_policies(), settings.max_side_versions, settings.part
        )
        self._admission = Admission(capacity.memory)
        self._metrics = Metrics(self._repository, host, lambda: self._batcher.queue_depth, writer, self._admission)
        self._writer = writer
        self._updates = updates.Updates(self._repository, writer, self._remote_servers, bool(settings.update_log))

        offered = self._offered_services()
        self._services = [service.full_name for service in offered]
        offered[routes.REFLECTION] = routes.reflection_methods(self._services)
        options = [
            ("grpc.max_receive_message_length", capacity.message_bytes),
            ("grpc.max_send_message_length", -1),
            # Past these, the core answers CANCELLED, where ours would be RESOURCE_EXHAUSTED.
            ("grpc.server.max_pending_requests", _MOST_UNSEEN_CALLS),
            ("grpc.server.max_pending_requests_hard_limit", _MOST_UNSEEN_CALLS),
            ("grpc.so_reuseport", int(settings.workers > 1)),
            *connection_options(capacity.connections, settings.max_connection_seconds),
        ]
        self._grpc = threaded_server(routes.shares_of_threads(offered, settings), options)
        self._health = health.Health(self._admission)
        self._grpc.add_registered_method_handlers(health.SERVICE.full_name, self._health.handlers())
        calls = calls_type(
            self._repository, self._batcher, access, self._admission, self._metrics, settings.slow_ms / 1e3
        )
        self._loop = self._add_routes(offered, calls)
        self._http = None if settings.http_port is None else self._http_port(offered, calls, capacity)

    def run(self, report_ready: ReportReady | None = None) -> None:
        """Loads the models, serves until SIGTERM, SIGINT or the loss of its GPU, then drains."""
        self._report_ready = report_ready or self._report_ready
        self._repository.start()
        port = self._listen()
        if self._http:
            self._http.start(listener := bind_port(self._settings, "http_port", self._settings.workers > 1))
            self._settings = self._settings.model_copy(update={"http_port": listener.getsockname()[1]})
        stop = StopSignal()
        self._report_health()
        # A full collection over PyTorch's own objects would stop every request for 100 ms.
        gc.collect()
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        keep_freed_memory(self._admission.memory.batch_bytes)
        self._admission.start(paces_reads=True)
        self._grpc.start()
        if self._loop:
            self._loop.start()
        self._repository.watch(self._settings.poll_seconds, save_hot_sets=True)
        gpu_watch = GpuWatch(self._gpu.device) if self._gpu else None
        try:
            self._open_side_ports()
            if not self._start_if_ready(port):
                self._announce(port, None)
            while not stop.wait(_TICK_SECONDS) and self._tick():
                self._start_if_ready(port)
                if gpu_watch:
                    gpu_watch.raise_if_lost()
        finally:
            self._drain()
            if gpu_watch:
                gpu_watch.stop()

    def _first_policies(self) -> dict[str, VersionPolicy]:
        return {name: VersionPolicy(pinned=version) for name, version in self._settings.pin.items()}

    def _open_side_ports(self) -> None:
        self._metrics_port = serve_metrics(self._settings, self._registry())

    def _start_if_ready(self, port: int) -> bool:
        """Once only: a model that appears later, and waits, takes no traffic from the others."""
        if not (self._has_started or self._is_waiting()):
            self._repository.require_any()
            self._has_started = True
            self._report_health()
            self._announce(port, list(self._repository.models))
        return self._has_started

    def _is_waiting(self) -> bool:
        return any(served.is_waiting for served in self._repository.models.values())

    def _announce(self, port: int, models: list[str] | None) -> None:
        announce(self._settings, port, self._metrics_port, models)

    def _tick(self) -> bool:
        """Returns whether to go on serving. It must not wait: this thread reports the health and takes the signals."""
        self._report_health()
        return True

    def _registry(self) -> Registry:
        return Registry(self._metrics.collect)

    def _admin_methods(self) -> dict[str, Method]:
        models = admin.Admin(self._repository, self._registry().text, self._writer, self._settings.pin)
        return models.methods() | self._updates.admin_methods()

    def _is_busy(self) -> bool:
        return time.monotonic() - self._batcher.last_batch_at < 0.5

    def _drain(self) -> None:
        exit_within(self._settings.drain_seconds + STOPPING_SECONDS)
        log.info("draining")
        self._draining = True
        self._report_ready(False)
        self._health.end()
        http_drained = self._http.drain(self._settings.drain_seconds) if self._http else None
        self._grpc.stop(self._settings.drain_seconds).wait()
        if http_drained:
            http_drained.result()
        is_idle = self._batcher.stop()
        self._repository.stop()
        if self._span_export:
            self._span_export.close()
        if not is_idle:  # Tearing Python down under a thread in native code would abort.
            log.error("stopped with a batch still running")
            os._exit(1)
        if self._loop:
            self._loop.stop()
        log.info("stopped")

    def _offered_services(self) -> dict[Any, dict[str, Method]]:
        admin_methods = self._admin_methods()
        extensions = triton.Triton(self._repository, self._settings, admin_methods, self._registry().collect)
        offered = {
            inference.SERVICE: inference.METHODS,
            admin.SERVICE: admin_methods,
            updates.SERVICE: self._updates.methods(),
            predictor.SERVICE: predictor.METHODS,
            kserve.SERVICE: kserve.methods(self._repository, self._is_ready) | extensions.methods(),
        }
        if self._settings.shard is not None:
            offered = {service: shards.without_answers(methods) for service, methods in offered.items()}
            offered[shards.SERVICE] = shards.METHODS
        if self._remote_servers and self._remote_servers.this_server:
            offered[replication.SERVICE] = replication.Replication(
                self._remote_servers.this_server, self._updates
            ).methods()
        return offered

    def _add_routes(self, offered: routes.Services, calls: Calls) -> EventLoop | None:
        has_loop = self._settings.dispatch == "auto" and grpc_internals.is_available(self._grpc)
        if self._settings.dispatch == "auto" and not has_loop:
            log.warning("this grpcio lacks what the event loop needs: calls use its threads, which is slower")
        looped = []
        for route in routes.routes_of(offered, self._settings, has_loop):
            if has_loop and route.method.level == "compute":
                looped.append(route)
            else:
                service, name = route.name.split("/")
                self._grpc.add_registered_method_handlers(service, {name: calls.threaded_handler(route)})
        return EventLoop(self._grpc, calls, looped) if looped else None

    def _http_port(self, offered: routes.Services, calls: Calls, capacity: Capacity) -> "HttpPort":
        from ..rpc.http import handlers, paths, port

        methods = handlers.methods({**offered[inference.SERVICE], **offered[admin.SERVICE], **offered[kserve.SERVICE]})
        methods = methods if self._settings.shard is None else shards.without_answers(methods)
        most, tls = capacity.http_connections, tls_context(self._settings)
        seconds = self._settings.max_connection_seconds
        return port.HttpPort(calls, paths.Paths(methods, most), tls, most, capacity.message_bytes, seconds)

    def _listen(self) -> int:
        address = address_of(self._settings.host, self._settings.port)
        try:
            if self._credentials:
                return self._grpc.add_secure_port(address, self._credentials)
            return self._grpc.add_insecure_port(address)
        except RuntimeError:
            raise cannot_listen(self._settings, "gRPC cannot bind it") from None

    def _report_health(self) -> None:
        """The server and each service are healthy while a model serves, and each model under its own name."""
        states = {name: served.serving is not None for name, served in self._repository.models.items()}
        self._health.report(states | dict.fromkeys(["", *self._services], self._is_ready()))
        self._report_ready(self._is_ready())

    def _is_ready(self) -> bool:
        is_open = self._has_started and not self._draining
        return is_open and any(served.serving for served in self._repository.models.values())


def _traced_calls(settings: Settings) -> tuple[Callable[..., Calls], "SpanExport"]:
    try:
        from ..rpc.spans import TracedCalls
        from .otlp import SpanExport

        export = SpanExport(settings)
    except ModuleNotFoundError as error:
        raise InvalidArgumentError(f"--otlp-endpoint needs {error.name}. Install coldrow's extra [otel].") from None
    return functools.partial(TracedCalls, export.tracer, settings.otlp_sample_percent), export


def _batch_policy(settings: Settings, host: Host, batch_bytes: int) -> BatchPolicy:
    return BatchPolicy(
        dense_threads=settings.dense_concurrency(host.gpu is not None),
        spare_threads=settings.spare_threads,
        max_batch_samples=settings.max_batch,
        max_wait_seconds=settings.max_wait_ms / 1e3,
        max_queue_requests=settings.max_queue,
        max_queue_seconds=settings.max_queue_ms / 1e3,
        max_batch_bytes=batch_bytes,
    )
