"""What export, a load and `coldrow inspect` make of the proof."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import coldrow
from coldrow.bundle.documents import crc32c
from coldrow.bundle.folder import ModelFolder
from coldrow.cli import bundles
from coldrow.graph.sample_axis.table import RULES
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host, LoadedModel
from coldrow.runtime.rounds import TooLarge
from coldrow.runtime.scoring import Scorer
from coldrow.wire.inputs import gather_inputs
from tests.formats.stored import HERE, answers
from tests.fuzz.bundles import sealed


class Ranker(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        torch.manual_seed(0)
        self.items, self.head = torch.nn.Embedding(10, 2), head

    def forward(self, ids):
        return self.head(self.items(ids))


def less_the_best(rows):
    scores = rows.sum((1, 2))
    return scores - scores.max()


def exported(folder, head, **options):
    coldrow.export(Ranker(head), folder, torch.tensor([[1, 2, 3], [4, 5, 6]]), storage={"items": "cpu"}, **options)
    return loaded(folder)


def loaded(folder):
    return LoadedModel(ModelFolder.at(folder).open(), Host(RowStore(1 << 16)))


def request(model, samples=1, length=3):
    return model.check("predict", gather_inputs(np.arange(samples * length).reshape(samples, length) % 10, None, None))


def inspected(folder, capsys):
    capsys.readouterr()
    bundles.inspect(folder)
    return " ".join(capsys.readouterr().out.split())


def test_export_load_and_inspect_name_the_operator_and_the_line(tmp_path, caplog, capsys):
    assert not request(exported(tmp_path, less_the_best)).can_merge
    line = less_the_best.__code__.co_firstlineno + 2
    reason = f"aten.max.default at 'test_merging.py:{line}' works across the samples of a batch"
    at_export, at_load = [record for record in caplog.records if record.levelname == "WARNING"]
    assert reason in at_export.getMessage() and at_load.reason == reason
    shown = inspected(tmp_path, capsys)
    assert "1 0 looks up 'items' 2 3 gives the outputs" in shown
    assert f"Requests run apart, because {reason}." in shown


def test_merge_overrules_the_proof(tmp_path, caplog, capsys):
    assert not request(exported(tmp_path, lambda rows: rows.sum(1), merge=False)).can_merge
    assert "because it was exported with merge=False" in inspected(tmp_path, capsys)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]

    assert request(exported(tmp_path, less_the_best, merge=True)).can_merge
    assert "other answers together than apart" in caplog.text
    assert "rests on merge=True" in inspected(tmp_path, capsys)

    with pytest.raises(coldrow.ExportError, match="output 'default' does not have a row for each sample"):
        exported(tmp_path, lambda rows: rows.flatten(), merge=True)
    with pytest.raises(coldrow.ExportError, match="True, False or None"):
        exported(tmp_path, less_the_best, merge="yes")


def test_samples_catch_a_wrong_rule(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "aten.flip", RULES["aten.relu"])
    assert not request(exported(tmp_path, lambda rows: rows.sum(1).flip(0))).can_merge


def test_a_request_whose_axis_a_squeeze_would_drop_runs_alone(tmp_path, monkeypatch):
    model = exported(tmp_path, lambda rows: rows.squeeze().sum(1))
    assert [request(model, *size).can_merge for size in [(2, 3), (1, 3), (2, 1)]] == [True, False, False]

    whole, run = model.run([request(model, 5)])[0][0]["default"], Scorer._run

    def run_if_small(self, inputs, samples, batch, may_borrow):
        if not may_borrow:
            raise TooLarge(1)
        return run(self, inputs, samples, batch, may_borrow)

    monkeypatch.setattr(Scorer, "_run", run_if_small)
    (answer,), batch = model.run([request(model, 5)])
    assert batch.slow_path == "in_parts"
    np.testing.assert_allclose(answer["default"], whole, atol=1e-6)


@pytest.mark.parametrize("mixes", [True, False])
def test_the_flag_of_a_format_1_bundle_is_not_believed(tmp_path, mixes):
    case = next(case for case in answers(HERE / "v1").values() if (case["model"], case["version"]) == ("shop", 1))
    folder = shutil.copytree(HERE / "v1/models/shop/1", tmp_path / "shop/1")
    graph, manifest = (json.loads((folder / name).read_text()) for name in ("dense.json", "manifest.json"))
    if mixes:
        graph["nodes"].append({"name": "shares", "op": "aten.softmax.int", "args": [{"value": graph["outputs"][0]}, 0]})
        graph["outputs"] = ["shares"]
    (folder / "dense.json").write_bytes(data := sealed(graph))
    manifest["dense"]["graph"].update(size_bytes=len(data), crc32c=crc32c(data))
    manifest["dense"]["batchable"] = mixes
    (folder / "manifest.json").write_bytes(sealed(manifest))

    model = loaded(folder.parent)
    checked = model.check("predict", gather_inputs(case["dense"], case["sparse"], None))
    assert manifest["format_version"] == 1 and checked.can_merge != mixes
    expected = torch.tensor(case["predict"]["default"])
    answer = model.run([checked])[0][0]["default"]
    np.testing.assert_allclose(answer, expected.softmax(0) if mixes else expected, atol=1e-4)


def test_a_load_imports_no_tracer():
    script = (
        "import sys, coldrow; coldrow.load(sys.argv[1], cache_size='1MiB');"
        "assert 'coldrow.graph.sample_axis.proof' in sys.modules;"
        "assert not {'sympy', 'torch._dynamo', 'torch.fx.experimental.symbolic_shapes'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, HERE / "v1/models/remapped"], check=True)
