"""Models that take something for granted of their requests, and the batch that a server warms them up with."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from torchrec import EmbeddingCollection

import coldrow
from coldrow.bundle.documents import crc32c
from coldrow.bundle.folder import Bundle, ModelFolder
from coldrow.bundle.warm_up_batch import Bag, WarmUpBatch
from coldrow.clients.admin import AdminClient
from coldrow.export.from_snapshot import publish
from coldrow.process import ServerProcess
from coldrow.sync.copier import Sync, Wanted
from coldrow.sync.source import Source
from tests.export.models import Around, assert_same, opened_as_a_server, sequence_table, two_tables
from tests.formats.stored import HERE as FORMATS
from tests.support.reference import kjt, on_ssd, quantized, randomized, run


class Odd(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.pooled, self.head, self.small = two_tables(), head, torch.nn.Embedding(40, 8)
        self.rows = randomized(EmbeddingCollection([sequence_table("catalog", 40, 8, ["history", "target"])]))

    def forward(self, count, features):
        rows = self.rows(features)
        return self.head(self, count, features, rows["history"], rows["target"]) + self.pooled(features)["user"]


def last(history, places):
    return history.to_padded_dense(4).gather(1, places[:, None, None].expand(-1, 1, 8))[:, 0]


HEADS = {
    "one-id": lambda model, count, features, history, target: target.values().view(features.stride(), 8),
    "three-ids": lambda model, count, features, history, target: history.values().view(-1, 3, 8).sum(1),
    "last-id": lambda model, count, features, history, target: last(history, history.lengths().long() - 1),
    "counts-from-1": lambda model, count, features, history, target: last(history, count - 1),
    "reads-ids": lambda model, count, features, history, target: model.small(features["target"].values()),
    "counts-from-2": lambda model, count, features, history, target: model.small(count - 2),
}


def request(samples, seed=0):
    random = np.random.default_rng(seed)
    lengths = {"user": 2, "item": 1, "history": 3, "target": 1}
    sparse = {name: (random.integers(2, 31, samples * n), np.full(samples, n)) for name, n in lengths.items()}
    return torch.tensor(random.integers(2, 4, samples)), sparse


def export(model, path, seed=0, **options):
    count, sparse = request(3, seed)
    return coldrow.export(model, path, (count, kjt(sparse)), fused_params=on_ssd("catalog", "user"), **options)


@pytest.fixture(scope="module")
def models():
    return {name: Odd(head) for name, head in HEADS.items()}


@pytest.fixture(scope="module")
def folder(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    for name, model in models.items():
        export(model, folder / name).rename(folder / name / "0001")
    return folder


def batch_of(path):
    return WarmUpBatch.of(ModelFolder.at(path).open())


@pytest.mark.long
def test_a_server_serves_them_all(models, folder):
    with ServerProcess(folder, cache_size="1MiB") as server:
        for name, model in models.items():
            count, sparse = request(5, seed=1)
            with coldrow.Client(server.target, name) as client:
                assert_same(client.predict(count, sparse), run(quantized(model), count, kjt(sparse)))
        assert not [event for event in server.events if event.get("level") == "error"]


@pytest.mark.parametrize("name", HEADS)
def test_a_model_is_run_only_on_a_batch_that_it_takes(folder, name):
    model = opened_as_a_server(ModelFolder.at(folder / name).open())
    assert model.totals()["requests"] == (0 if name == "counts-from-2" else 2)
    assert (batch_of(folder / name) is None) == (name == "counts-from-2")
    if name != "reads-ids":
        assert not any(counts["ssd_reads"] for counts in model.table_counters().values())


def test_a_model_of_one_row_a_sample_and_nothing_else(tmp_path):
    """No operator fails on its empty bags. The output just has no rows."""
    rows = randomized(EmbeddingCollection([sequence_table("target", 40, 8)]))
    model = Around(rows, lambda tables, features: tables(features)["target"].values().view(features.stride(), 8) * 2)
    coldrow.export(model, tmp_path, kjt({"target": ([1, 2], [1, 1])}))
    assert opened_as_a_server(ModelFolder.at(tmp_path).open()).totals()["requests"] == 2
    with coldrow.load(tmp_path) as served, pytest.raises(coldrow.InvalidArgumentError, match="bags' lengths"):
        served.predict(None, {"target": ([1, 2, 3], [1, 2])})


def test_a_bundle_holds_nothing_of_the_examples_ids_and_values(models, folder, tmp_path):
    first, second = folder / "reads-ids" / "0001", export(models["reads-ids"], tmp_path, seed=5)
    for name in ("dense.json", "dense.safetensors"):
        assert (first / name).read_bytes() == (second / name).read_bytes()


def test_a_damaged_page_does_not_fail_the_warm_up(folder, tmp_path):
    path = shutil.copytree(folder / "reads-ids", tmp_path / "m")
    (file,) = path.glob("*/catalog.*.rows")
    file.write_bytes(file.read_bytes()[:4096].ljust(file.stat().st_size, b"\0"))
    assert opened_as_a_server(ModelFolder.at(path).open()).totals()["requests"] == 0


def test_a_bundle_without_a_batch_is_not_run():
    assert opened_as_a_server(ModelFolder.at(FORMATS / "v1/models/shop").open()).totals()["requests"] == 0


def with_batch(folder, tmp_path, text):
    bundle = ModelFolder.at(shutil.copytree(folder / "one-id", tmp_path / "m")).open()
    dense = bundle.manifest.dense
    data = safetensors.torch.save(safetensors.torch.load(bundle.read(dense.weights)), {"warm_up": text})
    (bundle.path / dense.weights.file).write_bytes(data)
    weights = dense.weights.model_copy(update={"size_bytes": len(data), "crc32c": crc32c(data)})
    manifest = bundle.manifest.model_copy(update={"dense": dense.model_copy(update={"weights": weights})})
    return Bundle(bundle.name, bundle.path, bundle.version, manifest)


STORED = """{"format_version": 1, "checksum": 4107243329, "sizes": [1, 7, 64], "dense_value": 1,
"bags": {"target": {"id": -1, "length": 1}}}"""


def test_the_stored_form_of_version_1(folder, tmp_path):
    totals = opened_as_a_server(with_batch(folder, tmp_path, STORED)).totals()
    assert (totals["requests"], totals["ids"]) == (3, 72)


HUGE = WarmUpBatch.model_construct(sizes=[64], dense_value=1, bags={"target": Bag(id=-1, length=2**40)})


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"format_version": 1000}', "Upgrade coldrow"), ("[", "damaged"), (HUGE.to_bytes().decode(), "more than")],
    ids=["newer", "damaged", "huge"],
)
def test_a_batch_that_cannot_be_used_is_passed_over(folder, tmp_path, caplog, text, cause):
    assert opened_as_a_server(with_batch(folder, tmp_path, text)).totals()["requests"] == 0
    assert cause in caplog.records[-1].error


def test_the_batch_goes_wherever_the_model_does(models, folder, tmp_path):
    path, state, expected = tmp_path / "m", tmp_path / "state", batch_of(folder / "last-id")
    assert expected.bags == {"history": Bag(id=-1, length=3)}
    shutil.copytree(folder / "last-id", path)
    (tmp_path / "trace.csv").write_text("user\n" + "\n".join(str(n % 50) for n in range(2000)))
    made = [
        coldrow.lay_out(path, tmp_path / "trace.csv").path,
        export(models["last-id"], path, base=1, changed={"user": [3]}),
    ]
    with ServerProcess(path, state_dir=state, update_index_size="1MiB") as server, AdminClient(server.target) as client:
        client.update({"user": ([4], np.ones((1, 8), np.float32))})
        client.compact("m")
        client.create_snapshot("m", "kept")
        compacted = [
            WarmUpBatch.of(Bundle("m", base, 3, ModelFolder.at(path).open().manifest))
            for base in state.glob("updates/*/bases/*")
        ]
    assert compacted == [expected]
    made.append(publish(coldrow.open_snapshot(state / "snapshots/kept"), path))
    assert Sync(Source(str(path)), tmp_path / "copy", Wanted()).run() == []
    for version in [*made, tmp_path / "copy"]:
        assert batch_of(version) == expected
        assert ModelFolder.at(version).open().verify() == []
