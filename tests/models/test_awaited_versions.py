"""The writer keeps what a version needs while the server has yet to load it."""

import contextlib
import time

import numpy as np
import pytest

from coldrow.clients.updates import update_request
from coldrow.config.settings import Settings
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host
from coldrow.models.loader import Loader
from coldrow.models.repository import Repository
from coldrow.models.split import Split
from coldrow.models.versions import VersionPolicy
from coldrow.protos import processes_pb2
from coldrow.updates.writer.client import running_writer
from coldrow.wire.inputs import gather_inputs
from tests.support.servers import eventually, singles
from tests.support.updates import DIM, export_items

SPLIT = Split.of({1: 50, 2: 50}, shadow_version=3)
SMALL_LOG = {"update_log_size": 1}
ROWS = 8


class SlowLoader(Loader):
    """The serving version is compacted before its warm-up ends, and the writer has time to trim the log."""

    is_slow = True

    def warm(self, name, model, old):
        if self.is_slow and old is None:
            self._writer.compact(model.origin, evict=False)
            time.sleep(0.5)
        return super().warm(name, model, old)


class Running:
    """A server's models in this process, with a real writer."""

    def __init__(self, folder, writer, is_slow, part):
        self.writer = writer
        self.loader = SlowLoader(Host(RowStore(1 << 20)), 0, folder / "state", lambda: False, writer)
        self.loader.is_slow = is_slow
        repository = Repository(folder / "models", self.loader, {}, 2, part)
        repository.start()
        self.served = repository.find("items")

    def send(self, row):
        batch = update_request("", {"item": ([row], np.full((1, DIM), 9, np.float32))}, None, None, None)
        digest = self.served.get().digest
        self.writer.update(processes_pb2.UpdateRequest(model=b"items", digest=digest, batch=batch.SerializeToString()))

    def has_trimmed_its_log(self):
        self.served.tidy()
        return self.writer.stats()["items"].log_bytes == 0

    def assert_updated(self, versions, rows):
        assert not self.served.failures()
        for version in versions:
            model = self.served.hold(version)
            inputs = gather_inputs(None, {model.manifest.features[0].name: singles(range(ROWS))}, None)
            (answer,), _ = model.run([model.check("lookup", inputs)])
            model.release()
            assert next(iter(answer.values()))[:, 0].tolist() == [9] * rows + [version] * (ROWS - rows)


@pytest.fixture
def start(tmp_path):
    for version in (1, 2, 3):
        export_items(tmp_path, np.full((ROWS, DIM), version, np.float32), table={"dtype": "fp32"})
    (tmp_path / "state").mkdir()

    @contextlib.contextmanager
    def started(is_slow=True, part=None, **settings):
        settings = Settings(
            path=tmp_path / "models", state_dir=tmp_path / "state", update_index_size="64KiB", **settings
        )
        with running_writer(settings) as writer:
            running = Running(tmp_path, writer, is_slow, part)
            try:
                yield running
            finally:
                running.served.follow(VersionPolicy(unloaded=True))

    return started


def test_a_restart_trims_the_log_only_once_the_split_has_loaded(start):
    with start(is_slow=False) as running:
        running.served.split(SPLIT)
        running.send(0)
    with start(**SMALL_LOG) as running:
        running.assert_updated(SPLIT.versions, rows=1)
        eventually(running.has_trimmed_its_log)


def test_a_split_keeps_its_bases_through_an_unload_and_a_restart(start, tmp_path):
    with start(is_slow=False, **SMALL_LOG) as running:
        running.served.split(SPLIT)
        running.send(0)
        eventually(running.has_trimmed_its_log)
        running.served.follow(VersionPolicy(1, unloaded=True, split=SPLIT))
        eventually(lambda: not list(tmp_path.glob("state/updates/*/overlays/*")))
        running.loader.is_slow = True
        running.served.follow(VersionPolicy(1, split=SPLIT))
        running.assert_updated(SPLIT.versions, rows=1)
    with start() as running:
        running.assert_updated(SPLIT.versions, rows=1)

    (tmp_path / "models/items/2").rename(tmp_path / "aside")
    with start(is_slow=False, **SMALL_LOG) as running:  # A version that has failed must not fill the disk.
        running.send(1)
        eventually(running.has_trimmed_its_log)
        assert running.served.failures().keys() == {2}


def test_a_shard_server_that_starts_waits_for_the_versions_of_its_fronts(start, monkeypatch):
    with start(is_slow=False, part=(0, 1)) as running:
        running.send(0)
    with start(part=(0, 1), **SMALL_LOG) as running:
        assert not running.has_trimmed_its_log()
        running.assert_updated(SPLIT.versions, rows=1)
        monkeypatch.setattr("coldrow.models.versions.IDLE_SECONDS", 0)
        eventually(running.has_trimmed_its_log)
