"""Memory that processes share as a file without a disk. It goes with its last holder."""

import contextlib
import ctypes
import os
from pathlib import Path

_CLOSE_ON_EXEC = 1


def create(name: str) -> int:
    """This calls libc, as some builds of Python lack os.memfd_create."""
    if (fd := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def reopen(proc_path: Path, name: str, flags: int) -> int | None:
    """`proc_path` names another process's descriptor, which may refer to a different file by now."""
    with contextlib.suppress(FileNotFoundError, PermissionError, ProcessLookupError):
        handle = os.open(proc_path, os.O_PATH)
        try:
            if os.readlink(f"/proc/self/fd/{handle}") == _target_of(name):
                return os.open(f"/proc/self/fd/{handle}", flags)
        finally:
            os.close(handle)
    return None


def _target_of(name: str) -> str:
    return f"/memfd:{name} (deleted)"
