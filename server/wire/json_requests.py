"""Requests in JSON that a person can type, and their answers:

    {"dense": [[0.1, 0.2], [0.3, 0.4]], "sparse": {"user": [7, 9], "history": [[1, 2, 3], []]}}

docs/http.md describes the form.
"""

import itertools
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import numpy as np

from ..errors import InvalidArgumentError, quoted
from ..result import Result
from .inputs import LONE_DENSE_NAME, Inputs, gather_inputs
from .json_values import check_fields, expect, field, flattened, floats, integers, is_integer, to_json
from .outputs import output_names
from .ranking import CANDIDATES, UNKNOWN, Ranking, gather_ranking

_OF_ANY_REQUEST = ("sparse", "outputs", "version", "min_update_sequence", "split_key")
FIELDS = {
    "predict": ("dense", *_OF_ANY_REQUEST, "shared"),
    "rank": ("dense", *_OF_ANY_REQUEST, "candidates", "top_k", "by", "unknown"),
    "lookup": (*_OF_ANY_REQUEST, "shared"),
}


class IdForm(NamedTuple):
    """How a request has written its candidates. The answer writes them in the same way."""

    dtype: Literal["int64", "uint64"]
    is_text: bool


class JsonRequest(NamedTuple):
    inputs: Inputs | Ranking
    version: int  # Zero for the serving version.
    split_key: str
    outputs: tuple[str, ...]  # Empty for all.
    min_update_sequence: int
    id_form: IdForm | None = None


def read_request(method: str, document: dict[str, Any]) -> JsonRequest:
    """`method` is a key of `FIELDS`."""
    try:
        check_fields(document, FIELDS[method], "The request")
    except InvalidArgumentError as error:
        if document.keys() & {"dense", "sparse"}:
            raise
        raise InvalidArgumentError(
            f"{error} A model's tensors go under `dense` and its features under `sparse`, as in the request "
            "that `coldrow predict --sample` prints."
        ) from None
    shared = frozenset(expect(name, str, "A name in `shared`") for name in field(document, "shared", list, []))
    if not 0 <= (version := field(document, "version", int, 0)) < 2**63:
        raise InvalidArgumentError("Versions count from 1.")
    key = document.get("split_key")
    key = str(key) if type(key) is int else field(document, "split_key", str, "")
    if not 0 <= (least := field(document, "min_update_sequence", int, 0)) < 2**63:
        raise InvalidArgumentError("`min_update_sequence` is the sequence of an update, which counts from 1.")
    outputs = output_names(field(document, "outputs", list, None))
    dense, sparse = document.get("dense"), field(document, "sparse", dict, {})
    if method != "rank":
        return JsonRequest(read_inputs(dense, sparse, shared), version, key, outputs, least)
    given = expect(document.get("candidates"), list, "The field 'candidates'")
    ids, top_k = integers(given, "The candidates"), field(document, "top_k", int, None)
    by, unknown = field(document, "by", str, None), field(document, "unknown", str, "error")
    ranking = gather_ranking(read_inputs(dense, sparse, frozenset(sparse)), ids, top_k, by, unknown)
    id_form = IdForm("uint64" if ids.dtype == np.uint64 else "int64", str in set(map(type, given)))
    return JsonRequest(ranking, version, key, outputs, least, id_form)


def read_inputs(dense: Any, sparse: dict[str, Any], shared: Collection[str]) -> Inputs:
    named = {} if dense is None else dense if type(dense) is dict else {LONE_DENSE_NAME: dense}
    arrays = {name: _dense_array(value, name) for name, value in named.items()}
    features = {name: _feature(value, name in shared, f"feature {quoted(name)}") for name, value in sparse.items()}
    return gather_inputs(arrays, features, shared)


def write_request(inputs: Inputs, **fields: Any) -> str:
    """The text that `read_request` turns into these inputs again, with a line for each so that it is easy to edit."""
    sparse: dict[str, Any] = {}
    for names, values, lengths, weights, _ in inputs.groups:
        ends, count = lengths.cumsum()[:-1], len(lengths) // len(names)
        ids, by_bag = np.split(values, ends), None if weights is None else np.split(weights, ends)
        for number, name in enumerate(names):
            span = slice(number * count, (number + 1) * count)
            sparse[name] = ids[span] if by_bag is None else {"ids": ids[span], "weights": by_bag[span]}
    lines = []
    for key, members in (("dense", inputs.dense), ("sparse", sparse)):
        if members:
            inner = ",\n".join(f"    {to_json(name).decode()}: {to_json(v).decode()}" for name, v in members.items())
            lines.append(f'  "{key}": {{\n{inner}\n  }}')
    lines += [f'  "{key}": {to_json(value).decode()}' for key, value in fields.items()]
    return "{\n" + ",\n".join(lines) + "\n}"


def write_answer(model: str, answer: Result, id_form: IdForm | None = None) -> bytes:
    outputs: dict[str, Any] = dict(answer)
    for name in (CANDIDATES, UNKNOWN):
        if id_form and name in answer:
            ids = answer[name].view(id_form.dtype)
            outputs[name] = list(map(str, ids.tolist())) if id_form.is_text else ids
    return to_json(
        {"model": model, "version": answer.version, "update_sequence": answer.update_sequence, "outputs": outputs}
    )


def _dense_array(value: Any, name: str) -> np.ndarray:
    """Integers stay integers, as a dense input may hold ids."""
    what = f"The dense input {quoted(name)}"
    items, shape = flattened(value, what)
    kinds, values = set(map(type, items)), f"The values of the dense input {quoted(name)}"
    if items and kinds <= {int, str} and (str not in kinds or all(map(is_integer, items))):
        return integers(items, values).reshape(shape)
    array = floats(items, values)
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
