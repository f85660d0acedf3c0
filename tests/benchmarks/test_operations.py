import shutil

import pytest

from benchmarks import operations, serving
from tests.benchmarks.conftest import SCALE


@pytest.mark.long
def test_overload_only_refuses(folder):
    results = [each for queues in operations.overload(folder, SCALE, rounds=1).values() for each in queues.values()]
    assert len(results) == 3 and all(set(each["statuses"]) <= {"RESOURCE_EXHAUSTED"} for each in results)
    assert all(each["peak resident MiB"] > 0 for each in results)


@pytest.mark.long
def test_a_swap_fails_no_request(folder):
    results = operations.swap(folder, SCALE, rounds=1)
    assert (results["version served"], results["failed requests"]) == (2, 0)


@pytest.mark.long
def test_a_restart_starts_warm(folder):
    results = operations.restart(folder, SCALE)
    assert results["hit rate after"] > results["hit rate before"] - 0.05 > 0


@pytest.mark.long
def test_two_workers_have_the_cache_of_one(folder):
    results = operations.workers(folder, SCALE, rounds=1)
    assert abs(results["2 workers"]["cache MiB"] / results["1 worker"]["cache MiB"] - 1) < 0.05


@pytest.mark.long
def test_the_full_model_is_checked_and_removed(folder):
    assert serving.full(folder, SCALE / 5, rounds=1)["largest difference"] <= 1e-5
    assert not list(folder.glob("dcn-1-*"))


@pytest.mark.long
def test_the_full_model_is_skipped_on_a_full_disk(folder, monkeypatch):
    usage = shutil.disk_usage(folder)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "free" in serving.full(folder, SCALE / 5)["skipped"]
