"""Rollouts: shares of the traffic for several versions, and a shadow."""

import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coldrow
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host
from coldrow.models.loader import Loader
from coldrow.models.repository import Repository
from coldrow.models.split import Split
from coldrow.models.versions import VersionPolicy
from coldrow.process import ServerProcess
from coldrow.protos import coldrow_v1_pb2 as pb
from coldrow.rpc.services.admin import Admin
from coldrow.rpc.shadows import largest_difference, ranking_difference
from tests.support import http
from tests.support.hosts import SETTINGS, reserved_ports
from tests.support.servers import DIM, command, events, eventually, export_rows, rows_of, singles, table_file, wipe_rows
from tests.support.updates import connect, serve

IDS = np.arange(5)
SPARSE = {"item": singles(IDS)}


@pytest.fixture
def folder(tmp_path):
    for seed in (1, 2, 3):
        export_rows(tmp_path / "models/items", rows=500, item=seed)
    return tmp_path


def started_repository(folder, pin=None):
    loader = Loader(Host(RowStore(1 << 20)), 1 << 20, folder / "state", lambda: False, None)
    repository = Repository(folder / "models", loader, {"items": VersionPolicy(pin)} if pin else {}, 2, None)
    repository.start()
    return repository


def started(folder, pin=None):
    return started_repository(folder, pin).find("items")


def loaded(served):
    return served.serving.version, sorted(model.version for model in served.loaded())


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 100), st.integers(0, 100))
def test_keys_follow_the_shares_and_only_move_to_the_newer_version(one, other):
    low, high = (Split.of({1: 100 - percent, 2: percent}) for percent in sorted([one, other]))
    moves = Counter((low.version_for("m", str(key)), high.version_for("m", str(key))) for key in range(1000))
    assert moves[2, 1] == 0
    assert abs(moves[2, 2] - 10 * min(one, other)) < 50 and abs(moves[1, 1] - 10 * (100 - max(one, other))) < 50


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({1: 95, 2: 4},), "add up to 99"),
        (({1: 105, 2: -5},), "from 0 to 100"),
        (({1: float("nan")},), "from 0 to 100"),
        (({0: 100},), "count from 1"),
        (({1: 100}, 1), "cannot be the shadow"),
    ],
)
def test_a_split_that_makes_no_sense(arguments, message):
    with pytest.raises(coldrow.InvalidArgumentError, match=message):
        Split.of(*arguments)


def test_a_split_that_cannot_be_met_changes_nothing(folder):
    served = started(folder)
    served.split(before := Split.of({2: 50, 3: 50}))
    wipe_rows(table_file(folder / "models/items/1"))
    for split, error in [
        (Split.of({1: 50, 3: 50}), coldrow.BundleError),
        (Split.of({2: 100}, 9), coldrow.NotFoundError),
        (Split.of({1: 50, 2: 25, 3: 25}, 4), coldrow.InvalidArgumentError),
    ]:
        with pytest.raises(error):
            served.split(split)
        assert served.policy.split == before == started(folder).policy.split and loaded(served) == (2, [2, 3])


def test_a_rollback_leaves_the_newest_version_and_a_pin_ends_the_split(folder):
    served = started(folder)
    served.split(Split.of({1: 90, 3: 10}))
    served.roll_back()
    assert loaded(served) == (1, [1]) and served.pins.barred_in(served.folder) == [3]
    assert started(folder).policy.split is None
    served.split(Split.of({1: 90, 3: 10}))
    served.pin(None, keep=False)
    assert loaded(served) == loaded(started(folder)) == (3, [3])


def test_only_a_new_pin_setting_ends_a_kept_split(folder):
    admin = Admin(repository := started_repository(folder, pin=1), str, None, {"": 1}).methods()
    admin["SplitModel"].handle(pb.SplitModelRequest(split={"shares": {1: 90, 3: 10}}), None)
    assert repository.find("items").policy.split == started(folder, pin=1).policy.split is not None
    assert loaded(started(folder, pin=3)) == (3, [3])
    assert loaded(started(folder, pin=1)) == (1, [1])  # Going back must not bring version 3 back.


def test_the_serving_version_takes_the_share_of_one_that_is_gone(folder):
    served = started(folder)
    served.split(split := Split.of({1: 1, 3: 99}))
    shutil.move(folder / "models/items/3", folder / "aside")
    served.follow()
    assert loaded(served) == (1, [1, 3])  # It goes on from its open files.
    served = started(folder)
    assert {served.draw_versions(split, str(key))[0] for key in range(20)} <= {0, 1} and 3 in served.failures()
    shutil.move(folder / "aside", folder / "models/items/3")
    served.tidy()
    assert 3 in {served.draw_versions(split, str(key))[0] for key in range(20)} and not served.failures()


def test_differences():
    scores, ids = np.array([1, np.nan, np.inf], np.float32), np.arange(3)
    assert largest_difference({"a": scores, "ids": ids}, {"a": scores + 0.5, "ids": ids + 9, "new": scores}) == 0.5
    for other in ({"a": scores[:2]}, {"a": np.zeros(3)}, {"b": scores}):
        assert largest_difference({"a": scores}, other) == np.inf


def test_rankings_are_compared_by_candidate():
    def ranking(ids, dtype=np.int64):
        return {"candidates": np.array(ids).astype(dtype), "default": np.array([0.75, 0.5, 0.25])}

    assert ranking_difference(ranking([-1, 2, 3], np.uint64), ranking([9, 2, -1])) == 0.5
    assert ranking_difference(ranking([1, 2, 3]), ranking([4, 5, 6])) == np.inf


def test_half_a_split_does_not_bring_a_rolled_back_version_back(folder):
    served = started(folder)
    served.roll_back()
    (folder / "state/splits").touch()
    with pytest.raises(coldrow.ResourceExhaustedError, match="a restart would forget it"):
        served.split(Split.of({2: 99, 3: 1}))
    assert loaded(started(folder)) == (2, [2])


def test_a_rollout_across_workers_updates_and_a_restart(folder):
    def versions_by_key(client):
        answers = [client.lookup(SPARSE, split_key=f"user-{key}") for key in range(40)]
        for answer in answers:
            np.testing.assert_array_equal(answer["item"][1:], rows_of(answer.version, 500)[IDS[1:]])
        return [answer.version for answer in answers]

    with serve(folder, workers=2, pin=1, http_port=0) as server, connect(server, connections=7) as client:
        client.lookup(SPARSE)
        done = command("models", "split", "items", "1=70", "2=30%", "--shadow", 3, "--target", server.target)
        assert "split 1=70% 2=30%, shadow 3=100%, kept" in " ".join(done.stdout.split()), done.stderr
        misses = client.metrics().total("cache_misses_total")
        by_key = versions_by_key(client)
        assert set(by_key) == {1, 2} and versions_by_key(client) == by_key
        assert {client.lookup(SPARSE).version for _ in range(60)} == {1, 2}
        assert client.lookup(SPARSE, version=2, split_key=f"user-{by_key.index(1)}").version == 2

        eventually(lambda: client.metrics().total("version_requests_total", role="shadow") == 140)
        metrics = client.metrics()
        assert metrics.total("cache_misses_total") == misses  # Each version was warmed.
        answered = metrics.by("version", "version_requests_total", role="answer", status="OK")
        assert answered.keys() == {"1", "2"} and sum(answered.values()) == 142 == metrics.total("request_seconds_count")
        assert metrics.by("version", "version_share") == {"1": 0.7, "2": 0.3, "3": 1}
        assert 1 < metrics.mean("shadow_difference", version="3") < 10
        status = " ".join(command("status", "--target", server.target, COLUMNS="160").stdout.split())
        assert f"items 2 answer {answered['2']:.0f} 0 0 " in status and "items 3 shadow " in status
        assert metrics.total("request_memory_used_bytes") < 1 << 16

        # Each of these has a connection of its own, and so they reach both workers.
        requests = [{"sparse": {"item": [1]}, "split_key": f"user-{key}"} for key in range(40)]
        assert [http.call(server, "/models/items/lookup", request)[1]["version"] for request in requests] == by_key
        assert client.metrics().by("worker", "requests_total", method="http/Lookup").keys() == {"0", "1"}
        statistics = http.call(server, "/v2/models/items/stats")[1]["model_stats"]
        assert sum(version["inference_stats"]["success"]["count"] for version in statistics) == 182
        for change, status in (("unload", 503), ("load", 200)):
            assert http.call(server, f"/v2/repository/models/items/{change}", {}) == (200, {})
            assert {http.call(server, "/v2/models/items/versions/2/ready")[0] for _ in range(10)} == {status}

        client.update({"item": ([0], np.ones((1, DIM), np.float32))})
        arrays = {"item.values": [0], "item.lengths": [1]}
        tensors = [{"name": name, "datatype": "INT64", "shape": [1], "data": data} for name, data in arrays.items()]
        for least, status in (({"min_update_sequence": 1}, 200), ({"min_update_sequence": 2}, 503)):
            assert http.call(server, "/models/items/lookup", requests[0] | least)[0] == status
            assert http.call(server, "/v2/models/items/infer", {"inputs": tensors, "parameters": least})[0] == status
        client.compact("items")
        assert versions_by_key(client) == by_key
        assert all((client.lookup(SPARSE, split_key=f"user-{key}")["item"][0] == 1).all() for key in range(40))
        assert not [event for event in server.events if event.get("level") == "error"]

    with serve(folder) as server, connect(server) as client:
        assert versions_by_key(client) == by_key and events(server, "a split was kept", versions=[1, 2, 3])
        status = client.pin("items", 2)
        assert not status.HasField("split") and status.loaded_versions == [2]
        assert client.metrics().by("version", "version_requests_total").keys() == {"2"}


@pytest.mark.long
def test_a_front_keeps_its_split_in_a_folder_that_it_shares_with_a_shard_server(folder):
    with reserved_ports(1) as (port,):
        common = SETTINGS | {"shard_servers": f"127.0.0.1:{port}", "state_dir": folder / "state"}
        with ServerProcess(folder / "models", shard=0, replica=0, port=port, **common):
            with ServerProcess(folder / "models", **common) as front, connect(front) as client:
                assert client.split("items", {1: 50, 2: 50}).split_is_kept
                client.update({"item": ([0], np.ones((1, DIM), np.float32))})
                before = [client.lookup(SPARSE, split_key=key).version for key in range(20)]
            with ServerProcess(folder / "models", **common) as front, connect(front) as client:
                assert [client.lookup(SPARSE, split_key=key).version for key in range(20)] == before
    assert set(before) == {1, 2} and not (folder / "state/splits").exists()
