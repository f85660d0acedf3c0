"""`predictor.Predictor`, which TorchRec's example clients speak. It sends no names, so order is everything."""

import math

import numpy as np

from ...bundle.manifest import Manifest
from ...errors import InvalidArgumentError, listed, quoted
from ...protos import predictor_pb2 as pb
from ...result import Result
from ...wire.inputs import FeatureGroup, Inputs
from ...wire.messages import from_bytes
from ..access import header
from ..calls import Call, Method

SERVICE = pb.DESCRIPTOR.services_by_name["Predictor"]
MODEL_HEADER = "coldrow-model"
_FLOAT32, _INT32, _INT64 = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.int64)


def _predict(request: pb.PredictionRequest, call: Call) -> None:
    try:
        model = call.model(header(call.context, MODEL_HEADER))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{error} This protocol takes it in the header {MODEL_HEADER}.") from None
    if request.unary_features.lengths:
        raise InvalidArgumentError("unary_features are not served. Send them as id_list_features.")
    groups = _groups(request, model.manifest)
    samples = len(groups[0].lengths) // len(groups[0].names)
    if request.batch_size not in (0, samples):
        raise InvalidArgumentError(f"batch_size is {request.batch_size}, but the lengths are for {samples} samples.")
    call.answer("predict", Inputs(_dense(request, model.manifest, samples), groups), _encode)


def _encode(answer: Result) -> pb.PredictionResponse:
    response = pb.PredictionResponse()
    for name, array in answer.items():
        response.predictions[name].data.extend(array.astype(np.float32).ravel().tolist())
    return response


def _groups(request: pb.PredictionRequest, manifest: Manifest) -> list[FeatureGroup]:
    fields = {
        "id_list_features": request.id_list_features,
        "id_score_list_features": request.id_score_list_features,
    }
    sent = {field: message for field, message in fields.items() if message.lengths or message.values}
    if not sent:
        raise InvalidArgumentError(f"The request lacks the features {listed(f.name for f in manifest.model_features)}.")
    groups = []
    for field, message in sent.items():
        # One field alone carries all the features. With both, the second carries the weighted ones.
        names = tuple(f.name for f in manifest.model_features if len(sent) == 1 or f.weighted == ("score" in field))
        if message.num_features not in (0, len(names)) or not names:
            raise InvalidArgumentError(
                f"{field} has {message.num_features} features, and the model takes {len(names)}: {listed(names)}."
            )
        lengths = from_bytes(message.lengths, _INT32, [len(message.lengths) // 4], f"{field}.lengths")
        if len(lengths) % len(names):
            raise InvalidArgumentError(
                f"{field} has {len(lengths)} lengths. Send one a sample for each of the features {listed(names)}."
            )
        values, count = message.values, int(lengths.sum())
        if len(values) not in (4 * count, 8 * count):
            raise InvalidArgumentError(
                f"The lengths of the features {listed(names)} add up to {count}, "
                f"but {field}.values has {len(values)} bytes, which is neither that many int32 nor int64."
            )
        ids = np.frombuffer(values, _INT64 if len(values) == 8 * count else _INT32)
        weighted = message.weights or not count
        weights = from_bytes(message.weights, _FLOAT32, [count], f"{field}.weights") if weighted else None
        groups.append(FeatureGroup(names, ids, lengths, weights))
    return groups


def _dense(request: pb.PredictionRequest, manifest: Manifest, samples: int) -> dict[str, np.ndarray]:
    specs = manifest.dense.inputs if manifest.dense else []
    # The protocol has two float fields. A model with two dense inputs has the one of higher rank in the second.
    sent = [m.values for m in (request.float_features, request.embedding_features) if m.values]
    if not specs:
        return {}
    if len(sent) != len(specs):
        raise InvalidArgumentError(
            f"The model takes the dense input(s) {listed(spec.name for spec in specs)}, and the request has "
            f"{len(sent)}. This protocol carries two at most: use coldrow.v1 for more."
        )
    dense = {}
    for spec, data in zip(sorted(specs, key=lambda spec: len(spec.shape)), sent, strict=True):
        what = f"The dense input {quoted(spec.name)}, of {math.prod(spec.shape[1:])} values a sample,"
        dense[spec.name] = from_bytes(data, _FLOAT32, [samples, *spec.shape[1:]], what)
    return dense


METHODS = {"Predict": Method("compute", _predict)}
