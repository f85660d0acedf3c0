"""How much of its memory and its file descriptors one worker lets callers and models have."""

import resource
from typing import NamedTuple

from ..config.settings import Settings
from ..models.footprint import Provision
from ..rpc.admission import MESSAGE_COPIES
from ..runtime.request_memory import RequestMemory
from ..system.limits import host_memory

# An idle connection takes about 19 KiB, or 60 KiB with TLS. That is the growth of a server's private memory over
# 1,200 loopback connections that had each made one health check, with grpcio 1.86.
_CONNECTION_BYTES = 64 << 10
_CONNECTIONS_SHARE = 0.25  # Of the request memory, and of the descriptors.
_LEAST_CONNECTIONS = 128
# An HTTP connection's records, its headers, one read and a small reply. With TLS, asyncio has two buffers more.
_HTTP_CONNECTION_BYTES = 128 << 10
_HTTP_TLS_BYTES = 512 << 10
_HTTP_CONNECTIONS_SHARE = 0.125
_LEAST_HTTP_CONNECTIONS = 64
_OTHER_FILES = 128  # The ports, the sockets to other processes, and files that are open for a moment.
_UNPLANNED_BATCH_BYTES = 256 << 20


class Capacity(NamedTuple):
    memory: RequestMemory
    message_bytes: int  # A larger one could not be held. gRPC expands no compressed one past this.
    connections: int
    files: int  # For loaded versions.
    http_connections: int


def capacity_of(settings: Settings, provision: Provision) -> Capacity:
    """A plan has set `request_memory`. Without one, the workers share half of the host's memory."""
    size_bytes = settings.request_memory or host_memory() // 2 // settings.workers
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    most = min(int(_CONNECTIONS_SHARE * size_bytes) // _CONNECTION_BYTES, int(_CONNECTIONS_SHARE * descriptors))
    connections = settings.max_connections or max(most, _LEAST_CONNECTIONS)
    http_bytes, http_connections = _HTTP_CONNECTION_BYTES + _HTTP_TLS_BYTES * bool(settings.tls_cert), 0
    if settings.http_port is not None:
        most = int(_HTTP_CONNECTIONS_SHARE * min(size_bytes // http_bytes, descriptors))
        http_connections = settings.max_connections or max(most, _LEAST_HTTP_CONNECTIONS)
    for_calls = max(size_bytes - connections * _CONNECTION_BYTES - http_connections * http_bytes, size_bytes // 2)
    batch_bytes = provision.batch_bytes or min(_UNPLANNED_BATCH_BYTES, size_bytes // 4)
    files = descriptors - min(connections + http_connections + _OTHER_FILES, descriptors // 2)
    memory = RequestMemory(for_calls, batch_bytes)
    message_bytes = min(settings.max_request_bytes, memory.most_bytes // MESSAGE_COPIES)
    return Capacity(memory, message_bytes, connections, files, http_connections)
