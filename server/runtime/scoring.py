"""Runs a batch through the model's graph, within the memory that it may take, and cuts the scores apart."""

import contextlib
import itertools
import logging
import time
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from .. import _native
from ..bundle.manifest import Manifest, TensorSpec
from ..dense.dense_part import DensePart, blame_bundle
from ..dense.interpreter import Array, as_array, as_tensor
from ..dense.user_side import UserSide
from ..devices.batch import Batch
from ..devices.engine import SparseEngine
from ..devices.gpu_health import fault_of, is_fault_of_gpu
from ..devices.transfers import Transfers
from ..errors import InternalError, InvalidArgumentError
from ..graph.stored import EMBEDDED_KINDS
from .check import RequestChecker
from .graph_inputs import GraphInputs, is_for_user_side
from .request import Gate, Request
from .request_memory import RequestMemory
from .rounds import ComputedBags, Round, TooLarge

log = logging.getLogger(__name__)

Answer = dict[str, np.ndarray]
_MOST_KEPT_BYTES = 1 << 20
_GRAPH_ERRORS = (RuntimeError, IndexError, MemoryError)


class DenseInputError(InvalidArgumentError):
    """The dense part fails on a request that has passed the checks, and runs on others."""


class Scorer:
    def __init__(
        self,
        part: DensePart,
        manifest: Manifest,
        engine: SparseEngine,
        checker: RequestChecker,
        gpu: Transfers | None,
        memory: RequestMemory | None,
    ) -> None:
        self.part, self._engine, self._gpu, self._memory = part, engine, gpu, memory
        self._inputs = GraphInputs(manifest, engine, gpu)
        self._rounds = [Round(stage.lookups, manifest, engine, checker, gpu) for stage, _ in part.id_stages]
        self.computes_ids = bool(self._rounds)
        self._sent = [item for item in part.inputs if item.kind not in EMBEDDED_KINDS]
        self._embedded = [item for item in part.inputs if item.kind in EMBEDDED_KINDS]
        # A model that ends in squeeze() drops the batch axis of a single sample, and a reshape brings it back.
        self._is_by_sample = part.spec.batchable or bool(manifest.dense and manifest.dense.batchable)
        self._known_good: tuple[Sequence[Array], int] | None = None
        self._has_run_in_parts = False
        self._rest = (manifest, engine, checker, gpu, memory)
        self._once: weakref.WeakKeyDictionary[UserSide, dict[bool, Scorer]] = weakref.WeakKeyDictionary()

    def computing_once(self, side: UserSide, is_alone: bool) -> "Scorer":
        """The scorer for requests whose user's side is computed once. The first such request compiles it."""
        if (scorer := self._once.get(side, {}).get(is_alone)) is None:
            with side.compiling:
                if is_alone not in (parts := side.runners):
                    parts[is_alone] = self.part.computing_once(side, is_alone)
                scorer = self._once.setdefault(side, {})[is_alone] = Scorer(parts[is_alone], *self._rest)
        return scorer

    def has_room(self, input_bytes: int) -> bool:
        return self._memory is None or input_bytes <= self._memory.batch_bytes

    def look_up(self, requests: list[Request], batch: Batch) -> None:
        """For a graph that computes ids: runs it as far as its last stage. If that is too large, `score` does it."""
        tensors = self._inputs.gather(self._sent, requests, batch)
        values = {item.name: tensor for item, tensor in zip(self._sent, tensors, strict=True)}
        limit_bytes = self._memory.batch_bytes if self._memory else None
        with contextlib.suppress(TooLarge):
            batch.staged = self._run_id_stages(values, sum(batch.samples), batch, limit_bytes, requests)
        if self._embedded and not batch.outputs:
            self._engine.run(batch)

    def score(self, requests: list[Request], batch: Batch, dense_gate: Gate) -> list[Answer]:
        samples, outputs = sum(batch.samples), self.part.spec.outputs
        if not samples:
            return [empty_answer(outputs)]
        with dense_gate:
            started, batch.slow_path = time.perf_counter(), requests[0].slow_path or batch.slow_path
            try:
                inputs = batch.staged or self._inputs.gather(self.part.inputs, requests, batch)
                scores = self._run(inputs, samples, batch, may_borrow=samples == 1 or requests[0].batch_key is None)
            except TooLarge:
                scores = None
            if scores is None:
                scores, batch.slow_path = self._run_in_parts(requests, samples, batch), "in_parts"
            batch.dense_seconds = time.perf_counter() - started

        whole = {}
        for spec, array in zip(outputs, scores, strict=True):
            whole[spec.name] = _in_shape(array, spec) if self._is_by_sample else array
            batch.nan_scores += count_nans(array)
        if len(requests) == 1:
            return [whole]
        answers, first = [], 0
        for count in batch.samples:
            answers.append({name: array[first : first + count] for name, array in whole.items()})
            first += count
        return answers

    def computed_ids(self, request: Request) -> list[dict[str, ComputedBags]]:
        """Returns the ids of each round of lookups, for export and the planner. The last round's rows are not read."""
        batch = Batch([request.bags], [request.samples], [request.shared], [request.deadline], request.sequence)
        if self._embedded:
            self._engine.run(batch)
        tensors = self._inputs.gather(self.part.inputs, [request], batch)
        values = {item.name: tensor for item, tensor in zip(self.part.inputs, tensors, strict=True)}
        found = []
        for (stage, compiled), lookups in zip(self.part.id_stages, self._rounds, strict=True):
            try:
                results = compiled([values[name] for name in compiled.inputs]) if stage.results else ()
            except _GRAPH_ERRORS as error:
                raise self._blamed(error) from error
            values.update(zip(stage.results, results, strict=True))
            found.append(lookups.bags(values))
            if lookups is not self._rounds[-1]:
                lookups.run(values, batch, False, None)
        return found

    def _run_in_parts(self, requests: list[Request], samples: int, batch: Batch) -> list[np.ndarray]:
        """Requests that may be merged may also be cut between any two samples."""
        if not self._has_run_in_parts:
            self._has_run_in_parts = True
            log.info("a large batch runs in parts", extra={"samples": samples})
        batch.staged, batch.ids, batch.ids_out_of_range = None, 0, 0
        inputs = self._inputs.gather(self.part.inputs, requests, batch)
        items = self.part.inputs
        starts = [None if is_for_user_side(item) else self._inputs.starts(item, requests) for item in items]
        parts, first, size, fewest = [], 0, samples // 2, self.part.spec.fewest_merged_samples
        # Where the user's side is computed once, a part stays within one request.
        for number, end in enumerate(itertools.accumulate(batch.samples) if None in starts else [samples]):
            while first < end:
                size = max(size, fewest)
                count = end - first if end - first - size < fewest else size
                part = [
                    whole[start(first) : start(first + count)]
                    if start
                    else self._inputs.of_part(item, whole, requests, number, count)
                    for item, whole, start in zip(items, inputs, starts, strict=True)
                ]
                try:
                    scores = self._run(part, count, batch, may_borrow=count < 2 * fewest)
                except TooLarge:
                    size = count // 2
                    continue
                parts.append(list(map(_in_shape, scores, self.part.spec.outputs)))
                first += count
        return [np.concatenate(output) for output in zip(*parts, strict=True)]

    def _run(self, inputs: Sequence[Array], samples: int, batch: Batch, may_borrow: bool) -> list[np.ndarray]:
        """`inputs` are the graph's, or `batch.staged`. What cannot be cut smaller `may_borrow` request memory."""
        memory, borrowed = self._memory, 0
        try:
            while True:
                limit_bytes, last_inputs = memory.batch_bytes + borrowed if memory else None, inputs
                try:
                    if self.computes_ids and inputs is not batch.staged:
                        values = {item.name: tensor for item, tensor in zip(self.part.inputs, inputs, strict=True)}
                        last_inputs = self._run_id_stages(values, samples, batch, limit_bytes, [])
                    return self._run_last_stage(last_inputs, samples, batch, limit_bytes)
                except TooLarge as error:
                    if not (may_borrow and memory):
                        raise
                    lacking = error.wanted_bytes - memory.batch_bytes
                if lacking <= borrowed:
                    raise MemoryError("The system has refused a tensor.")
                wanted = max(lacking, min(4 * lacking + memory.batch_bytes, borrowed + memory.room_bytes()))
                memory.resize(borrowed, wanted)
                borrowed = wanted
        finally:
            if memory and borrowed:
                memory.resize(borrowed, 0)

    def _run_id_stages(
        self,
        values: dict[str, Array],
        samples: int,
        batch: Batch,
        limit_bytes: int | None,
        unread: list[Request],
    ) -> list[Array]:
        """Returns the last stage's inputs. The features that the `unread` requests have sent join the first round."""
        for (stage, compiled), lookups in zip(self.part.id_stages, self._rounds, strict=True):
            if stage.results:
                if limit_bytes is not None:
                    _native.limit_tensors(limit_bytes)
                try:
                    results = compiled([values[name] for name in compiled.inputs], batch)
                except _GRAPH_ERRORS as error:
                    raise self._blamed(error) from error
                finally:
                    _native.unlimit_tensors()
                values.update(zip(stage.results, results, strict=True))
            with_requests = bool(unread and self._embedded and not batch.outputs)
            lookups.run(values, batch, with_requests, limit_bytes)
            if with_requests:
                tensors = self._inputs.gather(self._embedded, unread, batch)
                values.update({item.name: tensor for item, tensor in zip(self._embedded, tensors, strict=True)})
        return [values[name] for name in self.part.last_stage.inputs]

    def _run_last_stage(
        self, inputs: Sequence[Array], samples: int, batch: Batch, limit_bytes: int | None
    ) -> list[np.ndarray]:
        if limit_bytes is not None:
            _native.limit_tensors(limit_bytes)
        try:
            outputs = self.part(inputs, samples, batch)
        except _GRAPH_ERRORS as error:
            raise self._blamed(error) from error
        finally:
            _native.unlimit_tensors()
        if self._known_good is None and sum(x.nbytes for x in inputs) <= _MOST_KEPT_BYTES:
            self._known_good = ([as_tensor(x).clone() for x in inputs], samples)
        # A copy, as an output may be one of the model's weights, and the caller may write to it.
        return [self._gpu.download(as_tensor(output)) if self._gpu else as_array(output).copy() for output in outputs]

    def _blamed(self, error: Exception) -> Exception:
        """PyTorch raises one type for an index out of range and for a broken library. A batch that ran once tells."""
        if isinstance(error, torch.OutOfMemoryError):  # On the GPU, where there is nothing to borrow.
            return TooLarge(0) if self._memory else type(error)(*error.args)
        if wanted_bytes := _native.unlimit_tensors():
            return TooLarge(wanted_bytes)
        if isinstance(error, MemoryError):
            return MemoryError(*error.args)
        if self._gpu and (fault := error if is_fault_of_gpu(error) else fault_of(self._gpu.device)):
            return InternalError(f"The dense part fails on the GPU: {str(fault).splitlines()[0]}")
        try:
            if self._known_good:
                self.part(*self._known_good)
        except (RuntimeError, IndexError):
            return InternalError("The dense part fails even on inputs that it has run before. See the server's log.")
        return DenseInputError(f"The dense part cannot run on this request: {error}")


def _in_shape(scores: np.ndarray, spec: TensorSpec) -> np.ndarray:
    try:
        return scores.reshape(spec.shape) if spec.shape.count(-1) == 1 else scores
    except ValueError:
        blame_bundle(spec)


def count_nans(array: np.ndarray) -> int:
    return int(np.count_nonzero(np.isnan(array)))


def empty_answer(outputs: list[TensorSpec]) -> Answer:
    if not all(spec.shape[:1] == [-1] for spec in outputs):
        raise InvalidArgumentError("The request has no samples, and this model needs at least one.")
    return {spec.name: np.empty([max(0, size) for size in spec.shape], spec.dtype) for spec in outputs}
