"""How the processes of one server talk: over Unix sockets in a folder that only their user can enter."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

from prometheus_client.core import Metric

from ..errors import ColdrowError, UnavailableError

log = logging.getLogger(__name__)

_METRICS_PATIENCE_SECONDS = 5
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
class Peers:
    folder: Path
    count: int

    def answer(self, worker: int, handlers: Mapping[str, Callable[..., Any]]) -> None:
        """Answers questions to `worker` from now on, each in a thread of its own."""
        self._socket(worker).unlink(missing_ok=True)
        listener = Listener(str(self._socket(worker)), "AF_UNIX", backlog=64)

        def accept() -> None:
            with contextlib.suppress(OSError):
                while True:
                    threading.Thread(target=_reply, args=(listener.accept(), handlers), daemon=True).start()

        threading.Thread(target=accept, name="coldrow-peers", daemon=True).start()

    def ask(self, worker: int, question: str, *arguments: Any, patience_seconds: float | None = None) -> Any:
        try:
            with Client(str(self._socket(worker)), "AF_UNIX") as connection:
                connection.send((question, arguments))
                if not connection.poll(patience_seconds):
                    raise TimeoutError
                answer = connection.recv()
        except (OSError, EOFError):
            raise UnavailableError(f"Worker {worker} does not answer. It may be restarting: try again.") from None
        if isinstance(answer, ColdrowError):
            raise answer
        return answer

    def metrics(self) -> Iterator[Metric]:
        """The metrics of all workers, told apart by the label `worker`, so that one's restart resets its own only."""
        merged: dict[str, Metric] = {}
        for worker in range(self.count):
            with contextlib.suppress(UnavailableError):
                for family in self.ask(worker, "metrics", patience_seconds=_METRICS_PATIENCE_SECONDS):
                    if family.name in _OF_THE_WHOLE_SERVER:
                        merged.setdefault(family.name, family)
                        continue
                    own = [sample._replace(labels=sample.labels | {"worker": str(worker)}) for sample in family.samples]
                    family.samples = []
                    merged.setdefault(family.name, family).samples += own
        return iter(merged.values())

    def _socket(self, worker: int) -> Path:
        return self.folder / f"{worker}.sock"


def _reply(connection: Connection, handlers: Mapping[str, Callable[..., Any]]) -> None:
    with connection, contextlib.suppress(OSError, EOFError):
        question, arguments = connection.recv()
        try:
            answer = handlers[question](*arguments)
        except ColdrowError as error:
            answer = error
        except Exception as error:
            log.exception("a worker's question failed", extra={"question": question})
            answer = ColdrowError(f"The server failed with {type(error).__name__}. Its log has the details.")
        connection.send(answer)
