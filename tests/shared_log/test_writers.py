"""Real writer processes that follow a log, with the test in the place of their workers."""

import contextlib
import shutil
import time
import zlib

import numpy as np
import pytest

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.clients.updates import update_request
from coldrow.errors import NotYetError, VersionNotYetError
from coldrow.export.from_snapshot import restore
from coldrow.protos import shared_log_pb2 as pb
from coldrow.updates.batch import Batch, checked_batch
from coldrow.updates.shared_log.messages import SharedLog
from tests.support.servers import eventually
from tests.support.updates import DIM, Written, export_items, random_rows

ROWS = 3000


def export(folder, rows=None, **keywords):
    rows = np.zeros((ROWS, DIM), np.float32) if rows is None else rows
    return ModelFolder.at(export_items(folder, rows, table={"dtype": "fp32"}, **keywords)).open()


class Replica(contextlib.ExitStack):
    def __init__(self, folder, origin, url, config=None, **settings):
        super().__init__()
        folder.mkdir(exist_ok=True)
        running = Written.running(folder, origin, update_log=url, update_log_config=config, **settings)
        self.writer, self.overlay = self.enter_context(running), None
        self.callback(lambda: self.overlay and self.overlay.close())

    def open(self):
        """As a worker does, at the start and whenever its overlay has been superseded."""
        while self.overlay is None or self.overlay.is_superseded:
            try:
                old, self.overlay = self.overlay, self.writer.hold()
            except VersionNotYetError:
                raise
            except NotYetError:
                continue
            if old:
                old.close()
        return self

    def table(self, sequence):
        eventually(lambda: self.open().overlay.changes.sequence >= sequence)
        snapshot = coldrow.open_snapshot(self.writer.client.create_snapshot(self.writer.origin, "").path)
        table = snapshot.tables["item"]
        rows = table.narrow(0, 0, table.shape[0]).numpy()
        ids = table.ids and table.ids.narrow(0, 0, table.shape[0]).ravel()
        snapshot.clear()
        return rows if ids is None else dict(zip(ids.tolist(), rows.tolist(), strict=True))

    def update(self, rows, publisher=None, sequence=None):
        request = update_request("", rows, None, publisher, sequence)
        return self.writer.commit(self.writer.origin, request.SerializeToString())


def filled(ids, value):
    return {"item": (ids, np.full((len(ids), DIM), value, np.float32))}


def bad_messages(origin):
    def framed(data, crc32=None):
        return pb.LogMessage(model="items", batch=data, crc32=crc32 or zlib.crc32(data)).SerializeToString()

    def listing(last, *distances):
        return pb.LogMessage(model="items", parts=pb.Parts(last=last, distances=distances)).SerializeToString()

    good = checked_batch(update_request("", filled([1], 99), None, None, None), origin.manifest)
    (change,) = good.changes
    changes = [
        change._replace(rows=np.full((1, DIM), np.nan, np.float32).view(np.uint8)),
        change._replace(deleted_ids=change.ids),
        change._replace(scores=np.float32([-1])),
        change._replace(dtype="fp64"),
    ]
    batches = [good._replace(changes=[change]) for change in changes]
    batches += [good._replace(time=-1), good._replace(publisher=7), Batch(0, 0, [], discard_after=2**40)]
    return [
        *(
            b"",
            b"\xff not a message",
            framed(b"\x02\0\0\0{}"),
            framed(good.to_bytes()[:-1]),
            framed(good.to_bytes(), 1),
        ),
        *(framed(batch.to_bytes()) for batch in batches),
        *(listing(1), listing(1, 0), listing(2**40, 0), listing(1, 5, 0)),
    ]


def test_replicas_agree_through_parts_duplicates_bad_messages_and_a_discard(tmp_path, broker):
    random, origin, expected = np.random.default_rng(0), export(tmp_path), np.zeros((ROWS, DIM), np.float32)
    url = broker.create("updates") + "?message_bytes=4KiB"

    def start(name):
        return Replica(tmp_path / name, origin, url, broker.config).open()

    def changed(count):
        ids = random.choice(ROWS, count, replace=False)
        expected[ids] = random_rows(random, count)
        return {"item": (ids, expected[ids])}

    with (
        start("a") as first,
        coldrow.Publisher(url, origin.path, config=broker.config) as direct,
        contextlib.closing(SharedLog(url, broker.config)) as raw,
    ):
        with start("b") as second:
            assert first.update(changed(10), "job", 1).update_sequence == first.overlay.changes.sequence == 1
            assert second.update(filled([0], 5), "job", 1).duplicate
            direct.update(filled([0], 5), publisher="job", sequence=1)
            assert second.update(None, "job").publisher_sequence == 1

            # The second replica stops between the parts of a batch, and another batch comes between them too.
            data = checked_batch(update_request("", changed(40), None, None, None), origin.manifest).to_bytes()
            parts = [raw._append(pb.LogMessage(model="items", part=data[:100]))]
            expected[ROWS - 1] = 3
            assert second.update(filled([ROWS - 1], 3)).update_sequence == parts[0] + 1
        parts.append(raw._append(pb.LogMessage(model="items", part=data[100:])))
        listing = pb.Parts(last=parts[1], distances=[parts[1] - parts[0], 0])
        kept = raw._append(pb.LogMessage(model="items", parts=listing, crc32=zlib.crc32(data)))
        for message in (bad := bad_messages(origin)):
            raw._broker.append(message)
        raw.publish("another model", Batch(0, 0, [], discard_after=0))
        last = first.update(changed(300)).update_sequence
        assert last > kept + len(bad) + 4, "it was sent in parts"

        with start("b") as second:
            assert second.overlay.changes.sequence == last
            for replica in (first, second):
                np.testing.assert_array_equal(replica.table(last), expected)
                assert replica.writer.stats().skipped == len(bad)
            assert first.writer.stats().duplicates >= 1

            first.update(filled([4, 5], 8))
            assert second.writer.client.discard(origin, last).discarded_updates == 1
            last = direct.update(changed(2000))  # More than an overlay can take.
            for replica in (first, second):
                np.testing.assert_array_equal(replica.table(last), expected)


def test_a_replica_behind_the_retention_refuses_until_a_version_covers_what_it_lacks(tmp_path, broker):
    origin, url = export(tmp_path), broker.create("updates", **({} if broker.config else {"max_msgs": 3}))
    with Replica(tmp_path, origin, url, broker.config) as replica:
        replica.open().update(filled([0], 1))
    with coldrow.Publisher(url, origin.path, config=broker.config) as direct:
        for _ in range(14):  # Past the 5 MiB that the mock of Kafka keeps.
            contained = direct.update(filled(np.zeros(10_000, np.int64), 2))
        last = direct.update(filled([1], 3))
    with Replica(tmp_path, origin, url, broker.config) as replica:
        with pytest.raises(coldrow.BundleError, match=r"lacks the updates 2 to .* snapshot"):
            replica.open()
        replica.writer.origin = export(tmp_path, update_sequence=last + 1)
        with pytest.raises(VersionNotYetError, match=f"the shared log ends at {last}"):
            replica.open()
        replica.writer.origin = export(tmp_path, np.full((ROWS, DIM), 2, np.float32), update_sequence=contained)
        assert replica.table(last)[:3, 0].tolist() == [2, 3, 2]


def test_a_state_folder_goes_on_only_in_a_log_that_continues_it(tmp_path, nats):
    origin, url = export(tmp_path), nats.create("updates")
    with Replica(tmp_path, origin, None) as alone:
        assert [alone.open().update(filled([n], 1), "job", n).update_sequence for n in (0, 1)] == [1, 2]
    with Replica(tmp_path, origin, url) as replica, pytest.raises(coldrow.BundleError, match=r"\?after=2 in its URL"):
        replica.open()
    with Replica(tmp_path, origin, url + "?after=2") as replica:
        assert replica.open().update(filled([0], 9), "job", 1).duplicate
        assert replica.update(filled([2], 2)).update_sequence == 3
        assert replica.table(3)[:4, 0].tolist() == [1, 1, 2, 0]
        snapshot = coldrow.open_snapshot(replica.writer.client.create_snapshot(origin, "").path)
    with coldrow.Publisher(url + "?after=2", origin.path) as direct:
        assert direct.update(filled([3], 3)) == 4
    nats.try_to(lambda js: js.purge_stream("updates", keep=1))
    restored = ModelFolder.at(restore(snapshot, tmp_path / "new/models/items", tmp_path / "new/state")).open()
    with Replica(tmp_path / "new", restored, url + "?after=2") as replica:
        assert replica.table(4)[:5, 0].tolist() == [1, 1, 2, 3, 0]

    nats.kill()
    shutil.rmtree(tmp_path / "nats")
    nats.start()
    with coldrow.Publisher(nats.create("updates"), origin.path) as direct:
        assert [direct.update(filled([n], 7)) for n in (0, 1)] == [1, 2]
    with Replica(tmp_path, origin, url + "?after=2") as replica, pytest.raises(coldrow.BundleError, match="made anew"):
        replica.open()


def test_replicas_evict_the_same_rows_however_late_they_come(tmp_path, kafka):
    random, url = np.random.default_rng(0), kafka.create("updates")
    policy = {"kind": "count", "eviction_threshold": 2, "decay_rate": 0.9}
    table = {"ids": np.arange(10), "dtype": "fp32", "eviction": policy}
    origin = ModelFolder.at(export_items(tmp_path, random_rows(random, 10), table=table)).open()

    def start(name):
        return Replica(tmp_path / name, origin, url, kafka.config, evict_rows=150).open()

    def settled(replica):
        last = eventually(lambda: (stats := replica.writer.stats()).lag_seconds < 1 and stats.sequence)
        replica.writer.client.compact(origin, evict=False)
        return replica.table(last), dict(replica.writer.stats().evicted_rows)

    with start("a") as first, start("b") as second:
        for replica in (first, second) * 3:
            ids = random.choice(300, 60, replace=False)
            replica.open().update({"item": (ids, random_rows(random, 60), random.integers(1, 6, 60))})
        eventually(lambda: all(r.open().writer.stats().evicted_rows for r in (first, second)))
        second.writer.client.compact(origin, evict=True)
        last = first.open().update({"item": ([1000], random_rows(random, 1))}).update_sequence
        with start("c") as late:
            replicas = (first, second, late)
            eventually(lambda: all(r.open().writer.stats().sequence >= last for r in replicas))
            (rows, evicted), *others = map(settled, replicas)
            assert evicted["item"] > 10 and len(rows) > 10 and others == [(rows, evicted)] * 2


def test_a_time_to_live_counts_from_the_evictions_own_time(tmp_path, kafka):
    rows, url, then = np.ones((2, DIM), np.float32), kafka.create("updates"), int(time.time()) - 86400
    policy = {"kind": "timestamp", "eviction_ttl_mins": 10}
    table = {"ids": [1, 2], "timestamps": [then - 900, then - 300], "dtype": "fp32", "eviction": policy}
    origin = ModelFolder.at(export_items(tmp_path, rows, table=table)).open()
    with contextlib.closing(SharedLog(url, kafka.config)) as log:
        log.publish("items", Batch(0, then, [], evict=["item"]))
    with Replica(tmp_path, origin, url, kafka.config) as late:
        late.open().writer.client.compact(origin, evict=False)
        assert list(late.table(1)) == [2]
