"""What the blocking and the asyncio client share: channels, messages, retries and errors."""

import itertools
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from .. import errors
from ..protos import coldrow_v1_pb2 as pb
from ..protos import coldrow_v1_pb2_grpc as stubs
from ..result import Result
from ..wire.channels import SPLIT_KEY_HEADER, Tls, credentials_of, error_type, open_channel, typed_error
from ..wire.inputs import Inputs
from ..wire.messages import read_tensor, write_inputs, write_ranking
from ..wire.outputs import Outputs, output_names
from ..wire.ranking import Ranking
from ..wire.trace_context import trace_headers

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_TIMEOUT_SECONDS = 1e9  # gRPC's clock overflows on much more, and then the call expires at once.
# A server that is shutting down cancels the calls that it has received but not begun.
_RETRIED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class Connection:
    """The arguments are those of `Client`."""

    _grpc: Any = grpc
    _options: Sequence[tuple[str, Any]] = ()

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
        tls = Tls() if tls is True else tls
        credentials = credentials_of(tls) if tls else None
        name = [("grpc.ssl_target_name_override", tls.server_name)] if tls and tls.server_name else []
        options = [*self._options, *name]
        self._channels = [open_channel(target, credentials, options, self._grpc) for _ in range(connections)]
        self._inference = itertools.cycle([stubs.InferenceStub(channel) for channel in self._channels])
        self._updates = stubs.UpdatesStub(self._channels[0])
        self._admin = stubs.AdminStub(self._channels[0])

    def _request(
        self,
        kind: Any,
        inputs: Inputs | Ranking,
        outputs: Outputs,
        version: int | None = None,
        min_update_sequence: int | None = None,
    ) -> Any:
        request = kind(model=self._model, version=version or 0, min_update_sequence=min_update_sequence)
        request.outputs.extend(output_names(outputs))
        if isinstance(inputs, Ranking):
            write_ranking(request, inputs)
        else:
            write_inputs(request, inputs)
        return request

    def _attempts(
        self, timeout: float | None, request_id: str | None = None, split_key: str | int | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yields the keywords of each attempt. One deadline covers all attempts."""
        timeout = self._timeout if timeout is None else timeout
        deadline = None if timeout is None or timeout > _LONGEST_TIMEOUT_SECONDS else time.monotonic() + timeout
        if request_id and not (isinstance(request_id, str) and request_id.isascii() and request_id.isprintable()):
            raise errors.InvalidArgumentError("A request id is a string: one line of printable ASCII.")
        metadata = self._metadata + trace_headers() + ((("x-request-id", request_id),) if request_id else ())
        if split_key is not None:
            if not (str(split_key).isascii() and str(split_key).isprintable()):
                raise errors.InvalidArgumentError("A split key is a number, or one line of printable ASCII.")
            metadata += ((SPLIT_KEY_HEADER, str(split_key)),)
        # gRPC rounds a deadline up, so a call with no time left could still be answered.
        while (left := deadline and deadline - time.monotonic()) is None or left > 0:
            yield {"metadata": metadata, "timeout": left}
        raise error_type(grpc.StatusCode.DEADLINE_EXCEEDED)("The call's deadline passed before it could be sent.")

    def _pause_or_raise(self, error: Any, attempt: int, keywords: dict[str, Any], safe: bool) -> float:
        """Returns how long to wait before trying again. Overload is not retried, as a retry would add to it."""
        pause = min(2.0, _FIRST_PAUSE_SECONDS * 2 ** min(attempt, 5)) * random.uniform(0.8, 1.2)
        in_time = keywords["timeout"] is None or pause < keywords["timeout"]
        if safe and error.code() in _RETRIED and attempt < self._retries and in_time:
            return pause
        raise typed_error(error, self._target) from None


def result_of(response: pb.PredictResponse | pb.LookupResponse, order: Sequence[str] = ()) -> Result:
    """The outputs are in the order of their names, unless `order` gives one."""
    arrays = {name: read_tensor(response.outputs[name], name).copy() for name in order or sorted(response.outputs)}
    return Result(arrays, response.version, response.update_sequence)
