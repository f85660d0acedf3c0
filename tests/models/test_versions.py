"""Models and versions that come, go and break while a server runs. Each test has a model of its own."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.process import ServerProcess
from tests.support.reference import assert_close
from tests.support.servers import (
    ROWS,
    command,
    events,
    eventually,
    export_rows,
    metrics,
    rows_of,
    singles,
    status_of,
    table_file,
    wipe_rows,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("versions") / "models"
    for seed in (1, 2):
        export_rows(path / "pinned", item=seed)
        export_rows(path / "broken at the start", item=seed)
    export_rows(path / "2024", item=1)
    wipe_rows(table_file(path / "broken at the start" / "2"))
    return path


@pytest.fixture(scope="module")
def server(folder):
    config = folder.parent / "coldrow.yaml"
    config.write_text("cache_size: 16MiB\npoll-seconds: 0.05\npin:\n  pinned: 1\n")
    with ServerProcess(folder, config=config) as running:
        yield running


class Model:
    def __init__(self, server, path, client):
        self.server, self.path, self.client, self.name = server, path, client, path.name

    def add(self, **options):
        version = int(export_rows(self.path, **options).name)
        self.wait_for(version)

    def wait_for(self, version):
        eventually(lambda: any((s.name, s.serving_version) == (self.name, version) for s in self.client.models()))

    def status(self):
        return status_of(self.server, self.name)

    def answer(self, **keywords):
        """The version that answers, and the seed of its table."""
        result = self.client.lookup({"item": singles([3])}, **keywords)
        return result.version, next(seed for seed in range(99) if (rows_of(seed, 4)[3] == result["item"]).all())


@pytest.fixture
def model(server, folder, request):
    with AdminClient(server.target, request.node.name, retries=0) as client:
        yield Model(server, folder / request.node.name, client)


def test_the_start_follows_the_configs_pin_and_passes_over_a_broken_version(server):
    assert [status_of(server, name).serving_version for name in ("pinned", "broken at the start", "2024")] == [1, 1, 1]
    assert status_of(server, "pinned").pinned_version == 1
    assert "fails its checksum" in status_of(server, "broken at the start").failed_versions[2]


def test_polling_follows_the_folder(model):
    for seed in (1, 2):
        model.add(item=seed)
        assert model.answer() == (seed, seed)
    shutil.rmtree(model.path / "2")
    model.wait_for(1)
    assert model.answer() == (1, 1)


def test_a_version_that_is_replaced_under_its_number_is_loaded_again(model, tmp_path):
    model.add(item=1)
    model.client.pin(model.name, 1)
    shutil.rmtree(model.path / "1")
    assert model.answer() == (1, 1)
    export_rows(tmp_path / "other", item=2).rename(model.path / "1")
    eventually(lambda: model.answer() == (1, 2))


def test_pin_roll_back_and_unpin(model):
    for seed in (1, 2, 3):
        model.add(item=seed)
    assert model.client.roll_back(model.name).pinned_version == 2
    assert model.answer() == (2, 2)

    export_rows(model.path, item=4)
    assert model.client.load(model.name).serving_version == 2
    with pytest.raises(coldrow.NotFoundError, match="no version 9"):
        model.client.pin(model.name, 9)
    assert (model.status().pinned_version, model.status().failed_versions) == (2, {})

    model.client.pin(model.name, 1)
    with pytest.raises(coldrow.InvalidArgumentError, match="no working version older than 1"):
        model.client.roll_back(model.name)
    model.client.pin(model.name, None)
    assert model.answer() == (4, 4)


def test_requests_may_ask_for_a_few_other_versions(model):
    for seed in (1, 2, 3, 4):
        model.add(item=seed)
    assert [model.answer(version=version) for version in (1, 2, 3)] == [(1, 1), (2, 2), (3, 3)]
    assert model.status().loaded_versions == [2, 3, 4]
    shutil.rmtree(model.path / "3")
    eventually(lambda: model.status().loaded_versions == [2, 4])
    model.client.pin(model.name, 2)
    assert model.status().loaded_versions == [2]
    assert metrics(model.server).total("lookups_total", model=model.name) == 3


def test_unload_and_load(model):
    model.add(item=1)
    assert model.client.unload(model.name).loaded_versions == []
    export_rows(model.path, item=2)
    with pytest.raises(coldrow.NotFoundError, match="is unloaded"):
        model.answer()
    model.client.load(model.name)
    assert model.answer() == (2, 2)


def test_a_load_that_finds_no_version_fails_and_requests_are_told_why(model):
    model.add(item=1)
    model.client.unload(model.name)
    shutil.rmtree(model.path)
    with pytest.raises(coldrow.NotFoundError, match="no version to load"):
        model.client.load(model.name)
    with pytest.raises(coldrow.UnavailableError, match=r"^Model .* no version ready. See `coldrow models list`.$"):
        model.answer()


BREAKAGES = {
    "no manifest": lambda version: (version / "manifest.json").unlink(),
    "half a manifest": lambda version: os.truncate(version / "manifest.json", 100),
    "no table": lambda version: table_file(version).unlink(),
    "half a table": lambda version: os.truncate(table_file(version), 8192),
    "a table of zeros": lambda version: wipe_rows(table_file(version)),
}


@pytest.mark.parametrize("new_rows", [True, False])
@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_half_copied_version_is_reported_and_taken_once_whole(model, tmp_path, breakage, new_rows):
    model.add(item=1)
    whole = export_rows(tmp_path / "whole", item=2) if new_rows else model.path / "1"
    BREAKAGES[breakage](shutil.copytree(whole, tmp_path / "half"))
    version = (tmp_path / "half").rename(model.path / "2")

    assert str(version) in eventually(lambda: model.status().failed_versions.get(2))
    assert eventually(lambda: events(model.server, "version failed to load", model=model.name, version=2))
    assert metrics(model.server).by("state", "model_version", model=model.name) == {"serving": 1, "failed": 1}
    for refused in (model.client.load, lambda name: model.client.pin(name, 2), lambda _: model.answer(version=2)):
        with pytest.raises(coldrow.BundleError):
            refused(model.name)
    assert model.answer() == (1, 1)

    shutil.copytree(whole, version, dirs_exist_ok=True)
    model.wait_for(2)
    assert model.answer() == (2, 1 + new_rows)


def test_a_new_model_is_checked_before_its_first_request(model, tmp_path):
    wipe_rows(table_file(export_rows(tmp_path / "half", item=1)))
    (tmp_path / "half").rename(model.path)
    with pytest.raises(coldrow.BundleError, match="fails its checksum"):
        model.client.load(model.name)
    with pytest.raises(coldrow.UnavailableError, match="no version ready"):
        model.answer()


def test_swaps_under_load_fail_no_request_and_mix_no_versions(model):
    model.add(item=1, user=11)
    done, seen = threading.Event(), set()
    tables = {version: {"item": rows_of(version), "user": rows_of(10 + version)} for version in range(1, 5)}

    def send(seed):
        random = np.random.default_rng(seed)
        while not done.is_set():
            ids = random.integers(0, ROWS, 16)
            result = model.client.lookup({"item": singles(ids), "user": singles(ids)})
            for name, rows in tables[result.version].items():
                assert (result[name] == rows[ids]).all()
            seen.add(result.version)

    with ThreadPoolExecutor(4) as pool:
        senders = [pool.submit(send, seed) for seed in range(4)]
        try:
            for version in tables:
                if version > 1:
                    model.add(item=version, user=10 + version)
                eventually(lambda version=version: version in seen or any(sender.done() for sender in senders))
        finally:
            done.set()
    assert [sender.exception() for sender in senders] == [None] * 4


def test_hot_rows_stay_hot_over_a_swap_and_unchanged_tables_are_not_read(model):
    model.add(item=1, user=2)
    hot = dict.fromkeys(("item", "user"), singles(np.arange(0, ROWS, 7)))
    model.client.lookup(hot)
    before = metrics(model.server)
    model.add(item=1, user=3)
    assert table_file_inodes(model.path / "1") & table_file_inodes(model.path / "2")

    assert_close(model.client.lookup(hot)["user"], rows_of(3)[::7])
    gained = metrics(model.server).since(before)
    assert gained.by("table", "cache_misses_total", model=model.name) == {"item": 0, "user": 0}
    assert gained.total("ssd_reads_total", model=model.name, table="item") == 0


def table_file_inodes(version):
    return {path.stat().st_ino for path in version.iterdir()}


def test_old_versions_give_back_their_descriptors(model):
    def open_versions():
        files = psutil.Process(model.server.process.pid).open_files()
        return {Path(file.path).parent.name for file in files if model.path in Path(file.path).parents}

    for seed in (1, 2, 3):
        model.add(item=seed)
        model.answer()
        with pytest.raises(coldrow.InvalidArgumentError):
            model.client.lookup({"item": singles([ROWS])})
    eventually(lambda: open_versions() == {"3"})
    model.client.unload(model.name)
    eventually(lambda: not open_versions())


def test_old_versions_give_back_their_memory(model):
    rows, table_bytes = 2**19, 32 << 20
    process = psutil.Process(model.server.process.pid)
    model.add(item=1, rows=rows, storage="cpu")
    with_one = process.memory_info().rss
    for seed in (2, 3):
        model.add(item=seed, rows=rows, storage="cpu")
        assert model.answer() == (seed, seed)
    eventually(lambda: process.memory_info().rss < with_one + table_bytes / 2)
    model.client.unload(model.name)
    eventually(lambda: process.memory_info().rss < with_one - table_bytes / 2)
    shutil.rmtree(model.path)


def test_a_models_name_cannot_leave_the_folder(server, folder):
    outside = export_rows(folder.parent / "outside", item=1).parent
    for name in ("../outside", str(outside), "pinned/../../outside", "..", "pinned/1", "pinned\0"):
        with AdminClient(server.target, name) as client:
            for call in (client.load, lambda name: client.pin(name, 1), lambda _: client.metadata()):
                with pytest.raises(coldrow.NotFoundError, match="There is no model"):
                    call(name)


def test_the_models_commands(model):
    def row(*arguments):
        result = command("models", *arguments, "--target", model.server.target)
        assert result.returncode == 0, result.stderr
        return next(" ".join(line.split()[1:]) for line in result.stdout.splitlines() if model.name in line)

    for seed in (1, 2):
        model.add(item=seed)
    assert row("list") == "2 follows the newest 2 1, 2"
    assert row("rollback", model.name) == "1 pinned to 1 1 1, 2"
    assert row("unload", model.name) == "- unloaded - 1, 2"
    assert row("load", model.name) == "1 pinned to 1 1 1, 2"
    assert row("pin", model.name, 2) == "2 pinned to 2 2 1, 2"
    assert row("unpin", model.name) == "2 follows the newest 2 1, 2"
    failed = command("models", "load", "nothing", COLDROW_TARGET=model.server.target)
    assert failed.returncode == 1 and failed.stderr.startswith("error: There is no model 'nothing'")
