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

from ..bundle.folder import Bundle
from ..bundle.graph import GraphInput
from ..bundle.overlay import Overlay
from ..devices.engine import SparseEngine
from ..devices.placement import CpuKernel
from ..devices.shard_servers import ShardServers
from ..devices.transfers import Transfers
from ..errors import InvalidArgumentError
from ..inputs import Inputs
from ..kernels.slot import POOLED_OUTPUT
from ..kernels.store import RowStore
from ..result import Result
from .dense import DenseProgram
from .footprint import Budget
from .request import Call, Limits, OutOfRange, Request, RequestChecker

Answer = dict[str, np.ndarray]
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


class BatchCost(NamedTuple):
    sparse_seconds: float
    read_seconds: float  # Part of the sparse time.
    dense_seconds: float
    reads: int


class LoadedModel:
    """Safe to call from many threads. Its files and memory go when the last reference does."""

    def __init__(
        self, origin: Bundle, host: Host, overlay: Overlay | None = None, like: "LoadedModel | None" = None
    ) -> None:
        """An overlay's base is the version, or what compaction made of it. `like` may lend its dense part."""
        self.origin, self.overlay, self.digest = origin, overlay, origin.manifest.digest()
        base = overlay.base if overlay else origin
        self.bundle = bundle = dataclasses.replace(base, manifest=host.budget.place(self, base))
        self.name, self.version = bundle.name, bundle.version
        self.manifest = bundle.manifest
        self.engine = SparseEngine(bundle, host.store, host.gpu, host.cpu_kernel, overlay, host.shard_servers)
        self._gpu = host.gpu
        self._totals: Counter[str] = Counter()
        self._totals_lock = threading.Lock()
        self._dense: DenseProgram | None = None
        if self.manifest.dense:
            lent = like._dense if like and like.digest == self.digest else None
            self._dense = lent or DenseProgram.load(bundle, host.gpu.device if host.gpu else torch.device("cpu"))
            self._dense_index = {spec.name: index for index, spec in enumerate(self.manifest.dense.inputs)}
        by_id = (
            {item.source for item in self._dense.inputs if item.kind in ("values", "weights")} if self._dense else set()
        )
        self._checker = RequestChecker(self.manifest, self.engine, host.limits, host.out_of_range, by_id)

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
        if not requests[0].sparse.samples:
            return [
                Result(self._empty_answer(own), self.version, self.engine.sequence()) for own in requests
            ], BatchCost(0, 0, 0, 0)
        started = time.perf_counter()
        embedded = self.engine.run([request.sparse for request in requests], requests[0].sequence, deadlines)
        sparse_seconds, dense_seconds = time.perf_counter() - started, 0.0

        if requests[0].call != "predict":
            answers = self._split_embeddings(embedded.outputs, requests)
        else:
            with dense_gate:
                started = time.perf_counter()
                scores = self._score(embedded.outputs, requests)
                dense_seconds = time.perf_counter() - started
            answers = self._split_scores(scores, requests)

        with self._totals_lock:
            self._totals["requests"] += len(requests)
            for request in requests:
                self._totals["ids"] += request.ids
                self._totals["out_of_range_ids"] += request.ids_out_of_range
        results = [Result(answer, self.version, embedded.sequence) for answer in answers]
        return results, BatchCost(sparse_seconds, embedded.read_seconds, dense_seconds, embedded.reads)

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

    def _score(self, embedded: list[Any], requests: list[Request]) -> list[np.ndarray]:
        assert self._dense
        inputs = [self._on_device(self._graph_input(item, embedded, requests)) for item in self._dense.inputs]
        try:
            outputs = self._dense(inputs, sum([request.sparse.samples for request in requests]))
        except (RuntimeError, IndexError) as error:
            if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                raise
            # The graph ran when it was exported, so what is left is the values: an index out of range, say.
            raise InvalidArgumentError(f"The dense part cannot run on this request: {error}") from None
        # A copy, as an output may be one of the model's own weights, and the caller may write to it.
        return [self._gpu.download(output) if self._gpu else output.numpy().copy() for output in outputs]

    def _on_device(self, data: Any) -> torch.Tensor:
        if type(data) is not np.ndarray:
            return data
        return self._gpu.upload(torch.from_numpy(data)) if self._gpu else torch.from_numpy(data)

    def _graph_input(self, item: GraphInput, embedded: list[Any], requests: list[Request]) -> Any:
        if item.kind == "pooled":
            return embedded[POOLED_OUTPUT]
        if item.kind == "rows":
            return embedded[self.engine.places[item.source].output]
        if item.kind == "dense":
            index = self._dense_index[item.source]
            return np.ascontiguousarray(np.concatenate([request.dense[index] for request in requests]))
        stream, parts = self.engine.streams.index[item.source], []
        for bags, samples, shared in (request.sparse for request in requests):
            part = getattr(bags, "ids" if item.kind == "values" else item.kind)(stream)
            parts.append(np.tile(part, samples) if item.source in shared else part)
        return np.concatenate(parts)

    def _split_scores(self, scores: list[np.ndarray], requests: list[Request]) -> list[Answer]:
        assert self.manifest.dense
        named = list(zip(self.manifest.dense.outputs, scores, strict=True))
        if not self.manifest.dense.batchable:
            return [{spec.name: array for spec, array in named}]
        # A model that ends in squeeze() drops the batch dimension of a single sample.
        whole = [(spec.name, array.reshape(spec.shape)) for spec, array in named]
        answers, first = [], 0
        for request in requests:
            end = first + request.sparse.samples
            answers.append({name: array[first:end] for name, array in whole})
            first = end
        return answers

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
