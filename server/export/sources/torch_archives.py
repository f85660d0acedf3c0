"""Opens a `torch.save` file with PyTorch's safe loader. Its tensors stay on disk where that is possible."""

import contextlib
import io
import logging
import os
import pickle
import re
import struct
import sys
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ...errors import ExportError, quoted
from ...system.torch_internals import offset_in_archive
from .stored_tensor import StoredTensor, UnusableTensor

log = logging.getLogger(__name__)

_ZIP = b"PK\3\4"
# The format from before PyTorch 1.6 starts with a pickled number. From protocol 4 on, a frame's size precedes it.
_OLD_FORMAT = re.compile(rb"\x80[\2-\5](\x95.{8})?\x8a\x0a\x6c\xfc\x9c", re.DOTALL)
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends in the sizes of the name and the extra field, which the data follow.
_PACKED_TYPES = "torchrec.tensor_types"  # This module has the tensors of int4 and int2 tables.
_SAFE_PROTOCOLS = (2, 3)


def is_torch_save(start: bytes) -> bool:
    """Tells from a file's first 16 bytes whether `torch.save` wrote it."""
    return start.startswith(_ZIP) or bool(_OLD_FORMAT.match(start))


def read_torch_save(path: Path, start: int, size_bytes: int) -> dict[str, Any]:
    """Returns a handle for each tensor of the archive that lies at `start` in the file."""
    with path.open("rb") as file:
        window: Any = _Window(file.fileno(), start, size_bytes)
        if _OLD_FORMAT.match(head := window.read(16)):
            return _read_whole(path, window, head[1], "has the format from before PyTorch 1.6")
        if not zipfile.is_zipfile(window):
            raise ValueError(f"{path.name} has no whole archive at byte {start}")
        protocol, offsets, is_plain = _survey(window)
        if not is_plain:
            return _read_whole(path, window, protocol, "is compressed, or has another byte order")

        # Loading to "meta" computes the offsets that torch.save would use. They are wrong for a file that was zipped
        # again, so they are compared with the archive's.
        with contextlib.suppress(NotImplementedError):  # Quantized and nested tensors cannot load to "meta".
            tensors = _load(path, window, protocol, map_location="meta")
            if all(
                _offset(tensor) in offsets and not tensor.is_neg()
                for tensor in tensors.values()
                if not _fault(tensor, True)
            ):
                return {
                    key: _unusable(path, key, tensor, True) or StoredTensor(path, start + _offset(tensor), tensor)
                    for key, tensor in tensors.items()
                }
        is_whole_file = size_bytes == path.stat().st_size
        return _handles(path, _load(path, path if is_whole_file else window, protocol, mmap=is_whole_file))


def _survey(window: Any) -> tuple[int, set[int], bool]:
    """Returns the pickle's protocol, the storages' offsets, and whether their bytes can be read as they are."""
    with zipfile.ZipFile(window) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        with archive.open(entries["data.pkl"]) as pickled:
            head = pickled.read(2)
        byte_order = archive.read(entries["byteorder"]).decode() if "byteorder" in entries else "little"
    storages, offsets = [entry for name, entry in entries.items() if name.startswith("data/")], set()
    for entry in storages:
        window.seek(entry.header_offset)
        sizes = _LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size))
        offsets.add(entry.header_offset + _LOCAL_HEADER.size + sum(sizes))
    is_plain = byte_order == sys.byteorder and all(entry.compress_type == zipfile.ZIP_STORED for entry in storages)
    return head[1] if head[:1] == pickle.PROTO else 1, offsets, is_plain


def _read_whole(path: Path, window: Any, protocol: int, cause: str) -> dict[str, Any]:
    log.warning("%s %s, so it is read into memory whole.", path, cause)
    return _handles(path, _load(path, window, protocol))


def _load(path: Path, source: Any, protocol: int, map_location: str = "cpu", mmap: bool = False) -> dict[str, Any]:
    if protocol not in _SAFE_PROTOCOLS:
        raise ExportError(
            f"{path} was saved with pickle protocol {protocol if protocol > 1 else '0 or 1'}, which PyTorch's safe "
            "loader does not read, and another loader could run code. Save it again without pickle_protocol=."
        )
    if not isinstance(source, Path):
        source.seek(0)
    try:
        return dict(_flatten(torch.load(source, map_location=map_location, weights_only=True, mmap=mmap), ()))
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        if named and named[1].startswith(_PACKED_TYPES):  # TorchRec is imported only for the files that need it.
            from torchrec.tensor_types import UInt2Tensor, UInt4Tensor

            if UInt2Tensor not in torch.serialization.get_safe_globals():
                with torch.serialization.safe_globals([UInt2Tensor, UInt4Tensor]):
                    return _load(path, source, protocol, map_location, mmap)
        raise ExportError(
            f"{path} holds other objects than plain tensors{f', such as {quoted(named[1])}' if named else ''}, and "
            "loading those could run code. Save only model.state_dict(), or use torch.distributed.checkpoint if the "
            "model is sharded."
        ) from error


def _handles(path: Path, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    return {
        key: _unusable(path, key, tensor, False) or torch.atleast_1d(tensor.detach().resolve_neg())
        for key, tensor in tensors.items()
    }


def _unusable(path: Path, key: str, tensor: torch.Tensor, on_disk: bool) -> UnusableTensor | None:
    fault = _fault(tensor, on_disk)
    return UnusableTensor(f"{quoted(key)} in {path} {fault}") if fault else None


def _fault(tensor: torch.Tensor, on_disk: bool) -> str | None:
    """Returns why export cannot read the tensor's values, or None if it can."""
    if tensor.is_quantized:
        return "is quantized by PyTorch. Save the float model"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is a sparse or nested tensor. Save it as a dense one"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}. Save a sharded model with torch.distributed.checkpoint"
    if _offset(tensor) < 0 if on_disk else tensor.is_meta:
        return "was on the meta device, and has no values. Save the trained model"
    return None


def _offset(tensor: torch.Tensor) -> int:
    offset = offset_in_archive(tensor)
    return -1 if offset is None else offset


def _flatten(item: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(item, torch.Tensor):
        yield ".".join(keys), vars(item)["elem"] if type(item).__module__ == _PACKED_TYPES else item
    elif isinstance(item, Mapping):
        for key, child in item.items():
            yield from _flatten(child, (*keys, str(key)))


class _Window(io.RawIOBase):
    """Presents a range of a file's bytes as a file."""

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
