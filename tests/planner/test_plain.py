"""Plans and layouts for a plain model, which computes its ids."""

import shutil

import numpy as np
import pytest
import torch

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.models.hot_set import HotSet
from coldrow.planner import plan as planning
from coldrow.planner import trials
from coldrow.planner.probe import Probe
from tests.support import plain


@pytest.fixture(autouse=True)
def no_probe(monkeypatch):
    monkeypatch.setattr(planning, "run_probe", lambda _: Probe())


def ids_a_request(plan):
    return {name: table.ids_a_request for name, table in plan.estimate.tables.items()}


def test_a_plan_before_the_export_makes_its_tables(tmp_path):
    with torch.device("meta"):
        empty = plain.Ranker()
    dtype = {"fields": "fp16", "item": "int4", "tags": "int2", "cluster": "int8"}
    patterns = {"f*": "fp16", "item": "int4", "t*": "int2"}
    plan = coldrow.plan(empty, "1GiB", storage={"*s": "ssd"}, dtype=patterns, bag_length={"item": 6})
    assert ids_a_request(plan) == {"fields": 64, "item": 6 * 64, "tags": 64, "cluster": 64}
    torch.save((model := plain.ranker()).state_dict(), tmp_path / "weights.pt")
    coldrow.export(empty, tmp_path / "m", plain.batch(), plan=plan, checkpoint=tmp_path / "weights.pt")
    tables = ModelFolder.at(tmp_path / "m").open().manifest.tables
    assert {table.name: table.dtype for table in tables} == dtype
    assert [table.storage for table in tables] == ["ssd", "cpu", "ssd", "cpu"]
    with coldrow.load(tmp_path / "m") as served:
        plain.assert_serves(served, model, dtype)
    with pytest.raises(coldrow.InvalidArgumentError, match="holds no nn"):
        coldrow.plan(torch.nn.Linear(2, 2), "1GiB")


def test_every_round_of_lookups_counts(plain_version):
    usual, longer = (coldrow.plan(plain_version, "1GiB", bag_length=given) for given in (None, {"history": 50}))
    assert ids_a_request(usual) == {"fields": 2 * 64, "item": 6 * 64, "tags": 3 * 64, "cluster": 64}
    assert ids_a_request(longer) == ids_a_request(usual) | {"item": 51 * 64}
    in_flight = [next(i.bytes for i in p.estimate.memory if i.name == "Batches in flight") for p in (usual, longer)]
    assert in_flight[1] / in_flight[0] == pytest.approx(57 / 12)


def test_the_probe_times_predictions(plain_version, monkeypatch):
    monkeypatch.setattr(trials, "_seconds", lambda work, limit=0: [work(), 1e-3][1])
    monkeypatch.setattr(trials, "_DISK_SECONDS", 0.01)
    monkeypatch.setattr(trials, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(planning, "run_probe", lambda task: [probe := Probe(), trials.measure(task, probe)][0])
    estimate = coldrow.plan(plain_version, "4GiB").estimate
    assert estimate.speed.dense_ms_a_request > 0 and not any("made-up" in note for note in estimate.notes)


def test_a_trace_goes_through_the_model_to_the_rows_that_it_reads(plain_version, tmp_path):
    random, model = np.random.default_rng(0), plain.ranker()
    groups = random.permutation(np.arange(1, 1501)).reshape(-1, 5)
    lines = [f"{n % 3},{n % 2 + 1},{' '.join(map(str, random.choice(groups)))}" for n in range(3000)]
    (trace := tmp_path / "trace").write_text("\n".join(["city,item,history", *lines]))
    path, columns = shutil.copytree(plain_version.parent, tmp_path / "m"), "x[1]=city,item=item,history=history"

    made = coldrow.lay_out(path, trace, batch=1, cache_size=8192, trace_columns=columns)
    assert made.tables["item"].reads_after < 0.6 * made.tables["item"].reads_before
    bundle = ModelFolder.at(path).open()
    hot = {name: set(ids) for name, (ids, _) in HotSet.load(bundle.path / "hot.safetensors").tables.items()}
    assert hot["cluster"] == set(((model.item.weight[1:3, :6] > 0) * 2 ** torch.arange(6)).sum(1).tolist())
    assert {row for row in hot["fields"] if row >= plain.USERS} == {plain.USERS + city for city in range(3)}
    assert hot["item"] == set(groups.ravel()) and not hot["tags"]
    with coldrow.load(path) as served:
        plain.assert_serves(served, model)

    estimate = coldrow.plan(path, "1GiB", trace=trace, trace_columns=columns).estimate
    assert estimate.tables["item"].ids_a_request == 6 * 64 and estimate.trace.samples == 3000
