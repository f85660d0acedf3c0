"""The server's ports."""

import logging
import socket
from collections.abc import Callable, Iterable

import prometheus_client
from prometheus_client.core import Metric

from ..errors import InvalidArgumentError
from ..settings import Settings, is_loopback

log = logging.getLogger(__name__)


class Registry(prometheus_client.CollectorRegistry):
    """Gives whatever a function collects."""

    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        super().__init__()
        self._collect = collect

    def collect(self) -> Iterable[Metric]:
        return self._collect()

    def text(self) -> str:
        return prometheus_client.generate_latest(self).decode()


def address_of(host: str, port: int) -> str:
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reserve_port(settings: Settings) -> socket.socket:
    """Binds the gRPC port without listening on it, which tells at once whether it is free."""
    try:
        family, _, _, _, address = socket.getaddrinfo(
            settings.host.strip("[]"), settings.port, type=socket.SOCK_STREAM
        )[0]
        reserved = socket.socket(family)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(address)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(settings, getattr(error, "strerror", None) or error) from None
    # Only now, or the bind would have joined another server's workers instead of failing.
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return reserved


def cannot_listen(settings: Settings, cause: object) -> InvalidArgumentError:
    address = address_of(settings.host, settings.port)
    return InvalidArgumentError(f"Cannot listen on {address}: {cause}. Choose another --port or --host.")


def serve_metrics(settings: Settings, registry: Registry) -> int | None:
    """Returns the port. If the default one is taken, the server goes without."""
    try:
        server, _ = prometheus_client.start_http_server(settings.metrics_port, settings.host.strip("[]"), registry)
    except OSError as error:
        cause = f"Cannot serve metrics on port {settings.metrics_port}: {error.strerror}."
        if "metrics_port" in settings.model_fields_set:
            raise InvalidArgumentError(f"{cause} Choose another --metrics-port.") from None
        log.warning("no metrics port", extra={"error": f"{cause} Choose one with --metrics-port."})
        return None
    return server.server_port


def announce(settings: Settings, port: int, metrics_port: int | None, models: list[str] | None) -> None:
    """Without `models`, the server waits for others."""
    where = {"host": settings.host, "port": port, "metrics_port": metrics_port}
    if models is None:
        log.info("listening", extra=where)
        return
    if not (is_loopback(settings.host) or settings.tls_cert):
        log.warning("listening beyond loopback without TLS: requests and tokens travel in the clear")
    log.info("ready", extra=where | {"models": models})
