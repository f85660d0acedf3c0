"""One model on the server, as its trainer and its callers see it. Every answer is held against the oracle."""

import functools
from collections import deque
from typing import NamedTuple

import numpy as np

from coldrow.clients.admin import AdminClient

from ..caller import patiently
from .contents import Change, Update
from .models import ITEMS, KINDS, NEVER_PRUNED, PRUNED, ROWS, VIRTUAL, dtype_of, random_items, random_rows, wide_ids
from .oracle import Moment, Oracle
from .questions import Lookup, Predict, Rank

LINEAGES = (None, "red", "blue")
_SECONDS = 60  # A call that takes longer has hung.


class Exchange(NamedTuple):
    question: object
    answer: object
    options: dict
    began: Moment
    ended: Moment


class ServedModel:
    def __init__(self, name, deployment, counts):
        self.name, self.kind, self.folder = name, KINDS[name], deployment.models / name
        self.deployment, self.counts = deployment, counts
        self.oracle = Oracle(self.kind, self.folder, deployment.trims_its_log)
        self.snapshots = {}  # By name, the version that each would make.
        self.client = None
        self._unsent, self._unchecked, self._versions_by_key = deque(), deque(), {}

    def connect(self):
        if self.client:
            self.client.close()
        connections = 1 if self.deployment.workers == 1 else 6
        self.client = AdminClient(
            self.deployment.target, self.name, retries=0, timeout=_SECONDS, connections=connections
        )

    @functools.cached_property
    def embeddings(self):
        return {embedding.table: embedding for embedding in self.client.metadata().embeddings}

    def settle(self):
        self.oracle.settle(next(status for status in self.client.models() if status.name == self.name))

    def wait_for_writer(self):
        """A request without changes asks where the publisher stands, and waits until updates are taken again."""
        patiently(functools.partial(self.client.update, publisher="trainer"), pause=0.1)

    def draw_update(self, random, rows=0, items=0, is_alone=False):
        """Unless it `is_alone`, another version may serve when the batch arrives, and it must suit that one too."""
        serving = self.oracle.versions[self.oracle.choice.serving]
        lineage = [None, None, serving.lineage, serving.lineage, LINEAGES[random.integers(3)]][random.integers(5)]
        is_known = is_alone and lineage in (None, serving.lineage)  # The version that the batch is checked against.
        changes = {}
        for table in (table for table in self.kind.TABLES if rows and random.random() < 0.6):
            by_id = table == PRUNED and random.random() < 0.7 and (is_known or not lineage)
            among = np.flatnonzero(serving.layout.id_map[: None if is_known else NEVER_PRUNED] >= 0) if by_id else ROWS
            slots = random.choice(among, random.integers(1, rows + 1), replace=False)
            deleted, slots = np.split(slots, [random.binomial(len(slots), 0.15)])
            values = random_rows(table, random, len(slots), on_grid=not is_known)
            changes[table] = Change(slots, values, deleted, dtype_of(serving.layout, table), by_id)
        written = random_items(self.kind, random, random.integers(items + 1))
        deleted = sorted(set(random.integers(ITEMS, size=random.integers(items // 2 + 1)).tolist()) - set(written))
        self.oracle.updates.append(Update(self.oracle.drawn + 1, lineage, changes, written, deleted))
        self._unsent.append(self.oracle.updates[-1])

    def send_updates(self, **options):
        """A batch whose call fails stays first in line."""
        while self._unsent:
            update = self._unsent[0]
            self.oracle.sent = update.sequence
            done = self.client.update(**self.arguments_of(update), **options)
            assert done.update_sequence == update.sequence, f"update {update.sequence} was acknowledged as {done}"
            self.oracle.acknowledged = self._unsent.popleft().sequence
            self.counts["updates acknowledged"] += 1

    def arguments_of(self, update):
        def ids(table, slots):
            return wide_ids(slots) if table == VIRTUAL else slots

        arguments = {
            "rows": {table: (ids(table, change.slots), change.rows) for table, change in update.changes.items()},
            "deletes": {table: ids(table, change.deleted) for table, change in update.changes.items()},
            "by_id": [table for table, change in update.changes.items() if change.by_id],
            "items": self.kind.catalog(update.items) if update.items else None,
            "deleted_items": wide_ids(update.deleted_items) if update.deleted_items else None,
        }
        return arguments | {"lineage": update.lineage, "publisher": "trainer", "sequence": update.sequence}

    def ask(self, question, **options):
        """Any thread may ask. `check` judges the answer later."""
        began = self.oracle.now()
        answer = question.ask(self.client, **options)
        self._unchecked.append(Exchange(question, answer, options, began, self.oracle.now()))

    def ask_any(self, random, kinds=(Predict, Rank, Lookup), **options):
        self.ask(kinds[random.integers(len(kinds))](self, random), split_key=int(random.integers(8)), **options)

    def check(self):
        while self._unchecked:
            question, answer, options, began, ended = self._unchecked.popleft()
            allowed = {options["version"]} if "version" in options else self.oracle.answering(began, ended)
            assert answer.version in allowed, f"version {answer.version} has answered, and not one of {allowed}"
            self.judge(question, answer, began, ended)
            self.counts[f"answers to {type(question).__name__.lower()}"] += 1
            is_steady = began.beliefs == ended.beliefs == self.oracle.now().beliefs and len(self.oracle.choices) == 1
            if is_steady and options.keys() == {"split_key"} and not self.oracle.trims_its_log:
                key = self.oracle.choice.shares or self.oracle.choice.serving, options["split_key"]
                assert self._versions_by_key.setdefault(key, answer.version) == answer.version, f"{key} has moved"

    def judge(self, question, answer, began, ended):
        """Returns the possible contents that fit the answer, by their last eviction."""
        version, sequence = answer.version, answer.update_sequence
        what = f"{type(question).__name__} on {self.name}, version {version}, after update {sequence}"
        assert began.acknowledged <= sequence <= ended.sent, f"{what}: it began at {began} and ended at {ended}"
        layout, fitting, faults = self.oracle.versions[version].layout, {}, []
        for eviction, contents in self.oracle.possible(version, sequence, began, ended):
            if fault := question.fault_in(answer, layout, contents):
                faults.append(f"\nwith the last eviction at {eviction}: {fault}")
            else:
                fitting[eviction] = contents
        assert fitting, what + "".join(faults)
        self.counts[question.counted] += question.size(answer)
        return fitting

    def look(self, random, is_settled=True):
        """At every row and item of the versions that answer, and at a few through each of the client's connections."""
        for _ in range(3 * self.deployment.workers - 2):
            self.ask_any(random)
        is_sure = is_settled and not self.oracle.trims_its_log
        for options in [{"version": version} for version in sorted(self.oracle.choice.answering)] if is_sure else [{}]:
            self.ask(Rank(self, random, whole=True), **options)
            self.check()
            began, lookup = self.oracle.now(), Lookup(self, random, whole=True)
            answer = lookup.ask(self.client, **options)
            fitting = self.judge(lookup, answer, began, self.oracle.now())
            self.counts["answers to lookup"] += 1
            if is_settled:
                self.oracle.settle_eviction(answer.version, fitting)
