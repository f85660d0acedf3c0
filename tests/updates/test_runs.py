"""Flushes and merges in this process, against dictionaries."""

import contextlib
import errno
import itertools
import os
import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coldrow
from coldrow import _native
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.runs import key_set_shape
from coldrow.bundle.virtual import hashes_of, ids_with, tails_of
from coldrow.models.footprint import holdings
from coldrow.planner.memory import Costs
from coldrow.updates.compaction import merged, merges, tiers
from coldrow.updates.snapshots import store
from coldrow.updates.writer.upkeep import Upkeep
from tests.support.servers import singles
from tests.support.updates import InProcess, Mirror, export_items, mirrored_tables, random_ids, random_rows

ROWS = 400
TABLES = {
    "ssd": {"sharding": ("row_wise", 2)},
    "mixed": {"sharding": ("row_wise", 3), "storage": ["ssd", "cpu", "cuda"], "dtype": "fp32"},
    "columns": {"sharding": ("column_wise", [2, 6]), "dtype": "int4"},
    "virtual": {"sharding": ("row_wise", 2), "storage": ["ssd", "cpu"]},
    "empty": {},
}
KEYS = st.integers(0, 300) | st.integers(0, 2**64 - 1) | st.integers(2**64 - 300, 2**64 - 1)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sets(KEYS, min_size=1, max_size=60), st.lists(KEYS, min_size=2, max_size=10))
def test_a_key_set_is_a_sorted_list(keys, others):
    keys = sorted(keys)
    spec, asked = key_set_shape(keys[0], keys[-1], len(keys)), keys + others
    data = _native.KeySet.write(np.array(keys, np.uint64), spec.shift, spec.groups)
    found = _native.KeySet(data, spec.first, spec.shift, spec.groups, spec.count)
    assert found.keys_at(np.arange(len(keys))).tolist() == keys
    assert found.keys_at(np.arange(len(keys))[-1:]).tolist() == keys[-1:]
    assert found.positions_of(np.array(asked, np.uint64)).tolist() == [
        keys.index(k) if k in keys else -1 for k in asked
    ]
    for first, last in map(sorted, itertools.pairwise(asked[::-1])):
        assert keys[slice(*found.span(first, last))] == [key for key in keys if first <= key <= last]
    assert hashes_of(ids_with(np.array(asked, np.uint64))).tolist() == asked


class World:
    """A table of each kind. `history` has the rows and the scores after each update that a discard could go back to."""

    def __init__(self, folder, seed):
        self.random = np.random.default_rng(seed)
        tables, self.ids, self.mirrors = mirrored_tables(self.random, TABLES, ROWS)
        self.scores, self.history = dict.fromkeys(self.mirrors["virtual"].rows, 1), {}
        self.origin = ModelFolder.at(coldrow.export_tables(folder / "models/all", tables)).open()

    def change(self, served):
        rows, deletes = {}, {}
        for name, mirror in self.mirrors.items():
            count = self.random.choice([1, 4, 4, 4, 6, 40], p=[0.1, 0.3, 0.3, 0.2, 0.08, 0.02])
            ids = self.random.choice(self.ids[name][: self.random.choice([20, ROWS, ROWS])], count + 2)
            rows[name], deletes[name] = (ids[2:], random_rows(self.random, count)), np.setdiff1d(ids[:2], ids[2:])
            mirror.update(*rows[name], deletes[name])
        for key in rows["virtual"][0].tolist():
            self.scores[key] = self.scores.get(key, 0) + 1
        self.scores = {key: self.scores[key] for key in self.mirrors["virtual"].rows}
        sequence = served.update(rows, deletes)
        self.history[sequence] = {name: dict(mirror.rows) for name, mirror in self.mirrors.items()}, dict(self.scores)

    def discard(self, served):
        kept = sorted(self.history)[-int(self.random.integers(1, min(8, len(self.history)) + 1))]
        served.model.discard_after(self.origin, kept)
        self.history = {sequence: state for sequence, state in self.history.items() if sequence <= kept}
        rows, scores = self.history[kept]
        self.scores = dict(scores)
        for name, mirror in self.mirrors.items():
            mirror.rows = dict(rows[name])

    def check_snapshot(self, served):
        snapshot = store.take(served.model, self.origin, served.folder / "snapshots", "")
        for name, table in snapshot.tables.items():
            ids = self.ids[name] if table.ids is None else np.asarray(table.ids)
            assert table.ids is None or sorted(ids.tolist()) == sorted(self.mirrors[name].rows)
            np.testing.assert_array_equal(table.narrow(0, 0, len(ids)), self.mirrors[name].of(ids))
        tails = tails_of(snapshot.tables["virtual"]._read(0, 0, len(self.scores)))
        assert dict(zip(tails["id"].tolist(), tails["score"].tolist(), strict=True)) == self.scores
        snapshot.clear()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 6))])
def test_any_order_of_updates_flushes_merges_discards_and_restarts_keeps_every_row(seed, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(merged, "_CHUNK_BYTES", 1 if seed % 2 == 0 else 1 << 20)
    monkeypatch.setattr(tiers, "FAN_IN", 3)
    caplog.set_level("INFO", "coldrow.updates")
    world = World(tmp_path, seed)
    with contextlib.closing(InProcess(tmp_path, world.origin, update_index_size="64KiB")) as served:
        actions = {
            served.flush: 12,
            served.finish_merges: 3,
            lambda: world.check_snapshot(served): 1,
            lambda: world.discard(served): 0.5,
            served.restart: 0.5,
            lambda: served.model.compact(world.origin): 0.2,
        }
        weights = np.array(list(actions.values()))
        for _ in range(120 if seed else 30):
            world.change(served)
            list(actions)[world.random.choice(len(actions), p=weights / weights.sum())]()
            for name, mirror in world.mirrors.items():
                mirror.assert_served(served, name, world.ids[name])
        served.finish_merges()
        world.check_snapshot(served)
        assert not served.base.verify()
        totals = {table.name: table.total_rows for table in served.base.manifest.tables if table.virtual}
        assert totals == {name: len(world.mirrors[name].rows) for name in ("virtual", "empty")}
        assert list(tmp_path.glob("state/bases/*")) == [served.base.path]
    assert {record.into for record in caplog.records if record.message == "merged"} == {"run", "shard"}
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@contextlib.contextmanager
def one_table(folder, count, is_virtual=False, cache_bytes=0, **table):
    """Gives the served table, its ids, and a function that writes and flushes new rows for some of those."""
    random = np.random.default_rng(0)
    ids, rows = random_ids(random, count) if is_virtual else np.arange(count), random_rows(random, count, 64)
    origin = ModelFolder.at(export_items(folder, rows, table=table | ({"ids": ids} if is_virtual else {}))).open()

    def flush(changed):
        changed = random.choice(ids, changed, replace=False) if isinstance(changed, int) else changed
        served.update({"item": (changed, random_rows(random, len(changed), 64))})
        served.flush()
        return changed

    with contextlib.closing(InProcess(folder, origin, cache_bytes, update_index_size="256KiB")) as served:
        yield served, ids, flush


def cost_of(served, ids):
    before = Counter(served.loaded.table_counters()["item"])
    served.lookup({"item": singles(ids)})
    return served.loaded.table_counters()["item"] - before


@pytest.mark.parametrize(("is_virtual", "most_index_bytes"), [(False, 4.5), (True, 10)])
def test_a_flush_writes_what_changed_and_a_miss_is_one_read(is_virtual, most_index_bytes, tmp_path):
    with one_table(tmp_path, 30_000, is_virtual) as (served, ids, flush):
        asked = np.concatenate([ids[::1000], *(flush(1000)[:10] for _ in range(4))])
        (shard,) = served.base.manifest.tables[0].shards
        assert [run.rows for run in shard.runs] == [1000] * 4
        assert (served.base.path / shard.file).samefile(served.origin.path / shard.file)
        assert max(run.index.size_bytes for run in shard.runs) < most_index_bytes * 1000
        assert {cost_of(served, [row_id])["ssd_reads"] for row_id in asked} == {1}


@pytest.mark.parametrize("is_virtual", [False, True])
def test_hot_rows_stay_cached_through_flushes_and_both_kinds_of_merge(is_virtual, tmp_path, caplog):
    caplog.set_level("INFO", "coldrow.updates")
    with one_table(tmp_path, 4000, is_virtual, 4 << 20) as (served, ids, flush):
        hot = ids[:200]
        served.update({"item": (hot[:100], np.ones((100, 64), np.float32))})
        assert cost_of(served, hot)["cache_misses"] == 200
        for count in [100] * 7 + [1000] * 3:
            flush(np.random.default_rng(len(caplog.records)).choice(ids[200:], count, replace=False))
            served.finish_merges()
            assert cost_of(served, hot) == Counter(lookups=200, cache_hits=200)
    assert {record.into for record in caplog.records if record.message == "merged"} == {"run", "shard"}


def test_flushes_go_on_beside_a_long_merge_until_updates_must_slow_down(tmp_path, monkeypatch):
    may_end, merge = threading.Event(), merges._merged
    monkeypatch.setattr(merges, "_merged", lambda *arguments: may_end.wait() and merge(*arguments))
    monkeypatch.setattr(merges, "_MOST_DELAY_SECONDS", 0.05)  # The next update waits for the delays asked about.
    with one_table(tmp_path, 5000) as (served, _, flush), contextlib.ExitStack() as ending:
        ending.callback(may_end.set)
        delays = []
        for _ in range(5):
            flush(1000)
            delays.append(max(served.model.merges.delay_for(1 << 40) for _ in range(3)))
        assert [delay > 0 for delay in delays] == [False, False, False, True, True]
        assert "compaction" in served.model.why_waiting()
        may_end.set()
        served.finish_merges()
        assert not served.model.merges.are_behind and len(served.base.manifest.tables[0].runs) == 2


@pytest.mark.parametrize("storage", ["ssd", "cpu"])
@pytest.mark.parametrize("is_virtual", [False, True])
def test_a_plan_has_room_for_the_runs(is_virtual, storage, tmp_path):
    with one_table(tmp_path, 6000, is_virtual, storage=storage) as (served, _, flush):
        planned, held = Costs(served.settings, None, True, 0, 0, 0).run_bytes(served.origin.manifest), []
        for _ in range(8):
            flush(900)
            held.append(sum(each.size_bytes for each in holdings(served.base.manifest) if each.kind == "runs"))
    assert planned / 6 < max(held) <= planned


def test_an_eviction_counts_the_writes_in_every_run(tmp_path):
    policy = {"kind": "count", "eviction_threshold": 3, "decay_rate": 1}
    with one_table(tmp_path, 2000, is_virtual=True, eviction=policy) as (served, ids, flush):
        flush(ids[:30])
        flush(ids[10:40])
        served.update({}, {"item": ids[10:12]})
        flush(ids[11:12])
        assert served.model.flush(served.origin, ["item"]) == {"item": 2000 - 1 - 18}
        assert np.flatnonzero(served.lookup({"item": singles(ids)})["item"].any(1)).tolist() == list(range(12, 30))


@pytest.mark.parametrize("is_virtual", [False, True])
def test_a_long_chain_of_deltas_keeps_few_runs(is_virtual, tmp_path):
    random = np.random.default_rng(0)
    ids, rows = random_ids(random, ROWS) if is_virtual else np.arange(ROWS), random_rows(random, ROWS)
    table = {"ids": ids} if is_virtual else {}
    first = export_items(tmp_path, rows, table=table)
    for base in range(1, 2 * tiers.FAN_IN + 2):
        places = random.choice(ROWS, 5, replace=False)
        rows[places] += 1
        last = ModelFolder.at(
            export_items(tmp_path, rows, table=table, base=base, changed={"item": ids[places]})
        ).open()
    (shard,) = last.manifest.tables[0].shards
    assert len(shard.runs) == 3 and (last.path / shard.file).samefile(first / shard.file)
    assert {path.name for path in last.path.iterdir()} == {"manifest.json", *last.manifest.files()}
    with coldrow.load(last.path) as model:
        Mirror(ids, rows).assert_served(model, "item", ids)


def test_merges_are_taken_in_on_a_disk_without_hard_links(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    with one_table(tmp_path, 4000) as (served, ids, flush):
        monkeypatch.setattr(os, "link", refuse)
        for count in [100] * tiers.FAN_IN:
            flush(count)
        before = served.lookup({"item": singles(ids)})["item"]
        served.finish_merges()
        assert len(served.base.manifest.tables[0].runs) == 1 and not served.base.verify()
        np.testing.assert_array_equal(served.lookup({"item": singles(ids)})["item"], before)
    copied = [record.bytes for record in caplog.records if "has no hard links" in record.message]
    assert served.model.counts["copied_bytes"] == sum(copied) > 0


@pytest.mark.parametrize(("rows_a_flush", "flushes"), [(1000, 4), (2000, 2)])
def test_a_table_over_its_budget_gets_a_pass_for_each_tenth_that_is_written(rows_a_flush, flushes, tmp_path):
    policy = {"kind": "timestamp"}
    with one_table(tmp_path, 40_000, is_virtual=True, eviction=policy) as (served, ids, _):
        settings, passes = served.settings.model_copy(update={"evict_rows": 39_000}), []
        for part in np.split(ids[: rows_a_flush * flushes], flushes):
            for half in np.split(part, 2):
                served.update({"item": (half, np.ones((len(half), 64), np.float32))})
            Upkeep(served.model, settings).run_once()
            passes.append("item" in served.model.log.state.evicted_rows)
            served.flush()
    assert passes == [False] * (flushes - 1) + [True]
