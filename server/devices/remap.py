"""From the ids of a request to the rows of a table, for tables where the two differ."""

from typing import Protocol

import numpy as np

from ..bundle.manifest import RemapSpec


class Remap(Protocol):
    id_limit: int | None  # None when every 64-bit id is valid.

    def rows_of(self, ids: np.ndarray) -> np.ndarray: ...


class DirectRemap:
    def __init__(self, rows: np.ndarray) -> None:
        self._rows = rows
        self.id_limit: int | None = len(rows)

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        known = (ids >= 0) & (ids < len(self._rows))
        return np.where(known, self._rows.take(ids, mode="clip"), np.int64(-1))


class SortedRemap:
    id_limit: int | None = None

    def __init__(self, ids: np.ndarray, rows: np.ndarray, default_row: int) -> None:
        self._ids, self._rows, self._default_row = ids, rows, np.int64(default_row)

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self._ids, ids)
        known = self._ids.take(places, mode="clip") == ids
        return np.where(known, self._rows.take(places, mode="clip"), self._default_row)


def make_remap(spec: RemapSpec, tensors: dict[str, np.ndarray]) -> Remap:
    rows = tensors[f"{spec.key}.rows"]
    if spec.kind == "direct":
        return DirectRemap(rows)
    return SortedRemap(tensors[f"{spec.key}.ids"], rows, spec.default_row)
