"""A served catalog under updates, compactions, swaps, snapshots and kills, against a dictionary."""

import asyncio
import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import coldrow
from coldrow.clients.admin import AdminClient
from coldrow.export.from_snapshot import publish
from coldrow.process import ServerProcess
from coldrow.protos import predictor_pb2, predictor_pb2_grpc
from tests.catalog.shop import World, catalog_of, random_item
from tests.support.hosts import SETTINGS, addresses, reserved_ports
from tests.support.servers import eventually, metrics


def test_rank_stays_exact_through_updates_compactions_swaps_and_kills(tmp_path):
    world, model, settings = World(120), tmp_path / "shop", SETTINGS | {"state_dir": tmp_path / "state"}
    world.export(model)
    with ServerProcess(model, **settings) as server, coldrow.Client(server.target) as client:

        def vectors():
            """How many stored vectors one pass over all items finds stale, and how many it uses."""
            before = metrics(server).by("state", "catalog_vectors_total")
            world.check(client)
            after = metrics(server).by("state", "catalog_vectors_total")
            return tuple(after[state] - before.get(state, 0) for state in ("stale", "stored"))

        assert client.metadata().catalog.items == 120 and len(client.metadata().tables) == 4
        dense, sparse = world.batch(list(world.items)[:3])
        bags = {"values": sparse.values().numpy().tobytes(), "lengths": sparse.lengths().int().numpy().tobytes()}
        request = predictor_pb2.PredictionRequest(
            batch_size=3, float_features={"num_features": 4, "values": dense.numpy().tobytes()}, id_list_features=bags
        )
        with grpc.insecure_channel(server.target) as channel:  # TorchRec's protocol knows features by their places.
            scores = predictor_pb2_grpc.PredictorStub(channel).Predict(request).predictions["default"].data
        np.testing.assert_allclose(scores, world.scores(list(world.items)[:3]), atol=2e-5)
        with AdminClient(server.target) as admin:
            for _ in range(3):
                for _ in range(4):
                    acknowledged = world.change_anything(client).update_sequence
                    assert world.check(client).update_sequence == acknowledged
                client.update(world.change_rows("tags", 40))
                stale, _ = vectors()
                admin.compact("shop")
                filled = sum(bool(item[name]) for item in world.items.values() for name in ("tags", "words"))
                assert stale > 0 and vectors() == (0, filled)

            world.change_anything(client)
            snapshot = coldrow.open_snapshot(admin.create_snapshot("shop").path)
        assert list(snapshot.tables) == ["users", "tags", "words", "brands"]
        with coldrow.load(publish(snapshot, tmp_path / "copy")) as copy:
            world.check(copy)
            assert copy.stats()["stale_vectors"] == 0

        # This version has records of other widths, and gets the later items from the log.
        wide = World(120)
        wide.model.load_state_dict(world.model.state_dict())
        wide.items = world.items | {item: random_item(wide.random, 60) for item in range(30)}
        sequence = client.metadata().update_sequence
        world.change_anything(client)
        world.items |= {item: wide.items[item] for item in range(30)}
        wide.export(model, update_sequence=sequence)
        eventually(lambda: client.metadata().version == 2)
        world.check(client)

        def rank_some(seed):
            ids = np.random.default_rng(seed).choice(list(world.items), 1 + seed % 9).tolist()
            if seed % 5 == 0:
                with pytest.raises(coldrow.InvalidArgumentError, match=f"no item {seed + 100}"):
                    world.rank(client, [*ids, seed + 100])
            np.testing.assert_allclose(world.rank(client, ids)["default"], world.scores(ids), atol=2e-5)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(rank_some, range(60)))

        bad = coldrow.Catalog([1], {"tags": ([1], [1])})
        with pytest.raises(coldrow.InvalidArgumentError, match=r"lack 'words', 'brand', 'dense'.*Nothing was changed"):
            client.update({"tags": ([1], np.ones((1, 8)))}, items=bad)
        swapped = catalog_of({1: random_item(world.random)})
        swapped.columns["dense"].reverse()
        with pytest.raises(coldrow.InvalidArgumentError, match=r"columns \[3, 1\] of 'dense'.*give \[1, 3\]"):
            client.update(items=swapped)
        with pytest.raises(coldrow.InvalidArgumentError, match="both given and deleted"):
            client.update(items=catalog_of({1: random_item(world.random)}), deleted_items=[1])
        with pytest.raises(coldrow.InvalidArgumentError, match="no table '@catalog'"):
            client.update({"@catalog": ([1], np.ones((1, 8)))})
        world.change_anything(client)
        os.kill(server.process.pid, signal.SIGKILL)

    async def best():
        async with coldrow.AsyncClient(server.target) as client:
            return await world.rank(client, top_k=3)

    with ServerProcess(model, **settings, catalog_lag_seconds=3600) as server, coldrow.Client(server.target) as client:
        before = world.check(client)
        assert (
            asyncio.run(best())["candidates"].tolist()
            == before["candidates"][np.argsort(-before["default"])[:3]].tolist()
        )
        # With a lag, an answer may leave a younger update out of a stored vector, and then says so.
        acknowledged = client.update(world.change_rows("words", 100)).update_sequence
        lagging = world.rank(client)
        assert lagging.update_sequence == acknowledged - 1
        assert not np.allclose(lagging["default"], world.scores(list(world.items)), atol=1e-3)
        with AdminClient(server.target) as admin:
            admin.compact("shop")
        assert world.check(client).update_sequence == acknowledged


def test_a_lag_has_the_vectors_pooled_again_unasked(tmp_path):
    def has_only_stored_vectors():
        before = metrics(server).total("catalog_vectors_total", state="stale")
        is_current = world.rank(client).update_sequence == acknowledged
        return is_current and metrics(server).total("catalog_vectors_total", state="stale") == before

    world, settings = World(60), SETTINGS | {"state_dir": tmp_path / "state", "catalog_lag_seconds": 0.5}
    model = world.export(tmp_path / "shop").parent
    with ServerProcess(model, **settings) as server, coldrow.Client(server.target) as client:
        used = next(item["words"] for item in world.items.values() if item["words"])
        written = world.change_rows("tags", 10)
        for rows, deletes in [(written, None), (None, {"words": used})]:
            world.model.tables.embedding_bags["words"].weight.data[used if deletes else []] = 0
            acknowledged = client.update(rows, deletes).update_sequence
            eventually(has_only_stored_vectors, pause=0.2)
            world.check(client)


def test_a_front_ranks_from_shard_servers(tmp_path):
    world, model = World(60), tmp_path / "shop"
    world.export(model, sharding={"tags": ("row_wise", 2)})
    with reserved_ports(2) as ports, contextlib.ExitStack() as stack:
        shared = SETTINGS | {"shard_servers": addresses(ports).replace(",", ";"), "wait": False}
        places = [
            {"shard": n, "replica": 0, "port": port, "state_dir": tmp_path / str(n)} for n, port in enumerate(ports)
        ]
        started = [stack.enter_context(ServerProcess(model, **shared | place)) for place in [*places, {}]]
        first, second, front = (server.wait() for server in started)
        with coldrow.Client(front.target) as client:
            world.check(client)
            for server in (first, second):
                world.change_anything(client)
                world.check(client)
                with AdminClient(server.target) as admin:
                    admin.compact("shop")
                world.check(client)
