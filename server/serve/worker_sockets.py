"""The workers of one server, as each other and their supervisor reach them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.core import Metric

from ..errors import UnavailableError
from ..system import sockets

_PATIENCE_SECONDS = 5
# Every worker reports the same figure for these, so one report is taken.
_OF_THE_WHOLE_SERVER = {
    f"coldrow_{name}"
    for name in (
        "cache_size_bytes",
        "cache_used_bytes",
        "cache_rows",
        "cache_evictions",
        "model_version",
        "table_bytes",
    )
}


@dataclass(frozen=True)
class WorkerSockets:
    folder: Path
    count: int

    def answer(self, worker: int, handlers: sockets.Handlers) -> None:
        sockets.answer(self._socket(worker), handlers)

    def ask(
        self,
        worker: int,
        question: str,
        *arguments: Any,
        patience_seconds: float | None = None,
        caller: sockets.Caller | None = None,
    ) -> Any:
        socket, whom = self._socket(worker), f"Worker {worker}"
        return sockets.ask(socket, whom, question, *arguments, patience_seconds=patience_seconds, caller=caller)

    def is_any_ready(self, is_stopping: Callable[[], bool]) -> bool:
        caller = sockets.Caller(lambda: not is_stopping())
        for worker in range(self.count):
            with contextlib.suppress(UnavailableError):
                if self.ask(worker, "is_ready", patience_seconds=_PATIENCE_SECONDS, caller=caller):
                    return True
        return False

    def metrics(self) -> Iterator[Metric]:
        """The metrics of all workers, told apart by the label `worker`, so that one's restart resets its own only."""
        merged: dict[str, Metric] = {}
        for worker in range(self.count):
            with contextlib.suppress(UnavailableError):
                for family in self.ask(worker, "metrics", patience_seconds=_PATIENCE_SECONDS):
                    if family.name in _OF_THE_WHOLE_SERVER or family.name.startswith("coldrow_update_"):
                        merged.setdefault(family.name, family)
                        continue
                    labelled = [
                        sample._replace(labels=sample.labels | {"worker": str(worker)}) for sample in family.samples
                    ]
                    family.samples = []
                    merged.setdefault(family.name, family).samples += labelled
        return iter(merged.values())

    def _socket(self, worker: int) -> Path:
        return self.folder / f"{worker}.sock"
