"""What the blocking and the asyncio client share: channels, messages, retries and errors."""

import functools
import itertools
import os
import random
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from .. import errors
from ..inputs import gather_inputs
from ..protos import coldrow_v1_pb2 as pb
from ..protos import coldrow_v1_pb2_grpc as stubs
from ..result import Result
from ..wire import read_tensor, write_inputs

File = str | os.PathLike[str]
_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # Otherwise all channels of a process share one connection, and so reach one worker.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 5000),  # Despite its name, the time allowed for connecting.
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_retries", 0),
]
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_TIMEOUT_SECONDS = 1e9  # gRPC's clock overflows on much more, and then the call expires at once.
# A server that is shutting down cancels the calls that it has received but not begun.
_RETRIED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


@dataclass(frozen=True)
class Tls:
    """PEM files. `ca` signs the server's certificate, and defaults to the public roots.
    `cert` and `key` are the client's own, for mutual TLS.
    """

    ca: File | None = None
    cert: File | None = None
    key: File | None = None
    server_name: str | None = None  # The name in the server's certificate, if it is not the address.


class Connection:
    """The arguments are those of `Client`."""

    _grpc: Any = grpc

    def __init__(
        self,
        target: str = "127.0.0.1:50051",
        model: str | None = None,
        *,
        timeout: float | None = 60.0,
        retries: int = 3,
        token: str | None = None,
        tls: Tls | bool = False,
        connections: int = 1,
    ) -> None:
        if connections < 1 or retries < 0:
            raise errors.InvalidArgumentError("`connections` is at least 1, and `retries` at least 0.")
        if not isinstance(tls, Tls | bool | None):
            raise errors.InvalidArgumentError("`tls` is True, False, or coldrow.Tls(ca=...) with the PEM files.")
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise errors.InvalidArgumentError("A token is one line of printable ASCII.")
        self._target = target
        self._model = model or ""
        self._timeout, self._retries = timeout, retries
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._channels = [self._open(Tls() if tls is True else tls or None) for _ in range(connections)]
        self._inference = itertools.cycle([stubs.InferenceStub(channel) for channel in self._channels])
        self._updates = stubs.UpdatesStub(self._channels[0])
        self._admin = stubs.AdminStub(self._channels[0])

    def _open(self, tls: Tls | None) -> Any:
        if tls is None:
            return self._grpc.insecure_channel(self._target, _CHANNEL_OPTIONS)
        if (tls.cert is None) != (tls.key is None):
            raise errors.InvalidArgumentError("A client certificate needs both its file and its key's.")
        credentials = grpc.ssl_channel_credentials(_read(tls.ca), _read(tls.key), _read(tls.cert))
        name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
        return self._grpc.secure_channel(self._target, credentials, [*_CHANNEL_OPTIONS, *name])

    def _request(self, kind: Any, dense: Any, sparse: Any, shared: Iterable[str] | None, version: int | None) -> Any:
        request = kind(model=self._model, version=version or 0)
        write_inputs(request, gather_inputs(dense, sparse, shared))
        return request

    def _attempts(self, timeout: float | None, request_id: str | None = None) -> Iterator[dict[str, Any]]:
        """The keywords of each attempt. One deadline covers them all."""
        timeout = self._timeout if timeout is None else timeout
        deadline = None if timeout is None or timeout > _LONGEST_TIMEOUT_SECONDS else time.monotonic() + timeout
        if request_id and not (isinstance(request_id, str) and request_id.isascii() and request_id.isprintable()):
            raise errors.InvalidArgumentError("A request id is a string: one line of printable ASCII.")
        metadata = self._metadata + ((("x-request-id", request_id),) if request_id else ())
        # gRPC rounds a deadline up, so a call with no time left could still be answered.
        while (left := deadline and deadline - time.monotonic()) is None or left > 0:
            yield {"metadata": metadata, "timeout": left}
        raise _error_type(grpc.StatusCode.DEADLINE_EXCEEDED)("The call's deadline passed before it could be sent.")

    def _pause_or_raise(self, error: Any, attempt: int, keywords: dict[str, Any], safe: bool) -> float:
        """How long to wait before trying again. Overload is not retried, as that would add to it."""
        pause = min(2.0, _FIRST_PAUSE_SECONDS * 2 ** min(attempt, 5)) * random.uniform(0.8, 1.2)
        in_time = keywords["timeout"] is None or pause < keywords["timeout"]
        if safe and error.code() in _RETRIED and attempt < self._retries and in_time:
            return pause
        raise typed_error(error, self._target) from None


def result_of(response: pb.PredictResponse | pb.LookupResponse) -> Result:
    arrays = {name: read_tensor(response.outputs[name], name).copy() for name in sorted(response.outputs)}
    return Result(arrays, response.version, response.update_sequence)


def typed_error(error: Any, target: str) -> errors.ColdrowError:
    """A failed call as one of coldrow's errors. It is a `grpc.RpcError` too, with `code()` and `details()`."""
    details = error.details() or error.code().name
    is_servers = details[0].isupper() and details.endswith(".")  # The server writes sentences, and gRPC does not.
    if error.code() == grpc.StatusCode.UNAVAILABLE and not is_servers:
        details = f"{target} is unavailable: {details.rstrip('.')}. Check the address, the TLS settings and the server."
    elif "message larger than max" in details:  # gRPC's own words.
        details += ". Split the request, or raise the server's --max-request-bytes."
    return _error_type(error.code())(details)


@functools.cache
def _error_type(own: grpc.StatusCode) -> type[errors.ColdrowError]:
    known = [kind for kind in vars(errors).values() if getattr(kind, "status", None) == own.name]
    base: Any = known[0] if known else errors.ColdrowError

    class RemoteError(base, grpc.RpcError):
        status = own.name

        def code(self) -> grpc.StatusCode:
            return own

        def details(self) -> str:
            return str(self)

        def __reduce__(self) -> tuple[Any, ...]:
            return base, self.args

    RemoteError.__name__ = RemoteError.__qualname__ = base.__name__
    RemoteError.__module__ = base.__module__
    return RemoteError


def _read(path: File | None) -> bytes | None:
    if path is None:
        return None
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise errors.InvalidArgumentError(f"The TLS file {path} cannot be read: {error.strerror}.") from None
    if b"-----BEGIN " not in data:  # gRPC would only say that the server is unavailable.
        raise errors.InvalidArgumentError(f"The TLS file {path} is not PEM. Give one with a -----BEGIN line.")
    return data
