"""coldrow.v1: right answers, and clear refusals."""

import re

import grpc
import numpy as np
import pytest
import torch

import coldrow
from coldrow.protos import coldrow_v1_pb2 as pb
from coldrow.protos.coldrow_v1_pb2_grpc import InferenceStub
from tests.support.reference import assert_close, kjt, run
from tests.support.servers import lookup_request, metrics, rows_of, singles
from tests.support.shared_server import LIMITS


@pytest.mark.parametrize("samples", [1, 7, 600])
def test_predict_equals_quantized_torchrec(client, dlrm, samples):
    dense, sparse = dlrm.batch(samples)
    result = client.predict(dense, sparse)
    assert_close(result["default"], dlrm.expected(dense, sparse))
    assert result.version == 1


def test_lookup_equals_quantized_torchrec(client, dlrm):
    _, sparse = dlrm.batch(33)
    expected = run(dlrm.twin.sparse_arch.embedding_bag_collection, kjt(sparse)).to_dict()
    result = client.lookup(sparse)
    assert result.keys() == expected.keys()
    for name in expected:
        assert_close(result[name], expected[name])
    assert list(client.lookup({"item": sparse["item"]})) == ["item"]


FORMS = {
    "kjt": kjt,
    "reversed": lambda sparse: dict(reversed(sparse.items())),
    "lists": lambda sparse: {name: [part.tolist() for part in parts] for name, parts in sparse.items()},
    "tensors": lambda sparse: {name: tuple(map(torch.from_numpy, parts)) for name, parts in sparse.items()},
    **{
        dtype: lambda sparse, dtype=dtype: {name: [p.astype(dtype) for p in parts] for name, parts in sparse.items()}
        for dtype in ("int16", "int32", "uint64", ">i8")
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_input_gives_the_same_answer(client, dlrm, form):
    dense, sparse = dlrm.batch(6)
    result = client.predict(np.asfortranarray(dense, np.float64), FORMS[form](sparse))
    assert_close(result["default"], dlrm.expected(dense, sparse))


def test_a_request_without_samples_gets_an_empty_answer(client, dlrm):
    assert client.predict(*dlrm.batch(0))["default"].shape == (0, 1)


def test_weights_and_named_outputs(server):
    sparse = {"clicks": ([5, 6], [2], [0.5, -2.0]), "page": ([7], [1])}
    with coldrow.Client(server.target, "sums") as client:
        result = client.predict([[1, 2, 3]], sparse)
    vector = 0.5 * rows_of(3)[5] - 2 * rows_of(3)[6] + rows_of(4)[7]
    assert_close(result["vector"], vector[None])
    assert_close(result["score"], vector.sum()[None] + 6)


def test_shared_inputs_are_looked_up_once(server, client, dlrm):
    dense, sparse = dlrm.batch(50)
    before = metrics(server)
    result = client.predict(dense[:1], sparse | {"user": ([4, 5, 6], [3])}, shared=["user", "dense"])
    assert metrics(server).since(before).total("lookups_total", model="dlrm", table="user") == 3
    repeated = sparse | {"user": (np.tile([4, 5, 6], 50), np.full(50, 3))}
    assert_close(result["default"], dlrm.expected(np.tile(dense[:1], (50, 1)), repeated))


def test_metadata_describes_the_requests(client):
    metadata = client.metadata()
    assert {feature.name: feature.id_limit for feature in metadata.features} == LIMITS
    assert [list(tensor.shape) for tensor in (*metadata.dense_inputs, *metadata.outputs)] == [[-1, 5], [-1, 1]]
    assert {table.name: table.storage[0] for table in metadata.tables} == {
        "user": "ssd",
        "item": "ssd",
        "genre": "cpu",
    }


GOOD = {name: singles([1, 2]) for name in LIMITS}
BAD_FEATURES = {
    "too few ids": (GOOD | {"item": ([1], [1, 1])}, "'item' add up to 2"),
    "errors that cancel": (GOOD | {"user": ([1], [1, 1]), "item": ([1, 2, 3], [1, 1])}, "'user' add up to 2"),
    "negative length": (GOOD | {"item": ([1], [2, -1])}, "'item' has a negative length"),
    "overflowing lengths": (GOOD | {"item": ([], [2**63 - 1, 2**63 - 1])}, "'item'"),
    "missing": ({"user": GOOD["user"], "genre": GOOD["genre"]}, "lacks .*'item'"),
    "unknown": (GOOD | {"itme": GOOD["item"]}, "no feature 'itme'. Did you mean 'item'"),
    "another batch size": (GOOD | {"item": singles([1, 2, 3])}, "'item' has 3"),
    "id past an SSD table": (GOOD | {"item": singles([1, 2000])}, "'item'.*2000|2000.*'item'"),
    "id past a DRAM table": (GOOD | {"genre": singles([1, 2**40])}, "'genre'"),
    "negative id": (GOOD | {"user": singles([1, -2])}, "'user'"),
    "float ids": (GOOD | {"user": ([1.0, 2.0], [1, 1])}, "'user' must be integers"),
    "long name": (GOOD | {"é\n" * 50_000: GOOD["item"]}, "no feature"),
}


@pytest.mark.parametrize("case", BAD_FEATURES)
def test_a_bad_feature_is_named_and_the_server_goes_on(client, case):
    sparse, message = BAD_FEATURES[case]
    dense = np.zeros((2, 5), np.float32)
    with pytest.raises(coldrow.InvalidArgumentError, match=message):
        client.predict(dense, sparse)
    assert client.predict(dense, GOOD)["default"].shape == (2, 1)


@pytest.mark.parametrize(
    ("dense", "message"),
    [(np.zeros((2, 4)), r"\[2, 4\], but the model takes \[2, 5\]"), (None, "lacks the dense"), (3.0, r"shape \[\]")],
)
def test_a_bad_dense_input_is_refused(client, dense, message):
    with pytest.raises(coldrow.InvalidArgumentError, match=message):
        client.predict(dense, GOOD)


DAMAGE = {
    "odd byte count": lambda group: setattr(group.values, "data", b"123"),
    "no dtype": lambda group: setattr(group.values, "dtype", 0),
    "future dtype": lambda group: setattr(group.values, "dtype", 99),
    "float ids": lambda group: setattr(group.values, "dtype", pb.DATA_TYPE_FLOAT64),
    "huge shape": lambda group: group.values.shape.extend([2**40, 2**40]),
    "negative shape": lambda group: group.lengths.shape.extend([-1, -2]),
    "short weights": lambda group: group.weights.CopyFrom(pb.Tensor(dtype=pb.DATA_TYPE_FLOAT32, data=bytes(4))),
    "no id counts": lambda group: setattr(group.id_counts, "data", b""),
    "no lengths": lambda group: group.ClearField("lengths"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_malformed_group_is_refused_by_name(server, damage):
    request = lookup_request("items", {"item": singles([1, 2])})
    DAMAGE[damage](request.sparse[0])
    with grpc.insecure_channel(server.target) as channel, pytest.raises(grpc.RpcError) as caught:
        InferenceStub(channel).Lookup(request)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "'item'" in caught.value.details()


def test_bytes_that_are_no_message_are_refused(server):
    with grpc.insecure_channel(server.target) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/coldrow.v1.Inference/Predict")(b"\xff" * 9)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_model_and_version_must_exist(server, client):
    with pytest.raises(coldrow.NotFoundError, match="no version 7"):
        client.lookup(GOOD, version=7)
    with coldrow.Client(server.target, "DLRM") as misspelt, pytest.raises(coldrow.NotFoundError, match="mean 'dlrm'"):
        misspelt.lookup(GOOD)
    with coldrow.Client(server.target) as unnamed, pytest.raises(coldrow.InvalidArgumentError, match="Name one"):
        unnamed.lookup(GOOD)


def test_the_server_imports_neither_torchrec_nor_the_models_code(server, client, dlrm):
    client.predict(*dlrm.batch(2))
    lines = (re.match(r"import time:.*\| +(\w+)", event["event"]) for event in server.events)
    packages = {line[1] for line in lines if line}
    assert "torch" in packages
    assert not packages & {"torchrec", "tests"}
