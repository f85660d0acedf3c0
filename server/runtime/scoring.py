"""A batch's dense part: from its embeddings to each request's scores, within the memory that it may take."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .. import _native
from ..bundle.manifest import DenseSpec
from ..dense.dense_part import DenseProgram
from ..devices.engine import SparseEngine
from ..devices.transfers import Transfers
from ..errors import InternalError, InvalidArgumentError
from ..kernels.slot import POOLED_OUTPUT
from .check import Request
from .request_memory import RequestMemory

log = logging.getLogger(__name__)

Answer = dict[str, np.ndarray]
_MOST_KEPT_BYTES = 1 << 20
_BY_ID = ("rows", "values", "weights")


class DenseInputError(InvalidArgumentError):
    """The dense part fails on a request that has passed the checks, and runs on others."""


class _TooLarge(Exception):
    def __init__(self, wanted_bytes: int) -> None:
        self.wanted_bytes = wanted_bytes


class Scorer:
    def __init__(
        self,
        program: DenseProgram,
        spec: DenseSpec,
        engine: SparseEngine,
        gpu: Transfers | None,
        memory: RequestMemory | None,
    ) -> None:
        self.program, self._spec, self._engine, self._gpu, self._memory = program, spec, engine, gpu, memory
        self._dense_index = {own.name: index for index, own in enumerate(spec.inputs)}
        self._known_good: tuple[Sequence[torch.Tensor], int] | None = None
        self._has_run_in_parts = False

    def score(self, embedded: list[Any], requests: list[Request]) -> tuple[list[Answer], str]:
        """Also names the slower way that the batch has taken, if any."""
        samples = sum([request.sparse.samples for request in requests])
        inputs = [self._on_device(self._input(own.kind, own.source, embedded, requests)) for own in self.program.inputs]
        try:
            scores = self._run(inputs, samples, may_borrow=samples == 1 or not requests[0].can_merge)
        except _TooLarge:
            pass
        else:
            return self._answers(scores, requests), self.program.slow_path
        if not self._has_run_in_parts:
            self._has_run_in_parts = True
            log.info("a large batch runs in parts", extra={"samples": samples})
        return self._answers(self._run_in_parts(inputs, samples, requests), requests), "in_parts"

    def _run_in_parts(self, inputs: list[torch.Tensor], samples: int, requests: list[Request]) -> list[np.ndarray]:
        """Requests that may be merged may also be cut between any two samples."""
        starts = [self._starts(own.kind, own.source, requests) for own in self.program.inputs]
        parts, first, size = [], 0, samples // 2
        while first < samples:
            size = min(size, samples - first)
            part = [whole[start(first) : start(first + size)] for whole, start in zip(inputs, starts, strict=True)]
            try:
                scores = self._run(part, size, may_borrow=size == 1)
            except _TooLarge:
                size //= 2
                continue
            parts.append([own.reshape(spec.shape) for own, spec in zip(scores, self._spec.outputs, strict=True)])
            first += size
        return [np.concatenate(output) for output in zip(*parts, strict=True)]

    def _starts(self, kind: str, source: str, requests: list[Request]) -> Callable[[int], int]:
        """Where each sample begins in an input."""
        if kind not in _BY_ID:
            return int
        feature = self._engine.places[source].feature if kind == "rows" else source
        return np.concatenate([[0], np.cumsum(self._input("lengths", feature, [], requests))]).item

    def _run(self, inputs: Sequence[torch.Tensor], samples: int, may_borrow: bool) -> list[np.ndarray]:
        """What cannot be cut smaller `may_borrow` from the request memory."""
        memory, borrowed = self._memory, 0
        try:
            while True:
                try:
                    outputs = self._run_within(inputs, samples, memory.batch_bytes + borrowed if memory else None)
                    # A copy, as an output may be one of the model's own weights, and the caller may write to it.
                    return [self._gpu.download(own) if self._gpu else own.numpy().copy() for own in outputs]
                except _TooLarge as error:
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

    def _run_within(
        self, inputs: Sequence[torch.Tensor], samples: int, limit_bytes: int | None
    ) -> Sequence[torch.Tensor]:
        if limit_bytes is not None:
            _native.limit_tensors(limit_bytes)
        try:
            outputs = self.program(inputs, samples)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except (RuntimeError, IndexError, MemoryError) as error:
            if wanted_bytes := _native.unlimit_tensors():
                raise _TooLarge(wanted_bytes) from None
            raise self._blamed(error) from error
        finally:
            _native.unlimit_tensors()
        if self._known_good is None and sum(own.untyped_storage().nbytes() for own in inputs) <= _MOST_KEPT_BYTES:
            self._known_good = (inputs, samples)
        return outputs

    def _blamed(self, error: Exception) -> Exception:
        """PyTorch raises one type for an index out of range and for a broken library. A batch that ran once tells."""
        if isinstance(error, MemoryError):
            return MemoryError(*error.args)
        try:
            if self._known_good:
                self.program(*self._known_good)
        except (RuntimeError, IndexError):
            return InternalError("The dense part fails even on inputs that it has run before. See the server's log.")
        return DenseInputError(f"The dense part cannot run on this request: {error}")

    def _on_device(self, data: Any) -> torch.Tensor:
        if type(data) is not np.ndarray:
            return data
        return self._gpu.upload(torch.from_numpy(data)) if self._gpu else torch.from_numpy(data)

    def _input(self, kind: str, source: str, embedded: list[Any], requests: list[Request]) -> Any:
        if kind == "pooled":
            return embedded[POOLED_OUTPUT]
        if kind == "rows":
            return embedded[self._engine.places[source].output]
        if kind == "dense":
            index = self._dense_index[source]
            return np.ascontiguousarray(np.concatenate([request.dense[index] for request in requests]))
        stream, parts = self._engine.streams.index[source], []
        for bags, samples, shared in (request.sparse for request in requests):
            part = getattr(bags, "ids" if kind == "values" else kind)(stream)
            parts.append(np.tile(part, samples) if source in shared else part)
        return np.concatenate(parts)

    def _answers(self, scores: list[np.ndarray], requests: list[Request]) -> list[Answer]:
        named = list(zip(self._spec.outputs, scores, strict=True))
        if not self._spec.batchable:
            return [{spec.name: array for spec, array in named}]
        # A model that ends in squeeze() drops the batch dimension of a single sample.
        whole = [(spec.name, array.reshape(spec.shape)) for spec, array in named]
        answers, first = [], 0
        for request in requests:
            end = first + request.sparse.samples
            answers.append({name: array[first:end] for name, array in whole})
            first = end
        return answers
