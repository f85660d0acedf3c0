"""The streamer, with real trainers and a real server."""

import threading

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchrec import EmbeddingCollection, EmbeddingConfig
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

import coldrow
from coldrow.clients import streamer as streaming
from examples import online_training
from tests.export.test_modules import hash_zch, managed, mch
from tests.support import reference
from tests.support.gloo import run_two_ranks
from tests.support.servers import eventually, singles
from tests.support.updates import DIM, Mirror, connect, export_items, random_ids, random_rows, serve

from . import keyed_ranks, ranks

KNOWN = np.array([500, 7, 10**6, 33, 2])


@pytest.mark.long
def test_two_ranks_keep_a_server_level_with_them(tmp_path):
    model = ranks.Model()
    bags = reference.random_bags(np.random.default_rng(0), ranks.LIMITS, 4)
    coldrow.export(model, tmp_path / "models/m", reference.kjt(bags), fused_params=reference.on_ssd("rows"))
    with serve(tmp_path) as server, connect(server) as client:
        run_two_ranks("tests.clients.ranks", tmp_path, server.target)
        with pytest.warns(UserWarning, match="single process"):
            dcp.load(state := ranks.Model().state_dict(), checkpoint_id=tmp_path / "checkpoint")
        for name, rows in ranks.LIMITS.items():
            trained = state[f"bags.embedding_bags.{name}.weight"]
            assert not torch.equal(trained, model.bags.embedding_bags[name].weight)
            Mirror(range(rows), trained.numpy()).assert_served(client, name, range(rows))
        assert client.metrics().total("update_upserts_total") < sum(ranks.LIMITS.values())  # In three steps.


def test_an_unsharded_sequence_model_with_two_tables_on_one_feature(folder, keyed):
    configs = [EmbeddingConfig(name=n, num_embeddings=20, embedding_dim=DIM, feature_names=["seen"]) for n in "ab"]
    configs[1].use_virtual_table = True
    model = EmbeddingCollection(configs).eval()  # As for fine-tuning with frozen statistics.
    weights = {name: table.weight for name, table in model.embeddings.items()}
    coldrow.export_tables(
        folder / "models/m", [coldrow.Table("a", weights["a"]), coldrow.Table("b", weights["b"], ids=np.arange(20))]
    )
    with connect(server := keyed[0], "m") as client:
        client.load("m")
        with coldrow.Streamer(server.target, "m").follow(model) as streamer:
            rows = model(reference.kjt({"seen": (np.array([3, 3, 7]), np.array([3]))}))
            sum(jagged.values().square().sum() for jagged in rows.values()).backward()
            torch.optim.SGD(model.parameters(), 0.3).step()
            reference.run(model, reference.kjt({"seen": (np.array([9]), np.array([1]))}))
            streamer.step()
        for name, weight in weights.items():
            Mirror(range(20), weight.detach().numpy()).assert_served(client, name, range(20))
        assert client.metrics().total("update_upserts_total", model="m") == 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """That of the shared server, to which a test may add a model of its own."""
    return tmp_path_factory.mktemp("keyed")


@pytest.fixture(scope="module")
def keyed(folder):
    """A server of models with managed collisions or virtual tables. The exported id maps know the ids in KNOWN."""
    example = reference.kjt({"a": singles([1]), "b": singles([2])})
    models = {remap.__name__: managed(remap(KNOWN)) for remap in (mch, hash_zch)}
    for name, model in models.items():
        coldrow.export(model, folder / "models" / name, example, dtype="fp32")
    virtual = [
        coldrow.Table(name, np.zeros((0, DIM), np.float32), ids=[], dtype="fp32") for name in keyed_ranks.VIRTUAL
    ]
    coldrow.export_tables(folder / "models/virtual", virtual)
    coldrow.export(keyed_ranks.managed_model(), folder / "models/managed", keyed_ranks.EXAMPLE, dtype="fp32")
    with serve(folder) as server:
        yield server, models


@pytest.mark.parametrize("kind", ["mch", "hash_zch"])
def test_managed_rows_reach_their_ids_after_training_has_moved_them(keyed, kind):
    server, models = keyed
    (collection,) = (m for m in models[kind].modules() if isinstance(m, ManagedCollisionEmbeddingBagCollection))
    remap = collection._managed_collision_collection._managed_collision_modules["raw"].eval()
    weight, newcomer = collection._embedding_module.embedding_bags["raw"].weight, 123456
    with connect(server, kind) as client, coldrow.Streamer(server.target, kind).follow(collection) as streamer:

        def served(ids):
            return client.lookup({"a": singles(ids)})["a"]

        def trained(ids):
            return collection(reference.kjt({"a": singles(ids), "b": singles(ids)}))[0]["a"]

        # The first two ids change places, and a new id takes the third one's.
        before = served(KNOWN)
        if kind == "mch":
            places = torch.searchsorted(remap._mch_sorted_raw_ids, torch.from_numpy(KNOWN[:3]))
            remap._mch_remapped_ids_mapping[places[:2]] = remap._mch_remapped_ids_mapping[places[:2].flip(0)]
            remap._mch_sorted_raw_ids[places[2]] = newcomer
            remap._sort_mch_buffers()
        ids = [*KNOWN[:2], *([newcomer, 999] if kind == "mch" else [])]
        trained(ids).square().sum().backward()
        torch.optim.SGD([weight], 0.1).step()
        streamer.step()
        streamer.flush()
        np.testing.assert_array_equal(served(KNOWN[:2]), trained(KNOWN[:2]).detach())
        assert (served(KNOWN[:2]) != before[:2]).all()
        np.testing.assert_array_equal(served(KNOWN[2:]), before[2:])
        if kind == "mch":  # The server gives both the row of all unknown ids.
            np.testing.assert_array_equal(served([newcomer, 999]), trained([999, 999]).detach())
        assert streamer.skipped_ids == (kind == "mch")


@pytest.mark.long
def test_each_id_map_has_its_own_lineage_and_its_streamer_waits_for_it(tmp_path, caplog):
    def rows_of(model):
        (collection,) = (m for m in model.modules() if isinstance(m, ManagedCollisionEmbeddingBagCollection))
        return collection, collection(reference.kjt({"a": singles(KNOWN), "b": singles(KNOWN)}))[0]["a"]

    example = reference.kjt({"a": singles([1]), "b": singles([2])})
    old, new = managed(mch(KNOWN)).eval(), managed(remap := mch(KNOWN)).eval()
    remap._mch_remapped_ids_mapping[: len(KNOWN)] = remap._mch_remapped_ids_mapping[: len(KNOWN)].flip(0)
    coldrow.export(old, tmp_path / "models/m", example, dtype="fp32", lineage="run/1")
    with serve(tmp_path, poll_seconds=0.1) as server, connect(server) as client:
        with coldrow.Streamer(server.target, lineage="run/2").follow(rows_of(new)[0]) as streamer:
            exported = coldrow.export(new, tmp_path / "m", example, dtype="fp32", lineage="run/2")
            rows_of(new)[1].square().sum().backward()
            torch.optim.SGD(new.parameters(), 0.1).step()
            streamer.step()
            eventually(lambda: "may hold the training up: An update by id needs the id maps" in caplog.text)
            exported.rename(tmp_path / "models/m/2")
        for version, model in ((2, new), (1, old)):
            served = client.lookup({"a": singles(KNOWN)}, version=version)["a"]
            np.testing.assert_array_equal(served, rows_of(model)[1].detach())


def test_two_ranks_follow_sharded_virtual_and_managed_tables(keyed, tmp_path):
    run_two_ranks("tests.clients.keyed_ranks", tmp_path, keyed[0].target)


def test_it_waits_for_a_restart_with_a_bounded_queue_and_keeps_the_order(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_BATCH_ROWS", 64)
    monkeypatch.setattr(streaming, "_CHUNK_VALUES", 20 * DIM)
    random = np.random.default_rng(0)
    ids, mirror, sent = random_ids(random, 150), Mirror([], random_rows(random, 0)), []
    export_items(tmp_path, random_rows(random, 0), table={"ids": []})

    def send(steps):
        for _ in range(steps):
            rows, order = torch.from_numpy(random_rows(random, 140)), random.permutation(ids)
            streamer.send({"item": (order[:140], rows)}, deletes={"item": order[140:]})
            mirror.update(order[:140], rows.numpy(), order[140:])
            rows.zero_()
            sent.append(1)

    with serve(tmp_path) as server:
        streamer = coldrow.Streamer(server.target, publisher="job", max_pending=4)
        send(3)
        first = streamer.flush()
        server.process.kill()
    (sender := threading.Thread(target=send, args=(5,))).start()
    eventually(lambda: len(sent) == 4)
    with pytest.raises(coldrow.DeadlineExceededError):
        streamer.flush(timeout=0.2)
    assert len(sent) == 4
    with serve(tmp_path, port=server.port) as server, connect(server) as client:
        sender.join()
        streamer.close()
        with coldrow.Streamer(server.target, publisher="job") as streamer:  # The trainer has restarted.
            send(1)
            assert streamer.flush() == 3 * first
        mirror.assert_served(client, "item", ids)


def test_bad_rows_are_refused_at_once_and_a_refused_batch_stops_it(folder, keyed):
    rows = random_rows(np.random.default_rng(0), 3)
    export_items(folder, rows)
    with connect(server := keyed[0], "items") as client:
        client.load("items")
        streamer = coldrow.Streamer(server.target, "items")
        for table, bad, message in (
            ("iten", rows, "Did you mean"),
            ("item", rows[:2], "shape"),
            ("item", rows * np.nan, "NaN"),
        ):
            with pytest.raises(coldrow.InvalidArgumentError, match=message):
                streamer.send({table: ([0, 1, 2], bad)})
        streamer.send({"item": ([0, 1, 3], rows)})
        for call in (streamer.flush, lambda: streamer.send({"item": ([0], rows[:1])}), streamer.close):
            with pytest.raises(coldrow.InvalidArgumentError, match="id 3 is out of range"):
                call()
        assert client.metadata().update_sequence == 0


def test_the_example_converges_on_the_trainer(tmp_path):
    *_, last = gaps = online_training.run(tmp_path, rounds=2, steps=15)
    assert last.with_dense < 1e-5 < last.with_rows and all(gap.with_rows < gap.frozen for gap in gaps[:1])


def test_it_outlasts_a_small_batch_limit_and_a_version_of_another_row_type(tmp_path):
    random = np.random.default_rng(0)
    ids, rows = random_ids(random, 2000), random_rows(random, 2000)
    export_items(tmp_path, rows[:0], table={"ids": [], "dtype": "fp32"})
    with serve(tmp_path, update_index_size="256KiB", poll_seconds=0.1) as server, connect(server) as client:
        with coldrow.Streamer(server.target) as streamer:
            streamer.send({"item": (np.tile(ids, 2), np.vstack([-rows, rows]))})
            assert streamer.flush() > 1
            export_items(tmp_path, rows[:0], table={"ids": []})
            eventually(lambda: client.metadata().version == 2)
            with pytest.raises(coldrow.InvalidArgumentError, match="both given a row and deleted"):
                streamer.send({"item": (ids, rows)}, deletes={"item": ids[:1]})
            for half in (slice(0, 5), slice(5, 10)):
                rows[half] += 1
                streamer.send({"item": (ids[half], rows[half])}, deletes={"item": ids[-3:]})
                streamer.flush()
        Mirror(ids[:-3], rows[:-3]).assert_served(client, "item", ids)


def test_a_row_type_of_the_same_size_is_not_mistaken(folder, keyed):
    rows = random_rows(np.random.default_rng(0), 3, dim=4)  # 8 bytes as fp16 and as int8.
    export_items(folder, rows * 0, "retyped", table={"dtype": "fp16"})
    with connect(server := keyed[0], "retyped") as client:
        client.load("retyped")
        with coldrow.Streamer(server.target, "retyped") as streamer:
            export_items(folder, rows * 0, "retyped")
            assert client.load("retyped").serving_version == 2
            streamer.send({"item": ([0, 1, 2], rows)})
        Mirror(range(3), rows.astype(np.float16).astype(np.float32)).assert_served(client, "item", range(3))
