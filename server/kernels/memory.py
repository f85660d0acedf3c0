"""Memory for rows: a process's own, or shared between the workers of a server."""

import contextlib
import fcntl
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from ..errors import ResourceExhaustedError
from ..sizes import format_size
from ..system import memory_files

_HUGE_PAGE_BYTES = 2 << 20
Fill = Callable[[np.ndarray], object]


class Memory(Protocol):
    def obtain(self, key: str, size_bytes: int, purpose: str, fill: Fill) -> np.ndarray:
        """The bytes called `key`. If nobody has them yet, `fill` makes them from zeros."""


class PrivateMemory:
    """In huge pages where the system allows. Untouched pages cost nothing."""

    def obtain(self, key: str, size_bytes: int, purpose: str, fill: Fill) -> np.ndarray:
        with _refusal_explained(size_bytes, purpose):
            mapping = mmap.mmap(-1, size_bytes + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
        memory = np.frombuffer(mapping, np.uint8)
        start = -memory.ctypes.data % _HUGE_PAGE_BYTES
        # Whole huge pages only: a partial one would take memory beyond the size that was asked for.
        if whole_bytes := size_bytes - size_bytes % _HUGE_PAGE_BYTES:
            with contextlib.suppress(OSError, AttributeError):
                mapping.madvise(mmap.MADV_HUGEPAGE, start, whole_bytes)
        memory = memory[start : start + size_bytes]
        fill(memory)
        return memory


class SharedMemory:
    """Anonymous files, since a container's /dev/shm is small.

    Each worker that holds one leaves a link to its descriptor in `folder`, where the others find
    it. The memory goes with its last holder, and one that dies while filling it has left no link.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def obtain(self, key: str, size_bytes: int, purpose: str, fill: Fill) -> np.ndarray:
        name = f"coldrow-{key}-{size_bytes}"
        with (self._folder / "memory.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            found = self._find(name)
            fd = memory_files.create(name) if found is None else found
            link = self._folder / f"{name}.{os.getpid()}.{fd}"
            try:
                with _refusal_explained(size_bytes, purpose):
                    os.ftruncate(fd, size_bytes)
                    mapping = mmap.mmap(fd, size_bytes)
            except BaseException:
                os.close(fd)
                raise
            weakref.finalize(mapping, _let_go, link, fd)
            memory = np.frombuffer(mapping, np.uint8)
            if found is None:
                fill(memory)
            link.unlink(missing_ok=True)
            link.symlink_to(f"/proc/{os.getpid()}/fd/{fd}")
            return memory

    def _find(self, name: str) -> int | None:
        for link in self._folder.glob(f"{name}.*"):
            if (fd := memory_files.reopen(link, name, os.O_RDWR)) is not None:
                return fd
            link.unlink(missing_ok=True)
        return None


def _let_go(link: Path, fd: int) -> None:
    link.unlink(missing_ok=True)
    os.close(fd)


@contextlib.contextmanager
def _refusal_explained(size_bytes: int, purpose: str) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError):
        raise ResourceExhaustedError(
            f"This host cannot give {format_size(size_bytes)} of memory for {purpose}."
        ) from None
