"""Real logs and overlays in one process, for histories that would take many server starts."""

import sys
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.overlay import Overlay
from coldrow.clients.updates import update_request
from coldrow.config.settings import Settings
from coldrow.errors import NotYetError
from coldrow.protos import links_pb2
from coldrow.updates import queue
from coldrow.updates.live import LiveModel
from coldrow.updates.replication.replica import Replica
from tests.support.updates import DIM, export_items


class Direct:
    """A `RemoteServer` that calls its replica without gRPC. Each is a separate shard, so none lends a snapshot."""

    def __init__(self, shard):
        self.name, self.shard, self.replica, self.to = f"server {shard}", shard, 0, None

    def addressee(self, model):
        return links_pb2.Addressee(model=model)

    def call(self, method, request, timeout):
        if self.to is None:
            raise coldrow.UnavailableError(f"{self.name} is down.")
        if method == "ReadLog":
            return self.to.read_log(request.after, request.with_publishers)
        if method == "CatchUp":
            return self.to.confirm()
        return self.to.position()

    def start(self, *arguments):
        call = Future()
        try:
            call.set_result(self.call(*arguments))
        except coldrow.ColdrowError as error:
            call.set_exception(error)
        return call

    def finish(self, call):
        return call.result()


class Group:
    def __init__(self, folder):
        self.origin = ModelFolder.at(export_items(folder, np.ones((10, DIM), np.float32))).open()
        self.servers, self._folder, self._disks = [Direct(n) for n in range(3)], folder, 0

    def settings(self, **settings):
        return Settings(path="m", state_dir=self._folder, update_index_size="64KiB", **settings)

    def new_disk(self, **settings):
        self._disks += 1
        return LiveModel(self._folder / str(self._disks), self.settings(**settings))

    def copy_of(self, replica):
        (self._folder / "copy").mkdir()
        replica._model.log.checkpoint(self._folder / "copy/log")
        return LiveModel(self._folder / "copy", self.settings(replicas="a:1,b:1", replica=0))

    def start(self, number):
        model, this_server = self.new_disk(replicas="a:1,b:1", replica=0), self.servers[number]
        return self.start_on(this_server, model)

    def start_on(self, this_server, model):
        others = [server for server in self.servers if server is not this_server]
        this_server.to = Replica(
            "items", model, SimpleNamespace(this_server=this_server, first=self.servers[0], others=others)
        )
        return this_server.to

    def open(self, replica):
        while True:
            try:
                return replica.open(self.origin)
            except NotYetError as error:
                if "is copying" not in str(error):
                    raise

    def commit(self, writer, sequence):
        request = update_request("", {"item": ([1], np.full((1, DIM), sequence))}, None, "trainer", sequence)
        return writer.commit(self.origin.manifest.digest(), request)

    def marks(self):
        return {(server.to.position().sequence, server.to.position().checksum) for server in self.servers}


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setattr(Replica, "_keep_in_sync", lambda _: None)  # So that only the test's own calls mend anything.
    return Group(tmp_path)


@pytest.fixture
def running(group):
    for replica in [group.start(number) for number in range(3)]:
        group.open(replica)
    return group


def test_no_history_starts_while_a_server_that_may_have_one_is_down(group):
    first = group.start(0)
    group.start(1)
    with pytest.raises(NotYetError, match="server 2 is down"):
        group.open(first)


def test_a_first_server_that_lost_a_batch_with_its_disk_gets_it_back(running):
    first, second, third = running.servers
    running.commit(first.to, 1)
    away, second.to = second.to, None
    with pytest.raises(coldrow.UnavailableError, match="server 1 is down"):
        running.commit(first.to, 2)
    second.to, away, third.to = away, third.to, None
    running.open(running.start(0))
    assert first.to.position().sequence == 1
    third.to = away
    assert running.commit(first.to, 2).duplicate
    assert [sequence for sequence, _ in running.marks()] == [2]


def test_a_first_server_with_an_older_log_catches_up_from_whoever_answers(running):
    first, _, third = running.servers
    running.commit(first.to, 1)
    older = running.copy_of(first.to)
    running.commit(first.to, 2)
    third.to = None
    assert running.open(running.start_on(first, older)).changes.sequence == 2


def test_no_batch_is_acknowledged_while_a_dead_writers_readers_lack_it(running, monkeypatch):
    first, second, _ = running.servers
    feed = running.open(second.to)
    model = second.to._model
    reader = Overlay(feed.base, feed.folder, *model.hold(feed))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(feed, "publish", lambda *_: sys.exit())
        running.commit(first.to, 1)
    model.close()
    successor = LiveModel(model.folder, running.settings(replicas="a:1,b:1", replica=0))
    running.start_on(second, successor)
    monkeypatch.setattr(queue, "PATIENCE_SECONDS", 0)
    with pytest.raises(coldrow.UnavailableError, match="reopen"):
        running.commit(first.to, 1)
    assert reader.is_superseded and reader.changes.sequence == 0
    reader.close()
    successor.tidy()
    assert running.commit(first.to, 1).duplicate


def test_a_log_of_another_deployment_stops_updates_and_is_named(running):
    running.commit(running.servers[0].to, 1)
    stranger = running.new_disk()
    stranger.open(running.origin)
    running.commit(stranger, 7)
    replica = running.start_on(running.servers[2], stranger)
    with pytest.raises(coldrow.BundleError, match=r"server 2, up to 1, are not those of server 0.*empty its state"):
        running.commit(running.servers[0].to, 2)
    with pytest.raises(coldrow.BundleError, match="another deployment"):
        replica.open(running.origin)


@pytest.mark.parametrize("batches", [1, 3])
def test_a_stranger_that_is_not_behind_does_not_serve(running, batches):
    running.commit(running.servers[0].to, 1)
    stranger = running.new_disk()
    stranger.open(running.origin)
    for sequence in range(batches):
        running.commit(stranger, 7 + sequence)
    with pytest.raises(coldrow.BundleError, match="another deployment"):
        running.start_on(running.servers[2], stranger).open(running.origin)


def test_a_lone_server_with_a_history_can_be_given_replicas(group):
    alone = group.new_disk()
    alone.open(group.origin)
    for sequence in (1, 2, 3):
        group.commit(alone, sequence)
    alone.discard_after(group.origin, 1)
    for replica in [group.start_on(group.servers[0], alone), group.start(1), group.start(2)]:
        group.open(replica)
    assert group.commit(group.servers[0].to, 4).update_sequence == 4
    assert len(group.marks()) == 1


def test_compaction_leaves_the_last_entry_to_be_read_around(group):
    model = group.new_disk(replicas="a:1,b:1", replica=0)
    model.open(group.origin)
    for sequence in (1, 2, 3):
        group.commit(model, sequence)
    model.compact(group.origin)
    feed = model.open(group.origin)
    assert (feed.base.manifest.update_sequence, feed.changes.sequence) == (2, 3)
