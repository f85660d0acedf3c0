"""How the workers of one server are reached by each other and by their supervisor."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import Message
from prometheus_client.core import Metric

from ..errors import UnavailableError
from ..protos import processes_pb2 as pb
from ..system import sockets

_SERVICE = pb.DESCRIPTOR.services_by_name["Worker"]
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
        "version_share",
    )
}


@dataclass(frozen=True)
class WorkerSockets:
    folder: Path
    count: int

    def answer(self, worker: int, handlers: sockets.Handlers) -> None:
        sockets.answer(self._socket(worker), _SERVICE, handlers)

    def ask(
        self,
        worker: int,
        method: str,
        request: Message,
        patience_seconds: float | None = None,
        caller: sockets.Caller | None = None,
    ) -> Any:
        socket, whom, descriptor = self._socket(worker), f"Worker {worker}", _SERVICE.methods_by_name[method]
        return sockets.ask(socket, whom, descriptor, request, patience_seconds=patience_seconds, caller=caller)

    def is_any_ready(self, is_stopping: Callable[[], bool]) -> bool:
        caller = sockets.Caller(lambda: not is_stopping())
        for worker in range(self.count):
            with contextlib.suppress(UnavailableError):
                if self.ask(worker, "IsReady", pb.Empty(), _PATIENCE_SECONDS, caller).is_ready:
                    return True
        return False

    def metrics(self) -> Iterator[Metric]:
        """Returns all workers' metrics. With the label `worker`, a restart resets only that worker's series."""
        merged: dict[str, Metric] = {}
        for worker in range(self.count):
            with contextlib.suppress(UnavailableError):
                for family in self.ask(worker, "GetMetrics", pb.Empty(), _PATIENCE_SECONDS).families:
                    is_shared = family.name in _OF_THE_WHOLE_SERVER or family.name.startswith("coldrow_update_")
                    if is_shared and family.name in merged:
                        continue
                    metric = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                    worker_label = {} if is_shared else {"worker": str(worker)}
                    for sample in family.samples:
                        metric.add_sample(sample.name, {**sample.labels, **worker_label}, sample.value)
        return iter(merged.values())

    def _socket(self, worker: int) -> Path:
        return self.folder / f"{worker}.sock"


def metrics_to_message(metrics: Iterable[Metric]) -> pb.Metrics:
    message = pb.Metrics()
    for metric in metrics:
        family = message.families.add(name=metric.name, documentation=metric.documentation, type=metric.type)
        for sample in metric.samples:
            family.samples.add(name=sample.name, labels=sample.labels, value=sample.value)
    return message
