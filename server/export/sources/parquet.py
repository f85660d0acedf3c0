"""Reads a column of Parquet files through a handle, a batch at a time."""

import bisect
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import ExportError, listed, quoted

_BATCH_ROWS = 8192


class ParquetColumn:
    """Reads a column of files or folders. Reading in order is cheap, and going back rereads a row group."""

    _held: np.ndarray  # This is the last batch that was read.
    _at: int  # This is the number of that batch's first row.

    def __init__(self, path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], name: str) -> None:
        roots = [Path(given).expanduser() for given in ([path] if isinstance(path, str | os.PathLike) else path)]
        root, paths = listed(map(str, roots), 3), [file for given in roots for file in _files_in(given)]
        self._what, self._groups = f"The column {quoted(name)} of {root}", []
        for file_path in paths:
            with _opened(file_path) as file:
                column = _column_named(name, file.schema_arrow.names, file_path)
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
        for path, column, group, _ in self._groups[first_group:]:
            try:
                with _opened(path) as file:
                    for batch in file.iter_batches(_BATCH_ROWS, [group], [column], use_threads=False):
                        yield self._as_numpy(batch.column(0))
            except (OSError, pa.ArrowException) as error:
                raise ExportError(f"{path} is damaged: {error}. Write or copy it again.") from None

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


def _files_in(root: Path) -> list[Path]:
    """Lists the data files under `root`.

    Spark starts the names of markers, checksums and failed tasks' parts with "." or "_", so those are skipped. A name
    such as `_key=value` is a partition, and is kept.
    """
    if not root.is_dir():
        return [root]
    if (root / "_delta_log").is_dir():
        raise ExportError(f"{root} is a Delta Lake table, which keeps old rows too. Give a list of its current files.")
    return [
        path
        for path in sorted(root.rglob("*"))
        if path.is_file() and not any(part[0] in "._" and "=" not in part for part in path.relative_to(root).parts)
    ]


def _opened(path: Path) -> Any:
    try:
        return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    except (OSError, pa.ArrowException) as error:
        raise ExportError(f"{path} cannot be read as Parquet: {error}") from None


def _column_named(name: str, names: list[str], path: Path) -> str:
    found = [column for column in names if column == name] or [
        column for column in names if column.strip().lower() == name.lower()
    ]
    if len(found) != 1:
        raise ExportError(
            f"{path} needs one column {quoted(name)}, and has {listed(names)}. Name the one that is meant."
        )
    return found[0]
