"""The first inputs of each target, and faults that only the long form would come across."""

import itertools
import json
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.items import conformed
from coldrow.bundle.manifest import Manifest
from coldrow.bundle.records import RecordFormat
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host
from tests.formats.stored import RELEASES, answers
from tests.support.servers import ROOT

from . import engine, mutate
from .bundles import Copy, CorpusCopy, sealed
from .corpus import CORPUS, items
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


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda catalog: catalog["pooled_from"].update(words="\ud800"), "surrogates"),
        (lambda catalog: catalog["inputs"][0].update(columns=[0, 0]), "'x' does not fit"),
        (lambda catalog: catalog["inputs"][0].update(width=2**47), "'x' does not fit"),
        (lambda catalog: catalog["inputs"][0].update(dtype="int64"), "'x' does not fit"),
        (lambda catalog: catalog["inputs"].pop(), "not those of its flat bags"),
        (lambda catalog: catalog["stored"].append(catalog["stored"][0]), "twice"),
    ],
)
def test_a_catalog_that_does_not_fit_its_model(change, fault):
    path = CORPUS / "fields/1/manifest.json"
    manifest = json.loads(path.read_bytes())
    change(manifest["catalog"])
    with pytest.raises(coldrow.BundleError, match=fault):
        Manifest.from_bytes(sealed(manifest), path)


def test_no_item_gets_the_values_of_the_next_one():
    manifest = ModelFolder.at(CORPUS / "attention").open().manifest
    records = RecordFormat(manifest, manifest.catalog)
    (given,) = items(manifest, np.random.default_rng(0), [1, 2]).chunks()
    packed = records.pack(conformed(given, manifest.catalog))
    packed.words[records.section["values", "price"]] = [0, 4]
    with pytest.raises(coldrow.BundleError, match="section of the wrong length"):
        records.unpack([packed.joined(np.ones(2, bool), 64).view(np.uint32)], np.arange(2))


@pytest.mark.parametrize(("place", "value"), [(0, 5), (1, [1]), (2, 1), (4, 4.0), (6, "x")])
def test_a_lookup_whose_argument_has_another_type(tmp_path, place, value):
    copy = CorpusCopy(tmp_path, CORPUS / "fields")
    graph = json.loads(copy.files["dense.json"])
    next(node for node in graph["nodes"] if node["op"] == "coldrow.embedding_bag.default")["args"][place] = value
    with copy.holding(copy.vouched("dense.json", sealed(graph))), pytest.raises(coldrow.BundleError, match="lookup"):
        copy.serve()


def test_no_damaged_byte_of_a_parquet_footer_ends_the_process(tmp_path):
    path, refused = tmp_path / "items.parquet", 0
    pq.write_table(pa.table({"item_id": [1, 2], "tags": [[1], [2, 3]]}), path, store_schema=False)
    data = path.read_bytes()
    for at in range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data) - 8):
        mutate.overwrite(path, data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :])
        try:
            assert sum(len(chunk.ids) for chunk in coldrow.Catalog.from_parquet(path).chunks()) == 2
        except coldrow.ExportError:
            refused += 1
    assert refused > 20
