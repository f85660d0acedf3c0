"""Finds and opens the Parquet files that a user names."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import ExportError, listed, quoted

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
DAMAGE = (OSError, UnicodeDecodeError, pa.ArrowException)  # What pyarrow raises for a damaged file.


def roots_of(path: Paths) -> list[Path]:
    return [Path(given).expanduser() for given in ([path] if isinstance(path, str | os.PathLike) else path)]


def files_in(root: Path) -> list[Path]:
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


def opened(path: Path) -> Any:
    if not os.path.exists(path):  # pyarrow would try the name as a URL.
        raise ExportError(f"{path} cannot be read as Parquet: no such file. Give a file or a folder of this host.")
    try:
        file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        names, metadata = file.schema_arrow.names, file.metadata  # The names are decoded only now.
        sizes = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
    except DAMAGE as error:
        is_text = path.suffix.lower() in (".csv", ".tsv", ".txt", ".json", ".jsonl")
        advice = " Convert it, as with pandas' `to_parquet`, and make lists of the cells with several values."
        raise ExportError(f"{path} cannot be read as Parquet: {error}{advice * is_text}") from None
    if min(sizes, default=0) < 0 or sum(sizes) != metadata.num_rows:
        file.close()
        raise damaged(path, f"its row groups do not add up to the {metadata.num_rows} rows of {listed(names, 3)}")
    return file


def damaged(path: Path, cause: object) -> ExportError:
    return ExportError(f"{path} is damaged: {cause}. Write or copy it again.")


def column_named(name: str, names: list[str], path: Path, remedy: str = "Name the one that is meant.") -> str:
    found = [column for column in names if column == name] or [
        column for column in names if column.strip().lower() == name.lower()
    ]
    if len(found) != 1:
        raise ExportError(f"{path} needs one column {quoted(name)}, and has {listed(names)}. {remedy}")
    return found[0]
