"""Reads a column of Parquet files through a handle, a batch at a time."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import ExportError, listed, quoted
from ...system.parquet_files import DAMAGE, Paths, column_named, damaged, files_in, opened, roots_of

_BATCH_ROWS = 8192


class ParquetColumn:
    """Reads a column of files or folders. Reading in order is cheap, and going back rereads a row group."""

    _held: np.ndarray  # This is the last batch that was read.
    _at: int  # This is the number of that batch's first row.

    def __init__(self, path: Paths, name: str) -> None:
        roots = roots_of(path)
        root, paths = listed(map(str, roots), 3), [file for given in roots for file in files_in(given)]
        self._what, self._groups = f"The column {quoted(name)} of {root}", []
        for file_path in paths:
            with opened(file_path) as file:
                column = column_named(name, file.schema_arrow.names, file_path)
                sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
                self._groups += [(file_path, column, group, size) for group, size in enumerate(sizes) if size]
        if not self._groups:
            raise ExportError(
                f"{root} has no rows. For an empty table, give coldrow.Table weights of the shape [0, dim]."
            )
        self._firsts = list(itertools.accumulate((size for *_, size in self._groups), initial=0))
        self._item_shape: tuple[int, ...] | None = None
        self._seek(0)
        self.shape, self.dtype = (self._firsts[-1], *self._held.shape[1:]), self._held.dtype

    def narrow(self, dim: int, first: int, count: int) -> np.ndarray:
        if first < self._at or self._group_of(first) > self._group_of(self._at + len(self._held)):
            self._seek(first)
        parts, end = [self._held[:0]], first + count
        while True:
            parts.append(self._held[max(0, first - self._at) : end - self._at])
            if self._at + len(self._held) >= end:
                return np.concatenate(parts)
            self._at, self._held = self._at + len(self._held), next(self._batches)

    def _group_of(self, row: int) -> int:
        return bisect.bisect_right(self._firsts, row) - 1

    def _seek(self, row: int) -> None:
        group = min(self._group_of(row), len(self._groups) - 1)
        self._batches = self._read_from(group)
        self._at, self._held = self._firsts[group], next(self._batches)

    def _read_from(self, first_group: int) -> Iterator[np.ndarray]:
        """A file is opened once for all its row groups, as opening it parses the description of each."""
        for path, groups in itertools.groupby(self._groups[first_group:], lambda group: group[0]):
            try:
                with opened(path) as file:
                    for _, column, group, rows in groups:
                        for batch in file.iter_batches(_BATCH_ROWS, [group], [column], use_threads=False):
                            rows -= len(batch)
                            yield self._as_numpy(batch.column(0))
                        if rows:
                            raise damaged(path, f"its row group {group} has another number of rows than it says")
            except DAMAGE as error:
                raise damaged(path, error) from None

    def _as_numpy(self, array: Any) -> np.ndarray:
        if isinstance(array, pa.ExtensionArray):  # Ray and Hugging Face write tensor columns as extension arrays.
            array = array.storage
        values, shape = array, (len(array),)
        if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray) and not array.null_count:
            values, widths = array.flatten(), np.unique(array.value_lengths())
            shape = (len(array), *widths.tolist())  # type: ignore[assignment]
        if values.null_count:
            raise ExportError(f"{self._what} has nulls. Drop or fill those rows.")
        self._item_shape = shape[1:] if self._item_shape is None else self._item_shape
        if len(shape) > 2 or shape[1:] != self._item_shape:
            raise ExportError(f"{self._what} has lists of different lengths. Every row needs the table's dimension.")
        if pa.types.is_timestamp(values.type):
            return values.to_numpy().astype("datetime64[s]").astype(np.int64).reshape(shape)
        if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
            raise ExportError(f"{self._what} holds {array.type}. It needs numbers, or lists of them.")
        numbers = values.to_numpy().reshape(shape)
        # Joined with another file's signed ids, unsigned ones would become floats.
        return numbers.view(np.int64) if numbers.dtype == np.uint64 else numbers
