"""The columns of a Parquet trace: integers, lists of them, or text."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...errors import InvalidArgumentError, quoted
from .trace_cells import Bags, guess_bases, parse_cells

_SAMPLE_ROWS = 1000
_BUFFER_BYTES = 1 << 20


def column_names(file: BinaryIO, label: str) -> list[str]:
    with _open(file, label) as parquet:
        return list(parquet.schema_arrow.names)


def read_blocks(
    file: BinaryIO, label: str, columns: Mapping[str, str], format: str, rows: int, share: slice
) -> Iterator[dict[str, Bags]]:
    """`columns` has each feature's column, and `share` selects among the blocks."""
    names = list(dict.fromkeys(columns.values()))

    def place(name: str, start: int, row: int) -> str:
        return f"{label}, row {start + row + 1}, column {quoted(name)}"

    with _open(file, label) as parquet:
        if twice := [name for name in names if parquet.schema_arrow.names.count(name) > 1]:
            raise InvalidArgumentError(f"{label} has several columns named {quoted(twice[0])}. Rename all but one.")
        bases = dict.fromkeys(names, 16 if format == "hex" else 10)
        if format == "auto":
            for sample in itertools.islice(parquet.iter_batches(_SAMPLE_ROWS, columns=names), 1):
                texts = [_text_cells(sample.column(name)) or [] for name in names]
                bases = dict(zip(names, guess_bases(texts, lambda i, row: place(names[i], 0, row)), strict=True))
        start = 0
        for number, batch in enumerate(parquet.iter_batches(rows, columns=names, use_threads=False)):
            if number % share.step == share.start:
                bags = {n: _bags(batch.column(n), bases[n], functools.partial(place, n, start)) for n in names}
                yield {feature: bags[name] for feature, name in columns.items()}
            start += batch.num_rows


@contextlib.contextmanager
def _open(file: BinaryIO, label: str) -> Iterator[Any]:
    try:
        yield pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise InvalidArgumentError(f"{label} is damaged or cut short, and cannot be read as Parquet: {error}") from None


def _is_list(kind: Any) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _text_cells(array: Any) -> list[str] | None:
    """The cells of a column of text, or of lists of text. None for other types."""
    kind = array.type.value_type if _is_list(array.type) or pa.types.is_dictionary(array.type) else array.type
    if not (pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_decimal(kind)):
        return None
    cells = ["" if cell is None else cell for cell in array.to_pylist()]
    return [f"[{' '.join(map(str, cell))}]" if isinstance(cell, list) else str(cell) for cell in cells]


def _bags(array: Any, base: int, where: Callable[[int], str]) -> Bags:
    if (cells := _text_cells(array)) is not None:
        return parse_cells(cells, base, where)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    count, rows = len(array), np.arange(len(array))
    if _is_list(array.type):
        rows = np.repeat(rows, pc.list_value_length(array).fill_null(0).to_numpy())
        array = array.flatten()
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or pa.types.is_null(array.type)):
        raise InvalidArgumentError(f"{where(0)} holds {array.type}, not ids. Choose others with --trace-columns.")
    present = pc.invert(array.is_null(nan_is_null=True))
    values, rows = array.filter(present).to_numpy(zero_copy_only=False), rows[present.to_numpy(zero_copy_only=False)]
    if values.dtype.kind == "f":  # As pandas saves integers that have gaps.
        inexact = (values != np.floor(values)) | (np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1))
        if inexact.any():
            raise InvalidArgumentError(
                f"{where(rows[inexact.argmax()])}: {values[inexact.argmax()]} is a float that is not whole or may have "
                "lost digits. Save ids as integers (Int64 in pandas, where there are gaps)."
            )
    return Bags(values.astype(np.int64), np.bincount(rows, minlength=count).astype(np.int32))
