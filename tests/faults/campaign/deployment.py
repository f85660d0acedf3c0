"""A real server under the shim, with its folders."""

import contextlib
import os
import tempfile
from pathlib import Path

import psutil

from coldrow.process import ServerProcess

from ..exporter import Exporter
from ..shim import Shim
from .library import Library

# Small enough that the cache turns over and the overlay fills all the time.
_SMALL = {"cache_size": "64KiB", "update_index_size": "64KiB", "poll_seconds": 0}


class Workshop:
    """What the seeds of one process share."""

    def __init__(self, folder):
        self.folder = folder

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        # Sockets go there, whose paths must be short.
        self.temporary = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="campaign-")))
        self.shim, self.library, self._exporter = Shim(self.folder), Library(self.folder / "library"), None
        self.environment = os.environ | self.shim.environment | {"TMPDIR": str(self.temporary)}
        self.environment["OMP_NUM_THREADS"] = "1"  # An export that is forked would wait for threads that it lacks.
        return self

    def __exit__(self, *_):
        self._stack.close()

    def exporter(self, warm_up):
        if not self._exporter:
            self._exporter = self._stack.enter_context(contextlib.closing(Exporter(self.environment)))
            self._exporter.run(warm_up, forks=False)
        return self._exporter

    def exports(self):
        """The processes of those under way."""
        return psutil.Process(self._exporter.pid).children() if self._exporter else []


class Deployment:
    def __init__(self, workshop, folder, workers, trims_its_log):
        self.workshop, self.library, self.workers, self.trims_its_log = (
            workshop,
            workshop.library,
            workers,
            trims_its_log,
        )
        self.models, self.state, self.snapshots = folder / "models", folder / "state", folder / "state" / "snapshots"
        self.server = None
        self._earlier_events = []

    @property
    def target(self):
        return self.server.target

    @property
    def events(self):
        return self._earlier_events + (self.server.events if self.server else [])

    def start(self):
        self._earlier_events, self.server = self.events, None
        settings = _SMALL | {"state_dir": self.state, "workers": self.workers}
        settings |= {"update_log_size": "256KiB"} if self.trims_its_log else {}
        self.server = ServerProcess(self.models, environment=self.workshop.environment, **settings)
