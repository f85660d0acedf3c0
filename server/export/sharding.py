"""Turns the export options into each table's row type, shards and storage."""

import itertools
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ..bundle.encoding import MAX_DIM, ROW_TYPES, RowType, codes_per_byte
from ..bundle.manifest import BUCKETS, STORAGES, Storage
from ..errors import ExportError, listed, quoted, suggestion
from .sources.keyed import KeyedRows
from .sources.rows import RowSource

SSD_TABLES_KEY = "__register_ssd_table_list"
DEFAULT_ROW_TYPE: RowType = "int8"
MAX_SHARDS = 4096
_Choice = TypeVar("_Choice", bound=str)
_SPELLINGS = {"float32": "fp32", "float16": "fp16", "qint8": "int8", "quint8": "int8", "quint4x2": "int4"}


class Rectangle(NamedTuple):
    first_row: int
    rows: int
    first_column: int
    columns: int

    def overlaps(self, other: "Rectangle") -> bool:
        def meet(first: int, size: int, other_first: int, other_size: int) -> bool:
            return max(first, other_first) < min(first + size, other_first + other_size)

        return meet(*self[:2], *other[:2]) and meet(*self[2:], *other[2:])


@dataclass(frozen=True)
class TablePlan:
    name: str
    source: RowSource
    dtype: RowType
    shards: list[tuple[Rectangle, Storage]]  # A virtual table's rectangles count buckets instead of rows.
    fixed: bool = False
    has_dense_copy: bool = False
    is_tied: bool = False  # That copy is the weight of one of the model's layers, which a delta version writes anew.


def plan_table(name: str, source: RowSource, dtype: Any, sharding: Any, storage: Any) -> TablePlan:
    """`storage` is one for the table, or a list with one for each shard."""
    what = f"table {quoted(name)}"
    row_type = source.fixed_dtype or DEFAULT_ROW_TYPE
    if dtype is not None:
        row_type = choose(dtype, ROW_TYPES, f"The dtype of {what}")
    if source.fixed_dtype not in (None, row_type):
        raise ExportError(
            f"The rows of {what} are {source.fixed_dtype} already and cannot become {row_type}. "
            "Leave dtype= out, or export the float model."
        )
    is_virtual = isinstance(source, KeyedRows)
    if not ((source.rows > 0 or is_virtual) and 0 < source.dim <= MAX_DIM):
        raise ExportError(
            f"The shape of {what} is [{source.rows}, {source.dim}]. It needs rows, and 1 to {MAX_DIM} columns."
        )
    step = codes_per_byte(row_type)
    if source.dim % step:
        raise ExportError(
            f"As {row_type}, the dimension of {what} must be a multiple of {step}, but it is {source.dim}. "
            "Choose int8 for this table."
        )

    rectangles = _cut_buckets(what, source.dim, sharding) if is_virtual else _cut(what, source, step, sharding)
    storages = storage if isinstance(storage, list | tuple) else [storage] * len(rectangles)
    if len(storages) != len(rectangles):
        raise ExportError(f"There are {len(rectangles)} shard(s) of {what}, but {len(storages)} storages for them.")
    chosen = [choose(item, STORAGES, f"The storage of {what}") for item in storages]
    if is_virtual and "cuda" in chosen:
        raise ExportError(f"The storage of virtual {what} is 'ssd' or 'cpu', not 'cuda'.")
    return TablePlan(name, source, row_type, list(zip(rectangles, chosen, strict=True)))


def choose(value: Any, choices: Sequence[_Choice], what: str) -> _Choice:
    """Matches text in any letter case, or an enum or dtype that prints like it."""
    text = str(getattr(value, "name", value)).rpartition(".")[2].strip().lower().replace("-", "_")
    for choice in choices:
        if choice == _SPELLINGS.get(text, text):
            return choice
    raise ExportError(f"{what} must be one of {listed(choices)}, not {quoted(value)}.")


def check_table_names(option: str, names: Collection[Any], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ExportError(
                f"{option} names {quoted(name)}, which is no table of this model.{suggestion(name, known)} "
                f"Its tables are {listed(known, most=200)}."
            )


def ssd_table_names(fused_params: Mapping[str, Any] | None) -> list[str]:
    """Returns the tables listed for SSD. Other fused params are ignored, but a misspelling of that key is refused."""
    if not isinstance(fused_params, Mapping | None):
        raise ExportError(f"fused_params must be a dict, as in {{{SSD_TABLES_KEY!r}: [table, ...]}}.")
    for key in fused_params or {}:
        if key != SSD_TABLES_KEY and "ssd_table" in str(key).lower() and key != "__register_is_ssd_table":
            raise ExportError(f"fused_params has the key {quoted(key)}. Did you mean {SSD_TABLES_KEY!r}?")
    names = (fused_params or {}).get(SSD_TABLES_KEY) or []
    names = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise ExportError(f"{SSD_TABLES_KEY} must list the tables' names, but it holds a {type(wrong[0]).__name__}.")
    return names


def _cut(what: str, source: RowSource, column_step: int, sharding: Any) -> list[Rectangle]:
    parts = (sharding,) if not isinstance(sharding, list | tuple) else tuple(sharding)
    if parts and all(isinstance(part, Rectangle) for part in parts):
        return _checked(what, source, column_step, list(parts))
    kind = "table_wise"
    if sharding is not None and parts:
        kind = choose(parts[0], ("table_wise", "row_wise", "column_wise"), f"The sharding of {what}")
    if kind == "table_wise" and parts[1:] in ((), (1,)):
        return [Rectangle(0, source.rows, 0, source.dim)]
    if kind == "table_wise" or len(parts) != 2:
        raise ExportError(
            f"The sharding of {what} must be 'table_wise', or ('row_wise' or 'column_wise', N), where N is "
            f"the number of shards or a list of their sizes. It is {quoted(sharding)}."
        )
    if kind == "row_wise":
        return [Rectangle(*span, 0, source.dim) for span in _spans(what, "rows", source.rows, 1, parts[1])]
    spans = _spans(what, "columns", source.dim, column_step, parts[1])
    if not all(size > 0 and size % column_step == 0 for _, size in spans):
        raise ExportError(
            f"Each column shard of {what} needs a width that is a positive multiple of {column_step}, "
            f"and {quoted(sharding)} gives {listed(size for _, size in spans)}. Use fewer or wider shards."
        )
    return [Rectangle(0, source.rows, *span) for span in spans]


def _cut_buckets(what: str, dim: int, sharding: Any) -> list[Rectangle]:
    kind, count, *rest = (*sharding, 1) if isinstance(sharding, list | tuple) else (sharding or "table_wise", 1)
    kind = choose(kind, ("table_wise", "row_wise"), f"The sharding of virtual {what}")
    if len(rest) > 1 or not (
        isinstance(count, numbers.Integral) and 0 < int(count) <= (MAX_SHARDS if kind == "row_wise" else 1)
    ):
        raise ExportError(f"Virtual {what} is cut by bucket. Give ('row_wise', N), with N from 1 to {MAX_SHARDS}.")
    edges = [BUCKETS * index // int(count) for index in range(int(count) + 1)]
    return [Rectangle(first, end - first, 0, dim) for first, end in itertools.pairwise(edges)]


def _checked(what: str, source: RowSource, column_step: int, areas: list[Rectangle]) -> list[Rectangle]:
    """Checks that the shards of a TorchRec plan form bands of columns, each of them cut into rows."""
    column, sound = 0, len(areas) <= MAX_SHARDS
    for span in sorted({area[2:] for area in areas}):
        band = sorted(area[:2] for area in areas if area[2:] == span)
        edges = list(itertools.accumulate((rows for _, rows in band), initial=0))
        sound &= [first for first, _ in band] == edges[:-1] and edges[-1] == source.rows
        sound &= span[0] == column and span[1] > 0 and span[1] % column_step == 0
        column += span[1]
    if not sound or column != source.dim:
        raise ExportError(
            f"The sharding plan does not fit {what}: its shards must cover [{source.rows}, {source.dim}] exactly, "
            f"in widths that are multiples of {column_step}. Make the plan for the model that is exported."
        )
    return areas


def _spans(what: str, unit: str, total: int, step: int, cut: Any) -> list[tuple[int, int]]:
    cut = cut.tolist() if hasattr(cut, "tolist") else cut
    if isinstance(cut, numbers.Integral) and 0 < (count := int(cut)) <= MAX_SHARDS:
        if unit == "rows":  # As in TorchRec, 10 rows over 4 shards are 3, 3, 3 and 1, and a shard may be empty.
            edges = [min(total, -(-total // count) * index) for index in range(count + 1)]
        else:
            edges = [total // step * index // count * step for index in range(count + 1)]
    elif (
        isinstance(cut, list | tuple)
        and len(cut) <= MAX_SHARDS
        and all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in cut)
        and sum(cut) == total
    ):
        edges = list(itertools.accumulate(map(int, cut), initial=0))
    else:
        raise ExportError(
            f"Cut {what} into 1 to {MAX_SHARDS} shards, or give sizes that add up to its {total} {unit}. "
            f"{quoted(cut)} is neither."
        )
    return [(first, end - first) for first, end in itertools.pairwise(edges)]
