"""Which method answers each path of the HTTP port, and which share of the admission limits it counts toward."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote

from aiohttp import web

from ...errors import quoted
from ..admission import Share
from ..calls import Method, Route
from ..services import triton
from .connections import error_response

_V2_MODEL = "/v2/models/{model}(?:/versions/{version})?"
# The first that matches counts.
_PATHS = {
    "ModelInfer": ("POST", f"{_V2_MODEL}/infer"),
    "Predict": ("POST", "/models/{model}/predict"),
    "Rank": ("POST", "/models/{model}/rank"),
    "Lookup": ("POST", "/models/{model}/lookup"),
    "GetModel": ("GET", "/models/{model}"),
    "ListModels": ("GET", "/models"),
    "OpenApi": ("GET", r"/openapi\.json"),
    "ServerLive": ("GET", "/v2/health/live"),
    "ServerReady": ("GET", "/v2/health/ready"),
    "ServerMetadata": ("GET", "/v2"),
    "ModelReady": ("GET", f"{_V2_MODEL}/ready"),
    "ModelConfig": ("GET", f"{_V2_MODEL}/config"),
    "ModelStatistics": ("GET", f"(?:{_V2_MODEL}|/v2/models)/stats"),
    "ModelMetadata": ("GET", _V2_MODEL),
    "RepositoryIndex": ("POST", "/v2/repository/index"),
    "RepositoryModelLoad": ("POST", "/v2/repository/models/{model}/load"),
    "RepositoryModelUnload": ("POST", "/v2/repository/models/{model}/unload"),
}
_REPORTS = {"ListModels", *triton.REPORTS}
# Predictions leave this many connections to the other shares, which are smaller, so a probe always finds a place.
_SPARE_CONNECTIONS = 32
_OF_A_KIND = 8


class Endpoint(NamedTuple):
    verb: str
    pattern: re.Pattern[str]
    route: Route
    waits: bool  # Its handler may block, and so gets a thread.


class Paths:
    most_waiting = 2 * _OF_A_KIND

    def __init__(self, methods: Mapping[str, Method], most_connections: int) -> None:
        most_requests = max(most_connections - _SPARE_CONNECTIONS, most_connections // 2, 1)
        shares = {
            "compute": Share(most_requests, "HTTP requests are under way", "Send less, or raise --max-connections."),
            "open": Share(most_connections, "probes are under way", free_bytes=64 << 10),
            "read": Share(_OF_A_KIND, "HTTP calls for metadata are under way", free_bytes=256 << 10),
            "report": Share(
                _OF_A_KIND, "HTTP calls for lists are under way", stalled_seconds=0.02, free_bytes=256 << 10
            ),
            "change": Share(_OF_A_KIND, "HTTP admin commands are under way", free_bytes=64 << 10),
        }
        self._endpoints = []
        for name, (verb, path) in _PATHS.items():
            kind = "report" if name in _REPORTS else methods[name].level
            pattern = re.compile(path.format(model="(?P<model>[^/]+)", version="(?P<version>[^/]+)") + "/?")
            route = Route(f"http/{name}", None, methods[name], shares[kind], False)
            self._endpoints.append(Endpoint(verb, pattern, route, kind in ("report", "change")))

    def find(self, verb: str, path: str) -> tuple[Endpoint, str, str] | web.Response:
        """Returns the endpoint, with the model and the version that the path names, or else the refusal."""
        for endpoint in self._endpoints:
            if match := endpoint.pattern.fullmatch(path):
                if verb != endpoint.verb:
                    message = f"{quoted(path)} takes {endpoint.verb}, not {quoted(verb)}."
                    return error_response(405, message, {"Allow": endpoint.verb})
                names = match.groupdict("")
                return endpoint, unquote(names.get("model", "")), unquote(names.get("version", ""))
        return error_response(404, f"There is no path {quoted(path)}. GET /openapi.json lists the paths.")
