"""The bodies of KServe v2's REST protocol: JSON, which raw tensors may follow."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import InvalidArgumentError, quoted
from .json_values import expect, field, to_json, typed_array
from .kserve import DATATYPES, InferRequest, check_parameters, numpy_type, parameter, raw_array
from .messages import check_shape

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"  # With it, the body has raw tensors after so many bytes.
STATUS_HEADER = "Coldrow-Status"  # On an error: the name of the gRPC status that it would have had.
_NONE: dict[str, Any] = {}


def json_length(header: str | None, body_bytes: int) -> int:
    if header is None:
        return body_bytes
    if not (header.isascii() and header.isdigit() and len(header) < 19 and int(header) <= body_bytes):
        raise InvalidArgumentError(
            f"{JSON_LENGTH_HEADER} is {quoted(header)}. Give the size of the JSON within the {body_bytes} bytes."
        )
    return int(header)


def read_request(document: dict[str, Any], body: bytes, raw_from: int) -> tuple[InferRequest, dict[str | None, bool]]:
    """Also returns which outputs are wanted raw, and under None whether any other is."""
    parameters = field(document, "parameters", dict, _NONE)
    is_raw: dict[str | None, bool] = {None: parameter(parameters, "binary_data_output", bool, False)}
    for output in field(document, "outputs", list, ()):
        name = expect(expect(output, dict, "Each of `outputs`").get("name"), str, "An output's `name`")
        check_parameters(of_output := field(output, "parameters", dict, _NONE), f"The output {quoted(name)}")
        is_raw[name] = parameter(of_output, "binary_data", bool, is_raw[None])
    inputs = _inputs(expect(document.get("inputs"), list, "The field 'inputs'"), body, raw_from)
    names = [name for name in is_raw if name is not None]
    return InferRequest(field(document, "id", str, ""), parameters, inputs, names), is_raw


def _inputs(tensors: list[Any], body: bytes, start: int) -> Iterator[tuple[str, np.ndarray]]:
    for tensor in tensors:
        try:
            name, datatype, shape = tensor["name"], tensor["datatype"], tensor["shape"]
        except (KeyError, TypeError):
            name = datatype = shape = None
        is_shape = type(shape) is list and all([type(size) is int for size in shape])  # noqa: C419, which is slower.
        if not (type(name) is str and type(datatype) is str and is_shape):
            raise InvalidArgumentError(
                "Each of `inputs` needs a `name`, a `datatype`, and a list of integers as `shape`."
            )
        parameters = field(tensor, "parameters", dict, _NONE)
        size_bytes = parameters.get("binary_data_size")
        if len(parameters) > (size_bytes is not None):
            check_parameters(parameters, f"The input {quoted(name)}")
        if (size_bytes is None) == (tensor.get("data") is None):
            raise InvalidArgumentError(f"The input {quoted(name)} needs either `data` or a `binary_data_size`.")
        if size_bytes is None:
            check_shape(shape, what := f"The input {quoted(name)}")
            yield name, typed_array(tensor["data"], numpy_type(name, datatype), shape, what)
        elif type(size_bytes) is int and 0 <= size_bytes <= len(body) - start:
            # A copy, as a view of the body would not be aligned.
            yield name, raw_array(name, datatype, shape, body[start : (start := start + size_bytes)])
        else:
            raise InvalidArgumentError(
                f"The `binary_data_size` of the input {quoted(name)} must be within the {len(body) - start} bytes "
                f"that are left. They start after the JSON, whose size the header {JSON_LENGTH_HEADER} gives."
            )
    if start != len(body):
        raise InvalidArgumentError(f"The request ends with {len(body) - start} bytes that belong to no input.")


def write_body(
    fields: Mapping[str, Any], key: str, arrays: Mapping[str, np.ndarray], raw: Container[str]
) -> tuple[bytes, int | None]:
    """A request or a response, with its tensors under `key`. Also returns the JSON's size, if raw tensors follow it."""
    tensors, tails = [], []
    for name, array in arrays.items():
        tensor: dict[str, Any] = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if name in raw:
            tails.append(np.ascontiguousarray(array).tobytes())
            tensor["parameters"] = {"binary_data_size": array.nbytes}
        else:
            tensor["data"] = array.ravel()
        tensors.append(tensor)
    head = to_json({**fields, key: tensors})
    return (b"".join([head, *tails]), len(head)) if tails else (head, None)
