"""Reads a catalog's items from Parquet files, a batch at a time."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import ExportError, listed, quoted
from .parquet_files import Paths, column_named, files_in, opened, roots_of

Ragged = tuple[np.ndarray, np.ndarray]  # All the items' values, and how many each item has.
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ParquetItems:
    def __init__(self, path: Paths, id_column: str) -> None:
        roots = roots_of(path)
        self._paths, self._id_column = [file for root in roots for file in files_in(root)], id_column
        self._roots = roots
        if not self._paths:
            raise ExportError(f"{listed(map(str, roots), 3)} holds no Parquet file.")
        self.rows, names = 0, dict[str, None]()
        for file_path in self._paths:
            with opened(file_path) as file:
                present = [*file.schema_arrow.names, *self._partition_of(file, file_path), *_ranges_of(file)]
                column_named(id_column, present, file_path)
                self.rows += file.metadata.num_rows
                for name in present:
                    if name.lower() not in map(str.lower, names) or file_path == self._paths[0]:
                        names[name] = None
        self.names = list(names)

    def batches(
        self, names: Collection[str] | None, most_items: int, usual_values: int
    ) -> Iterator[tuple[np.ndarray, dict[str, Ragged]]]:
        """Without `names`, it reads every column that holds numbers."""
        for path in self._paths:
            try:
                with opened(path) as file:
                    yield from self._batches_of(file, path, names, most_items, usual_values)
            except (OSError, pa.ArrowException) as error:
                raise ExportError(f"{path} is damaged: {error}. Write or copy it again.") from None

    def _batches_of(
        self, file: Any, path: Path, names: Collection[str] | None, most_items: int, usual_values: int
    ) -> Iterator[tuple[np.ndarray, dict[str, Ragged]]]:
        partition, metadata = self._partition_of(file, path), file.metadata
        ranges = _ranges_of(file)
        present = [*file.schema_arrow.names, *partition, *ranges]
        ids = column_named(self._id_column, present, path)
        columns = {name: column_named(name, present, path) for name in (present if names is None else names)}
        stored = list({ids, *columns.values()} - {*partition, *ranges})
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            values = sum(group.column(index).num_values for index in range(group.num_columns))
            size = min(most_items, 1 + usual_values * group.num_rows // (1 + values))
            for rows in file.iter_batches(size, [number], stored, use_threads=False):
                batch = {name: rows[name] for name in stored}
                batch |= {name: pa.repeat(value, len(rows)) for name, value in partition.items()}
                for name, left in ranges.items():
                    batch[name], ranges[name] = pa.array(left[: len(rows)], pa.int64()), left[len(rows) :]
                if batch[ids].null_count or pa.types.is_nested(batch[ids].type):
                    raise ExportError(f"The column {quoted(ids)} of {path} has nulls or lists. Each item needs one id.")
                read = {}
                for name, column in columns.items():
                    try:
                        read[name] = _ragged(batch[column], f"The column {quoted(column)} of {path}")
                    except ExportError:
                        if names is not None:
                            raise
                yield _ragged(batch[ids], f"The column {quoted(ids)} of {path}")[0], read

    def _partition_of(self, file: Any, path: Path) -> dict[str, Any]:
        """A partitioned dataset has some of a file's columns only in the names of its folders, such as `brand=7`."""
        root = next(root for root in self._roots if path.is_relative_to(root))
        named = [folder.partition("=") for folder in path.relative_to(root).parts[:-1] if "=" in folder]
        return {name: _partition_value(text) for name, _, text in named if name not in file.schema_arrow.names}


def _ranges_of(file: Any) -> dict[str, range]:
    """pandas writes an index of evenly spaced integers as its first, last and step, and not as a column."""
    indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    ranges = {i["name"]: range(i["start"], i["stop"], i["step"]) for i in indexes if isinstance(i, dict) and i["name"]}
    is_whole = {name: len(numbers) == file.metadata.num_rows for name, numbers in ranges.items()}
    return {name: ranges[name] for name in ranges if is_whole[name] and name not in file.schema_arrow.names}


def _partition_value(text: str) -> Any:
    for dtype in (pa.int64(), pa.uint64(), pa.float64(), pa.bool_()):
        with contextlib.suppress(pa.ArrowInvalid):
            return pa.scalar(None if text == _NULL_PARTITION else text, pa.string()).cast(dtype)
    return pa.scalar(text)


def _ragged(array: Any, what: str) -> Ragged:
    """A null is an item without values. Lists of lists are flattened."""
    lengths = np.asarray(array.is_valid()).astype(np.int64)
    array = array.drop_null()
    while isinstance(array, pa.ExtensionArray | pa.DictionaryArray) or hasattr(array, "value_lengths"):
        if isinstance(array, pa.ExtensionArray | pa.DictionaryArray):
            array = array.storage if isinstance(array, pa.ExtensionArray) else array.dictionary_decode()
            continue
        if array.null_count:
            break
        ends = np.concatenate([[0], np.cumsum(array.value_lengths().to_numpy(), dtype=np.int64)])
        lengths, array = np.diff(ends[np.concatenate([[0], lengths.cumsum()])]), array.flatten()
    if not len(array):
        return np.empty(0, np.int64), lengths
    if array.null_count:
        raise ExportError(f"{what} has nulls inside its lists. Drop or fill them.")
    if pa.types.is_decimal(array.type):  # Databases write ids as decimals without a fraction.
        array = array.cast(pa.float64() if array.type.scale else pa.int64())
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or pa.types.is_boolean(array.type)):
        advice = " Spark's vector_to_array makes lists of ML vectors." if pa.types.is_struct(array.type) else ""
        raise ExportError(f"{what} holds {array.type}. It needs numbers, or lists of them.{advice}")
    values = array.to_numpy(zero_copy_only=False)
    return values.view(np.int64) if values.dtype == np.uint64 else values, lengths
