"""`inference.GRPCInferenceService`: KServe v2, which Triton's clients speak too."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import __version__
from ...errors import ColdrowError, InvalidArgumentError, NotFoundError, ResourceExhaustedError, listed, quoted
from ...models.loaded_model import LoadedModel
from ...models.repository import Repository
from ...protos import kserve_pb2 as pb
from ...result import Result
from ...runtime.check import Limits
from ...wire.inputs import LONE_DENSE_NAME, Inputs, gather_inputs
from ...wire.messages import check_shape, from_bytes
from ..calls import Call, Method

SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]

# Each datatype's numpy type, and the field of InferTensorContents that carries it.
_TYPES: dict[str, tuple[np.dtype, str | None]] = {
    name: (np.dtype(name.lower().replace("fp", "float")), field)
    for field, names in {
        "bool_contents": ["BOOL"],
        "int_contents": ["INT8", "INT16", "INT32"],
        "int64_contents": ["INT64"],
        "uint_contents": ["UINT8", "UINT16", "UINT32"],
        "uint64_contents": ["UINT64"],
        "fp32_contents": ["FP32"],
        "fp64_contents": ["FP64"],
        None: ["FP16"],
    }.items()
    for name in names
}
_DATATYPES = {dtype: name for name, (dtype, _) in _TYPES.items()}
_PARTS = {"values": "INT64", "lengths": "INT32", "weights": "FP32"}


def methods(repository: Repository, is_ready: Callable[[], bool]) -> dict[str, Method]:
    def model_ready(request: pb.ModelReadyRequest, call: Call) -> pb.ModelReadyResponse:
        try:
            loaded = [model.version for model in repository.find(request.name).loaded()]
            return pb.ModelReadyResponse(ready=bool(loaded) and _version(request.version) in (0, *loaded))
        except ColdrowError:
            return pb.ModelReadyResponse(ready=False)

    def model_metadata(request: pb.ModelMetadataRequest, call: Call) -> pb.ModelMetadataResponse:
        metadata = _metadata(call.model(request.name, _version(request.version)))
        metadata.versions.extend(str(model.version) for model in repository.find(request.name).loaded())
        return metadata

    return {
        "ServerLive": Method("open", lambda *_: pb.ServerLiveResponse(live=True)),
        "ServerReady": Method("open", lambda *_: pb.ServerReadyResponse(ready=is_ready())),
        "ServerMetadata": Method("read", lambda *_: pb.ServerMetadataResponse(name="coldrow", version=__version__)),
        "ModelReady": Method("open", model_ready),
        "ModelMetadata": Method("read", model_metadata),
        "ModelInfer": Method("compute", _infer),
    }


def _version(text: str) -> int:
    if text and not (text.isascii() and text.isdigit() and len(text) < 19):
        raise NotFoundError(f"There is no version {quoted(text)}: versions are numbers.")
    return int(text or 0)


def _metadata(model: LoadedModel) -> pb.ModelMetadataResponse:
    manifest = model.manifest
    metadata = pb.ModelMetadataResponse(name=model.name, platform="coldrow")
    has_features = any(feature.required for feature in manifest.features)
    if manifest.dense:
        for spec in manifest.dense.inputs:
            name = LONE_DENSE_NAME if len(manifest.dense.inputs) == 1 and has_features else spec.name
            shape = [max(-1, size) for size in spec.shape]
            metadata.inputs.add(name=name, datatype=_DATATYPES[np.dtype(spec.dtype)], shape=shape)
        for spec in manifest.dense.outputs:
            metadata.outputs.add(name=spec.name, datatype=_DATATYPES[np.dtype(spec.dtype)], shape=spec.shape)
    else:
        for name, place in model.engine.places.items():
            metadata.outputs.add(name=name, datatype="FP32", shape=[-1, place.columns.stop - place.columns.start])
    for feature in manifest.features:
        for part in list(_PARTS)[: 3 if feature.weighted else 2] if feature.required else ():
            metadata.inputs.add(name=f"{feature.name}.{part}", datatype=_PARTS[part], shape=[-1])
    return metadata


def _infer(request: pb.ModelInferRequest, call: Call) -> None:
    """Predicts, or looks up if the model has no dense part."""
    call.request_id = request.id
    model = call.model(request.model_name, _version(request.model_version))
    encode = functools.partial(_encode, request, model)
    inputs = _inputs(request, model, call.calls.repository.limits)
    call.answer("predict" if model.manifest.dense else "lookup", inputs, encode)


def _encode(request: pb.ModelInferRequest, model: LoadedModel, answer: Result) -> pb.ModelInferResponse:
    response = pb.ModelInferResponse(model_name=model.name, model_version=str(model.version), id=request.id)
    names = list(dict.fromkeys(output.name for output in request.outputs)) or list(answer)
    if unknown := [name for name in names if name not in answer]:
        raise InvalidArgumentError(f"The model has no output {quoted(unknown[0])}. It has {listed(answer)}.")
    # Triton's clients read raw contents only, and the protocol lets a server answer in either form.
    for name in names:
        response.outputs.add(name=name, datatype=_DATATYPES[answer[name].dtype], shape=answer[name].shape)
        response.raw_output_contents.append(np.ascontiguousarray(answer[name]).tobytes())
    return response


def _inputs(request: pb.ModelInferRequest, model: LoadedModel, limits: Limits) -> Inputs:
    raw = request.raw_input_contents
    if len(raw) not in (0, len(request.inputs)):
        raise InvalidArgumentError(f"There are {len(request.inputs)} inputs but {len(raw)} raw contents.")
    spec = model.manifest.dense
    dense_names = {LONE_DENSE_NAME, *spec.ignored_inputs, *(tensor.name for tensor in spec.inputs)} if spec else set()
    dense: dict[str, int] = {}  # Here and below, the input's place in the request.
    features: dict[str, dict[str, int]] = {}
    for index, tensor in enumerate(request.inputs):
        feature, _, part = tensor.name.rpartition(".")
        is_sparse = part in _PARTS and feature and tensor.name not in dense_names
        places, key = (features.setdefault(feature, {}), part) if is_sparse else (dense, tensor.name)
        if key in places:
            raise InvalidArgumentError(f"The input {quoted(tensor.name)} is given twice.")
        places[key] = index
    if unknown := [name for name in dense if name not in dense_names]:
        known = [tensor.name for tensor in _metadata(model).inputs]
        raise InvalidArgumentError(f"The model has no input {listed(unknown)}. Its inputs are {listed(known)}.")

    if not raw:
        _check_typed_sizes(request, dense, features, limits)

    def decode(index: int) -> np.ndarray:
        return _array(request.inputs[index], raw[index] if raw else None)

    sparse = {}
    for feature, parts in features.items():
        if missing := [f"{feature}.{part}" for part in ("values", "lengths") if part not in parts]:
            raise InvalidArgumentError(f"Feature {quoted(feature)} lacks the input(s) {listed(missing)}.")
        sparse[feature] = tuple(decode(parts[part]).ravel() if part in parts else None for part in _PARTS)
    shared = request.parameters["shared"].string_param.split(",") if "shared" in request.parameters else []
    arrays = {name: decode(index) for name, index in dense.items()}
    return gather_inputs(arrays, sparse, [name.strip() for name in shared if name.strip()])


def _check_typed_sizes(
    request: pb.ModelInferRequest, dense: dict[str, int], features: dict[str, dict[str, int]], limits: Limits
) -> None:
    """Typed contents are decoded a value at a time, so the limits come first."""

    def count(index: int) -> int:
        return sum(len(values) for _, values in request.inputs[index].contents.ListFields())

    counts = {part: [count(parts[part]) for parts in features.values() if part in parts] for part in _PARTS}
    for name, size, what in (
        ("max_samples", max(counts["lengths"], default=0), "samples"),
        ("max_ids", sum(counts["values"]), "ids"),
        ("max_ids", sum(counts["weights"]), "weights"),
        ("max_reply_bytes", sum(map(count, dense.values())), "dense values"),  # Each takes a byte or more.
    ):
        if size > getattr(limits, name):
            raise ResourceExhaustedError(
                f"The request comes to {size} {what}, and the limit is {getattr(limits, name)}. "
                f"Split it, or raise the server's --{name.replace('_', '-')}."
            )


def _array(tensor: Any, raw: bytes | None) -> np.ndarray:
    what, shape = f"The input {quoted(tensor.name)}", tensor.shape[:]
    if tensor.datatype not in _TYPES:
        raise InvalidArgumentError(f"{what} is {quoted(tensor.datatype)}. The datatypes are {listed(_TYPES)}.")
    dtype, field = _TYPES[tensor.datatype]
    if raw is not None:
        return from_bytes(raw, dtype, shape, what)
    if field is None:
        raise InvalidArgumentError(f"{what} is FP16, which goes in raw_input_contents only.")
    check_shape(shape, what)
    values = getattr(tensor.contents, field)
    if len(values) != math.prod(shape):
        raise InvalidArgumentError(f"{what} has the shape {shape}, but {len(values)} values in {field}.")
    try:
        return np.fromiter(values, dtype, len(values)).reshape(shape)
    except OverflowError:
        raise InvalidArgumentError(f"{what} has a value that {tensor.datatype} cannot hold.") from None
