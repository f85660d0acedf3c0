"""Snapshots: their handles, publishing, restoring and clearing."""

import contextlib
import json
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import coldrow
from coldrow.bundle.table_file import TableFile
from coldrow.export import from_snapshot
from coldrow.updates.compaction import merged
from coldrow.updates.log import UpdateLog
from tests.support.servers import command, singles
from tests.support.updates import DIM, connect, export_items, serve

from .test_live import ROWS, TABLE_OPTIONS, Everything


def succeeds(*arguments):
    done = command("snapshot", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def taken(tmp_path_factory):
    """A copy of a snapshot whose server has moved on and is gone, and what it should hold."""
    folder = tmp_path_factory.mktemp("snapshots")
    model = Everything(folder / "host")
    with serve(folder / "host") as server, connect(server) as client:
        for step in range(12):
            model.change(client, publisher="trainer", sequence=step)
            if step == 4:
                client.compact("all")
        path = Path(succeeds("create", "--name", "noon", "--target", server.target))
        client.update(deletes=model.ids)
        client.compact("all")
        assert "noon" in succeeds("list", "--target", server.target)
    shutil.copytree(path, folder / "copy")
    shutil.rmtree(folder / "host")
    return folder / "copy", model


def test_handles_give_the_rows_of_that_moment(taken, monkeypatch, tmp_path):
    monkeypatch.setattr(merged, "_CHUNK_BYTES", 1)
    path, model = taken
    tables = pickle.loads(pickle.dumps(coldrow.open_snapshot(path).tables))
    for name, table in tables.items():
        ids = np.arange(ROWS) if table.ids is None else np.asarray(table.ids)
        assert table.ids is None or sorted(ids) == sorted(model.mirrors[name].rows)
        assert (table.shape, table.dtype) == ((len(ids), DIM), torch.float32)
        for first, count in ((0, len(ids)), (len(ids) // 3, len(ids) // 2), (len(ids), 0)):
            assert np.array_equal(table.narrow(0, first, count), model.mirrors[name].of(ids[first : first + count]))
        with pytest.raises(coldrow.InvalidArgumentError, match="within the table"):
            table.narrow(0, 1, len(ids))
    coldrow.export_tables(tmp_path, [coldrow.Table(name, rows, dtype="fp32") for name, rows in tables.items()])
    with coldrow.load(tmp_path) as exported:
        model.assert_served(exported)


def test_staging_reads_no_row(taken, monkeypatch):
    monkeypatch.setattr(TableFile, "__init__", None)
    snapshot = coldrow.open_snapshot(taken[0])
    staged = json.loads(succeeds("stage", taken[0]))
    assert staged == snapshot.metadata() and staged["update_sequence"] == 12
    assert list(staged["tables"]) == list(snapshot.tables) == list(TABLE_OPTIONS)
    assert snapshot.tables["ssd"].shape == (ROWS, DIM)


def test_publish(taken, tmp_path):
    assert succeeds("publish", taken[0], tmp_path) == str(tmp_path / "1")
    with coldrow.load(tmp_path) as published:
        taken[1].assert_served(published)
        assert published.lookup({"ssd": singles([0])}).update_sequence == 12


def test_restore_on_another_host(taken, tmp_path):
    arguments = ("restore", taken[0], tmp_path / "models/other", "--state-dir", tmp_path / "state")
    succeeds(*arguments)
    assert "has an update log" in command("snapshot", *arguments).stderr
    with serve(tmp_path) as server, connect(server) as client:
        assert client.update(deletes={"ssd": range(ROWS)}, publisher="trainer", sequence=11) == (12, True)
        taken[1].assert_served(client)


def test_restore_gives_out_no_sequence_that_a_version_contains(taken, tmp_path):
    export_items(tmp_path, np.zeros((1, DIM)), update_sequence=200)
    from_snapshot.restore(coldrow.open_snapshot(taken[0]), tmp_path / "models/items", tmp_path / "state")
    with contextlib.closing(UpdateLog(next(tmp_path.glob("state/updates/*/log")))) as log:
        assert log.state.sequence == 200 and len(list(log.between(5, 200))) == 7


def test_a_snapshot_under_updates_is_of_one_batch(tmp_path):
    zeros, over = np.zeros((300, DIM), np.float32), threading.Event()
    export_items(tmp_path, zeros, table={"dtype": "fp32"})

    def write():
        while not over.is_set():
            client.update({"item": (np.arange(300), zeros + client.metadata().update_sequence + 1)})

    with serve(tmp_path, update_index_size="128KiB") as server, connect(server) as client:
        (writer := threading.Thread(target=write)).start()
        try:
            infos = [client.create_snapshot("items") for _ in range(12)]
        finally:
            over.set()
            writer.join()
    assert infos[0].update_sequence < infos[-1].update_sequence
    for info in infos:
        assert (coldrow.open_snapshot(info.path).tables["item"].narrow(0, 0, 300) == info.update_sequence).all()


def test_the_folder_goes_with_its_last_table_and_leftovers_at_the_next_start(tmp_path):
    model, folder = Everything(tmp_path), tmp_path / "state/snapshots"
    with serve(tmp_path) as server, connect(server) as client:
        model.change(client)
        first, *others = coldrow.open_snapshot(client.create_snapshot("all", "a").path).tables.values()
        for name, message in (("a", "already"), ("../b", "letters, digits")):
            with pytest.raises(coldrow.InvalidArgumentError, match=message):
                client.create_snapshot("all", name)
        for table in others:
            table.clear()
        with pytest.raises(coldrow.NotFoundError, match="have been cleared"):
            others[0].narrow(0, 0, 1)
        assert np.array_equal(first.narrow(0, 0, ROWS), model.mirrors[first.name].of(range(ROWS)))
        succeeds("clear", "a", "--table", first.name, "--target", server.target)
        assert not list(folder.iterdir())
        for name in "bcd":
            client.create_snapshot("all", name)

    (folder / "b").rename(folder / ".half-made")
    for hold in (folder / "c/holds").iterdir():
        hold.unlink()
    with serve(tmp_path) as server, connect(server) as client:
        assert [path.name for path in folder.iterdir()] == ["d"]
        model.assert_served(client)


@pytest.mark.parametrize("pattern", ["base/*.rows", "base/*.index", "log/CURRENT"])
def test_an_interrupted_copy_is_refused(taken, pattern, tmp_path):
    next(shutil.copytree(taken[0], tmp_path / "copy").glob(pattern)).write_bytes(b"")
    with pytest.raises(coldrow.StorageError, match="incomplete"):
        from_snapshot.restore(coldrow.open_snapshot(tmp_path / "copy"), tmp_path / "model", tmp_path / "state")
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]


def test_a_log_whose_manifest_is_cut_gives_the_right_rows_or_none(taken, tmp_path):
    """RocksDB takes the cut for an unfinished write, and opens what it had before."""
    (manifest,) = shutil.copytree(taken[0], tmp_path / "copy").glob("log/MANIFEST-*")
    whole, refused = manifest.read_bytes(), 0
    for size in range(len(whole) - 1, 0, -20):
        manifest.write_bytes(whole[:size])
        try:
            rows = coldrow.open_snapshot(tmp_path / "copy").tables["ssd"].narrow(0, 0, ROWS)
        except coldrow.StorageError:
            refused += 1
        else:
            assert np.array_equal(rows, taken[1].mirrors["ssd"].of(range(ROWS)))
    assert refused
