"""Updates and lookups, each of whose answers is held against the history."""

import contextlib
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import coldrow
from tests.support.servers import eventually, singles

from .history import TABLES, History, ids_of


def patiently(action, pause=0.02):
    """Until the server has recovered. A wrong answer is never tried again."""
    deadline = time.monotonic() + 90
    while True:
        try:
            return action()
        except coldrow.ColdrowError:
            if time.monotonic() > deadline:
                raise
            time.sleep(pause)


class Caller:
    def __init__(self, seed, rows):
        self.random, self.history, self.counts = np.random.default_rng(seed), History(seed, rows), Counter()
        self.client = None
        self._evicted = {}  # By version, the last update before an eviction that was acknowledged.

    def update(self):
        sequence, rows, deletes = self.history.next_batch()
        done = self.client.update(rows, deletes, publisher="trainer", sequence=sequence)
        assert done.update_sequence == sequence, f"batch {sequence} was acknowledged as {done}"
        self.history.acknowledged = sequence

    def look(self, slots=None, evicted=None, **keywords):
        history, floor = self.history, self.history.acknowledged
        if slots is None:
            slots = np.concatenate([self.random.integers(0, most, 16) for most in (200, history.rows)])
        answer = self.client.lookup({table: singles(ids_of(table, slots)) for table in TABLES}, **keywords)
        version, sequence = answer.version, answer.update_sequence
        assert floor <= sequence <= history.sent, f"update {floor} was acknowledged, and the answer is of {sequence}"
        for table in TABLES:
            history.check(table, slots, answer[table], version, sequence, (evicted or {}).get(version, 0))
        self.counts["rows checked"] += len(slots) * len(TABLES)
        return answer

    def look_at_all(self):
        return self.look(np.arange(self.history.rows), dict(self._evicted))

    @contextlib.contextmanager
    def busy(self, *actions, pause=0.005, allowed=coldrow.ColdrowError):
        """Repeats each in a thread. Gives the errors that they have met. `pause` may be a dictionary by action."""
        over, errors = threading.Event(), []

        def repeat(action):
            while not over.is_set():
                try:
                    action()
                    self.counts[action.__name__] += 1
                except allowed as error:
                    errors.append(error)
                over.wait(pause[action] if isinstance(pause, dict) else pause)

        with ThreadPoolExecutor(len(actions)) as pool:
            self._threads = [pool.submit(repeat, action) for action in actions]
            try:
                yield errors
            finally:
                over.set()
                for thread in self._threads:
                    thread.result()

    def wait(self, condition):
        """While `busy`, whose failures it raises at once."""
        eventually(lambda: [thread.result() for thread in self._threads if thread.done()] or condition())
