"""Plans, layouts and hot sets for a model with a catalog, against real runs of `rank`."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.kernels.store import RowStore, mean_row_bytes
from coldrow.models.hot_set import HotSet
from coldrow.models.live_items import try_items
from coldrow.models.loaded_model import Host, LoadedModel
from coldrow.planner import plan as planning
from coldrow.planner import trials
from coldrow.planner.probe import Probe
from coldrow.process import ServerProcess
from coldrow.protos import coldrow_v1_pb2 as pb
from coldrow.wire.messages import write_tensor
from coldrow.workload.ids import IdSampler
from tests.catalog.shop import World

ITEMS, USERS, CANDIDATES, REQUESTS, CACHE_BYTES = 4000, 20_000, 32, 400, 200_000


class Ranker(nn.Module):
    """The user's and the item's fields share a table. Export leaves `brand` in DRAM, so it has no stored vectors."""

    def __init__(self):
        super().__init__()
        self.fields, self.brand = nn.Embedding(2 * USERS, 16), nn.Embedding(50, 16)
        self.tags, self.seen = nn.EmbeddingBag(5000, 64), nn.EmbeddingBag(USERS, 64)
        self.register_buffer("starts", torch.tensor([0, USERS]))

    def forward(self, x, brand, tags, seen):
        fields = self.fields(x + self.starts)
        return (fields.sum(1) * self.brand(brand)).sum(1) + (self.tags(tags) * self.seen(seen)).sum(1)


def items_of(ids, random):
    sizes = {"x": (USERS, 1), "tags": (5000, 20), "brand": (50,)}
    return {name: random.integers(limit, size=(len(ids), *shape)) for name, (limit, *shape) in sizes.items()}


def export(path, **options):
    random = np.random.default_rng(0)
    catalog = coldrow.Catalog(7 * np.arange(ITEMS), dense=items_of(range(ITEMS), random), columns={"x": [1]})
    example = [torch.randint(50, (4, *shape)) for shape in ([2], [], [20], [5])]
    storage = {"fields": "ssd", "tags": "ssd", "seen": "ssd", "brand": "cpu"}
    return coldrow.export(Ranker(), path, tuple(example), storage=storage, catalog=catalog, **options)


def drawn(rows, zipf, *shape):
    return IdSampler([rows], zipf).draw(np.zeros(np.prod(shape), int), np.random.default_rng(shape)).reshape(shape)


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    export(path := tmp_path_factory.mktemp("catalog") / "ranker")
    return path


@pytest.fixture(scope="module")
def traffic(ranker):
    users, seen = drawn(USERS, 1.05, REQUESTS), drawn(USERS, 1.05, REQUESTS, 5)
    candidates = 7 * drawn(ITEMS, 0.8, REQUESTS, CANDIDATES)
    lines = [f"{user},{' '.join(map(str, bag))}\n" for user, bag in zip(users, seen, strict=True)]
    (trace := ranker.with_name("users.csv")).write_text("".join(["x[0],seen\n", *lines]))
    np.save(items := ranker.with_name("items.npy"), candidates)
    requests = [({"x": [u], "seen": s[None]}, None, c) for u, s, c in zip(users, seen, candidates, strict=True)]
    return requests, {"trace": trace, "items": items, "batch": CANDIDATES}


@pytest.fixture
def no_probe(monkeypatch):
    monkeypatch.setattr(planning, "run_probe", lambda _: Probe())


def reads(served, requests):
    before = sum(counts["ssd_reads"] for counts in served.stats()["tables"].values())
    for request in requests:
        served.rank(*request)
    return (sum(counts["ssd_reads"] for counts in served.stats()["tables"].values()) - before) / len(requests)


def test_the_reads_a_request_are_those_of_a_real_run(ranker, traffic, no_probe):
    requests, logs = traffic
    with coldrow.load(ranker, CACHE_BYTES) as served:
        _, real = reads(served, requests[: REQUESTS // 2]), reads(served, requests[REQUESTS // 2 :])
    for given in ({"batch": CANDIDATES}, {"batch": CANDIDATES, "items": logs["items"]}, logs):
        estimate = coldrow.plan(ranker, "1GiB", cache_size=CACHE_BYTES, **given).estimate
        assert estimate.expected.reads_a_request == pytest.approx(real, rel=0.1)
        ids = {name: round(table.ids_a_request) for name, table in estimate.tables.items()}
        assert ids | {"fields": 1} == {"fields": 1, "brand": CANDIDATES, "tags": 0, "seen": 5} and ids["fields"] <= 2
        assert (estimate.catalog.rows, round(estimate.catalog.ids_a_request)) == (ITEMS, CANDIDATES)


def test_a_torchrec_plan_has_a_speed_and_one_line_for_the_catalog_and_export_takes_it(tmp_path, monkeypatch):
    def probe_here(task):
        trials.measure(task, probe := Probe())
        return probe

    monkeypatch.setattr(planning, "run_probe", probe_here)
    monkeypatch.setattr(trials, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(trials, "_seconds", lambda work, limit=0: (work() and 0) or 1e-4)
    monkeypatch.setattr(trials, "_DISK_SECONDS", 0.02)
    world = World(50)
    plan = coldrow.plan(world.export(tmp_path), "8GiB", storage={"b*": "ssd"}, updates=True, bag_length={"tags": 9})
    assert plan.estimate.speed and "@catalog" not in f"{plan}{plan.to_json()}{plan.to_html()}"
    assert str(plan).count("(the catalog)") == 1 and "one user and 64 candidate(s)" in str(plan)
    memory = {item.name: item.bytes for item in plan.estimate.memory}
    assert memory["Catalog's index"] and memory["Split weights, for rank"] and memory["Compaction"] > 48 << 20
    with coldrow.load(world.export(tmp_path, plan=plan)) as served:
        world.check(served)


def test_a_layout_keeps_the_stored_vectors_and_its_hot_set_has_records(ranker, traffic, tmp_path):
    requests, logs = traffic
    made = coldrow.lay_out(shutil.copytree(ranker, tmp_path / "ranker"), **logs)
    assert sorted(made.tables) == ["@catalog", "fields", "seen", "tags"]
    bundle, store = ModelFolder.at(made.path).open(), RowStore(16 << 20)
    model = LoadedModel(bundle, Host(store))
    try:
        HotSet.load(bundle.path / bundle.manifest.hot_set.file).read_into(model, store, set(), lambda: True)
        ids, _ = HotSet.of(model, store).tables["@catalog"]
    finally:
        model.release()
    assert set(ids.tolist()) == {int(item) for *_, candidates in requests for item in candidates}
    with coldrow.load(made.path) as served:
        served.rank(*requests[0])
        assert served.stats()["stale_vectors"] == 0 and served.stats()["tables"]["tags"]["lookups"] == 0


def test_the_caches_index_has_room_for_small_rows_beside_many_large_records(ranker):
    manifest = ModelFolder.at(ranker).open().manifest

    def sized(rows):
        tables = [
            t.model_copy(update={"shards": [t.shards[0].model_copy(update={"rows": rows.get(t.name, 0)})]})
            for t in manifest.tables
        ]
        return mean_row_bytes([manifest.model_copy(update={"tables": tables})])

    row, record = sized({"fields": 1}), sized({"@catalog": 1})
    assert sized({"fields": 10**7, "@catalog": 10**8}) < 0.3 * record
    assert row < sized({"fields": 10**8, "@catalog": 10**8}) < 2 * row
    assert sized({"fields": 100, "@catalog": 10**8}) > 0.99 * record


def test_a_server_within_a_budget_refuses_an_item_whose_ids_are_out_of_range(ranker, traffic, tmp_path):
    (user, *_), ids, random = traffic[0][0], [1, 2, 3, 4, 5], np.random.default_rng(1)
    with ServerProcess(ranker, memory="2GiB", state_dir=tmp_path) as server, coldrow.Client(server.target) as client:
        for name in ("x", "brand"):
            dense = items_of(ids, random)
            dense[name][3] = USERS
            with pytest.raises(coldrow.InvalidArgumentError, match=r"cannot take item 4\..*Nothing was changed"):
                client.update({}, items=coldrow.Catalog(ids, dense=dense))
        assert client.rank(user, None, ids, unknown="skip")["unknown_candidates"].tolist() == ids
        client.update({}, items=coldrow.Catalog(ids, dense=items_of(ids, random)))
        assert client.rank(user, None, ids)["candidates"].tolist() == ids


class Aged(nn.Module):
    def __init__(self):
        super().__init__()
        self.age = nn.Embedding(100, 4)

    def forward(self, today, published):
        return self.age((today - published).long()).sum(1)


def test_an_item_is_not_refused_for_the_made_up_users_values(tmp_path):
    catalog = coldrow.Catalog([1], dense={"published": [1.0]})
    example = torch.tensor([50.0, 60, 70]), torch.tensor([1.0, 2, 3])
    bundle = ModelFolder.at(coldrow.export(Aged(), tmp_path, example, storage={"*": "ssd"}, catalog=catalog)).open()
    request, model = pb.UpdateRequest(), LoadedModel(bundle, Host(RowStore(1 << 20)))
    request.items.columns["published"].lengths.CopyFrom(tensor_of([1]))
    request.items.ids.CopyFrom(tensor_of([2]))
    try:
        request.items.columns["published"].values.CopyFrom(tensor_of([40.0]))
        try_items(request, model)
        request.items.columns["published"].values.CopyFrom(tensor_of([-1e12]))
        with pytest.raises(coldrow.InvalidArgumentError, match="cannot take item 2"):
            try_items(request, model)
    finally:
        model.release()


def tensor_of(values):
    write_tensor(tensor := pb.Tensor(), np.array(values), flat=True)
    return tensor
