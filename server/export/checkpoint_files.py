"""Finds where each tensor lies in a checkpoint's files, without reading it and without running their pickles."""

import dataclasses
import importlib
import io
import json
import math
import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torchrec.tensor_types import UInt2Tensor, UInt4Tensor, UIntXTensor

from ..errors import ExportError, quoted
from .mosaic import Mosaic, Tile

_KINDS = "a torch.distributed.checkpoint folder, a state dict from torch.save, or safetensors"
_OLD_TORCH_SAVE = b"\x80\x02\x8a\x0a\x6c"
_SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_METADATA_MODULES = ("torch", "torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")


class StoredTensor:
    """A handle on a tensor in a file. It is read, not mapped, so the file may be larger than memory."""

    def __init__(self, path: Path, offset: int, like: torch.Tensor) -> None:
        self._path, self._offset = path, offset + int(like.storage_offset()) * like.element_size()
        self._like = like if like.ndim else like[None]
        self.shape, self.dtype = tuple(self._like.shape), like.dtype

    def narrow(self, dim: int, first: int, count: int) -> torch.Tensor:
        assert dim == 0
        shape, strides = (count, *self.shape[1:]), self._like.stride()
        if not math.prod(shape):
            return torch.empty(shape, dtype=self.dtype)
        if count > 1 and len(shape) == 2 and strides[1] > strides[0] * count:  # It was saved transposed.
            columns = [self._read(first * strides[0] + c * strides[1], (count,), strides[:1]) for c in range(shape[1])]
            return torch.stack(columns, dim=1)
        return self._read(first * strides[0], shape, strides)

    def _read(self, start: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        values = torch.empty(span, dtype=self.dtype)
        with self._path.open("rb") as file:
            file.seek(self._offset + start * self.dtype.itemsize)
            if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise ExportError(f"The checkpoint file {self._path} is truncated. Copy or save it again.")
        return values.as_strided(shape, strides).contiguous()


def open_checkpoint(path: Path) -> dict[str, Any]:
    """A handle with `shape`, `dtype` and `narrow` for each key. A scalar has the shape (1,)."""
    if not path.exists():
        raise ExportError(f"The checkpoint {path} does not exist. Give {_KINDS}.")
    try:
        if not path.is_dir():
            with path.open("rb") as file:
                start = file.read(5)
            if start == _OLD_TORCH_SAVE:
                raise ExportError(f"{path} has torch.save's format from before PyTorch 1.6. Load it and save it again.")
            is_zip = start.startswith(b"PK\3\4")
            return _torch_save(path, 0, path.stat().st_size) if is_zip else _safetensors([path])
        if indexes := sorted(path.glob("*.metadata")):
            return _distributed(path, indexes)
        if files := sorted(path.glob("*.safetensors")):
            return _safetensors(files)
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(
            f"The checkpoint {path} cannot be read: it is damaged, or is not {_KINDS}. "
            f"{type(error).__name__}: {str(error)[:300]}"
        ) from error
    raise ExportError(
        f"The folder {path} has neither a .metadata file nor *.safetensors. If training is still saving it, "
        "wait for that. For a state dict from torch.save, give the file itself."
    )


def _safetensors(files: list[Path]) -> dict[str, Any]:
    tensors = {}
    for path in files:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes > path.stat().st_size:
                raise ValueError(f"{path.name} has no safetensors header")
            header = json.loads(file.read(header_bytes))
        for key, entry in header.items():
            if key != "__metadata__" and entry["dtype"] in _SAFETENSORS_TYPES:
                if key in tensors:
                    raise ExportError(f"Two files in {path.parent} hold {quoted(key)}. Give the one file to export.")
                like = torch.empty(entry["shape"], dtype=_SAFETENSORS_TYPES[entry["dtype"]], device="meta")
                tensors[key] = StoredTensor(path, 8 + header_bytes + entry["data_offsets"][0], like)
    return tensors


def _torch_save(path: Path, start: int, size_bytes: int) -> dict[str, Any]:
    """The tensors of the archive that lies at `start` in the file. Loading to "meta" notes their offsets."""
    with path.open("rb") as file, torch.serialization.safe_globals([UInt2Tensor, UInt4Tensor]):
        archive: Any = _Window(file.fileno(), start, size_bytes)
        if not zipfile.is_zipfile(archive):
            raise ValueError(f"{path.name} has no whole archive at byte {start}")
        archive.seek(0)
        try:
            saved = torch.load(archive, map_location="meta", weights_only=True)
        except (pickle.UnpicklingError, NotImplementedError) as error:
            raise ExportError(
                f"{path} holds other objects than plain tensors, and loading those could run code. Save only "
                "model.state_dict(), or use torch.distributed.checkpoint if the model is sharded."
            ) from error
    tensors = {}
    for key, tensor in _flatten(saved, ()):
        storage: Any = tensor.untyped_storage()
        tensors[key] = StoredTensor(path, start + storage._checkpoint_offset, tensor)
    return tensors


def _flatten(item: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(item, torch.Tensor):
        yield ".".join(keys), item.elem if isinstance(item, UIntXTensor) else item
    elif isinstance(item, Mapping):
        for key, child in item.items():
            yield from _flatten(child, (*keys, str(key)))


class _Window(io.RawIOBase):
    """Part of a file, as a file."""

    def __init__(self, fd: int, start: int, size_bytes: int) -> None:
        self._fd, self._start, self._size, self._place = fd, start, size_bytes, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, self._size)[whence])
        return self._place

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(0, self._size - self._place)]
        count = os.preadv(self._fd, [wanted], self._start + self._place)
        self._place += count
        return count


def _distributed(folder: Path, indexes: list[Path]) -> dict[str, Any]:
    """There is one index, or one for each rank when the ranks saved without talking to each other."""
    entries: dict[str, Any] = {}
    tiles: dict[str, dict[tuple[int, ...], Tile]] = {}
    for index in indexes:
        with index.open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        places = {(item.fqn, item.offset): place for item, place in metadata.storage_data.items()}
        for key, entry in metadata.state_dict_metadata.items():
            for chunk in getattr(entry, "chunks", ()):
                if math.prod(chunk.sizes) and (place := places.get((key, chunk.offsets))):
                    offsets = tuple(chunk.offsets) or (0,)
                    data = _Chunk(folder, place, tuple(chunk.sizes) or (1,))
                    tiles.setdefault(key, {})[offsets] = Tile(offsets, data)
                entries[key] = entry
    return {
        key: Mosaic(f"{quoted(key)} in {folder}", e.size or (1,), e.properties.dtype, [*tiles.get(key, {}).values()])
        for key, e in entries.items()
    }


class _Chunk:
    """One shard of a distributed checkpoint: a torch.save archive in a rank's file. It is opened on first use."""

    def __init__(self, folder: Path, place: Any, shape: tuple[int, ...]) -> None:
        self._path, self._place, self.shape = folder / place.relative_path, place, shape
        self._tensor: Any = None

    def narrow(self, dim: int, first: int, count: int) -> torch.Tensor:
        if self._tensor is None:
            try:
                (self._tensor,) = _torch_save(self._path, self._place.offset, self._place.length).values()
            except (OSError, ValueError, RuntimeError) as error:
                raise ExportError(
                    f"The checkpoint file {self._path} cannot be read: {error}. Copy it again, or save the "
                    "checkpoint in the default format, without compression."
                ) from error
        return self._tensor.narrow(dim, first, count)


class _Inert:
    """Takes the place of whatever an index names that export does not need."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module not in _METADATA_MODULES:
            return _Inert
        found = vars(importlib.import_module(module)).get(name)
        is_record = module != "torch" and (dataclasses.is_dataclass(found) or name == "_MEM_FORMAT_ENCODING")
        return found if is_record or found is torch.Size or isinstance(found, torch.dtype) else _Inert
