"""One seed's run: a shuffled deck of steps, each of which is an operation with a fault or without."""

import contextlib
import errno
import functools
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import coldrow
from coldrow.bundle.folder import versions_in
from coldrow.clients.updates import update_request
from tests.support import rude
from tests.support.servers import eventually, lookup_request, singles

from ..caller import patiently
from ..leftovers import assert_no_leftovers
from ..mounts import Disk
from ..processes import family_of, kill, spawned_by, wait_for_workers
from ..shim import CHANGE, FAIL, GROWTH, HOLD
from . import models, operations
from .choice import Choice
from .contents import Version
from .deployment import Deployment
from .library import copy_version
from .served_model import ServedModel

QUIET, BUSY, RUDE, FULL_DISK = "no fault", "other calls", "rude clients", "a full disk"
WRITER, WORKER, SERVER, EXPORT, POWER = "writer", "worker", "server", "export", "power"
_VICTIMS = (WRITER, WORKER, SERVER, EXPORT, POWER)
_OTHER_STEPS = {QUIET: 30, BUSY: 4, RUDE: 1, FULL_DISK: 2}


class Setup(NamedTuple):
    workers: int
    trims_its_log: bool
    deck: dict  # How many steps have each fault.

    @classmethod
    def of(cls, seed):
        """Every seed has 25 kills, unless an export ends too soon. In every fifth, 7 of them are power cuts."""
        workers = 2 if seed % 3 == 0 else 1
        kills = Counter({EXPORT: 2} | ({POWER: 7} if seed % 5 == 0 else {SERVER: 3 - workers}))
        kills += Counter({WORKER: 3 * (workers - 1)})
        return cls(workers, seed % 4 == 0, _OTHER_STEPS | kills | {WRITER: 25 - kills.total()})


def run(workshop, folder, seed, setup, say=print):
    """Returns the counts."""
    with contextlib.ExitStack() as stack:
        disk = stack.enter_context(Disk(folder / "disk", 256 << 20)) if setup.deck.get(POWER) else None
        campaign = Campaign(Deployment(workshop, disk.path if disk else folder, *setup[:2]), disk, say)
        stack.callback(campaign.stop)
        try:
            campaign.start()
            faults = np.random.default_rng(seed).permutation(list(Counter(setup.deck).elements())).tolist()
            for number, fault in enumerate(faults):
                campaign.step(f"seed {seed}, step {number}", fault, np.random.default_rng([seed, number]))
            campaign.finish()
        except BaseException as error:
            lines = (" ".join(map(str, e.values())) for e in campaign.deployment.events if "pytorch" not in e)
            error.add_note("\n".join(["The end of the server's log:", *list(lines)[-16:]]))
            raise
    return campaign.counts


class Campaign:
    def __init__(self, deployment, disk, say):
        self.deployment, self.counts, self._disk, self._say = deployment, Counter(), disk, say
        self._shim = deployment.workshop.shim
        self._models = [ServedModel(name, deployment, self.counts) for name in models.KINDS]

    def start(self):
        for model in self._models:
            for number, layout in enumerate(model.kind.LAYOUTS):
                path, contents = self.deployment.library.get(model.kind, number)
                copy_version(path, model.folder, 0, None)
                model.oracle.versions[number + 1] = Version(layout, contents)
        self._start_server()
        for model in self._models:
            model.draw_update(np.random.default_rng(0), rows=1)
            model.send_updates()

    def stop(self):
        for model in self._models:
            if model.client:
                model.client.close()
        if self.deployment.server:
            kill(family_of(self.deployment.server))
            self.deployment.server.stop()

    def step(self, title, fault, random):
        model, kind = self._draw_kind(fault, random)
        operation = kind(model, np.random.default_rng(random.integers(2**32)), is_alone=fault == QUIET)
        self._say(f"{title}: {fault}, {model.name}, {kind.__name__} {operation.arguments or ''}")
        self.counts.update([f"operation {kind.__name__}", "operations"])
        self.counts[f"steps with {fault}"] += fault not in _VICTIMS
        if fault == QUIET:
            operation.send()
        else:
            self._send_under(fault, operation, random)
        operation.finish()
        model.settle()
        model.look(random)

    def finish(self):
        """Nothing may be left over, nothing unexpected logged, and the server must stop cleanly."""
        for model in self._models:
            model.client.pin(model.name, model.oracle.choice.serving)
            model.client.unload(model.name)  # It closes the side versions.
            model.client.load(model.name)
            assert_no_leftovers(self.deployment.state, model.folder)
        assert self.deployment.server.stop() == 0
        events = Counter(event["event"] for event in self.deployment.events)
        self.counts.update({"flushes and compactions": events["compacted"], "merges": events["merged"]})
        assert not (crashes := [event for event in self.deployment.events if "Traceback" in str(event)]), crashes

    def _draw_kind(self, fault, random):
        model = self._models[int(random.random() < 0.35)]
        kinds = [kind for kind in operations.WEIGHTS if kind.suits(model)]
        kinds = [kind for kind in kinds if fault != EXPORT or issubclass(kind, operations.Release)]
        weights = np.array([operations.WEIGHTS[kind][fault != QUIET] for kind in kinds])
        return model, kinds[random.choice(len(kinds), p=weights / weights.sum())]

    def _send_under(self, fault, operation, random):
        """Questions, updates and sometimes a compaction go on beside the operation, and the fault hits them all."""
        model, send, work = operation.model, operation.send, operation.work
        if isinstance(operation, operations.Release):
            if fault == EXPORT or (fault == POWER and random.random() < 0.5):
                send, work = functools.partial(operation.export, self._exporter()), operation.export_work
                operation.is_repeated = True
            else:
                operation.export()
        beside = []
        if operation.admits_updates:
            for _ in range(3):
                model.draw_update(random, rows=12, items=2)
            beside.append(model.send_updates)
        if random.random() < 0.2:
            beside.append(functools.partial(model.client.compact, model.name))
        timing = np.random.default_rng(random.integers(2**32))

        with self._asking(model, timing, may_fail=fault in (WORKER, SERVER, POWER)), ThreadPoolExecutor(3) as pool:

            def begin():
                return [pool.submit(action) for action in (send, *beside)]

            if fault in _VICTIMS:
                calls = self._kill_during(begin, work, fault, timing)
            elif fault == FULL_DISK:
                model.oracle.is_disk_full = True
                calls = self._fill_the_disk_during(begin, work, timing)
            else:
                with _rude_clients(model, timing) if fault == RUDE else contextlib.nullcontext():
                    calls = begin()
                    for call in calls:
                        call.exception()
            errors = [call.exception() for call in calls]
            for error in filter(None, errors):
                _require_excused(error, fault, operation)
            if fault in (WRITER, FULL_DISK):
                model.wait_for_writer()
            if fault == FULL_DISK:  # A version that has failed to load is tried again only on command, or much later.
                model.oracle.is_disk_full = False
                patiently(operation.load)

        self._recover(fault, model, timing, is_in_doubt=bool(errors[0]) and isinstance(operation, operations.Command))
        operation.is_repeated |= errors[0] is not None or operation.is_always_repeated or fault in (SERVER, POWER)
        patiently(model.send_updates)
        if operation.is_repeated:
            patiently(operation.send)

    def _recover(self, fault, hit, random, is_in_doubt):
        """Before anything is sent again, all that was acknowledged must be there, and nothing by half."""
        hit.check()
        if fault in (SERVER, POWER):
            self.deployment.server.stop()
            if fault == POWER:
                self._disk.lose_power()
            self._start_server(in_doubt=hit if is_in_doubt else None)
        elif fault == WORKER:
            wait_for_workers(hit.client, self.deployment.workers)
            for model in self._models:
                model.connect()
        for model in [hit] if fault in (BUSY, RUDE, EXPORT) else self._models:
            model.look(random, is_settled=False)
            assert set(model.snapshots) <= {path.name for path in self.deployment.snapshots.glob("*")}
            model.wait_for_writer()

    def _start_server(self, in_doubt=None):
        self.deployment.start()
        for model in self._models:
            model.connect()
            with model.oracle.choosing(Choice.restarted):
                pass
            if model is not in_doubt:
                model.settle()
            assert model.embeddings and set(versions_in(model.folder)) <= set(model.oracle.versions)

    def _kill_during(self, begin, work, fault, random):
        """The kill comes at a random one of the operation's system calls, or up to 50 ms after it, or at the end."""
        (part, most), server, is_held = work, self.deployment.server, fault == EXPORT or random.random() < 0.7
        writer, workers = spawned_by(server)
        everyone = family_of(server)
        after = int(most * random.random() ** 1.5)
        with self._shim.doing(HOLD, CHANGE, part, after=after, times=int(is_held)) as is_reached:
            futures = begin()
            eventually(lambda: is_reached() or all(future.done() for future in futures), pause=0.002)
            time.sleep(0 if is_held else 0.05 * random.random() ** 2)
            self.counts["kills in the middle of a call"] += not all(future.done() for future in futures)
            exports = self.deployment.workshop.exports()
            victims = {WRITER: [writer], WORKER: workers and [workers[random.integers(len(workers))]], EXPORT: exports}
            kill(killed := victims.get(fault, everyone + exports))
        self.counts.update(["kills", "power cuts" if fault == POWER else f"kills of the {fault}"] * bool(killed))
        return futures

    def _fill_the_disk_during(self, begin, work, random):
        """An update may wait for a compaction that cannot succeed, so the disk does not stay full until all return."""
        with self._shim.doing(FAIL, GROWTH, self.deployment.state, errno.ENOSPC, int(random.integers(work[1] // 2))):
            futures, end = begin(), time.monotonic() + 2
            eventually(lambda: all(future.done() for future in futures) or time.monotonic() > end)
            time.sleep(random.uniform(0, 1))
        return futures

    @contextlib.contextmanager
    def _asking(self, model, random, may_fail):
        over, random = threading.Event(), np.random.default_rng(random.integers(2**32))

        def ask():
            for asked in range(2**62):
                with contextlib.suppress(*[coldrow.UnavailableError] * may_fail):
                    model.ask_any(random)
                if over.wait(0.005 if asked < 8 else 0.1):
                    return

        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(ask)
            try:
                yield
            finally:
                over.set()
                asking.result()

    def _exporter(self):
        kind, folder = models.Shop, self.deployment.workshop.folder / "warm-up"
        contents = self.deployment.library.get(kind, 0)[1]
        return self.deployment.workshop.exporter(
            functools.partial(models.export, folder, kind, kind.LAYOUTS[0], contents.rows, None)
        )


def _require_excused(error, fault, operation):
    """A call may fail for a kill or a full disk, but never in a way that the server did not expect."""
    is_clear = isinstance(error, coldrow.ColdrowError) and error.status not in ("INTERNAL", "UNKNOWN")
    is_overtaken = isinstance(operation, operations.Discard) and "Updates were discarded" in str(error)
    if not (is_clear and (is_overtaken or fault not in (BUSY, RUDE))):
        raise error


@contextlib.contextmanager
def _rude_clients(model, random):
    """They leave replies unread, stall uploads, flood streams with a batch that the server has had, and send noise."""
    server, embedding = model.deployment.server, model.embeddings["users"]
    large = lookup_request(model.name, {embedding.feature: singles(np.zeros(4000))}).SerializeToString()
    stale = update_request(model.name, {"users": ([0], np.ones((1, models.DIM)))}, None, "trainer", 0)
    with (
        rude.unread(server.target) as lookup,
        rude.stalled_uploads(server.port, 3, 1 << 16),
        rude.pipelined_updates(server.target, stale, streams=2),
        socket.create_connection(("127.0.0.1", server.port)) as noisy,
    ):
        unread = [lookup(large) for _ in range(8)]
        noisy.sendall(random.bytes(1000))
        yield
        for call in unread:
            call.cancel()
