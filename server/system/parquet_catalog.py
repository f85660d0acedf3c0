"""Reads a catalog's items from Parquet files, a batch at a time."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import ExportError, listed, quoted
from .parquet_files import Paths, column_named, files_in, opened, roots_of

Ragged = tuple[np.ndarray, np.ndarray]  # All the items' values, and how many each item has.


class ParquetItems:
    def __init__(self, path: Paths, id_column: str) -> None:
        roots = roots_of(path)
        self._paths, self._id_column = [file for root in roots for file in files_in(root)], id_column
        if not self._paths:
            raise ExportError(f"{listed(map(str, roots), 3)} holds no Parquet file.")
        self.rows, names = 0, dict[str, None]()
        for file_path in self._paths:
            with opened(file_path) as file:
                column_named(id_column, file.schema_arrow.names, file_path)
                self.rows += file.metadata.num_rows
                for name in file.schema_arrow.names:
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
        present, metadata = file.schema_arrow.names, file.metadata
        ids = column_named(self._id_column, present, path)
        columns = {name: column_named(name, present, path) for name in (present if names is None else names)}
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            values = sum(group.column(index).num_values for index in range(group.num_columns))
            size = min(most_items, 1 + usual_values * group.num_rows // (1 + values))
            for batch in file.iter_batches(size, [number], list({ids, *columns.values()}), use_threads=False):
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
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or pa.types.is_boolean(array.type)):
        raise ExportError(f"{what} holds {array.type}. It needs numbers, or lists of them.")
    values = array.to_numpy(zero_copy_only=False)
    return values.view(np.int64) if values.dtype == np.uint64 else values, lengths
