"""How the processes of one server talk: over Unix sockets in a folder that only their user can enter.

A question calls one method of a service in protos/processes.proto. Each question has a separate connection, which
the asker closes before it gives up. The answering process sends beats while it works, so a question may take any
time, and still fails when that process is stopped or stuck.
"""

import contextlib
import contextvars
import errno
import logging
import math
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from ..errors import ColdrowError, DeadlineExceededError, ResourceExhaustedError, UnavailableError
from ..protos import processes_pb2 as pb
from . import frames, patience
from .error_messages import AbsentError, error_from_message, error_to_message
from .frames import Frame, Kind
from .patience import StuckError, ThreadClock

log = logging.getLogger(__name__)

MOST_OF_A_KIND = 128  # The limit is for each method, so that stuck questions keep no other kinds out.
_MOST_ARRIVING = 256
_BEAT_SECONDS = 0.5
_CONFIRM_SECONDS = 2
_PAUSE_AFTER_FAILURE_SECONDS = 0.5

Handlers = Mapping[str, Callable[[Any], "Message | WithFiles"]]  # By the name of the method.


class WithFiles(NamedTuple):
    """An answer that hands descriptors over. The asker owns them from then on."""

    message: Any
    files: Sequence[int]


class Caller:
    """The client for whom work is done. Its times are on the monotonic clock, which all processes share."""

    def __init__(
        self, is_there: Callable[[], bool] = lambda: True, deadline: float = math.inf, began: float | None = None
    ) -> None:
        self._is_there, self.deadline = is_there, deadline
        self.began = time.monotonic() if began is None else began

    def check(self) -> None:
        """Raises if the caller is known to want no answer any more."""
        if time.monotonic() >= self.deadline:
            raise DeadlineExceededError("The call's deadline passed while it waited in the server.")
        if not self._is_there():
            raise UnavailableError("The call was given up: its client has gone, or the server is shutting down.")

    def confirm(self) -> None:
        """As `check`, but it does not rely on news that may still be on its way from another process."""
        self.check()


_caller: contextvars.ContextVar[Caller] = contextvars.ContextVar("caller")


def current_caller() -> Caller:
    """Returns the caller of the question that this thread answers. In other threads, the caller waits for ever."""
    return _caller.get(None) or Caller()


def ask(
    path: Path,
    whom: str,
    method: MethodDescriptor,
    request: Message,
    *,
    patience_seconds: float | None = None,
    caller: Caller | None = None,
) -> Any:
    """Returns the method's response, or raises its error. `whom` names the other process in errors.

    The wait is given up when the `caller` leaves, `patience_seconds` have passed, or the other process is stuck.
    """
    caller = caller or current_caller()
    began = heard_at = time.monotonic()

    def check() -> None:
        caller.check()
        if patience_seconds is not None and time.monotonic() - began >= patience_seconds:
            raise StuckError(f"{whom} has not answered within {patience_seconds:g} seconds.")
        if time.monotonic() - heard_at >= patience.STUCK_SECONDS:
            raise StuckError(
                f"{whom} has made no progress for {patience.STUCK_SECONDS:g} seconds. It is stopped, or waits for a "
                "disk: check that process and the server's disks."
            )

    caller.check()
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(frames.POLL_SECONDS)
            _connect(connection, path, check)
            question = pb.Question(method=method.name, deadline=caller.deadline, began=caller.began)
            for message in (question, request):  # In two frames, a large request need not be copied into an envelope.
                frames.send(connection, Frame(Kind.MESSAGE, message.SerializeToString()), check)
            while (frame := frames.receive(connection, check)).kind in (Kind.BEAT, Kind.STILL_THERE):
                heard_at = time.monotonic()
                check()
                if frame.kind is Kind.STILL_THERE:
                    caller.confirm()
                    with contextlib.suppress(BrokenPipeError):  # The other side gave up, and its answer says so.
                        frames.send(connection, frame, check)
    except ColdrowError:
        raise
    except (OSError, EOFError) as error:
        if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
            raise UnavailableError(
                f"{whom} cannot be asked, as the server has too many open files. Raise its limit (ulimit -n)."
            ) from None
        raise AbsentError(f"{whom} does not answer. It may be restarting: try again.") from None
    if frame.kind is Kind.ERROR:
        raise error_from_message(decode(pb.Error.DESCRIPTOR, frame.body))
    response = decode(method.output_type, frame.body)
    return WithFiles(response, frame.files) if frame.files else response


def decode(descriptor: Any, data: bytes | bytearray) -> Any:
    message_class: Any = GetMessageClass(descriptor)
    return message_class.FromString(data)


def _connect(connection: socket.socket, path: Path, check: Callable[[], None]) -> None:
    while True:
        try:
            return connection.connect(str(path))
        except BlockingIOError:  # Its backlog is full.
            check()
            time.sleep(frames.POLL_SECONDS)


def answer(path: Path, service: ServiceDescriptor, handlers: Handlers, needs_progress: bool = False) -> None:
    """Answers questions from now on, each in a new thread.

    Askers wait for as long as this process runs, or with `needs_progress`, as long as their question's thread does.
    """
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen(_MOST_ARRIVING)
    answering = _Answering(service, handlers, needs_progress)
    threading.Thread(target=answering.accept, args=(listener,), name="coldrow-accept", daemon=True).start()
    threading.Thread(target=answering.beat, name="coldrow-beats", daemon=True).start()


class _Asker(Caller):
    """A question's connection, from the side that answers."""

    def __init__(self, connection: socket.socket, deadline: float, began: float) -> None:
        super().__init__(lambda: _events(connection) & select.POLLHUP == 0, deadline, began)
        self._connection, self._sending, self._is_answered = connection, threading.Lock(), False
        self._clock, self._worked = ThreadClock(), 0

    def confirm(self) -> None:
        self.check()
        try:
            with self._sending:
                frames.send(self._connection, Frame(Kind.STILL_THERE), _within(_CONFIRM_SECONDS))
            frames.receive(self._connection, _within(_CONFIRM_SECONDS))
        except (OSError, EOFError):
            raise UnavailableError("The call was held up in the server, and nothing was changed. Try again.") from None
        self.check()

    def beat(self, needs_progress: bool) -> None:
        before, self._worked = self._worked, self._clock.read()
        if (self._worked != before or not needs_progress) and self._sending.acquire(blocking=False):
            try:
                if not self._is_answered and _events(self._connection) == select.POLLOUT:
                    with contextlib.suppress(OSError):
                        frames.send(self._connection, Frame(Kind.BEAT), _within(0))
            finally:
                self._sending.release()

    def reply(self, frame: Frame) -> None:
        with self._sending:
            self._is_answered = True
            try:
                frames.send(self._connection, frame, _within(patience.STUCK_SECONDS))
            finally:
                for fd in frame.files:
                    os.close(fd)


class _Answering:
    def __init__(self, service: ServiceDescriptor, handlers: Handlers, needs_progress: bool) -> None:
        self._methods, self._handlers, self._needs_progress = service.methods_by_name, handlers, needs_progress
        self._arriving = threading.Semaphore(_MOST_ARRIVING)
        self._room = {name: threading.Semaphore(MOST_OF_A_KIND) for name in handlers}
        self._askers: set[_Asker] = set()

    def accept(self, listener: socket.socket) -> None:
        while True:
            self._arriving.acquire()
            try:
                with contextlib.ExitStack() as undo:
                    connection = undo.enter_context(listener.accept()[0])
                    threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
                    undo.pop_all()
            except (OSError, RuntimeError) as error:  # Out of descriptors or threads. Giving up would fail every asker.
                self._arriving.release()
                log.warning("a process cannot take a question", extra={"error": str(error)})
                time.sleep(_PAUSE_AFTER_FAILURE_SECONDS)

    def beat(self) -> None:
        while True:
            time.sleep(_BEAT_SECONDS)
            for asker in list(self._askers):
                asker.beat(self._needs_progress)

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, EOFError):
            try:
                connection.settimeout(frames.POLL_SECONDS)
                in_time = _within(patience.STUCK_SECONDS)
                question = decode(pb.Question.DESCRIPTOR, frames.receive(connection, in_time).body)
                request = decode(self._methods[question.method].input_type, frames.receive(connection, in_time).body)
            finally:
                self._arriving.release()
            _caller.set(asker := _Asker(connection, question.deadline, question.began))
            self._askers.add(asker)
            try:
                asker.reply(self._answer_to(question.method, request, asker))
            finally:
                self._askers.remove(asker)

    def _answer_to(self, method: str, request: Message, asker: _Asker) -> Frame:
        try:
            asker.check()  # The question may have lain in the backlog for long.
            if not self._room[method].acquire(blocking=False):
                raise ResourceExhaustedError(
                    f"The server is working on {MOST_OF_A_KIND} calls of this kind, which is its limit. Try again."
                )
            try:
                response = self._handlers[method](request)
            finally:
                self._room[method].release()
        except ColdrowError as error:
            return _error_frame(error)
        except Exception as error:
            log.exception("a process's question failed", extra={"question": method})
            return _error_frame(
                ColdrowError(f"The server failed with {type(error).__name__}. Its log has the details.")
            )
        message, files = response if isinstance(response, WithFiles) else (response, ())
        return Frame(Kind.MESSAGE, message.SerializeToString(), files)


def _error_frame(error: ColdrowError) -> Frame:
    return Frame(Kind.ERROR, error_to_message(error).SerializeToString())


def _events(connection: socket.socket) -> int:
    poller = select.poll()
    poller.register(connection, select.POLLOUT)
    return sum(events for _, events in poller.poll(0))


def _within(seconds: float) -> Callable[[], None]:
    end = time.monotonic() + seconds

    def check() -> None:
        if time.monotonic() >= end:
            raise TimeoutError

    return check
