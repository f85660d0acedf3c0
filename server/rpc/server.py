"""Puts a server together, and runs it until it is told to stop."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import prometheus_client
import torch
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ..devices.transfers import Transfers, resolve_device
from ..errors import InvalidArgumentError
from ..kernels.store import RowStore
from ..runtime.batcher import Batcher, BatchPolicy, Job
from ..runtime.loader import Loader
from ..runtime.model import BatchCost, Host
from ..runtime.repository import Repository
from ..runtime.request import Limits
from ..runtime.versions import Wish
from ..settings import Settings
from . import admin, inference, kserve, predictor
from .access import Access, is_loopback, server_credentials
from .calls import Calls
from .metrics import Metrics

log = logging.getLogger(__name__)

# Beyond the queue: requests in running batches, and room for probes and refusals under overload.
_SPARE_CALLS = 256
_MAX_BATCH_IDS = 1 << 18
_MOST_DENSE_THREADS = 8


class Server:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._last_batch_at = 0.0
        self._draining = False
        access, self._credentials = Access(settings), server_credentials(settings)
        host = _make_host(settings)
        loader = Loader(host, settings.check_bytes, settings.state_dir, self._is_busy)
        wishes = {name: Wish(pinned=version) for name, version in settings.pin.items()}
        self._repository = Repository(settings.path, loader, wishes, settings.max_side_versions)
        self._batcher = Batcher(_batch_policy(settings, host), self._on_batch)
        self._metrics = Metrics(self._repository, host.store, lambda: self._batcher.queue_depth)

        most_calls = settings.max_queue + _SPARE_CALLS
        self._grpc = grpc.server(
            ThreadPoolExecutor(most_calls, "coldrow-call"),
            maximum_concurrent_rpcs=most_calls,
            options=[
                ("grpc.max_receive_message_length", settings.max_request_bytes),
                ("grpc.max_send_message_length", -1),
                ("grpc.so_reuseport", 0),
            ],
        )
        self._health = health.HealthServicer()
        self._services = self._add_services(
            Calls(self._repository, self._batcher, access, self._metrics, settings.slow_ms / 1e3)
        )

    def run(self) -> None:
        """Loads the models, serves until SIGTERM or SIGINT, then drains."""
        settings = self._settings
        self._repository.start()
        port, metrics_port = self._listen(), self._serve_metrics()
        stop = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop.set())
        self._report_health()
        self._grpc.start()
        self._repository.watch(settings.poll_seconds, save_hot_sets=True)
        if not (is_loopback(settings.host) or self._credentials):
            log.warning("listening beyond loopback without TLS: requests and tokens travel in the clear")
        fields = {"host": settings.host, "port": port, "metrics_port": metrics_port}
        log.info("ready", extra=fields | {"models": list(self._repository.models)})

        while not stop.wait(0.25):
            self._report_health()
        log.info("draining")
        self._draining = True
        self._health.enter_graceful_shutdown()
        self._grpc.stop(settings.drain_seconds).wait()
        self._batcher.stop()
        self._repository.stop()
        log.info("stopped")

    def _add_services(self, calls: Calls) -> list[str]:
        services = {
            inference.SERVICE: inference.METHODS,
            admin.SERVICE: admin.Admin(self._repository, self._metrics_text).methods(),
            predictor.SERVICE: predictor.METHODS,
            kserve.SERVICE: kserve.methods(self._repository, self._is_ready),
        }
        for service, methods in services.items():
            calls.add_service(self._grpc, service, methods)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        names = [service.full_name for service in services]
        reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc)
        return names

    def _listen(self) -> int:
        host = self._settings.host.strip("[]")
        address = f"[{host}]:{self._settings.port}" if ":" in host else f"{host}:{self._settings.port}"
        try:
            if self._credentials:
                return self._grpc.add_secure_port(address, self._credentials)
            return self._grpc.add_insecure_port(address)
        except RuntimeError:
            raise InvalidArgumentError(
                f"Cannot listen on {address}: the port is taken, or the address is not this host's. "
                "Choose another --port or --host."
            ) from None

    def _serve_metrics(self) -> int | None:
        settings = self._settings
        try:
            server, _ = prometheus_client.start_http_server(
                settings.metrics_port, settings.host.strip("[]"), _Registry(self._metrics)
            )
        except OSError as error:
            message = f"Cannot serve metrics on port {settings.metrics_port}: {error.strerror}."
            message += " Choose another --metrics-port."
            if "metrics_port" in settings.model_fields_set:
                raise InvalidArgumentError(message) from None
            log.warning("no metrics port", extra={"error": message})
            return None
        return server.server_port

    def _metrics_text(self) -> str:
        return prometheus_client.generate_latest(_Registry(self._metrics)).decode()

    def _report_health(self) -> None:
        """The server and each service are healthy while a model serves, and each model under its own name."""
        states: Iterable[tuple[str, bool]] = [
            *((name, served.serving is not None) for name, served in self._repository.models.items()),
            *((name, self._is_ready()) for name in ("", *self._services)),
        ]
        status = health_pb2.HealthCheckResponse
        for name, serving in states:
            self._health.set(name, status.SERVING if serving else status.NOT_SERVING)

    def _is_ready(self) -> bool:
        return not self._draining and any(served.serving for served in self._repository.models.values())

    def _is_busy(self) -> bool:
        return time.monotonic() - self._last_batch_at < 0.5

    def _on_batch(self, jobs: list[Job], cost: BatchCost) -> None:
        self._last_batch_at = time.monotonic()
        self._metrics.count_batch(jobs, cost)


class _Registry(prometheus_client.CollectorRegistry):
    def __init__(self, collector: Any) -> None:
        super().__init__(auto_describe=True)
        self.register(collector)


def _make_host(settings: Settings) -> Host:
    device = resolve_device(settings.device)
    # Batches run side by side, one core each. Thread pools inside operators would only fight over the cores.
    torch.set_num_threads(1)
    return Host(
        RowStore(settings.cache_size, settings.io),
        Transfers(device) if device.type == "cuda" else None,
        settings.cpu_kernel,
        settings.out_of_range,
        Limits(settings.max_samples, settings.max_ids, settings.max_reply_bytes),
    )


def _batch_policy(settings: Settings, host: Host) -> BatchPolicy:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return BatchPolicy(
        dense_threads=settings.dense_threads or (1 if host.gpu else min(cores, _MOST_DENSE_THREADS)),
        max_batch_samples=settings.max_batch,
        max_batch_ids=_MAX_BATCH_IDS,
        max_wait_seconds=settings.max_wait_ms / 1e3,
        max_queue_requests=settings.max_queue,
        max_queue_seconds=settings.max_queue_ms / 1e3,
    )
