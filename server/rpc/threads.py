"""Calls on grpcio's own server, where a thread stays with each."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from ..errors import ColdrowError
from ..wire.channels import ERROR_HEADER
from ..wire.grpc_internals import cancel
from .admission import Admission, Share, Ticket

# For calls that are being refused, or have been given up, and so are in no share.
_SPARE_THREADS = 32
_MOST_WAITING_CALLS = 1024

Receive = Callable[[], bytes | None]  # The call's next message. None if there is none, or the call has been given up.
Answer = Callable[[Ticket, Receive], Iterator[bytes]]  # Gives the replies, or raises one of coldrow's errors.


def threaded_server(shares: set[Share], options: list[tuple[str, Any]]) -> grpc.Server:
    """It has a thread for every call that the shares allow, so no kind of call waits for another's."""
    threads = sum(share.most_calls for share in shares) + _SPARE_THREADS
    pool = ThreadPoolExecutor(threads, "coldrow-call")
    return grpc.server(pool, maximum_concurrent_rpcs=threads + _MOST_WAITING_CALLS, options=options)


def handler(
    admission: Admission,
    share: Share,
    answer: Answer,
    streams: bool = False,
    on_refusal: Callable[[ColdrowError], None] = lambda _: None,
) -> Any:
    """Every method is served as a stream, which is the same on the wire. grpcio then leaves the waiting to us."""

    def handle(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            ticket = admission.enter(share, context, streams)
        except ColdrowError as error:
            admission.note_refusal(context)
            on_refusal(error)
            return _set_error(context, error)
        give_up = functools.partial(cancel, context)

        def receive() -> bytes | None:
            admission.expect_message(ticket, give_up)
            try:
                data = next(messages, None)
            except grpc.RpcError as error:
                data = error.__traceback__ = None  # grpcio keeps the error, whose frames would keep the call.
            return data if admission.has_arrived(ticket, data) else None

        # grpcio drops this generator if the call ends while a reply is being sent, which runs the `finally`.
        try:
            for reply in answer(ticket, receive):
                ticket.may_idle = False
                admission.expect_reading(ticket, give_up)
                yield reply
                del reply
                admission.was_read(ticket)
                admission.hold(ticket, 0)
        except ColdrowError as error:
            _set_error(context, error)
        finally:
            admission.leave(ticket)
        return None

    return grpc.stream_stream_rpc_method_handler(handle)


def _set_error(context: grpc.ServicerContext, error: ColdrowError) -> None:
    context.set_trailing_metadata(((ERROR_HEADER, type(error).__name__),))
    context.set_code(grpc.StatusCode[error.status])
    context.set_details(str(error))
