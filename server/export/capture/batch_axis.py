"""Guesses which tensors of an example have a batch axis, so that export can make batches of other sizes.

A guess only shapes the made-up batches. The trace decides what requests may send (sizes.py).
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from .bag_calls import seen_boundaries
from .samples import TRACE_SAMPLES, Boundaries, Samples

_MOST_GUESSES = 8


def with_batch_axes(example: Samples, is_taken: Callable[[Samples], bool]) -> Samples:
    """`is_taken` tells whether the model runs on a batch. If it takes no other size, no input has a batch axis."""
    guessed = dataclasses.replace(example, boundaries=_boundaries(example.dense))
    seen = seen_boundaries(example, is_taken)
    example = _corrected(guessed, seen)
    if example.sparse:  # The features give the batch size.
        example = _with_size(example, example.size)
        counts = {len(bags.values): feature for feature, bags in reversed(example.sparse.items())}
        flat = {name: len(example.dense[name]) for name in example.unbatched if example.dense[name].ndim}
        return dataclasses.replace(example, by_id={name: counts[n] for name, n in flat.items() if n in counts})
    for start in (example, guessed) if seen else (guessed,):
        for _, guess in zip(range(_MOST_GUESSES), _guesses(start), strict=False):
            if is_taken(guess.tiled(TRACE_SAMPLES)):
                return guess
    return dataclasses.replace(example, size=1, unbatched=frozenset(example.dense), boundaries={})


def _corrected(example: Samples, seen: dict[str, Boundaries]) -> Samples:
    """Puts what the model was seen to do in place of the guesses about the same inputs."""
    dense, found = example.dense, {}
    flat = _flat_inputs(seen)
    for name, guess in example.boundaries.items():
        if name not in flat and guess.values not in flat | seen.keys():
            found[name] = guess
    for cut, bounds in seen.items():  # A model may take the lengths of its bags as well as their offsets.
        lengths = bounds.lengths(dense[cut], len(dense[bounds.values]))
        for name in example.boundaries:
            if name not in flat and np.array_equal(dense[name], lengths):
                found[name] = bounds._replace(kind="lengths")
    return dataclasses.replace(example, boundaries=found | seen)


def _flat_inputs(boundaries: dict[str, Boundaries]) -> set[str]:
    return {name for bounds in boundaries.values() for name in bounds.flat}


def _guesses(example: Samples) -> Iterator[Samples]:
    """The first size that most inputs have comes first. The values that offsets or lengths cut up count for less."""
    votes: Counter[int] = Counter()
    flat = {len(example.dense[bounds.values]) for bounds in example.boundaries.values()}
    seen_flat = _flat_inputs(example.boundaries)
    for name, array in example.dense.items():
        if array.ndim and len(array) and name not in seen_flat:
            has_end = name in example.boundaries and example.boundaries[name].kind == "edges"
            votes[len(array) - has_end] += 1 if len(array) in flat or len(array) == 1 else 3
            votes[len(array) - has_end] += 2 * (name in example.boundaries)
            votes[len(array)] += has_end
    return (_with_size(example, size) for size, _ in votes.most_common() if size)


def _with_size(example: Samples, size: int) -> Samples:
    unbatched = frozenset(name for name, array in example.dense.items() if array.shape[:1] != (size,))
    return dataclasses.replace(example, size=size, unbatched=unbatched | _flat_inputs(example.boundaries))


def _boundaries(dense: dict[str, np.ndarray]) -> dict[str, Boundaries]:
    """Finds the inputs that look like the offsets or the lengths of bags, whose values another input has."""
    found = {}
    for name, array in dense.items():
        if array.ndim != 1 or array.dtype.kind != "i" or not len(array) or array.min() < 0:
            continue
        others = sorted((other.ndim, len(other), key) for key, other in dense.items() if other.ndim and key != name)
        # Two lists, one of offsets and one of ids, go together item by item.
        others = [other for other in others if _place(name) and _place(other[2]) == _place(name)] or others
        rises = array[0] == 0 and bool((np.diff(array) >= 0).all())
        for _, count, values in others:
            if rises and len(array) > 1 and array[-1] == count:
                # Offsets look the same if the last bag is empty. A matrix with a row for each of them tells.
                rows = {len(other) for other in dense.values() if other.ndim > 1}
                found[name] = Boundaries("offsets" if rows == {len(array)} != {count} else "edges", values)
            elif array.sum() == count and not (rises and count != len(array) and array[-1] < count):
                found[name] = Boundaries("lengths", values)
            if name in found:
                break
        else:
            if longer := [values for ndim, count, values in others if rises and ndim == 1 and count > array[-1]]:
                # Of several inputs that would fit, one with another length than the offsets is more likely.
                found[name] = Boundaries("offsets", min(longer, key=lambda values: len(dense[values]) == len(array)))
    return found


def _place(name: str) -> list[str]:
    """Returns the number that ends the name of a list's item, if there is one."""
    return re.findall(r"\d+$", name)
