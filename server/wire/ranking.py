"""The arguments of `rank`, without torch."""

import numbers
from typing import Any, Literal, NamedTuple

import numpy as np

from ..errors import InvalidArgumentError, ResourceExhaustedError, quoted
from .inputs import Inputs, as_integers

MOST_CANDIDATES = 10_000
CANDIDATES, UNKNOWN = "candidates", "unknown_candidates"  # These stand beside the model's outputs in a result.
NO_CATALOG = "This version has no catalog of items. Export the model with catalog=, or send features to predict."
Unknown = Literal["error", "skip"]


class Ranking(NamedTuple):
    user: Inputs  # One sample of each input that the items do not give.
    candidates: np.ndarray
    top_k: int | None
    by: str | None
    skips_unknown: bool


def gather_ranking(user: Inputs, candidates: Any, top_k: Any = None, by: Any = None, unknown: Any = "error") -> Ranking:
    if candidates is None:
        raise InvalidArgumentError("Give `candidates`, the ids of the items to rank.")
    ids = as_integers(candidates, "The candidates")
    if len(ids) > MOST_CANDIDATES:
        raise ResourceExhaustedError(
            f"The request has {len(ids)} candidates, and the limit is {MOST_CANDIDATES}. Split it."
        )
    if top_k is not None and (isinstance(top_k, bool) or not isinstance(top_k, numbers.Integral) or int(top_k) < 1):
        raise InvalidArgumentError(
            f"`top_k` is a whole number from 1, or None for all candidates, not {quoted(top_k)}."
        )
    if not isinstance(by, str | None):
        raise InvalidArgumentError(f"`by` is the name of one of the model's outputs, not {quoted(by)}.")
    if not (isinstance(unknown, str) and unknown in ("error", "skip")):
        raise InvalidArgumentError(f"`unknown` is 'error' or 'skip', not {quoted(unknown)}.")
    top_k = None if top_k is None else min(int(top_k), MOST_CANDIDATES)
    return Ranking(user, ids.astype(np.int64, copy=False), top_k, by or None, unknown == "skip")
