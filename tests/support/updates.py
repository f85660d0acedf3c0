"""Tables as dictionaries, against which a server is checked."""

import contextlib
import threading

import numpy as np
import psutil

import coldrow
from coldrow.bundle.encoding import decode, encode
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.overlay import Overlay
from coldrow.clients.admin import AdminClient
from coldrow.clients.updates import add_items, update_request
from coldrow.config.settings import Settings
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host, LoadedModel
from coldrow.models.loader import Loader
from coldrow.process import ServerProcess
from coldrow.protos import processes_pb2
from coldrow.updates.live import LiveModel
from coldrow.updates.writer.client import running_writer
from coldrow.wire.inputs import gather_inputs
from tests.support.servers import singles

DIM = 8
EDGE_IDS = [0, -1, 1, 2**63 - 1, -(2**63), 2**32, -2]


def random_ids(random, count):
    return np.concatenate([EDGE_IDS, random.integers(-(2**63), 2**63 - 1, count)])[:count]


def random_rows(random, count, dim=DIM):
    return random.normal(size=(count, dim)).astype(np.float32)


class Mirror:
    """What a table should hold."""

    def __init__(self, ids, rows, dtype="int8"):
        self.dtype, self.dim, self.rows = dtype, rows.shape[1], {}
        self.update(ids, rows)

    def update(self, ids, rows, deleted=()):
        self.rows.update(zip(np.asarray(ids).tolist(), decode(encode(rows, self.dtype), self.dtype), strict=True))
        for row_id in np.asarray(deleted).tolist():
            self.rows.pop(row_id, None)

    def of(self, ids):
        zeros = np.zeros(self.dim, np.float32)
        return np.array([self.rows.get(row_id, zeros) for row_id in np.asarray(ids).tolist()]).reshape(-1, self.dim)

    def assert_served(self, client, feature, ids, **keywords):
        np.testing.assert_allclose(client.lookup({feature: singles(ids)}, **keywords)[feature], self.of(ids), atol=1e-6)


def mirrored_tables(random, options_by_table, rows):
    """Returns the tables, and their ids and mirrors by name. `virtual` stores half of its ids, and `empty` none."""
    tables, ids, mirrors = [], {}, {}
    for name, options in options_by_table.items():
        stored = {"virtual": rows // 2, "empty": 0}.get(name, rows)
        ids[name] = np.arange(rows) if stored == rows else random_ids(random, rows)
        values = random_rows(random, stored)
        tables.append(coldrow.Table(name, values, ids=None if stored == rows else ids[name][:stored], **options))
        mirrors[name] = Mirror(ids[name][:stored], values, options.get("dtype", "int8"))
    return tables, ids, mirrors


def serve(folder, **settings):
    defaults = {"state_dir": folder / "state", "cache_size": "1MiB", "update_index_size": "1MiB", "poll_seconds": 0}
    return ServerProcess(folder / "models", **defaults | settings)


def connect(server, model=None, **keywords):
    return AdminClient(server.target, model, **keywords)


def writer_of(server):
    """The child that has RocksDB open."""
    children = psutil.Process(server.process.pid).children()
    return next(child for child in children if any(file.path.endswith("log/LOCK") for file in child.open_files()))


class Written:
    """A real writer process, with the test in the place of a worker."""

    def __init__(self, client, settings, origin):
        self.client, self.settings, self.origin = client, settings, origin

    @classmethod
    @contextlib.contextmanager
    def running(cls, folder, origin=None, **settings):
        rows = np.zeros((200, DIM), np.float32)
        origin = origin or ModelFolder.at(export_items(folder, rows, table={"dtype": "fp32"})).open()
        (folder / "state").mkdir(exist_ok=True)
        settings = Settings(
            path=folder / "models", state_dir=folder / "state", **{"update_index_size": "64KiB"} | settings
        )
        with running_writer(settings) as client:
            yield cls(client, settings, origin)

    def hold(self):
        return self.client.open_overlay(self.origin, threading.Event())

    def try_to_hold(self):
        with contextlib.suppress(coldrow.UnavailableError):
            return self.hold()

    def send(self, value=None, ids=(0,), deletes=None, caller=None):
        rows = None if value is None else {"item": (ids, np.full((len(ids), DIM), value, np.float32))}
        request = update_request("", rows, None if deletes is None else {"item": deletes}, None, None)
        return self.commit(self.origin, request.SerializeToString(), caller)

    def commit(self, origin, batch, caller=None):
        request = processes_pb2.UpdateRequest(model=b"items", digest=origin.manifest.digest(), batch=batch)
        return self.client.update(request, caller)

    def stats(self):
        return self.client.stats()["items"]

    def value(self):
        """Of row 0."""
        snapshot = coldrow.open_snapshot(self.client.create_snapshot(self.origin, "").path)
        value = snapshot.tables["item"].narrow(0, 0, 1)[0, 0].item()
        snapshot.clear()
        return value

    def process(self):
        log = str(self.settings.state_dir)
        children = psutil.Process().children()
        return next(child for child in children if any(file.path.startswith(log) for file in child.open_files()))


def export_items(folder, rows, name="items", table=None, **keywords):
    tables = [coldrow.Table("item", rows, **(table or {}))]
    return coldrow.export_tables(folder / "models" / name, tables, **keywords)


class InProcess:
    """A model's writer and one worker, both in this process. It follows a new overlay at the next call."""

    def __init__(self, folder, origin, cache_bytes=32 << 10, lag_seconds=0, **settings):
        self.folder, self.origin = folder, origin
        self.settings = Settings(path=folder, compaction_rate="1GiB", catalog_lag_seconds=lag_seconds, **settings)
        self.host = Host(RowStore(cache_bytes), catalog_lag_seconds=lag_seconds)
        self._loader, self._loaded = Loader(self.host, 0, None, lambda: False, None), None
        self.model = LiveModel(folder / "state", self.settings)

    @property
    def loaded(self):
        if (old := self._loaded) is None or old.is_superseded:
            feed = self.model.open(self.origin)
            overlay = Overlay(feed.base, feed.folder, *self.model.hold(feed))
            self._loaded = LoadedModel(self.origin, self.host, overlay, old)
            self._loader.warm("", self._loaded, old)()
            if old:
                old.release()
            self.model.tidy()
        return self._loaded

    @property
    def base(self):
        return self.loaded.bundle

    def lookup(self, sparse):
        return self.answer("lookup", gather_inputs(None, sparse, None))

    def answer(self, kind, inputs):
        return self.loaded.run([self.loaded.check(kind, inputs)])[0][0]

    def update(self, rows, deletes=None, items=None, deleted_items=None):
        request = add_items(update_request("", rows, deletes, None, None), items, deleted_items)
        return self.model.commit(self.loaded.digest, request).update_sequence

    def flush(self):
        self.model.flush(self.origin)

    def finish_merges(self):
        """Leaves no merge running or due."""
        self.flush()
        while self.model.merges.wait(self.base, for_all=True) or self.model.merges.are_worth_a_flush(self.base):
            self.flush()

    def restart(self):
        self.close()
        self.model = LiveModel(self.folder / "state", self.settings)

    def close(self):
        if loaded := self._loaded:
            self._loaded = None
            loaded.release()
        self.model.close()
