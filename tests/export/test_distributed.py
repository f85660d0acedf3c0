"""A real DistributedModelParallel run in two processes: exported live, and from its checkpoint."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp

import coldrow
from coldrow.bundle.folder import ModelFolder
from tests.export.models import (
    TRAINED_LIMITS,
    Around,
    Scorer,
    Trained,
    assert_serves,
    build_trained,
    chained,
    manifest_of,
    opened_as_a_server,
    shards_of,
    two_tables,
)
from tests.support.gloo import run_two_ranks
from tests.support.reference import quantized

ROOT = Path(__file__).parents[2]
LIMITS = TRAINED_LIMITS | {"raw": 20}  # With ids that training never saw.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_two_ranks("tests.export.ranks", folder)
    for name in ("live", "inside"):
        opened_as_a_server(ModelFolder.at(folder / name).open())
    return folder


@pytest.fixture(scope="module")
def notes(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def reference(folder):
    """The unsharded model, loaded by PyTorch's own reader."""
    model = Trained("cpu")
    state = {"model": model.state_dict()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, checkpoint_id=folder / "checkpoint")
    model.load_state_dict(state["model"])
    return quantized(model, {"columns": "int4"})


def test_a_live_model_gives_the_unsharded_answers(folder, notes, reference):
    assert [note["live"] for note in notes] == [str(folder / "live" / "1")] * 2
    assert_serves(folder / "live", reference, LIMITS)
    shards = shards_of(folder / "live")
    assert shards["rows"] == [(0, 21, 0, 8, "ssd"), (21, 20, 0, 8, "ssd")]
    assert shards["columns"] == [(0, 20, 0, 4, "ssd"), (0, 20, 4, 4, "ssd")]
    assert [shard[1] for shard in shards["tiny"]] == [1, 0]
    assert len(list((folder / "disk").iterdir())) == 4
    assert not list((folder / "live" / "1").glob(".*"))


def test_a_wrapped_collection_of_dtensors(folder):
    assert_serves(folder / "inside", quantized(Scorer()))


def test_ids_that_come_from_rows_on_another_rank(folder):
    assert_serves(folder / "chained", quantized(Around(two_tables(), chained)))


def test_each_rank_writes_its_own_shards(folder, notes):
    files = {t.name: [shard.file for shard in t.shards] for t in manifest_of(folder / "live").tables}
    second = {files["rows"][1], files["columns"][0], files["raw"][1], *files["whole"], *files["placed"]}
    assert set(notes[1]["wrote"]) == second
    assert set(notes[0]["wrote"]) == {file for names in files.values() for file in names} - second


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bad_example", "which example_inputs lacks"),
        ("other_options", "same arguments"),
        ("across_ranks", "several ranks"),
        ("full_disk", "No space left"),
    ],
)
def test_a_failure_reaches_every_rank_and_leaves_nothing(folder, notes, name, message):
    assert all(message in note[name] for note in notes)
    assert not list((folder / name).glob("*"))
    assert notes[0]["trains_on"]


def test_a_dead_rank_fails_the_export(folder, notes):
    assert "lost touch" in notes[0]["dead_rank"]
    assert not list((folder / "dead_rank").iterdir())


def test_the_checkpoint_is_resharded(folder, reference, tmp_path):
    model, example = build_trained()
    sharding = {"rows": ("column_wise", 2), "columns": ("row_wise", 3), "raw": ("row_wise", [5, 27])}
    checkpoint = folder / "checkpoint"
    coldrow.export(model, tmp_path, example, checkpoint=checkpoint, sharding=sharding, dtype={"columns": "int4"})
    assert_serves(tmp_path, reference, LIMITS)
    assert [shard[1] for shard in shards_of(tmp_path)["columns"]] == [7, 7, 6]


def test_export_from_a_shell(folder, reference, tmp_path):
    command = [sys.executable, "-m", "coldrow", "export", "tests/export/models.py:build_trained", str(tmp_path / "m")]
    command += ["--checkpoint", str(folder / "checkpoint"), "--dtype", "columns=int4", "--ssd", "rows,whole"]
    command += ["--sharding", "rows=row_wise:11,30", "--storage", "rows=cpu,ssd", "--shard-dir", str(tmp_path / "disk")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == str(tmp_path / "m" / "1")
    opened_as_a_server(ModelFolder.at(tmp_path / "m").open())
    assert shards_of(tmp_path / "m")["rows"] == [(0, 11, 0, 8, "cpu"), (11, 30, 0, 8, "ssd")]
    assert_serves(tmp_path / "m", reference, LIMITS)
