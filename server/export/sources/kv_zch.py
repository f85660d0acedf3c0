"""Reads a virtual table from the tensors that TorchRec's KV-ZCH backends put in a state dict."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...errors import ExportError, quoted
from .keyed import eviction_spec
from .sharded_tensor import read_all

_HEADER_BYTES = 16
_PADDED_TO = 4
_SAMPLED_ROWS = 64


class _Derived:
    """This handle applies `change` to the rows that it reads from another handle."""

    def __init__(self, source: Any, shape: tuple[int, ...], change: Callable[[torch.Tensor], Any]) -> None:
        self._source, self._change = source, change
        self.shape, self.dtype = shape, source.dtype

    def narrow(self, dim: int, first: int, count: int) -> Any:
        return self._change(torch.as_tensor(self._source.narrow(dim, first, count)).detach().cpu())


def kv_zch_columns(table: str, find: Callable[[str], Any], dim: int | None, policy: Any) -> dict[str, Any]:
    """Returns handles for `weights` and `ids`, and for `timestamps` and `scores` if the state has them.

    `find` takes "weight", "weight_id", "bucket" or "metadata", and returns that tensor or None.
    """
    weight, ids, buckets, metadata = (_handle(find(key)) for key in ("weight", "weight_id", "bucket", "metadata"))
    what = f"The state of table {quoted(table)}"
    if weight is None or ids is None or len(weight.shape) != 2 or ids.shape[0] != weight.shape[0]:
        raise ExportError(f"{what} needs a `weight` of the shape [rows, columns], and a `weight_id` for each row.")
    rows, width = weight.shape
    if buckets is not None and (counted := int(read_all(buckets).sum())) != rows:
        raise ExportError(
            f"{what} has {rows} rows, but its buckets count {counted}. Give every rank's part, each once."
        )

    if any(getattr(part, "is_meta", False) for part in (weight, ids)):
        raise ExportError(f"{what} is on the meta device and has no values. Give the state of the trained model.")
    first = _header_columns(weight, ids)
    if dim is None and first:
        raise ExportError(f"{what} has row headers, so padding and optimizer state may follow each row. Give dim=.")
    dim = width if dim is None else dim
    if not 0 < dim <= width - first:
        raise ExportError(f"{what} has rows of {width - first} values, which cannot hold the dimension {dim}.")
    if rows and not first and width > dim + -dim % _PADDED_TO:
        raise ExportError(
            f"{what} has rows of {width} values for the dimension {dim}, and no row headers that match `weight_id`. "
            "Give the table's own dimension, or a `weight` of just those columns."
        )
    columns = {"weights": _Derived(weight, (rows, dim), lambda part: part[:, first : first + dim]), "ids": ids}

    source = weight if first else metadata
    if source is None:
        return columns
    if source.shape[0] != rows:
        raise ExportError(f"{what} has {rows} rows, but `metadata` has {source.shape[0]}.")
    if not first and (source.dtype != torch.int64 or tuple(source.shape[1:]) not in ((), (1,))):
        raise ExportError(f"{what} needs a `metadata` of one int64 for each row. Mend that key, or leave it out.")
    spec = eviction_spec(table, policy)
    score_type = np.float32 if spec and spec.kind == "feature_score" else np.uint32

    def words(part: torch.Tensor) -> np.ndarray:
        """Returns each header's last two words: a timestamp, and a count or score whose top bit marks a used row."""
        last_words = part[:, first // 2 : first] if first else part.reshape(-1, 1)
        return last_words.contiguous().view(torch.uint8).numpy().view(np.uint32)

    return columns | {
        "timestamps": _Derived(source, (rows,), lambda part: words(part)[:, 0]),
        "scores": _Derived(source, (rows,), lambda part: (words(part)[:, 1] & 0x7FFFFFFF).view(score_type)),
    }


def _handle(value: Any) -> Any:
    if hasattr(value, "local_shards"):
        raise ExportError("The state dict is sharded. Save it as a checkpoint, and give that to export as checkpoint=.")
    if value is None or hasattr(value, "narrow"):
        return value
    if isinstance(value, np.ndarray):  # PyTorch takes only this host's byte order.
        value = value.astype(value.dtype.newbyteorder("="), copy=False)
    return torch.as_tensor(value)


def _header_columns(weight: Any, ids: Any) -> int:
    """Returns how many leading columns of `weight` are a row header, or 0 if the rows have none.

    A header begins with the row's key in its backend: the id, plus an offset for each table and rank. No trained
    weights follow the ids like that by chance, unless all are zero.
    """
    count = min(_SAMPLED_ROWS, weight.shape[0])
    if not count:
        return 0
    data = torch.as_tensor(weight.narrow(0, 0, count)).detach().cpu().contiguous()
    sampled_ids = torch.as_tensor(ids.narrow(0, 0, count)).cpu().reshape(count, -1)[:, 0].long().numpy()
    raw = data.view(torch.uint8).numpy()
    if raw.shape[1] <= _HEADER_BYTES or not raw[:, :_HEADER_BYTES].any():
        return 0
    offsets, rows = np.unique(raw[:, :8].copy().view(np.int64)[:, 0] - sampled_ids, return_counts=True)
    following = rows[(rows > 1) | (offsets == 0)].sum()
    return _HEADER_BYTES // data.element_size() if 2 * following > count else 0
