"""Bundles on disk. A model is a folder of numbered versions, and each version is a bundle."""

import contextlib
import errno
import functools
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy

from .. import _native
from ..errors import BundleError, NotFoundError, StorageError, listed
from .documents import RESTORE, crc32c, open_regular_file, read_file, sync_file
from .manifest import MANIFEST_NAME, FileSpec, Manifest, ShardSpec, TableSpec
from .parts import part_of
from .table_file import PAGE_BYTES, Geometry, TableFile
from .virtual import TAIL

log = logging.getLogger(__name__)

_VERSION = re.compile(r"0*[1-9][0-9]{0,17}")


def numbered(names: Iterable[str], place: object) -> dict[int, str]:
    """The name of each version's folder in `place`, oldest first. Of `1` and `001`, the shorter one counts."""
    found: dict[int, str] = {}
    for name in sorted(filter(_VERSION.fullmatch, names), key=lambda name: (int(name), len(name))):
        if (chosen := found.setdefault(int(name), name)) != name:
            _warn_once(str(place), chosen, name)
    return found


@functools.lru_cache(1024)
def _warn_once(place: str, chosen: str, other: str) -> None:
    """Warns once, because folders are polled.

    The names are in the message, because a command without a log format shows no log fields.
    """
    advice = "Remove one, or give it another number."
    log.warning("%r has two folders of one version: %s is used, and %s is not. %s", place, chosen, other, advice)


def version_folders(folder: Path) -> dict[int, Path]:
    """The numbered folders in a model's folder, oldest first, whether complete or not."""
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if _VERSION.fullmatch(entry.name) and entry.is_dir()]
    except OSError:
        return {}
    return {version: folder / name for version, name in numbered(names, folder).items()}


def versions_in(folder: Path) -> list[int]:
    return list(version_folders(folder))


def version_folder(folder: Path, version: int) -> Path:
    """Returns the folder in which that version is, or would be made."""
    return version_folders(folder).get(version, folder / str(version))


@dataclass(frozen=True)
class ModelFolder:
    """Where a model's versions are: a model's folder, or one bundle that stands alone."""

    name: str
    path: Path
    lone_version: int | None = None
    # When this holds a shard's number and the shard count, each version is opened through `part_of`.
    part: tuple[int | None, int] | None = None

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Self:
        folder = Path(os.path.abspath(os.path.expanduser(path)))
        if not os.path.exists(folder / MANIFEST_NAME):
            return cls(folder.name, folder)
        # A bundle that is served alone from a folder such as 0001 goes by that name, in requests and state folders.
        if _VERSION.fullmatch(folder.name) and not folder.name.startswith("0"):
            return cls(folder.parent.name, folder, int(folder.name))
        return cls(folder.name, folder, 1)

    def versions(self) -> list[int]:
        return [self.lone_version] if self.lone_version else versions_in(self.path)

    def path_of(self, version: int) -> Path:
        return self.path if self.lone_version else version_folder(self.path, version)

    def open(self, version: int | None = None) -> "Bundle":
        """Opens that version, or else the newest."""
        versions = self.versions()
        if not versions:
            raise NotFoundError(self._why_empty())
        if version is not None and version not in versions:
            raise NotFoundError(f"{self.path} has no version {version!r}. It has: {listed(versions)}.")
        version = version or versions[-1]
        path = self.path_of(version)
        manifest = Manifest.read(path / MANIFEST_NAME)
        if manifest.part or not all(table.is_whole for table in manifest.tables):
            raise BundleError(f"{path} is one server's part of a model. Give the folder that it was exported to.")
        return Bundle(self.name, path, version, part_of(manifest, *self.part) if self.part else manifest)

    def _why_empty(self) -> str:
        try:
            children = list(self.path.iterdir())
        except PermissionError:
            return f"{self.path} cannot be read by this user. Check its permissions."
        except OSError:
            return f"{self.path} is not a folder. Give the folder that a model was exported to."
        if models := sorted(child.name for child in children if versions_in(child)):
            return f"{self.path} is a folder of models. Give one of them: {listed(models)}."
        if zeros := [child for child in children if not child.name.strip("0")]:
            return f"{zeros[0]} is no version, as versions count from 1. Rename it to 1."
        return f"{self.path} holds no model: it has neither numbered versions nor a {MANIFEST_NAME}."


def holds_one_model(root: ModelFolder) -> bool:
    """Tells a model's folder from a folder of models.

    A numbered folder that contains versions is not a version itself, but a model whose name is a number.
    """
    folders = [root.path] if root.lone_version else version_folders(root.path).values()
    return not all(map(versions_in, folders))


def is_model_name(name: str) -> bool:
    """A name that is not valid text could not be sent in a request."""
    return name.isprintable() and name[:1] not in ("", ".") and "/" not in name


def models_in(root: ModelFolder) -> list[ModelFolder]:
    names: list[str] = []
    with contextlib.suppress(OSError):
        names = sorted(filter(is_model_name, os.listdir(root.path)))
    return [ModelFolder(name, root.path / name) for name in names if versions_in(root.path / name)]


def model_folders(path: Path) -> list[ModelFolder]:
    """Lists the models at `path`, which is one model's folder or a folder of models."""
    root = ModelFolder.at(path)
    return [root] if holds_one_model(root) else models_in(root)


@dataclass(frozen=True)
class Bundle:
    name: str
    path: Path
    version: int
    manifest: Manifest

    def open_shard(self, table: TableSpec, shard: ShardSpec) -> TableFile:
        return TableFile(self.path / shard.file, geometry_of(table, shard))

    def read(self, spec: FileSpec) -> bytes:
        path = self.path / spec.file
        data = read_file(path, spec.size_bytes)
        if len(data) != spec.size_bytes or crc32c(data) != spec.crc32c:
            fault = "is truncated" if len(data) < spec.size_bytes else "fails its checksum"
            raise StorageError(f"{path} {fault}. {RESTORE}")
        return data

    def read_into(self, spec: FileSpec, buffer: np.ndarray) -> None:
        path = self.path / spec.file
        try:
            with open(open_regular_file(path), "rb") as file:
                sound = file.readinto(buffer.data) == spec.size_bytes and not file.read(1)
        except OSError as error:
            raise StorageError(f"{path} cannot be read: {error.strerror}. {RESTORE}") from None
        if not sound or _native.crc32c(buffer, 0) != spec.crc32c:
            raise StorageError(f"{path} is truncated or fails its checksum. {RESTORE}")

    def link_or_copy(self, file: str, target: Path, may_point: bool = False) -> None:
        """Hard-links a file to `target`.

        Where that fails, as on another disk, it copies the file, or makes a symbolic link if `may_point` is set.
        """
        source = (self.path / file).resolve(strict=True)
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EEXIST):
                raise
            if may_point:
                target.symlink_to(source)
                return
            with source.open("rb") as original, target.open("xb") as copy:
                shutil.copyfileobj(original, copy, 1 << 20)
                sync_file(copy)

    def read_tensors(self) -> dict[str, np.ndarray]:
        spec = self.manifest.tensors
        try:
            return safetensors.numpy.load(self.read(spec)) if spec else {}
        # An unknown type raises KeyError, and a wrong shape raises ValueError.
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise BundleError(f"The tensors file of {self.path} is not valid: {error}. {RESTORE}") from None

    def verify(self, advance: Callable[[int], object] = lambda _: None) -> list[str]:
        """Reads every byte, and returns a line for each file that is wrong."""
        faults = []
        for spec in self.manifest.small_files():
            try:
                self.read(spec)
            except BundleError as error:
                faults.append(str(error))
        for table in self.manifest.tables:
            for shard in table.row_files():
                damaged: list[int] = []
                try:
                    with self.open_shard(table, shard) as file:
                        advance(PAGE_BYTES)
                        for size_bytes, offsets in file.check_blocks():
                            damaged += offsets
                            advance(size_bytes)
                except BundleError as error:
                    faults.append(str(error))
                if damaged:
                    faults.append(
                        f"{self.path / shard.file} has {len(damaged)} damaged page(s), "
                        f"at byte {listed(damaged, most=5)}. {RESTORE}"
                    )
        return faults


def geometry_of(table: TableSpec, shard: ShardSpec) -> Geometry:
    return Geometry(
        bytes.fromhex(shard.file_id), table.dtype, shard.rows, shard.columns, TAIL.itemsize if shard.index else 0
    )
