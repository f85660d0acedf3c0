"""One version of a model, loaded: a batch's whole way from checked requests to answers."""

import contextlib
import dataclasses
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _native
from ..bundle.folder import Bundle
from ..bundle.overlay import Overlay
from ..dense.dense_part import DenseProgram
from ..devices.engine import SparseEngine
from ..devices.placement import CpuKernel
from ..devices.shard_servers import ShardServers
from ..devices.transfers import Transfers
from ..errors import InvalidArgumentError, UnavailableError
from ..kernels.store import RowStore
from ..result import Result
from ..runtime.check import Call, Limits, OutOfRange, Request, RequestChecker
from ..runtime.request_memory import RequestMemory
from ..runtime.scoring import Answer, Scorer
from ..wire.inputs import Inputs
from .footprint import Budget

_NO_GATE = contextlib.nullcontext()


@dataclass(frozen=True)
class Host:
    """What all the models of a process share."""

    store: RowStore
    gpu: Transfers | None = None
    cpu_kernel: CpuKernel = "native"
    out_of_range: OutOfRange = "error"
    limits: Limits = field(default_factory=Limits)
    budget: Budget = field(default_factory=Budget)
    shard_servers: ShardServers | None = None  # On a front.
    request_memory: RequestMemory | None = None  # On a server.


class BatchCost(NamedTuple):
    sparse_seconds: float
    read_seconds: float  # Part of the sparse time.
    dense_seconds: float
    reads: int
    slow_path: str = ""


class LoadedModel:
    """Safe to call from many threads.

    It has holders: whoever made it, and each who has called `hold` since. The last `release` frees its files and
    memory. Its name, version and manifest can still be read after that.
    """

    def __init__(
        self, origin: Bundle, host: Host, overlay: Overlay | None = None, like: "LoadedModel | None" = None
    ) -> None:
        """It takes the overlay over, whose base is the version or what compaction made of it.

        `like` may lend its dense part.
        """
        self.origin, self.overlay, self.digest = origin, overlay, origin.manifest.digest()
        self._gpu = host.gpu
        self._totals: Counter[str] = Counter()
        self._totals_lock = threading.Lock()
        self._holders = _native.Count(1)
        self._scorer: Scorer | None = None
        with contextlib.ExitStack() as owner:
            if overlay:
                owner.callback(overlay.close)
            base = overlay.base if overlay else origin
            self.manifest = owner.enter_context(host.budget.placed(base, overlay is not None))
            self.bundle = bundle = dataclasses.replace(base, manifest=self.manifest)
            self.name, self.version = bundle.name, bundle.version
            self.engine = SparseEngine(
                bundle, host.store, host.gpu, host.cpu_kernel, overlay, host.shard_servers, owner
            )
            if self.manifest.dense:
                lender = like._scorer if like and like.digest == self.digest else None
                device = host.gpu.device if host.gpu else torch.device("cpu")
                program = lender.program if lender else DenseProgram.load(bundle, device)
                self._scorer = Scorer(program, self.manifest.dense, self.engine, host.gpu, host.request_memory)
            inputs = self._scorer.program.inputs if self._scorer else []
            by_id = {item.source for item in inputs if item.kind in ("values", "weights")}
            self._checker = RequestChecker(self.manifest, self.engine, host.limits, host.out_of_range, by_id)
            self.resources = owner.pop_all()

    def hold(self) -> bool:
        """False if it has been freed."""
        return self._holders.add_unless_zero()

    def release(self) -> None:
        if self._holders.add(-1) == 0:
            self._scorer = None
            self.resources.close()

    @property
    def is_superseded(self) -> bool:
        return self.overlay is not None and self.overlay.is_superseded

    @property
    def is_shard(self) -> bool:
        return self.manifest.part is not None and self.manifest.part.shard is not None

    def check(self, call: Call, inputs: Inputs) -> Request:
        return self._checker.check(call, inputs)

    def run(
        self,
        requests: list[Request],
        dense_gate: contextlib.AbstractContextManager[Any] = _NO_GATE,
        deadlines: Sequence[float | None] = (),
    ) -> tuple[list[Result], BatchCost]:
        """Answers requests of one kind. The dense part runs inside `dense_gate`, and the reads do not."""
        if not self._holders.value:
            raise UnavailableError(f"Version {self.version} has been unloaded. Try again.")
        if not requests[0].sparse.samples:
            return [
                Result(self._empty_answer(own), self.version, self.engine.sequence()) for own in requests
            ], BatchCost(0, 0, 0, 0)
        started = time.perf_counter()
        embedded = self.engine.run([request.sparse for request in requests], requests[0].sequence, deadlines)
        sparse_seconds, dense_seconds = time.perf_counter() - started, 0.0
        slow_path = ""

        if requests[0].call != "predict":
            answers = self._split_embeddings(embedded.outputs, requests)
        else:
            assert self._scorer
            with dense_gate:
                started = time.perf_counter()
                answers, slow_path = self._scorer.score(embedded.outputs, requests)
                dense_seconds = time.perf_counter() - started

        with self._totals_lock:
            self._totals["requests"] += len(requests)
            for request in requests:
                self._totals["ids"] += request.ids
                self._totals["out_of_range_ids"] += request.ids_out_of_range
        results = [Result(answer, self.version, embedded.sequence) for answer in answers]
        return results, BatchCost(sparse_seconds, embedded.read_seconds, dense_seconds, embedded.reads, slow_path)

    def totals(self) -> Counter[str]:
        with self._totals_lock:
            return self._totals.copy()

    def table_counters(self) -> dict[str, Counter[str]]:
        """For each table that is virtual or may have rows on SSD."""
        tables: dict[str, Counter[str]] = {}
        for name, shards in self.engine.placement.counted.items():
            counts: Counter[str] = Counter()
            for shard in shards:
                counts.update(shard.native.counters())
            if shards:
                tables[name] = Counter(
                    lookups=counts["lookups"],
                    cache_hits=max(0, counts["lookups"] - counts["misses"] - counts["unknown"]),
                    cache_misses=counts["misses"],
                    unknown_ids=counts["unknown"],
                    ssd_reads=counts["reads"],
                    ssd_rows_read=counts["rows_read"],
                )
        return tables

    def _split_embeddings(self, outputs: list[Any], requests: list[Request]) -> list[Answer]:
        if self._gpu:
            outputs = [self._gpu.download(matrix) for matrix in outputs]
        answers, used = [], [0] * len(outputs)
        for request in requests:
            own = []
            for index, rows in enumerate(self.engine.heights_of(request.sparse)):
                own.append(outputs[index][used[index] : used[index] + rows])
                used[index] += rows
            answer = {str(index): rows for index, rows in enumerate(own)} if request.call == "pool" else {}
            for name in () if answer else request.embeddings:
                _, _, index, columns = self.engine.places[name]
                answer[name] = own[index][:, columns]
            answers.append(answer)
        return answers

    def _empty_answer(self, request: Request) -> Answer:
        if request.call == "lookup":
            spans = {name: self.engine.places[name].columns for name in request.embeddings}
            return {name: np.empty((0, span.stop - span.start), np.float32) for name, span in spans.items()}
        assert self.manifest.dense
        outputs = self.manifest.dense.outputs
        if not all(spec.shape[:1] == [-1] for spec in outputs):
            raise InvalidArgumentError("The request has no samples, and this model needs at least one.")
        return {spec.name: np.empty([max(0, size) for size in spec.shape], spec.dtype) for spec in outputs}
