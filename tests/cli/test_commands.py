"""`coldrow inspect`, `coldrow verify` and `coldrow demo`."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import coldrow
from coldrow.cli import bundles
from coldrow.demo import run as demo
from tests.support.bundles import flip_bit


def command(*arguments):
    return [sys.executable, "-m", "coldrow", *map(str, arguments)]


def test_inspect_shows_tables_embeddings_and_the_dense_part(shop, capsys):
    bundles.inspect(shop.path)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].startswith("shop, version 1 (of 1)")
    assert set(lines) >= {
        "user 1,000 8 int8 11.7 KiB ssd",
        "history 300 8 int8 3.5 KiB shards: 1 on ssd, 1 on cuda, 1 on cpu",
        "tags tags tags sum, weighted",
        "input dense float32 [-1, 3]",
        "output default float32 [-1]",
    }


def test_inspect_as_json(shop):
    shown = json.loads(subprocess.check_output(command("inspect", shop.path / "1", "--json")))
    assert (shown["name"], shown["version"]) == ("shop", 1)
    assert {table["name"]: table["rows"] for table in shown["tables"]} == shop.limits


def test_verify_names_every_damaged_file(shop, tmp_path, capsys):
    bundles.verify(shop.path)
    assert "is sound: 6 table file(s)" in capsys.readouterr().out

    copy = shutil.copytree(shop.path / "1", tmp_path / "copy")
    (user,), (item,), (tags,) = (copy.glob(f"{name}.*") for name in ("user", "item", "tags"))
    flip_bit(user, 4096)
    flip_bit(user, 3 * 4096 + 4000)  # In the padding after the last row.
    os.truncate(item, 4096)
    tags.unlink()
    flip_bit(copy / "dense.safetensors", 200)
    done = subprocess.run(command("verify", copy), capture_output=True, text=True)
    assert done.returncode == 1 and "history" not in done.stderr and "Traceback" not in done.stderr
    for fault in (
        f"{user} has 2 damaged page(s), at byte 4096, 12288",
        f"{item} is truncated",
        f"{tags} cannot be opened",
        f"{copy / 'dense.safetensors'} fails its checksum",
    ):
        assert fault in done.stderr


def test_the_demo_reports_and_keeps_its_model_when_asked(tmp_path):
    done = subprocess.run(
        command("demo", "--size", "2MB", "--seconds", 0.3, "--dir", tmp_path, "--keep"),
        env=os.environ | {"COLDROW_TLS_CERT": "meant-for-another-server.pem"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"Throughput .*\nLatency .*\nHit rate .*\nMemory .*\nAnswers +[1-9][\d,]* pred", done.stdout)
    assert re.search(r"\nRanking .* [1-9]\d* rankings match.*\nBest items +(\d+ \(0\.\d+\), ){5}", done.stdout)
    (kept,) = tmp_path.glob("*/demo")
    assert f"coldrow serve {kept}" in done.stdout

    made_up = demo.DemoModel(2_000_000)
    dense, sparse = made_up.request(5)
    with coldrow.load(kept, device="cpu") as model:
        assert demo.check_scores(made_up, 5, model.predict(dense, sparse)["default"]) <= demo.TOLERANCE
        demo.check_ranking(made_up, 5, best := model.rank(*made_up.ranking(5), top_k=demo.TOP_K))
        others = model.rank(*made_up.ranking(5)[:2], made_up.ranking(5)[2][:20], top_k=demo.TOP_K)
        for wrong in (best | {"candidates": best["candidates"][::-1]}, others):
            with pytest.raises(coldrow.ColdrowError, match="ranking of request 5"):
                demo.check_ranking(made_up, 5, wrong)
        sparse["history"][0][7] ^= 1
        with pytest.raises(coldrow.ColdrowError, match="request 5 is off"):
            demo.check_scores(made_up, 5, model.predict(dense, sparse)["default"])


@pytest.mark.long
def test_an_interrupted_demo_leaves_nothing_behind(tmp_path):
    arguments = command("demo", "--size", "1MB", "--seconds", 60, "--dir", tmp_path)
    # A test runner in the background passes on an ignored SIGINT. The demo treats this signal as that one.
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert any("Sending" in line for line in process.stdout)
        assert list(tmp_path.iterdir())
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 130
    assert not list(tmp_path.iterdir())
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_the_demos_traffic_is_skewed_and_never_replayed():
    model = demo.DemoModel(10**9)
    requests = [model.request(number)[1]["history"][0] for number in range(50)]
    assert len({ids.tobytes() for ids in requests}) == 50
    ids, counts = np.unique(requests, return_counts=True)
    assert 0.05 < counts.max() / counts.sum() < 0.12 and (counts == 1).mean() > 0.5
    assert np.diff(ids[counts > 100]).min() > 31  # No two hot rows lie on one page.


def test_the_demo_prefers_a_disk_to_memory(monkeypatch):
    if not os.access("/dev/shm", os.W_OK) or demo._is_in_memory(Path("/var/tmp")):
        pytest.skip("needs one folder in memory and one on disk")
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    with demo._scratch_folder(None, 10**6, False, print) as folder:
        assert folder.parent == Path("/var/tmp")
    assert not folder.exists()


def test_the_demo_checks_its_folder_first(tmp_path, monkeypatch):
    with pytest.raises(coldrow.InvalidArgumentError, match="at least 1MB"):
        demo.run_demo(2, 1, tmp_path, False, print)
    with pytest.raises(coldrow.InvalidArgumentError, match="missing is not a folder"):
        demo.run_demo(10**9, 1, tmp_path / "missing", False, print)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    with pytest.raises(coldrow.ResourceExhaustedError, match=r"has 953\.7 MiB.*--size"):
        demo.run_demo(10**9, 1, tmp_path, False, print)
    assert not list(tmp_path.iterdir())
