"""The first inputs of each target, and faults that only the long form would come across."""

import itertools
import json
import re
import subprocess
import sys

import numpy as np
import pytest

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host
from tests.formats.stored import RELEASES, answers
from tests.support.servers import ROOT

from . import engine
from .bundles import Copy, sealed
from .requests import LIMITS
from .targets import TARGETS

CASES = answers(RELEASES[-1])
OF_KSERVE = ["kserve", "http"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in TARGETS if name not in OF_KSERVE])
def test_each_input_is_answered_or_refused(name, tmp_path):
    make, _, count = TARGETS[name]
    tally = engine.run(make(tmp_path), 0, range(count))
    assert not tally.findings, "\n".join(tally.findings.values())
    assert count / 50 < tally.outcomes["accepted"] < count * 0.9


def test_kserve_in_a_process_without_tritonclient():
    _, whole, count = TARGETS["kserve"]
    line = [sys.executable, "-m", "tests.fuzz", *OF_KSERVE, "--scale", str(count / whole)]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for name in OF_KSERVE:
        inputs, accepted = map(int, re.search(rf"{name}: (\d+) inputs.* (\d+) accepted", done.stdout).groups())
        assert inputs / 50 < accepted < inputs * 0.9


@pytest.mark.parametrize(
    ("target", "report"),
    [
        (lambda _: {}["key"], "KeyError"),
        (lambda _: any(number < 0 for number in itertools.count()), "no answer"),
        (lambda _: np.ones(300 << 20, np.uint8), "memory grew"),
    ],
)
def test_the_engine_notices(target, report, monkeypatch):
    if report == "no answer":
        monkeypatch.setattr(engine, "MOST_CPU_SECONDS", 0.05)
    (finding,) = engine.run(target, 0, [7]).findings.values()
    assert finding.startswith("input 7") and report in finding


def test_a_layout_that_has_one_place_for_all_rows_stays_in_its_buffer(tmp_path):
    copy = Copy(tmp_path, "model", CASES["layout"])
    layout = copy.manifest["tables"][0]["shards"][0]["layout"]
    name, places_bytes = layout["index"]["file"], 4 * layout["rows"]
    index = copy.files[name][:-places_bytes] + bytes(places_bytes)
    with copy.holding(copy.vouched(name, index)), coldrow.load(copy.path, 0) as model:
        rows = model.lookup({"user": (np.arange(1200), np.ones(1200, int))})["user"]
    assert len(np.unique(rows, axis=0)) == 1200 - layout["rows"] + 1


def test_shared_ids_that_the_dense_part_reads_count_for_each_sample(monkeypatch):
    monkeypatch.setattr("coldrow.dense.user_side.MOST_PREPARED", 0)  # Otherwise no sample gets a copy.
    model = coldrow.Model(ModelFolder.at(RELEASES[-1] / "models/remapped"), None, Host(RowStore(0), limits=LIMITS))
    sparse = dict.fromkeys(CASES["remapped"]["sparse"], ([], [0] * 1000)) | {"rare": ([1] * 2000, [2000])}
    assert model.lookup(sparse, shared=["rare"])["rare"].shape == (1000, 8)
    with pytest.raises(coldrow.ResourceExhaustedError, match="--max-reply-bytes"):
        model.predict(None, sparse, shared=["rare"])


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda manifest: manifest.update(created="\ud800"), "not valid at created"),
        (lambda manifest: manifest["embeddings"][0].update(weighted=True), "weighted, and its feature is not"),
        (lambda manifest: manifest["tables"][1]["deltas"][0]["ids"].update(size_bytes=2**36), "more ids than"),
        (lambda manifest: manifest["dense"]["inputs"][0].update(shape=[-1, -1]), "its first place alone"),
        (lambda manifest: manifest["dense"]["inputs"][0].update(name="other"), "which the manifest lacks"),
        (lambda manifest: manifest["dense"]["merge_rules"].append({"feature": "other"}), "the rule for merging"),
        (lambda manifest: manifest["dense"]["outputs"].clear(), "1 outputs, and the manifest has 0"),
        (lambda manifest: manifest["dense"]["outputs"][0].update(shape=[-1, 2]), "is not float32 of the shape"),
    ],
)
def test_a_manifest_that_does_not_fit_its_bundle(tmp_path, change, fault):
    copy = Copy(tmp_path, "model", CASES["delta"])
    manifest = json.loads(copy.files["manifest.json"])
    change(manifest)
    with copy.holding({"manifest.json": sealed(manifest)}), pytest.raises(coldrow.BundleError, match=fault):
        copy.serve()
