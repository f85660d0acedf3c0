"""Starts calls without waiting for them, at as little CPU as possible: the server may share the cores."""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ...wire.grpc_internals import CoreMethod, is_available_on


class Answer(NamedTuple):
    due: float
    sent: float
    answered: float
    status: str
    details: str


class Caller:
    """On grpcio's public interface. `deliver` is called once for each call, from another thread."""

    def __init__(self, channel: Any, path: str, metadata: Any, timeout: float, deliver: Callable[[Answer], None]):
        self._channel, self._path, self._metadata, self._timeout = channel, path, metadata, timeout
        self._deliver = deliver
        self._open()

    def start(self, payload: bytes, due: float) -> None:
        sent = time.monotonic()
        self._method.future(payload, metadata=self._metadata, timeout=self._timeout).add_done_callback(
            lambda call: self._deliver(Answer(due, sent, time.monotonic(), call.code().name, call.details()))
        )

    def close(self) -> None:
        """Comes before the channel's own."""

    def _open(self) -> None:
        self._method = self._channel.unary_unary(self._path)


class CoreCaller(Caller):
    """On grpcio's core, which costs several times less, but whose interface grpcio does not promise to keep."""

    def start(self, payload: bytes, due: float) -> None:
        self._core_method.start(payload, self._metadata, self._timeout, (due, time.monotonic()))
        self._unanswered.put(True)

    def close(self) -> None:
        self._unanswered.put(False)
        self._receiver.join()

    def _open(self) -> None:
        self._core_method = CoreMethod(self._channel, self._path)
        self._unanswered: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._receiver = threading.Thread(target=self._receive, daemon=True)
        self._receiver.start()

    def _receive(self) -> None:
        while self._unanswered.get():
            (due, sent), status, details = self._core_method.next_end()
            self._deliver(Answer(due, sent, time.monotonic(), status, details))


def cheapest_caller(channel: Any) -> type[Caller]:
    return CoreCaller if is_available_on(channel) else Caller
