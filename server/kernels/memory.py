"""Memory for rows, which is private to a process or shared between the workers of a server."""

import contextlib
import fcntl
import mmap
import os
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Protocol

import numpy as np

from ..errors import ResourceExhaustedError, UnavailableError
from ..sizes import format_size
from ..system import memory_files

HUGE_PAGE_BYTES = 2 << 20
_FILLING_SECONDS = 600  # A worker waits this long for another one to read a table in.
_SYMLINK_FOLDERS = 1024  # A search lists one of them, and not the symlinks of all shards.
Fill = Callable[[np.ndarray], object]


class Memory(Protocol):
    def obtain(self, key: str, size_bytes: int, purpose: str, fill: Fill) -> np.ndarray:
        """Returns the memory named `key`. If no process has it yet, it starts as zeros and `fill` writes it."""

    def release(self, memory: np.ndarray) -> None:
        """Call this once for each `obtain`. The bytes stay mapped for as long as an array of them is in use."""


class PrivateMemory:
    """Private memory, in huge pages where the system allows. Untouched pages cost nothing."""

    def obtain(self, key: str, size_bytes: int, purpose: str, fill: Fill) -> np.ndarray:
        alignment = HUGE_PAGE_BYTES if size_bytes >= HUGE_PAGE_BYTES else 1
        with _refusal_explained(size_bytes, purpose):
            mapping = mmap.mmap(-1, size_bytes + alignment, mmap.MAP_PRIVATE)
        memory = np.frombuffer(mapping, np.uint8)
        start = -memory.ctypes.data % alignment
        # Only whole huge pages are asked for, as a partial one would take memory beyond the requested size.
        if whole_bytes := size_bytes - size_bytes % HUGE_PAGE_BYTES:
            with contextlib.suppress(OSError, AttributeError):
                mapping.madvise(mmap.MADV_HUGEPAGE, start, whole_bytes)
        memory = memory[start : start + size_bytes]
        fill(memory)
        return memory

    def release(self, memory: np.ndarray) -> None:
        """Does nothing, because the mapping ends with its last array."""


class SharedMemory:
    """Shared memory in anonymous files, since a container's /dev/shm is small.

    Each worker that holds a file puts a symlink to its descriptor under `folder`, where the other workers find it. The
    memory is freed with its last holder. A worker that dies while filling a file has made no symlink yet.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._symlinks: dict[int, tuple[Path, int]] = {}  # Each mapping's symlink and descriptor, by its address.

    def obtain(self, key: str, size_bytes: int, purpose: str, fill: Fill) -> np.ndarray:
        name = f"coldrow-{key}-{size_bytes}"
        with (self._folder / "memory.lock").open("w") as lock:
            _wait_for(lock)
            folder = self._folder / f"memory-{zlib.crc32(os.fsencode(name)) % _SYMLINK_FOLDERS}"
            folder.mkdir(exist_ok=True)
            found = _find(folder, name)
            fd = memory_files.create(name) if found is None else found
            symlink = folder / f"{name}.{os.getpid()}.{fd}"
            try:
                with _refusal_explained(size_bytes, purpose):
                    os.ftruncate(fd, size_bytes)
                    memory = np.frombuffer(mmap.mmap(fd, size_bytes), np.uint8)
                if found is None:
                    fill(memory)
                symlink.unlink(missing_ok=True)
                symlink.symlink_to(f"/proc/{os.getpid()}/fd/{fd}")
            except BaseException:
                os.close(fd)
                raise
            self._symlinks[memory.ctypes.data] = (symlink, fd)
            return memory

    def release(self, memory: np.ndarray) -> None:
        symlink, fd = self._symlinks.pop(memory.ctypes.data)
        symlink.unlink(missing_ok=True)
        os.close(fd)


def _find(folder: Path, name: str) -> int | None:
    for symlink in folder.glob(f"{name}.*"):
        if (fd := memory_files.reopen(symlink, name, os.O_RDWR)) is not None:
            return fd
        symlink.unlink(missing_ok=True)
    return None


def _wait_for(lock: IO[str]) -> None:
    deadline = time.monotonic() + _FILLING_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.01)
    raise UnavailableError(f"Another worker has been loading a table for {_FILLING_SECONDS} s. Check the disk.")


@contextlib.contextmanager
def _refusal_explained(size_bytes: int, purpose: str) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError):
        raise ResourceExhaustedError(
            f"This host cannot give {format_size(size_bytes)} of memory for {purpose}."
        ) from None
