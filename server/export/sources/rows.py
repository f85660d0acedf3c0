"""A row source reads a table a range of rows at a time, so no table has to fit in memory."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from ...bundle.encoding import RowType, UnencodableRowError, encode, row_bytes
from ...errors import ExportError, quoted

_CHUNK_VALUES = 1 << 19


def row_ranges(first: int, count: int, dim: int) -> Iterator[tuple[int, int]]:
    """Cuts rows into (first, count) pieces that are small enough for the CPU's cache."""
    step = max(1, _CHUNK_VALUES // dim)
    return ((start, min(step, first + count - start)) for start in range(first, first + count, step))


class RowSource(Protocol):
    rows: int
    dim: int
    fixed_dtype: RowType | None  # This is set when the rows are quantized already.

    def read(self, first: int, count: int, dtype: RowType) -> np.ndarray:
        """Returns a range of encoded rows, as uint8 of the shape `[count, row_bytes]`."""

    def take(self, rows: np.ndarray, dtype: RowType) -> np.ndarray:
        """Returns the encoded rows with the given numbers, which must be sorted and distinct."""


def _in_runs(source: RowSource, rows: np.ndarray, dtype: RowType) -> np.ndarray:
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return np.concatenate([source.read(int(run[0]), len(run), dtype) for run in runs])


class FloatRows:
    """Reads floats from an array, a tensor, or any handle with `shape`, `dtype` and `narrow(0, first, count)`."""

    fixed_dtype: RowType | None = None

    def __init__(self, table: str, weights: Any, rows: int | None = None) -> None:
        self._table = table
        self._weights = weights if hasattr(weights, "narrow") else np.asanyarray(weights)
        # numpy's name for a type, unlike its text, is the same in either byte order.
        shape, dtype = tuple(self._weights.shape), str(getattr(self._weights.dtype, "name", self._weights.dtype))
        if len(shape) != 2 or "float" not in dtype:
            raise ExportError(
                f"The weights of table {quoted(table)} must be floats of the shape [rows, dim], "
                f"not {dtype} of the shape {list(shape)}."
            )
        if getattr(weights, "is_meta", False):
            raise ExportError(
                f"Table {quoted(table)} is on the meta device and has no values. Load its weights, "
                "or pass checkpoint= to coldrow.export."
            )
        if rows is not None and rows > shape[0]:
            raise ExportError(f"Table {quoted(table)} is to keep {rows} rows after pruning, but has only {shape[0]}.")
        self.rows, self.dim = int(shape[0] if rows is None else rows), int(shape[1])

    def read(self, first: int, count: int, dtype: RowType) -> np.ndarray:
        weights = self._weights
        rows = weights.narrow(0, first, count) if hasattr(weights, "narrow") else weights[first : first + count]
        return self._encoded(rows, range(first, first + count), dtype)

    def take(self, rows: np.ndarray, dtype: RowType) -> np.ndarray:
        if isinstance(self._weights, np.ndarray | torch.Tensor):
            return self._encoded(self._weights[rows], rows, dtype)
        return _in_runs(self, rows, dtype)

    def _encoded(self, rows: Any, numbers: range | np.ndarray, dtype: RowType) -> np.ndarray:
        if isinstance(rows, torch.Tensor):
            if dtype == "fp16" and rows.dtype == torch.float16:  # numpy would take longer to convert than to write.
                return rows.detach().cpu().numpy().copy().view(np.uint8)
            rows = rows.detach().cpu().float().numpy()
        try:
            return encode(rows, dtype)
        except UnencodableRowError as error:
            raise ExportError(
                f"Row {numbers[error.row]} of table {quoted(self._table)} holds a NaN, an infinity or a value "
                f"beyond ±65504, which {dtype} cannot store. Mend the row, or export the table as fp32."
            ) from None


class QuantizedRows:
    """Reads encoded rows from tensors or handles whose bytes lie side by side. Padding after a row is dropped."""

    def __init__(self, parts: Sequence[Any], dtype: RowType, dim: int) -> None:
        self._parts = parts
        self.rows, self.dim = int(parts[0].shape[0]), dim
        self.fixed_dtype: RowType | None = dtype

    def read(self, first: int, count: int, dtype: RowType) -> np.ndarray:
        assert dtype == self.fixed_dtype
        parts = [part.narrow(0, first, count).cpu().contiguous().view(torch.uint8) for part in self._parts]
        return torch.cat(parts, dim=1)[:, : row_bytes(dtype, self.dim)].contiguous().numpy()

    def take(self, rows: np.ndarray, dtype: RowType) -> np.ndarray:
        return _in_runs(self, rows, dtype)
