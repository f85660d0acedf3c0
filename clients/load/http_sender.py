"""A `Sender` for the HTTP port. Its requests are in KServe's binary form, with an input for each feature's part."""

import asyncio
import queue
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
import numpy as np
import orjson
import yarl

from ...errors import ColdrowError
from ...wire.channels import Tls
from ...wire.inputs import Inputs
from ...wire.kserve_rest import JSON_LENGTH_HEADER, STATUS_HEADER, write_body
from ...wire.ranking import CANDIDATES, Ranking
from ...workload.rankings import Rankings
from ...workload.traffic import Requests
from .callers import Answer
from .sender import Sender


class Body(bytes):
    json_bytes: int | None


def body_of(inputs: Inputs, **parameters: Any) -> Body:
    arrays = dict(inputs.dense)
    for group in inputs.groups:
        lengths = group.lengths.reshape(len(group.names), -1)
        start = 0
        for name, own_lengths, end in zip(group.names, lengths, np.cumsum(lengths.sum(1)).tolist(), strict=True):
            arrays[f"{name}.values"], arrays[f"{name}.lengths"] = group.values[start:end], own_lengths
            if group.weights is not None:
                arrays[f"{name}.weights"] = group.weights[start:end]
            start = end
    parameters |= {"binary_data_output": True, "shared": ",".join(inputs.shared)}
    data, json_bytes = write_body({"parameters": parameters}, "inputs", arrays, arrays)
    body = Body(data)
    body.json_bytes = json_bytes
    return body


def _ranking_body(ranking: Ranking, candidates_name: str) -> Body:
    inputs = ranking.user._replace(dense={**ranking.user.dense, candidates_name: ranking.candidates})
    return body_of(inputs, **{name: value for name, value in (("top_k", ranking.top_k), ("by", ranking.by)) if value})


class HttpCaller:
    """HTTP/1.1 carries one request at a time, so it opens a connection for each request that is under way."""

    def __init__(self, url: str, headers: Any, tls: Tls | None, timeout: float, deliver: Callable[[Answer], None]):
        async def open_session() -> aiohttp.ClientSession:
            return aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=_context_of(tls) if tls else True),
                headers=headers,
                timeout=aiohttp.ClientTimeout(total=timeout),
                cookie_jar=aiohttp.DummyCookieJar(),
            )

        self._url, self._server_name, self._deliver = (
            yarl.URL(url, encoded=True),
            tls.server_name if tls else None,
            deliver,
        )
        self._loop, self._posts = asyncio.new_event_loop(), set[asyncio.Task[None]]()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._session = asyncio.run_coroutine_threadsafe(open_session(), self._loop).result()

    def start(self, payload: Any, due: float) -> None:
        self._loop.call_soon_threadsafe(self._begin, payload, due, time.monotonic())

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._session.close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _begin(self, body: Body, due: float, sent: float) -> None:
        self._posts.add(task := self._loop.create_task(self._post(body, due, sent)))  # The loop holds it only weakly.
        task.add_done_callback(self._posts.discard)

    async def _post(self, body: Body, due: float, sent: float) -> None:
        status, details, headers = "OK", "", {JSON_LENGTH_HEADER: str(body.json_bytes or len(body))}
        try:
            async with self._session.post(
                self._url, data=body, headers=headers, server_hostname=self._server_name, allow_redirects=False
            ) as response:
                reply = await response.read()
            if response.status != 200:
                status = response.headers.get(STATUS_HEADER, f"HTTP_{response.status}")
                details = orjson.loads(reply)["error"] if STATUS_HEADER in response.headers else str(response.reason)
        except TimeoutError:
            status, details = "DEADLINE_EXCEEDED", "The request ran out of time."
        except Exception as error:
            status, details = "UNAVAILABLE", f"{self._url.origin()} is unavailable: {error}"
        self._deliver(Answer(due, sent, time.monotonic(), status, details))


class HttpSender(Sender):
    """`http_port` is on the host of `target`."""

    def __init__(self, requests: Requests, rng: np.random.Generator, http_port: int, **keywords: Any) -> None:
        tls = keywords.get("tls")
        self._tls = Tls() if tls is True else tls or None
        host = keywords["target"].rpartition("/")[2].rpartition(":")[0]
        version = f"/versions/{requests.version}" if requests.version else ""
        path = f"/v2/models/{quote(requests.model_name, safe='')}{version}/infer"
        self._url = f"{'https' if tls else 'http'}://{host}:{http_port}{path}"
        super().__init__(requests, rng, **keywords)

    def connect(self) -> None:
        answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        caller = HttpCaller(self._url, self._metadata, self._tls, max(self._timeout or 0, 60), answers.put)
        caller.start(next(self._payloads_of(self._requests.without_trace())), 0)
        answer = answers.get()
        caller.close()
        if answer.status != "OK":
            raise ColdrowError(f"{answer.details.rstrip('.')}. Check --http-port and the server's own.")

    def _payloads_of(self, requests: Requests) -> Iterator[bytes]:
        if isinstance(requests, Rankings):
            name = f"@{CANDIDATES}" if CANDIDATES in requests.dense_names else CANDIDATES
            return (_ranking_body(ranking, name) for ranking in requests.rankings())
        return map(body_of, requests.inputs())

    def _open_callers(self) -> list[Any]:
        return [HttpCaller(self._url, self._metadata, self._tls, self._timeout or 60, self._answers.put)]


def _context_of(tls: Tls) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=tls.ca and Path(tls.ca).expanduser())
    if tls.cert and tls.key:
        context.load_cert_chain(Path(tls.cert).expanduser(), Path(tls.key).expanduser())
    return context
