"""What users do to a model. An operation draws its arguments when it is made, and `send` may then be repeated."""

import contextlib
import functools
import shutil

import numpy as np
import pytest

import coldrow
from coldrow.bundle.folder import ModelFolder, versions_in

from ..exporter import publish
from .choice import Choice
from .contents import Contents, Version
from .library import copy_version
from .models import DIM, ITEMS, ROWS, VIRTUAL, dtype_of, export, random_items, random_rows, rounded, wide_ids
from .questions import Lookup, Predict, Rank, ReadSnapshot
from .served_model import LINEAGES

_MOST_VERSIONS, _MOST_SNAPSHOTS = 4, 2


class Operation:
    # The files whose changes show it under way, and about how many system calls it makes on them.
    work = ("/state/", 12)
    admits_updates = True  # Whether the outcome is known if updates come at the same time.
    is_always_repeated = False  # After a fault, so that timing does not decide the later operations.

    def __init__(self, model, random, is_alone):
        self.model, self.oracle, self.random, self.is_alone = model, model.oracle, random, is_alone
        self.is_repeated = False  # Whether an earlier `send` may have had an effect.
        self.arguments = self.draw()

    @staticmethod
    def suits(model):
        return True

    def draw(self):
        """Returns the arguments to print."""

    def send(self):
        raise NotImplementedError

    def finish(self):
        """Follows the last `send`."""

    def pick(self, among):
        return among[self.random.integers(len(among))]

    @contextlib.contextmanager
    def unless_trimmed(self, words="have left the log"):
        try:
            yield
        except (coldrow.BundleError, coldrow.InvalidArgumentError) as error:
            if not (self.oracle.trims_its_log and words in str(error)):
                raise
            self.model.counts["refusals for a trimmed log"] += 1

    def command(self, call, change, *arguments):
        with self.unless_trimmed(), self.oracle.choosing(change, *arguments):
            call(self.model.name)

    def load(self):
        self.command(self.model.client.load, Choice.loading)


class Ask(Operation):
    """Of the versions that answer, or of any version on disk."""

    work = ("/overlays/", 20)

    def draw(self):
        return {"version": self.pick(versions_in(self.model.folder))} if self.random.random() < 0.5 else {}

    def send(self):
        with self.unless_trimmed() if self.arguments else contextlib.nullcontext():
            for _ in range(4):
                self.model.ask_any(self.random, [self.question], **self.arguments)


class AskPredict(Ask):
    question = Predict


class AskRank(Ask):
    question = Rank


class UpdateRows(Operation):
    admits_updates = False
    batches, sizes = 3, {"rows": 20}

    def draw(self):
        for _ in range(self.batches):
            self.model.draw_update(self.random, is_alone=self.is_alone, **self.sizes)
        return f"through {self.oracle.drawn}"

    def send(self):
        self.model.send_updates()


class UpdateItems(UpdateRows):
    sizes = {"rows": 3, "items": 8}


class UpdateUntilFlushed(UpdateRows):
    """The overlay fills, and the runs bring merges on."""

    work = ("/bases/", 150)
    batches, sizes = 16, {"rows": 30, "items": 4}


class SendBadUpdate(Operation):
    """The good part of the batch must not be applied."""

    def draw(self):
        return self.pick(["NaN", "row out of range", "item out of range", "unknown table"])

    def send(self):
        rows, items = {"users": ([1], np.ones((1, DIM)))}, random_items(self.model.kind, self.random, 2)
        if self.arguments == "item out of range":
            next(iter(items.values()))["tags"] = [0, 1, 2, ROWS]
        else:
            row_id, value = {"NaN": (1, np.nan), "row out of range": (ROWS, 1)}.get(self.arguments, (1, 1))
            rows["tag" if self.arguments == "unknown table" else "tags"] = ([row_id], np.full((1, DIM), value))
        with pytest.raises(coldrow.InvalidArgumentError):
            self.model.client.update(rows, items=self.model.kind.catalog(items), deleted_items=wide_ids([ITEMS]))


class Compact(Operation):
    work = ("/bases/", 80)

    def send(self):
        self.model.client.compact(self.model.name)


class Evict(Compact):
    @staticmethod
    def suits(model):
        return VIRTUAL in model.kind.TABLES

    def send(self):
        with self.oracle.evicting():
            self.model.counts["rows evicted"] += self.model.client.compact(self.model.name, evict=True)[VIRTUAL]


class Discard(Operation):
    admits_updates = False

    def draw(self):
        first = self.oracle.versions[self.oracle.choice.serving].update_sequence
        return max(first, self.oracle.sent - self.pick([0, 1, 3, 10, 40]))

    def send(self):
        self.arguments = after = max(self.arguments, self.oracle.versions[self.oracle.choice.serving].update_sequence)
        with self.unless_trimmed():
            expected = self.oracle.counts_after(after)
            with self.oracle.discarding(after):
                assert self.model.client.discard_updates(self.model.name, after) in expected


class Snapshot(Operation):
    work = ("/state/snapshots", 70)
    is_always_repeated = True

    def draw(self):
        self._began = self.oracle.now()
        for name in list(self.model.snapshots)[: 1 - _MOST_SNAPSHOTS]:
            self._clear(name)
        return f"{self.model.name}-{self.random.integers(1 << 32)}"

    def send(self):
        if self._path().exists():  # It must be whole, even if its call has failed.
            self.finish()
            self._clear(self.arguments)
        self._began = self.oracle.now()
        self.model.client.create_snapshot(self.model.name, self.arguments)

    def finish(self):
        snapshot, now = coldrow.open_snapshot(self._path()), self.oracle.now()
        assert snapshot.version in self.oracle.answering(self._began, now)
        contents, *_ = self.model.judge(ReadSnapshot(), snapshot, self._began, now).values()
        version, own = self.oracle.versions[snapshot.version], Contents(contents.rows, contents.items)
        self.model.snapshots[self.arguments] = Version(version.layout, own, snapshot.update_sequence, version.lineage)

    def _path(self):
        return self.model.deployment.snapshots / self.arguments

    def _clear(self, name):
        self.model.client.clear_snapshot(name, [])
        del self.model.snapshots[name]


class Command(Operation):
    """A change of the versions that answer."""

    work = ("/state/", 30)
    is_always_repeated = True

    def pin(self, version, keep):
        self.command(functools.partial(self.model.client.pin, version=version, keep=keep), Choice.pinned, version, keep)

    def split(self, shares, shadow):
        call = functools.partial(self.model.client.split, shares=dict(shares), shadow=shadow)
        self.command(call, Choice.split, shares, shadow)


class Pin(Command):
    def draw(self):
        return self.pick(versions_in(self.model.folder)), bool(self.random.integers(2))

    def send(self):
        self.pin(*self.arguments)


class Unpin(Command):
    def send(self):
        self.command(functools.partial(self.model.client.pin, version=None), Choice.unpinned)


class Split(Command):
    def draw(self):
        versions = self.random.permutation(versions_in(self.model.folder))[: self.pick([2, 2, 3])].tolist()
        shadow = versions.pop() if len(versions) > 1 and self.random.random() < 0.3 else 0
        percents = [[100], [50, 50], [30, 30, 40]][len(versions) - 1]
        return tuple(zip(sorted(versions), percents, strict=True)), shadow

    def send(self):
        self.split(*self.arguments)


class RollBack(Command):
    @staticmethod
    def suits(model):
        return any(model.oracle.choice.rolled_back(model.oracle.shelf(model.oracle.choice)))

    def draw(self):
        self._before = self.oracle.choice

    def send(self):
        if self.is_repeated and self._before.shares:  # Or it would go back twice.
            self.split(self._before.shares, self._before.shadow)
        elif self.is_repeated:
            self.pin(self._before.serving, bool(self._before.kept))
        with self.unless_trimmed("no working version older"):
            self.command(self.model.client.roll_back, Choice.rolled_back)


class Reload(Operation):
    """Calls fail while the model is unloaded, so nothing goes on beside it."""

    def send(self):
        self.model.client.unload(self.model.name)
        with pytest.raises(coldrow.NotFoundError, match="is unloaded"):
            self.model.ask_any(self.random)
        self.load()


class Release(Command):
    """Adds a version, and has the server look for it."""

    export_work = ("/models/", 25)

    def draw(self):
        self._number = versions_in(self.model.folder)[-1] + 1
        self.oracle.versions[self._number], self._job, arguments = self.draw_version()
        return f"version {self._number}", *arguments

    def draw_version(self):
        """Returns the version, a function that exports it, and the arguments to print."""
        number = self.pick([0, 1])
        sequence, lineage = self.draw_sequence(), self.pick(LINEAGES)
        path, contents = self.model.deployment.library.get(self.model.kind, number)
        job = functools.partial(copy_version, path, self.model.folder, sequence, lineage)
        return Version(self.model.kind.LAYOUTS[number], contents, sequence, lineage), job, (number, sequence, lineage)

    def draw_sequence(self):
        return max(0, self.oracle.sent - self.pick([0, 0, 5, 30, 200]))

    def export(self, exporter=None):
        if self._number not in versions_in(self.model.folder):
            exporter.run(self._job) if exporter else self._job()

    def send(self):
        self.export()
        self.load()

    def finish(self):
        """Deletes an old version too."""
        assert not ModelFolder.at(self.model.folder).open(self._number).verify()
        needed = set().union(*(choice.loaded | {choice.kept} for choice in self.oracle.choices))
        versions = versions_in(self.model.folder)
        if len(versions) > _MOST_VERSIONS and (unneeded := [v for v in versions[:-1] if v not in needed]):
            self.model.check()
            shutil.rmtree(self.model.folder / str(unneeded[0]))
            self.load()


class ReleaseAhead(Release):
    """The version contains updates that the server has never seen, so the log skips their numbers."""

    def draw_sequence(self):
        return self.oracle.sent + 5

    def send(self):
        super().send()
        self.oracle.sent = self.oracle.acknowledged = self.oracle.versions[self._number].update_sequence
        self.model.ask_any(self.random, [Lookup], version=self._number)


class ReleaseDelta(Release):
    export_work = ("/models/", 70)

    def draw_version(self):
        kind, number = self.model.kind, self.pick(versions_in(self.model.folder))
        base, sequence = self.oracle.versions[number], self.pick([None, self.draw_sequence()])
        given, rows, changed = dict(base.own.rows), dict(base.own.rows), {}
        for table in (table for table in kind.TABLES if self.random.random() < 0.7):
            slots, given[table], rows[table] = (
                self.random.choice(ROWS, 30, False),
                rows[table].copy(),
                rows[table].copy(),
            )
            given[table][slots] = random_rows(table, self.random, len(slots))
            given[table][slots[:5]] = 0
            rows[table][slots] = rounded(given[table][slots], dtype_of(base.layout, table))
            changed[table] = wide_ids(slots) if table == VIRTUAL else slots
        items = random_items(kind, self.random, ITEMS // 2) if self.random.random() < 0.3 else None
        options = {"base": number, "changed": changed, "update_sequence": sequence}
        job = functools.partial(export, self.model.folder, kind, base.layout, given, items, **options)
        sequence = base.update_sequence if sequence is None else sequence
        version = Version(base.layout, Contents(rows, items or base.own.items), sequence, base.lineage)
        return version, job, (f"from {number}", sequence, *changed, *["items"] * bool(items))


class PublishSnapshot(Release):
    export_work = ("/models/", 60)

    @staticmethod
    def suits(model):
        return model.snapshots

    def draw_version(self):
        name = self.pick(list(self.model.snapshots))
        job = functools.partial(publish, self.model.deployment.snapshots / name, self.model.folder)
        return self.model.snapshots[name], job, [name]


# How often each is drawn: for a quiet step, and for one with a fault.
WEIGHTS = {
    AskPredict: (2, 1),
    AskRank: (2, 1),
    UpdateRows: (5, 3),
    UpdateItems: (4, 2),
    UpdateUntilFlushed: (3, 5),
    SendBadUpdate: (1, 0),
    Compact: (1, 2),
    Evict: (3, 4),
    Discard: (2, 3),
    Snapshot: (2, 2),
    Pin: (2, 2),
    Unpin: (1, 1),
    Split: (3, 2),
    RollBack: (2, 2),
    Reload: (0.5, 0),
    Release: (2, 1),
    ReleaseAhead: (0.3, 0),
    ReleaseDelta: (0.7, 0.3),
    PublishSnapshot: (3, 2),
}
