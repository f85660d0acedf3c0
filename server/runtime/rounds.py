"""One round of lookups whose ids the graph has computed: from its tensors to bags, and from rows to its tensors."""

from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _native
from ..bundle.documents import RESTORE
from ..bundle.manifest import Manifest
from ..dense.interpreter import Array
from ..devices.batch import Batch
from ..devices.engine import Place, SparseEngine
from ..devices.transfers import Transfers
from ..errors import BundleError, InvalidArgumentError, quoted
from ..graph.lookups import EMBEDDING
from ..graph.program import Ref, Step
from ..system.torch_internals import named_arguments
from .check import RequestChecker


class TooLarge(Exception):
    """A step of a batch needs more memory than it may take."""

    def __init__(self, wanted_bytes: int) -> None:
        self.wanted_bytes = wanted_bytes


class ComputedBags(NamedTuple):
    """The ids of one lookup. An unpooled lookup has no `lengths`, and its flat ids had the shape `shape`."""

    ids: np.ndarray
    lengths: np.ndarray | None
    weights: np.ndarray | None = None
    shape: tuple[int, ...] = ()

    def equals(self, other: "ComputedBags") -> bool:
        return np.array_equal(self.ids, other.ids)


class _Lookup(NamedTuple):
    """`ids`, `lengths` and `weights` are each a Ref, a constant tensor or None."""

    result: str
    stream: int
    place: Place
    dim: int
    ids: Any
    lengths: Any
    weights: Any
    allows_no_row: bool
    padding_id: int | None


class Round:
    def __init__(
        self,
        steps: list[Step],
        manifest: Manifest,
        engine: SparseEngine,
        checker: RequestChecker,
        gpu: Transfers | None,
    ) -> None:
        self._engine, self._checker, self._gpu = engine, checker, gpu
        features = {embedding.name: embedding.feature for embedding in manifest.embeddings}
        self._unpooled: list[_Lookup] = []
        self._pooled: list[_Lookup] = []
        for step in steps:
            given = named_arguments(step.operator, step.args, step.kwargs)
            name = given["embedding"]
            lookup = _Lookup(
                step.name,
                engine.streams.index[features[name]],
                engine.places[name],
                *map(given.get, ("dim", "ids", "lengths", "weights", "allows_no_row", "padding_id")),  # type: ignore[arg-type]
            )
            (self._unpooled if step.operator is EMBEDDING else self._pooled).append(lookup)
        self._unpooled_streams = np.array([lookup.stream for lookup in self._unpooled], np.int64)

    def run(self, values: dict[str, Array], batch: Batch, with_requests: bool, limit_bytes: int | None) -> None:
        """Adds each lookup's result to `values`.

        `with_requests` looks up the features that the batch's requests have sent as well, in the same reads.
        """
        try:
            ids = [self._array(lookup.ids, values) for lookup in self._unpooled]
            pooled = [self._bags_of(lookup, values) for lookup in self._pooled]
            joined = np.concatenate(ids, axis=None, dtype=np.int64) if ids else None
        except (AttributeError, IndexError, TypeError):
            raise BundleError(f"The dense part gives a lookup no valid ids. {RESTORE}") from None
        most_bags = max([1, *(len(lengths) for _, lengths, _ in pooled)])
        bags = _native.Bags(self._engine.streams.count, most_bags)
        count = sum([array.size for array in ids]) + sum([len(array) for array, _, _ in pooled])
        self._checker.check_limit("max_ids", count, "ids")
        if joined is not None:  # Each lookup's ids are one bag.
            if joined.min(initial=0) < 0:
                for lookup, array in zip(self._unpooled, ids, strict=True):
                    self._check_sign(lookup, array, batch)
            bags.add(self._unpooled_streams, joined, np.array([array.size for array in ids]), None, None)
        for lookup, (array, lengths, weights) in zip(self._pooled, pooled, strict=True):
            self._check_sign(lookup, array, batch)
            bags.add(np.array([lookup.stream]), array, lengths, weights, None)
        out_of_range = self._engine.streams.prepare(bags, self._checker.zeros_allowed)
        row_bytes = self._engine.output_bytes(bags, most_bags, frozenset())
        self._checker.check_limit("max_reply_bytes", row_bytes, "bytes of embeddings")
        if limit_bytes is not None and (wanted_bytes := row_bytes + count * self._checker.bytes_an_id) > limit_bytes:
            raise TooLarge(wanted_bytes)

        outputs, first = self._look_up(bags, most_bags, batch, with_requests)
        batch.ids += count
        batch.ids_out_of_range += out_of_range
        for lookup, array in zip(self._unpooled, ids, strict=True):
            values[lookup.result] = outputs[lookup.place.output].reshape(*array.shape, lookup.dim)
        for lookup, (_, lengths, _) in zip(self._pooled, pooled, strict=True):
            rows = outputs[lookup.place.output][first : first + len(lengths), lookup.place.columns]
            values[lookup.result] = rows.contiguous() if self._gpu else np.ascontiguousarray(rows)

    def bags(self, values: dict[str, Array]) -> dict[str, ComputedBags]:
        """Returns the ids that `run` would look up, by feature. They may be out of range."""
        ids = {lookup.place.feature: self._array(lookup.ids, values) for lookup in self._unpooled}
        unpooled = {feature: ComputedBags(array.ravel(), None, None, array.shape) for feature, array in ids.items()}
        return unpooled | {x.place.feature: ComputedBags(*self._bags_of(x, values)) for x in self._pooled}

    def _look_up(self, bags: _native.Bags, samples: int, batch: Batch, with_requests: bool) -> tuple[Any, int]:
        """The computed bags follow the requests as one more of them. Returns the outputs, and their first row."""
        sent = len(batch.bags) if with_requests else 0
        reads = Batch(
            [*batch.bags[:sent], bags],
            [*batch.samples[:sent], samples],
            [*batch.shared[:sent], frozenset()],
            batch.deadlines,
            batch.sequence,
            stored=batch.stored,
        )
        self._engine.run(reads)
        batch.sequence = reads.sequence  # Later rounds read the rows as they were for this one.
        batch.reads += reads.reads
        batch.read_seconds += reads.read_seconds
        if with_requests:
            batch.outputs = reads.outputs
        return reads.outputs, sum(batch.samples[:sent])

    def _bags_of(self, lookup: _Lookup, values: dict[str, Array]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        ids = self._array(lookup.ids, values)
        weights = None if lookup.weights is None else self._array(lookup.weights, values).astype(np.float32).ravel()
        if lookup.lengths is None:
            lengths = np.full(len(ids), ids.shape[1])
        else:
            lengths = self._array(lookup.lengths, values).astype(np.int64).ravel()
        ids = ids.astype(np.int64).ravel()
        has_weights = weights is None or len(weights) == len(ids)
        if not (has_weights and lengths.min(initial=0) >= 0 and sum(lengths.tolist()) == len(ids)):
            raise InvalidArgumentError(
                f"The bags that the model makes for {quoted(lookup.place.feature)} do not fit their {len(ids)} ids. "
                "Check the request's offsets or lengths, and its weights."
            )
        if lookup.padding_id is None:
            return ids, lengths, weights
        kept = ids != lookup.padding_id
        lengths = np.bincount(np.arange(len(lengths)).repeat(lengths)[kept], minlength=len(lengths))
        return ids[kept], lengths, None if weights is None else weights[kept]

    def _check_sign(self, lookup: _Lookup, ids: np.ndarray, batch: Batch) -> None:
        """The kernels take -1 for no row, which a plain PyTorch table does not."""
        if lookup.allows_no_row or ids.min(initial=0) >= 0:
            return
        if not self._checker.zeros_allowed:
            raise self._engine.streams.out_of_range_error(lookup.stream, ids.min())
        batch.ids_out_of_range += int((ids == -1).sum())

    def _array(self, argument: Any, values: dict[str, Array]) -> np.ndarray:
        tensor: Any = values[argument.name] if type(argument) is Ref else argument
        if type(tensor) is np.ndarray:
            return tensor
        if tensor.dtype == torch.bfloat16:
            tensor = tensor.float()
        return self._gpu.download(tensor) if self._gpu else tensor.numpy()
