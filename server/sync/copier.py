"""Copies a source's versions here, and removes old ones. A process may be killed at any point."""

import contextlib
import fcntl
import logging
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from .. import _native
from ..bundle.documents import Document, sync_folder, write_file
from ..bundle.folder import geometry_of, is_model_name, version_folder, version_folders, versions_in
from ..bundle.manifest import MANIFEST_NAME, FileSpec, Manifest
from ..bundle.parts import part_of
from ..bundle.table_file import Geometry, TableFile
from ..errors import (
    BundleError,
    ColdrowError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    StorageError,
    listed,
    quoted,
)
from ..sizes import format_size
from .source import Entry, Source

log = logging.getLogger(__name__)

_WORK = ".sync"  # This subfolder of a model's folder holds the lock, the pins and the copies under way.
# This file marks each version that sync has copied. A version without it is never replaced or removed.
_MARK = ".synced"
_STAGED = "staged-"
_RETRY_SECONDS = 3600

Content = Geometry | FileSpec


@dataclass(frozen=True)
class Wanted:
    models: Sequence[str] = ()  # These are the models to copy from a folder of models. If empty, all are copied.
    pins: Mapping[str, int] = field(default_factory=dict)
    keep: int = 2
    shards: int = 0  # With 0, this host gets the whole model.
    shard: int | None = None  # With None, this host is a front.
    startup: bool = False  # If True, only the version to serve is copied.

    def contents(self, manifest: Manifest) -> dict[str, Content]:
        """The files that this host needs."""
        if self.shards:
            manifest = part_of(manifest, self.shard, self.shards)
        return _contents(manifest)


class _Pins(Document):
    """The pinned version and the one before it, which some pods still ask for while others move to the new pin."""

    pinned: int | None = None
    before: int | None = None


class _IncompleteError(BundleError):
    """The source's version may still be on its way."""


class Sync:
    def __init__(self, source: Source, destination: Path, wanted: Wanted) -> None:
        if source.folder and source.folder.resolve() == destination.resolve():
            raise InvalidArgumentError(f"{destination} is the source itself. Give another folder to copy to.")
        for name in wanted.models:
            if not is_model_name(name):
                raise InvalidArgumentError(f"--model takes a folder's name, and has {quoted(name)}.")
        self._source, self._destination, self._wanted = source, destination, wanted
        self._models: dict[str, _Model] = {}

    def run(self) -> list[str]:
        """Runs one round, and returns a line for each fault. One model's fault does not hold up the others."""
        try:
            names = self._model_names()
        except InvalidArgumentError:
            raise
        except ColdrowError as error:
            return [str(error)]
        pins, faults = self._pins_of(names), []
        for name in names:
            model = self._models.setdefault(name, _Model(self._source, name, self._destination / name, self._wanted))
            try:
                faults += model.update(pins.get(name))
            except ColdrowError as error:
                faults.append(str(error))
            except OSError as error:
                faults.append(f"{error.filename or model.folder} cannot be written: {error.strerror}.")
        return faults

    def can_serve(self) -> bool:
        """Whether the destination has the pinned versions and the named models, and any at all."""
        root, pins = self._destination, self._wanted.pins
        folders = [root] if versions_in(root) else [p for p in root.glob("[!.]*") if versions_in(p)]
        present = {folder.name: versions_in(folder) for folder in folders}
        if len(folders) == 1:
            present[""] = versions_in(folders[0])
        pinned = all(version in present.get(name, ()) for name, version in pins.items())
        return bool(folders) and pinned and all(name in present for name in self._wanted.models)

    def _model_names(self) -> list[str]:
        """Lists the source's models. A source that is a single model has the name ''."""
        source = self._source
        if self._wanted.models:
            return list(dict.fromkeys(self._wanted.models))
        entries = source.list()
        if MANIFEST_NAME in entries:
            raise InvalidArgumentError(f"{source.name_of()} is one version. Give the folder above it, and --pin.")
        # A numbered folder that contains versions is not a version, but a model whose name is a number.
        if not all(map(source.versions, source.versions().values())):
            return [""]
        names = [name for name in sorted(entries) if is_model_name(name) and name != "lost+found"]
        if names := [name for name in names if source.versions(name)]:
            return names
        source.require_folder()
        raise NotFoundError(f"{source.name_of()} holds no model. Give a model's folder, or a folder of models.")

    def _pins_of(self, names: list[str]) -> dict[str, int]:
        pins = {}
        for name, version in self._wanted.pins.items():
            if len(names) == 1 and name in ("", names[0] or self._destination.name):
                name = names[0]
            if name not in names:
                known = listed(each or self._destination.name for each in names)
                raise InvalidArgumentError(
                    f"--pin takes MODEL=VERSION, and there is no model {quoted(name)}. There are {known}."
                )
            pins[name] = version
        return pins


class _Model:
    def __init__(self, source: Source, name: str, folder: Path, wanted: Wanted) -> None:
        self.folder, self._work = folder, folder / _WORK
        self._source, self._name, self._wanted = source, name, wanted
        self._waiting: dict[int, str] = {}
        self._staged: set[str] = set()  # The copies that this round has a use for.
        # Damaged versions, which are not downloaded again at every round: their files, the time and the fault.
        self._damaged: dict[int, tuple[dict[str, Entry], float, str]] = {}

    def update(self, pinned: int | None) -> list[str]:
        offered = self._source.versions(self._name)
        if not offered:
            self._source.require_folder(self._name)
            raise NotFoundError(f"{self._source.name_of(self._name)} has no versions.")
        self._work.mkdir(parents=True, exist_ok=True)
        with (self._work / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return self._update(pinned, offered)

    def _update(self, pinned: int | None, offered: dict[int, str]) -> list[str]:
        path, startup = self._work / "pins.json", self._wanted.startup
        old = _Pins.read(path) if path.exists() else _Pins()
        had, faults = versions_in(self.folder), list[str]()
        self._staged.clear()

        if pinned and pinned in offered:
            self._try(pinned, offered[pinned], faults, insist=True)
        elif pinned and pinned not in had:
            faults.append(f"{self._source.name_of(self._name)} has no version {pinned}. It has: {listed(offered)}.")
        pins = old
        # A pin that cannot be met replaces none, or two mistakes would cost the version that is serving.
        if pinned != old.pinned and pinned in (None, *versions_in(self.folder)):
            pins = _Pins(pinned=pinned, before=old.pinned or max(had, default=None))
            self._save(pins, path)

        newest: list[int] = []
        # A restart that already has a version does not wait for a download, because updates wait for the restart.
        has_one = startup and any(
            _manifest_in(version_folder(self.folder, version)) for version in had if version in offered
        )
        for version, remote in offered.items():
            if len(newest) < ((0 if pinned or has_one else 1) if startup else self._wanted.keep):
                newest += [version] if self._try(version, remote, faults) else []
        if not (newest or pinned or has_one or faults):
            faults.append(f"{self._source.name_of(self._name)} has no complete version. {self._waiting[max(offered)]}")
        if pins == old and old.before and not pinned and newest and newest[0] not in had:
            pins = _Pins()
            self._save(pins, path)
        if newest and not startup:
            self._prune(newest, offered, {pinned, pins.pinned, pins.before})
        return faults

    def _try(self, version: int, remote: str, faults: list[str], insist: bool = False) -> bool:
        """Whether the version is here now. A store that cannot be reached ends the round."""
        try:
            self._fetch(version, remote)
        except _IncompleteError as error:
            if insist:
                faults.append(str(error))
            elif self._waiting.get(version) != str(error):
                log.info("version is not complete", extra=self._fields(version, reason=str(error)))
            self._waiting[version] = str(error)
        except (BundleError, ResourceExhaustedError) as error:
            faults += [] if str(error) in faults else [str(error)]
        else:
            return True
        return False

    def _fetch(self, version: int, remote: str) -> None:
        target = version_folder(self.folder, version)
        entries, shown = self._source.list(remote), self._source.name_of(remote)
        if MANIFEST_NAME not in entries:
            raise _IncompleteError(f"{shown} has no {MANIFEST_NAME} yet.")
        try:
            manifest, manifest_bytes = self._source.manifest(remote)
        except StorageError as error:
            raise _IncompleteError(str(error)) from None
        contents = self._wanted.contents(manifest)
        if _manifest_in(target) == manifest and all(_size_of(target / f) == _bytes(c) for f, c in contents.items()):
            return
        if target.exists() and not (target / _MARK).exists():
            raise BundleError(f"{target} differs from {shown}, and `coldrow sync` did not make it. Move it away.")
        # Other hosts' files are checked too, so that all hosts agree on which versions are complete.
        for file, content in _contents(manifest).items():
            if file not in entries or entries[file].size_bytes not in (None, _bytes(content)):
                raise _IncompleteError(f"{shown}/{file} is missing, or does not have its {_bytes(content)} bytes yet.")

        staging = self._work / f"{_STAGED}{manifest.digest()}"
        self._staged.add(staging.name)
        files, at, fault = self._damaged.get(version, (None, 0, ""))
        if files == entries and time.monotonic() - at < _RETRY_SECONDS:
            raise StorageError(fault)
        started = time.monotonic()
        try:
            copied = self._stage(version, remote, staging, contents)
        except StorageError as error:
            self._damaged[version] = (entries, time.monotonic(), str(error))
            raise
        write_file(staging / _MARK, b"")
        write_file(staging / MANIFEST_NAME, manifest_bytes)
        sync_folder(staging)
        replaced = self._set_aside(target) if target.exists() else None
        staging.rename(target)
        sync_folder(self.folder)
        sync_folder(self.folder.parent)
        if replaced:
            shutil.rmtree(replaced)
        seconds, size = round(time.monotonic() - started, 3), sum(map(_bytes, contents.values()))
        log.info("synced version", extra=self._fields(version, bytes=size, copied_bytes=copied, seconds=seconds))

    def _stage(self, version: int, remote: str, staging: Path, contents: dict[str, Content]) -> int:
        """Copies files into `staging`, and returns the bytes copied.

        A file's name starts with a dot until the file is verified.
        """
        staging.mkdir(exist_ok=True)
        for path in staging.iterdir():
            if path.name.removeprefix(".") not in contents:
                path.unlink()
        known = self._local_files()
        lacking = {
            file: content
            for file, content in contents.items()
            if not ((staging / file).exists() or _hard_link(known.get(_identity(content)), staging / file, content))
        }
        needed = sum(_bytes(content) - _size_of(staging / f".{file}") for file, content in lacking.items())
        if needed > (free := shutil.disk_usage(staging).free):
            raise ResourceExhaustedError(
                f"{self._source.name_of(remote)} needs {format_size(needed)} more, and {self.folder} has "
                f"{format_size(free)} free. Give it a larger volume, or lower --keep."
            )
        log.info("copying version", extra=self._fields(version, bytes=needed))
        copied = 0
        for file, content in lacking.items():
            partial = staging / f".{file}"
            # A partial file from an earlier run may be damaged, as by a power cut, so its copy gets a second try.
            for _ in range(2 if partial.exists() else 1):
                copied += max(0, self._source.copy(f"{remote}/{file}", partial, _bytes(content)))
                if _is_sound(partial, content, every_page=True):
                    partial.rename(staging / file)
                    break
                partial.unlink()
            else:
                raise StorageError(f"{self._source.name_of(remote)}/{file} fails its checksums. Upload it again.")
        return copied

    def _local_files(self) -> dict[object, Path]:
        files: dict[object, Path] = {}
        for folder in version_folders(self.folder).values():
            if manifest := _manifest_in(folder):
                files |= {_identity(c): folder / f for f, c in _contents(manifest).items() if (folder / f).exists()}
        return files

    def _prune(self, newest: list[int], offered: dict[int, str], pinned: set[int | None]) -> None:
        """Removes the versions that this host no longer needs.

        A version that has left the source counts as withdrawn if it is newer than those left there. An older one may
        merely have expired.
        """
        local = version_folders(self.folder)
        standing = [v for v in reversed(local) if v in newest or v < newest[0]][: self._wanted.keep]
        kept = {*standing, *newest, *pinned, *(v for v in offered if v > newest[0])}
        for version, folder in reversed(local.items()):
            if version not in kept and (folder / _MARK).exists() and not _is_in_use(folder):
                shutil.rmtree(self._set_aside(folder))
                log.info("removed version", extra=self._fields(version))
        for path in self._work.iterdir():
            if path.is_dir() and path.name not in self._staged:
                shutil.rmtree(path)

    def _set_aside(self, version: Path) -> Path:
        """Moves a version away with one rename, so that no server sees half of it."""
        return version.rename(self._work / f"old-{time.time_ns()}")

    def _save(self, pins: _Pins, path: Path) -> None:
        write_file(path.with_suffix(".new"), pins.to_bytes())
        path.with_suffix(".new").replace(path)
        sync_folder(self._work)

    def _fields(self, version: int, **more: object) -> dict[str, object]:
        return {"model": self.folder.name, "version": version, **more}


def _is_in_use(version: Path) -> bool:
    """A server locks the folders of the versions that it has loaded."""
    folder = os.open(version, os.O_RDONLY)
    with contextlib.suppress(OSError):
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(folder)
    return False


def _contents(manifest: Manifest) -> dict[str, Content]:
    small: dict[str, Content] = {spec.file: spec for spec in manifest.small_files()}
    return small | {shard.file: geometry_of(table, shard) for table in manifest.tables for shard in table.row_files()}


def _bytes(content: Content) -> int:
    return content.file_bytes if isinstance(content, Geometry) else content.size_bytes


def _identity(content: Content) -> object:
    return content if isinstance(content, Geometry) else (content.size_bytes, content.crc32c)


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _manifest_in(folder: Path) -> Manifest | None:
    try:
        return Manifest.read(folder / MANIFEST_NAME)
    except BundleError:
        return None


def _hard_link(original: Path | None, target: Path, content: Content) -> bool:
    """Reuses a file that this host already has.

    Its pages were verified when it was copied, and reading them again would make a small delta cost as much as the
    model.
    """
    if not (original and _is_sound(original, content, every_page=False)):
        return False
    try:
        os.link(original.resolve(), target)
    except OSError:  # Not every file system has hard links.
        return False
    target.with_name(f".{target.name}").unlink(missing_ok=True)
    return True


def _is_sound(path: Path, content: Content, every_page: bool) -> bool:
    if isinstance(content, FileSpec):
        checksum = 0
        # The file is read in pieces, as an index may be larger than this process's memory.
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                checksum = _native.crc32c(np.frombuffer(piece, np.uint8), checksum)
        return (_size_of(path), checksum) == _identity(content)
    try:
        with TableFile(path, content) as table:
            return not (every_page and any(damaged for _, damaged in table.check_blocks()))
    except StorageError:
        return False
