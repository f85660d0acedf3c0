"""Temporary folders that do not pile up when their processes are killed."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Only this user can enter it. Each is locked while in use, and making one removes those that are not."""
    # Hosts that share a temporary folder may not see each other's locks.
    prefix = f"coldrow-{zlib.crc32(socket.gethostname().encode()):08x}-"
    for other in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        with contextlib.suppress(OSError), _opened(other) as fd:
            if os.fstat(fd).st_uid == os.getuid():
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)
    folder = Path(tempfile.mkdtemp(prefix="coldrow-"))
    try:
        with _opened(folder) as fd:
            with contextlib.suppress(OSError):  # Unlocked, it keeps a name that nobody removes.
                fcntl.flock(fd, fcntl.LOCK_EX)
                folder = folder.rename(folder.with_name(folder.name.replace("coldrow-", prefix)))
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield fd
    finally:
        os.close(fd)
