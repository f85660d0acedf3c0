"""Turns the arguments of a call of the model into a request's inputs, without torch.

Each array is sent under its path in the call, such as `(0.user` for the key "user" of the first positional argument,
or `(batch.user` if that argument was given by keyword. The server knows which of the model's inputs each path is.
An argument that is None is sent as `(0=None`, because leaving it out would mean its parameter's default.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .inputs import Inputs, gather_inputs

CALL_PREFIX, NONE_SUFFIX = "(", "=None"
Path = tuple[str, ...]
_DEEPEST = 8


def inputs_of_call(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Inputs:
    dense: dict[str, Any] = {}
    sparse = []
    for parameter, argument in (*enumerate(args), *kwargs.items()):
        if argument is None:
            dense[f"{CALL_PREFIX}{parameter}{NONE_SUFFIX}"] = False
        for path, leaf in _leaves(argument, (str(parameter),)):
            if hasattr(leaf, "variable_stride_per_key"):
                sparse.append(leaf)
            else:
                dense[CALL_PREFIX + ".".join(path)] = text_as_array(leaf) if isinstance(leaf, str) else leaf
    return gather_inputs(dense, sparse, None)


def text_as_array(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(errors="replace"), np.uint8)


def _leaves(item: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Arrays, scalars and KeyedJaggedTensors, by the same paths that export gives them."""
    if isinstance(item, Mapping):
        for key, child in item.items():
            yield from _leaves(child, (*path, str(key)))
    elif hasattr(item, "__array__") or hasattr(item, "variable_stride_per_key") or _is_plain_data(item):
        yield path, item
    elif isinstance(item, list | tuple):
        for key, child in zip(getattr(item, "_fields", map(str, range(len(item)))), item, strict=True):
            yield from _leaves(child, (*path, key))
    elif not callable(item) and len(path) <= _DEEPEST:
        for name in (*getattr(item, "__dict__", ()), *getattr(item, "__slots__", ())):
            is_wrapped = name.startswith("_") and len(path) > 1
            yield from _leaves(getattr(item, name), path if is_wrapped else (*path, name.lstrip("_")))


def _is_plain_data(item: Any) -> bool:
    """A scalar, or a list of numbers, which stands for an array."""
    if type(item) is list:
        return bool(item) and not isinstance(item[0], str) and _is_plain_data(item[0])
    return isinstance(item, int | float | str)
