"""A lock for each name, kept only while somebody needs it."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator

from ..system.patience import PatientLock


class NamedLocks:
    def __init__(self, what: str) -> None:
        self._what, self._changing = what, threading.Lock()
        self._locks: dict[str, PatientLock] = {}
        self._users: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._locks)

    @contextlib.contextmanager
    def held(self, name: str) -> Iterator[None]:
        with self._changing:
            lock = self._locks.setdefault(name, PatientLock(self._what))
            self._users[name] += 1
        try:
            with lock.held():
                yield
        finally:
            with self._changing:
                self._users[name] -= 1
                if not self._users[name]:
                    del self._users[name], self._locks[name]
