"""Reads a request's inputs from Arrow tables, which have a row for each sample and a column for each input."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ..errors import InvalidArgumentError, listed, quoted, suggestion
from ..protos import coldrow_v1_pb2 as pb
from .catalog import column_for, weights_column, weights_names
from .inputs import LONE_DENSE_NAME, whole_numbers

Method = Literal["predict", "rank", "lookup"]
Chosen = Mapping[str, Sequence[str]]  # For some inputs, the columns that hold them instead of the one of their name.


def has_table(dense: Any, sparse: Any) -> bool:
    """It needs no pyarrow."""
    return hasattr(dense, "num_columns") or hasattr(sparse, "num_columns")


def read_tables(model: pb.ModelMetadata, method: Method, dense: Any, sparse: Any) -> tuple[Any, Any]:
    """Returns `dense` and `sparse` as arrays. If one of them is None, the other's table has its columns too."""
    of_dense, of_sparse = sparse if dense is None else dense, dense if sparse is None else sparse
    if method != "lookup" and has_table(of_dense, None):
        names, chosen = of_dense.column_names, {}
        if len(model.dense_inputs) == 1 and dense is not None and (of_sparse is not dense or not _sent(model)):
            name = model.dense_inputs[0].name
            if not (column_for(name, names, True) or column_for(LONE_DENSE_NAME, names, True)):
                chosen = {name: names}  # The table is the model's one matrix.
        dense = DenseColumns(model, method, names, chosen).read(of_dense)
    if has_table(None, of_sparse):
        sparse = FeatureColumns(model, method, of_sparse.column_names, {}).read(of_sparse)
    return dense, sparse


def input_names(model: pb.ModelMetadata) -> list[str]:
    """The names under which a table may have the model's inputs."""
    features = [feature.name for feature in _sent(model)]
    weights = [name for feature in _sent(model) if feature.weighted for name in weights_names(feature.name)]
    lone = [LONE_DENSE_NAME] * (len(model.dense_inputs) == 1)
    return list(dict.fromkeys([*(tensor.name for tensor in model.dense_inputs), *lone, *features, *weights]))


class FeatureColumns:
    """Finds the model's features among the columns `names`. A prediction needs all of them."""

    def __init__(self, model: pb.ModelMetadata, method: Method, names: Sequence[str], chosen: Chosen) -> None:
        self.by_feature: dict[str, list[str]] = {}  # The column of its ids, and that of its weights if it has any.
        for feature in model.features if method == "lookup" else _sent(model):
            if ids := _find(feature.name, names, chosen, is_needed=method == "predict"):
                weights = _find_weights(feature.name, names, chosen) if feature.weighted else []
                if len(ids) > 1 or len(weights) > 1:
                    raise InvalidArgumentError(f"Feature {quoted(feature.name)} takes one column, of lists.")
                self.by_feature[feature.name] = ids + weights
        if method == "lookup" and not self.by_feature:
            raise InvalidArgumentError(
                f"None of the columns {listed(names)} is named as a feature: {listed(f.name for f in model.features)}."
            )
        self.columns = [column for columns in self.by_feature.values() for column in columns]

    def read(self, table: Any) -> dict[str, tuple[np.ndarray, ...]]:
        features: dict[str, tuple[np.ndarray, ...]] = {}
        for name, (ids, *weights) in self.by_feature.items():
            values, lengths = _ragged(table, ids)
            features[name] = (whole_numbers(values), lengths)
            if weights:
                values, lengths = _ragged(table, weights[0])
                if not np.array_equal(lengths, features[name][1]):
                    raise InvalidArgumentError(f"The column {quoted(weights[0])} needs one weight for each row's id.")
                features[name] += (values,)
        return features


class DenseColumns:
    """Finds the model's dense inputs among the columns `names`. Offsets and lengths follow from the lists they cut."""

    def __init__(self, model: pb.ModelMetadata, method: Method, names: Sequence[str], chosen: Chosen) -> None:
        self._cuts = json.loads(model.recipe or "{}").get("cuts", [])
        self._inputs: dict[str, tuple[list[int], list[str]]] = {}  # Each one's declared shape, and its columns.
        derived, is_lone = {cut["input"] for cut in self._cuts}, len(model.dense_inputs) == 1
        for tensor in (tensor for tensor in model.dense_inputs if tensor.name not in derived):
            name, shape = tensor.name, list(tensor.declared_shape or tensor.shape)
            if is_lone and name not in chosen and (LONE_DENSE_NAME in chosen or not column_for(name, names, True)):
                name = LONE_DENSE_NAME if _find(LONE_DENSE_NAME, names, chosen, False) else name
            if not (columns := _find(name, names, chosen, is_needed=method == "predict")):
                continue
            if sum(size < -1 for size in shape) > 1 or (min(shape, default=0) < 0 and shape[0] >= 0):
                raise InvalidArgumentError(
                    f"A table's rows do not tell the shape of the input {quoted(name)}. Give the inputs as arrays."
                )
            if len(columns) > 1 and not (shape[:1] == [-1] and min(shape) == -1):
                raise InvalidArgumentError(f"The input {quoted(name)} takes one column, of lists.")
            self._inputs[tensor.name] = (shape, columns)
        self.columns = [column for _, columns in self._inputs.values() for column in columns]

    def read(self, table: Any) -> dict[str, np.ndarray]:
        arrays = {}
        for name, (shape, columns) in self._inputs.items():
            if shape and shape[0] < -1:
                values, lengths = _ragged(table, columns[0])
                if (lengths % (width := max(1, math.prod(shape[1:])))).any():
                    raise InvalidArgumentError(f"Each row of {quoted(columns[0])} needs a multiple of {width} values.")
                arrays[name] = values.reshape(len(values) // width, *shape[1:])
                arrays |= {c["input"]: _cut(c["kind"], lengths // width) for c in self._cuts if c["values"] == name}
            else:
                arrays[name] = _shaped(np.hstack([_matrix(table, column) for column in columns]), name, shape)
        return arrays

    def alike_rows(self, table: Any) -> list[np.ndarray]:
        """Groups the rows by the lengths of their lists, in the inputs that take one length for a whole request."""
        free = [columns[0] for shape, columns in self._inputs.values() if shape[:1] == [-1] and min(shape) < -1]
        if not free:
            return [np.arange(len(table))]
        lengths = np.stack([_ragged(table, column)[1] for column in free], axis=1)
        kinds = np.unique(lengths, axis=0, return_inverse=True)[1].ravel()
        return np.split(np.argsort(kinds, kind="stable"), np.bincount(kinds).cumsum()[:-1])


def _sent(model: pb.ModelMetadata) -> list[pb.ModelMetadata.Feature]:
    return [feature for feature in model.features if feature.required and not feature.computed]


def _find(name: str, names: Sequence[str], chosen: Chosen, is_needed: bool) -> list[str]:
    found = list(chosen.get(name) or filter(None, [column_for(name, names, True)]))
    if is_needed and not found:
        raise InvalidArgumentError(
            f"The model needs a column {quoted(name)}.{suggestion(name, names)} The columns are {listed(names)}."
        )
    if twice := [column for column in found if names.count(column) > 1]:
        raise InvalidArgumentError(f"Several columns are named {quoted(twice[0])}. Keep one.")
    return found


def _find_weights(feature: str, names: Sequence[str], chosen: Chosen) -> list[str]:
    named = [name for name in weights_names(feature) if name in chosen]
    return _find(
        named[0] if named else weights_column(feature, names) or weights_names(feature)[0], names, chosen, True
    )


def _ragged(table: Any, column: str) -> tuple[np.ndarray, np.ndarray]:
    from ..system.arrow_columns import ragged

    return ragged(table[column], f"The column {quoted(column)}")


def _matrix(table: Any, column: str) -> np.ndarray:
    values, lengths = _ragged(table, column)
    if table[column].null_count:
        raise InvalidArgumentError(f"The column {quoted(column)} has a null. Fill it as the model's training did.")
    if len(lengths) and lengths.min() != lengths.max():
        raise InvalidArgumentError(
            f"The column {quoted(column)} has lists of {lengths.min()} and of {lengths.max()} values, and the model "
            "takes one length for all samples. Pad them as the model's training did."
        )
    return values.reshape(len(lengths), lengths.max(initial=0))


def _shaped(matrix: np.ndarray, name: str, shape: list[int]) -> np.ndarray:
    """A matrix that does not fit the shape stays as it is, for the request's check to judge."""
    (rows, width), fixed = matrix.shape, math.prod(size for size in shape if size >= 0)
    if shape[:1] != [-1]:
        if not rows or not np.array_equal(matrix, np.broadcast_to(matrix[0], matrix.shape), equal_nan=True):
            raise InvalidArgumentError(f"The input {quoted(name)} has no batch axis, so its rows must all be the same.")
        return matrix[0].reshape(shape) if width == fixed else matrix[0]
    sizes = [size if size >= 0 else width // max(1, fixed) for size in shape[1:]]
    return matrix.reshape(rows, *sizes) if math.prod(sizes) == width or not rows else matrix


def _cut(kind: str, lengths: np.ndarray) -> np.ndarray:
    edges = np.concatenate([[0], lengths.cumsum()])
    return {"lengths": lengths, "offsets": edges[:-1], "edges": edges}[kind]
