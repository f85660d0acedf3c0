"""Both promises: what the release has stored opens whole, and what was written against it keeps working.

The reference is always the release's own answer.
"""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import coldrow
from coldrow.clients.admin import AdminClient
from tests.formats.release.programs.outcomes import keys_of, outcome
from tests.formats.release.sides import BUILT, NEW, OLD, assert_kept
from tests.formats.surface import broken_lines, surface_in_a_new_process
from tests.support.hosts import addresses, reserved_ports, succeeds
from tests.support.servers import eventually

DIMS = {"user": 28, "item": 8, "shop": 8, "brand": 8, "tags": 4, "history": 8}
ROWS = {"user": 1200, "shop": 40, "brand": 30, "tags": 20, "history": 50}
NEW_ITEMS = np.arange(1000, 1020)


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """The release's bundles and plans, and the arguments of a call to each model."""
    assert OLD.python("-c", "import coldrow; print(coldrow.__file__)").startswith(str(BUILT))
    assert NEW.python("-c", "import coldrow; print(coldrow.__file__)").strip() == coldrow.__file__
    folder = tmp_path_factory.mktemp("written")
    return folder, OLD.call("library", "write_models", folder)


@pytest.fixture
def calls(written):
    return written[1]


@pytest.fixture
def copy(written, tmp_path):
    return lambda name="copy": shutil.copytree(written[0], tmp_path / name)


class Shop:
    """Updates and reads the model `shop` on any server."""

    def __init__(self, calls):
        self.dense, self.sparse = calls["shop"]
        self.ids = {name: np.arange(rows) for name, rows in ROWS.items()}
        self.ids["item"] = np.union1d(self.sparse["item"][0], NEW_ITEMS)

    def update(self, client, step):
        random = np.random.default_rng(step)
        chosen = {name: random.choice(ids, 12, replace=False) for name, ids in self.ids.items()}
        rows = {name: (ids[:10], random.normal(size=(10, DIMS[name]))) for name, ids in chosen.items()}
        deletes = {name: ids[10:] for name, ids in chosen.items()}
        return tuple(client.update(rows, deletes, publisher="trainer", sequence=step))

    def read(self, client):
        """Every row, and the scores."""
        found = {"scores": outcome(client.predict, self.dense, self.sparse)}
        for name, ids in self.ids.items():
            found[name] = outcome(client.lookup, {name: (ids, np.ones(len(ids), int), np.ones(len(ids)))})
        assert not any(isinstance(answer, str) for answer in found.values()), found
        return found


@contextlib.contextmanager
def serving(side, folder, **settings):
    """It ends with a kill."""
    server = side.serve(folder / "models/shop", state_dir=folder / "state", **settings)
    with server, AdminClient(server.target, "shop", retries=0) as client:
        yield server, client
        server.process.kill()


def test_the_public_surface():
    assert not broken_lines(OLD.call("names", "lines"), surface_in_a_new_process())


def test_the_bundles_that_the_releases_own_tests_make(tmp_path):
    (kept := tmp_path / "kept").mkdir()
    files = [f"tests/export/test_{name}.py" for name in ("models", "modules", "tables")] + ["tests/test_dense.py"]
    OLD.python("-m", "pytest", "-q", "-p", "recording", f"--basetemp={tmp_path / 'tests'}", *files, RECORDS=str(kept))
    recorded, answers = NEW.call("recording", "replay", kept)
    assert len(recorded) > 50
    assert_kept(recorded, answers)


def test_bundles_deltas_layouts_and_plans(copy, calls, tmp_path):
    """Today's code adds to the release's versions, and the same program also makes the same ones from nothing."""
    expected = OLD.call("library", "export_on_top", copy("old"), calls)
    found = {"mixed": NEW.call("library", "export_on_top", copy("mixed"), calls)}
    found["new"] = NEW.call("library", "from_nothing", tmp_path / "new")
    assert_kept(dict.fromkeys(found, expected), found)
    assert "Upgrade coldrow" in OLD.command("verify", tmp_path / "new/models/shop", status=1)


def test_the_commands_that_need_no_server(copy):
    def run(side, folder):
        models, synced = folder / "models", folder / "synced"
        OLD.command("sync", models, synced, "--model", "shop", "--pin", "shop=2")
        side.command("sync", models, synced, "--model", "shop", "--pin", "shop=3")
        side.command("verify", synced / "shop")
        plan = side.command("plan", models / "shop", "--memory", "4GiB", "--json")
        return {
            "inspect": [json.loads(side.command("inspect", models / name, "--json")) for name in ("shop", "remapped")],
            "plan": keys_of(json.loads(plan)),
            "synced": sorted(str(path.relative_to(synced)) for path in synced.glob("shop/[0-9]*/*")),
        }

    assert_kept(run(OLD, copy("old")), run(NEW, copy("new")))


def test_the_releases_example_of_online_training():
    assert NEW.python("examples/online_training.py")


@pytest.mark.parametrize("ending", ["killed", "compacted", "killed while compacting", "stopped"])
def test_a_state_folder(copy, calls, ending):
    """The release leaves it. Today's code then goes on from it, and the release from a copy."""
    shop, pin = Shop(calls), "shop=2" if ending in ("killed", "compacted") else None  # The delta, or else the layout.

    def leave(folder):
        rate = {"compaction_rate": "16KiB"} if ending == "killed while compacting" else {}
        with serving(OLD, folder, plan=folder / "plan.json", pin=pin, **rate) as (server, client):
            for step in range(1, 6):
                shop.update(client, step)
                if step == 3:
                    client.discard_updates("shop", 2)
            if ending == "compacted":
                client.compact("shop", evict=True)
            left = shop.read(client)
            if ending == "stopped":
                assert server.stop() == 0
            elif rate:
                with ThreadPoolExecutor(1) as thread:
                    compaction = thread.submit(client.compact, "shop")
                    eventually(lambda: list(folder.glob("state/updates/*/bases/*/*.rows")))
                    server.process.kill()
                assert compaction.exception()
        return left

    def go_on(side, folder):
        with serving(side, folder, plan=folder / "plan.json", pin=pin) as (_, client):
            assert_kept(left, shop.read(client))
            found = {"models": outcome(client.models), "duplicate": shop.update(client, 5)}
            found["updated"] = shop.update(client, 6), shop.read(client)
            found["discarded"] = client.discard_updates("shop", 5), shop.read(client)
            found["evicted"] = shop.update(client, 7), client.compact("shop", evict=True), shop.read(client)
            found["other version"] = outcome(client.pin, "shop", 1), shop.update(client, 8), shop.read(client)
        with serving(side, folder, pin=pin) as (_, client):
            return found | {"restarted": shop.read(client)}

    left = leave(new := copy("new"))
    old = shutil.copytree(new, new.with_name("old"), ignore=shutil.ignore_patterns("reserve"))
    assert_kept(go_on(OLD, old), go_on(NEW, new))
    if ending == "stopped":
        with pytest.raises(coldrow.ColdrowError, match="Upgrade coldrow"), serving(OLD, new) as (_, client):
            shop.update(client, 9)


def test_snapshots(copy, calls):
    shop, folder, taken = Shop(calls), copy(), {}
    with serving(OLD, folder, pin="shop=2") as (_, client):
        for step, name in enumerate(("over-deltas", "over-a-base"), 1):
            shop.update(client, step)
            client.create_snapshot("shop", name)
            taken[name] = shop.read(client)
            client.compact("shop")
        listed = outcome(client.snapshots)
    with serving(NEW, folder) as (_, client):
        assert_kept(listed, outcome(client.snapshots))
        shop.update(client, 3)
        client.compact("shop")

    for step, (name, answers) in enumerate(taken.items(), 1):
        path, other = folder / "state/snapshots" / name, folder / name
        pickled = OLD.call("library", "pickle_handles", path)
        assert_kept(*(side.call("library", "read_snapshot", path, pickled) for side in (OLD, NEW)))
        arrays = {key: {"arrays": answer["arrays"]} for key, answer in answers.items()}
        NEW.command("snapshot", "publish", path, other / "published")
        with coldrow.load(other / "published", "1MiB") as model:
            assert_kept(arrays, shop.read(model))
        NEW.command("snapshot", "restore", path, other / "models/shop", "--state-dir", other / "state")
        with serving(NEW, other) as (_, client):
            assert_kept(arrays, shop.read(client))
            assert shop.update(client, step) == (step, True)


def test_clients_protocols_commands_and_metrics(copy, calls):
    def session(client, server, name):
        folder = copy(name)
        with server.serve(folder / "models", state_dir=folder / "state") as running:
            return client.call("remote", "session", running.target, running.metrics_port, calls)

    expected = session(OLD, OLD, "old")
    found = {"the release's client": session(OLD, NEW, "mixed"), "today's client": session(NEW, NEW, "new")}
    assert_kept(dict.fromkeys(found, expected), found)


@pytest.mark.parametrize(("kind", "order"), [("replicas", "01"), ("shards", "012"), ("shards", "210")])
def test_a_rolling_upgrade(copy, calls, kind, order):
    """The servers are replaced one by one. A lone server of the release gets the same updates."""
    shop, folder, servers = Shop(calls), copy(), {}
    places = (0, 1, 2) if kind == "shards" else (0, 1)  # The third is a front.
    with contextlib.ExitStack() as stack:
        ports = stack.enter_context(reserved_ports(2))
        _, lone = stack.enter_context(serving(OLD, copy("lone")))

        def start(side, place):
            settings = {"port": ports[place], "state_dir": folder / f"state-{place}"} if place < 2 else {}
            if kind == "shards":
                settings |= {"shard": place, "replica": 0} if place < 2 else {}
                settings["shard_servers"] = addresses(ports).replace(",", ";")
            else:
                settings |= {"replicas": addresses(ports), "replica": place}
            servers[place] = stack.enter_context(side.serve(folder / "models/shop", wait=False, **settings))

        def check(step):
            shop.update(lone, step)
            for place in places:
                with AdminClient(servers[place].wait().target, "shop") as client:
                    eventually(lambda: succeeds(lambda: shop.update(client, step)))
                    if kind == "replicas" or place == 2:
                        assert_kept(shop.read(lone), shop.read(client))
                    if place < 2:
                        client.compact("shop")

        for place in places:
            start(OLD, place)
        for server in servers.values():
            server.wait()
        check(1)
        for step, place in enumerate(map(int, order), 2):
            servers[place].stop()
            start(NEW, place)
            servers[place].wait()
            check(step)
