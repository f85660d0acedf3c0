"""Reads the source of a virtual table, which has an id for each row."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError

from ...bundle.encoding import RowType
from ...bundle.manifest import EvictionSpec
from ...bundle.virtual import records_of
from ...errors import ExportError, InvalidArgumentError, listed, quoted
from ...wire.inputs import as_array, as_integers
from .rows import FloatRows, RowSource, row_ranges

_MOST_SCORE = np.finfo(np.float32).max
_POLICIES = {
    "CountBased": "count",
    "TimestampBased": "timestamp",
    "CountTimestampMixed": "count_and_timestamp",
    "FeatureL2NormBased": "l2_norm",
    "FeatureScoreBased": "feature_score",
    "No": "none",
}
# This maps each field of EvictionSpec to TorchRec's names for it. The first name that is set counts.
_PARAMETERS = {
    "threshold": ("inference_eviction_feature_score_threshold", "inference_eviction_threshold", "eviction_threshold"),
    "decay_rate": ("decay_rate",),
    "ttl_minutes": ("inference_eviction_ttl_mins", "eviction_ttl_mins"),
    "keep_rows": ("max_inference_id_num_per_rank", "training_id_keep_count"),
    "trigger_rows": ("training_id_eviction_trigger_count",),
}
_DEFAULTS: dict[str, dict[str, float]] = {
    "count": {"threshold": 15, "decay_rate": 0.99},
    "timestamp": {"ttl_minutes": 1440},
    "count_and_timestamp": {"threshold": 15, "decay_rate": 0.99, "ttl_minutes": 1440},
    "l2_norm": {},
    "feature_score": {"decay_rate": 0.99},
}
_FIELDS = {
    "count": ("threshold", "decay_rate"),
    "timestamp": ("ttl_minutes", "keep_rows"),
    "count_and_timestamp": ("threshold", "decay_rate", "ttl_minutes"),
    "l2_norm": ("threshold",),
    "feature_score": ("threshold", "decay_rate", "ttl_minutes", "keep_rows"),
}


class KeyedRows:
    """`ids`, `timestamps` and `scores` are arrays or handles, with one item for each row."""

    def __init__(
        self, table: str, weights: Any, ids: Any, timestamps: Any = None, scores: Any = None, eviction: Any = None
    ) -> None:
        self._table, self._now = table, int(time.time())
        self._weights: RowSource = FloatRows(table, weights)
        self.rows, self.dim, self.fixed_dtype = self._weights.rows, self._weights.dim, self._weights.fixed_dtype
        if isinstance(ids, list | tuple):
            ids = self._as_ids(ids)
        self._ids, self._times, self._scores = (
            self._column(*named) for named in ((ids, "ids"), (timestamps, "timestamps"), (scores, "scores"))
        )
        self.has_times = timestamps is not None
        self.eviction = eviction_spec(table, eviction)

    def read(self, first: int, count: int, dtype: RowType) -> np.ndarray:
        return self._weights.read(first, count, dtype)

    def take(self, rows: np.ndarray, dtype: RowType) -> np.ndarray:
        return self._weights.take(rows, dtype)

    def records(self, first: int, count: int, dtype: RowType) -> np.ndarray:
        """Returns the rows as stored records.

        A missing timestamp becomes the time of the export, and a missing score 1.
        """
        times = self._now if self._times is None else _part(self._times, first, count)
        scores = 1.0 if self._scores is None else _part(self._scores, first, count)
        if np.asarray(times).dtype.kind == "M":
            times = np.asarray(times).astype("datetime64[s]").astype(np.int64)
        are_numbers = all(np.asarray(column).dtype.kind in "fiu" for column in (times, scores))
        if not (are_numbers and np.all((times >= 0) & (times < 2**32) & (scores >= 0) & (scores <= _MOST_SCORE))):
            raise ExportError(
                f"Table {quoted(self._table)} needs timestamps in seconds since 1970, and finite scores from 0."
            )
        ids = self._as_ids(_part(self._ids, first, count))
        return records_of(self.read(first, count, dtype), ids, np.where(times, times, self._now), scores)

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        """Returns the row of each of the sorted, distinct `ids`, or -1 if it has none.

        This reads all the table's ids.
        """
        rows, times_found = np.full(len(ids), -1), np.zeros(len(ids), np.int64)
        for first, count in row_ranges(0, self.rows if len(ids) else 0, 1):
            stored = self._as_ids(_part(self._ids, first, count))
            places = ids.searchsorted(stored)
            found = np.flatnonzero(ids.take(places, mode="clip") == stored)
            rows[places[found]] = first + found
            np.add.at(times_found, places[found], 1)
        if len(twice := ids[times_found > 1]):
            raise repeated_id(self._table, twice[0])
        return rows

    def _as_ids(self, ids: Any) -> np.ndarray:
        try:
            return as_integers(ids, f"The ids of table {quoted(self._table)}").astype(np.int64, copy=False)
        except InvalidArgumentError as error:
            raise ExportError(str(error)) from None

    def _column(self, given: Any, what: str) -> Any:
        column = given if given is None or hasattr(given, "narrow") else np.asanyarray(given)
        if column is not None and tuple(column.shape) not in ((self.rows,), (self.rows, 1)):
            raise ExportError(
                f"Table {quoted(self._table)} has {self.rows} rows, but {what} of the shape {list(column.shape)}. "
                "Give one for each row."
            )
        return column


def repeated_id(table: str, row_id: int) -> ExportError:
    return ExportError(f"Table {quoted(table)} has the id {row_id} more than once. Keep one row for each id.")


def _part(column: Any, first: int, count: int) -> np.ndarray:
    part = column.narrow(0, first, count) if hasattr(column, "narrow") else column[first : first + count]
    return as_array(part, "A column").reshape(-1)


def eviction_spec(table: str, policy: Any) -> EvictionSpec | None:
    """Converts one of TorchRec's policy objects, or a dict with a `kind` and the same parameters."""
    if policy is None:
        return None
    what = f"The eviction policy of table {quoted(table)}"
    if isinstance(policy, Mapping):
        given, kind = dict(policy), str(policy.get("kind")).strip().lower()
        known = {"kind", "enable_eviction", *(name for names in _PARAMETERS.values() for name in names)}
        if unknown := given.keys() - known:
            raise ExportError(
                f"{what} has the key(s) {listed(sorted(unknown, key=str))}. It takes {listed(sorted(known))}."
            )
    else:
        names = [base.__name__.removesuffix("EvictionPolicy") for base in type(policy).__mro__]
        given, kind = getattr(policy, "__dict__", {}), next((_POLICIES[n] for n in names if n in _POLICIES), "")
    if kind not in _POLICIES.values():
        raise ExportError(
            f"{what} must be one of TorchRec's, or a dict whose 'kind' is one of {listed(_POLICIES.values())}."
        )
    if kind == "none" or not given.get("enable_eviction", True):
        return None
    fields = dict(_DEFAULTS[kind])
    for field, parameters in _PARAMETERS.items():
        if values := [given[name] for name in parameters if given.get(name) is not None]:
            fields[field] = values[-1] if field == "keep_rows" and not values[0] else values[0]
            if isinstance(policy, Mapping) and field not in (*_FIELDS[kind], "trigger_rows"):
                unused = [name for name in parameters if given.get(name) is not None]
                raise ExportError(f"{what} is {quoted(kind)}, which ignores {listed(unused)}. Choose another kind.")
    try:
        return EvictionSpec.model_validate(fields | {"kind": kind}, strict=False)
    except ValidationError as error:
        first = error.errors()[0]
        raise ExportError(f"{what} has a bad {_PARAMETERS[str(first['loc'][0])][-1]}: {first['msg']}.") from None
