"""Names the tensors that a model returns."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch

from ...errors import ExportError, quoted


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
    """A lone tensor is "default". Others go by their keys or fields, or "output_0" and so on in a tuple."""
    outputs = {}
    for path, tensor in _walk(result, ()):
        name = ".".join(map(str, path)) or "default"
        name = f"output_{name}" if path and isinstance(path[0], int) else name
        if name in outputs:
            raise ExportError(f"The model returns two outputs that are both named {quoted(name)}. Rename one.")
        outputs[name] = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    if not outputs:
        raise ExportError("The model's forward returns no tensor. Return a tensor, or a dict of tensors.")
    return outputs


def _walk(item: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], torch.Tensor]]:
    if isinstance(item, torch.Tensor):
        yield path, item
    elif isinstance(item, int | float | torch.SymInt | torch.SymFloat) and path:  # Such as a loss that is switched off.
        dtype = torch.int64 if isinstance(item, int | torch.SymInt) else torch.float32
        yield path, torch.full((), cast(float, item), dtype=dtype)
    elif item is not None:
        for key, child in _children(item):
            yield from _walk(child, (*path, key))


def _children(item: Any) -> list[tuple[str | int, Any]]:
    if isinstance(item, Mapping):
        return [(str(key), child) for key, child in item.items()]
    if hasattr(item, "_asdict"):
        return list(item._asdict().items())
    if isinstance(item, list | tuple):
        return list(enumerate(item))
    if dataclasses.is_dataclass(item):
        return [(field.name, getattr(item, field.name)) for field in dataclasses.fields(item)]
    if hasattr(item, "to_dict"):  # The item is TorchRec's KeyedTensor.
        return list(item.to_dict().items())
    if hasattr(item, "to_padded_dense"):  # The item is TorchRec's JaggedTensor.
        return [("values", item.values()), ("lengths", item.lengths())]
    raise ExportError(
        f"The model's forward returns a {type(item).__name__}, which cannot be served. "
        "Return tensors, alone or in dicts, tuples or dataclasses."
    )
