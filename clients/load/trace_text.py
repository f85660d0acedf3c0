"""Finds the separator, the header and the rows of a trace that is text."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, TextIO, TypeVar

from ...errors import InvalidArgumentError, quoted
from .trace_cells import holds_ids

_SEPARATORS = "\t,;| "
_SAMPLE_LINES = 200
_MAX_TITLE_LINES = 20
_MAX_LINE = 1 << 24
_BLANK = ' \t\r\n,;|"\ufeff\x1a\xa0'
_CELL_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")  # A spreadsheet's, as in #DIV/0!, which starts no comment.
_UNITS = re.compile(r'(?:[\s,;|"%$€£-]|[(\[][^\W\d][^\d()\[\]]{0,20}[)\]])+')  # A row such as ",,$,(ms)".
Line = tuple[int, str]
Row = tuple[int, list[str]]
_Item = TypeVar("_Item")


class Layout(NamedTuple):
    separator: str  # Empty when a whole line is one cell.
    width: int
    header: list[str] | None
    first_line: int  # Of the rows.


def folded(name: str) -> str:
    """A column's name without what people vary: case, spaces for underscores, quotes and a comment mark."""
    return re.sub(r"[\s_-]+", "_", name.strip(" \t\xa0#\"'").casefold())


def find_layout(file: TextIO, label: str, names: Collection[str], hexadecimal: bool) -> Layout:
    """A line that has some of `names` is the header. Failing that, it is the last line before the ids."""
    lines = _take(_lines(file, label), _SAMPLE_LINES, lambda line: len(line[1]))
    known = {folded(name) for name in names if not name.isdigit()}

    def fit(line: Line, separator: str) -> tuple[int, int]:
        cells = _split(line[1], separator)
        return len(known.intersection(map(folded, cells))), len(cells)

    start = next((i for i, (_, text) in enumerate(lines) if _is_data(text, hexadecimal)), len(lines))
    # Where a title and the header fit equally well, the header is the later one.
    choices = [(line, separator) for line in reversed(lines[:_MAX_TITLE_LINES]) for separator in ("", *_SEPARATORS)]
    choices = [(line, s) for line, s in choices if not any(holds_ids(c, False) for c in _split(line[1], s))]
    best = max(choices, key=lambda choice: (fit(*choice)[0], choice[1] != " ", fit(*choice)[1]), default=None)
    if best and fit(*best)[0] and (best[1] != " " or _is_table(lines[lines.index(best[0]) + 1 :], *best)):
        (_, text), separator = best
        header = _split(text, separator)
        below = lines[[own for _, own in lines].index(text) + 1 :]
        if below and _UNITS.fullmatch(below[0][1]):
            del below[0]
        return Layout(separator, len(header), header, below[0][0] if below else lines[-1][0] + 1)

    if start == len(lines):
        hint = f" Line {lines[-1][0]} is {quoted(lines[-1][1])}." if lines else ""
        raise InvalidArgumentError(
            f"{label} has no rows of integer ids.{hint} If the ids are hexadecimal, pass --trace-format hex."
        )
    rows = [line for line in lines[start:] if not _is_comment(line[1])]
    above = lines[start - 1][1] if start else ""
    separator, width = _find_separator(rows, above, label)
    header = _split(above, separator)
    # A spreadsheet pads a title to the width of its table.
    is_header = len(header) == width and sum(bool(name.strip()) for name in header) >= min(2, width)
    if not is_header and width > 1 and not any("".join(_split(text, separator)[width - 1 :]) for _, text in rows):
        width -= 1  # Every line ends in a separator.
    return Layout(separator, width, header if is_header else None, lines[start][0])


def read_rows(file: TextIO, label: str, layout: Layout, columns: Sequence[int]) -> Iterator[Row]:
    """Each row's line number and its cells in `columns`. Blank rows, comments and repeated headers are left out."""
    separator, width, header, first_line = layout
    named = max((column + 1 for column, name in enumerate(header or ()) if name), default=0)
    lines = _lines(file, label)
    for number, text in lines:
        if number < first_line or _is_comment(text):
            continue
        cells = _split(text, separator)
        if separator and text.count('"') % 2:  # A quoted cell that goes on in the next lines.
            text = _whole_record(text, lines, f"{label}, line {number}")
            cells = _split(text, separator)
        if len(cells) > width:
            if any(cell.strip() for cell in cells[width:]):
                raise InvalidArgumentError(
                    f"{label}, line {number} has {len(cells)} cells, but the table has {width} columns. "
                    f"Put quotes around a cell that holds {quoted(separator)}."
                )
            del cells[width:]
        if not (header and len(cells) >= named and cells == header[: len(cells)]):
            yield number, [cells[column] if column < len(cells) else "" for column in columns]


def take_rows(rows: Iterator[Row], most: int) -> list[Row]:
    return _take(rows, most, lambda row: sum(map(len, row[1])))


def _take(items: Iterator[_Item], most: int, length_of: Callable[[_Item], int]) -> list[_Item]:
    """Fewer if they are long, since a small compressed file can hold gigabytes of text."""
    taken, length = [], 0
    for item in itertools.islice(items, most):
        taken.append(item)
        if (length := length + length_of(item)) > _MAX_LINE:
            break
    return taken


def _lines(file: TextIO, label: str) -> Iterator[Line]:
    for number, text in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), 1):
        if len(text) == _MAX_LINE:
            raise InvalidArgumentError(
                f"{label}, line {number} is longer than 16 MiB. Put each sample on its own line."
            )
        if text.strip(_BLANK):
            yield number, text.strip("\n\ufeff")


def _whole_record(text: str, lines: Iterable[Line], where: str) -> str:
    for _, more in itertools.islice(lines, _SAMPLE_LINES):
        text += " " + more
        if more.count('"') % 2:
            return text
        if len(text) > _MAX_LINE:
            break
    raise InvalidArgumentError(f"{where} opens a quote that is never closed. Close or remove it.")


def _split(text: str, separator: str) -> list[str]:
    if not separator:
        return [text]
    if separator == " ":
        text = " ".join(text.lstrip("#").split())
    if '"' in text:
        try:
            return next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        except csv.Error:  # A cell past the csv module's limit, which is global and so not ours to raise.
            pattern = re.escape(separator)
            return re.findall(rf'(?:^|{pattern}) *("[^"]*"|[^{pattern}]*)', text)
    return text.split(separator)


def _is_comment(text: str) -> bool:
    return text.startswith("#") and not _CELL_ERROR.match(text)


def _is_data(text: str, hexadecimal: bool) -> bool:
    """A title may hold a number too, so words set apart by spaces alone must be mostly ids."""
    cells = re.split(r"[\t,;|]", text)
    words = text.split() if len(cells) == 1 else []
    mostly_ids = 2 * sum(holds_ids(word, hexadecimal) for word in words) > len(words)
    return not _is_comment(text) and (mostly_ids or any(holds_ids(cell, hexadecimal) for cell in cells))


def _is_table(rows: list[Line], header: Line, separator: str) -> bool:
    return bool(rows) and len(_split(rows[0][1], separator)) == len(_split(header[1], separator))


def _find_separator(rows: list[Line], above: str, label: str) -> tuple[str, int]:
    """The one that cuts nearly every row into the same number of cells, and that number."""
    widths = {}
    for separator in _SEPARATORS:
        ((width, count),) = Counter(len(_split(text, separator)) for _, text in rows).most_common(1)
        if width > 1 and count >= 0.9 * len(rows):
            widths[separator] = width
    in_header = [separator for separator, width in widths.items() if len(_split(above, separator)) == width]
    found = in_header or list(widths)
    if len(set(found) - {" "}) > 1 and found[0] != "\t":
        raise InvalidArgumentError(
            f"{label}, line {rows[0][0]}: either {quoted(found[0])} or {quoted(found[1])} may separate the columns. "
            "Add a header line that names them."
        )
    return (found[0], widths[found[0]]) if found else ("", 1)
