"""Row encodings. The bytes are those of FBGEMM's inference kernel, without its padding."""

from typing import Literal

import numpy as np

RowType = Literal["fp32", "fp16", "int8", "int4", "int2", "raw"]  # A raw row is a catalog's record.
ROW_TYPES: tuple[RowType, ...] = ("fp32", "fp16", "int8", "int4", "int2")  # Those of embedding tables.
BITS: dict[RowType, int] = {"fp32": 32, "fp16": 16, "int8": 8, "int4": 4, "int2": 2, "raw": 32}
MAX_DIM = 16384


class UnencodableRowError(ValueError):
    def __init__(self, row: int) -> None:
        super().__init__(f"row {row} cannot be encoded")
        self.row = row


def header_bytes(dtype: RowType) -> int:
    """Integer rows start with an fp16 scale and an fp16 bias."""
    return 4 if BITS[dtype] <= 8 else 0


def codes_per_byte(dtype: RowType) -> int:
    """Widths and column offsets must be multiples of this."""
    return max(1, 8 // BITS[dtype])


def row_bytes(dtype: RowType, dim: int) -> int:
    return header_bytes(dtype) + dim * BITS[dtype] // 8


def encode(rows: np.ndarray, dtype: RowType) -> np.ndarray:
    """Float `[n, dim]` to uint8 `[n, row_bytes]`, byte for byte as TorchRec's quantizer does it."""
    with np.errstate(all="ignore"):
        values = np.ascontiguousarray(rows, "<f4")
        if dtype == "fp32":
            return values.view(np.uint8)
        if dtype == "fp16":
            halves = values.astype("<f2")
            if np.isinf(halves).any():
                _refuse_any((np.isinf(halves) & np.isfinite(values)).any(axis=1))
            return halves.view(np.uint8)
        return _quantize(values, dtype)


def _quantize(values: np.ndarray, dtype: RowType) -> np.ndarray:
    bits = BITS[dtype]
    top_code = np.float32(2**bits - 1)
    header = np.empty((len(values), 2), "<f2")
    header[:, 1] = values.min(axis=1)
    bias = header[:, 1:].astype(np.float32)
    header[:, :1] = (values.max(axis=1, keepdims=True) - bias) / top_code
    header[header[:, 0] == 0, 0] = 1
    _refuse_any(~np.isfinite(header).all(axis=1))

    scaled = values - bias
    scaled *= np.float32(1) / header[:, :1].astype(np.float32)
    codes = np.clip(np.rint(scaled, out=scaled), 0, top_code, out=scaled).astype(np.uint8)

    encoded = np.empty((len(values), row_bytes(dtype, values.shape[1])), np.uint8)
    encoded[:, :4] = header.view(np.uint8)
    step = codes_per_byte(dtype)
    encoded[:, 4:] = codes[:, ::step]
    for place in range(1, step):
        encoded[:, 4:] |= codes[:, place::step] << (place * bits)
    return encoded


def _refuse_any(bad_rows: np.ndarray | np.bool) -> None:
    if bad_rows.any():
        raise UnencodableRowError(int(bad_rows.argmax()))


def select_columns(encoded: np.ndarray, dtype: RowType, start: int, count: int) -> np.ndarray:
    """Returns some columns of encoded rows. They keep the whole row's scale and bias, and so their values."""
    header = header_bytes(dtype)
    if start == 0:
        return encoded[:, : row_bytes(dtype, count)]
    codes = encoded[:, row_bytes(dtype, start) : row_bytes(dtype, start + count)]
    return np.hstack([encoded[:, :header], codes])


def decode(encoded: np.ndarray, dtype: RowType) -> np.ndarray:
    """Returns encoded rows as float32. Lookups do not call this, because the kernels decode faster."""
    encoded = np.ascontiguousarray(encoded)
    if not header_bytes(dtype):
        return encoded.view("<f4" if dtype == "fp32" else "<f2").astype(np.float32)
    bits = BITS[dtype]
    codes = (encoded[:, 4:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    codes = codes.reshape(len(encoded), codes.shape[1] * codes.shape[2])
    header = encoded[:, :4].copy().view("<f2").astype(np.float64)
    return (codes * header[:, :1] + header[:, 1:]).astype(np.float32)
