"""A plaintext port with nothing but health checks, since Kubernetes' gRPC probes cannot use TLS."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from ..config.settings import Settings
from ..errors import InvalidArgumentError
from ..rpc.admission import Admission
from ..rpc.services.health import PROBES, SERVICE, WATCHES, Health
from ..rpc.threads import threaded_server
from ..runtime.request_memory import RequestMemory
from .listen import address_of, connection_options

log = logging.getLogger(__name__)

ReportReady = Callable[[bool], None]
_MOST_CONNECTIONS = 512
_MOST_MESSAGE_BYTES = 4 << 10
_MEMORY_BYTES = 16 << 20


@contextlib.contextmanager
def health_port(settings: Settings) -> Iterator[ReportReady]:
    """The health service's own name serves while the process lives, and "" when it is reported ready."""
    if settings.health_port is None:
        yield lambda _: None
        return
    admission = Admission(RequestMemory(_MEMORY_BYTES, 0))
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", _MOST_MESSAGE_BYTES)]
    health = Health(admission)
    server = threaded_server({PROBES, WATCHES}, [*options, *connection_options(_MOST_CONNECTIONS)])

    def report(is_ready: bool) -> None:
        health.report({"": is_ready, SERVICE.full_name: True})

    report(False)
    server.add_registered_method_handlers(SERVICE.full_name, health.handlers())
    address = address_of(settings.host, settings.health_port)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise InvalidArgumentError(f"Cannot listen on {address}. Choose another --health-port.") from None
    admission.start()
    server.start()
    log.info("answering probes", extra={"health_port": port})
    try:
        yield report
    finally:
        health.end()
        server.stop(None).wait()
