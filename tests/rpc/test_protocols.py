"""The standard protocols, through other people's clients.

tritonclient defines the proto package `inference`, as coldrow.protos.kserve_pb2 does, so no test imports that.
"""

import argparse
import base64
import importlib
import json
import shutil
import subprocess
import sys

import grpc
import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import coldrow
from coldrow.protos import predictor_pb2, predictor_pb2_grpc
from tests.support.reference import assert_close, kjt, run
from tests.support.servers import ROOT, rows_of
from tests.support.shared_server import LIMITS

SERVICES = {
    "coldrow.v1.Inference",
    "coldrow.v1.Admin",
    "predictor.Predictor",
    "inference.GRPCInferenceService",
    "grpc.health.v1.Health",
}


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.target) as opened:
        yield opened


@pytest.fixture
def kserve(server):
    with triton.InferenceServerClient(server.target) as connected:
        yield connected


def predictor_call(channel, model, request):
    response = predictor_pb2_grpc.PredictorStub(channel).Predict(request, metadata=[("coldrow-model", model)])
    return {name: np.array(vector.data, np.float32) for name, vector in response.predictions.items()}


def sparse_field(values, lengths, weights=(), dtype=np.int64):
    return {
        "values": np.asarray(values, dtype).tobytes(),
        "lengths": np.asarray(lengths, np.int32).tobytes(),
        "weights": np.asarray(weights, np.float32).tobytes(),
    }


def predictor_request(dense, sparse, dtype=np.int64):
    joined = kjt(sparse)
    return predictor_pb2.PredictionRequest(
        batch_size=len(dense),
        float_features={"num_features": dense.shape[1], "values": dense.tobytes()},
        id_list_features=sparse_field(joined.values().numpy(), joined.lengths().numpy(), dtype=dtype),
    )


def test_torchrecs_own_client_is_answered(channel, criteo, monkeypatch):
    monkeypatch.setitem(sys.modules, "predictor_pb2", predictor_pb2)
    monkeypatch.setitem(sys.modules, "predictor_pb2_grpc", predictor_pb2_grpc)
    theirs = importlib.import_module("torchrec.inference.client")
    flags = argparse.Namespace(
        batch_size=100, num_embedding_features=1000, num_float_features=13, num_id_list_features=26
    )
    batch = theirs.create_training_batch(flags)
    scores = predictor_call(channel, "criteo", theirs.create_request(batch, flags))
    assert_close(scores["default"], run(criteo.twin, batch.dense_features, batch.sparse_features).ravel())


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_predictor_takes_ids_of_either_width(channel, dlrm, dtype):
    batch = dlrm.batch(9)
    scores = predictor_call(channel, "dlrm", predictor_request(*batch, dtype))
    assert_close(scores["default"], dlrm.expected(*batch).ravel())


def test_predictor_takes_weighted_features_in_their_own_field(channel):
    request = predictor_pb2.PredictionRequest(
        float_features={"values": torch.zeros(3).numpy().tobytes()},
        id_list_features=sparse_field([7], [1]),
        id_score_list_features=sparse_field([5], [1], [0.5]),
    )
    assert_close(predictor_call(channel, "sums", request)["vector"], 0.5 * rows_of(3)[5] + rows_of(4)[7])


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("id_list_features", {"values": b"1234"}, "'user', 'item', 'genre' add up to"),
        ("id_list_features", {"num_features": 2}, "the model takes 3"),
        ("id_list_features", sparse_field([1] * 4, [1] * 4), "4 lengths"),
        ("id_list_features", sparse_field([1, 1, 1, 2000, 1, 1], [1] * 6), "'item'"),
        ("float_features", {"values": bytes(32)}, "5 values a sample"),
        ("unary_features", {"lengths": bytes(8)}, "unary_features"),
    ],
)
def test_predictor_refuses_bad_input(channel, dlrm, field, change, message):
    request = predictor_request(*dlrm.batch(2))
    for name, value in change.items():
        setattr(getattr(request, field), name, value)
    with pytest.raises(grpc.RpcError, match=message) as caught:
        predictor_call(channel, "dlrm", request)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def kserve_arrays(dense, sparse):
    arrays = {} if dense is None else {"dense": dense}
    for feature, parts in sparse.items():
        arrays |= {
            f"{feature}.{name}": part for name, part in zip(("values", "lengths", "weights"), parts, strict=False)
        }
    return {name: np.asarray(array) for name, array in arrays.items()}


def raw_inputs(arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def typed_request(model, arrays):
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, array in arrays.items():
        tensor = request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        field = {"float32": "fp32_contents", "int64": "int64_contents", "int32": "int_contents"}[array.dtype.name]
        getattr(tensor.contents, field).extend(array.ravel().tolist())
    return request


def test_kserve_probes_and_metadata(kserve):
    assert kserve.is_server_live() and kserve.is_server_ready()
    assert kserve.is_model_ready("dlrm") and kserve.is_model_ready("dlrm", "1")
    assert not any(kserve.is_model_ready(*model) for model in [("none",), ("dlrm", "2"), ("dlrm", "x")])
    assert kserve.get_server_metadata().version == coldrow.__version__
    metadata = kserve.get_model_metadata("sums")
    assert metadata.versions == ["1"]
    assert [(tensor.name, tensor.datatype, tensor.shape) for tensor in metadata.inputs] == [
        ("dense", "FP32", [-1, 3]),
        ("clicks.values", "INT64", [-1]),
        ("clicks.lengths", "INT32", [-1]),
        ("clicks.weights", "FP32", [-1]),
        ("page.values", "INT64", [-1]),
        ("page.lengths", "INT32", [-1]),
    ]
    assert {tensor.name: tensor.shape for tensor in metadata.outputs} == {"score": [-1], "vector": [-1, 16]}


def test_kserve_with_raw_contents(kserve, dlrm):
    dense, sparse = dlrm.batch(8)
    sparse["genre"] = (np.empty(0, np.int64), np.zeros(8, np.int64))
    result = kserve.infer("dlrm", raw_inputs(kserve_arrays(dense, sparse)), request_id="r1")
    assert_close(result.as_numpy("default"), dlrm.expected(dense, sparse))
    assert (result.get_response().id, result.get_response().model_version) == ("r1", "1")


def test_kserve_with_typed_contents(channel, dlrm):
    dense, sparse = dlrm.batch(8)
    narrow = {name: (values, lengths.astype(np.int32)) for name, (values, lengths) in sparse.items()}
    request = typed_request("dlrm", kserve_arrays(dense, narrow))
    response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert_close(triton.InferResult(response).as_numpy("default"), dlrm.expected(dense, sparse))


def test_kserve_with_weights_shared_inputs_and_chosen_outputs(kserve):
    arrays = kserve_arrays(np.zeros((2, 3), np.float16), {"clicks": ([5], [1], [0.5]), "page": ([7, 8], [1, 1])})
    outputs = [triton.InferRequestedOutput("vector")]
    result = kserve.infer("sums", raw_inputs(arrays), outputs=outputs, parameters={"shared": "clicks"})
    assert_close(result.as_numpy("vector"), 0.5 * rows_of(3)[5] + rows_of(4)[7:9])
    assert result.as_numpy("score") is None


def test_kserve_looks_up_in_a_model_without_a_dense_part(kserve):
    result = kserve.infer("items", raw_inputs(kserve_arrays(None, {"item": ([3, 9], [1, 1])})))
    assert_close(result.as_numpy("item"), rows_of(1)[[3, 9]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"item.lengths": None}, "lacks the input.s. 'item.lengths'"),
        ({"item.values": np.ones(99, np.int64)}, "feature 'item' add up to"),
        ({"item.values": np.ones(2, np.float32)}, "'item' must be integers"),
        ({"item.values": np.array([b"a"], object)}, "'item.values' is 'BYTES'"),
        ({"item.offsets": np.ones(2, np.int64)}, "'item.offsets'"),
    ],
)
def test_kserve_refuses_bad_input(kserve, dlrm, change, message):
    arrays = {name: a for name, a in (kserve_arrays(*dlrm.batch(2)) | change).items() if a is not None}
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{message}"):
        kserve.infer("dlrm", raw_inputs(arrays))


def test_kserve_refuses_typed_contents_that_miss_their_shape(channel, dlrm):
    request = typed_request("dlrm", kserve_arrays(*dlrm.batch(2)))
    request.inputs[0].shape[0] = 2**30
    with pytest.raises(grpc.RpcError, match="10 values in fp32_contents"):
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)


@pytest.mark.parametrize("service", ["", "coldrow.v1.Inference", "dlrm"])
def test_health(channel, service):
    response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
    assert response.status == response.SERVING


def test_reflection_describes_every_service(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = DescriptorPool(database)
    assert set(database.get_services()) >= SERVICES
    assert all(pool.FindServiceByName(name).methods for name in SERVICES)


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on PATH")
def test_grpcurl_lists_and_calls_by_reflection(server):
    def grpcurl(*arguments):
        return subprocess.check_output(["grpcurl", "-plaintext", *arguments], text=True)

    assert set(grpcurl(server.target, "list").split()) >= SERVICES
    assert "rpc Predict" in grpcurl(server.target, "describe")
    group = {
        "names": ["item"],
        "values": {"dtype": "DATA_TYPE_UINT8", "data": "Bwk="},
        "lengths": {"dtype": "DATA_TYPE_UINT8", "data": "AQE="},
    }
    request = json.dumps({"model": "items", "sparse": [group]})
    reply = json.loads(grpcurl("-d", request, server.target, "coldrow.v1.Inference/Lookup"))
    rows = np.frombuffer(base64.b64decode(reply["outputs"]["item"]["data"]), np.float32)
    assert_close(rows, rows_of(1)[[7, 9]].ravel())


def test_the_node_example_gets_the_right_scores(server, dlrm):
    folder = ROOT / "examples" / "node"
    probe = ["node", "-e", "require.resolve('@grpc/grpc-js')"]
    if not shutil.which("node") or subprocess.run(probe, cwd=folder, capture_output=True).returncode:
        pytest.skip("needs Node.js, and `npm install` in examples/node")
    printed = json.loads(subprocess.check_output(["node", "predict.js", server.target, "dlrm"], cwd=folder))
    expected = dlrm.expected(np.full((2, 5), 0.5, np.float32), dict.fromkeys(LIMITS, ([0, 1, 1], [2, 1])))
    assert_close(np.array(printed["scores"]["default"]), expected.ravel())
