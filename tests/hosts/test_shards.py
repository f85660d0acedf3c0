"""Two shards of two replicas behind a front."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
from torchrec.modules.feature_processor_ import PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.parts import part_of
from coldrow.clients.admin import AdminClient
from coldrow.protos import links_pb2, links_pb2_grpc
from tests.export.models import Around, bags, two_tables
from tests.support import plain, reference
from tests.support.hosts import Repeated, Sharded, health, reserved_ports, succeeds
from tests.support.servers import events, eventually, metrics, singles, status_of
from tests.support.updates import DIM, Mirror, random_ids, random_rows

ROWS = 600
LIMITS = dict.fromkeys(["rows", "again", "mean", "columns", "weighted", "whole", "sequence"], ROWS)
VIRTUAL_IDS = random_ids(np.random.default_rng(0), 300)
ENDS = np.array([0, ROWS - 1])


class Scores(torch.nn.Module):
    def forward(self, dense, embeddings):
        return dense.sum(1) + sum(rows.sum(1) for rows in embeddings.values() if isinstance(rows, torch.Tensor))


def export_mixed(path):
    random = np.random.default_rng(1)
    options = {
        "rows": {"features": ["rows", "again"], "sharding": ("row_wise", 4), "storage": ["ssd", "cpu"] * 2},
        "mean": {"pooling": "mean", "sharding": ("row_wise", 2), "dtype": "fp32"},
        "columns": {"sharding": ("column_wise", 2), "dtype": "fp16", "pooling": "mean"},
        "weighted": {"weighted": True, "sharding": ("row_wise", 3)},
        "whole": {"dtype": "int4", "storage": "cpu"},
        "sequence": {"pooling": "none", "sharding": ("row_wise", 2)},
    }
    tables = [coldrow.Table(name, random_rows(random, ROWS), **keywords) for name, keywords in options.items()]
    tables.append(coldrow.Table("virtual", random_rows(random, 300), ids=VIRTUAL_IDS, sharding=("row_wise", 4)))
    coldrow.export_tables(path, tables, dense=Scores(), example_dense=np.ones((2, 3), np.float32))
    changed = random.choice(ROWS, 50, replace=False)
    for table in tables[:3]:
        table.weights[changed] += 1
    keywords = {"base": 1, "changed": {table.name: changed for table in tables[:3]}}
    return coldrow.export_tables(path, tables, dense=Scores(), example_dense=np.ones((2, 3), np.float32), **keywords)


def export_positions(path):
    processors = {"user": PositionWeightedModule(4), "item": PositionWeightedModule(6)}
    for module in processors.values():
        module.position_weight.data.uniform_(0.5, 2)
    model = Around(FeatureProcessedEmbeddingBagCollection(two_tables(weighted=True), processors))
    return coldrow.export(model, path, reference.kjt(bags()), sharding={"user": ("row_wise", 3)})


def export_level(path, level, **keywords):
    """Each shard has one end of `item`, whose rows all hold `level`."""
    rows = np.full((ROWS, DIM), level, np.float32)
    policy = {"kind": "l2_norm", "eviction_threshold": 0.5}
    tables = [
        coldrow.Table("item", rows, dtype="fp32", sharding=("row_wise", 2)),
        coldrow.Table("user", rows[:300] + 1, dtype="fp32", ids=VIRTUAL_IDS, sharding=("row_wise", 2), eviction=policy),
    ]
    return coldrow.export_tables(path, tables, **keywords)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, plain_version):
    folder = tmp_path_factory.mktemp("shards")
    versions = [export_mixed(folder / "mixed"), export_positions(folder / "positions"), plain_version]
    versions += [export_level(folder / "live", 1), export_level(folder / "rolling", 1, update_sequence=50)]
    with reserved_ports(4) as ports:
        running = Sharded(folder, ports)
        for version in versions:
            running.deliver(version, None, 0, 1)
        try:
            front = running.start("front", health_port=0, hedge_ms=2000).wait("listening")
            running.probe_port = events(front, "answering probes")[0]["health_port"]
            running.first_health = [health(running.probe_port, name) for name in ("", "grpc.health.v1.Health")]
            for server in [*map(running.start, running.PLACES), front]:
                server.wait()
            yield running
        finally:
            running.stop()


def connect(server, model, **keywords):
    return AdminClient(server.target, model, retries=0, **keywords)


def mixed_batch(random, samples):
    sparse = reference.random_bags(random, LIMITS, samples, weighted=["weighted"], lowest=-1)
    lengths = random.integers(0, 5, samples)
    sparse["virtual"] = (random.choice([*VIRTUAL_IDS, *range(50)], lengths.sum()), lengths)
    return random.normal(size=(samples, 3)).astype(np.float32), sparse


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        reference.assert_close(actual[name], expected[name])


def ends_of(client, **keywords):
    """A row of each shard."""
    return client.lookup({"item": singles(ENDS)}, **keywords)


def rows_on(deployment, place, ids):
    """Of `item`, straight from one replica."""
    whole = ModelFolder.at(deployment.folder / "live").open()
    head = {"model": "live", "digest": part_of(whole.manifest, None, 2).part.whole, "shard": place[0], "shards": 2}
    lengths = np.array([[1] * len(ids), [0] * len(ids)], np.int32)
    request = links_pb2.PoolRequest(**head, ids=ids.tobytes(), lengths=lengths.tobytes())
    with grpc.insecure_channel(deployment.servers[place].target) as channel:
        reply = links_pb2_grpc.ShardsStub(channel).Pool(request)
    return np.frombuffer(reply.outputs[0], np.float32).reshape(len(ids), DIM)


@pytest.mark.long
def test_a_front_is_alive_but_not_ready_until_its_shards_are(deployment):
    assert deployment.first_health == ["NOT_SERVING", "SERVING"]
    assert health(deployment.probe_port) == health(deployment.front.port) == "SERVING"
    assert "shard" in events(deployment.front, "version waits for other servers")[0]["error"]


def test_a_front_runs_each_round_of_a_plain_models_lookups_on_its_shards(deployment):
    model = plain.ranker()
    with connect(deployment.front, "plain") as front:
        plain.assert_serves(front, model)
        with torch.no_grad():
            rows = {"item": model.item.weight.neg_(), "cluster": model.cluster.weight.mul_(2)}
        front.update({name: (range(len(weight)), weight) for name, weight in rows.items()})
        plain.assert_serves(front, model)
        x, item, *others = plain.batch()
        with pytest.raises(coldrow.InvalidArgumentError, match=f"table 'item' takes 0 to {plain.ITEMS - 1}"):
            front(x, item + plain.ITEMS, *others)


def test_the_answers_are_those_of_one_server(deployment):
    random = np.random.default_rng(2)
    batches = [mixed_batch(random, samples) for samples in [0, 1, 2, 7, 64, 300] * 3]
    with coldrow.load(deployment.folder / "mixed") as alone, connect(deployment.front, "mixed") as front:

        def compare(batch):
            dense, sparse = batch
            assert_same(front.predict(dense, sparse), alone.predict(dense, sparse))
            ours, theirs = front.lookup(sparse), alone.lookup(sparse)
            assert_same(ours, theirs)
            for unsplit in ("whole", "columns", "sequence"):
                np.testing.assert_array_equal(ours[unsplit], theirs[unsplit])
            some = {name: sparse[name] for name in ("mean", "virtual")}
            some |= {"sequence": ([5, -1, ROWS - 1], [3]), "weighted": ([ROWS - 2, 3], [2], [0.5, 2])}
            shared = ["sequence", "weighted"]
            assert_same(front.lookup(some, shared=shared), alone.lookup(some, shared=shared))
            assert_same(front.lookup({"again": sparse["again"]}), alone.lookup({"again": sparse["again"]}))

        with ThreadPoolExecutor(6) as threads:  # So that requests are merged.
            list(threads.map(compare, batches))
        with pytest.raises(coldrow.InvalidArgumentError, match=f"'mean' has the id {ROWS}"):
            front.lookup({"mean": singles([ROWS])})
    with coldrow.load(deployment.folder / "positions") as alone, connect(deployment.front, "positions") as front:
        assert_same(front.predict(None, bags()), alone.predict(None, bags()))


def test_a_shard_server_gives_no_partial_sums(deployment):
    server = deployment.servers[1, 1]
    with connect(server, "live") as client, pytest.raises(coldrow.BundleError, match="Send the request to a front"):
        client.lookup({"item/0": singles([1])})
    with grpc.insecure_channel(server.target) as channel:
        with pytest.raises(grpc.RpcError, match="Send the request to a front"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"")
        pool = links_pb2_grpc.ShardsStub(channel).Pool
        with pytest.raises(grpc.RpcError, match="is shard 1 of 2, not shard 0 of 2"):
            pool(links_pb2.PoolRequest(model="live", shard=0, shards=2))
        with pytest.raises(grpc.RpcError, match="another export than the front's"):
            pool(links_pb2.PoolRequest(model="live", shard=1, shards=2, digest="other"))
        with pytest.raises(grpc.RpcError, match="was taken for another"):
            links_pb2_grpc.ReplicationStub(channel).CatchUp(links_pb2.Addressee(model="live", shard=1, replica=0))
    with connect(server, "live") as client:
        snapshot = coldrow.open_snapshot(client.create_snapshot("live").path)
        with pytest.raises(coldrow.BundleError, match="shard 1 of 2 only"):
            assert snapshot.tables
        snapshot.clear()
    with connect(deployment.front, "live") as client, pytest.raises(coldrow.BundleError, match="front keeps no rows"):
        client.compact("live")


def test_a_request_sees_one_version_while_another_rolls_out(deployment):
    second = export_level(deployment.folder / "rolling", 2, update_sequence=1000)
    with connect(deployment.front, "rolling") as front:

        def look():
            answer = ends_of(front)
            assert (answer["item"] == answer.version).all()

        with Repeated(look) as load:
            deployment.deliver(second, None, 0)
            for place in deployment.PLACES[:2]:
                eventually(lambda place=place: status_of(deployment.servers[place], "rolling").serving_version == 2)
            reasons = eventually(lambda: status_of(deployment.front, "rolling").failed_versions)
            assert "Version 2 waits for its shards" in reasons[2]
            assert metrics(deployment.front).total("model_version", model="rolling", state="waiting") == 1
            assert status_of(deployment.servers[0, 0], "rolling").loaded_versions == [1, 2]
            load.some_more()
            assert ends_of(front).version == 1
            deployment.deliver(second, 1)
            eventually(lambda: ends_of(front).version == 2)
            load.some_more()
        assert front.update({"item": (ENDS, np.full((2, DIM), 7.0))}).update_sequence == 1001
        assert all((ends_of(front, version=version)["item"] == 7).all() for version in (1, 2))


def test_updates_compaction_eviction_and_discards_reach_every_replica(deployment):
    random = np.random.default_rng(3)
    mirror = Mirror(VIRTUAL_IDS, np.full((300, DIM), 2, np.float32), "fp32")
    ids, rows = np.concatenate([VIRTUAL_IDS[20:40], np.arange(100, 140)]), 5 + random_rows(random, 60)
    rows[-10:] = 0.01
    everything = np.concatenate([VIRTUAL_IDS, ids])

    def assert_served():
        for _ in range(2):  # Round-robin reaches each replica once.
            mirror.assert_served(front, "user", everything)

    with connect(deployment.front, "live") as front, connect(deployment.servers[1, 1], "live") as other:
        front.update({"user": (ids, rows)}, {"user": VIRTUAL_IDS[:10]}, publisher="trainer", sequence=4)
        mirror.update(ids, rows, VIRTUAL_IDS[:10])
        assert_served()
        assert other.update({"user": (ids, -rows)}, publisher="trainer", sequence=4).duplicate
        with pytest.raises(coldrow.InvalidArgumentError, match="no table 'usr'"):
            front.update({"usr": (ids, rows)})
        kept = other.update({"item": (ENDS, np.ones((2, DIM)))}).update_sequence
        for place in deployment.PLACES:
            with connect(deployment.servers[place], "live") as admin:
                assert 0 < admin.compact("live", evict=True)["user"] < 10
        mirror.update([], rows[:0], ids[-10:])
        assert_served()

        front.update({"user": (ids, -rows)})
        front.discard_updates("live", kept)
        eventually(lambda: all((front.lookup({"user": singles(ids)})["user"] >= 0).all() for _ in range(2)))
        assert_served()
        assert front.metadata().update_sequence == kept + 2


def test_a_hung_replica_fails_no_call(deployment):
    process = deployment.servers[1, 0].process
    process.send_signal(signal.SIGSTOP)
    try:
        with connect(deployment.front, "live") as front:
            eventually(lambda: ends_of(front) and metrics(deployment.front).total("shard_calls_total", outcome="slow"))
    finally:
        process.send_signal(signal.SIGCONT)


@pytest.mark.long
def test_killing_and_restarting_replicas_under_load_fails_no_call_and_leaves_no_stale_row(deployment):
    ids, numbers = np.arange(ROWS), itertools.count(100)
    dense, sparse = mixed_batch(np.random.default_rng(4), 8)
    acknowledged = {"level": 0}
    with connect(deployment.front, "live") as live, connect(deployment.front, "mixed") as mixed:
        expected = mixed.predict(dense, sparse)
        user_ids, user_rows = np.arange(100, 140), np.repeat([5, 0.01], [30, 10])[:, None] * np.ones(DIM)
        live.update({"user": (user_ids, user_rows)}, publisher="earlier", sequence=4)
        live.update({"item": (ENDS, np.ones((2, DIM)))})  # Eviction leaves the newest batch out.
        for place in deployment.PLACES:
            with connect(deployment.servers[place], "live") as admin:
                admin.compact("live", evict=True)

        def look():
            least = acknowledged["level"]
            levels = np.unique(ends_of(live)["item"])
            assert len(levels) == 1 and levels[0] >= least
            np.testing.assert_array_equal(mixed.predict(dense, sparse)["default"], expected["default"])

        def send(level):
            return live.update({"item": (ids, np.full((ROWS, DIM), level))}, publisher="loop", sequence=level)

        def update():
            level = next(numbers)
            eventually(lambda: succeeds(lambda: send(level)))
            acknowledged["level"] = level

        def assert_no_stale_row(place):
            least, shard_ids = acknowledged["level"], np.array_split(ids, 2)[place[0]]
            assert (rows_on(deployment, place, shard_ids) >= least).all()

        with Repeated(look) as load, Repeated(update) as updates:
            updates.some_more()
            deployment.kill((1, 1))
            with pytest.raises(coldrow.UnavailableError, match="replica 1 of shard 1"):
                eventually(lambda: live.update(publisher="loop") is None)
            load.some_more()
            deployment.start((1, 1)).wait()
            assert_no_stale_row((1, 1))
            updates.some_more()

            # The server that orders the updates loses its disk.
            deployment.kill((0, 0), with_disk=True)
            load.some_more()
            first = deployment.start((0, 0)).wait()
            assert_no_stale_row((0, 0))
            updates.some_more()
        assert events(first, "joined", model="live")[0]["snapshot"]
        assert send(acknowledged["level"]).duplicate
        assert live.update({"item": (ids, np.zeros((ROWS, DIM)))}, publisher="earlier", sequence=4).duplicate
        for place in deployment.PLACES:
            assert_no_stale_row(place)
        users = [live.lookup({"user": singles(user_ids)})["user"] for _ in range(2)]
        np.testing.assert_array_equal(*users)
        assert users[0][:30].all() and not users[0][30:].any()  # Only the snapshot has the evictions.
        with connect(deployment.servers[0, 1], "live") as replica:
            assert not replica.snapshots()


def test_a_shard_without_replicas_is_named(deployment):
    with connect(deployment.front, "live") as front:
        deployment.kill((1, 0))
        deployment.kill((1, 1))
        with pytest.raises(coldrow.UnavailableError, match="No replica of shard 1 has answered"):
            front.lookup({"item": singles([0])})
        assert health(deployment.probe_port) == "SERVING"
