"""Where a table's rows come from. They are read a range at a time, so no table has to fit in memory."""

from typing import Any, Protocol

import numpy as np
import torch

from ..bundle.encoding import RowType, UnencodableRowError, encode, header_bytes, row_bytes
from ..errors import ExportError, quoted


class RowSource(Protocol):
    rows: int
    dim: int
    fixed_dtype: RowType | None  # Set when the rows are quantized already.

    def read(self, first: int, count: int, dtype: RowType) -> np.ndarray:
        """Encoded rows: uint8 `[count, row_bytes]`."""


class FloatRows:
    """An array, a tensor, or any handle with `shape`, `dtype` and `narrow(0, first, count)`."""

    fixed_dtype: RowType | None = None

    def __init__(self, table: str, weights: Any, rows: int | None = None) -> None:
        self._table = table
        self._weights = weights if hasattr(weights, "narrow") else np.asanyarray(weights)
        shape, dtype = tuple(self._weights.shape), str(self._weights.dtype)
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
        self.rows, self.dim = int(shape[0] if rows is None else rows), int(shape[1])

    def read(self, first: int, count: int, dtype: RowType) -> np.ndarray:
        weights = self._weights
        rows = weights.narrow(0, first, count) if hasattr(weights, "narrow") else weights[first : first + count]
        if isinstance(rows, torch.Tensor):
            rows = rows.detach().cpu().float().numpy()
        try:
            return encode(rows, dtype)
        except UnencodableRowError as error:
            raise ExportError(
                f"Row {first + error.row} of table {quoted(self._table)} holds a NaN, an infinity or a value "
                f"beyond ±65504, which {dtype} cannot store. Mend the row, or export the table as fp32."
            ) from None


class QuantizedRows:
    """Rows as FBGEMM's inference kernel hands them out: codes, and their scales and biases apart."""

    def __init__(self, codes: torch.Tensor, scale_bias: torch.Tensor | None, dtype: RowType, dim: int) -> None:
        self._codes, self._scale_bias = codes, scale_bias
        self.rows, self.dim = len(codes), dim
        self.fixed_dtype: RowType | None = dtype

    def read(self, first: int, count: int, dtype: RowType) -> np.ndarray:
        assert dtype == self.fixed_dtype
        code_bytes = row_bytes(dtype, self.dim) - header_bytes(dtype)
        parts = [self._codes[first : first + count].view(torch.uint8)[:, :code_bytes]]
        if header_bytes(dtype):
            assert self._scale_bias is not None
            parts.insert(0, self._scale_bias[first : first + count].view(torch.uint8))
        return torch.cat(parts, dim=1).cpu().numpy()
