"""A trace that is text. Its first lines tell the separator and the header, and pyarrow reads the columns."""

import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import csv

from ...errors import InvalidArgumentError, quoted
from .cells import hashes_in, holds_ids, words_of

_SEPARATORS = ("\t", "::", ",", ";", "|", " ")
_SAMPLE_LINES = 200
_MAX_TITLE_LINES = 20
_MAX_LINE = 1 << 24
_BLANK = ' \t\n,;|"`\ufeff\x1a\xa0'
_QUOTED = r'"(?:[^"]++|"")*+"'
_LIBSVM = re.compile(r"([-+.,0-9]++)((?:\s++(?:qid|[0-9]++):[-+.0-9eE]++)*+)\s*+(?:#.*)?")
# This matches a spreadsheet's error value, such as #DIV/0!, whose # starts no comment.
_CELL_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_UNITS = re.compile(r'(?:[\s,;|"%$€£-]|[(\[][^\W\d][^\d()\[\]]{0,20}[)\]])+')  # A row such as ",,$,(ms)".
Line = tuple[int, str]


def folded(name: str) -> str:
    """A column's name without what people vary: case, spaces for underscores, quotes and a comment mark."""
    return re.sub(r"[\s_-]+", "_", name.strip(" \t\xa0#\"'").casefold())


def text_of(file: Any) -> io.TextIOWrapper:
    # Ids are ASCII, so a legacy encoding can only spoil text that is not read, or is refused.
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="replace")


class TextColumns:
    """The columns of a text trace.

    `separator` is the text between cells, or "libsvm", or empty when a line is one cell. `spare` is a column that
    belongs to no feature.
    """

    unit = "line"

    def __init__(self, file: Any, label: str, names: Collection[str], hexadecimal: bool, by_number: bool) -> None:
        self._label, self._hex = label, hexadecimal
        self.header: list[str] = []
        self.spare: int | None = None
        if not (lines := _take(self._lines(file), _SAMPLE_LINES)):
            raise InvalidArgumentError(f"{label} is empty, and so has no rows.")
        start = self._named_header(lines, names) or self._unnamed_table(lines, by_number)
        self._first_line = lines[start][0] if start < len(lines) else lines[-1][0] + 1
        self._delimiter = self.separator if self.separator in ("\t", ",", ";", "|") else "\x1f"
        kinds = {"": "one column of text", "libsvm": "LIBSVM text"}
        self.kind = kinds.get(self.separator, f"{self.separator!r}-separated text")

    def batches(self, file: Any, columns: list[int], rows: int, share: slice) -> Iterator[tuple[Any, Sequence[int]]]:
        names, records = [str(column) for column in range(self.width)], self._rows(self._lines(file), columns)
        parse = csv.ParseOptions(delimiter=self._delimiter, ignore_empty_lines=False)
        types = {names[column]: pa.string() for column in columns}
        convert = csv.ConvertOptions(column_types=types, include_columns=list(types))
        for block in itertools.islice(iter(lambda: _take(records, rows), []), share.start, None, share.step):
            data = "".join(f"{text}\n" for _, text in block).encode()
            read = csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names)
            table = csv.read_csv(pa.BufferReader(data), read, parse, convert)
            yield [table[names[column]].combine_chunks() for column in columns], [number for number, _ in block]

    def _named_header(self, lines: list[Line], names: Collection[str]) -> int:
        """Finds the header, which is the line with the most of `names` and no ids.

        Returns the index of the first row below it, or 0 if there is no such line.
        """
        known, choices = {folded(name) for name in names}, []
        for (at, (_, text)), separator in itertools.product(enumerate(lines[:_MAX_TITLE_LINES]), (*_SEPARATORS, "")):
            cells, below = _split(text, separator), [_split(line, separator) for _, line in lines[at + 1 : at + 2]]
            is_sentence = separator == " " and [len(cells)] != [len(row) for row in below]
            if (found := len(known & set(map(folded, cells)))) and not (is_sentence or any(map(holds_ids, cells))):
                choices.append((found, separator != " ", len(cells), at, not separator, separator))
        if not choices:
            return 0
        *_, self.width, at, _, self.separator = max(choices)
        self.header = _split(lines[at][1], self.separator)
        start = [text for _, text in lines].index(lines[at][1]) + 1
        return start + any(_UNITS.fullmatch(text) for _, text in lines[start : start + 1])

    def _unnamed_table(self, lines: list[Line], by_number: bool) -> int:
        """Returns the index of the first row of a table whose header names no feature.

        The separator is the one that cuts nearly all rows into the same number of cells.
        """
        start = next((at for at, (_, text) in enumerate(lines) if self._is_data(text)), None)
        if start is None:
            raise InvalidArgumentError(
                f"{self._label} has no rows of integer ids. Line {lines[-1][0]} is {quoted(lines[-1][1])}. "
                "If the ids are hexadecimal, pass --trace-format hex."
            )
        texts = [text for _, text in lines[start:] if text[0] != "#"] or [lines[start][1]]
        if all(map(_LIBSVM.fullmatch, texts)) and any(":" in text.partition("#")[0] for text in texts):
            self.separator, self.width, self.spare = "libsvm", 2, 0
            return start
        above = lines[start - 1][1] if start else ""
        usual = {sep: Counter(len(_split(text, sep)) for text in texts).most_common(1)[0] for sep in _SEPARATORS}
        widths = {sep: width for sep, (width, count) in usual.items() if width > 1 and count >= 0.9 * len(texts)}
        found = [sep for sep, width in widths.items() if len(_split(above, sep)) == width] or list(widths) or [""]
        where, fix = f"{self._label}, line {lines[start][0]}", "Add a header line that names the columns."
        if len(set(found) - {" "}) > 1 and found[0] not in ("\t", "::"):
            raise InvalidArgumentError(f"{where}: either {found[0]!r} or {found[1]!r} may separate the columns. {fix}")
        self.separator, self.width = found[0], widths.get(found[0], 1)
        rows, titles = [_split(text, self.separator) for text in texts], _split(above, self.separator)
        # A spreadsheet pads a title to the width of its table, so one cell makes no header.
        if len(titles) == self.width and sum(bool(words_of(name)) for name in titles) >= min(2, self.width):
            self.header = titles
        elif len(set(rows[0])) == self.width and self._starts_with_header(rows):
            self.header, start = rows[0], start + 1
        elif (
            by_number
            and not self.separator
            and any(len(words_of(text)) > 1 and text[0] not in '"[({' for text in texts)
        ):
            raise InvalidArgumentError(f"{where}: rows differ in length, so a column may be one id or a line. {fix}")
        elif self.width > 1 and not any("".join(cells[self.width - 1 :]).strip() for cells in rows):
            self.spare = self.width - 1
        return start

    def _is_data(self, text: str) -> bool:
        """Whether a line is a row.

        A title may hold a number too, so words set apart by spaces alone must be mostly ids.
        """
        cells = re.split(r"[\t,;|]|::", text)
        words = [holds_ids(word, self._hex) for word in text.split()] if len(cells) == 1 else []
        has_ids = 2 * sum(words) > len(words) or any(holds_ids(cell, self._hex) for cell in cells)
        return not text.startswith("# ") and (has_ids or bool(":" in text and _LIBSVM.fullmatch(text)))

    def _starts_with_header(self, rows: list[list[str]]) -> bool:
        """Whether the first row is a header.

        Some of its names may be numbers, but none may be a hash, and one must be a word with only ids below it.
        """
        for top, *below in zip(*rows, strict=False):
            is_word = top.strip()[:1].isalpha() and words_of(top) and not holds_ids(top, self._hex)
            if is_word and {holds_ids(cell, self._hex) for cell in below if words_of(cell)} == {True}:
                return not any(hashes_in([name]) for name in rows[0] if not name.isdigit())
        return False

    def _lines(self, file: Any) -> Iterator[Line]:
        reader = text_of(file)
        for number, text in enumerate(iter(lambda: reader.readline(_MAX_LINE + 1), ""), 1):
            if len(text) > _MAX_LINE:
                raise InvalidArgumentError(f"{self._label}, line {number} is over 16 MiB. Give each sample a line.")
            if text.strip(_BLANK):
                yield number, text.strip("\n\ufeff")

    def _rows(self, lines: Iterator[Line], columns: list[int]) -> Iterator[Line]:
        """Yields each row as one line of strict CSV, which is all that pyarrow takes. Most rows are that already."""
        separator, delimiter, width = self.separator, self._delimiter, self.width
        header = [name for name in self.header if name]
        pairs = itertools.pairwise(itertools.chain(lines, [(0, "")]))
        for (number, text), (_, following) in pairs:
            if number < self._first_line:
                continue
            is_marked = text[0] == "#" and not _CELL_ERROR.match(text)
            if is_marked and (0 in columns or text[1:2] == " " or len(_split(text, separator)) != width):
                continue
            if header and header[0] in text and header == [name for name in _split(text, separator) if name]:
                continue
            if separator in (delimiter, "") and '"' not in text and text.count(delimiter) == width - 1:
                yield number, text
                continue
            if separator and text.count('"') % 2 and self._goes_on(text, following):
                text = self._whole_row(number, text, (line for line, _ in pairs))
            cells = _split(text, separator)
            if "".join(cells[width:]).strip():
                raise InvalidArgumentError(
                    f"{self._label}, line {number} has {len(cells)} cells, but the table has {width} columns. "
                    f"Put quotes around a cell that holds {separator!r}."
                )
            if any(cells[at].count('"') % 2 for at in columns if at < len(cells)):
                raise InvalidArgumentError(f"{self._label}, line {number} opens a quote among its ids. Remove it.")
            row = delimiter.join('"' + cell.replace('"', '""') + '"' for cell in cells[:width])
            yield number, row + delimiter * (width - len(cells))

    def _goes_on(self, text: str, following: str) -> bool:
        """Whether a quoted cell continues on the next line.

        An opening quote is a stray one if this line and the next are both whole rows.
        """
        cells, below = _split(text, self.separator), _split(following, self.separator)
        is_above_row = not following or (len(below) == self.width and self._is_data(following))
        return any(cell.lstrip().startswith('"') for cell in cells) and not (len(cells) == self.width and is_above_row)

    def _whole_row(self, number: int, text: str, lines: Iterator[Line]) -> str:
        for _, more in itertools.islice(lines, _SAMPLE_LINES):
            if len(text := f"{text} {more}") > _MAX_LINE:
                break
            if more.count('"') % 2:
                return text
        raise InvalidArgumentError(f"{self._label}, line {number} opens a quote that is never closed. Remove it.")


def _take(lines: Iterator[Line], most: int) -> list[Line]:
    """Takes up to `most` lines, or fewer long ones, since a small compressed file can hold gigabytes of text."""
    taken, length = [], 0
    for line in itertools.islice(lines, most):
        taken.append(line)
        if (length := length + len(line[1])) > _MAX_LINE:
            break
    return taken


def _split(text: str, separator: str) -> list[str]:
    """Splits a line into cells. Quotes count only around a whole cell."""
    if separator == "libsvm":
        row = _LIBSVM.fullmatch(text)
        return [row[1], " ".join(re.findall(r"\s([0-9]+):", row[2]))] if row else [text, text]
    if separator == " ":
        text = " ".join(text.removeprefix("#").split())
    if not separator or '"' not in text:
        return text.split(separator) if separator else [text]
    mark = re.escape(separator)
    cells = re.findall(rf"{mark}(?: *+({_QUOTED}) *?(?={mark}|$)|(.*?)(?={mark}|$))", separator + text)
    return [inside[1:-1].replace('""', '"') or bare for inside, bare in cells]
