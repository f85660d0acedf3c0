"""The HTTP port that Prometheus scrapes."""

import contextlib
import logging
import socket
import socketserver
import threading
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

import prometheus_client
from prometheus_client.core import Metric

from ..config.settings import Settings
from ..errors import InvalidArgumentError

log = logging.getLogger(__name__)

MOST_CONNECTIONS = 16
_PATHS = ("/", "/metrics", "/metrics/")


class Registry(prometheus_client.CollectorRegistry):
    """Gives whatever a function collects."""

    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        super().__init__()
        self._collect = collect

    def collect(self) -> Iterable[Metric]:
        return self._collect()

    def text(self) -> str:
        return prometheus_client.generate_latest(self).decode()


def serve_metrics(settings: Settings, registry: Registry) -> int | None:
    """Returns the port. If the default one is taken, the server goes without."""
    try:
        server = _Server(settings.host.strip("[]"), settings.metrics_port)
    except OSError as error:
        cause = f"Cannot serve metrics on port {settings.metrics_port}: {error.strerror}."
        if "metrics_port" in settings.model_fields_set:
            raise InvalidArgumentError(f"{cause} Choose another --metrics-port.") from None
        log.warning("no metrics port", extra={"error": f"{cause} Choose one with --metrics-port."})
        return None
    metrics = prometheus_client.make_wsgi_app(registry)

    def answer(request: dict[str, Any], begin: Callable[..., Any]) -> Iterable[bytes]:
        if request["PATH_INFO"] in _PATHS:
            return metrics(request, begin)
        begin("404 Not Found", [("Content-Type", "text/plain")])
        return [b"This port has only /metrics. Health checks and inference are on the gRPC port.\n"]

    server.set_app(answer)
    threading.Thread(target=server.serve_forever, name="coldrow-metrics", daemon=True).start()
    return server.server_port


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: Any) -> None:
        return None


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    """A connection has a thread. When there are too many the oldest is cut off, so idle ones keep no scrape out."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int) -> None:
        self.address_family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        super().__init__((str(address[0]), port), _Handler)
        self._connections: dict[socket.socket, None] = {}
        self._threads_left = threading.Semaphore(MOST_CONNECTIONS)

    def process_request(self, request: Any, client_address: Any) -> None:
        for oldest in list(self._connections)[: 1 - MOST_CONNECTIONS]:
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        if not self._threads_left.acquire(timeout=1):
            return self.shutdown_request(request)
        self._connections[request] = None
        return super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        if request in self._connections:
            del self._connections[request]
            self._threads_left.release()
        super().close_request(request)

    def handle_error(self, *_: Any) -> None:
        """Ignores a client that has gone or fallen silent. A scrape that fails gets status 500 and never comes here."""
