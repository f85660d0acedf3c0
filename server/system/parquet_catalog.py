"""Reads a catalog's items from Parquet files, a batch at a time."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import ExportError, InvalidArgumentError, quoted
from .arrow_columns import Ragged, ragged
from .parquet_files import Paths, column_named
from .parquet_rows import dataset_at

_NAME_THE_IDS = "Name the column of the items' ids with id_column=, or with --catalog-id-column."


class ParquetItems:
    def __init__(self, path: Paths, id_column: str) -> None:
        self._files, self._id_column = dataset_at(path), id_column
        self.rows, names = sum(file.rows for file in self._files), dict[str, None]()
        folded: set[str] = set()
        for file in self._files:
            column_named(id_column, file.schema.names, file.path, _NAME_THE_IDS)
            for name in file.schema.names:
                if name.lower() not in folded or file is self._files[0]:
                    names[name] = None
                    folded.add(name.lower())
        self.names = list(names)

    def batches(
        self, names: Collection[str] | None, most_items: int, usual_values: int
    ) -> Iterator[tuple[np.ndarray, dict[str, Ragged]]]:
        """Without `names`, it reads every column that holds numbers."""
        for file in self._files:
            path, present = file.path, file.schema.names
            ids = column_named(self._id_column, present, path)
            columns = {name: column_named(name, present, path) for name in (present if names is None else names)}
            for batch in file.batches({ids, *columns.values()}, most_items, usual_values):
                if batch[ids].null_count or pa.types.is_nested(batch[ids].type):
                    raise ExportError(f"The column {quoted(ids)} of {path} has nulls or lists. Each item needs one id.")
                read = {}
                for name, column in columns.items():
                    try:
                        read[name] = _read(batch, column, path)
                    except ExportError:
                        if names is not None:
                            raise
                yield _read(batch, ids, path)[0], read


def _read(batch: Any, column: str, path: Path) -> Ragged:
    try:
        return ragged(batch[column], f"The column {quoted(column)} of {path}")
    except InvalidArgumentError as error:
        raise ExportError(str(error)) from None
