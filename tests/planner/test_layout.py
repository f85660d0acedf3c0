"""Layouts save reads, and change no answer."""

import shutil

import numpy as np
import pytest

import coldrow
from benchmarks.layout import BAG_IDS, clustered
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.row_layout import index_of, order_of
from coldrow.planner import layout
from coldrow.planner.partition import page_order
from tests.support.bundles import flip_bit, weights
from tests.support.servers import command, metrics, singles
from tests.support.updates import connect, serve

ROWS, DIM = 8192, 32
BAGS = clustered(np.random.default_rng(0), ROWS, 2500)


def export(path, rows, **options):
    tables = [
        coldrow.Table("t", rows, dtype="fp32", sharding=("row_wise", [ROWS - 100, 100])),
        coldrow.Table("keyed", rows[:500], ids=np.arange(500) - 7),
    ]
    return coldrow.export_tables(path, tables, **options)


def write_trace(path, bags):
    path.write_text("t;keyed\n" + "".join(f"{' '.join(map(str, bag))};{n % 5 - 3}\n" for n, bag in enumerate(bags)))
    return path


@pytest.fixture(scope="module")
def laid_out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layout")
    export(folder / "m", weights(ROWS, DIM))
    return coldrow.lay_out(folder / "m", write_trace(folder / "trace.csv", BAGS[:2000]), cache_size="64KiB", batch=1)


@pytest.fixture
def path(laid_out, tmp_path):
    return shutil.copytree(laid_out.path.parent, tmp_path / "models/m")


def reads_and_answers(path, version):
    with coldrow.load(path, 0, version=version) as model:
        answers = [model.lookup({"t": (bag, [BAG_IDS])})["t"] for bag in BAGS[2000:]]
        return model.stats()["ssd_reads"], np.concatenate(answers)


def test_unseen_traffic_takes_half_the_reads_for_the_same_bits(laid_out, path):
    (before, plain), (after, packed) = (reads_and_answers(path, version) for version in (1, 2))
    assert after < before / 2 and np.array_equal(plain, packed)
    assert laid_out.tables["t"].reads_after < laid_out.tables["t"].reads_before / 2
    assert laid_out.tables["keyed"].reason == "it is virtual"


def test_independent_ids_get_none(path, tmp_path):
    trace = write_trace(tmp_path / "trace.csv", np.random.default_rng(0).integers(ROWS, size=(1000, 8)))
    shown = command("layout", path, "--trace", trace, "--batch", 1).stdout
    assert "it would save no reads" in shown
    assert shown.startswith(command("trace", trace, "--features", "t,keyed").stdout) and "1,000 sample(s)" in shown
    assert not any(path.glob("3/*.packed")) and ModelFolder.at(path).open(3).verify() == []
    with pytest.raises(coldrow.InvalidArgumentError, match="has 50 samples"):
        coldrow.lay_out(path, write_trace(trace, BAGS[:50]))


def test_it_never_brings_old_rows_back(path, monkeypatch, tmp_path):
    trace = write_trace(tmp_path / "trace.csv", BAGS[:400])
    monkeypatch.setattr(layout, "page_order", lambda rows, *_: export(path, weights(ROWS, DIM, 1)) and np.unique(rows))
    for source in (path / "1", path):
        with pytest.raises(coldrow.InvalidArgumentError, match="is newer than"):
            coldrow.lay_out(source, trace)


def test_later_exports_keep_it(path):
    rows = weights(ROWS, DIM, seed=1)
    export(path, rows)
    rows[:4000] += 1
    export(path, rows, base=3, changed={"t": range(4000), "keyed": range(-7, 493)})
    assert reads_and_answers(path, 3)[0] == reads_and_answers(path, 2)[0]
    with coldrow.load(path, 0) as model:
        assert np.array_equal(model.lookup({"t": singles(range(ROWS))})["t"], rows)


def test_the_first_start_is_warm_and_a_compaction_keeps_the_layout(path, tmp_path):
    rows = weights(ROWS, DIM)
    with serve(tmp_path, cache_size="512KiB") as server, connect(server) as client:
        client.lookup({"t": singles([np.bincount(BAGS.ravel()).argmax()]), "keyed": singles([-3])})
        assert metrics(server).total("cache_hits_total") == 2
        rows[::3] += 1
        client.update({"t": (np.arange(ROWS)[::3], rows[::3])})
        client.compact("")
        assert np.array_equal(client.lookup({"t": singles(range(ROWS))})["t"], rows)
    (base,) = tmp_path.glob("state/updates/*/bases/*")
    assert reads_and_answers(base, None)[0] == reads_and_answers(path, 2)[0]


def test_damage_to_it_is_found(path):
    flip_bit(file := min(path.glob("2/*.packed")), 5000)
    assert str(file) in ModelFolder.at(path).open().verify()[0]
    with coldrow.load(path, 0) as model, pytest.raises(coldrow.StorageError, match=r"\.packed"):
        model.lookup({"t": singles(range(ROWS))})


@pytest.mark.parametrize("seed", range(20))
def test_any_bags_give_an_order_that_its_index_gives_back(seed):
    random = np.random.default_rng(seed)
    shard_rows, count = random.integers(1, 500, 2)
    rows = random.integers(shard_rows, size=count)
    order = page_order(rows, np.sort(random.integers(random.integers(1, 2 * count + 1), size=count)), seed + 2)
    assert sorted(order) == sorted(set(rows))
    assert np.array_equal(order_of(index_of(order, shard_rows), shard_rows), order)
