"""The HTTP port, through curl, Triton's client and bare sockets."""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.process import ServerProcess
from coldrow.wire.json_values import parsed_bytes
from tests.catalog.shop import World
from tests.rpc.test_protocols import kserve_arrays
from tests.support import rude
from tests.support.http import as_json, call, head, post, reply_on, sent
from tests.support.reference import assert_close
from tests.support.servers import Gate, eventually, export_rows, metrics, rows_of, singles

WIDE_IDS = [2**63 - 1, 2**63 - 2, -(2**63), 2**53 + 1, -1]
LOOKUP, INFER = "/models/items/lookup", "/v2/models/items/infer"
ONE = {"sparse": {"item": [5]}}
CONNECTIONS = 48


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def world():
    return World(20)


@pytest.fixture(scope="module")
def web(tmp_path_factory, models, server, gate, world):
    folder = tmp_path_factory.mktemp("web")
    world.export(folder / "shop")
    for name in ("dlrm", "sums", "items"):
        shutil.copytree(models / name, folder / name)
    for seed in (1, 2):
        export_rows(folder / "a b", item=seed)
    coldrow.export_tables(folder / "wide", [coldrow.Table("id", rows_of(5, 5), ids=np.array(WIDE_IDS), dtype="fp32")])
    limits = {"request_memory": "64MiB", "max_connections": CONNECTIONS, "max_request_bytes": "10MiB"}
    with ServerProcess(folder, cache_size="8MiB", http_port=0, **limits, **gate.settings) as running:
        yield running


@pytest.fixture(autouse=True)
def all_is_given_back(web):
    yield
    eventually(lambda: web.process.poll() is not None or used_bytes(web) == 0)
    assert not [event for event in web.events if event.get("level", "error") == "error"]


@pytest.fixture(params=["http", "grpc"])
def tritons(web, request):
    """Triton's client, and its module."""
    module, port = (triton, web.http_port) if request.param == "http" else (triton_grpc, web.port)
    with module.InferenceServerClient(f"127.0.0.1:{port}") as client:
        yield client, module


def used_bytes(server):
    return metrics(server).total("request_memory_used_bytes")


def inputs_of(module, arrays, **keywords):
    return [
        module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, **keywords)
        for name, array in arrays.items()
    ]


def tensor(name, datatype, data):
    return {"name": name, "datatype": datatype, "shape": [len(data)], "data": data}


@pytest.mark.long
def test_without_the_port_nothing_of_it_is_imported(server):
    imported = {event["event"].rpartition("|")[2].strip() for event in server.events}
    assert "coldrow.rpc.calls" in imported and not imported & {"aiohttp", "orjson", "coldrow.rpc.http"}


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH")
@pytest.mark.parametrize(
    "flags", [[], ["--http2"], ["-H", "Transfer-Encoding: chunked"], ["-H", "Expect: 100-continue"]]
)
def test_curl_predicts(web, dlrm, flags):
    batch = dlrm.batch(5)
    body = json.dumps(as_json(*batch), default=np.ndarray.tolist)
    line = ["curl", "-sS", "--noproxy", "*", *flags, f"127.0.0.1:{web.http_port}/models/dlrm/predict", "-d", body]
    answer = json.loads(subprocess.check_output(line))
    assert_close(np.array(answer.pop("outputs")["default"]), dlrm.expected(*batch))
    assert answer == {"model": "dlrm", "version": 1, "update_sequence": 0}


def test_the_description_fits_the_requests_and_the_paths(web):
    _, description = call(web, "/openapi.json")
    request = {
        "dense": [[1, 0, 0.5], [0, 0, 0]],
        "sparse": {"clicks": {"ids": [5, "6"], "weights": [0.5, 2]}, "page": [7, [8, 9]]},
        "shared": ["clicks"],
    }
    status, answer = call(web, "/models/sums/predict", request)
    pages = [rows_of(4)[7], rows_of(4)[8:10].sum(0)]
    assert_close(np.array(answer["outputs"]["vector"]), 0.5 * rows_of(3)[5] + 2 * rows_of(3)[6] + pages)
    for name, document in (("PredictRequest", request), ("Answer", answer)):
        jsonschema.validate(document, description | {"$ref": f"#/components/schemas/{name}"})
    for path, verbs in description["paths"].items():
        if "get" in verbs:
            status, reply = call(web, path.format(model="sums", version=1))
            assert status == 200 and "error" not in reply, path
        elif "load" not in path:
            assert call(web, path.format(model="sums", version=1), {})[0] in (200, 400), path


def test_ids_keep_their_64_bits(web):
    unsigned = [value % 2**64 for value in WIDE_IDS]
    for ids in (WIDE_IDS, unsigned, list(map(str, unsigned)), [*WIDE_IDS[:3], *unsigned[3:]]):
        _, answer = call(web, "/models/wide/lookup", {"sparse": {"id": ids}})
        np.testing.assert_array_equal(np.float32(answer["outputs"]["id"]), rows_of(5, 5))
        for datatype in ("INT64", "UINT64"):
            inputs = [tensor("id.values", datatype, ids), tensor("id.lengths", "INT32", [1] * 5)]
            _, answer = call(web, "/v2/models/wide/infer", {"inputs": inputs})
            np.testing.assert_array_equal(np.float32(answer["outputs"][0]["data"]), rows_of(5, 5).ravel())


@pytest.mark.parametrize(("raw_in", "raw_out"), [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize("samples", [8, 5000])
def test_tritons_client_predicts(web, dlrm, raw_in, raw_out, samples):
    batch = dlrm.batch(samples)
    with triton.InferenceServerClient(f"127.0.0.1:{web.http_port}") as client:
        inputs = inputs_of(triton, kserve_arrays(*batch), binary_data=raw_in)
        for _ in range(2):  # On one connection.
            result = client.infer("dlrm", inputs, "1", [triton.InferRequestedOutput("default", raw_out)], "r1")
    assert_close(result.as_numpy("default"), dlrm.expected(*batch))
    assert (result.get_response()["id"], "data" in result.get_output("default")) == ("r1", not raw_out)


@pytest.mark.parametrize("written", [int, str, lambda item: item % 2**64])
def test_rank_in_plain_json_writes_ids_as_they_were_sent(web, world, written):
    ids, scores = [written(item) for item in world.items], world.scores(list(world.items))
    request = {"dense": [0.5, -1], "sparse": {"user": 5, "history": [1, 2, 250]}, "candidates": [written(1), *ids]}
    status, refusal = call(web, "/models/shop/rank", request)
    assert status == 400 and "no item 1" in refusal["error"]
    outputs = call(web, "/models/shop/rank", request | {"top_k": 5, "unknown": "skip"})[1]["outputs"]
    assert outputs["candidates"] == [ids[place] for place in np.argsort(-scores)[:5]]
    assert outputs["unknown_candidates"] == [written(1)]
    assert_close(np.array(outputs["default"]), np.sort(scores)[::-1][:5])


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_rank_through_kserve(tritons, world, dtype):
    client, module = tritons
    ids, scores = np.array(list(world.items)).view(dtype), world.scores(list(world.items))
    user = kserve_arrays(world.user_dense, {name: coldrow.bags([bag]) for name, bag in world.user.items()})
    inputs = inputs_of(module, user | {"candidates": ids})
    assert_close(client.infer("shop", inputs).as_numpy("default"), scores)
    best = client.infer("shop", inputs, outputs=[module.InferRequestedOutput("candidates")], parameters={"top_k": 3})
    assert best.as_numpy("candidates").tolist() == ids[np.argsort(-scores)[:3]].tolist()
    for model, sent_inputs, message in (
        ("shop", inputs[:-1], "needs the input 'cand"),
        ("dlrm", inputs[-1:], "no catalog"),
    ):
        with pytest.raises(InferenceServerException, match=message):
            client.infer(model, sent_inputs, parameters={"top_k": 3})


def test_a_named_version_is_loaded_beside(web):
    _, answer = call(web, "/models/a%20b/lookup", ONE | {"version": 1})
    assert_close(np.array(answer["outputs"]["item"]), rows_of(1)[5:6])
    assert call(web, "/models/a%20b/lookup", ONE)[1]["version"] == 2


def test_configuration_and_statistics(tritons):
    client, module = tritons
    as_dict = {"as_json": True} if module is triton_grpc else {}

    def statistics():
        (found,) = client.get_inference_statistics("items", "1", **as_dict)["model_stats"]
        counts = [found["inference_stats"][name].get("count", 0) for name in ("success", "fail", "queue")]
        return np.array([found.get("inference_count", 0), found.get("execution_count", 0), *counts], int)

    config = client.get_model_config("sums", **as_dict)
    config = config.get("config", config)
    assert config["input"][0]["data_type"] == "TYPE_FP32" and list(map(int, config["input"][0]["dims"])) == [-1, 3]
    assert [output["name"] for output in config["output"]] == ["score", "vector"]
    assert "statistics" in client.get_server_metadata(**as_dict)["extensions"]
    before = statistics()
    client.infer("items", inputs_of(module, kserve_arrays(None, {"item": singles([1, 2, 3])})))
    with pytest.raises(InferenceServerException, match="'item'"):
        client.infer("items", inputs_of(module, kserve_arrays(None, {"item": singles([10**9])})))
    assert (statistics() - before).tolist() == [3, 1, 1, 1, 1]
    with pytest.raises(InferenceServerException, match="no version 7 loaded"):
        client.get_inference_statistics("items", "7")


def test_the_repository(tritons):
    client, module = tritons

    def states():
        index = client.get_model_repository_index(**{"as_json": True} if module is triton_grpc else {})
        return [
            (m["version"], m["state"])
            for m in (index["models"] if module is triton_grpc else index)
            if m["name"] == "a b"
        ]

    client.unload_model("a b", unload_dependents=True)
    assert not client.is_model_ready("a b") and states() == [("1", "UNAVAILABLE"), ("2", "UNAVAILABLE")]
    with pytest.raises(InferenceServerException, match="'config'"):
        client.load_model("a b", config='{"max_batch_size": 8}')
    client.load_model("a b")
    assert client.is_model_ready("a b") and states() == [("1", "UNAVAILABLE"), ("2", "READY")]
    assert client.is_server_live() and client.is_server_ready()


def test_a_parameter_that_would_change_the_answer_is_refused(tritons):
    client, module = tritons
    inputs = inputs_of(module, kserve_arrays(None, {"item": singles([1])}))
    in_memory, into_memory = module.InferInput("item.values", [1], "INT64"), module.InferRequestedOutput("item")
    for one in (in_memory, into_memory):
        one.set_shared_memory("region", 8)
    for keywords, name in [
        ({"outputs": [module.InferRequestedOutput("item", class_count=2)]}, "classification"),
        ({"outputs": [into_memory]}, "shared_memory"),
        ({"inputs": [in_memory, inputs[1]]}, "shared_memory"),
        ({"sequence_id": 7}, "sequence_id"),
        ({"parameters": {"min_update_sequence": "3"}}, "min_update_sequence"),
        ({"parameters": {"shared": 1}}, "shared"),
    ]:
        with pytest.raises(InferenceServerException, match=f"parameter '{name}"):
            client.infer("items", **{"inputs": inputs} | keywords)
    assert client.infer("items", inputs, priority=3, parameters={"mine": 1}).as_numpy("item").shape == (1, 16)
    with pytest.raises(InferenceServerException, match="ran out of time"):
        client.infer("items", inputs, timeout=1)


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "message"),
    [
        (LOOKUP, b"{'sparse': 1}", None, 400, "not valid JSON.*column 2"),
        (LOOKUP, b"[" * 20_000, None, 400, "not valid JSON"),
        (LOOKUP, b'{"sparse": {"item": ' + b"[" * 500 + b"]" * 500 + b"}}", None, 400, "one is a list"),
        (LOOKUP, b"[" + b"[]," * 600_000, None, 413, "600001 lists"),
        (LOOKUP, b"[" + b"0," * 500_000, None, 413, "needs .* of memory"),
        (LOOKUP, {"sparse": {"item": [1] * 65537}}, None, 413, "--max-samples"),
        (LOOKUP, {"sparse": {"item": [1.0]}}, None, 400, "integers of up to 64 bits, and one is 1.0"),
        ("/models/dlrm/predict", {"dense": [["0.5"]]}, None, 400, "must be numbers.*without quotes"),
        (LOOKUP, {"sparce": {}}, None, 400, "Did you mean 'sparse'"),
        (LOOKUP, ONE, {"Content-Encoding": "gzip"}, 400, "uncompressed"),
        (LOOKUP, ONE, {f"X-{n}": "x" * 8000 for n in range(10)}, 431, "32 KiB"),
        (LOOKUP, None, None, 405, "takes POST"),
        (INFER, b"{}", {"Inference-Header-Content-Length": "3"}, 400, "within the 2 bytes"),
        (INFER, {"inputs": [tensor("item.values", "INT8", [128])]}, None, 400, "int8 cannot hold"),
        (INFER, {"inputs": [], "outputs": [{"name": "x"}]}, None, 400, "no output 'x'"),
        ("/models/itms/lookup", ONE, None, 404, "Did you mean 'items'"),
        ("/predict", ONE, None, 404, "/openapi.json"),
        ("/v2/repository/models/items/unload", b"", {"Origin": "null"}, 403, "web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests(web, path, body, headers, status, message):
    refusal = call(web, path, body, headers)
    assert refusal[0] == status and re.search(message, refusal[1]["error"]), refusal


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (head(LOOKUP, 1 << 40), 413),  # Refused before any of its body has come.
        (b"\x16\x03\x01\x02\x00\x01\x00\r\n\r\n", 400),
        (f"POST {LOOKUP} HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n".encode(), 400),
    ],
)
def test_bad_framing(web, data, status):
    with sent(web, data) as connection:
        found, reply = reply_on(connection)
    assert found == status and reply["error"]


def test_json_has_a_limit_whatever_the_memory():
    with pytest.raises(coldrow.ResourceExhaustedError, match=r"of JSON.*binary form"):
        parsed_bytes(b" " * (9 << 20))


def test_stalled_uploads_count_and_give_way(web):
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(sent(web, head(LOOKUP, 9 << 20) + bytes(4 << 20))) for _ in range(3)]
        eventually(lambda: used_bytes(web) >= 3 * 3 * (4 << 20))
        status, refusal = call(web, INFER, bytes(4 << 20))
        assert status == 429 and "--request-memory" in refusal["error"]
        assert call(web, LOOKUP, ONE)[0] == 200 and rude.health_of(web.target) == rude.SERVING
        assert [reply_on(connection)[0] for connection in stalled] == [408] * 3


def test_an_unread_reply_counts_and_gives_way(web):
    dropped = metrics(web).total("dropped_transfers_total", kind="reply")
    with sent(web, post(LOOKUP, {"sparse": {"item": [5] * 32_000}})):  # Its reply is more than the sockets buffer.
        eventually(lambda: 8 << 20 < used_bytes(web) < 16 << 20)
        with contextlib.ExitStack() as stack:

            def was_dropped():
                stack.enter_context(sent(web, head(LOOKUP, 9 << 20) + bytes(8 << 20)))  # It makes memory short.
                return metrics(web).total("dropped_transfers_total", kind="reply") > dropped

            eventually(was_dropped, pause=0.5)


def test_probes_get_through_idle_connections_and_a_stuck_queue(web, gate):
    with contextlib.ExitStack() as stack:
        with gate.shut(web, "items", {"item": singles([1])}):
            queued = [stack.enter_context(sent(web, post(LOOKUP, ONE))) for _ in range(CONNECTIONS // 2)]
            eventually(lambda: metrics(web).total("queue_depth") == len(queued))
            idle = [stack.enter_context(sent(web, b"GET /v2 HT")) for _ in range(CONNECTIONS)]
            assert call(web, "/v2/health/ready") == (200, {"ready": True})
            assert call(web, LOOKUP, ONE)[0] == 429
            with contextlib.suppress(ConnectionResetError):
                assert idle[0].recv(1) == b""
            queued.pop().close()
            before = metrics(web)
        assert {reply_on(connection)[0] for connection in queued} == {200}
        gained = metrics(web).since(before)
        assert gained.total("batch_requests_count") == 3  # The two that were held, and one for all of these.
        assert gained.by("status", "requests_total", method="http/Lookup")["OK"] == len(queued)


def test_a_shadow_gets_no_copies_while_the_queue_is_backed_up(web, gate):
    def copies():
        return Counter(metrics(web).by("status", "version_requests_total", role="shadow"))

    with AdminClient(web.target) as admin:
        admin.split("a b", {2: 100}, shadow=1)
        with gate.shut(web, "a b", {"item": singles([5])}) as enqueue:
            waiting = [enqueue(call, web, "/models/a%20b/lookup", ONE) for _ in range(3)]
            time.sleep(0.2)  # The queue counts as backed up once it has stood still for a moment.
        assert [(status, answer["version"]) for status, answer in (one.result() for one in waiting)] == [(200, 2)] * 3
        eventually(lambda: copies().total() == Gate.BATCH_THREADS + 3)
        before = copies()
        assert before["SKIPPED"] and before.keys() <= {"OK", "SKIPPED"}
        call(web, "/models/a%20b/lookup", ONE)
        eventually(lambda: copies()["OK"] == before["OK"] + 1)
        admin.pin("a b", None)


def test_draining_finishes_what_was_accepted(web, gate):
    """It ends the server, and so comes last."""
    request = post(LOOKUP, ONE)
    with ThreadPoolExecutor() as pool, sent(web) as idle, sent(web, request[:-5]) as arriving:
        with gate.sparse_shut() as held:
            running = pool.submit(call, web, LOOKUP, ONE)
            eventually(held)
            web.process.send_signal(signal.SIGTERM)
            assert idle.recv(1) == b""
            with pytest.raises(ConnectionRefusedError):
                sent(web)
            arriving.sendall(request[-5:])
        assert running.result()[0] == reply_on(arriving)[0] == 200
    assert web.process.wait(60) == 0
