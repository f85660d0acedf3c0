"""Arrays and features to and from `coldrow.v1` messages. The server and the clients share it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InvalidArgumentError, listed, quoted
from ..protos import coldrow_v1_pb2 as pb
from .inputs import FeatureGroup, Inputs, as_integers, as_weights
from .ranking import Ranking, gather_ranking

NUMPY_TYPES: dict[int, np.dtype] = {
    code: np.dtype(name.removeprefix("DATA_TYPE_").lower()) for name, code in pb.DataType.items() if code
}
DATA_TYPES: dict[np.dtype, Any] = {dtype: code for code, dtype in NUMPY_TYPES.items()}
Scored = pb.PredictRequest | pb.RankRequest
_MAX_RANK = 16
_NUMBER_TYPES = {code: dtype for code, dtype in NUMPY_TYPES.items() if dtype.kind != "b"}
_INDEX_TYPES = {code: dtype for code, dtype in NUMPY_TYPES.items() if dtype in (np.int32, np.int64)}


def from_bytes(data: bytes, dtype: np.dtype, shape: Sequence[int], what: str) -> np.ndarray:
    """A read-only view of `data`, after checking that it has the size that `shape` claims."""
    check_shape(shape, what)
    if math.prod(shape) * dtype.itemsize != len(data):
        raise InvalidArgumentError(
            f"{what} has {len(data)} bytes, but {dtype} of the shape {list(shape)} "
            f"takes {math.prod(shape) * dtype.itemsize}."
        )
    array = np.frombuffer(data, dtype).reshape(shape)
    return array.view(np.uint8) != 0 if dtype.kind == "b" else array


def check_shape(shape: Sequence[int], what: str) -> None:
    if len(shape) > _MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**48:
        raise InvalidArgumentError(f"{what} has an impossible shape, {list(shape[:_MAX_RANK])}.")


def read_tensor(tensor: pb.Tensor, what: str) -> np.ndarray:
    return from_bytes(tensor.data, _numpy_type(tensor, what), tensor.shape[:], what)


def write_tensor(tensor: pb.Tensor, array: np.ndarray, flat: bool = False) -> None:
    if array.dtype not in DATA_TYPES:
        native = array.dtype.newbyteorder("=")
        array = array.astype(native if native in DATA_TYPES else np.float64)
    tensor.dtype = DATA_TYPES[array.dtype]
    if not flat:
        tensor.shape.extend(array.shape)
    # tobytes() alone would copy a slice of columns one number at a time.
    tensor.data = np.ascontiguousarray(array).tobytes()


def write_inputs(request: Scored | pb.LookupRequest, inputs: Inputs) -> None:
    if not isinstance(request, pb.LookupRequest):
        for name, array in inputs.dense.items():
            write_tensor(request.dense[name], array)
    if not isinstance(request, pb.RankRequest):
        request.shared.extend(inputs.shared)
    for group in inputs.groups:
        message = request.sparse.add(names=group.names)
        write_tensor(message.values, group.values, flat=True)
        write_tensor(message.lengths, group.lengths, flat=True)
        if group.weights is not None:
            write_tensor(message.weights, group.weights, flat=True)
        if group.id_counts is not None:
            write_tensor(message.id_counts, group.id_counts, flat=True)


def read_inputs(request: Scored | pb.LookupRequest) -> Inputs:
    """A well-formed tensor of a usual type is read here at once. The general readers take the rest, or explain."""
    dense = {}
    for name in () if isinstance(request, pb.LookupRequest) else request.dense:
        tensor = request.dense[name]  # type: ignore[union-attr]
        dtype, shape, data = _NUMBER_TYPES.get(tensor.dtype), tensor.shape[:], tensor.data
        if (
            dtype is not None
            and 0 < len(shape) <= _MAX_RANK
            and min(shape) > 0
            and math.prod(shape) * dtype.itemsize == len(data)
        ):
            dense[name] = np.ndarray(shape, dtype, data)
        else:
            dense[name] = read_tensor(tensor, f"The dense input {quoted(name)}")
    groups = []
    for group in request.sparse:
        names, weights, id_counts = tuple(group.names[:]), None, None
        try:
            values, lengths = _read_integers(group.values, "the ids"), _read_integers(group.lengths, "the lengths")
            if group.HasField("weights"):
                weights = as_weights(read_flat(group.weights, "the weights"), "the weights")
            if group.HasField("id_counts"):
                id_counts = _read_integers(group.id_counts, "the id counts")
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"In the feature(s) {listed(names)}, {error}") from None
        groups.append(FeatureGroup(names, values, lengths, weights, id_counts))
    return Inputs(dense, groups, frozenset(() if isinstance(request, pb.RankRequest) else request.shared))


def write_ranking(request: pb.RankRequest, ranking: Ranking) -> None:
    write_inputs(request, ranking.user)
    write_tensor(request.candidates, ranking.candidates, flat=True)
    request.by, request.skip_unknown = ranking.by or "", ranking.skips_unknown
    if ranking.top_k is not None:
        request.top_k = ranking.top_k


def read_ranking(request: pb.RankRequest) -> Ranking:
    candidates = _read_integers(request.candidates, "The candidates")
    top_k = request.top_k if request.HasField("top_k") else None
    unknown = "skip" if request.skip_unknown else "error"
    return gather_ranking(read_inputs(request), candidates, top_k, request.by, unknown)


def _read_integers(tensor: pb.Tensor, what: str) -> np.ndarray:
    dtype, data = _INDEX_TYPES.get(tensor.dtype), tensor.data
    if dtype is not None and not (tensor.shape or len(data) % dtype.itemsize):
        return np.frombuffer(data, dtype)
    return as_integers(read_flat(tensor, what), what)


def read_flat(tensor: pb.Tensor, what: str) -> np.ndarray:
    if tensor.shape:
        return read_tensor(tensor, what)
    data = tensor.data
    if not data:
        return np.empty(0, np.int64)
    dtype = _numpy_type(tensor, what)
    if len(data) % dtype.itemsize:
        raise InvalidArgumentError(f"{what} have {len(data)} bytes, which is no whole number of {dtype}.")
    return np.frombuffer(data, dtype)


def _numpy_type(tensor: pb.Tensor, what: str) -> np.dtype:
    if tensor.dtype not in NUMPY_TYPES:
        raise InvalidArgumentError(f"{what} must state a known dtype, and {tensor.dtype} is none.")
    return NUMPY_TYPES[tensor.dtype]
