"""The ranks of a process group export one model together. If one fails, all of them raise and none hangs."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from ...errors import ExportError

_T = TypeVar("_T")
# Ranks wait while the slowest writes its shards. A rank that dies is noticed at once, by its closed sockets.
_TIMEOUT = timedelta(hours=24)


class ProcessGroup:
    """Wraps a torch.distributed group, or stands for this process alone when there is none.

    Every rank must make the same calls in the same order, inside `reporting_failures`.
    """

    def __init__(self, torch_group: Any = None) -> None:
        self._torch_group = torch_group
        self.rank: int = 0 if torch_group is None else torch_group.rank()
        self._size: int = 1 if torch_group is None else torch_group.size()
        self.is_leader = self.rank == 0
        self._failed = False

    def all_gather(self, value: _T) -> list[_T]:
        """Returns every rank's value, in the order of the ranks. Raises if a rank has reported a failure instead."""
        answers = self._exchange(value, None)
        for rank, (_, failure) in enumerate(answers):
            if failure is not None:
                self._failed = True
                raise ExportError(f"The export failed on rank {rank}. {failure}")
        return [sent for sent, _ in answers]

    def require_same(self, what: str, value: Any) -> None:
        if any(other != value for other in self.all_gather(value)):
            raise ExportError(f"The ranks differ in {what}. Call export with the same arguments on all of them.")

    def gather(self, value: _T) -> list[_T]:
        """Returns every rank's value on the leader, and an empty list on the other ranks."""
        if self._torch_group is None:
            return [value]
        self.all_gather(None)
        values: list[Any] = [None] * self._size
        with self._connection_errors():
            dist.gather_object(value, values if self.is_leader else None, group=self._torch_group, group_dst=0)
        return values if self.is_leader else []

    @contextlib.contextmanager
    def reporting_failures(self) -> Iterator[None]:
        """Reports an exception on this rank to the other ranks, which raise in their next `all_gather`."""
        try:
            yield
        except Exception as error:
            if not self._failed:
                self._failed = True
                with contextlib.suppress(ExportError):
                    self._exchange(None, f"{type(error).__name__}: {error}")
            raise

    def _exchange(self, value: Any, failure: str | None) -> list[Any]:
        answers: list[Any] = [(value, failure)] * self._size
        if self._torch_group is not None:
            with self._connection_errors():
                dist.all_gather_object(answers, (value, failure), group=self._torch_group)
        return answers

    @contextlib.contextmanager
    def _connection_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._failed = True
            raise ExportError(f"The export lost touch with another rank: {error}") from error


@contextlib.contextmanager
def export_group(training_group: Any) -> Iterator[ProcessGroup]:
    """Yields the ranks that export together.

    If they are the whole job, they get a new group, because the training group's timeout is too short for writing
    tables.
    """
    with contextlib.ExitStack() as stack:
        group = training_group if training_group is not None and training_group.size() > 1 else None
        if group is not None and group.size() == dist.get_world_size():
            group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
            stack.callback(dist.destroy_process_group, group)
        ranks = ProcessGroup(group)
        with ranks.reporting_failures():
            yield ranks
