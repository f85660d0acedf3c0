"""Traces that are not text: Parquet, and raw integers."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import InvalidArgumentError, quoted

BINARY_FORMATS = {"int32le": "<i4", "int32be": ">i4", "int64le": "<i8", "int64be": ">i8"}


class ParquetColumns:
    kind, unit, spare = "Parquet", "row", None

    def __init__(self, file: Any, label: str) -> None:
        self._label, self.header = label, list(pq.ParquetFile(file).schema_arrow.names)
        self.width = len(self.header)

    def batches(self, file: Any, columns: list[int], rows: int, share: slice) -> Iterator[tuple[Any, Sequence[int]]]:
        names, end = [self.header[column] for column in columns], 1
        if twice := [name for name in names if self.header.count(name) > 1]:
            raise InvalidArgumentError(f"{self._label} has several columns named {quoted(twice[0])}. Rename them.")
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for number, batch in enumerate(parquet.iter_batches(rows, columns=list(set(names)), use_threads=False)):
            start, end = end, end + batch.num_rows
            if number % share.step == share.start:
                yield [batch.column(name) for name in names], range(start, end)


class RawColumn:
    unit, width, spare = "row", 1, None

    def __init__(self, label: str, format: str) -> None:
        self._label, self.kind = label, format
        self.header: list[str] = []

    def batches(self, file: Any, columns: list[int], rows: int, share: slice) -> Iterator[tuple[Any, Sequence[int]]]:
        dtype = np.dtype(BINARY_FORMATS[self.kind])
        for data in itertools.islice(
            iter(lambda: file.read(rows * dtype.itemsize), b""), share.start, None, share.step
        ):
            if len(data) % dtype.itemsize:
                raise InvalidArgumentError(
                    f"{self._label} ends in the middle of an {dtype.name}. Check --trace-format, and the file's size."
                )
            yield [pa.array(np.frombuffer(data, dtype).astype(np.int64))] * len(columns), ()
