"""Eviction by TorchRec's policies, and its triggers."""

import time

import numpy as np
import pytest
from torchrec.modules import embedding_configs as configs

import coldrow
from tests.support.servers import command, eventually, singles
from tests.support.updates import DIM, connect, export_items, serve

IDS = np.arange(6) * 1001
HOURS_OLD = np.array([0, 0, 2, 3, 5, 30])
SCORES = [1, 21, 2, 40, 10.5, 3]
ROWS = np.outer([1, 0.01, 1, 0.2, 1, 1], np.ones(DIM)).astype(np.float32)
# Each policy, and the rows that are left after one pass and after two.
CASES = {
    "count": (configs.CountBasedEvictionPolicy(eviction_threshold=10, decay_rate=0.5), "13", "3"),
    "count_default": (configs.CountBasedEvictionPolicy(), "13", "13"),
    "time": (configs.TimestampBasedEvictionPolicy(eviction_ttl_mins=1, inference_eviction_ttl_mins=150), "012", "012"),
    "time_off": (configs.TimestampBasedEvictionPolicy(eviction_ttl_mins=0), "012345", "012345"),
    "time_capped": (configs.TimestampBasedEvictionPolicy(max_inference_id_num_per_rank=4), "0123", "0123"),
    "both": (configs.CountTimestampMixedEvictionPolicy(eviction_threshold=10, eviction_ttl_mins=60), "0134", "013"),
    "both_off": (configs.CountTimestampMixedEvictionPolicy(eviction_ttl_mins=0), "012345", "012345"),
    "norm": (configs.FeatureL2NormBasedEvictionPolicy(eviction_threshold=0.5), "02345", "02345"),
    "score": (configs.FeatureScoreBasedEvictionPolicy(training_id_keep_count=3), "134", "134"),
    "score_ttl": (configs.FeatureScoreBasedEvictionPolicy(training_id_keep_count=1, eviction_ttl_mins=60), "01", "01"),
    "score_off": (
        configs.FeatureScoreBasedEvictionPolicy(training_id_keep_count=1, enable_eviction=False),
        "012345",
        "012345",
    ),
    "dict": (
        {"kind": "feature_score", "inference_eviction_feature_score_threshold": 5, "decay_rate": 0.5},
        "134",
        "13",
    ),
    "none": (configs.NoEvictionPolicy(), "012345", "012345"),
}


def left(client, table):
    return "".join(map(str, np.flatnonzero(client.lookup({table: singles(IDS)})[table].any(axis=1))))


def test_each_policy_evicts_by_its_rule_and_a_restart_keeps_the_result(tmp_path):
    columns = {"ids": IDS, "timestamps": time.time() - 3600 * HOURS_OLD, "scores": SCORES, "sharding": ("row_wise", 2)}
    tables = [coldrow.Table(name, ROWS, eviction=policy, **columns) for name, (policy, *_) in CASES.items()]
    coldrow.export_tables(tmp_path / "models/all", tables)
    for passes in (1, 2):
        with serve(tmp_path) as server, connect(server) as client:
            done = command("updates", "evict", "--target", server.target)
            assert done.returncode == 0 and "time_capped" in done.stdout, done.stderr
            assert {name: left(client, name) for name in CASES} == {
                name: expected[passes] for name, expected in CASES.items()
            }
            counted = client.metrics().by("table", "update_evicted_rows_total")
            assert all(counted.get(name, 0) == 6 - len(expected[passes]) for name, expected in CASES.items())


def test_writes_count_and_a_deletion_forgets(tmp_path):
    policy = {"kind": "count", "eviction_threshold": 3, "decay_rate": 1}
    export_items(tmp_path, ROWS[:3], table={"ids": IDS[:3], "scores": [2, 2, 9], "eviction": policy})
    export_items(tmp_path, ROWS, "plain")
    with serve(tmp_path) as server, connect(server, "items") as client:
        client.update(deletes={"item": IDS[2:3]})
        for numbers in ([0, 2, 3], [3, 4], [3, 4]):
            client.update({"item": (IDS[numbers], ROWS[numbers])})
        client.update({"item": (IDS[5:], ROWS[5:], [3])})
        assert client.compact("items", evict=True) == {"item": 3}
        assert left(client, "item") == "035"
        with pytest.raises(coldrow.InvalidArgumentError, match="has an eviction policy"):
            client.compact("plain", evict=True)


@pytest.mark.parametrize(
    ("settings", "trigger"), [({"evict_seconds": 0.5}, 0), ({"evict_rows": 5}, 0), ({"evict_size": 60}, 0), ({}, 5)]
)
def test_triggers(settings, trigger, tmp_path):
    policy = configs.FeatureScoreBasedEvictionPolicy(
        training_id_keep_count=2, training_id_eviction_trigger_count=trigger
    )
    export_items(tmp_path, ROWS[:0], table={"ids": [], "eviction": policy})
    with serve(tmp_path, **settings) as server, connect(server) as client:
        client.update({"item": (IDS, ROWS, SCORES)})
        eventually(lambda: left(client, "item") == "13")
