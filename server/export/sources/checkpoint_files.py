"""Finds where each tensor lies in a checkpoint's files, without reading it and without running their pickles."""

import dataclasses
import importlib
import json
import math
import pickle
from pathlib import Path
from typing import Any

import torch

from ...errors import ExportError, quoted
from .sharded_tensor import ShardedHandle, TensorShard
from .stored_tensor import StoredTensor, UnusableTensor
from .torch_archives import is_torch_save, read_torch_save

_KINDS = "a torch.distributed.checkpoint folder, a state dict from torch.save, or safetensors"
_SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_METADATA_MODULES = ("torch", "torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")


def open_checkpoint(path: Path) -> dict[str, Any]:
    """Maps each key to a handle with `shape`, `dtype` and `narrow`, or to an `UnusableTensor`.

    A scalar gets the shape (1,).
    """
    if not path.exists():
        raise ExportError(f"The checkpoint {path} does not exist. Give {_KINDS}.")
    try:
        if not path.is_dir():
            with path.open("rb") as file:
                start = file.read(16)
            return read_torch_save(path, 0, path.stat().st_size) if is_torch_save(start) else _safetensors([path])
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
    tensors: dict[str, Any] = {}
    dropped = {}
    for path in files:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes > path.stat().st_size:
                raise ValueError(f"{path.name} has no safetensors header")
            header = json.loads(file.read(header_bytes))
        # `save_model` notes the names that it has left out. They may have been other views of the same values.
        for key, kept in (header.pop("__metadata__", None) or {}).items():
            if kept in header:
                dropped[key] = UnusableTensor(
                    f"{path} stores {quoted(key)} only as {quoted(kept)}, since they shared their values. "
                    "Tie them in the model too, after any move to the meta device"
                )
        for key, entry in header.items():
            if key in tensors:
                raise ExportError(f"Two files in {path.parent} hold {quoted(key)}. Give the one file to export.")
            if dtype := _SAFETENSORS_TYPES.get(entry["dtype"]):
                like = torch.empty(entry["shape"], dtype=dtype, device="meta")
                tensors[key] = StoredTensor(path, 8 + header_bytes + entry["data_offsets"][0], like)
            else:
                tensors[key] = UnusableTensor(f"{quoted(key)} in {path} is {quoted(entry['dtype'])}. Save it as floats")
    return dropped | tensors


def _distributed(folder: Path, indexes: list[Path]) -> dict[str, Any]:
    """There is one index, or one for each rank when the ranks saved without talking to each other."""
    entries: dict[str, Any] = {}
    shards: dict[str, dict[tuple[int, ...], TensorShard]] = {}
    for index in indexes:
        with index.open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        places = {(item.fqn, item.offset): place for item, place in metadata.storage_data.items()}
        for key, entry in metadata.state_dict_metadata.items():
            for chunk in getattr(entry, "chunks", ()):
                if math.prod(chunk.sizes) and (place := places.get((key, chunk.offsets))):
                    offsets = tuple(chunk.offsets) or (0,)
                    data = _Chunk(folder, place, tuple(chunk.sizes) or (1,))
                    shards.setdefault(key, {})[offsets] = TensorShard(offsets, data)
                entries[key] = entry
    return {
        key: ShardedHandle(
            f"{quoted(key)} in {folder}", e.size or (1,), e.properties.dtype, [*shards.get(key, {}).values()]
        )
        for key, e in entries.items()
    }


class _Chunk:
    """A shard of a distributed checkpoint is a torch.save archive in a rank's file. It is opened on first use."""

    def __init__(self, folder: Path, place: Any, shape: tuple[int, ...]) -> None:
        self._path, self._place, self.shape = folder / place.relative_path, place, shape
        self._tensor: Any = None

    def narrow(self, dim: int, first: int, count: int) -> torch.Tensor:
        if self._tensor is None:
            try:
                (self._tensor,) = read_torch_save(self._path, self._place.offset, self._place.length).values()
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
