"""The record of one request, from its check to its reply."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .. import _native
from ..dense.user_side import UserSide
from ..devices.batch import LATEST, Batch
from ..result import Result
from ..wire.ranking import Ranking

Kind = Literal["predict", "rank", "lookup", "pool"]  # The last is a front's lookup on a shard server.
# The dense part runs inside the gate, and the reads do not.
Gate = AbstractContextManager[Any]
Run = Callable[[list["Request"], Gate], tuple[list[Result], Batch]]
# It is called once, with the batch if that has succeeded.
Reply = Callable[["Request", Result | Exception, Batch | None], None]


@dataclass(eq=False, slots=True)
class Request:
    kind: Kind
    bags: _native.Bags
    samples: int
    shared: frozenset[str]  # These features have one bag for all the samples.
    dense: list[np.ndarray]  # In the order of the model's inputs.
    embeddings: tuple[str, ...]  # Those of the features that were sent.
    ids: int
    ids_out_of_range: int
    batch_key: Hashable | None  # Requests with equal keys may share a batch. With None, it runs alone.
    queued_bytes: int  # Its ids, offsets and dense inputs.
    running_bytes: int  # The most that it takes while it runs, beside the dense part's tensors.
    sequence: int = LATEST  # It reads the rows as they were after this update.
    user_side: UserSide | None = None  # With this, what depends only on the shared inputs is computed once.
    repeated_bytes: int = 0  # It would take this much more without.
    slow_path: str = ""
    ranking: Ranking | None = None  # A `rank` request has this in place of bags and dense inputs.

    # The pipeline sets these.
    model: str = ""
    version: int = 0
    run: Run | None = None  # Answers a batch that starts with this request.
    reply: Reply | None = None

    # A server sets these. Times are on the clock of time.monotonic.
    deadline: float | None = None
    is_wanted: Callable[[], bool] | None = None
    queued_at: float = 0.0
    expected_seconds: float = 0.0
    queue_seconds: float = 0.0

    @property
    def can_merge(self) -> bool:
        return self.batch_key is not None
