"""Every release opens what earlier ones wrote, and refuses what a later one has."""

import contextlib
import json
import pickle
import shutil
import struct

import numpy as np
import pytest
import rocksdict
import safetensors.numpy

import coldrow
from coldrow.bundle.documents import crc32c
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.parts import part_of
from coldrow.bundle.plan_file import choices_of
from coldrow.bundle.warm_up_batch import WarmUpBatch
from coldrow.clients.admin import AdminClient
from coldrow.export import from_snapshot
from coldrow.models.hot_set import HotSet
from coldrow.models.metadata import metadata_of
from coldrow.process import ServerProcess
from coldrow.updates.log import UpdateLog
from coldrow.workload.traffic import Requests, Traffic
from tests.export.models import opened_as_a_server
from tests.formats.make_feed import held_rows, shard_of
from tests.formats.stored import (
    CATALOG_RELEASES,
    FEED_RELEASES,
    HERE,
    PLAIN_RELEASES,
    RELEASES,
    TIERED_RELEASES,
    answers,
    assert_answers,
    calls,
)
from tests.fuzz.bundles import Copy
from tests.support.bundles import rewrite
from tests.support.servers import singles
from tests.support.updates import InProcess

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
NEWER = 1000


@pytest.fixture
def copied(release, tmp_path):
    return shutil.copytree(release, tmp_path / "copy")


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


@each_release
@pytest.mark.parametrize("name", ["whole", "delta", "layout", "remapped", "tables"])
def test_a_bundle(release, name):
    case = answers(release)[name]
    path = release / "models" / case["model"]
    assert not ModelFolder.at(path).open(case["version"]).verify()
    with coldrow.load(path, "1MiB", version=case["version"]) as model:
        assert_answers(model, case)


@pytest.mark.parametrize("release", PLAIN_RELEASES, ids=lambda path: path.name)
def test_a_plain_bundle(release):
    bundle = ModelFolder.at(release / "models/plain").open()
    assert not bundle.verify()
    # A state folder knows a version by this digest, so a new field must not change it.
    assert bundle.manifest.digest() == (release / "digest.txt").read_text().strip()
    with coldrow.load(bundle.path, "1MiB") as model:
        for call in calls(release):
            got = model(*call["arguments"])
            assert list(got) == list(call["answer"])
            for name, expected in call["answer"].items():
                np.testing.assert_allclose(got[name], expected, rtol=1e-4, atol=1e-4)
    served = opened_as_a_server(bundle)
    assert len(served.pipeline.scorer.part.id_stages) == 2
    made_up = next(Requests(metadata_of(served), Traffic(batch=3)).inputs())
    for inputs in (made_up, WarmUpBatch.of(bundle).inputs(bundle.manifest, 3)):
        (answer,), _ = served.run([served.check("predict", inputs)])
        assert answer["score"].shape == (3,)


@pytest.mark.parametrize("release", CATALOG_RELEASES, ids=lambda path: path.name)
def test_a_catalog_and_its_updated_items(release, tmp_path):
    cases, state = json.loads((release / "ranks.json").read_text()), tmp_path / "state"
    user = {feature: coldrow.bags([bag]) for feature, bag in cases["user"].items()}

    def assert_ranks(served, case):
        result = served.rank(cases["dense"], user, case["candidates"])
        np.testing.assert_allclose(result["default"], case["scores"], atol=1e-4)

    with coldrow.load(release / "models/catalog", "1MiB") as model:
        assert_ranks(model, cases["exported"])
        assert model.stats()["stored_vectors"] > 0
    shutil.copytree(release / "catalog-state", state)
    server = ServerProcess(shutil.copytree(release / "models/catalog", tmp_path / "catalog"), state_dir=state)
    with server, AdminClient(server.target) as client:
        assert_ranks(client, cases["updated"])
        client.compact("catalog")
        assert_ranks(client, cases["updated"])


@pytest.mark.parametrize("release", FEED_RELEASES, ids=lambda path: path.name)
def test_a_rollout_of_a_catalog_with_its_plan_and_its_snapshot(release, tmp_path):
    cases, model = json.loads((release / "feed.json").read_text()), release / "models/feed"
    state = shutil.copytree(release / "feed-state", tmp_path / "state")

    def assert_ranks(served, case, **keywords):
        result = served.rank(case["user"], None, np.arange(200), unknown="skip", **keywords)
        assert result["candidates"].tolist() == case["candidates"]
        np.testing.assert_allclose(result["default"], case["scores"], atol=1e-4)

    published = from_snapshot.publish(coldrow.open_snapshot(state / "snapshots/kept"), tmp_path / "published")
    for path, case in ((model, cases["delta"]), (published, cases["snapshot"])):
        with coldrow.load(path, "1MiB") as loaded:
            assert_ranks(loaded, case)
    settings = {"state_dir": state, "plan": release / "feed-plan.json", "update_index_size": "1MiB"}
    server = ServerProcess(shutil.copytree(model, tmp_path / "feed"), **settings)
    with server, AdminClient(server.target) as client:
        assert dict(client.models()[0].split.shares) == {1: 25, 2: 75}
        assert_ranks(client, cases["state"], version=2)
        metrics = client.metrics()
        assert metrics.total("cache_size_bytes") == 3 << 20
        on_ssd = metrics.by("table", "lookups_total")
        assert on_ssd["@catalog"] and on_ssd["words"] and not on_ssd.get("user")


@pytest.mark.parametrize("release", FEED_RELEASES, ids=lambda path: path.name)
def test_a_shard_servers_state_folder(release, tmp_path):
    shutil.copytree(release / "shard-state", tmp_path / "state")
    with shard_of(shutil.copytree(release / "models/halves", tmp_path / "halves"), tmp_path) as served:
        assert served.base.path.is_relative_to(tmp_path / "state") and not served.base.verify()
        assert held_rows(served) == json.loads((release / "feed.json").read_text())["shard"]


@pytest.mark.parametrize("file", sorted(HERE.glob("*/mapped.json")), ids=lambda file: file.parent.name)
def test_an_update_by_id_reaches_each_version_through_its_own_map(file, tmp_path):
    shutil.copytree(file.with_name("mapped-state"), tmp_path / "state")
    for version, rows in json.loads(file.read_text()).items():
        origin = ModelFolder.at(file.parent / "models/mapped").open(int(version))
        with contextlib.closing(InProcess(tmp_path, origin, update_index_size="64KiB")) as served:
            assert served.lookup({"raw": singles(range(4))})["raw"].tolist() == rows


@each_release
def test_a_server_starts_from_the_state_folder_and_the_plan(release, copied):
    case, state = answers(release)["state"], copied / "state"
    # A compacted base is found by the digest of its version's manifest, so even a new field must not change that.
    with contextlib.closing(UpdateLog(shutil.copytree(only(state, "updates/*/log"), copied / "log"))) as log:
        assert [base.origin for base in log.state.bases] == [
            ModelFolder.at(copied / "models/shop").open().manifest.digest()
        ]
    assert HotSet.load(only(state, "hot/*")).tables["user"][0].size

    settings = {"state_dir": state, "plan": copied / "plan.json", "update_index_size": "1MiB"}
    with ServerProcess(copied / "models/shop", **settings) as server, AdminClient(server.target) as client:
        assert client.metrics().total("cache_rows") > 0
        assert client.metrics().total("cache_size_bytes") == json.loads(settings["plan"].read_text())["cache_size"]
        assert_answers(client, case)
        assert client.lookup(case["sparse"]).update_sequence == case["update_sequence"]
        assert [snapshot.name for snapshot in client.snapshots()] == ["kept"]
        assert client.update(deletes={"user": case["sparse"]["user"][0]}, publisher="trainer", sequence=3).duplicate
        client.compact("shop")
        assert_answers(client, case)


@pytest.mark.parametrize("release", TIERED_RELEASES, ids=lambda path: path.name)
def test_runs_in_a_version_and_in_a_state_folder(release, tmp_path):
    cases, model = answers(release, "tiers.json"), shutil.copytree(release / "models/tiers", tmp_path / "tiers")
    origin = ModelFolder.at(model).open()
    assert not origin.verify()
    with coldrow.load(model, "1MiB") as loaded:
        assert_answers(loaded, cases["version"])
    shutil.copytree(release / "tiers-state", tmp_path / "state")
    with contextlib.closing(InProcess(tmp_path, origin)) as served:
        assert [len(table.shards[0].runs) for table in served.base.manifest.tables] == [3, 3, 3]
        assert_answers(served, cases["state"])
        served.model.compact(origin)
        assert_answers(served, cases["state"])


@each_release
def test_a_flush_takes_in_the_base_and_the_deltas_of_a_release(release, copied):
    origin = ModelFolder.at(copied / "models/shop").open()
    only(copied, "state/updates/*").rename(copied / "models/state")
    delta = answers(release)["delta"]
    for folder, version, case in (
        (copied / "models", origin, answers(release)["state"]),
        (copied / "new", ModelFolder.at(copied / "models/shop").open(delta["version"]), delta),
    ):
        with contextlib.closing(InProcess(folder, version, update_index_size="64KiB")) as served:
            served.finish_merges()
            tables = served.base.manifest.tables
            assert any(table.runs for table in tables) and not any(table.deltas for table in tables)
            assert_answers(served, {key: case[key] for key in ("sparse", "lookup")})


@each_release
def test_a_shard_server_has_the_same_view_of_a_version(release):
    """Its compacted bases are found by that view's digest."""
    case = answers(release)["layout"]
    manifest = ModelFolder.at(release / "models/shop").open(case["version"]).manifest
    assert [part_of(manifest, shard, 3).digest() for shard in range(3)] == case["digests of parts"]


@each_release
def test_a_snapshot(release, copied):
    case, snapshot = answers(release)["snapshot"], coldrow.open_snapshot(copied / "state/snapshots/kept")
    assert snapshot.update_sequence == case["update_sequence"]
    assert_rows(snapshot.tables, case)


def test_handles_that_a_release_has_pickled(tmp_path, monkeypatch):
    """The code of 871b501 has pickled v1's snapshot, opened by a relative path, its handles, and those of its ids."""
    monkeypatch.chdir(shutil.copytree(HERE / "v1", tmp_path / "copy"))
    case, loaded = answers(HERE / "v1")["snapshot"], pickle.loads((HERE / "handles-871b501.pickle").read_bytes())
    assert_rows(loaded["tables"], case)
    assert_rows(loaded["snapshot"].tables, case)
    ((name, ids),) = loaded["ids"].items()
    np.testing.assert_array_equal(ids, coldrow.open_snapshot("state/snapshots/kept").tables[name].ids)

    loaded["tables"]["user"].clear()
    assert "user" not in coldrow.open_snapshot("state/snapshots/kept").tables


def assert_rows(tables, case):
    for name in ("user", "item"):
        table, (ids, lengths) = tables[name], case["sparse"][name]
        stored = range(table.shape[0]) if table.ids is None else np.asarray(table.ids).tolist()
        rows = dict(zip(stored, table.narrow(0, 0, table.shape[0]).numpy(), strict=True))
        terms = np.array([rows.get(row_id, np.zeros(table.shape[1])) for row_id in ids.tolist()])
        sums = [bag.sum(axis=0) for bag in np.split(terms, lengths.cumsum()[:-1])]
        np.testing.assert_allclose(sums, case["lookup"][name], atol=1e-4)


def newer(document):
    """With a key that this release does not know, which must not be what the error is about."""
    return json.dumps(json.loads(document) | {"format_version": NEWER, "later": 1}).encode()


def is_refused():
    return pytest.raises(coldrow.BundleError, match=f"has format version {NEWER}.*Upgrade coldrow")


@pytest.mark.parametrize("pattern", ["manifest.json", "dense.json", "user.*.rows", "*.packed", "item.delta*.rows"])
def test_a_newer_file_in_a_bundle(pattern, tmp_path):
    copy = Copy(tmp_path, "model", answers(RELEASES[-1])["layout"])
    name = only(copy.path, pattern).name
    data = copy.files[name]
    if name.endswith(".json"):
        files = copy.vouched(name, newer(data)) | {name: newer(data)}
    else:
        header = data[:8] + struct.pack("<I", NEWER) + data[12:4092]
        files = {name: header + struct.pack("<I", crc32c(header)) + data[4096:]}
    with copy.holding(files), is_refused() as caught:
        coldrow.load(copy.path)
    assert name in str(caught.value)


@pytest.mark.parametrize("release", RELEASES[-1:])
def test_newer_files_outside_a_bundle(copied, caplog):
    snapshot = copied / "state/snapshots/kept"
    for log in (only(copied, "state/updates/*/log"), snapshot / "log"):
        with rocksdict.Rdict(str(log), rocksdict.Options(raw_mode=True)) as store:
            store[b"s"] = newer(store[b"s"])
    with is_refused():
        UpdateLog(only(copied, "state/updates/*/log"))
    with is_refused():
        coldrow.open_snapshot(snapshot).tables["user"].narrow(0, 0, 1)

    for path in (snapshot / "snapshot.json", copied / "plan.json"):
        path.write_bytes(newer(path.read_bytes()))
    with is_refused():
        coldrow.open_snapshot(snapshot)
    with is_refused():
        choices_of(copied / "plan.json")

    hot_set = only(copied, "state/hot/*")
    safetensors.numpy.save_file({}, hot_set, {"format_version": str(NEWER)})
    assert not HotSet.load(hot_set).tables  # It only guides, so the server starts cold.
    assert "newer coldrow" in caplog.records[-1].error


@pytest.mark.parametrize("file", sorted(HERE.glob("*/precisions/*.json")), ids=lambda file: file.stem)
def test_a_lower_precision_gives_its_stored_scores(file, tmp_path):
    """How a release multiplies may change, within what the export has measured. The stored weights stay the model's."""
    call, folder = json.loads(file.read_text()), shutil.copytree(file.with_suffix(""), tmp_path / "model")
    dense = ModelFolder.at(folder).open().manifest.dense

    def scores():
        with coldrow.load(folder) as model:
            return model(np.float32(call["user"]), np.array(call["items"]))["default"]

    lower = scores()
    rewrite(folder / "1/manifest.json", lambda manifest: manifest["dense"].update(dtype="fp32"))
    np.testing.assert_allclose(exact := scores(), call["model's scores"], atol=1e-5)
    np.testing.assert_allclose(lower, call["scores"], atol=2 * dense.changes[0].largest_change)
    assert dense.dtype == file.stem and not np.array_equal(lower, exact)
