"""Bags of ids, and random ids for many tables at once, in memory that does not grow with their rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import InvalidArgumentError

MAX_EXPONENT = 10
_ODD_MULTIPLIERS = (np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9))


class Bags(NamedTuple):
    """A feature's int64 ids for some samples, end to end, and the number of ids in each sample."""

    values: np.ndarray
    lengths: np.ndarray


Block = dict[str, Bags]


@dataclass
class TraceCounts:
    """Counts the ids that were taken from a trace, and what was changed to make them fit the model."""

    ids: int = 0
    folded_ids: int = 0
    cut_bags: int = 0


class IdSampler:
    """Table `t` has `rows[t]` rows, and its k-th most popular is drawn in proportion to k ** -exponent.

    An exponent of 0 is uniform. Which rows are popular depends on `keys[t]` alone, so that
    processes and runs agree on the hot set while each draws requests of its own.
    """

    def __init__(self, rows: Sequence[int], exponent: float, keys: Sequence[int] | None = None) -> None:
        if not 0 <= exponent <= MAX_EXPONENT:
            raise InvalidArgumentError(f"The Zipf exponent is {exponent}. Give 0 (uniform) to {MAX_EXPONENT}.")
        self._exponent = exponent
        self._rows = np.array(rows, np.int64)
        self._keys = np.array(range(len(rows)) if keys is None else keys, np.uint64) * _ODD_MULTIPLIERS[1] + 1
        bits = np.array([max(1, (int(count) - 1).bit_length()) for count in rows], np.uint64)
        self._masks, self._shifts = (1 << bits) - 1, (bits + 1) // 2
        self._first_area = float(self._area(np.array(1.5))) - 1
        self._spans = self._area(self._rows + 0.5) - self._first_area
        self._sure_distance = 2 - float(self._point(self._area(np.array(2.5)) - 2.0**-exponent))

    def draw(self, tables: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One id for each table number in `tables`."""
        if not self._exponent:
            return rng.integers(self._rows[tables])
        return self.scatter(tables, self.ranks(tables, rng))

    def ranks(self, tables: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Zipf ranks from 0, by rejection-inversion (Hörmann and Derflinger, 1996), which is exact."""
        areas = self._first_area + rng.random(len(tables)) * self._spans[tables]
        points = self._point(areas)
        ranks = np.clip(np.rint(points), 1, self._rows[tables])
        unsure = np.flatnonzero(ranks - points > self._sure_distance)
        rejected = unsure[areas[unsure] < self._area(ranks[unsure] + 0.5) - ranks[unsure] ** -self._exponent]
        result = ranks.astype(np.int64) - 1
        if len(rejected):
            result[rejected] = self.ranks(tables[rejected], rng)
        return result

    def scatter(self, tables: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Permutes each table's rows: mixes within the next power of two until the value is a row again."""
        ids = self._mix(tables, ranks)
        outside = np.flatnonzero(ids >= self._rows[tables])
        while len(outside):
            their_tables = tables[outside]
            ids[outside] = mixed = self._mix(their_tables, ids[outside])
            outside = outside[mixed >= self._rows[their_tables]]
        return ids

    def _mix(self, tables: np.ndarray, values: np.ndarray) -> np.ndarray:
        masks, shifts = self._masks[tables], self._shifts[tables]
        mixed = values.astype(np.uint64) + self._keys[tables]
        for multiplier in _ODD_MULTIPLIERS:
            mixed *= multiplier
            mixed &= masks
            mixed ^= mixed >> shifts
        return mixed.view(np.int64)

    def _area(self, points: np.ndarray) -> np.ndarray:
        """The integral of x ** -exponent from 1."""
        power = 1 - self._exponent
        return np.expm1(power * np.log(points)) / power if power else np.log(points)

    def _point(self, areas: np.ndarray) -> np.ndarray:
        """The inverse of `_area`."""
        power = 1 - self._exponent
        return np.exp(np.log1p(np.maximum(power * areas, -1 + 1e-16)) / power if power else areas)


def fold_ids(ids: np.ndarray, rows: int) -> tuple[np.ndarray, int]:
    """Takes ids beyond a table, as unsigned numbers, modulo its rows, and counts them. The padding id −1 stays."""
    beyond = (ids >= rows) | (ids < -1)
    count = int(np.count_nonzero(beyond))
    return (np.where(beyond, (ids.view(np.uint64) % np.uint64(rows)).view(np.int64), ids) if count else ids), count
