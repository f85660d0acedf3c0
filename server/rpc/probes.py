"""A plaintext port with nothing but health checks, since Kubernetes' gRPC probes cannot use TLS."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from ..errors import InvalidArgumentError
from ..settings import Settings
from .listen import address_of

log = logging.getLogger(__name__)

ReportReady = Callable[[bool], None]
_Status = health_pb2.HealthCheckResponse


@contextlib.contextmanager
def health_port(settings: Settings) -> Iterator[ReportReady]:
    """The health service's own name serves while the process lives, and "" when it is reported ready."""
    if settings.health_port is None:
        yield lambda _: None
        return
    servicer, server = health.HealthServicer(), grpc.server(ThreadPoolExecutor(2), options=[("grpc.so_reuseport", 0)])

    def report(is_ready: bool) -> None:
        servicer.set("", _Status.SERVING if is_ready else _Status.NOT_SERVING)

    report(False)
    servicer.set(health.SERVICE_NAME, _Status.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    address = address_of(settings.host, settings.health_port)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise InvalidArgumentError(f"Cannot listen on {address}. Choose another --health-port.") from None
    server.start()
    log.info("answering probes", extra={"health_port": port})
    try:
        yield report
    finally:
        server.stop(None).wait()
