"""A real server under the shim, the things that users do to it, and the check of all that it holds."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

import coldrow
from coldrow.bundle.folder import ModelFolder, versions_in
from coldrow.process import ServerProcess
from coldrow.updates.state_folder import folder_of
from tests.support.updates import connect

from .caller import Caller, patiently
from .exporter import Exporter, export, publish
from .history import DIM, ids_of
from .leftovers import assert_no_leftovers
from .processes import family_of, spawned_by, wait_for_workers
from .shim import Shim

MODEL = "items"
# Small enough that the cache turns over, the overlay fills and the log is trimmed all the time.
SMALL = {"cache_size": "32KiB", "update_index_size": "512KiB", "update_log_size": "1MiB", "workers": 1}


class Rig(Caller):
    def __init__(self, folder, seed, rows=1500, state=None, **settings):
        super().__init__(seed, rows)
        self.folder, self.model, self.state = folder, folder / "models" / MODEL, state or folder / "state"
        self.live = folder_of(self.state, MODEL)
        self.settings = SMALL | {"state_dir": self.state, "poll_seconds": 0} | settings
        self.server = None
        self._snapshots = set()  # Those that were acknowledged.

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.tools, self._temporary = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
            self.shim = Shim(self.tools)
            self.environment = os.environ | self.shim.environment | {"TMPDIR": str(self._temporary)}
            self.exporter = stack.enter_context(contextlib.closing(Exporter(self.environment)))
            self.export()
            self.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind, *_):
        with self._stack:
            if kind:
                print(*self.server.events[-8:], sep="\n")
            self.stop()

    def start(self):
        self.server = ServerProcess(self.model, environment=self.environment, **self.settings)
        self.client = connect(self.server, retries=0, connections=4 * self.settings["workers"])

    def stop(self):
        self.client.close()
        self.server.stop()

    def family(self):
        return family_of(self.server)

    def spawned(self):
        return spawned_by(self.server)

    def compact(self):
        self.client.compact(MODEL)

    def evict(self):
        evicted, version, sequence = self._evicted, self.serving(), self.history.acknowledged
        self.client.compact(MODEL, evict=True)
        evicted[version] = sequence

    def merge(self):
        """An eviction flushes the other tables into runs, so a few of them under updates bring merges on."""
        self.evict()

    def snapshot(self):
        """Takes one, and clears the others a table at a time."""
        older = self.client.snapshots()
        self._snapshots = {(name := self.client.create_snapshot(MODEL).name)}
        for snapshot in older:
            for tables in [[table] for table in snapshot.tables] or [[]]:
                self.client.clear_snapshot(snapshot.name, tables)
        return self.state / "snapshots" / name

    def export(self):
        """With its rows on a second disk every other time."""
        version, sequence = self._next_version(), max(0, self.history.acknowledged - 20)
        self.history.sources[version] = version, sequence
        disks = [] if version % 2 else [self.folder / "disk"]
        self.exporter.run(export, self.model, self.history.rows, version, sequence, disks)

    def publish(self):
        snapshot = coldrow.open_snapshot(self.snapshot())
        self.history.sources[self._next_version()] = self.history.sources[snapshot.version]
        self.exporter.run(publish, snapshot.path, self.model)

    def swap(self):
        """To the newest version, or from that to the one before."""
        self._evicted = {}  # Evictions belong to a version, and need not outlast it.
        serving, versions = self.serving(), versions_in(self.model)
        try:
            self.client.pin(MODEL, [version for version in versions if version != serving][-1])
        except coldrow.BundleError as error:
            if "have left the log" not in str(error):
                raise
            self.counts["swaps refused for a trimmed log"] += 1

    def renew(self):
        """Serves a new version, and deletes those that no longer matter."""
        self.export()
        self.swap()
        self.prune()

    def prune(self):
        needed = {
            self.serving(),
            *versions_in(self.model)[-2:],
            *(snapshot.version for snapshot in self.client.snapshots()),
        }
        for version in set(versions_in(self.model)) - needed:
            for file in (self.model / str(version)).iterdir():
                file.resolve().unlink()
            shutil.rmtree(self.model / str(version))

    def serving(self):
        return self.client.metadata().version

    def wait_for_workers(self):
        wait_for_workers(self.client, self.settings["workers"])

    def check_all(self):
        """Every acknowledged update is there and no half batch, updates go on, and nothing is left over."""
        patiently(self.look_at_all)
        patiently(self.update)
        for _ in range(4 * self.settings["workers"] - 3):
            patiently(self.look_at_all)
        for version in versions_in(self.model):
            assert not ModelFolder.at(self.model).open(version).verify()
        assert self._snapshots <= {path.name for path in self.state.glob("snapshots/*")}
        for path in self.state.glob("snapshots/[!.]*"):
            self._check_snapshot(coldrow.open_snapshot(path))
        if any(self.model.glob(".*")):  # The next export removes what a killed one has left.
            self.export()
        assert_no_leftovers(self.state, self.model, self._other_leftovers)

    def _next_version(self):
        return max(versions_in(self.model), default=0) + 1

    def _check_snapshot(self, snapshot):
        slots = np.arange(self.history.rows)
        for name, table in snapshot.tables.items():
            rows = table.narrow(0, 0, table.shape[0]).numpy()
            if table.ids is not None:
                stored = dict(zip(np.asarray(table.ids).tolist(), rows, strict=True))
                rows = np.array([stored.get(key, np.zeros(DIM)) for key in ids_of(name, slots).tolist()])
            self.history.check(name, slots, rows, snapshot.version, snapshot.update_sequence)

    def _other_leftovers(self):
        linked = {file.resolve() for file in self.model.glob("*/*")}
        return [
            *(file for file in self.folder.glob("disk/*") if file not in linked),
            *list(self._temporary.glob("coldrow-*"))[1 + (self.settings["workers"] > 1) :],
        ]
