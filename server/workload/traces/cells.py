"""The ids in one column of a trace. No text passes through a float."""

import contextlib
import re
from collections.abc import Callable
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidArgumentError, quoted
from ..ids import Bags

_BETWEEN_IDS = "[\\s\x1c-\x1f\xa0\u2009\u202f\u3000,;|\\[\\](){}\"']+"  # For both `re` and Arrow.
_NOTHING = ("", "-", "−", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n")
_GAPS = pa.array([*_NOTHING, None])
_INTEGER = re.compile(r"[+-]?[0-9]{1,40}|0x[0-9a-f]+")
_HEX = re.compile(r"[0-9a-f]+")
_HASH = re.compile(r"[0-9a-f]{8,16}")
# This matches a whole number written as a float, as by numpy.savetxt, or by pandas in a column that has gaps.
_WHOLE_FLOAT = re.compile(r"[+-]?([0-9]{1,40}\.00?|[0-9](\.[0-9]+)?e\+[0-9]{1,2})")
_FLOAT = re.compile(r"[+-]?[0-9]*(\.[0-9]*)?(e[+-]?[0-9]+)?")
_ONE_NUMBER = re.compile(r"-?[1-9][0-9]{0,2}([,'\s][0-9]{3})+|-?[0-9]+,00?|[0-9],[0-9]+e\+?[0-9]{1,2}")
Place = Callable[[int], str]  # Names a row's cell, for a message.


def words_of(cell: str) -> list[str]:
    return [word for word in re.split(_BETWEEN_IDS, cell.lower().replace("−", "-")) if word not in _NOTHING]


def holds_ids(cell: str, hexadecimal: bool = False) -> bool:
    """Whether a cell looks like data rather than like a column's name."""
    words, bare = words_of(cell), _HEX if hexadecimal else _HASH
    return bool(words) and all(_INTEGER.fullmatch(w) or bare.fullmatch(w) or _WHOLE_FLOAT.fullmatch(w) for w in words)


def words_in(column: pa.Array, feature: str, where: Place, may_be_grouped: bool) -> list[str]:
    """The words of a column of text. Unless the user has given its base, a list must not look like 1,234."""
    values, rows = _values(column)
    cells = values.to_pylist() if pa.types.is_string(values.type) else []
    lists = [at for at, cell in enumerate(cells) if may_be_grouped and len(words_of(cell)) > 1]
    if lists and all(_ONE_NUMBER.fullmatch(cells[at].strip()) for at in lists):
        raise InvalidArgumentError(
            f"{where(rows[lists[0]])}: {quoted(cells[lists[0]])} may be one number or several ids. Save numbers "
            f"without separators or decimals, or pass --trace-format {feature}=decimal if these are lists."
        )
    return words_of(" ".join(cells))


def hashes_in(words: list[str]) -> list[str]:
    """Returns the words that are hashes without 0x, which their fixed width gives away.

    A word that is no number is ignored here, and refused later.
    """
    numbers = list(filter(_HEX.fullmatch, words))
    return numbers if len(set(map(len, numbers))) == 1 and 8 <= len(numbers[0]) <= 16 else []


def bags_of(column: pa.Array, base: int, feature: str, where: Place) -> Bags:
    values, rows = _values(column)
    ids = _plain_ids(values, base) if pa.types.is_string(values.type) else _stored_ids(values, rows, where)
    if ids is None:
        values, cells = _values(pc.split_pattern_regex(values, _BETWEEN_IDS))
        ids, rows = _plain_ids(values, base), rows[cells]
    if ids is None:
        words = zip(values.to_pylist(), rows, strict=True)
        ids = np.array([_spelled_id(word, base, feature, where, row) % 2**64 for word, row in words], np.uint64)
    return Bags(ids.astype(np.int64), np.bincount(rows, minlength=len(column)).astype(np.int32))


def _values(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """What a column holds, without its lists and gaps, and the row of each value."""
    rows = np.arange(len(column))
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        column, rows = column.flatten(), np.repeat(rows, pc.list_value_length(column).fill_null(0).to_numpy())
    if column.type in (pa.string(), pa.large_string()) or pa.types.is_decimal(column.type):
        column = pc.ascii_lower(column.cast(pa.string()))
        gaps = pc.is_in(column, _GAPS)
    else:
        gaps = column.is_null(nan_is_null=True)
    if not gaps.true_count:
        return column, rows
    present = np.flatnonzero(~gaps.to_numpy(zero_copy_only=False))
    return column.take(present), rows[present]


def _plain_ids(words: pa.Array, base: int) -> np.ndarray | None:
    """Converts the words in bulk, or returns None unless each is one integer as programs write them."""
    words = pc.binary_replace_slice(words, 0, 0, "0x") if base == 16 else words
    for kind in (pa.uint64(), pa.int64()):
        with contextlib.suppress(pa.ArrowInvalid):
            return words.cast(kind).to_numpy()
    return None


def _spelled_id(word: str, base: int, feature: str, where: Place, row: int) -> int:
    fault = "is not an integer id. Correct or remove the row, or choose other columns with --trace-columns."
    if _INTEGER.fullmatch(word := word.replace("−", "-")) or (base == 16 and _HEX.fullmatch(word)):
        if -(2**63) <= (value := int(word, 16 if word.startswith("0x") else base)) < 2**64:
            return value
        fault = "does not fit in 64 bits. Hash such keys to 64 bits first."
    elif _HEX.fullmatch(word):
        fault = f"is not a decimal id. If the column is hexadecimal, pass --trace-format {feature}=hex."
    elif _FLOAT.fullmatch(word):
        if base == 10 and _WHOLE_FLOAT.fullmatch(word) and (number := Decimal(word)) == int(number):
            every_digit_is_given = len(number.as_tuple().digits) > number.adjusted()
            if every_digit_is_given and abs(number) < 2**53:
                return int(number)
        fault = "is written as a float, which may have lost digits. Save ids as plain integers or as text."
    raise InvalidArgumentError(f"{where(row)}: {quoted(word)} {fault}")


def _stored_ids(values: pa.Array, rows: np.ndarray, where: Place) -> np.ndarray:
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type) or pa.types.is_null(values.type)):
        raise InvalidArgumentError(f"{where(0)} holds {values.type}, not ids. Choose others with --trace-columns.")
    ids = values.to_numpy(zero_copy_only=False)
    if ids.dtype.kind == "f":  # Pandas saves integers as floats in a column that has gaps.
        inexact = (ids != np.floor(ids)) | (np.abs(ids) >= 2.0 ** (np.finfo(ids.dtype).nmant + 1))
        if inexact.any():
            raise InvalidArgumentError(
                f"{where(rows[inexact][0])}: {ids[inexact][0]} is a float that is not whole or may have lost digits. "
                "Save ids as integers (Int64 in pandas, where there are gaps)."
            )
    return ids
