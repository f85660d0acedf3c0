"""Turns a column of an Arrow table into numpy arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import InvalidArgumentError

Ragged = tuple[np.ndarray, np.ndarray]  # All the rows' values, and how many each row has.


def fields_of(name: str, kind: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The fields of the structs in a column, at any depth and inside lists too: their dotted names and their places."""
    while _is_list(kind):
        kind = kind.value_type
    for place, field in enumerate(kind if pa.types.is_struct(kind) else ()):
        yield f"{name}.{field.name}", (place,)
        yield from ((inner, (place, *places)) for inner, places in fields_of(f"{name}.{field.name}", field.type))


def field_at(array: Any, places: tuple[int, ...]) -> Any:
    """A field of a null struct is null. A list of structs gives a list of their fields."""
    if not places:
        return array
    if not _is_list(array.type):
        return field_at(array.flatten()[places[0]], places[1:])
    ends = np.concatenate([[0], np.cumsum(array.value_lengths().fill_null(0).to_numpy(), dtype=np.int64)])
    return pa.LargeListArray.from_arrays(ends, field_at(array.flatten(), places), mask=array.is_null())


def _is_list(kind: Any) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def ragged(array: Any, what: str) -> Ragged:
    """A null is a row without values. Lists of lists are flattened."""
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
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
        raise InvalidArgumentError(f"{what} has nulls inside its lists. Drop or fill them.")
    if pa.types.is_decimal(array.type):  # Databases write ids as decimals without a fraction.
        try:
            array = array.cast(pa.float64() if array.type.scale else pa.int64())
        except pa.ArrowInvalid:
            raise InvalidArgumentError(f"{what} has a decimal that int64 cannot hold. Write it as uint64.") from None
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or pa.types.is_boolean(array.type)):
        advice = " Spark's vector_to_array makes lists of ML vectors." if pa.types.is_struct(array.type) else ""
        raise InvalidArgumentError(f"{what} holds {array.type}. It needs numbers, or lists of them.{advice}")
    values = array.to_numpy(zero_copy_only=False)
    return values.view(np.int64) if values.dtype == np.uint64 else values, lengths
