"""Live updates around failures, and around versions that come and go."""

import contextlib
import itertools
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.overlay import Overlay
from coldrow.clients.updates import update_request
from coldrow.config.settings import Settings
from coldrow.protos import processes_pb2
from coldrow.rpc.services.updates import Updates
from coldrow.system import sockets
from coldrow.updates.batch import Batch
from coldrow.updates.live import LiveModel
from coldrow.updates.log import UpdateLog
from coldrow.updates.writer.upkeep import Upkeep
from tests.support.servers import eventually, singles
from tests.support.updates import DIM, connect, export_items, serve, writer_of

ZEROS, ONE = np.zeros((4, DIM), np.float32), np.ones((1, DIM), np.float32)


class Local:
    """A model's live state in this process."""

    def __init__(self, folder):
        self.folder = folder
        self.settings = Settings(path=folder, update_index_size="1MiB", update_log_size=1000)
        self.model = LiveModel(folder / "state", self.settings)

    def export(self, rows=ZEROS, **keywords):
        export_items(self.folder, rows, **keywords)
        return ModelFolder.at(self.folder / "models/items").open()

    def hold(self, origin):
        feed = self.model.open(origin)
        return Overlay(feed.base, feed.folder, *self.model.hold(feed))

    def send(self, origin, batches):
        for _ in range(batches):
            self.model.commit(origin.manifest.digest(), update_request("", {"item": ([0], ONE)}, None, None, None))

    def keep_up(self):
        for _ in range(3):
            Upkeep(self.model, self.settings).run_once()


@pytest.fixture
def local(tmp_path):
    made = Local(tmp_path)
    yield made
    made.model.close()


def test_the_log_is_trimmed_when_a_version_starts_past_it(local):
    origin = local.export(update_sequence=500)
    local.model.open(origin)
    local.send(origin, 30)
    local.keep_up()
    assert local.model.log.state.size_bytes <= 1000


def test_the_log_is_trimmed_past_a_version_that_no_update_fits(local):
    narrow, origin = local.export(ZEROS[:, :4]), local.export()
    local.model.open(narrow)
    local.model.open(origin)
    local.send(origin, 30)
    local.keep_up()
    assert local.model.log.state.size_bytes <= 1000


def test_a_new_writer_keeps_the_bases_of_versions_that_have_yet_to_reopen(local):
    *others, last = origins = [local.export(ZEROS + number) for number in range(3)]
    with contextlib.ExitStack() as readers:
        for origin in origins:
            local.model.flush(origin)
            readers.callback(local.hold(origin).close)
        local.model.close()
        local.model = LiveModel(local.folder / "state", local.settings)
        local.model.flush(last)
        assert all(local.model.open(origin).is_compacted for origin in others)


def test_a_trim_keeps_what_a_discard_needs(local):
    origin = local.export()
    local.model.open(origin)
    local.send(origin, 30)
    local.model.compact(origin)
    local.model.tidy()
    local.model.discard_after(origin, 25)
    local.model.trim(1000)
    assert local.model.open(origin).changes.used == 25


def test_a_new_writer_trims_nothing_before_all_readers_are_back(local):
    old, new = local.export(), local.export(update_sequence=30)
    held = local.hold(old)
    local.send(old, 30)
    local.model.close()
    local.model = LiveModel(local.folder / "state", local.settings)
    local.model.open(new)
    local.keep_up()
    assert held.is_superseded and local.model.open(old).changes.used == 30


def test_an_overlay_is_fed_until_its_last_hold_is_closed(local):
    origin, before = local.export(), psutil.Process().num_fds()
    first, second = local.hold(origin), local.hold(origin)
    for _ in range(2):
        first.close()
    local.model.tidy()
    local.send(origin, 1)
    assert second.changes.sequence == 1 and not second.is_superseded
    second.close()
    local.model.tidy()
    assert not local.model.feeds and not second.folder.exists()
    del first, second  # Their mappings.
    assert psutil.Process().num_fds() <= before


def test_an_export_that_older_updates_overwrite_is_warned_of(local, caplog, monkeypatch):
    origin = local.export()
    local.model.open(origin)
    with monkeypatch.context() as patch:
        patch.setattr("time.time", lambda: 1e9)
        local.send(origin, 2)
    local.model.open(local.export(update_sequence=2))
    assert not caplog.records
    local.model.open(local.export(ZEROS + 1))
    assert "update_sequence=2" in caplog.records[-1].remedy


def test_a_batch_that_a_swap_overtakes_goes_to_the_new_version(local):
    old, new = local.export(), local.export(ZEROS + 1)
    local.model.open(new)
    versions = itertools.chain([old], itertools.repeat(new))
    served = SimpleNamespace(updated_by=lambda _: SimpleNamespace(digest=next(versions).manifest.digest()))
    writer = SimpleNamespace(update=lambda sent, _: local.model.commit(sent.digest, request))
    updates = Updates(SimpleNamespace(find=lambda _: served), writer, None)
    request = update_request("", {"item": ([0], ONE)}, None, None, None)
    assert updates.commit("items", processes_pb2.UpdateRequest(), sockets.Caller()).update_sequence == 1


def test_a_log_that_has_failed_takes_no_more(local):
    origin = local.export()
    local.model.open(origin)
    local.model.log.has_failed = True
    with pytest.raises(coldrow.UnavailableError):
        local.send(origin, 1)


@given(st.lists(st.tuples(st.sampled_from(["append", "skip", "discard", "trim"]), st.integers(0, 5)), max_size=25))
@settings(max_examples=40, deadline=None, derandomize=True)
def test_a_log_knows_each_of_its_gaps_from_a_loss(steps):
    kept = []
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(UpdateLog(Path(folder))) as log:
        for step, count in steps:
            end = log.state.sequence
            cut = max(log.state.trimmed, end - count)
            if step == "append":
                kept.append(end + 1 + count // 4)
                log.append(Batch(kept[-1], 0, []), sync=False)
            elif step == "skip":
                log.skip_to(end + count)
            elif step == "discard":
                kept = [sequence for sequence in kept if sequence <= cut]
                log.discard_after(cut)
            else:
                kept = [sequence for sequence in kept if sequence > cut]
                log.trim(cut, 0)
        assert [batch.sequence for batch in log.between(0, log.state.sequence)] == kept
        assert not any(log.state.accounts_for(sequence - 1, sequence) for sequence in kept)


def test_an_entry_of_a_newer_format_is_refused():
    data = Batch(1, 0, [], publisher="a").to_bytes().replace(b"publisher", b"something")
    with pytest.raises(coldrow.BundleError, match=r"something.*Upgrade coldrow"):
        Batch.from_bytes(1, data)


def values(client, **keywords):
    return client.lookup({"item": singles(range(4))}, **keywords)["item"][:, 0].tolist()


def test_a_copied_version_outlives_its_source_and_a_discard_reaches_side_versions(tmp_path):
    export_items(tmp_path, ZEROS, table={"dtype": "fp32"})
    versions = tmp_path / "models/items"
    with serve(tmp_path) as server, connect(server) as client:
        client.update({"item": ([0], ONE)})
        shutil.copytree(versions / "1", versions / "2")
        shutil.rmtree(versions / "1")
        client.load("items")
        assert (client.metadata().version, values(client)) == (2, [1, 0, 0, 0])

        export_items(tmp_path, ZEROS + 9, table={"dtype": "fp32"})
        for _ in range(3):
            client.update({"item": ([1], ONE)})
            assert values(client, version=3) == [1, 1, 9, 9]
            client.discard_updates("items", 1)
            assert values(client, version=3) == [1, 9, 9, 9]


def test_updates_go_on_after_a_disk_error_and_a_lost_writer(tmp_path):
    def overlays():
        return set(tmp_path.glob("state/updates/*/overlays/*"))

    export_items(tmp_path, ZEROS, table={"dtype": "fp32"})
    with serve(tmp_path) as server, connect(server) as client:
        client.update({"item": ([0], ONE)})
        writer, before = writer_of(server), overlays()
        # The overlay's next block fits in this size, and the log's record does not.
        writer.rlimit(psutil.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        client.update(deletes={"item": np.zeros(5000, np.int64)})
        with pytest.raises(coldrow.UnavailableError, match="Check the disk"):
            client.update({"item": ([0], ONE)}, deletes={"item": np.ones(5000, np.int64)})
        assert values(client) == [0, 0, 0, 0]
        eventually(lambda: not before & overlays())
        client.update({"item": ([2], ONE)})
        assert values(client) == [0, 0, 1, 0]
