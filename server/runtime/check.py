"""Checks a request against its model, so that nothing wrong reaches a batch."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple, NoReturn

import numpy as np

from .. import _native
from ..bundle.manifest import Manifest, TensorSpec
from ..devices.batch import SparseRequest
from ..devices.engine import SparseEngine
from ..errors import InvalidArgumentError, ResourceExhaustedError, listed, quoted, suggestion
from ..wire.inputs import LONE_DENSE_NAME, FeatureGroup, Inputs

Call = Literal["predict", "lookup", "pool"]  # The last is a front's lookup on a shard server.
OutOfRange = Literal["error", "zeros"]
_ID_BYTES = 12  # With its weight.
_MISS_BYTES = 200  # What the kernel notes of an id that is not cached, beside its row.
_REPLY_COPIES = 4  # The arrays, their bytes, the message, and its bytes.
_INPUT_COPIES = 2  # Embeddings, and the copy that shared features take.


@dataclass(frozen=True)
class Limits:
    """On one request. Each is named as the setting of `coldrow serve` that changes it."""

    max_samples: int = 2**62
    max_ids: int = 2**62
    max_reply_bytes: int = 2**62


class Request(NamedTuple):
    call: Call
    sparse: SparseRequest
    dense: list[np.ndarray]  # In the order of the model's inputs, with a row for each sample.
    embeddings: tuple[str, ...]  # Those of the features that were sent.
    ids: int
    ids_out_of_range: int
    can_merge: bool  # With other requests of its kind.
    queued_bytes: int  # Its ids, offsets and dense inputs.
    running_bytes: int  # The most that it takes while it runs, beside the dense part's own tensors.
    sequence: int | None = None  # The update to read at, if not the last.


class _Shape(NamedTuple):
    """What follows from a request's names alone. Clients repeat theirs, so it is worked out once."""

    streams: list[np.ndarray]  # For each group.
    embeddings: tuple[str, ...]
    dense: list[tuple[TensorSpec, str]]  # Each input, and the name that it was sent under.


class RequestChecker:
    def __init__(
        self, manifest: Manifest, engine: SparseEngine, limits: Limits, out_of_range: OutOfRange, by_id: set[str]
    ):
        """`by_id` has the features whose ids or weights the dense part reads."""
        self._by_id = by_id
        self._dense = manifest.dense
        self._engine = engine
        self._limits = limits
        self._zeros_allowed = out_of_range == "zeros"
        uses = Counter(embedding.feature for embedding in manifest.embeddings)
        row_bytes = max((table.row_bytes for table in manifest.tables), default=0)
        self._bytes_an_id = max(uses.values(), default=1) * (_MISS_BYTES + row_bytes)
        outputs = manifest.dense.outputs if manifest.dense and manifest.dense.batchable else []
        self._bytes_a_score = sum(np.dtype(spec.dtype).itemsize * math.prod(spec.shape[1:]) for spec in outputs)
        # Not a bound method: that would be a cycle, and keep the model's memory until a collection.
        self._shape_of = functools.lru_cache(256)(functools.partial(_shape_of, manifest, engine.streams.index))

    def check(self, call: Call, inputs: Inputs) -> Request:
        dense, groups, shared = inputs
        names = tuple([(group.names, group.weights is not None) for group in groups])
        shape = self._shape_of(call, names, tuple(dense), shared)
        samples = _count_samples(inputs, shape)
        ids = sum([len(group.values) for group in groups])
        limits = self._limits
        if samples > limits.max_samples or ids > limits.max_ids:
            self._check_limit("max_samples", samples, "samples")
            self._check_limit("max_ids", ids, "ids")
        arrays = [_conform(spec, dense[name], name, samples, name in shared) for spec, name in shape.dense]

        streams = self._engine.streams
        bags = _native.Bags(streams.count, samples)
        for group, targets in zip(groups, shape.streams, strict=True):
            if not bags.add(targets, group.values, group.lengths, group.weights, group.id_counts):
                _explain_lengths(group)
        ids_out_of_range = streams.check_ids(bags, self._zeros_allowed)
        streams.derive(bags)

        sparse = SparseRequest(bags, samples, shared)
        dense_bytes = sum([array.nbytes for array in arrays])
        reply_bytes = self._engine.output_bytes(sparse) + dense_bytes
        for name in shared & self._by_id if call == "predict" else ():  # Each sample gets a copy.
            reply_bytes += 8 * samples * bags.id_count(streams.index[name])
        if reply_bytes > limits.max_reply_bytes:
            self._check_limit("max_reply_bytes", reply_bytes, "bytes of embeddings and dense inputs")
        can_merge = samples > 0 and (call != "predict" or self._suits_a_batch(bags))
        if call == "predict":
            running_bytes = _INPUT_COPIES * reply_bytes + _REPLY_COPIES * samples * self._bytes_a_score
        else:
            running_bytes = _REPLY_COPIES * reply_bytes
        running_bytes += ids * self._bytes_an_id
        queued_bytes = _ID_BYTES * ids + 8 * streams.count * samples + dense_bytes
        return Request(
            call, sparse, arrays, shape.embeddings, ids, ids_out_of_range, can_merge, queued_bytes, running_bytes
        )

    def _suits_a_batch(self, bags: _native.Bags) -> bool:
        assert self._dense
        stream_of = self._engine.streams.index
        for rule in self._dense.merge_rules:
            lengths = bags.lengths(stream_of[rule.feature])
            if lengths.min() < rule.shortest or (rule.longest is not None and lengths.max() > rule.longest):
                return False
            if rule.as_long_as and (lengths != bags.lengths(stream_of[rule.as_long_as])).any():
                return False
        return self._dense.batchable

    def _check_limit(self, name: str, count: int, what: str) -> None:
        if count > getattr(self._limits, name):
            raise ResourceExhaustedError(
                f"The request comes to {count} {what}, and the limit is {getattr(self._limits, name)}. "
                f"Split it, or raise the server's --{name.replace('_', '-')}."
            )


def _shape_of(
    manifest: Manifest,
    stream_of: dict[str, int],
    call: Call,
    groups: tuple[tuple[tuple[str, ...], bool], ...],
    dense_names: tuple[str, ...],
    shared: frozenset[str],
) -> _Shape:
    has_weights: dict[str, bool] = {}
    for names, weighted in groups:
        if not names:
            raise InvalidArgumentError("A group of features in the request has no names.")
        for name in names:
            if name not in stream_of:
                raise InvalidArgumentError(
                    f"The model has no feature {quoted(name)}.{suggestion(name, stream_of)} "
                    f"Its features are {listed(stream_of)}."
                )
            if name in has_weights:
                raise InvalidArgumentError(f"Feature {quoted(name)} is given twice.")
            has_weights[name] = weighted

    if call == "predict" and manifest.dense is None:
        raise InvalidArgumentError("This model has tables but no dense part. Call lookup instead of predict.")
    missing = [f.name for f in manifest.features if f.required and f.name not in has_weights]
    if missing and (call == "predict" or not has_weights):
        raise InvalidArgumentError(
            f"The request lacks the feature(s) {listed(missing)}. For a feature without ids, send lengths of 0."
        )
    if bare := [f.name for f in manifest.features if f.weighted and has_weights.get(f.name) is False]:
        raise InvalidArgumentError(
            f"The feature(s) {listed(bare)} need a weight for each id: send (values, lengths, weights)."
        )
    if unknown := shared - has_weights.keys() - set(dense_names):
        raise InvalidArgumentError(f"`shared` names {listed(sorted(unknown, key=str))}, which the request lacks.")

    return _Shape(
        [np.array([stream_of[name] for name in names], np.int64) for names, _ in groups],
        tuple(embedding.name for embedding in manifest.embeddings if embedding.feature in has_weights),
        _match_dense(manifest, dense_names) if call == "predict" else [],
    )


def _match_dense(manifest: Manifest, names: tuple[str, ...]) -> list[tuple[TensorSpec, str]]:
    assert manifest.dense
    specs = manifest.dense.inputs
    expected = [spec.name for spec in specs]
    given = [name for name in names if name not in manifest.dense.ignored_inputs]
    if given == [LONE_DENSE_NAME] and len(specs) == 1:
        return [(specs[0], LONE_DENSE_NAME)]
    if given == [LONE_DENSE_NAME] and not specs and manifest.dense.ignored_inputs:
        return []
    if unknown := [name for name in given if name not in expected]:
        remedy = f"Send {{name: array}} with {listed(expected)}." if specs else "It takes none: pass None."
        raise InvalidArgumentError(f"The model has no dense input {quoted(unknown[0])}. {remedy}")
    if missing := [name for name in expected if name not in given]:
        raise InvalidArgumentError(f"The request lacks the dense input(s) {listed(missing)}.")
    return [(spec, spec.name) for spec in specs]


def _count_samples(inputs: Inputs, shape: _Shape) -> int:
    counts: list[tuple[int, str, str]] = []
    for group in inputs.groups:
        bags, rest = divmod(len(group.lengths), len(group.names))
        if rest:
            raise InvalidArgumentError(
                f"The features {listed(group.names)} have {len(group.lengths)} lengths, which is not the same "
                "number for each. Give every feature one length for each sample."
            )
        own = group.names[0] if not inputs.shared else None
        for name in group.names if inputs.shared else ():
            if name not in inputs.shared:
                own = name
            elif bags != 1:
                raise InvalidArgumentError(f"Feature {quoted(name)} is shared, so it takes one bag, not {bags}.")
        if own is not None:
            counts.append((bags, "feature", own))
    for spec, name in shape.dense:
        array = inputs.dense[name]
        if name not in inputs.shared and array.ndim == len(spec.shape):
            counts.append((len(array), "the dense input", name))

    for count, kind, name in counts[1:]:
        if count != counts[0][0]:
            raise InvalidArgumentError(
                f"The inputs differ in batch size: {kind} {quoted(name)} has {count} sample(s), but "
                f"{counts[0][1]} {quoted(counts[0][2])} has {counts[0][0]}. "
                "Name an input in `shared` to send it once for all samples."
            )
    return counts[0][0] if counts else 1


def _conform(spec: TensorSpec, array: np.ndarray, name: str, samples: int, shared: bool) -> np.ndarray:
    sample_shape = tuple(spec.shape[1:])
    if array.shape not in ([(1, *sample_shape), sample_shape] if shared else [(samples, *sample_shape)]):
        raise InvalidArgumentError(
            f"The dense input {quoted(spec.name)} has the shape {list(array.shape)}, "
            f"but the model takes {[1 if shared else samples, *sample_shape]}."
        )
    if array.dtype != spec.dtype:
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype)
        if converted.dtype.kind != "f" and not np.array_equal(converted, array):
            raise InvalidArgumentError(
                f"The dense input {quoted(name)} is {spec.dtype}, which cannot hold the {array.dtype} values given."
            )
        array = converted
    return np.broadcast_to(array, (samples, *sample_shape)) if shared else array


def _explain_lengths(group: FeatureGroup) -> NoReturn:
    ids = len(group.values)
    if group.weights is not None and len(group.weights) != ids:
        raise InvalidArgumentError(
            f"The feature(s) {listed(group.names)} have {ids} ids but {len(group.weights)} weights."
        )
    lengths = group.lengths.reshape(len(group.names), -1)
    totals = [sum(row) for row in lengths.tolist()]
    counts = [ids] if len(group.names) == 1 else [] if group.id_counts is None else group.id_counts.tolist()
    for index, name in enumerate(group.names):
        if (lengths[index] < 0).any():
            raise InvalidArgumentError(f"Feature {quoted(name)} has a negative length, {lengths[index].min()}.")
        if index < len(counts) and totals[index] != counts[index]:
            raise InvalidArgumentError(
                f"The lengths of feature {quoted(name)} add up to {totals[index]}, but it has {counts[index]} ids."
            )
    if sum(totals) == ids:
        raise InvalidArgumentError(f"The features {listed(group.names)} need one id count each.")
    raise InvalidArgumentError(
        f"The lengths of the features {listed(group.names)} add up to {sum(totals)}, but there are {ids} ids."
    )
