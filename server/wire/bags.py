"""`coldrow.bags` turns a list of bags into the flat arrays that a request takes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..errors import InvalidArgumentError
from .inputs import as_integers, as_weights


def bags(ids: Iterable[Any], weights: Iterable[Any] | None = None) -> tuple[np.ndarray, ...]:
    """Returns `(values, lengths)` for a list with one bag of ids for each sample, such as `[[5, 6], [], [1]]`.

    With `weights`, which has a list of numbers for each bag, it returns `(values, lengths, weights)`.
    """
    by_bag = [as_integers(bag, f"The ids of bag {place}") for place, bag in enumerate(_each_bag(ids, "ids"))]
    values = np.concatenate([np.empty(0, np.int64), *by_bag])
    lengths = np.array([len(bag) for bag in by_bag], np.int64)
    if weights is None:
        return values, lengths
    weights_by_bag = [
        as_weights(bag, f"The weights of bag {place}") for place, bag in enumerate(_each_bag(weights, "weights"))
    ]
    if len(weights_by_bag) != len(by_bag):
        raise InvalidArgumentError(f"There are {len(by_bag)} bag(s) of ids, but {len(weights_by_bag)} of weights.")
    for place, (length, bag) in enumerate(zip(lengths, weights_by_bag, strict=True)):
        if len(bag) != length:
            raise InvalidArgumentError(f"Bag {place} has {length} id(s) but {len(bag)} weight(s).")
    return values, lengths, np.concatenate([np.empty(0, np.float32), *weights_by_bag])


def _each_bag(given: Any, what: str) -> list[Any]:
    try:
        each = list(given)
        for bag in each:
            len(bag)
    except TypeError:
        raise InvalidArgumentError(
            f"coldrow.bags takes a list of {what} for each sample, as in [[5, 6], [], [1]]."
        ) from None
    return each
