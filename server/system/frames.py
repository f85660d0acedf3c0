"""Frames of bytes, with descriptors, over a Unix socket. Every wait for the socket can be given up."""

import array
import enum
import errno
import os
import socket
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

POLL_SECONDS = 0.02
_HEAD = struct.Struct("<BQ")
_MOST_FILES = 4


class Kind(enum.IntEnum):
    MESSAGE = 0
    BEAT = 1  # The answer is being worked on.
    STILL_THERE = 2  # The asker sends it back if it still wants the answer.
    ERROR = 3  # The body is an `Error` message, in the place of the answer.


class Frame(NamedTuple):
    kind: Kind
    body: bytes | bytearray = b""
    files: Sequence[int] = ()


def send(connection: socket.socket, frame: Frame, on_wait: Callable[[], None]) -> None:
    """`on_wait` is called whenever the socket's timeout passes, and raises to give up."""
    parts = [memoryview(_HEAD.pack(frame.kind, len(frame.body))), memoryview(frame.body)]
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", frame.files))] if frame.files else []
    while any(parts):
        try:
            sent = connection.sendmsg(parts, rights, socket.MSG_NOSIGNAL)
        except TimeoutError:
            on_wait()
        else:
            parts, rights = [parts[0][sent:], parts[1][max(0, sent - len(parts[0])) :]], []


def receive(connection: socket.socket, on_wait: Callable[[], None]) -> Frame:
    """The caller owns the frame's files."""
    files = array.array("i")

    def read(size: int) -> bytearray:
        data, done = bytearray(size), 0
        while done < size:
            try:
                count, rights, flags, _ = connection.recvmsg_into(
                    [memoryview(data)[done:]], socket.CMSG_SPACE(_MOST_FILES * files.itemsize), socket.MSG_CMSG_CLOEXEC
                )
            except TimeoutError:
                on_wait()
                continue
            for _, _, numbers in rights:
                files.frombytes(numbers)
            if flags & socket.MSG_CTRUNC:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            if not count:
                raise EOFError
            done += count
        return data

    try:
        kind, size = _HEAD.unpack(read(_HEAD.size))
        return Frame(Kind(kind), read(size), files.tolist())
    except BaseException:
        for fd in files:
            os.close(fd)
        raise
