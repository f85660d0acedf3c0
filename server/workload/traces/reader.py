"""Reads traces of ids in blocks. A row is one sample, and a column is a feature.

Importing this loads pyarrow, which a server should not pay for. So it is imported where a trace is opened.
"""

import bz2
import contextlib
import functools
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Collection, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...errors import ColdrowError, InvalidArgumentError, listed, quoted
from ...reports.terminal import plain
from ..feature_flags import check_names
from ..ids import Block
from .binary import BINARY_FORMATS, ParquetColumns, RawColumn
from .cells import bags_of, hashes_in, words_in
from .summary import FeatureSummary, TraceSummary
from .text import TextColumns, folded, text_of

_BASES = {"auto": 0, "decimal": 10, "hex": 16}
FORMATS = (*_BASES, *BINARY_FORMATS)
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"\xfd7zXZ\0": lzma.open}
_COMPRESSIONS |= {b"BZh%d" % level: bz2.open for level in range(1, 10)}
_FOREIGN = {
    b"PK\3\4": "a zip archive or a workbook. Unpack it, or save it as CSV or Parquet",
    b"\x93NUMPY": "a numpy file. Save the ids with array.astype('<i8').tofile(path), and pass --trace-format int64le",
    b"\x28\xb5\x2f\xfd": "zstd data. Unpack it",
}
_SAMPLE_ROWS = 1000
_FIRST_IDS = 10
_PREVIEW_IDS = 1 << 21


class Column(NamedTuple):
    name: str | int  # The column's number from 1, if the file has no header.
    base: int
    is_signed: bool
    is_unsure: bool  # Whether the base is a guess.


class Trace:
    """The ids that a file holds for some of `features`, which `self.features` lists.

    Columns are matched to features by name, or else by position when there are as many of each.
    `columns` overrides that, as "user=uid,item=3" (names, or numbers from 1) or as "15-40" (one for
    each feature). `format` is one of `FORMATS`, and may give features their own base, as "hex,hour=decimal".
    Ids come as the file has them: see `fold_ids` for those beyond a table.
    """

    def __init__(
        self, path: str | os.PathLike[str], features: Sequence[str], *, format: str = "auto", columns: str = ""
    ) -> None:
        self.path, formats = Path(path).expanduser(), _parse_formats(format, features)
        chosen = _parse_columns(columns, features) if columns else {}
        self._source = self._source_for(formats, features, chosen)
        self.kind, self.header = self._source.kind, [name.strip() for name in self._source.header]
        self._numbers = {feature: self._column(name) for feature, name in chosen.items()} or self._match_columns(
            features
        )
        self.features = list(self._numbers)
        with self._open() as file:
            for arrays, rows in self._source.batches(file, [*self._numbers.values()], _SAMPLE_ROWS, slice(0, None, 1)):
                self.columns = self._infer_columns(arrays, rows, formats)
                self._block(arrays, rows)
                return
        raise InvalidArgumentError(f"{self.path} has no rows. A trace has one sample a row.")

    def blocks(self, rows: int = 16384, part: int = 0, parts: int = 1) -> Generator[Block, None, None]:
        """Blocks of up to `rows` rows, in order. Readers that share a trace each take one `part` of the blocks."""
        with self._open() as file:
            for batch in self._source.batches(file, [*self._numbers.values()], rows, slice(part, None, parts)):
                yield self._block(*batch)

    def summarize(self, whole: bool = False) -> TraceSummary:
        """Counts the ids of each feature. Only the start of a long trace is read, unless `whole` is set."""
        features = {
            name: FeatureSummary(column=feature.name, base=feature.base) for name, feature in self.columns.items()
        }
        notes = [
            f"Column {quoted(column.name)} has digits alone. It is read as hexadecimal, as zeros pad it to the "
            f"width of other columns' hashes. If it is decimal, pass --trace-format {name}=decimal."
            for name, column in self.columns.items()
            if column.is_unsure
        ]
        file = str(plain(self.path.name))
        summary = TraceSummary(file=file, format=self.kind, header=self.header, features=features, notes=notes)
        for block in self.blocks():
            if not whole and sum(feature.ids + feature.empty_bags for feature in features.values()) >= _PREVIEW_IDS:
                summary.complete = False
                break
            for name, (values, lengths) in block.items():
                feature = summary.features[name]
                first = values[: _FIRST_IDS - len(feature.first_ids)]
                feature.first_ids += (first if self.columns[name].is_signed else first.view(np.uint64)).tolist()
                feature.ids += len(values)
                feature.empty_bags += int(np.count_nonzero(lengths == 0))
            summary.samples += len(lengths)
        return summary

    def _block(self, arrays: list[pa.Array], rows: Sequence[int]) -> Block:
        return {
            feature: bags_of(array, column.base, feature, functools.partial(self._place, feature, rows))
            for (feature, column), array in zip(self.columns.items(), arrays, strict=True)
        }

    def _infer_columns(self, arrays: list[pa.Array], rows: Sequence[int], formats: dict[str, str]) -> dict[str, Column]:
        """A column is hexadecimal if its first ids all start with 0x, or are hashes with a letter among them."""
        given = {f: _BASES.get(formats.get(f, formats[""])) for f in self.features}
        sample, columns = dict(zip(self.features, arrays, strict=True)), {}
        words = {f: words_in(sample[f], f, functools.partial(self._place, f, rows), not given[f]) for f in sample}
        hashes = {f: found for f, cells in words.items() if (found := hashes_in(cells))}
        widths = {f: len(found[0]) for f, found in hashes.items() if not "".join(found).isdigit()}
        for f, cells in words.items():
            # Digits alone may be either when zeros pad them to the width of the file's hashes.
            is_padded = f not in widths and any(h[0] == "0" and len(h) in widths.values() for h in hashes.get(f, ()))
            base = given[f] or (16 if f in widths or is_padded or {word[:2] for word in cells} == {"0x"} else 10)
            is_signed = any(word[0] == "-" for word in cells) if cells else "uint64" not in str(sample[f].type)
            columns[f] = Column(self._name(f), base, is_signed, is_unsure=is_padded and not given[f])
        return columns

    def _name(self, feature: str) -> str | int:
        number = self._numbers[feature]
        return (self.header and self.header[number]) or number + 1

    def _place(self, feature: str, rows: Sequence[int], row: int) -> str:
        return f"{self.path}, {self._source.unit} {rows[row]}, column {quoted(self._name(feature))}"

    def _source_for(
        self, formats: dict[str, str], features: Sequence[str], chosen: dict[str, str]
    ) -> TextColumns | ParquetColumns | RawColumn:
        with self._open() as file:
            head, label = file.peek(32), str(self.path)
            for magic, what in _FOREIGN.items():
                if head.startswith(magic):
                    raise InvalidArgumentError(f"{label} is {what}.")
            if head.startswith(b"PAR1"):
                return ParquetColumns(file, label)
            if formats[""] in BINARY_FORMATS:
                if re.fullmatch(rb"([\t\r -~]*+\n){2,}+[\t\r -~]*", head):
                    raise InvalidArgumentError(f"{label} is text, not {formats['']}. Leave --trace-format out.")
                return RawColumn(label, formats[""])
            text = text_of(file).read(4096)
        if 20 * len(re.findall(r"[\0-\x08\x0e-\x19]", text)) > len(text) or 2 * sum(map(str.isascii, text)) < len(text):
            first = head[: min(24, len(head) // 8 * 8)]
            readings = "; ".join(
                f"{n}: {listed(np.frombuffer(first, t)[:3].tolist())}" for n, t in BINARY_FORMATS.items()
            )
            raise InvalidArgumentError(
                f"{label} is not text, and binary ids do not tell their width or byte order. "
                f"Pass --trace-format. The first ids would be, as {readings}."
            )
        with self._open() as file:
            names = [name for name in (*features, *chosen.values()) if not name.isdecimal()]
            return TextColumns(file, label, names, "hex" in formats.values(), by_number=bool(chosen))

    def _match_columns(self, features: Sequence[str]) -> dict[str, int]:
        found = {feature: self._column_named(feature, features) for feature in features}
        if named := {feature: column for feature, column in found.items() if column is not None}:
            return named
        width, spare = self._source.width, self._source.spare
        columns = [column for column in range(width) if width == len(features) or column != spare]
        if len(columns) == len(features) and (width == 1 or not self.header):
            return dict(zip(features, columns, strict=True))
        has = f"the columns {listed(self.header)}" if self.header else f"{width} column(s) and no header"
        raise InvalidArgumentError(
            f"{self.path} has {has}, and the features are {listed(features)}. "
            f"Say which is which, as in --trace-columns {next(iter(features), 'FEATURE')}=1."
        )

    def _column(self, name: str) -> int:
        if name.isdecimal() and len(name) < 19 and 1 <= int(name) <= self._source.width:
            return int(name) - 1
        if (column := self._column_named(name, ())) is None:
            names = f", or one of {listed(self.header)}" if self.header else ""
            raise InvalidArgumentError(
                f"{self.path} is {self.kind}, and has no column {quoted(name)}. Give 1 to {self._source.width}{names}."
            )
        return column

    def _column_named(self, name: str, taken: Collection[str]) -> int | None:
        """The column of this name. A loose match never takes one that is exactly another of `taken`."""
        found = [column for column, title in enumerate(self.header) if title == name]
        found = found or [
            c for c, title in enumerate(self.header) if folded(title) == folded(name) and title not in taken
        ]
        if len(found) > 1:
            raise InvalidArgumentError(
                f"{self.path} has {len(found)} columns named {quoted(name)}. "
                f"Choose one by number, as in --trace-columns {name}={found[0] + 1}."
            )
        return found[0] if found else None

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            if self.path.exists() and not self.path.is_file():
                raise InvalidArgumentError(f"The trace {self.path} is a folder or a pipe. Give one file.")
            with self.path.open("rb") as file:
                opener = next((opens for magic, opens in _COMPRESSIONS.items() if file.peek(8).startswith(magic)), None)
                with (opener or contextlib.nullcontext)(file) as stream:
                    yield stream
        except ColdrowError:
            raise
        except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error, pa.ArrowException) as error:
            reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
            raise InvalidArgumentError(f"The trace {self.path} cannot be read: {reason}.") from None


def _parse_formats(text: str, features: Sequence[str]) -> dict[str, str]:
    """Parses --trace-format into a format for each feature, with "" for all others."""
    pairs = [item.rpartition("=") for item in text.split(",")]
    formats = {"": "auto"} | {feature.strip(): name.strip().lower() for feature, _, name in pairs}
    check_names("--trace-format", formats.keys() - {""}, features)
    for feature, name in formats.items():
        if name not in (choices := _BASES if feature else FORMATS):
            raise InvalidArgumentError(f"The trace format {quoted(name)} is none of {listed(choices)}.")
    return formats


def _parse_columns(text: str, features: Sequence[str]) -> dict[str, str]:
    """Parses --trace-columns into the name or the number of each feature's column."""
    if span := re.fullmatch(r"\s*(\d{1,6})\s*-\s*(\d{1,6})\s*", text):
        if len(numbers := range(int(span[1]), int(span[2]) + 1)) != len(features):
            raise InvalidArgumentError(
                f"--trace-columns {text} is {len(numbers)} columns, but the model has {len(features)} features."
            )
        return dict(zip(features, map(str, numbers), strict=True))
    chosen = {name.strip(): column.strip() for name, _, column in (item.partition("=") for item in text.split(","))}
    if not all(chosen.values()):
        raise InvalidArgumentError(f"--trace-columns takes FEATURE=COLUMN,... or FIRST-LAST, not {quoted(text)}.")
    check_names("--trace-columns", chosen, features)
    return chosen
