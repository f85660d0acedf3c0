"""Orders rows so that those which share bags share pages, by cutting the set in two again and again.

Each cut starts from scores that have been averaged over bags, which keeps tight groups on one side. It then moves
rows to the side where more of their bags' rows are, as in recursive graph bisection (Dhulipala et al., KDD 2016).
"""

import numpy as np

_SMOOTHINGS = 8
_REFINEMENTS = 8
_MOVING_SHARE = 0.6  # If all rows moved at once, two that attract each other would change places.


def page_order(rows: np.ndarray, bags: np.ndarray, rows_a_page: int) -> np.ndarray:
    """Returns the distinct `rows` in their new order. `bags[i]` is the bag in which `rows[i]` was looked up."""
    distinct, vertices = np.unique(rows, return_inverse=True)
    count, random = len(distinct), np.random.default_rng(0)
    bags, vertices = np.divmod(np.unique(np.unique(bags, return_inverse=True)[1] * count + vertices), max(1, count))
    order, scores = np.arange(count), random.standard_normal(count)
    starts, sizes = np.array([0]), np.array([count])
    while sizes.max() > rows_a_page:
        parts = np.empty(count, np.int64)
        parts[order] = np.repeat(np.arange(len(sizes)), sizes)
        # A bag that has been cut counts as one in each part, and one with a single row there tells nothing.
        _, bags, bag_sizes = np.unique(bags * len(sizes) + parts[vertices], return_inverse=True, return_counts=True)
        informative = bag_sizes[bags] > 1
        bags, vertices = bags[informative], vertices[informative]
        left_sizes = np.minimum(sizes, -(-sizes // (2 * rows_a_page)) * rows_a_page)
        cut = _Cut(vertices, bags, parts, starts + left_sizes, random)
        scores = cut.smoothed(scores)
        order = cut.refined(scores)
        halves = np.column_stack([left_sizes, sizes - left_sizes]).ravel()
        sizes = halves[halves > 0]
        starts = sizes.cumsum() - sizes
    return distinct[order]


class _Cut:
    """Bisects all parts at once. In the order that it returns, each part's right side starts at its `middle`."""

    def __init__(
        self,
        vertices: np.ndarray,
        bags: np.ndarray,
        parts: np.ndarray,
        middles: np.ndarray,
        random: np.random.Generator,
    ) -> None:
        self._vertices, self._bags, self._parts, self._random = vertices, bags, parts, random
        self._middles, self._bag_sizes = np.sort(middles[parts]), np.bincount(bags)

    def smoothed(self, scores: np.ndarray) -> np.ndarray:
        degrees = self._by_vertex(np.ones(len(self._vertices)))
        for _ in range(_SMOOTHINGS):
            means = np.bincount(self._bags, scores[self._vertices]) / np.maximum(1, self._bag_sizes)
            scores = np.where(degrees > 0, self._by_vertex(means[self._bags]) / np.maximum(1, degrees), scores)
            scores = self._standardized(scores, degrees + 1e-3)
        return scores

    def refined(self, scores: np.ndarray) -> np.ndarray:
        order = self._sorted(scores)
        most = int(self._bag_sizes.max(initial=1))
        # What a bag gains by a row that joins this many of its others on one side.
        gains = np.diff(np.arange(most + 2) * np.log1p(np.arange(most + 2)))
        for _ in range(_REFINEMENTS):
            is_right = np.empty(len(order), bool)
            is_right[order] = np.arange(len(order)) >= self._middles
            entry_is_right = is_right[self._vertices]
            on_right = np.bincount(self._bags, entry_is_right).astype(np.int64)[self._bags] - entry_is_right
            pulls = self._by_vertex(gains[on_right] - gains[self._bag_sizes[self._bags] - 1 - on_right])
            stays = self._random.random(len(order)) > _MOVING_SHARE
            order = self._sorted(np.where(stays, np.where(is_right, 1e6, -1e6), pulls + 1e-3 * scores))
        return order

    def _by_vertex(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._vertices, values, len(self._parts))

    def _standardized(self, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
        totals = np.bincount(self._parts, weights)
        scores = scores - (np.bincount(self._parts, weights * scores) / totals)[self._parts]
        return scores / (np.sqrt(np.bincount(self._parts, weights * scores**2) / totals)[self._parts] + 1e-12)

    def _sorted(self, scores: np.ndarray) -> np.ndarray:
        return np.lexsort((scores, self._parts))
