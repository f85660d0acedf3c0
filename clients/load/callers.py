"""Starts calls without waiting for them, at as little CPU as possible: the server may share the cores."""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc

_core: Any = getattr(getattr(grpc, "_cython", None), "cygrpc", None)
_NEEDED_OF_CORE = (
    "SendInitialMetadataOperation SendMessageOperation SendCloseFromClientOperation ReceiveInitialMetadataOperation "
    "ReceiveMessageOperation ReceiveStatusOnClientOperation"
)
_NEEDED_OF_CHANNEL = "integrated_call next_call_event get_registered_call_handle"
_STATUS_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}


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
        operations = (
            _core.SendInitialMetadataOperation(self._metadata, 0),
            _core.SendMessageOperation(payload, 0),
            _core.SendCloseFromClientOperation(0),
            _core.ReceiveInitialMetadataOperation(0),
            _core.ReceiveMessageOperation(0),
            _core.ReceiveStatusOnClientOperation(0),
        )
        batches, deadline = ((operations, (due, time.monotonic())),), time.time() + self._timeout
        self._core_channel.integrated_call(0, self._name, None, deadline, None, None, batches, None, self._handle)
        self._unanswered.put(True)

    def close(self) -> None:
        self._unanswered.put(False)
        self._receiver.join()

    def _open(self) -> None:
        self._core_channel, self._name = self._channel._channel, self._path.encode()
        self._handle = self._core_channel.get_registered_call_handle(self._name)
        self._unanswered: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._receiver = threading.Thread(target=self._receive, daemon=True)
        self._receiver.start()

    def _receive(self) -> None:
        while self._unanswered.get():
            while (event := self._core_channel.next_call_event()).tag is None:
                pass  # The core's wait has timed out.
            (due, sent), end = event.tag, event.batch_operations[-1]
            self._deliver(Answer(due, sent, time.monotonic(), _STATUS_NAMES.get(end.code(), "UNKNOWN"), end.details()))


def cheapest_caller(channel: Any) -> type[Caller]:
    needs = ((_core, _NEEDED_OF_CORE), (getattr(channel, "_channel", None), _NEEDED_OF_CHANNEL))
    return CoreCaller if all(hasattr(owner, name) for owner, names in needs for name in names.split()) else Caller
