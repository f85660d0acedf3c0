"""Starting, failing to start, and starting again."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.models.hot_set import HotSet, hot_set_path
from coldrow.process import ServerProcess
from tests.support.reference import assert_close
from tests.support.servers import command, events, export_rows, metrics, rows_of, singles, table_file

ROWS = 200_000


def hit_rate(server, random, requests):
    before = metrics(server)
    with coldrow.Client(server.target) as client:
        for _ in range(requests):
            ranks = (ROWS ** random.random(1000)).astype(np.int64)  # Zipf, with the exponent 1.
            client.lookup({"item": singles(ranks * 7919 % ROWS)})
    gained = metrics(server).since(before)
    return gained.total("cache_hits_total") / gained.total("lookups_total")


def test_a_restart_keeps_the_hit_rate_and_clients_ride_it_out(tmp_path):
    export_rows(tmp_path / "items", rows=ROWS, item=1)
    settings, random = {"cache_size": "1MiB", "state_dir": tmp_path / "state"}, np.random.default_rng(0)
    sparse = {"item": singles([7])}

    async def ask(target):
        async with coldrow.AsyncClient(target, retries=1000, timeout=120) as client:
            return await client.lookup(sparse)

    with ServerProcess(tmp_path / "items", **settings) as first:
        cold = hit_rate(first, random, 10)
        hit_rate(first, random, 150)
        steady = hit_rate(first, random, 30)
        client = coldrow.Client(first.target, retries=1000, timeout=120)
        client.lookup(sparse)
        assert first.stop() == 0
    with coldrow.Client(first.target) as impatient, pytest.raises(coldrow.UnavailableError, match=first.target):
        impatient.lookup(sparse)

    with client, ThreadPoolExecutor() as pool:
        waiting = [pool.submit(client.lookup, sparse), pool.submit(asyncio.run, ask(first.target))]
        with ServerProcess(tmp_path / "items", port=first.port, **settings) as second:
            assert cold + 0.1 < steady <= hit_rate(second, random, 10) + 0.02
            for future in waiting:
                assert_close(future.result()["item"], rows_of(1, 8)[7:])


def test_a_server_without_polling_or_a_usable_hot_set(tmp_path):
    export_rows(tmp_path / "items", item=1)
    saved = hot_set_path(tmp_path, "items")
    HotSet({"item": (np.array([9, -5, 2**40, 3]), np.ones(4, np.uint8))}).save(saved)
    settings = {"state_dir": tmp_path, "poll_seconds": 0, "out_of_range": "zeros", "max_side_versions": 0}
    environment = os.environ | {"COLDROW_CACHE_SIZE": "3MiB", "COLDROW_MAX_BACH": "1"}
    with (
        ServerProcess(tmp_path / "items", environment=environment, **settings) as server,
        AdminClient(server.target) as client,
    ):
        assert events(server, "the saved hot set is unusable", path=str(saved))
        assert "'COLDROW_MAX_BATCH'?" in events(server, "unknown variable")[0]["error"]

        export_rows(tmp_path / "items", item=2)
        result = client.lookup({"item": singles([10**9])})
        assert result.version == 1 and not result["item"].any()
        assert client.metrics().total("out_of_range_ids_total") == 1
        assert client.metrics().total("cache_size_bytes") == 3 << 20
        assert client.load("").serving_version == 2
        with pytest.raises(coldrow.NotFoundError, match="--max-side-versions"):
            client.metadata(version=1)

        with pytest.raises(coldrow.UnavailableError, match="Choose another --port"):
            ServerProcess(tmp_path / "items", port=server.port)


def test_a_truncated_table_stops_the_start_and_is_named(tmp_path):
    file = table_file(export_rows(tmp_path / "items", item=1))
    os.truncate(file, 8192)
    result = command("serve", tmp_path / "items", "--port=0", "--metrics-port=0")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"error: {file} is truncated")


def test_a_pin_of_an_unknown_model_stops_the_start(tmp_path):
    export_rows(tmp_path / "items", item=1)
    with pytest.raises(coldrow.UnavailableError, match=r"no model 'item'\. Did you mean 'items'"):
        ServerProcess(tmp_path, pin="item=1")
