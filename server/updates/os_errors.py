"""What an error of the operating system in the writer means to whoever asked."""

import errno
import os

from ..errors import BundleError, ColdrowError, ResourceExhaustedError, StorageError

_SPACE = (ResourceExhaustedError, "The state folder cannot be written", "Free some space there")
_FILES = (
    ResourceExhaustedError,
    "The writer of updates cannot open a file",
    "Raise the limit of open files (ulimit -n)",
)
_MEMORY = (ResourceExhaustedError, "The writer of updates is out of memory", "Give the server more")
_ACCESS = (BundleError, "The writer of updates may not use a file", "Check its permissions and its mount")
_DISK = (StorageError, "The writer of updates cannot read or write a file", "Check the disk")
_MEANINGS: dict[int | None, tuple[type[ColdrowError], str, str]] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), _SPACE),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), _FILES),
    **dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM), _ACCESS),
    errno.ENOMEM: _MEMORY,
    errno.EFBIG: (ResourceExhaustedError, "A file cannot grow", "Raise the limit of a file's size (ulimit -f)"),
}
_PROGRAMMING_ERRORS = (errno.EBADF, errno.EFAULT)


def explained(error: Exception) -> ColdrowError | None:
    """Returns the error with its cause and remedy, or None if the writer itself is at fault."""
    if isinstance(error, ColdrowError):
        return error
    if isinstance(error, FileNotFoundError):
        return StorageError(f"{error.filename} is missing. Put it back, or export a new version.")
    if isinstance(error, MemoryError):
        error = OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
    if not isinstance(error, OSError) or error.errno in _PROGRAMMING_ERRORS:
        return None
    kind, what, remedy = _MEANINGS.get(error.errno, _DISK)
    return kind(f"{what}: {error}. {remedy}, and try again.")
