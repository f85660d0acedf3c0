"""One HTTP request, as the code that serves every protocol sees it."""

import asyncio
from collections.abc import Iterator
from typing import Any, cast

from aiohttp import web

from ..calls import Outcome
from .connections import Connection


class Exchange:
    """As much of grpc.ServicerContext as the handlers use, and what a handler says of its reply beside the body."""

    __slots__ = ("_loop", "connection", "headers", "model", "outcome", "request", "status", "version")

    def __init__(self, request: web.BaseRequest, model: str, version: str, loop: asyncio.AbstractEventLoop) -> None:
        self.request, self.connection, self._loop = request, cast(Connection, request.protocol), loop
        self.model, self.version = model, version  # From the path.
        self.status, self.headers = 200, {"Content-Type": "application/json"}
        self.outcome: asyncio.Future[Outcome] = loop.create_future()

    def respond(self, outcome: Outcome) -> None:
        """Call it once, from any thread."""
        self._loop.call_soon_threadsafe(self.outcome.set_result, outcome)

    def give_up_reading(self, error: Exception) -> None:
        self._loop.call_soon_threadsafe(self.request.content.set_exception, error)

    def give_up_writing(self, _: Exception) -> None:
        self._loop.call_soon_threadsafe(self.connection.abort)

    def is_active(self) -> bool:
        return self.connection.transport is not None

    def time_remaining(self) -> None:
        return None

    def peer(self) -> str:
        """It has no port, so that rpc/uploads.py puts none of gRPC's reads down to it."""
        return "http"

    def invocation_metadata(self) -> Iterator[tuple[str, str]]:
        for name, value in self.request.raw_headers:
            yield name.decode("latin-1").lower(), value.decode(errors="replace")

    def auth_context(self) -> dict[str, list[bytes]]:
        certificate: dict[str, Any] = self.request.get_extra_info("peercert") or {}
        subject = [pair for part in certificate.get("subject", ()) for pair in part]
        return {
            "x509_common_name": [value.encode() for key, value in subject if key == "commonName"],
            "x509_subject_alternative_name": [
                value.encode() for _, value in certificate.get("subjectAltName", ()) if isinstance(value, str)
            ],
        }
