"""A catalog whose records and tables have runs, in this process."""

import contextlib

import numpy as np
import pytest

from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.pooling import outdated_tables
from coldrow.updates.compaction import tiers
from coldrow.wire.inputs import gather_inputs
from coldrow.wire.ranking import gather_ranking
from tests.catalog.shop import World
from tests.support.updates import InProcess


class Ranking(InProcess):
    def rank(self, dense, sparse, candidates):
        return self.answer("rank", gather_ranking(gather_inputs(dense, sparse, None), candidates))


@contextlib.contextmanager
def serving(world, folder, **settings):
    origin = ModelFolder.at(world.export(folder / "shop")).open()
    with contextlib.closing(Ranking(folder, origin, update_index_size="256KiB", **settings)) as served:
        yield served


def stale_vectors(world, served):
    before = served.loaded.totals()["stale_vectors"]
    world.check(served)
    return served.loaded.totals()["stale_vectors"] - before


@pytest.mark.long
def test_rank_stays_exact_through_flushes_merges_and_new_vectors(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tiers, "FAN_IN", 3)
    caplog.set_level("INFO", "coldrow.updates")
    world = World(100)
    with serving(world, tmp_path) as served:
        for step in range(40):
            world.change_anything(served)
            served.update(world.change_rows("tags", 10))
            world.check(served)
            [served.flush, served.flush, served.finish_merges, served.restart][world.random.integers(3 + step % 2)]()
            world.check(served)
        served.model.flush(served.origin, pools=True)
        served.finish_merges()
        assert stale_vectors(world, served) == 0 and not outdated_tables(served.base.manifest)
    merged = {(record.table, record.into) for record in caplog.records if record.message == "merged"}
    assert merged >= {("@catalog", "shard"), ("tags", "run"), ("tags", "shard")}
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_flush_keeps_the_records_and_a_lagging_answer_owns_up_until_they_are_pooled(tmp_path):
    world = World(60)
    with serving(world, tmp_path, lag_seconds=3600) as served:
        world.check(served)
        before, sequence = world.scores(list(world.items)), served.update(world.change_rows("words", 50))
        served.flush()
        records = [[t for t in b.manifest.tables if t.holds_records] for b in (served.origin, served.base)]
        assert records[0] == records[1]
        lagging = world.rank(served)
        assert lagging.update_sequence == sequence - 1
        np.testing.assert_allclose(lagging["default"], before, atol=2e-5)
        served.model.flush(served.origin, pools=True)
        served.finish_merges()
        assert stale_vectors(world, served) == 0 and world.rank(served).update_sequence == sequence
