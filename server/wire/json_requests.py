"""Requests in JSON that a person can type, and their answers:

    {"dense": [[0.1, 0.2], [0.3, 0.4]], "sparse": {"user": [7, 9], "history": [[1, 2, 3], []]}}

docs/http.md describes the form.
"""

import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ..errors import InvalidArgumentError, quoted
from ..result import Result
from .inputs import LONE_DENSE_NAME, Inputs, gather_inputs
from .json_values import check_fields, expect, field, flattened, floats, integers, to_json

_OF_ANY_REQUEST = ("sparse", "version", "split_key")
FIELDS = {
    "predict": ("dense", *_OF_ANY_REQUEST, "shared"),
    "lookup": (*_OF_ANY_REQUEST, "shared"),
}


class JsonRequest(NamedTuple):
    inputs: Inputs
    version: int  # Zero for the serving version.
    split_key: str


def read_request(method: str, document: dict[str, Any]) -> JsonRequest:
    """`method` is a key of `FIELDS`."""
    check_fields(document, FIELDS[method], "The request")
    shared = frozenset(expect(name, str, "A name in `shared`") for name in field(document, "shared", list, []))
    if not 0 <= (version := field(document, "version", int, 0)) < 2**63:
        raise InvalidArgumentError("Versions count from 1.")
    key = document.get("split_key")
    key = str(key) if type(key) is int else field(document, "split_key", str, "")
    return JsonRequest(read_inputs(document.get("dense"), field(document, "sparse", dict, {}), shared), version, key)


def read_inputs(dense: Any, sparse: dict[str, Any], shared: Collection[str]) -> Inputs:
    named = {} if dense is None else dense if type(dense) is dict else {LONE_DENSE_NAME: dense}
    arrays = {name: _dense_array(value, f"The dense input {quoted(name)}") for name, value in named.items()}
    features = {name: _feature(value, name in shared, f"feature {quoted(name)}") for name, value in sparse.items()}
    return gather_inputs(arrays, features, shared)


def write_answer(model: str, answer: Result) -> bytes:
    return to_json(
        {"model": model, "version": answer.version, "update_sequence": answer.update_sequence, "outputs": dict(answer)}
    )


def _dense_array(value: Any, what: str) -> np.ndarray:
    """Integers stay integers, as a dense input may hold ids."""
    items, shape = flattened(value, what)
    kinds = set(map(type, items))
    if items and not kinds & {float, bool}:
        return integers(items, f"{what}'s values").reshape(shape)
    array = floats(items, f"{what}'s values")
    if int in kinds and np.abs(array).max() >= 2**53 and array.tolist() != items:
        raise InvalidArgumentError(f"{what} has floats beside integers that a float would round. Send one kind.")
    return array.reshape(shape)


def _feature(value: Any, is_shared: bool, what: str) -> tuple[np.ndarray, ...]:
    if type(value) is not dict:
        value = {"ids": value}
    check_fields(value, ("values", "lengths", "weights") if "values" in value else ("ids", "weights"), f"The {what}")
    weights = value.get("weights")
    if "values" in value:
        ids = expect(value["values"], list, f"The `values` of {what}")
        lengths = expect(value.get("lengths"), list, f"The `lengths` of {what}")
        weights = weights if weights is None else expect(weights, list, f"The `weights` of {what}")
    else:
        ids, lengths = _bags(value.get("ids"), is_shared)
        if weights is not None:
            weights, weight_lengths = _bags(weights, is_shared)
            if weight_lengths != lengths:
                raise InvalidArgumentError(f"The `weights` of {what} must be nested as its `ids` are.")
    arrays = integers(ids, f"The ids of {what}"), integers(lengths, f"The lengths of {what}")
    return arrays if weights is None else (*arrays, floats(weights, f"The weights of {what}"))


def _bags(value: Any, is_shared: bool) -> tuple[list[Any], list[int]]:
    """A list has a bag for each sample, and a bag of one id needs no brackets. A shared feature's list is its bag."""
    if type(value) is not list:
        return [value], [1]
    if list not in set(map(type, value)):
        return value, [len(value)] if is_shared else [1] * len(value)
    bags = [bag if type(bag) is list else (bag,) for bag in value]
    return list(itertools.chain.from_iterable(bags)), list(map(len, bags))
