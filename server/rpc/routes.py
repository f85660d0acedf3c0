"""The services of a server, and the share of its threads that each of their methods runs in."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ..config.settings import Settings
from .admission import Share
from .calls import LOADS, Method, Route
from .services import admin, health, replication, triton, updates

Services = Mapping[ServiceDescriptor, Mapping[str, Method]]
REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]

_METADATA = Share(32, "calls for metadata are under way", stalled_seconds=0.02, free_bytes=256 << 10)
_REFLECTION = Share(16, "clients are using reflection", stalled_seconds=0.02)
_REPORTS = Share(32, "calls for metrics and lists are under way", stalled_seconds=0.02, free_bytes=256 << 10)
_COMMANDS = Share(16, "admin commands are under way", free_bytes=64 << 10)
_UPDATES = Share(256, "updates and streams of them are under way", "Send fewer at once.")
# An update waits for other servers, which call back, so those calls must not need an update's thread.
_REPLICATION = Share(64, "calls of other servers are under way", free_bytes=64 << 10)
# Beyond the queue, for the requests of running batches and those that are arriving.
_SPARE_REQUESTS = 256


def routes_of(services: Services, settings: Settings, has_loop: bool) -> list[Route]:
    most = max(settings.max_queue, _SPARE_REQUESTS) if has_loop else settings.max_queue + _SPARE_REQUESTS
    what = "requests are arriving faster than it reads them" if has_loop else "requests are under way"
    requests = Share(most, what, "Send less, or add --workers.")
    routes = []
    for service, methods in services.items():
        for name, method in methods.items():
            declared = service.methods_by_name[name]
            share = requests if method.level == "compute" else _share_of(service, name, method)
            request_type = message_factory.GetMessageClass(declared.input_type)
            routes.append(Route(f"{service.full_name}/{name}", request_type, method, share, declared.client_streaming))
    return routes


def shares_of_threads(services: Services, settings: Settings) -> set[Share]:
    """With those of predictions, in case there is no event loop. A thread is only started when it is needed."""
    return {health.WATCHES, LOADS, *(route.share for route in routes_of(services, settings, has_loop=False))}


def reflection_methods(names: list[str]) -> dict[str, Method]:
    servicer = reflection.ReflectionServicer([*names, health.SERVICE.full_name, REFLECTION.full_name])

    def answer(request: Any, _: object) -> Any:
        return next(servicer.ServerReflectionInfo([request], None))

    return {"ServerReflectionInfo": Method("open", answer, is_counted=False)}


def _share_of(service: ServiceDescriptor, name: str, method: Method) -> Share:
    if service is REFLECTION:
        return _REFLECTION
    if method.level == "open":
        return health.PROBES
    if method.level == "read":
        return _REPORTS if service is admin.SERVICE or name in triton.REPORTS else _METADATA
    if service is updates.SERVICE or name == "Order":
        return _UPDATES
    return _REPLICATION if service is replication.SERVICE else _COMMANDS
