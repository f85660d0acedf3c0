"""Batching, overload, limits and draining. A gate holds the batches, so no test races the server."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

import coldrow
from coldrow.process import ServerProcess
from coldrow.protos.coldrow_v1_pb2_grpc import InferenceStub
from tests.support.reference import assert_close
from tests.support.servers import (
    DIM,
    Gate,
    events,
    eventually,
    export_rows,
    lookup_request,
    metrics,
    rows_of,
    singles,
    table_file,
    wipe_rows,
)

MAX_QUEUE, MAX_BATCH, MAX_SAMPLES, MAX_IDS, MAX_REPLY_BYTES = 8, 20, 1000, 5000, 100_000
PLUG = ("plug", {"item": singles([0])})


class Picks(torch.nn.Module):
    """An index past the end fails only when the batch runs."""

    def forward(self, dense, embeddings):
        return embeddings["item"].gather(1, dense)


class Softmax(torch.nn.Module):
    def forward(self, dense, embeddings):
        return (embeddings["item"][:, :1] + dense).softmax(0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("batching")
    table = coldrow.Table("item", rows_of(1), dtype="fp32")
    coldrow.export_tables(path / "picks", [table], dense=Picks(), example_dense=np.array([[0], [3]]))
    coldrow.export_tables(path / "softmax", [table], dense=Softmax(), example_dense=np.array([[0.5], [3.0]]))
    export_rows(path / "plug", item=1)
    export_rows(path / "cold", item=1)
    export_rows(path / "pair", item=1, user=2)
    return path


@pytest.fixture(scope="module")
def gate(folder):
    return Gate(folder)


@pytest.fixture(scope="module")
def server(folder, gate):
    limits = {"max_samples": MAX_SAMPLES, "max_ids": MAX_IDS, "max_reply_bytes": MAX_REPLY_BYTES}
    queue = {"max_queue": MAX_QUEUE, "max_batch": MAX_BATCH, "max_queue_ms": 1e6}
    more = {"cache_size": "8MiB", "max_request_bytes": "1MiB", "poll_seconds": 0}
    with ServerProcess(folder, **limits, **queue, **more, **gate.settings) as running:
        yield running


@pytest.fixture
def connect(server):
    clients = []
    yield lambda model: clients.append(coldrow.Client(server.target, model, retries=0)) or clients[-1]
    for client in clients:
        client.close()


def pick(enqueue, client, ids, column):
    return enqueue(client.predict, np.full((len(ids), 1), column), {"item": singles(ids)})


def test_waiting_requests_are_merged_up_to_the_limit_and_get_their_own_answers(server, gate, connect):
    client, before = connect("picks"), metrics(server)
    ids = np.split(np.arange(30), [1, 6, 10, 20, 22])
    with gate.shut(server, *PLUG) as enqueue:
        futures = [pick(enqueue, client, row, column) for column, row in enumerate(ids)]
    for column, (row, future) in enumerate(zip(ids, futures, strict=True)):
        assert_close(future.result()["default"], rows_of(1)[row, column, None])
    gained = metrics(server).since(before)
    assert [gained.total(f"batch_requests_{part}", model="picks") for part in ("count", "sum")] == [2, 6]


def test_merged_lookups_keep_their_own_features_and_shared_inputs(server, gate, connect):
    client, before = connect("pair"), metrics(server)
    with gate.shut(server, *PLUG) as enqueue:
        ranking = enqueue(client.lookup, {"user": singles([9]), "item": singles([1, 2, 3])}, shared=["user"])
        only_user = enqueue(client.lookup, {"user": singles([4, 5])})
    assert_close(ranking.result()["user"], rows_of(2)[[9, 9, 9]])
    assert_close(ranking.result()["item"], rows_of(1)[1:4])
    assert list(only_user.result()) == ["user"]
    assert_close(only_user.result()["user"], rows_of(2)[4:6])
    assert metrics(server).since(before).total("batch_requests_count", model="pair") == 1


def test_bad_requests_do_not_fail_their_batch_mates(server, gate, connect):
    client = connect("picks")
    with gate.shut(server, *PLUG) as enqueue:
        first = pick(enqueue, client, [1], 0)
        bad = [pick(enqueue, client, [2], DIM), pick(enqueue, client, [10**6], 0)]
        last = pick(enqueue, client, [3], 0)
    assert all(isinstance(future.exception(), coldrow.InvalidArgumentError) for future in bad)
    assert_close(np.concatenate([first.result()["default"], last.result()["default"]]), rows_of(1)[[1, 3], :1])


def test_a_model_that_mixes_samples_is_not_merged(server, gate, connect):
    client = connect("softmax")
    assert not client.metadata().batchable
    with gate.shut(server, *PLUG) as enqueue:
        futures = [enqueue(client.predict, np.zeros((3, 1)), {"item": singles([n, 7, 8])}) for n in range(4)]
    for n, future in enumerate(futures):
        assert_close(future.result()["default"], torch.from_numpy(rows_of(1)[[n, 7, 8], :1]).softmax(0))


def test_the_next_batch_is_read_while_a_dense_part_runs(server, gate, connect):
    client, before = connect("picks"), metrics(server)
    with ThreadPoolExecutor(2) as pool, gate.dense_shut() as in_dense_part:
        first = pick(pool.submit, client, [1000], 0)
        eventually(in_dense_part)
        second = pick(pool.submit, client, [2000], 0)
        eventually(lambda: metrics(server).since(before).total("ssd_reads_total", model="picks") == 2)
        assert in_dense_part() == 1 and not first.done()
    assert_close(second.result()["default"], rows_of(1)[[2000], :1])


def test_cancelled_and_expired_requests_cost_no_read(server, gate, connect):
    request, before = lookup_request("cold", {"item": singles([100, 2000])}), metrics(server)
    with grpc.insecure_channel(server.target) as channel, gate.shut(server, *PLUG):
        stub = InferenceStub(channel)
        cancelled = stub.Lookup.future(request)
        eventually(lambda: metrics(server).total("queue_depth") == 1)
        cancelled.cancel()
        with pytest.raises(grpc.RpcError) as expired:
            stub.Lookup(request, timeout=0.5)
        # This follows the cancellations on their connection, so the server has seen them when it answers.
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert expired.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    eventually(lambda: metrics(server).since(before).total("requests_total", status="DEADLINE_EXCEEDED"))
    connect("cold").lookup({"item": singles([3000])})
    gained = metrics(server).since(before)
    assert gained.total("lookups_total", model="cold") == gained.total("ssd_reads_total", model="cold") == 1


def test_a_missed_deadline_is_a_typed_error(server, gate, connect):
    with gate.shut(server, *PLUG), pytest.raises(coldrow.DeadlineExceededError) as caught:
        connect("plug").lookup(PLUG[1], timeout=0.1)
    assert isinstance(caught.value, TimeoutError)
    eventually(lambda: not metrics(server).total("queue_depth"))


def test_a_full_queue_refuses_at_once_and_the_server_recovers(server, gate, connect):
    client, before = connect("pair"), metrics(server)
    with gate.shut(server, *PLUG) as enqueue, grpc.insecure_channel(server.target) as channel:
        queued = [enqueue(client.lookup, {"item": singles([n])}) for n in range(MAX_QUEUE)]
        for _ in range(3 * MAX_QUEUE):
            with pytest.raises(coldrow.ResourceExhaustedError, match=r"overloaded.*--max-queue"):
                client.lookup({"item": singles([1])})
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
        assert metrics(server).total("queue_depth") == MAX_QUEUE
    assert_close(np.concatenate([future.result()["item"] for future in queued]), rows_of(1)[:MAX_QUEUE])
    assert_close(client.lookup({"item": singles([1])})["item"], rows_of(1)[1:2])
    assert metrics(server).since(before).total("requests_total", status="RESOURCE_EXHAUSTED") == 3 * MAX_QUEUE


def one_bag(ids):
    return {"item": (np.zeros(ids, np.int64), [ids])}


def empty_bags(samples, *features):
    return dict.fromkeys(features, ([], [0] * samples))


MOST_PAIRS = MAX_REPLY_BYTES // (2 * DIM * 4)


@pytest.mark.parametrize(
    ("model", "within", "beyond", "flag"),
    [
        ("plug", empty_bags(MAX_SAMPLES, "item"), empty_bags(MAX_SAMPLES + 1, "item"), "--max-samples"),
        ("plug", one_bag(MAX_IDS), one_bag(MAX_IDS + 1), "--max-ids"),
        ("pair", empty_bags(MOST_PAIRS, "item", "user"), empty_bags(MOST_PAIRS + 1, "item", "user"), "--max-reply"),
        ("plug", one_bag(MAX_IDS), one_bag(2**17), "--max-request-bytes"),
    ],
)
def test_a_limit_refuses_and_names_its_flag(connect, model, within, beyond, flag):
    client = connect(model)
    with pytest.raises(coldrow.ResourceExhaustedError, match=flag):
        client.lookup(beyond)
    assert len(client.lookup(within)["item"]) == len(within["item"][1])


@pytest.mark.parametrize(
    ("name", "count", "flag"),
    [
        ("item.values", MAX_IDS + 1, "--max-ids"),
        ("item.weights", MAX_IDS + 1, "--max-ids"),
        ("item.lengths", MAX_SAMPLES + 1, "--max-samples"),
        ("dense", MAX_REPLY_BYTES + 1, "--max-reply-bytes"),
    ],
)
def test_typed_contents_meet_the_limits_before_they_are_decoded(server, name, count, flag):
    request = service_pb2.ModelInferRequest(model_name="picks")
    # Decoding would fail in another way, as INT8 cannot hold these.
    request.inputs.add(name=name, datatype="INT8", shape=[count]).contents.int_contents.extend([999] * count)
    with grpc.insecure_channel(server.target) as channel, pytest.raises(grpc.RpcError, match=flag) as caught:
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_slow_request_is_logged_with_its_id_stages_and_reads(server, gate, connect):
    with gate.shut(server, *PLUG) as enqueue:
        time.sleep(1)  # The log takes ten lines a second, and earlier tests may have used this second's.
        future = enqueue(connect("picks").predict, [[0]], {"item": singles([3999])}, request_id='a"b')
        time.sleep(0.25)  # The default of --slow-ms.
    future.result()
    (line,) = eventually(lambda: events(server, "slow request", request_id='a"b'))
    assert (line["model"], line["version"], line["reads"], line["samples"]) == ("picks", 1, 1, 1)
    assert line["total_ms"] >= line["queue_ms"] >= 250
    assert line["sparse_ms"] > 0 and line["dense_ms"] > 0


def test_a_file_damaged_while_serving_is_named_and_never_gives_a_wrong_vector(tmp_path, gate):
    version = export_rows(tmp_path / "items", item=1)
    export_rows(tmp_path / "plug", item=1)
    file = table_file(version)
    with (
        ServerProcess(tmp_path, cache_size="8MiB", **gate.settings) as server,
        coldrow.Client(server.target, "items") as client,
    ):
        client.lookup({"item": singles([1])})
        wipe_rows(file)
        with gate.shut(server, *PLUG) as enqueue:
            cached, damaged = (enqueue(client.lookup, {"item": singles([n])}) for n in (1, 1000))
        assert_close(cached.result()["item"], rows_of(1)[1:2])
        with pytest.raises(coldrow.StorageError, match=str(file)):
            damaged.result()

        file.write_bytes(bytes(4096))
        with pytest.raises(coldrow.StorageError, match=str(file)) as truncated:
            client.lookup({"item": singles([3000])})
        assert truncated.value.code() == grpc.StatusCode.DATA_LOSS
        assert str(file) in eventually(lambda: events(server, "request failed"))[0]["error"]


@pytest.mark.parametrize("dispatch", ["auto", "threads"])
def test_a_long_expected_wait_refuses_and_sigterm_finishes_what_was_accepted(folder, gate, dispatch):
    settings = {"cache_size": "8MiB", "max_queue_ms": 0, "drain_seconds": 600, "dispatch": dispatch}
    with (
        ServerProcess(folder / "plug", **settings, **gate.settings) as server,
        coldrow.Client(server.target, retries=0) as client,
    ):
        client.lookup(PLUG[1])  # From this the server learns what a request costs.
        with gate.shut(server, *PLUG) as enqueue:
            queued = enqueue(client.lookup, {"item": singles([5])})
            with pytest.raises(coldrow.ResourceExhaustedError, match="--max-queue-ms"):
                client.lookup(PLUG[1])
            server.process.terminate()
            eventually(lambda: refuses_connections(server))
            assert server.process.poll() is None
        assert_close(queued.result()["item"], rows_of(1)[5:6])
        assert server.process.wait(90) == 0


def refuses_connections(server):
    with coldrow.Client(server.target, retries=0) as client:
        try:
            client.metadata()
        except coldrow.ColdrowError as error:
            return isinstance(error, coldrow.UnavailableError)
    return False
