"""Several worker processes on one port."""

import os
import shutil
import signal
import time

import numpy as np
import psutil
import pytest

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.clients.load.runner import LoadRunner
from coldrow.process import ServerProcess
from coldrow.workload.traffic import Traffic
from tests.support.servers import export_rows, table_file, wipe_rows

ROWS = 20_000
CONNECTIONS = 24  # The kernel deals connections out by a hash, so it takes many to reach every worker.


def export(folder, seed):
    weights = np.random.default_rng(seed).normal(size=(ROWS, 16)).astype(np.float32)
    tables = [coldrow.Table(name, weights, dtype="fp32", storage=name) for name in ("ssd", "cpu")]
    coldrow.export_tables(folder, tables)
    return weights


def ask_every_worker(server, ids, version=None):
    bags = (ids, np.ones(len(ids), np.int32))
    with coldrow.Client(server.target, "model", connections=CONNECTIONS) as client:
        return [client.lookup({"ssd": bags, "cpu": bags}, version=version) for _ in range(CONNECTIONS)]


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    return sorted((child for child in children if "spawn_main" in " ".join(child.cmdline())), key=lambda p: p.pid)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers") / "model"
    weights = {version: export(folder, version) for version in (1, 2)}
    with ServerProcess(folder.parent, workers=2, cache_size="1MiB", poll_seconds=0.1) as server:
        with AdminClient(server.target) as admin:
            yield server, admin, folder, weights
        workers = workers_of(server)
        assert server.stop() == 0
        assert not any(worker.is_running() for worker in workers)


def assert_all_answer_from(server, version, weights, by_number=False):
    ids = np.arange(0, ROWS, 997)
    for answer in ask_every_worker(server, ids, version if by_number else None):
        assert answer.version == version
        assert np.array_equal(answer["ssd"], weights[ids])
        assert np.array_equal(answer["cpu"], weights[ids])


def test_a_row_that_one_worker_read_is_a_hit_in_all(served):
    server, admin, _, weights = served
    before, ids = admin.metrics(), np.arange(1, ROWS, 101)
    assert all(np.array_equal(answer["ssd"], weights[2][ids]) for answer in ask_every_worker(server, ids))

    gained = admin.metrics().since(before)
    lookups = gained.by("worker", "lookups_total")
    assert lookups.keys() == {"0", "1"} and all(lookups.values())
    assert gained.total("cache_misses_total") == gained.total("cache_rows") == len(ids)
    assert admin.metrics().total("cache_size_bytes") == 2**20


def test_the_cache_and_the_tables_in_dram_exist_once(served):
    def segments(worker):
        with open(f"/proc/{worker.pid}/maps") as maps:
            return {(line.split()[4], line.split()[5]) for line in maps if "/memfd:coldrow-" in line}

    first, second = map(segments, workers_of(served[0]))
    assert first == second and len(first) == 2


def test_a_change_of_version_reaches_every_worker(served):
    server, admin, folder, weights = served
    assert admin.roll_back("model").serving_version == 1
    assert_all_answer_from(server, 1, weights[1])
    with pytest.raises(coldrow.NotFoundError, match="no version 9"):
        admin.pin("model", 9)

    admin.pin("model", None)
    weights[3] = export(folder, 3)
    wait_for(lambda: {answer.version for answer in ask_every_worker(server, np.arange(3))} == {3})
    assert_all_answer_from(server, 3, weights[3])


def test_a_version_that_is_replaced_under_its_number_changes_in_every_worker(served, tmp_path):
    server, admin, folder, weights = served
    serving = admin.pin("model", 2).serving_version
    assert_all_answer_from(server, 1, weights[1], by_number=True)
    for version in (1, serving):
        weights[version] = export(tmp_path / "new", 10 + version)
    for version in (1, serving):
        (folder / str(version)).rename(tmp_path / f"old-{version}")
        (tmp_path / "new" / str(version)).rename(folder / str(version))
    admin.pin("model", serving)
    assert_all_answer_from(server, serving, weights[serving])
    assert_all_answer_from(server, 1, weights[1], by_number=True)


def test_no_worker_serves_a_version_that_the_leader_refused(served, tmp_path):
    server, admin, folder, _ = served
    wipe_rows(table_file(export_rows(tmp_path / "wiped", item=1)))
    (tmp_path / "wiped").rename(folder.with_name("wiped"))
    with pytest.raises(coldrow.BundleError, match="fails its checksum"):
        admin.load("wiped")
    with coldrow.Client(server.target, "wiped", connections=CONNECTIONS, retries=0) as client:
        for _ in range(CONNECTIONS):
            with pytest.raises(coldrow.UnavailableError, match="no version ready"):
                client.metadata()


def test_a_load_test_reaches_and_counts_every_worker(served):
    server, admin, _, _ = served
    with LoadRunner({"target": server.target}, Traffic(), model="model", connections=CONNECTIONS) as runner:
        before = admin.metrics()
        step = runner.measure(concurrency=CONNECTIONS, seconds=0.3)
    answered = admin.metrics().since(before).by("worker", "request_seconds_count")
    assert len(answered) == 2 and all(answered.values())
    assert sum(answered.values()) == step.succeeded and not step.errors


@pytest.mark.parametrize("index", [0, 1], ids=["leader", "follower"])
def test_a_killed_worker_is_replaced_and_keeps_the_pin_though_a_model_has_gone(served, index):
    server, admin, folder, weights = served
    gone = folder.with_name(f"other-{index}")
    coldrow.export_tables(gone, [coldrow.Table("item", weights[1][:10], dtype="fp32")])
    assert admin.load(gone.name).serving_version == 1
    shutil.rmtree(gone)
    admin.pin("model", 1)
    victim = workers_of(server)[0]  # The oldest: the leader first, and then the follower.
    os.kill(victim.pid, signal.SIGKILL)
    wait_for(lambda: any(e["event"].startswith("worker ended") and e["worker"] == index for e in server.events))

    assert_all_answer_from(server, 1, weights[1])
    wait_for(lambda: len(admin.metrics().by("worker", "queue_depth")) == 2)
    assert_all_answer_from(server, 1, weights[1])
    assert admin.models()[0].pinned_version == 1


def test_a_second_server_cannot_join_the_port(served):
    server, _, folder, _ = served
    with pytest.raises(coldrow.UnavailableError, match="Choose another --port"):
        ServerProcess(folder, workers=2, port=server.port)
