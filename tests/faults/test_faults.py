"""A small, seeded form of each check. `python -m tests.faults` runs the long ones."""

import contextlib
import os
import shutil
import sys

import numpy as np
import pytest

import coldrow
from coldrow.bundle.spool import Spool
from coldrow.updates.live import LiveModel
from tests.updates.test_recovery import Local

from . import disks, order, rudeness, soak
from .history import History, rows_of
from .rig import Rig

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the faults are injected through LD_PRELOAD")


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("faults").resolve(), seed=1) as made:
        yield made


def test_the_check_notices_a_lost_update():
    history, slots = History(1, 200), np.arange(200)
    history.sources[1] = (1, 0)
    history.next_batch()
    history.check("ssd", slots, rows_of("ssd", slots, -1), version=1, sequence=0)
    with pytest.raises(AssertionError, match="12 wrong rows"):
        history.check("ssd", slots, rows_of("ssd", slots, -1), version=1, sequence=1)


def test_all_is_synced_before_it_is_published(rig):
    order.check_order(rig)


@pytest.mark.long
def test_rude_clients_beside_real_traffic(tmp_path):
    with rudeness.RudeRig(tmp_path.resolve(), 1, limit=None) as rude:
        kinds = [name for name in dir(rude) if name.endswith("_rudely")]
        figures = rudeness.be_rude(rude, lambda: all(rude.counts[kind] for kind in kinds))
    assert figures["rows checked"] and figures["predict"] and figures["large requests refused"]


def test_swaps_leave_nothing_open(rig):
    soak.repeat_swaps(rig, 4)


@pytest.mark.parametrize(
    "scenario",
    [
        disks.bad_reads,
        disks.stalled_read,
        disks.full_disk,
        disks.read_only_folder,
        disks.no_hard_links,
        disks.deleted_version,
        disks.deleted_overlay,
        disks.writer_that_cannot_start,
    ],
)
@pytest.mark.long
def test_a_disk_fault(rig, scenario):
    scenario(rig)


def test_a_split_answers_without_a_writer(rig):
    disks.split_without_a_writer(rig)


@pytest.mark.parametrize("work", [pytest.param(w, marks=[pytest.mark.long] * (w == "merge")) for w in disks.WORK])
def test_a_passing_fault(rig, work):
    disks.passing_fault(rig, work)


@pytest.mark.parametrize("kind", disks.DAMAGES)
def test_damage_to_the_state_folder(rig, kind):
    disks.damage_while_serving(rig, kind)


def test_a_missing_file_that_compaction_would_only_link(rig):
    assert disks.damage_while_serving(rig, "missing", "still.*.rows")


def test_a_log_that_has_lost_its_end_is_refused(tmp_path):
    local = Local(tmp_path)
    origin = local.export()
    local.model.open(origin)
    local.send(origin, 10)
    copy = shutil.copytree(tmp_path / "state", tmp_path / "copy")  # As a kill leaves it.
    local.model.log.close()
    (tail,) = copy.glob("log/*.log")
    os.truncate(tail, tail.stat().st_size - 1)
    for _ in range(2):
        with pytest.raises(coldrow.StorageError, match="ends at update 9, but 10 was acknowledged"):
            LiveModel(copy, local.settings)
    (copy / "acknowledged").unlink()
    with contextlib.closing(LiveModel(copy, local.settings).log) as log:
        assert log.state.sequence == 9


def test_a_log_that_has_lost_its_middle_is_refused(tmp_path):
    local = Local(tmp_path)
    origin = local.export()
    local.model.open(origin)
    local.send(origin, 10)
    (manifest,) = tmp_path.glob("state/log/MANIFEST-*")
    before_flush = manifest.stat().st_size
    local.model.log.checkpoint(tmp_path / "flushed")
    local.send(origin, 3)
    copy = shutil.copytree(tmp_path / "state", tmp_path / "copy")
    local.model.log.close()
    os.truncate(copy / "log" / manifest.name, before_flush + 1)
    model = LiveModel(copy, local.settings)
    with contextlib.closing(model.log):
        with pytest.raises(coldrow.StorageError, match=r"lost updates between 1 and 10.*update_sequence=10"):
            model.open(origin)
        assert model.open(local.export(update_sequence=10)).changes.used == 3


def test_scratch_rows_that_read_back_wrong_are_not_folded_in(tmp_path, monkeypatch):
    def finish_with_a_flipped_bit(spool):
        finish(spool)
        os.pwrite(spool._file.fileno(), bytes([spool.rows[0, 0] ^ 1]), 0)

    local, finish = Local(tmp_path), Spool.finish
    origin = local.export()
    local.model.open(origin)
    local.send(origin, 1)
    monkeypatch.setattr(Spool, "finish", finish_with_a_flipped_bit)
    with contextlib.closing(local.model.log), pytest.raises(coldrow.StorageError, match="did not read back"):
        local.model.compact(origin)
    assert not list(tmp_path.glob("state/bases/*"))
