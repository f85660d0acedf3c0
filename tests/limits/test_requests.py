"""Each limit on a call, at its default value and one past it, on a real server."""

import contextlib
import json
import queue
import shutil

import grpc
import numpy as np
import pytest

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.clients.updates import update_request
from coldrow.process import ServerProcess
from coldrow.protos import coldrow_v1_pb2 as pb
from tests.fuzz.corpus import CORPUS
from tests.support import http, rude
from tests.support.servers import lookup_request, singles

from .caps import MIB, capped, refused
from .models import client_of, serving, weighted_bags, weighted_items

pytestmark = pytest.mark.long
USER = {"user": weighted_bags(1, 1)}
LOOKUP = "/models/narrow/lookup"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("limits")) as running:
        yield running
        assert not [event for event in running.events if event.get("level") == "error"]


@pytest.fixture
def narrow(server):
    with client_of(server, "narrow") as client:
        yield client


def assert_http_refuses(server, path, body, status, message, mib=64):
    with capped(server, 3, mib):
        got = http.call(server, path, body)
    assert got[0] == status and all(part in got[1]["error"] for part in message.split("*")), got


def test_max_samples(server, narrow):
    with capped(server):
        assert narrow.lookup({"f": singles(range(65_536))})["f"].sum() == 65_536 * 3.5
    with refused("65537 samples, and the limit is 65536. Split it, or raise the server's --max-samples", server):
        narrow.lookup({"f": singles(range(65_537))})


def test_max_ids(server, narrow):
    with capped(server, mib=1500):
        assert narrow.lookup({"f": (np.arange(4_000_000) % 1_000_000, [4_000_000])})["f"] == 14_000_000
    with refused("4000001 ids, and the limit is 4000000. Split it, or raise the server's --max-ids", server, 400):
        narrow.lookup({"f": (np.zeros(4_000_001, np.int64), [4_000_001])})


def test_max_reply_bytes(server):
    with client_of(server, "wide") as client:
        with capped(server, mib=3000):
            rows = client.lookup({"f": singles([1] * 8192)})["f"]
        assert rows.nbytes == 512 * MIB and rows[::99, ::99].all()
        with refused("the limit is 536870912. Split it, or raise the server's --max-reply-bytes", server):
            client.lookup({"f": singles([1] * 8193)})


def test_max_request_bytes(server, narrow):
    def padded(size):
        """With field 2000, which the server does not know."""
        request = lookup_request("narrow", {"f": singles([5])}).SerializeToString()
        length = size - len(request) - 6
        varint = bytes(length >> shift & 127 | 128 * (shift < 21) for shift in (0, 7, 14, 21))
        return request + b"\x82\x7d" + varint + bytes(length)

    with rude.channel_to(server.target) as channel:
        with capped(server, mib=700):
            reply = pb.LookupResponse.FromString(channel.unary_unary(rude.LOOKUP)(padded(64 * MIB)))
        assert reply.outputs["f"].data == np.float32(5).tobytes()
        with capped(server, 3), pytest.raises(grpc.RpcError, match=r"67108865 vs\. 67108864"):
            channel.unary_unary(rude.LOOKUP)(padded(64 * MIB + 1))
    with refused("--max-request-bytes", server, 256):
        narrow.lookup({"f": (np.full(8 * MIB, 2**40), [8 * MIB])})


def test_an_http_body(server):
    ids = np.zeros(4_000_000, np.int64)  # With their weights and the lengths, nearly 64 MiB.
    arrays = {"f.values": ids, "f.weights": ids.astype(np.float64), "f.lengths": np.array([len(ids)])}
    inputs = [
        {"name": name, "datatype": "FP64" if name == "f.weights" else "INT64", "shape": [len(array)]}
        | {"parameters": {"binary_data_size": array.nbytes}}
        for name, array in arrays.items()
    ]
    tail, path = b"".join(array.tobytes() for array in arrays.values()), "/v2/models/narrow/infer"
    head = json.dumps({"inputs": inputs}).encode().ljust(64 * MIB - len(tail))
    with capped(server, mib=1500):
        status, reply = http.call(server, path, head + tail, {"Inference-Header-Content-Length": str(len(head))})
    assert (status, reply["outputs"][0]["data"]) == (200, [0])
    with capped(server, 3, 64), http.sent(server, http.head(path, 64 * MIB + 1)) as connection:
        status, reply = http.reply_on(connection)
    assert status == 413 and "--max-request-bytes" in reply["error"]


def test_the_bytes_of_json(server):
    body = json.dumps({"sparse": {"f": [[7] * 2_000_000]}}).encode()
    with capped(server, mib=700):
        assert http.call(server, LOOKUP, body.ljust(8 * MIB))[1]["outputs"] == {"f": [[14_000_000]]}
    assert_http_refuses(server, LOOKUP, body.ljust(8 * MIB + 1), 413, "of JSON*the limit is 8*Split it")


def test_the_lists_of_json(server):
    def body(lists):
        """No valid request has so many, so the answer to the last one that is parsed is the limit on samples."""
        return json.dumps({"sparse": {"f": [[]] * (lists - 3)}}).encode()

    assert_http_refuses(server, LOOKUP, body(524_288), 413, "524285 samples*--max-samples", 256)
    assert_http_refuses(server, LOOKUP, body(524_289), 413, "524289 lists and objects*524288*Split it")


def test_the_numbers_of_an_answer_in_json(server):
    path = "/models/wide/lookup"
    with capped(server, mib=500):
        assert np.sum(http.call(server, path, {"sparse": {"f": [1] * 256}})[1]["outputs"]["f"]) == 4_194_304
    assert_http_refuses(server, path, {"sparse": {"f": [1] * 257}}, 413, "limit for JSON is 4194304*Split", 128)


def test_candidates(server):
    path, body = "/models/weighted/rank", {"sparse": {"user": {"ids": [1], "weights": [1]}}}
    with client_of(server, "weighted") as client:
        with capped(server):
            scores = client.rank(None, USER, [111] * 10_000)["default"]
        np.testing.assert_allclose(scores, client.rank(None, USER, [111])["default"].repeat(10_000), rtol=1e-5)
    body["candidates"] = [111] * 10_001
    assert_http_refuses(server, path, body, 413, "10001 candidates, and the limit is 10000. Split it")


def test_the_size_of_an_item(server):
    """An id and its weight take 8 bytes, and the record's header 16."""
    with client_of(server, "weighted") as client:
        with capped(server):
            client.update(items=weighted_items([7], 8190))
        whole = USER | {"tags": weighted_bags(1, 8190), "words": weighted_bags(1, 0)}
        np.testing.assert_allclose(
            client.rank(None, USER, [7])["default"], client.predict(None, whole)["default"], 1e-5
        )
        with refused(r"Item 7 takes .*, and the limit is 64.* Cut its longest bags", server):
            client.update(items=weighted_items([7], 8191))


def test_the_rows_of_an_update(server, narrow):
    def rows(count):
        return {"f": (np.arange(count), (np.arange(count) % 8)[:, None])}

    with capped(server, mib=500):
        assert narrow.update(rows(699_029)).update_sequence
    with refused("699030 rows, and the limit is 699029 .* Split it, or raise the server's --update-index", server, 256):
        narrow.update(rows(699_030))


def test_the_bytes_of_an_updates_rows(tmp_path):
    """The default takes eight requests' worth of rows, so only a small index lets a batch reach this limit."""
    coldrow.export_tables(tmp_path / "m", [coldrow.Table("f", np.ones((100, 16384), np.float32), dtype="fp32")])
    settings = {"state_dir": tmp_path / "state", "update_index_size": "1MiB", "cache_size": "1MiB"}
    with ServerProcess(tmp_path / "m", **settings) as server, client_of(server, "m") as client:
        with capped(server):
            client.update({"f": (range(64), np.zeros((64, 16384)))})
        with refused("65 rows, and the limit is 64 .* --update-index-size", server):
            client.update({"f": (range(65), np.zeros((65, 16384)))})


def test_small_items_with_large_records_count_by_their_records(tmp_path):
    """These items have 5 MB, and their records would have 300."""
    shutil.copytree(CORPUS / "weighted", tmp_path / "m")
    settings = {"state_dir": tmp_path / "state", "request_memory": "256MiB", "cache_size": "1MiB"}
    with ServerProcess(tmp_path / "m", **settings) as server, client_of(server, "m") as client:
        with capped(server):
            client.update(items=weighted_items(range(20_000), 0))
        with refused("The request needs .* Split it, or raise the server's --request-memory", server, 128):
            client.update(items=weighted_items(range(200_000), 0))


def test_the_names_of_a_publisher_and_a_lineage(server, narrow):
    row = {"f": ([0], [[0]])}
    with capped(server):
        assert not narrow.update(row, publisher="é" * 128, sequence=1, lineage="é" * 128).duplicate
    with refused("A publisher's name has up to 256 bytes", server):
        narrow.update(row, publisher="é" * 128 + "x", sequence=2)
    with refused("in 1 to 256 bytes"):
        narrow.update(row, lineage="é" * 128 + "x")


def test_max_side_versions(server):
    with AdminClient(server.target) as admin:
        with capped(server):
            assert len(admin.split("wide", {4: 50, 3: 25, 2: 25}).split.shares) == 3
        with refused("The split has 4 versions.* --max-side-versions allows 2", server):
            admin.split("wide", dict.fromkeys([1, 2, 3, 4], 25))


@pytest.mark.parametrize(
    ("method", "message", "most", "cause"),
    [
        (rude.WATCH, b"", 256, "Use Check instead of Watch"),
        ("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", b"\x3a\x00", 16, "using reflection"),
        (rude.STREAM_UPDATES, update_request("narrow", None, None, "p", None).SerializeToString(), 256, "Send fewer"),
    ],
    ids=["watches", "reflection", "updates"],
)
def test_open_streams(server, method, message, most, cause):
    """An idle stream of reflection may give way to the new one instead."""
    with rude.channel_to(server.target) as channel, contextlib.ExitStack() as open_ones:
        ended = queue.SimpleQueue()

        def opened():
            messages = queue.SimpleQueue()
            messages.put(message)
            messages.put(None) if method == rude.WATCH else open_ones.callback(messages.put, None)
            call = channel.stream_stream(method)(iter(messages.get, None))
            call.add_done_callback(ended.put)
            return call

        with capped(server):
            calls = []
            for _ in range(most):
                calls.append(opened())
                next(calls[-1])
        assert ended.empty() and rude.health_of(server.target) == rude.SERVING
        with capped(server, 3, 64):
            last = opened()
            call = ended.get(timeout=90)
        if call is last:
            assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and cause in call.details()
        else:
            assert most == 16 and call.code() == grpc.StatusCode.DEADLINE_EXCEEDED and next(last)
