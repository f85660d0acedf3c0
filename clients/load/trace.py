"""Reads traces of ids in blocks: delimited text, Parquet and binary integers. A row is one sample."""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import itertools
import lzma
import os
import re
import zlib
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from ...errors import ColdrowError, InvalidArgumentError, listed, quoted, suggestion
from .trace_cells import Bags, guess_bases, parse_cells
from .trace_text import Row, find_layout, folded, read_rows, take_rows

BINARY_FORMATS = {"int32le": "<i4", "int32be": ">i4", "int64le": "<i8", "int64be": ">i8"}
FORMATS = ("auto", "decimal", "hex", *BINARY_FORMATS)
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"\xfd7zXZ\0": lzma.open}
_COMPRESSIONS |= {b"BZh%d" % level: bz2.open for level in range(1, 10)}
_FOREIGN = {b"PK\3\4": "a zip archive or a workbook", b"\x93NUMPY": "a numpy file", b"\x28\xb5\x2f\xfd": "zstd data"}
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0e-\x19]")
_SAMPLE_ROWS = 1000
Block = dict[str, Bags]


class Trace:
    """The ids that a file holds for some of `features`, which `self.features` lists.

    Columns are matched to features by name, or else by position when there are as many of each.
    `columns` overrides that, as "user=uid,item=3" (names, or numbers from 1) or as "15-40" (one for
    each feature). Ids come as the file has them: see `fold_ids` for those beyond a table.
    """

    def __init__(
        self, path: str | os.PathLike[str], features: Sequence[str], *, format: str = "auto", columns: str = ""
    ) -> None:
        self.path, self._format = Path(path).expanduser(), format.strip().lower()
        if self._format not in FORMATS:
            raise InvalidArgumentError(f"The trace format {quoted(format)} is none of {listed(FORMATS)}.")
        with self._open() as file:
            head = file.read(4096)
        header: list[str] | None = None
        if self._format in BINARY_FORMATS:
            self._kind, width = "binary", 1
        elif head.startswith(b"PAR1"):
            from .trace_parquet import column_names

            with self._open() as file:
                header = column_names(file, str(self.path))
            self._kind, width = "parquet", len(header)
        else:
            self._encoding = self._find_encoding(head)
            names = [*features, *(part.partition("=")[2] for part in columns.split(",") if "=" in part)]
            with self._open_text() as text:
                self._layout = find_layout(text, str(self.path), names, self._format == "hex")
            self._kind, width, header = "text", self._layout.width, self._layout.header
        self._header = header
        self._columns = self._chosen(columns, features, width) if columns else self._matched(features, width)
        self.features = list(self._columns)
        with contextlib.closing(self.blocks(_SAMPLE_ROWS)) as blocks:
            if next(blocks, None) is None:
                raise InvalidArgumentError(f"{self.path} has no rows. A trace has one sample a row.")

    def blocks(self, rows: int = 16384, part: int = 0, parts: int = 1) -> Generator[Block, None, None]:
        """Blocks of up to `rows` rows, in order. Readers that share a trace each take one `part` of the blocks."""
        reader = {"binary": self._binary, "parquet": self._parquet, "text": self._text}[self._kind]
        yield from reader(rows, part, parts)

    def _binary(self, rows: int, part: int, parts: int) -> Iterator[Block]:
        dtype = np.dtype(BINARY_FORMATS[self._format])
        with self._open() as file:
            for data in itertools.islice(iter(lambda: file.read(rows * dtype.itemsize), b""), part, None, parts):
                if len(data) % dtype.itemsize:
                    raise InvalidArgumentError(
                        f"{self.path} ends in the middle of an {dtype.name}. Check --trace-format, and the file's size."
                    )
                ids = np.frombuffer(data, dtype).astype(np.int64)
                yield dict.fromkeys(self._columns, Bags(ids, np.ones(len(ids), np.int32)))

    def _parquet(self, rows: int, part: int, parts: int) -> Iterator[Block]:
        from .trace_parquet import read_blocks

        assert self._header
        names = {feature: self._header[column] for feature, column in self._columns.items()}
        with self._open() as file:
            yield from read_blocks(file, str(self.path), names, self._format, rows, slice(part, None, parts))

    def _text(self, rows: int, part: int, parts: int) -> Iterator[Block]:
        columns = list(self._columns.values())
        with self._open_text() as file:
            records = read_rows(file, str(self.path), self._layout, columns)
            sample = take_rows(records, _SAMPLE_ROWS)
            if self._format == "auto":
                cells = [[row[index] for _, row in sample] for index in range(len(columns))]
                bases = guess_bases(cells, lambda index, row: self._place(sample, columns[index], row))
            else:
                bases = [16 if self._format == "hex" else 10] * len(columns)
            records = itertools.chain(sample, records)
            for block in itertools.islice(iter(lambda: take_rows(records, rows), []), part, None, parts):
                yield {
                    feature: parse_cells([row[i] for _, row in block], base, functools.partial(self._place, block, c))
                    for i, (feature, c, base) in enumerate(zip(self._columns, columns, bases, strict=True))
                }

    def _place(self, records: list[Row], column: int, row: int) -> str:
        name = quoted(self._header[column].strip()) if self._header else column + 1
        return f"{self.path}, line {records[row][0]}, column {name}"

    def _matched(self, features: Sequence[str], width: int) -> dict[str, int]:
        found = {feature: self._named(feature, features) for feature in features}
        if named := {feature: column for feature, column in found.items() if column is not None}:
            return named
        if width == len(features) and (width == 1 or not self._header):
            return {feature: column for column, feature in enumerate(features)}
        has = f"the columns {listed(self._header)}" if self._header else f"{width} column(s) and no header"
        raise InvalidArgumentError(
            f"{self.path} has {has}, and the model has the features {listed(features)}. "
            f"Say which is which, as in --trace-columns {next(iter(features), 'FEATURE')}=1."
        )

    def _chosen(self, columns: str, features: Sequence[str], width: int) -> dict[str, int]:
        pairs: Mapping[str, str]
        if span := re.fullmatch(r"\s*(\d{1,6})\s*-\s*(\d{1,6})\s*", columns):
            numbers = range(int(span[1]), int(span[2]) + 1)
            if len(numbers) != len(features):
                raise InvalidArgumentError(
                    f"--trace-columns {columns} is {len(numbers)} columns, but the model has {len(features)} features."
                )
            pairs = dict(zip(features, map(str, numbers), strict=True))
        else:
            pairs = {name.strip(): own.strip() for name, _, own in (p.partition("=") for p in columns.split(","))}
        chosen = {}
        for feature, name in pairs.items():
            if feature not in features or not name:
                raise InvalidArgumentError(
                    f"--trace-columns takes FEATURE=COLUMN,... or FIRST-LAST, and has {quoted(feature)}."
                    f"{suggestion(feature, set(features) - {feature})} The features are {listed(features)}."
                )
            column = int(name) - 1 if name.isdecimal() and len(name) < 19 else self._named(name, ())
            if column is None or not 0 <= column < width:
                names = f", or one of {listed(self._header)}" if self._header else ""
                raise InvalidArgumentError(f"{self.path} has no column {quoted(name)}. Give 1 to {width}{names}.")
            chosen[feature] = column
        return chosen

    def _named(self, name: str, taken: Collection[str]) -> int | None:
        """The column of this name. A loose match never takes one that is exactly another of `taken`."""
        header = [own.strip() for own in self._header or ()]
        found = [column for column, own in enumerate(header) if own == name]
        found = found or [c for c, own in enumerate(header) if folded(own) == folded(name) and own not in taken]
        if len(found) > 1:
            raise InvalidArgumentError(
                f"{self.path} has {len(found)} columns named {quoted(name)}. "
                f"Choose one by number, as in --trace-columns {name}={found[0] + 1}."
            )
        return found[0] if found else None

    def _find_encoding(self, head: bytes) -> str:
        for magic, what in _FOREIGN.items():
            if head.startswith(magic):
                raise InvalidArgumentError(f"{self.path} is {what}. Unpack it, or save it as CSV or Parquet.")
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encodings = ["utf-32" if head.startswith(codecs.BOM_UTF32_LE) else "utf-16"]
        else:
            encodings = ["utf-16-le", "utf-16-be"] if b"\0" in head else ["utf-8-sig"]
        for encoding in encodings:
            text = head.decode(encoding, "replace")
            if not _CONTROL_CODES.search(text) and 2 * len(text.encode("ascii", "ignore")) >= len(text):
                return encoding
        readings = "; ".join(
            f"{name}: {', '.join(map(str, np.frombuffer(head[: min(24, len(head) // 8 * 8)], dtype)[:3]))}"
            for name, dtype in BINARY_FORMATS.items()
        )
        raise InvalidArgumentError(
            f"{self.path} is not text, and binary ids do not tell their width or byte order. "
            f"Pass --trace-format. The first ids would be, as {readings}."
        )

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            if self.path.exists() and not self.path.is_file():
                raise InvalidArgumentError(f"The trace {self.path} is a folder or a pipe. Give one file.")
            with self.path.open("rb") as file:
                head = file.peek(8)
                opener = next((own for magic, own in _COMPRESSIONS.items() if head.startswith(magic)), None)
                with (opener or contextlib.nullcontext)(file) as stream:
                    yield stream
        except ColdrowError:
            raise
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
            raise InvalidArgumentError(f"The trace {self.path} cannot be read: {reason}.") from None

    @contextlib.contextmanager
    def _open_text(self) -> Iterator[TextIO]:
        # Ids are ASCII, so a legacy encoding can only spoil text that is not read, or is refused.
        with self._open() as file, io.TextIOWrapper(file, self._encoding, errors="replace") as text:
            yield text
