"""`coldrow.Catalog`: the items that a model ranks, as the user gives them. It needs no torch."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import InvalidArgumentError, listed, quoted
from .inputs import LONE_DENSE_NAME, as_array, as_integers, as_weights, gather_inputs

if TYPE_CHECKING:
    from ..system.parquet_files import Paths

CATALOG_TABLE = "@catalog"  # A bundle keeps its records in tables whose names start with this.
_VALUES_AT_ONCE = 1 << 20
MOST_ITEMS_AT_ONCE = 1 << 11


class Column(NamedTuple):
    """One feature or dense input of some items. Their values lie end to end."""

    values: np.ndarray
    lengths: np.ndarray
    weights: np.ndarray | None = None

    @staticmethod
    def joined(parts: list["Column"]) -> "Column":
        values, lengths, weights = zip(*parts, strict=True)
        all_weights = None if weights[0] is None else np.concatenate(weights)
        return Column(
            np.concatenate([part for part in values if len(part)] or values), np.concatenate(lengths), all_weights
        )

    def of_items(self, chosen: np.ndarray) -> "Column":
        terms = chosen.repeat(self.lengths)
        return Column(self.values[terms], self.lengths[chosen], None if self.weights is None else self.weights[terms])


class Items(NamedTuple):
    ids: np.ndarray
    columns: dict[str, Column]
    # The columns are those of a file. Letter case is then ignored, and so are columns that the model does not take.
    is_table: bool = False
    # By dense input, the columns that these values are meant for, if that is known. Empty means the whole input.
    meant_for: Mapping[str, list[int]] = {}


class Catalog:
    """Items by id, with the features and dense inputs of a model that belong to the item.

    `sparse` and `dense` are as in `predict`, with one sample for each id. `columns` names the dense inputs of which
    the items give only some columns, and says which those are.
    """

    is_table = False

    def __init__(
        self, ids: Any, sparse: Any = None, dense: Any = None, columns: Mapping[str, Iterable[int]] | None = None
    ) -> None:
        self._ids = as_integers(ids, "The catalog's ids")
        self.columns = checked_columns(columns)
        self._bags = _bags_by_feature(sparse)
        given = dense if isinstance(dense, Mapping) else {} if dense is None else {LONE_DENSE_NAME: dense}
        self._dense = {name: as_array(array, f"The catalog's {quoted(name)}") for name, array in given.items()}
        for name, array in self._dense.items():
            if not isinstance(name, str) or name in self._bags or array.dtype.kind not in "fiub":
                raise InvalidArgumentError(
                    f"The catalog's {quoted(name)} must hold numbers, and have a name of its own."
                )
        counts = {name: len(bags.lengths) for name, bags in self._bags.items()}
        for name, count in (counts | {name: len(np.atleast_1d(a)) for name, a in self._dense.items()}).items():
            if count != len(self):
                raise InvalidArgumentError(
                    f"The catalog has {len(self)} ids, but {count} bags or rows of {quoted(name)}. "
                    "Give one for each id."
                )
        self.names = [*self._bags, *self._dense]
        self._item_shapes = {name: array.shape[1:] for name, array in self._dense.items()}

    @staticmethod
    def from_parquet(
        path: "Paths", id_column: str = "item_id", columns: Mapping[str, Iterable[int]] | None = None
    ) -> "Catalog":
        """Reads a file, a folder or a list of them, a batch at a time, whenever the catalog is used.

        A column that is named as a feature or a dense input of the model belongs to the items. Others are ignored.
        """
        from ..system.parquet_catalog import ParquetItems

        return _ParquetCatalog(ParquetItems(path, id_column), checked_columns(columns))

    def __len__(self) -> int:
        return len(self._ids)

    def chunks(self, names: Collection[str] | None = None) -> Iterator[Items]:
        """Yields the items a few megabytes at a time, with the columns `names`, or with all."""
        names = self.names if names is None else names
        bags = {name: column for name, column in self._bags.items() if name in names}
        dense = {name: array for name, array in self._dense.items() if name in names}
        values = sum(len(column.values) for column in bags.values()) + sum(array.size for array in dense.values())
        step = min(MOST_ITEMS_AT_ONCE, 1 + _VALUES_AT_ONCE * len(self) // (1 + values))
        done = dict.fromkeys(bags, 0)
        for first in range(0, len(self), step):
            ids, columns = self._ids[first : first + step].astype(np.int64), {}
            for name, (all_values, all_lengths, weights) in bags.items():
                lengths = all_lengths[first : first + step].astype(np.int64)
                span = slice(done[name], done[name] + int(lengths.sum()))
                columns[name] = Column(all_values[span], lengths, None if weights is None else weights[span])
                done[name] = span.stop
            for name, array in dense.items():
                lengths = np.full(len(ids), math.prod(array.shape[1:]))
                columns[name] = Column(array[first : first + step].reshape(-1), lengths)
            yield Items(ids, columns)


class _ParquetCatalog(Catalog):
    is_table = True

    def __init__(self, files: Any, columns: dict[str, list[int]]) -> None:
        self._files, self.columns, self.names = files, columns, files.names
        self._item_shapes = {}

    def __len__(self) -> int:
        return self._files.rows

    def chunks(self, names: Collection[str] | None = None) -> Iterator[Items]:
        for ids, columns in self._files.batches(names, MOST_ITEMS_AT_ONCE, _VALUES_AT_ONCE):
            ids = as_integers(ids, "The catalog's ids").astype(np.int64)
            yield Items(ids, {name: Column(*column) for name, column in columns.items()}, is_table=True)


def item_shape(catalog: Catalog, name: str) -> tuple[int, ...]:
    """The shape of one item's values as they were given. It is empty for bags, and for the columns of a file."""
    return catalog._item_shapes.get(name, ())


def checked_columns(columns: Any) -> dict[str, list[int]]:
    if not isinstance(columns, Mapping | None):
        raise InvalidArgumentError("`columns` is {dense input: [the numbers of the items' columns]}.")
    checked = {}
    for name, given in (columns or {}).items():
        what = f"The columns of {quoted(name)}"
        checked[name] = numbers = as_integers(list(given) if isinstance(given, Iterable) else given, what).tolist()
        if not numbers or len(set(numbers)) < len(numbers):
            raise InvalidArgumentError(f"{what} must be one or more different numbers, not {quoted(numbers)}.")
    return checked


def _bags_by_feature(sparse: Any) -> dict[str, Column]:
    """A mapping's arrays are not copied, as they may be memory maps that are larger than memory."""
    if not isinstance(sparse, Mapping):
        sparse, groups = {}, gather_inputs(None, sparse, None).groups
        for group in groups:
            by_feature = group.lengths.reshape(len(group.names), -1)
            spans = itertools.starmap(slice, itertools.pairwise([0, *by_feature.sum(axis=1).cumsum()]))
            for name, of_feature, span in zip(group.names, by_feature, spans, strict=True):
                sparse[name] = (group.values[span], of_feature, None if group.weights is None else group.weights[span])
    bags = {}
    for name, given in sparse.items():
        if hasattr(given, "weights_or_none"):
            given = (given.values(), given.lengths(), given.weights_or_none())
        if not (isinstance(name, str) and isinstance(given, tuple | list) and len(given) in (2, 3)):
            raise InvalidArgumentError(
                f"The catalog's feature {quoted(name)} must be (values, lengths) or (values, lengths, weights). "
                "For a list of bags, use coldrow.bags."
            )
        values, lengths, weights = (*given, None)[:3]
        bags[name] = Column(
            as_integers(values, f"The ids of feature {quoted(name)}"),
            as_integers(lengths, f"The lengths of feature {quoted(name)}"),
            None if weights is None else as_weights(weights, f"The weights of feature {quoted(name)}"),
        )
        check_lengths(name, bags[name])
    return bags


def check_lengths(name: str, column: Column) -> None:
    values, lengths, weights = column
    if not 0 <= lengths.min(initial=0) <= lengths.max(initial=0) <= len(values) or lengths.sum() != len(values):
        raise InvalidArgumentError(
            f"The lengths of {quoted(name)} must be from 0 and add up to its {len(values)} values."
        )
    if weights is not None and len(weights) != len(values):
        raise InvalidArgumentError(f"{quoted(name)} has {len(values)} ids but {len(weights)} weights.")


def column_for(name: str, given: Collection[str], is_table: bool) -> str | None:
    """Which of the `given` columns holds the model's feature or input `name`."""
    if name in given or not is_table:
        return name if name in given else None
    found = [column for column in given if column.strip().lower() == name.lower()]
    if len(found) > 1:
        raise InvalidArgumentError(f"The columns {listed(found)} could each be {quoted(name)}. Rename one.")
    return found[0] if found else None


def weights_names(feature: str) -> tuple[str, str]:
    """The names that a table's column with the weights of a feature may have. The first goes before the second."""
    return f"{feature}.weights", f"{feature}_weights"


def weights_column(feature: str, given: Collection[str]) -> str | None:
    """Which of a table's columns holds the weights of a feature."""
    return next(filter(None, (column_for(name, given, True) for name in weights_names(feature))), None)
