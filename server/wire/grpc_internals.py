"""The parts of `grpc._cython.cygrpc` that the server uses. grpcio does not promise to keep them."""

import functools
from typing import Any

import grpc

from ..errors import ColdrowError

cygrpc: Any = getattr(getattr(grpc, "_cython", None), "cygrpc", None)
STATUS_CODES = {code.name: code.value[0] for code in grpc.StatusCode}
_NEEDED = (
    "CompletionQueue.poll Server.register_completion_queue Server.register_method Server.request_registered_call "
    "Call.start_server_batch Call.cancel Call.peer ReceiveMessageOperation ReceiveCloseOnServerOperation "
    "SendInitialMetadataOperation SendMessageOperation SendStatusFromServerOperation CompletionType.queue_shutdown "
    "auth_context"
)


def is_available(server: grpc.Server) -> bool:
    try:
        for name in _NEEDED.split():
            functools.reduce(getattr, name.split("."), cygrpc)
        return isinstance(core_server(server), cygrpc.Server)
    except AttributeError:
        return False


def core_server(server: Any) -> Any:
    return server._state.server


def cancel(context: Any, error: ColdrowError) -> None:
    """Ends a call that a thread waits on. The public way would tell its client only that it was cancelled."""
    if event := getattr(context, "_rpc_event", None):
        event.call.cancel(STATUS_CODES[error.status], str(error))
    else:
        context.cancel()
