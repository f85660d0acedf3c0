"""How the processes of one server talk: over Unix sockets in a folder that only their user can enter."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

from ..errors import ColdrowError, UnavailableError

log = logging.getLogger(__name__)

_PAUSE_AFTER_FAILURE_SECONDS = 0.5

Handlers = Mapping[str, Callable[..., Any]]


def answer(socket: Path, handlers: Handlers) -> None:
    """Answers questions from now on, each in a thread of its own."""
    socket.unlink(missing_ok=True)
    listener = Listener(str(socket), "AF_UNIX", backlog=64)

    def accept() -> None:
        while True:
            try:
                threading.Thread(target=_reply, args=(listener.accept(), handlers), daemon=True).start()
            except (OSError, RuntimeError) as error:  # Out of descriptors or threads. Giving up would hang every asker.
                log.warning("a process cannot take a question", extra={"error": str(error)})
                time.sleep(_PAUSE_AFTER_FAILURE_SECONDS)

    threading.Thread(target=accept, name="coldrow-peers", daemon=True).start()


def ask(socket: Path, whom: str, question: str, *arguments: Any, patience_seconds: float | None = None) -> Any:
    try:
        with Client(str(socket), "AF_UNIX") as connection:
            connection.send((question, arguments))
            if not connection.poll(patience_seconds):
                raise TimeoutError
            reply = connection.recv()
    except (OSError, EOFError):
        raise UnavailableError(f"{whom} does not answer. It may be restarting: try again.") from None
    if isinstance(reply, ColdrowError):
        raise type(reply)(*reply.args)  # `reply` itself would be in a cycle with the frames of the callers.
    return reply


def _reply(connection: Connection, handlers: Handlers) -> None:
    with connection, contextlib.suppress(OSError, EOFError):
        question, arguments = connection.recv()
        try:
            reply = handlers[question](*arguments)
        except ColdrowError as error:
            reply = error
        except Exception as error:
            log.exception("a process's question failed", extra={"question": question})
            reply = ColdrowError(f"The server failed with {type(error).__name__}. Its log has the details.")
        connection.send(reply)
