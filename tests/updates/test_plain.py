"""A plain model's rows change in every way, on a server and in commands that cannot import TorchRec."""

import os
import shutil

import numpy as np
import pytest
import torch

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.clients.load.compare import CompareClient
from coldrow.export.from_snapshot import publish
from coldrow.sync.copier import Sync, Wanted
from coldrow.sync.source import Source
from coldrow.workload.traffic import Traffic
from tests.support import plain
from tests.support.servers import command, events
from tests.support.updates import connect, serve


@pytest.fixture(scope="module")
def folder(tmp_path_factory, plain_version):
    folder = tmp_path_factory.mktemp("changing")
    shutil.copytree(plain_version.parent, folder / "models/plain")
    return folder


@pytest.fixture(scope="module")
def running(folder):
    with serve(
        folder, update_index_size="4MiB", environment=os.environ | plain.without_torchrec(folder / "server")
    ) as server:
        yield server


@pytest.fixture
def admin(running):
    with connect(running) as client:
        reset = plain.ranker()
        client.update({name: (range(len(w)), w) for name in plain.TABLES for w in [getattr(reset, name).weight]})
        yield client


@pytest.mark.parametrize("sparse", [True, False])
def test_the_streamer_keeps_a_server_level_with_a_training_loop(running, admin, sparse):
    model, before = plain.ranker(sparse=sparse), admin.metrics().total("update_upserts_total")
    weights = [getattr(model, name).weight for name in plain.TABLES]
    # Adam goes on moving the rows of earlier steps. `cluster` is indexed, so its gradient is dense either way.
    optimizer = torch.optim.SGD(weights, 0.1) if sparse else torch.optim.Adam(weights, 0.1)
    with coldrow.Streamer(running.target).follow(model) as streamer:
        for step in range(5):
            model(*plain.batch(9, 7, seed=step)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step != 2:
                streamer.step()
    assert 0 < admin.metrics().total("update_upserts_total") - before < plain.ITEMS
    for name, weight in zip(plain.TABLES, weights, strict=True):
        served = admin.lookup({name: (np.arange(len(weight)), np.ones(len(weight), int))})[name]
        np.testing.assert_array_equal(served, weight.detach())
        assert not torch.equal(weight, getattr(plain.ranker(), name).weight)
    plain.assert_serves(admin, model)
    with coldrow.Streamer(running.target) as streamer, pytest.raises(coldrow.InvalidArgumentError, match="its path"):
        streamer.follow(torch.nn.Sequential(model))


def test_updates_reach_both_rounds_a_snapshot_and_a_compaction(folder, admin, tmp_path):
    model = plain.ranker()
    with torch.no_grad():
        rows = {"item": model.item.weight.neg_(), "cluster": model.cluster.weight.mul_(2)}
    admin.update({name: (range(len(weight)), weight) for name, weight in rows.items()})
    plain.assert_serves(admin, model)
    admin.create_snapshot("plain", "kept")
    admin.compact("plain")
    plain.assert_serves(admin, model)
    with coldrow.load(publish(coldrow.open_snapshot(folder / "state/snapshots/kept"), tmp_path)) as published:
        plain.assert_serves(published, model)


@pytest.mark.long
def test_a_delta_from_a_checkpoint_on_the_command_line(folder, running, admin, tmp_path):
    model, path = plain.ranker(), folder / "models/plain"
    with torch.no_grad():
        model.item.weight[::2] += 1
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    np.save(tmp_path / "ids.npy", np.arange(0, plain.ITEMS, 2))
    options = ["--checkpoint", tmp_path / "weights.pt", "--ssd", "*", "--dtype", "fp32", "--base", 1]
    options += ["--changed", f"item={tmp_path / 'ids.npy'}", "--update-sequence", admin.metadata().update_sequence]
    done = command("export", f"{plain.__file__}:build", path, *options, **plain.without_torchrec(tmp_path / "blocked"))
    assert done.returncode == 0, done.stderr
    assert Sync(Source(str(path)), tmp_path / "copy", Wanted()).run() == []
    copied = ModelFolder.at(tmp_path / "copy").open()
    assert copied.verify() == [] and [len(table.runs) for table in copied.manifest.tables] == [0, 2, 0, 0]

    admin.load("plain")
    plain.assert_serves(admin, model)
    with CompareClient(running.target) as client:
        moved = client.compare(1, 2, Traffic(batch=8), 5).outputs["default"]
    assert moved.values == 40 and moved.mean_abs_diff > 0.01
    assert not events(running, "version is not warmed up")
