"""Checks a request against its model, so that nothing wrong reaches a batch."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple, NoReturn

import numpy as np

from .. import _native
from ..bundle.manifest import Manifest, MergeRule
from ..dense.dense_part import DensePart
from ..dense.user_side import Shared, UserSide
from ..devices.engine import SparseEngine
from ..errors import InvalidArgumentError, ResourceExhaustedError, listed, quoted, suggestion
from ..graph.sample_axis.proof import Proof
from ..wire.inputs import FeatureGroup, Inputs
from .dense_inputs import Matched, check_scalar, conform, match_names
from .request import Kind, Request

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


class _Shape(NamedTuple):
    """What follows from a request's names alone. Clients repeat theirs, so it is worked out once."""

    streams: list[np.ndarray]  # For each group.
    embeddings: tuple[str, ...]
    dense: Matched
    shared: Shared


class _Conditions(NamedTuple):
    """Those of a proof that samples stay apart."""

    merge_rules: list[MergeRule]
    fewest_samples: int
    smallest_free_size: int


class RequestChecker:
    def __init__(
        self,
        manifest: Manifest,
        part: DensePart | None,
        engine: SparseEngine,
        limits: Limits,
        out_of_range: OutOfRange,
    ) -> None:
        self._dense = part.spec if part else None
        # The dense part reads the ids or the weights of these features.
        self._by_id = {item.source for item in part.inputs if item.kind in ("values", "weights")} if part else set()
        self._id_sources = part.id_sources() if part else set()
        self._user_sides = part.user_sides if part else None
        self._flat_bags = part.flat_bags if part else ()
        self._conditions = None  # For merging.
        if (spec := self._dense) and spec.batchable:
            self._conditions = _Conditions(spec.merge_rules, spec.fewest_merged_samples, spec.smallest_merged_size)
        self._engine = engine
        self._limits = limits
        self.zeros_allowed = out_of_range == "zeros"
        uses = Counter(embedding.feature for embedding in manifest.embeddings)
        row_bytes = max((table.row_bytes for table in manifest.embedding_tables), default=0)
        self.bytes_an_id = max(uses.values(), default=1) * (_MISS_BYTES + row_bytes)
        outputs = self._dense.outputs if self._dense and self._dense.batchable else []
        self._bytes_a_score = sum(np.dtype(spec.dtype).itemsize * abs(math.prod(spec.shape[1:])) for spec in outputs)
        # Not a bound method: that would be a cycle, and keep the model's memory until a collection.
        records = manifest.catalog.tables if manifest.catalog else []
        stream_of = {name: stream for name, stream in engine.streams.index.items() if name not in records}
        self._shape_of = functools.lru_cache(256)(functools.partial(_shape_of, manifest, stream_of))

    def check(self, kind: Kind, inputs: Inputs, sequence: int, shares_columns: bool = False) -> Request:
        dense, groups, shared = inputs
        names = tuple([(group.names, group.weights is not None) for group in groups])
        shape = self._shape_of(kind, names, tuple(dense), shared)
        samples = _count_samples(inputs, shape)
        ids = sum([len(group.values) for group in groups])
        limits = self._limits
        if samples > limits.max_samples or ids > limits.max_ids:
            self.check_limit("max_samples", samples, "samples")
            self.check_limit("max_ids", ids, "ids")
        free_sizes: dict[int, int] = {}
        arrays = [
            conform(spec, dense[name], samples, name in shared, free_sizes, spec.name in self._id_sources)
            for spec, name in shape.dense.inputs
        ]
        for argument, name in shape.dense.scalars:
            check_scalar(argument, dense[name])

        streams = self._engine.streams
        bags = _native.Bags(streams.count, samples)
        for group, targets in zip(groups, shape.streams, strict=True):
            if not bags.add(targets, group.values, group.lengths, group.weights, group.id_counts):
                _explain_lengths(group)
        out_of_range = streams.prepare(bags, self.zeros_allowed)

        side, is_turned_away, repeated_bytes = None, False, 0
        dense_bytes = sum([array.nbytes for array in arrays])
        reply_bytes = self._engine.output_bytes(bags, samples, shared) + dense_bytes
        if (shared or shares_columns) and kind == "predict":
            for name in shared & self._by_id:  # Each sample gets a copy.
                reply_bytes += 8 * samples * bags.id_count(streams.index[name])
            if self._flat_bags and samples > 1:
                self._refuse_shared_offsets(shape, shared)
            sides = self._user_sides
            if sides and samples > 1 and self._meets(sides.proof, samples, free_sizes, bags):
                side, is_turned_away = sides.find(shape.shared._replace(columns=shares_columns))
            if side:
                repeated_bytes = self._repeated_bytes(side, shape, arrays, bags, samples)
                reply_bytes -= repeated_bytes
                dense_bytes = min(dense_bytes, reply_bytes)
        if reply_bytes > limits.max_reply_bytes:
            self.check_limit("max_reply_bytes", reply_bytes, "bytes of embeddings and dense inputs")
        can_merge, running_bytes = samples > 0, _REPLY_COPIES * reply_bytes
        if kind == "predict" and self._dense:
            can_merge = self._conditions is not None and self._meets(self._conditions, samples, free_sizes, bags)
            running_bytes = _INPUT_COPIES * reply_bytes + _REPLY_COPIES * samples * self._bytes_a_score
        running_bytes += ids * self.bytes_an_id
        queued_bytes = _ID_BYTES * ids + 8 * streams.count * samples + dense_bytes
        key = (self, kind, sequence, side, *free_sizes.values()) if can_merge else None
        return Request(
            kind,
            bags,
            samples,
            shared,
            arrays,
            shape.embeddings,
            ids,
            out_of_range,
            key,
            queued_bytes,
            running_bytes,
            sequence,
            side,
            repeated_bytes,
            "user_side_repeated" if is_turned_away else "",
        )

    def close(self) -> None:
        """Lets go of the dense part's weights."""
        self._user_sides = None

    def check_limit(self, name: str, count: int, what: str) -> None:
        if count > getattr(self._limits, name):
            raise ResourceExhaustedError(
                f"The request comes to {count} {what}, and the limit is {getattr(self._limits, name)}. "
                f"Split it, or raise the server's --{name.replace('_', '-')}."
            )

    def _refuse_shared_offsets(self, shape: _Shape, shared: frozenset[str]) -> None:
        """Offsets that were repeated for each sample would give the whole bag to the last one."""
        once = {spec.name for spec, name in shape.dense.inputs if name in shared}
        for bags in self._flat_bags:
            if (cuts := bags.cuts & shape.shared.dense) and bags.ids & once:
                raise InvalidArgumentError(
                    f"{listed(sorted(cuts))} cuts the flat ids {listed(sorted(bags.ids))} into one bag for each "
                    "sample, so they cannot be shared. Send a bag for each sample, or pad the ids to [batch, length]."
                )

    def _repeated_bytes(
        self, side: UserSide, shape: _Shape, arrays: list[np.ndarray], bags: _native.Bags, samples: int
    ) -> int:
        """The copies of shared inputs that the samples do without."""
        engine, features = self._engine, shape.shared.features - side.repeated
        saved = engine.output_bytes(bags, samples, features) - engine.output_bytes(bags, samples, frozenset())
        for name in features & self._by_id:
            saved += 8 * (samples - 1) * bags.id_count(engine.streams.index[name])
        for (spec, _), array in zip(shape.dense.inputs, arrays, strict=True):
            if spec.name in shape.shared.dense and spec.name not in side.repeated:
                saved += array.nbytes - array[0].nbytes
        return saved

    def _meets(self, proof: Proof | _Conditions, samples: int, free_sizes: dict[int, int], bags: _native.Bags) -> bool:
        """Tells whether the request meets the conditions of the proof that samples stay apart."""
        if samples < proof.fewest_samples:
            return False
        if free_sizes and min(free_sizes.values()) < proof.smallest_free_size:
            return False
        stream_of = self._engine.streams.index
        for rule in proof.merge_rules:
            lengths = bags.lengths(stream_of[rule.feature])
            if lengths.min() < rule.shortest or (rule.longest is not None and lengths.max() > rule.longest):
                return False
            if rule.as_long_as and (lengths != bags.lengths(stream_of[rule.as_long_as])).any():
                return False
        return True


def _shape_of(
    manifest: Manifest,
    stream_of: dict[str, int],
    kind: Kind,
    groups: tuple[tuple[tuple[str, ...], bool], ...],
    dense_names: tuple[str, ...],
    shared: frozenset[str],
) -> _Shape:
    has_weights: dict[str, bool] = {}
    for names, weighted in groups:
        if not names:
            raise InvalidArgumentError("A group of features in the request has no names.")
        for name in names:
            if name not in stream_of and manifest.dense and name in [spec.name for spec in manifest.dense.inputs]:
                raise InvalidArgumentError(f"{quoted(name)} is a tensor that the model takes. Send it under `dense`.")
            if name not in stream_of:
                raise InvalidArgumentError(
                    f"The model has no feature {quoted(name)}.{suggestion(name, stream_of)} "
                    f"Its features are {listed(stream_of)}."
                )
            if name in has_weights:
                raise InvalidArgumentError(f"Feature {quoted(name)} is given twice.")
            has_weights[name] = weighted

    if kind == "predict" and manifest.dense is None:
        raise InvalidArgumentError("This model has tables but no dense part. Call lookup instead of predict.")
    if kind == "predict" and (computed := [f.name for f in manifest.features if f.computed and f.name in has_weights]):
        raise InvalidArgumentError(f"The model computes {listed(computed)} from its inputs. Send only those inputs.")
    missing = [f.name for f in manifest.features if f.required and f.name not in has_weights]
    if missing and (kind == "predict" or not has_weights):
        raise InvalidArgumentError(
            f"The request lacks the feature(s) {listed(missing)}. For a feature without ids, send lengths of 0."
        )
    if bare := [f.name for f in manifest.features if f.weighted and has_weights.get(f.name) is False]:
        raise InvalidArgumentError(
            f"The feature(s) {listed(bare)} need a weight for each id: send (values, lengths, weights)."
        )
    if unknown := shared - has_weights.keys() - set(dense_names):
        raise InvalidArgumentError(f"`shared` names {listed(sorted(unknown, key=str))}, which the request lacks.")

    dense = match_names(manifest.dense, dense_names) if kind == "predict" and manifest.dense else Matched([], [])
    shared_dense = frozenset(spec.name for spec, name in dense.inputs if name in shared and spec.shape[:1] == [-1])
    return _Shape(
        [np.array([stream_of[name] for name in names], np.int64) for names, _ in groups],
        tuple(embedding.name for embedding in manifest.embeddings if embedding.feature in has_weights),
        dense,
        Shared(frozenset(f.name for f in manifest.features if f.required and f.name in shared), shared_dense),
    )


def _count_samples(inputs: Inputs, shape: _Shape) -> int:
    counts: list[tuple[int, str, str]] = []
    for group in inputs.groups:
        bags, rest = divmod(len(group.lengths), len(group.names))
        if rest:
            raise InvalidArgumentError(
                f"The features {listed(group.names)} have {len(group.lengths)} lengths, which is not the same "
                "number for each. Give every feature one length for each sample."
            )
        counted = group.names[0] if not inputs.shared else None
        for name in group.names if inputs.shared else ():
            if name not in inputs.shared:
                counted = name
            elif bags != 1:
                raise InvalidArgumentError(f"Feature {quoted(name)} is shared, so it takes one bag, not {bags}.")
        if counted is not None:
            counts.append((bags, "feature", counted))
    for spec, name in shape.dense.inputs:
        array = inputs.dense[name]
        if name not in inputs.shared and array.ndim == len(spec.shape) and spec.shape[:1] == [-1]:
            counts.append((len(array), "the dense input", name))

    for count, kind, name in counts[1:]:
        if count != counts[0][0]:
            raise InvalidArgumentError(
                f"The inputs differ in batch size: {kind} {quoted(name)} has {count} sample(s), but "
                f"{counts[0][1]} {quoted(counts[0][2])} has {counts[0][0]}. "
                "Name an input in `shared` to send it once for all samples."
            )
    return counts[0][0] if counts else 1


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
