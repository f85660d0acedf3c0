"""Runs the manual's examples, from the Markdown itself. Each test gives a page what the page leaves to its reader."""

import json
import re
import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from google.protobuf import json_format

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.protos import coldrow_v1_pb2 as pb
from coldrow.wire.messages import read_inputs
from tests.docs.pages import examples_of, text_of, words_of
from tests.docs.reader import Reader
from tests.export.models import shards_of
from tests.rpc.test_access import issue
from tests.support.brokers import MockKafka
from tests.support.collector import Collector
from tests.support.servers import ROOT, eventually, metrics, status_of

FOLLOWED = set()
long = pytest.mark.long
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def follows(page):
    FOLLOWED.add(page)
    return pytest.mark.parametrize("page", [page], ids=[""])


def example(page, start):
    return next(found for found in examples_of(page) if found.text.startswith(start))


def numbers_in(line):
    return [float(number) for number in re.findall(r"-?\d[-.e\d]*", line)]


def write_csv(path, **columns):
    rows = zip(*columns.values(), strict=True)
    path.write_text("\n".join(",".join(map(str, row)) for row in (columns, *rows)))


def ids_below(limit, count=3000):
    return np.random.default_rng(limit).zipf(1.2, count) % limit


@pytest.fixture
def reader(tmp_path):
    with Reader(tmp_path) as reader:
        yield reader


@pytest.fixture(scope="module")
def readme(tmp_path_factory):
    """The README's reader, who then exports the other models that pages refer to: `shop` and `items`."""
    with Reader(tmp_path_factory.mktemp("manual")) as reader:
        reader.follow("README.md")
        reader.stop()
        reader.of_readme, reader.answers = dict(reader.names), reader.printed.splitlines()[-2:]
        for start in ("# model.py", "import os", "coldrow export"):
            reader.do(example("docs/walkthrough.md", start))
        reader.do(example("docs/export.md", "import coldrow\nimport numpy"))
        yield reader


@pytest.fixture
def shared(readme):
    """That reader with a server of all four models, for the pages that change none."""
    readme.sh("coldrow serve models --http-port 8080")
    readme.names = dict(readme.of_readme)
    return readme


@pytest.fixture
def copied(readme, reader):
    """A reader with copies of those files, and with the README's `dlrm` as `model`."""
    shutil.copytree(readme.folder, reader.folder, dirs_exist_ok=True)
    names = readme.of_readme
    reader.names = names | {"np": np, "model": names["dlrm"], "example": (names["dense"], names["sparse"])}
    return reader


def add_versions(reader, *folders):
    for folder in folders:
        shutil.copytree(reader.folder / "models/dlrm/1", reader.folder / folder)


def dlrm_scores(names, dense, user, item):
    values, lengths = map(torch.from_numpy, coldrow.bags(user + item))
    sparse = names["KeyedJaggedTensor"](["user", "item"], values, lengths=lengths)
    return pytest.approx(names["dlrm"](torch.tensor(dense), sparse).ravel().tolist(), abs=2e-3)


def two_scores(names):
    """Of the two samples that the pages on protocols send."""
    return dlrm_scores(names, [[0.1, 0.2, 0.3, 0.4], [0.5, 0.6, 0.7, 0.8]], [[7], [9]], [[1, 2], [3]])


@follows("README.md")
def test_readme(page, readme):
    names, (plain, torchrec) = readme.of_readme, map(numbers_in, readme.answers)
    assert plain == pytest.approx(names["ranker"](names["user"], names["history"], names["item"]).tolist(), abs=5e-3)
    assert torchrec == pytest.approx([names["dlrm"](names["dense"], names["sparse"]).item()], abs=1e-3)


@follows("docs/walkthrough.md")
def test_walkthrough(page, reader):
    names = reader.follow(page)
    by_curl = json.loads(re.search(r'{"model".*', reader.printed)[0])["outputs"]
    assert by_curl["candidates"] == names["best"]["candidates"].tolist()
    assert re.search(r"split 1=90% 2=10%.*shop version 2, rank", reader.printed, re.DOTALL)
    assert not status_of(reader.server, "shop").versions_under_older_updates
    with names["client"] as client, coldrow.load(reader.folder / "models/shop/2", "1MiB") as exported:
        served, expected = (model.rank(names["user"], None, [10_000, 10]) for model in (client, exported))
    np.testing.assert_allclose(served["default"], expected["default"], atol=1e-6)


@follows("docs/training-to-serving.md")
def test_training_to_serving(page, reader):
    names = reader.follow(page)
    assert [shard[-1] for shard in shards_of(reader.folder / "models/ranker/1")["user"]] == ["ssd"] * 4
    assert (names["answer"]["default"] > 0).all()  # It has learnt that the first dense value decides.


@follows("docs/install.md")
def test_install(page, shared):
    shared.stand_ins["import coldrow_client as coldrow"] = "import coldrow"  # tests/clients/test_package.py builds it.
    assert shared.follow(page)["rows"].shape == (2, 16)


@follows("docs/http.md")
def test_http(page, shared):
    shared.follow(page)
    scores, ranked = (json.loads(line)["outputs"] for line in shared.printed.splitlines() if line.startswith("{"))
    assert np.ravel(scores["default"]).tolist() == two_scores(shared.names) and len(ranked["candidates"]) == 2
    assert_rows_7_and_9(json.loads(shared.printed.strip().splitlines()[-1]), shared)


def assert_rows_7_and_9(rows, reader):
    with coldrow.load(reader.folder / "models/items", 0) as items:
        np.testing.assert_array_equal(np.float32(rows), items.lookup({"item": ([7, 9], [1, 1])})["item"])


@follows("docs/protocols.md")
def test_protocols(page, shared):
    names = shared.follow(page)
    assert names["scores"].ravel().tolist() == names["result"]["default"].ravel().tolist() == two_scores(names)
    assert_rows_7_and_9(json.loads(shared.printed), shared)
    assert json.loads((shared.folder / "data.json").read_text())["data"][0].keys() == {"item.values", "item.lengths"}
    request = json_format.Parse(words_of(example(page, "grpcurl -plaintext -d").text)[3], pb.LookupRequest())
    with coldrow.Client(shared.server.target, request.model) as client:
        assert_rows_7_and_9(client.lookup(read_inputs(request).groups)["item"], shared)


def test_the_node_programs(shared, monkeypatch):
    if not (shutil.which("node") and (packages := ROOT / "examples/node/node_modules").is_dir()):
        pytest.skip("needs Node.js, and `npm install` in examples/node")
    monkeypatch.setenv("NODE_PATH", str(packages))
    monkeypatch.setenv("NO_COLOR", "1")
    code = shared.localized(example("docs/protocols.md", "const grpc").text)
    printed = subprocess.check_output(["node", "-e", code], cwd=ROOT, text=True)
    assert numbers_in(printed.partition("[")[2]) == two_scores(shared.names)
    for model in ("dlrm", "shop"):
        printed = subprocess.check_output(["node", ROOT / "examples/node/predict.js", shared.server.target, model])
        assert len(json.loads(printed)["scores"]["default"]) == 2


@follows("docs/scoring.md")
def test_scoring(page, shared):
    dense, user, item = [[0.1, 0.2, 0.3, 0.4], [0.9, 0.1, 0.5, 0.2]], [[7], [8]], [[3, 9], []]
    pq.write_table(pa.table({"dense": dense, "user": user, "item": item}), shared.folder / "samples.parquet")
    numbers = {f"I{number + 1}": column for number, column in enumerate(np.transpose(dense))}
    clicks = pa.table(numbers | {"user": user, "product_id": item, "key": ["a", "b"]})
    pq.write_to_dataset(clicks, shared.folder / "clicks")
    shared.follow(page, before={'{\n  "dense"': lambda: print((shared.folder / "request.json").read_text())})
    scores = pq.read_table(shared.folder / "scores.parquet").to_pydict()
    assert scores == {"key": ["a", "b"], "ctr": dlrm_scores(shared.names, dense, user, item)}


@follows("docs/python.md")
def test_python(page, copied):
    shutil.rmtree(copied.folder / "models/items")
    with (names := copied.follow(page))["model"]:
        assert copied.printed == example(page, "import coldrow").text.rpartition("# ")[2]
        assert names["scores"].shape == (1,)


@follows("docs/models.md")
def test_models(page, reader):
    names = reader.follow(page)
    assert names["scores"].shape == (2,) and names["model"].item(torch.arange(3)).shape == (3, 32)


@follows("docs/tracing.md")
def test_tracing(page, reader):
    def send_an_empty_history():
        with coldrow.load("models/history") as served, pytest.raises(coldrow.InvalidArgumentError) as refusal:
            served([[3, 9], [4, 5]], [2, 0])
        print(refusal.value)

    names = reader.follow(page, before={"The dense part cannot run": send_an_empty_history})
    ids, lengths = torch.arange(14).view(2, 7), torch.tensor([5, 1])
    with coldrow.load(reader.folder / "models/history") as served:
        np.testing.assert_allclose(served(ids, lengths)["default"], names["model"](ids, lengths).detach(), atol=0.05)


@follows("docs/merging.md")
def test_merging(page, reader):
    reader.follow(page)
    assert "merge=False" in reader.sh("coldrow inspect models/below")


@long
@follows("docs/catalog.md")
def test_catalog(page, copied):
    shutil.rmtree(copied.folder / "models/ranker")
    names = copied.follow(page)
    assert len(names["result"]["candidates"]) == 10 and (np.diff(names["result"]["default"]) <= 0).all()
    with coldrow.Client(copied.server.target) as client:
        result = client.rank({"user": [7]}, None, [100_007, 200_000], unknown="skip")
    assert (result["candidates"].tolist(), result["unknown_candidates"].tolist()) == ([200_000], [100_007])


@long
@follows("docs/export.md")
def test_export(page, reader, capsys):
    def train():
        reader.do(example("docs/training-to-serving.md", "# model.py"))
        (reader.folder / "checkpoints").mkdir()
        reader.python("import model as m\ntorch.save(m.make_model('cpu').state_dict(), 'checkpoints/step-9000')")

    def take_a_model_with_a_large_layer():
        model = reader.names["Ranker"]()
        model.top = torch.nn.Sequential(torch.nn.Linear(48, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
        batches = [tuple(torch.randint(1000, shape) for shape in ([250], [250, 3], [250])) for _ in range(2)]
        reader.names |= {"model": model, "batches": batches}

    with torch.random.fork_rng():
        torch.manual_seed(0)
        before = {
            "coldrow export": train,
            "coldrow.export(model,": take_a_model_with_a_large_layer,
            "In int8": lambda: print(capsys.readouterr().err),
        }
        reader.follow(page, before)
    assert "models/ranker/1\n" in reader.printed and "models/dlrm/1\n" in reader.printed
    assert len(shards_of(reader.folder / "models/dlrm/1")["user"]) == 4


@long
@follows("docs/virtual-tables.md")
def test_virtual_tables(page, reader):
    rows, ids = np.random.default_rng(0).random((40, 64), np.float32), 2**62 - np.arange(40)
    pq.write_to_dataset(pa.table({"id": ids, "embedding": rows.tolist()}), reader.folder / "items")
    state_dict = {"shop.weight": torch.tensor(rows), "shop.weight_id": torch.tensor(ids)}
    reader.names = {"coldrow": coldrow, "np": np, "rows": rows, "user_ids": ids, "state_dict": state_dict}
    reader.follow(page)
    with coldrow.load(reader.folder / "models/recs", "1MiB") as served:
        found = served.lookup({name: ([ids[5]], [1]) for name in ("user", "session", "item", "shop")})
    np.testing.assert_allclose(np.vstack([*found.values()]), np.outer([1, 0, 1, 1], rows[5]), atol=0.01)


@long
@follows("docs/planner.md")
def test_planner(page, copied):
    write_csv(copied.folder / "clicks.csv", user=ids_below(100_000), item=ids_below(90_000))
    write_csv(copied.folder / "users.csv", user=ids_below(50_000), history=ids_below(20_000))
    pq.write_table(pa.table({"item_id": ids_below(10_000, 20_000)}), copied.folder / "candidates.parquet")
    copied.follow(page, saved={'{"format_version"': "plan.json"})
    assert "<svg" in (copied.folder / "plan.html").read_text() and "one user and 500 candidate" in copied.printed
    assert (copied.folder / "models/dlrm/3").is_dir()  # One version is the plan's, and one the layout's.


@long
@follows("docs/serving.md")
def test_serving(page, copied):
    def follow_the_newest():
        assert status_of(copied.server, "dlrm").pinned_version == 12
        copied.sh("coldrow serve models")

    def check_the_unpinning():
        assert status_of(copied.server, "dlrm").serving_version == 13

    add_versions(copied, "models/dlrm/12", "exports/dlrm/13")
    issue(copied.folder, "server")
    (copied.folder / "server.pem").rename(copied.folder / "server.crt")
    (copied.folder / "admin-tokens").write_text("secret\n")
    before = {
        "cp -r": follow_the_newest,
        "coldrow serve models --workers": check_the_unpinning,
    }
    copied.follow(page, before)
    with AdminClient(copied.server.target, "dlrm", tls=coldrow.Tls(copied.folder / "server.crt")) as client:
        assert client.metadata().version == 13
        with pytest.raises(coldrow.UnauthenticatedError):
            client.unload("dlrm")


@long
@follows("docs/rollouts.md")
def test_rollouts(page, copied):
    add_versions(copied, "models/dlrm/12", "exports/dlrm/13")
    copied.sh("coldrow serve models/dlrm")
    copied.follow(page)
    assert "split 12=95% 13=5%" in copied.printed and copied.printed.endswith("\n13\n")
    (name,) = set(re.findall(r"coldrow_(\w+)", example(page, "sum by").text))
    assert eventually(
        lambda: metrics(copied.server).total(name, model="dlrm", version="13", role="answer", status="OK")
    )


@long
@follows("docs/loadtest.md")
def test_loadtest(page, copied):
    write_csv(copied.folder / "visits.csv", visitor=ids_below(100_000), seen=ids_below(90_000))
    write_csv(copied.folder / "shown.csv", day=[1] * 3000, sku=ids_below(10_000))
    add_versions(copied, "models/dlrm/3", "models/dlrm/4")
    before = {
        "coldrow loadtest --batch 64  ": lambda: copied.sh("coldrow serve models/dlrm"),
        "coldrow loadtest --model ranker": lambda: copied.sh("coldrow serve models"),
        "coldrow loadtest --items": lambda: copied.sh("coldrow serve models/shop"),
        "coldrow compare": lambda: copied.sh("coldrow serve models/dlrm"),
    }
    copied.follow(page, before)
    report, moved = (json.loads((copied.folder / name).read_text()) for name in ("report.json", "moved.json"))
    assert report["steps"][0]["succeeded"] and moved["outputs"]["default"]["max_abs_diff"] == 0


@long
@follows("docs/opentelemetry.md")
def test_opentelemetry(page, copied):
    with Collector() as collector:
        copied.stand_ins["http://localhost:4317"] = collector.grpc_url
        copied.follow(page)
        copied.stop()
    assert "0af7651916cd43dd8448eb211c80319c" in {span.trace for span in collector.spans}


@long
@follows("docs/deploy.md")
def test_deploy(page, copied):
    add_versions(copied, "models/dlrm/12", "models/dlrm/13", "models/dlrm/14")
    copied.stand_ins |= {"/mnt/models": "models", "/nvme/models": "nvme"}
    copied.follow(page)
    assert {path.name for path in copied.folder.glob("nvme/dlrm/[0-9]*")} == {"12", "13", "14"}


@long
@follows("docs/shared-log.md")
def test_shared_log(page, copied):
    def call_one_server_by_both_names():
        copied.stand_ins |= dict.fromkeys(("a:50051", "b:50051"), copied.server.target)

    kafka = MockKafka(copied.folder)
    try:
        kafka.create("updates")
        copied.stand_ins |= dict.fromkeys(("kafka-0:9092,kafka-1:9092", "kafka-0:9092"), kafka.servers)
        copied.names |= {"ids": np.array([3, 9]), "rows": np.ones((2, 16), np.float32)}
        names = copied.follow(page, before={"done = ": call_one_server_by_both_names})
        assert names["answer"]["item"].tolist() == [[2] * 16] and names["sequence"] > names["done"].update_sequence
        copied.stop()
    finally:
        kafka.close()


@long
@follows("docs/updates.md")
def test_updates(page, copied):
    names, folder = copied.names, copied.folder
    names |= {"batches": [names["example"]] * 3, "train_step": lambda model, batch: model(*batch).sum().backward()}
    pruned = {"item": np.append(np.arange(99_999), -1)}  # For the update by id.
    coldrow.export(names["model"], folder / "models/dlrm", names["example"], index_remapping=pruned)

    def save_a_checkpoint():
        coldrow.export(names["model"], "base", names["example"]).rename("models/dlrm/12")
        torch.save(names["model"].state_dict(), "step-900")
        np.save("ids.npy", names["ids"])
        build = example("README.md", "from torchrec").text.rpartition("coldrow.export")[0]
        (folder / "model.py").write_text(f"import torch\n{build}\ndef build():\n    return dlrm, (dense, sparse)\n")

    before = {
        "coldrow models rollback": lambda: copied.sh("coldrow models load"),
        'coldrow.export(model, "models/dlrm", example, base': save_a_checkpoint,
    }
    copied.follow(page, before)
    names["client"].close()
    assert names["sequence"] > names["done"].update_sequence
    with coldrow.load(folder / "models/dlrm", "1MiB") as published:
        assert published.version == 15 and published.metadata().update_sequence == names["sequence"]


def test_the_rate_of_updates_is_the_measured_one():
    rates = re.findall(r"\d\d+,\d00", text_of("docs/updates.md").partition("\n## ")[0])
    assert rates and [rate for rate in rates if rate not in text_of("docs/performance.md")] == []
