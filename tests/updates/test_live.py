"""Live updates on a real server, against dictionaries."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import coldrow
from coldrow.bundle.encoding import encode
from coldrow.clients.updates import update_request
from coldrow.process import ServerProcess
from coldrow.protos.coldrow_v1_pb2_grpc import UpdatesStub
from tests.support.servers import command, eventually, singles
from tests.support.updates import (
    DIM,
    Mirror,
    connect,
    export_items,
    mirrored_tables,
    random_ids,
    random_rows,
    serve,
    writer_of,
)

ROWS = 600
TABLE_OPTIONS = {
    "ssd": {},
    "dram": {"storage": "cpu", "dtype": "fp16"},
    "rows": {"sharding": ("row_wise", 3), "storage": ["ssd", "cpu", "cuda"], "dtype": "fp32"},
    "columns": {"sharding": ("column_wise", [2, 6]), "dtype": "int4"},
    "virtual": {"sharding": ("row_wise", 3), "storage": ["ssd", "cpu", "ssd"]},
    "empty": {},
}


class Everything:
    """A model with a table of each kind."""

    def __init__(self, folder):
        self.random = np.random.default_rng(0)
        tables, self.ids, self.mirrors = mirrored_tables(self.random, TABLE_OPTIONS, ROWS)
        coldrow.export_tables(folder / "models/all", tables)

    def change(self, client, **keywords):
        rows, deletes = {}, {}
        for name in self.random.choice(list(TABLE_OPTIONS), 3, replace=False).tolist():
            ids = self.random.choice(self.ids[name], 30)
            rows[name] = (ids[:25], random_rows(self.random, 25))
            deletes[name] = np.setdiff1d(ids[25:], ids[:25])
            self.mirrors[name].update(*rows[name], deletes[name])
        return client.update(rows, deletes, **keywords)

    def assert_served(self, client):
        for name, mirror in self.mirrors.items():
            mirror.assert_served(client, name, self.ids[name])


@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.long), 2])
def test_every_update_is_seen_through_compactions_and_kills(workers, tmp_path):
    model = Everything(tmp_path)
    settings = {"update_index_size": "64KiB", "update_log_size": "64KiB", "cache_size": "32KiB", "workers": workers}
    with serve(tmp_path, **settings) as server, connect(server, connections=8, retries=50) as client:
        for step in range(60):
            if step == 40:
                writer_of(server).kill()
            done = model.change(client, publisher="trainer", sequence=step)
            assert client.lookup({"ssd": singles([0])}).update_sequence == done.update_sequence == step + 1
            model.assert_served(client)
        metrics = client.metrics()
        assert metrics.total("update_compactions_total") >= 3 and metrics.total("update_sequence") == 60
        eventually(lambda: client.metrics().total("update_log_bytes") <= 64 << 10)
        eventually(lambda: len(list(tmp_path.glob("state/updates/*/[bo]*s/*"))) == 2)
        model.change(client)
        server.process.kill()
    with serve(tmp_path, **settings | {"workers": 1}) as server, connect(server) as client:
        model.assert_served(client)
        assert client.update({"ssd": ([0], np.ones((1, DIM)))}, publisher="trainer", sequence=59) == (61, True)
        eventually(lambda: len(list(tmp_path.glob("state/updates/*/[bo]*s/*"))) == 2)


def test_a_request_sees_a_batch_wholly_or_not_at_all(tmp_path):
    ids, over = np.arange(200), threading.Event()
    zeros = np.zeros((200, DIM), np.float32)
    tables = [coldrow.Table("a", zeros, dtype="fp32"), coldrow.Table("b", zeros, dtype="fp32", ids=ids, storage="cpu")]
    coldrow.export_tables(tmp_path / "models/pair", tables)

    def read():
        while not over.is_set():
            answer = client.lookup({"a": singles(ids), "b": singles(ids)})
            assert {*answer["a"].ravel(), *answer["b"].ravel()} == {answer.update_sequence}

    settings = {"update_index_size": "256KiB", "cache_size": "8KiB"}
    with serve(tmp_path, **settings) as server, connect(server) as client, ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read) for _ in range(3)]
        try:
            for sequence in range(1, 80):
                client.update(dict.fromkeys("ab", (ids, zeros + sequence)))
        finally:
            over.set()
        for reader in readers:
            reader.result()
        assert client.metrics().total("update_compactions_total") >= 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("live")


@pytest.fixture(scope="module")
def model(folder):
    return Everything(folder)


@pytest.fixture(scope="module")
def server(folder, model):
    with serve(folder) as running:
        yield running


@pytest.fixture
def client(server):
    with connect(server) as connected:
        yield connected


ONE = np.ones((1, DIM), np.float32)


@pytest.mark.parametrize(
    ("rows", "deletes", "message"),
    [
        ({"sdd": ([1], ONE)}, None, "no table 'sdd'"),
        ({"dram": ([1], ONE[:, 1:])}, None, r"floats of the shape \[1, 8\]"),
        ({"dram": ([1, 2], ONE)}, None, r"For 2 id"),
        ({"rows": ([7], ONE * np.nan)}, None, "id 7 holds a NaN"),
        ({"virtual": ([7], ONE * np.inf)}, None, "id 7 holds a NaN"),
        ({"dram": ([7], ONE * 1e6)}, None, "fp16 cannot store"),
        ({"virtual": ([7], np.full((1, DIM + 4), 255, np.uint8))}, None, "holds a NaN"),
        ({"dram": ([ROWS], ONE)}, None, f"id {ROWS} is out of range"),
        ({}, {"dram": [-1]}, "id -1 is out of range"),
        ({"dram": ([1], ONE)}, {"dram": [1]}, "both given a row and deleted"),
        ({"virtual": ([1], ONE, [-1])}, None, "scores must be"),
        ({"virtual": ([1.0], ONE)}, None, "must be integers"),
        ({"virtual": ONE}, None, r"\(ids, rows\)"),
    ],
)
def test_a_bad_batch_changes_nothing(rows, deletes, message, client, model):
    before = client.metadata().update_sequence
    with pytest.raises(coldrow.InvalidArgumentError, match=message):
        client.update({"ssd": ([0], ONE)} | rows, deletes)
    assert client.metadata().update_sequence == before
    model.assert_served(client)


def test_a_batch_past_the_limit_names_the_flag(client):
    with pytest.raises(coldrow.ResourceExhaustedError, match="--update-index-size"):
        client.update(deletes={"empty": np.arange(10_000)})


def test_retries_and_late_batches_overwrite_nothing(client, model):
    def send(value, publisher, sequence):
        return client.update({"rows": ([5], ONE * value)}, publisher=publisher, sequence=sequence).duplicate

    assert [send(1, "a", 0), send(2, "a", 7), send(3, "b\n", 1), send(4, "a", 7), send(5, "a", 3)] == [0, 0, 0, 1, 1]
    model.mirrors["rows"].update([5], ONE * 3)
    model.assert_served(client)
    for publisher, sequence in (("a", None), (None, 9)):
        with pytest.raises(coldrow.InvalidArgumentError, match="both `publisher` and `sequence`"):
            send(6, publisher, sequence)


def test_streams_encoded_rows_and_asyncio(server, client, model):
    rows = random_rows(np.random.default_rng(1), 4)
    requests = [update_request("", {"ssd": ([n], encode(rows[n : n + 1], "int8"))}, None, None, None) for n in range(3)]
    requests.insert(2, update_request("", {"nothing": ([0], ONE)}, None, None, None))
    with grpc.insecure_channel(server.target) as channel:
        responses = UpdatesStub(channel).StreamUpdates(iter(requests))
        assert next(responses).update_sequence + 1 == next(responses).update_sequence
        with pytest.raises(grpc.RpcError, match="no table 'nothing'"):
            next(responses)

    async def update():
        async with coldrow.AsyncClient(server.target) as async_client:
            await async_client.update({"ssd": ([3], rows[3:])})

    asyncio.run(update())
    model.mirrors["ssd"].update([0, 1, 3], rows[[0, 1, 3]])
    model.assert_served(client)


def test_a_second_server_cannot_share_the_state_folder(server, folder):
    with pytest.raises(coldrow.UnavailableError, match="Another server uses the state folder"):
        serve(folder)


def test_updates_need_a_state_folder_and_an_admin(folder, model, tmp_path):
    (tmp_path / "tokens").write_text("secret")
    with ServerProcess(folder / "models", admin_token_file=tmp_path / "tokens") as server:
        with connect(server) as client, pytest.raises(coldrow.UnauthenticatedError):
            client.update({"ssd": ([0], ONE)})
        with connect(server, token="secret") as client, pytest.raises(coldrow.BundleError, match="--state-dir"):
            client.update({"ssd": ([0], ONE)})


def test_versions_keep_the_updates_that_they_lack(tmp_path):
    def values(**keywords):
        return client.lookup({"item": singles(range(4))}, **keywords)["item"][:, 0].tolist()

    zeros = np.zeros((4, DIM), np.float32)
    export_items(tmp_path, zeros, table={"dtype": "fp32"})
    with serve(tmp_path, workers=2) as server, connect(server, connections=4) as client:
        for row in range(3):
            client.update({"item": ([row], ONE * (row + 1))})
        client.compact("items")
        export_items(tmp_path, zeros + 9, table={"dtype": "fp16"}, update_sequence=1)
        client.load("items")
        assert (values(), values(version=1)) == ([9, 2, 3, 9], [1, 2, 3, 0])
        client.update({"item": ([3], ONE * 4)})
        assert (values(), values(version=1)) == ([9, 2, 3, 4], [1, 2, 3, 4])
        with pytest.raises(coldrow.InvalidArgumentError, match="up to 1 are part of version 2"):
            client.discard_updates("items", 0)

        done = command("models", "rollback", "--discard-after", 2, "--target", server.target)
        assert done.returncode == 0, done.stderr
        assert [values() for _ in range(4)] == [[1, 2, 0, 0]] * 4
        assert client.update({"item": ([3], ONE * 5)}).update_sequence == 5
        client.pin("items", None)
        assert values() == [9, 2, 9, 5]


def test_a_long_log_is_folded_into_a_new_version_and_a_trimmed_one_refuses_it(tmp_path):
    random = np.random.default_rng(0)
    ids, rows = random_ids(random, 4000), random_rows(random, 4000)
    export_items(tmp_path, rows[:0], table={"ids": []})
    with serve(tmp_path) as server, connect(server) as client:
        for first in range(0, 4000, 100):
            client.update({"item": (ids[first : first + 100], rows[first : first + 100])})
    export_items(tmp_path, rows[:0], table={"ids": []})
    with serve(tmp_path, update_index_size="32KiB", update_log_size=1000) as server, connect(server) as client:
        Mirror(ids, rows).assert_served(client, "item", ids)
        eventually(lambda: client.metrics().total("update_log_bytes") <= 1000)
        export_items(tmp_path, rows[:1], table={"ids": ids[:1]})
        with pytest.raises(coldrow.BundleError, match=r"have left the log.*update_sequence="):
            client.load("items")
        export_items(tmp_path, rows[:1], table={"ids": ids[:1]}, update_sequence=40)
        client.pin("items", 4)
        Mirror(ids[:1], rows[:1]).assert_served(client, "item", ids)
