"""Reads the rows of a Parquet dataset a batch at a time, with the columns that its files do not store."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from ..errors import ExportError, listed
from .parquet_files import DAMAGE, Paths, damaged, files_in, opened, roots_of

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ParquetRows:
    """One file, and the values that the names of its folders give. It is open only while its batches are read."""

    def __init__(self, path: Path, partition: Mapping[str, Any]) -> None:
        self.path = path
        with opened(path) as file:
            self.rows, self._ranges, schema = file.metadata.num_rows, _ranges_of(file), file.schema_arrow
        self._partition = {name: value for name, value in partition.items() if name not in schema.names}
        added = [(name, value.type) for name, value in self._partition.items()]
        self.schema = pa.schema([*schema, *added, *((name, pa.int64()) for name in self._ranges)])

    def batches(self, columns: Collection[str], most_rows: int, usual_values: int) -> Iterator[Any]:
        """Yields record batches, which are shorter than `most_rows` where those would have over `usual_values`."""
        try:
            with opened(self.path) as file:
                yield from self._batches_of(file, columns, most_rows, usual_values)
        except DAMAGE as error:
            raise damaged(self.path, error) from None

    def _batches_of(self, file: Any, columns: Collection[str], most_rows: int, usual_values: int) -> Iterator[Any]:
        stored, done = list(set(columns) - {*self._partition, *self._ranges}), 0
        leaves = [index for index, path in enumerate(file.reader.column_paths) if path[0] in stored]
        for number in range(file.metadata.num_row_groups):
            group = file.metadata.row_group(number)
            # pyarrow aborts the process if asked for a column's description that is damaged. Reading a row raises.
            if next(file.iter_batches(1, [number], stored, use_threads=False), None) is None:
                continue
            values = sum(group.column(index).num_values for index in leaves)
            size = min(most_rows, 1 + usual_values * group.num_rows // max(1, values))
            for rows in file.iter_batches(size, [number], stored, use_threads=False):
                batch = {name: rows[name] for name in stored}
                batch |= {name: pa.repeat(value, len(rows)) for name, value in self._partition.items()}
                batch |= {
                    name: pa.array(ids[done : done + len(rows)], pa.int64()) for name, ids in self._ranges.items()
                }
                done += len(rows)
                yield pa.record_batch({name: batch[name] for name in columns})
        if done != self.rows:
            raise damaged(self.path, f"it has {done} of its {self.rows} rows")


def dataset_at(path: Paths) -> list[ParquetRows]:
    """The files of a file, a folder or a list of them."""
    roots = roots_of(path)
    if not (files := [(file, _partition_of(file, root)) for root in roots for file in files_in(root)]):
        raise ExportError(f"{listed(map(str, roots), 3)} holds no Parquet file.")
    names = {name for _, texts in files for name in texts}
    types = {name: _type_of([texts.get(name) for _, texts in files]) for name in names}
    return [
        ParquetRows(file, {name: pa.scalar(text, pa.string()).cast(types[name]) for name, text in texts.items()})
        for file, texts in files
    ]


def _ranges_of(file: Any) -> dict[str, range]:
    """pandas writes an index of evenly spaced integers as its first, last and step, and not as a column."""
    ranges = {}
    # Notes that are not as pandas writes them give no column. Whoever needs one then says that it is missing.
    with contextlib.suppress(ValueError, TypeError, LookupError, OverflowError, RecursionError):
        for index in file.schema_arrow.pandas_metadata["index_columns"]:
            if isinstance(index, dict) and isinstance(name := index["name"], str) and name.encode():
                numbers = range(index["start"], index["stop"], index["step"])
                pa.array([*numbers[:1], *numbers[-1:]], pa.int64())
                if len(numbers) == file.metadata.num_rows and name not in file.schema_arrow.names:
                    ranges[name] = numbers
    return ranges


def _partition_of(path: Path, root: Path) -> dict[str, str | None]:
    """A partitioned dataset has some of a file's columns only in the names of its folders, such as `brand=7`."""
    named = [folder.partition("=") for folder in path.relative_to(root).parts[:-1] if "=" in folder]
    return {unquote(name): None if text == _NULL_PARTITION else unquote(text) for name, _, text in named}


def _type_of(texts: list[str | None]) -> Any:
    """The first type that holds a partition's values in all files."""
    for dtype in (pa.int64(), pa.uint64(), pa.float64(), pa.bool_()):
        with contextlib.suppress(pa.ArrowInvalid):
            return pa.array(texts, pa.string()).cast(dtype).type
    return pa.string()
