"""The versions of one model that are loaded: the one that serves, and those that requests have asked for by number."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

from .loaded_model import LoadedModel


class LoadedVersions:
    """Holds each version until it is replaced or dropped. Nothing waits under the lock, so a request may take it."""

    def __init__(self, max_side_versions: int) -> None:
        self.serving: LoadedModel | None = None
        self.max_side_versions = max_side_versions
        self.kept: frozenset[int] = frozenset()  # A split's versions, which no other side version pushes out.
        self._side: dict[int, tuple[LoadedModel, float]] = {}  # With the time of the last request.
        self._past_counters: dict[str, Counter[str]] = {}
        self._retired: list[LoadedModel] = []
        self._lock = threading.Lock()

    def all(self) -> list[LoadedModel]:
        return [model for model in (self.serving, *self.beside()) if model]

    def beside(self) -> list[LoadedModel]:
        return [model for model, _ in list(self._side.values())]

    def hold(self, version: int, if_superseded: bool = False) -> LoadedModel | None:
        """Returns that version with a hold, which the caller releases. Zero stands for the serving version.

        A side version whose overlay is superseded may have updates that were discarded, so it must be asked for.
        """
        while (serving := self.serving) and version in (0, serving.version):
            if serving.hold():  # Otherwise a swap has just freed it.
                return serving
        with self._lock:
            model = self._side.get(version, (None,))[0]
            if model is None or (model.is_superseded and not if_superseded):
                return None
            self._side[version] = (model, time.monotonic())
            model.hold()
            return model

    def switch_to(self, model: LoadedModel | None) -> None:
        """Takes over the caller's hold. Requests under way keep the old version, which goes with the last of them."""
        with self._changing():
            old, self.serving = self.serving, model
            # Fronts use a shard's old version until every shard has the new one.
            is_needed = old and ((old.is_shard and self.max_side_versions) or old.version in self.kept)
            if old and model and old.version != model.version and is_needed:
                self._put_beside(old)
            elif old:
                self._retire(old)
            if model and self._side.get(model.version, (None,))[0] is model:
                self._retired.append(self._side.pop(model.version)[0])  # Its counters go on.
            self._drop(lambda side, _: model is None or side.version == model.version)

    def add_beside(self, model: LoadedModel) -> None:
        """Keeps the model as a side version, unless it has become the serving one or nothing serves any more."""
        with self._changing():
            if self.serving and self.serving.version != model.version:
                model.hold()
                self._put_beside(model)

    def drop(self, is_unwanted: Callable[[LoadedModel, float], bool]) -> None:
        """Drops side versions. `is_unwanted` gets each one, with the seconds since its last request."""
        with self._changing():
            self._drop(is_unwanted)

    def table_counters(self) -> dict[str, Counter[str]]:
        """Over all versions, past ones too, so that they never go down."""
        with self._lock:
            totals = {name: counts.copy() for name, counts in self._past_counters.items()}
            for model in self.all():
                _add_counters(totals, model)
        return totals

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            retired, self._retired = self._retired, []
        for model in retired:  # Closing a file may wait for its disk.
            model.release()

    def _put_beside(self, model: LoadedModel) -> None:
        self._drop(lambda side, _: side.version == model.version)
        self._side[model.version] = (model, time.monotonic())
        by_use = sorted(self._side.keys() - self.kept, key=lambda version: self._side[version][1])
        self._drop(lambda side, _: side.version in by_use[: -self.max_side_versions])

    def _drop(self, is_unwanted: Callable[[LoadedModel, float], bool]) -> None:
        for version, (model, used) in list(self._side.items()):
            if is_unwanted(model, time.monotonic() - used):
                self._retire(model)
                del self._side[version]

    def _retire(self, model: LoadedModel) -> None:
        _add_counters(self._past_counters, model)
        self._retired.append(model)


def _add_counters(totals: dict[str, Counter[str]], model: LoadedModel) -> None:
    for name, counts in model.table_counters().items():
        totals.setdefault(name, Counter()).update(counts)
