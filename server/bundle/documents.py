"""A bundle's small files: versioned, checksummed JSON documents, and the files whose checksums they list."""

import hashlib
import json
import os
import stat
from pathlib import Path
from typing import IO, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .. import _native
from ..errors import BundleError, StorageError

MAX_DOCUMENT_BYTES = 64 << 20
RESTORE = "Copy the bundle again, or export it anew."

# A file name has no folder in it, so that no path in a manifest leaves the bundle's folder.
FileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}$")]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Snapshots' handles are pickled with their manifest. One of an earlier release lacks the newer fields."""
        missing = {name: field for name, field in type(self).model_fields.items() if name not in state["__dict__"]}
        defaults = {name: field.get_default(call_default_factory=True) for name, field in missing.items()}
        super().__setstate__(state | {"__dict__": state["__dict__"] | defaults})


class Document(Record):
    """A record that is stored as JSON, with its format's version and a checksum of its content."""

    FORMAT_VERSION: ClassVar[int] = 1

    def to_bytes(self) -> bytes:
        content = self.model_dump(mode="json")
        head = {"format_version": self.FORMAT_VERSION, "checksum": _checksum(content)}
        return json.dumps(head | content, indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, path: Path) -> Self:
        try:
            content = json.loads(data)
            version, checksum = content.pop("format_version"), content.pop("checksum", None)
            check_format_version(version, cls.FORMAT_VERSION, path)
            sound = checksum == _checksum(content)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise StorageError(f"{path} is damaged or is not a file of coldrow's. {RESTORE}") from None
        if not sound:
            raise StorageError(f"{path} fails its checksum: it is damaged or was edited. {RESTORE}")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "its top level"
            raise BundleError(f"{path} is not valid at {place}: {first['msg']}. {RESTORE}") from None

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.from_bytes(read_file(path, MAX_DOCUMENT_BYTES), path)


def check_format_version(found: int, known: int, path: Path) -> None:
    if found > known:
        raise BundleError(
            f"{path} has format version {found}, and this coldrow reads up to version {known}. Upgrade coldrow."
        )


def file_name_for(text: str) -> str:
    """Returns a name that is safe in a path, whatever the user's text is."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def crc32c(data: bytes) -> int:
    return _native.crc32c(np.frombuffer(data, np.uint8), 0)


def _checksum(content: Any) -> int:
    return crc32c(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def open_regular_file(path: Path) -> int:
    try:
        # A named pipe in a file's place must not block the open.
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise StorageError(f"{path} cannot be opened: {error.strerror}. {RESTORE}") from None
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise StorageError(f"{path} is not a regular file. {RESTORE}")
    os.set_blocking(fd, True)
    return fd


def read_file(path: Path, most_bytes: int) -> bytes:
    with open(open_regular_file(path), "rb") as file:
        if os.fstat(file.fileno()).st_size > most_bytes:
            raise StorageError(f"{path} is larger than the {most_bytes} bytes expected. {RESTORE}")
        try:
            return file.read()
        except OSError as error:
            raise StorageError(f"{path} cannot be read: {error.strerror}. {RESTORE}") from None


def write_file(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        sync_file(file)


def sync_file(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def make_folder(folder: Path) -> None:
    """Makes the folder and its parents durably.

    Every parent is synced, even one that exists, because a killed process may have made it without syncing it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    device = folder.stat().st_dev
    for parent in folder.resolve().parents:
        if parent.stat().st_dev == device and os.access(parent, os.R_OK | os.W_OK):
            sync_folder(parent)
