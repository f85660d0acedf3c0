"""The ids in a trace's cells of text. None of them passes through a float."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from ...errors import InvalidArgumentError, quoted

_BETWEEN_IDS = re.compile(r"[\s,;|\[\](){}\"']+")
_NOTHING = frozenset(["", "-", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"])
_INTEGER = re.compile(r"[+-]?[0-9]{1,40}|0x[0-9a-f]+")
_HEX = re.compile(r"[0-9a-f]+")
_HASH = re.compile(r"[0-9a-f]{8,16}")
# As pandas writes a column that has gaps, and as numpy.savetxt writes any.
_WHOLE_FLOAT = re.compile(r"[+-]?([0-9]{1,40}\.00?|[0-9](\.[0-9]+)?e\+[0-9]{1,2})")
_FLOAT = re.compile(r"[+-]?[0-9]*(\.[0-9]*)?(e[+-]?[0-9]+)?")
_PLAIN = {10: re.compile(r"[0-9-]*"), 16: re.compile(r"[0-9a-fA-F]*")}
_ONE_NUMBER = re.compile(r"-?[1-9][0-9]{0,2}([,'\s][0-9]{3})+|-?[0-9]+,00?|[0-9],[0-9]+[eE]\+?[0-9]{1,2}")


class Bags(NamedTuple):
    """A column of a trace: the int64 ids of its rows end to end, and the number of ids in each row."""

    values: np.ndarray
    lengths: np.ndarray


def words_of(cell: str) -> list[str]:
    return [word for word in _BETWEEN_IDS.split(cell.lower().replace("−", "-")) if word not in _NOTHING]


def holds_ids(cell: str, hexadecimal: bool) -> bool:
    """Whether a cell looks like data rather than like a column's name."""
    words, bare = words_of(cell), _HEX if hexadecimal else _HASH
    return bool(words) and all(_INTEGER.fullmatch(w) or bare.fullmatch(w) or _WHOLE_FLOAT.fullmatch(w) for w in words)


def guess_bases(samples: Sequence[Sequence[str]], where: Callable[[int, int], str]) -> list[int]:
    """10 or 16 for each column, from its first cells. `where(column, row)` names a cell for a message.

    Hashes without 0x are known by their fixed width. A column of digits alone that has the width
    of another column's hashes is hexadecimal too.
    """
    widths, lettered = [], set()
    for column, cells in enumerate(samples):
        lists = [row for row, cell in enumerate(cells) if len(words_of(cell)) > 1]
        if lists and all(_ONE_NUMBER.fullmatch(cells[row].strip()) for row in lists):
            raise InvalidArgumentError(
                f"{where(column, lists[0])}: {quoted(cells[lists[0]])} may be one number or several ids. Save numbers "
                "without separators or decimals, or pass --trace-format decimal if these are lists."
            )
        words = [word for cell in cells for word in words_of(cell)]
        alike = words and all(len(word) == len(words[0]) and _HASH.fullmatch(word) for word in words)
        widths.append(len(words[0]) if alike else 0)
        if alike and not all(map(str.isdigit, words)):
            lettered.add(widths[-1])
    return [16 if width in lettered else 10 for width in widths]


def parse_cells(cells: Sequence[str], base: int, where: Callable[[int], str]) -> Bags:
    """`where(row)` names a cell for a message."""
    if _PLAIN[base].fullmatch("".join(cells)):
        try:
            lengths = np.fromiter(map(bool, cells), np.int32, len(cells))
            return Bags(np.array([int(cell, base) for cell in cells if cell], np.int64), lengths)
        except (ValueError, OverflowError):
            pass  # The slow way takes unsigned ids, and says what is wrong with others.
    bags = []
    for row, cell in enumerate(cells):
        try:
            bags.append([_parse_id(word, base) for word in words_of(cell)])
        except ValueError as error:
            raise InvalidArgumentError(f"{where(row)}: {quoted(cell.strip())} {error}") from None
    return _bags_of(bags)


def _bags_of(bags: list[list[int]]) -> Bags:
    values = np.array([value % 2**64 for bag in bags for value in bag], np.uint64)
    return Bags(values.view(np.int64), np.array([len(bag) for bag in bags], np.int32))


def _parse_id(word: str, base: int) -> int:
    if _INTEGER.fullmatch(word) or (base == 16 and _HEX.fullmatch(word)):
        value = int(word, 16 if word.startswith("0x") else base)
        if not -(2**63) <= value < 2**64:
            raise ValueError("does not fit in 64 bits. Hash such keys to 64 bits first.")
        return value
    if base == 10 and _WHOLE_FLOAT.fullmatch(word):
        number = Decimal(word)
        every_digit_is_given = len(number.as_tuple().digits) > number.adjusted()
        if number == int(number) and abs(number) < 2**53 and every_digit_is_given:
            return int(number)
    if _HEX.fullmatch(word):
        raise ValueError("is not a decimal id. If the ids are hexadecimal, pass --trace-format hex.")
    if _FLOAT.fullmatch(word):
        raise ValueError("is written as a float, which may have lost digits. Save ids as plain integers or as text.")
    raise ValueError("is not an integer id. Correct or remove the row, or choose other columns with --trace-columns.")
