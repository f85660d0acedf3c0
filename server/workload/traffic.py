"""Valid requests for a model, made from its metadata, with ids that are drawn or come from a trace."""

import copy
import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..bundle.recipe import Recipe
from ..errors import InvalidArgumentError, listed, quoted
from ..protos import coldrow_v1_pb2 as pb
from ..wire.inputs import FeatureGroup, Inputs
from ..wire.messages import NUMPY_TYPES, write_inputs
from .dense_inputs import DenseMaker
from .feature_flags import check_names
from .ids import Bags, Block, IdSampler, TraceCounts, fold_ids

if TYPE_CHECKING:
    from .traces.reader import Trace

# A block is made between two sends, so it must take no more than a millisecond or two.
_BLOCK_VALUES = 8192
_MAX_BLOCK_REQUESTS = 64
_MAX_REQUEST_VALUES = 1 << 26


@dataclass(frozen=True)
class Candidates:
    """Says where the candidates of rank requests come from, and how many of them are asked back."""

    items: Path  # A file of item ids.
    column: str = ""  # Its column with the ids, by name or number, if that is not "item_id" or the only one.
    zipf: float = 0.8  # The popularity of its distinct ids.
    in_order: bool = False  # The file is a log of real traffic, and is sent once as it is.
    top_k: int | None = None
    by: str = ""


@dataclass(frozen=True)
class Traffic:
    """Describes the requests to make: their size, and where their ids come from."""

    batch: int = 1  # Samples a request.
    zipf: float = 1.05  # An exponent of 0 gives uniform ids.
    # Mean ids a bag, by feature, with "" for all others. The default is that of the model's example batch.
    bag_lengths: Mapping[str, float] = field(default_factory=dict)
    shared: tuple[str, ...] = ()  # Features and dense inputs that are sent once a request.
    trace: Path | None = None  # Ids are drawn for the features that the trace lacks.
    trace_format: str = "auto"
    trace_columns: str = ""
    seed: int = field(default_factory=lambda: int(np.random.default_rng().integers(2**32)))
    candidates: Candidates | None = None  # With these, a request ranks `batch` of them for one user.

    def open_trace(self, features: list[str]) -> "Trace":
        from .traces.reader import Trace

        assert self.trace
        return Trace(self.trace, features, format=self.trace_format, columns=self.trace_columns)

    def without_trace(self, seed: int) -> "Traffic":
        return dataclasses.replace(self, trace=None, trace_format="auto", trace_columns="", seed=seed)


class Requests:
    """Iterates over serialized requests for `method`. Drawn ids never end, and a trace ends with its last row.

    Processes that share the traffic each take one `part`. `version` 0 is the one being served.
    """

    def __init__(self, model: pb.ModelMetadata, traffic: Traffic, *, version: int = 0, part: int = 0, parts: int = 1):
        self.method = "Predict" if model.outputs else "Lookup"
        self.counts = TraceCounts()
        self._model, self._traffic, self._version, self._part = model, traffic, version, (part, parts)
        self._rng = np.random.default_rng([traffic.seed, part])
        recipe = recipe_of(model)
        self._features = [_with_limit(feature, recipe) for feature in model.features if not feature.computed]
        names = [feature.name for feature in self._features]
        check_names("--shared", traffic.shared, [*names, *(tensor.name for tensor in model.dense_inputs)])
        self._maker = None
        if recipe:
            inputs = {t.name: (NUMPY_TYPES[t.dtype], list(t.declared_shape)) for t in model.dense_inputs}
            tables = {embedding.feature: embedding.table for embedding in model.embeddings}
            self._maker = DenseMaker(
                recipe, inputs, tables, self.counts, traffic.zipf, traffic.bag_lengths, traffic.shared
            )
            names += [field.name for field in self._maker.fields]
        self._names = names
        check_names("--bag-length", traffic.bag_lengths.keys() - {""}, names)
        self.trace = traffic.open_trace(names) if traffic.trace else None
        if not traffic.trace and (traffic.trace_columns or traffic.trace_format != "auto"):
            raise InvalidArgumentError("--trace-columns and --trace-format describe a trace. Give --trace too.")

        # The features of one group on the wire agree in being shared and in having weights.
        traced = self.trace.features if self.trace else []
        kinds: dict[tuple[bool, bool, bool], list[Any]] = {}
        for feature in self._features:
            key = (feature.name in traffic.shared, feature.weighted, feature.name in traced)
            kinds.setdefault(key, []).append(feature)
        self._groups = [_GroupMaker(model, recipe, traffic, features, *key) for key, features in kinds.items()]

        dense_values = traffic.batch * sum(abs(int(np.prod(tensor.shape[1:]))) for tensor in model.dense_inputs)
        if self._maker:
            dense_values = self._maker.count_values(traffic.batch, dict.fromkeys(names, traffic.batch))
        values = dense_values + sum(group.bags * np.maximum(group.means, 1).sum() for group in self._groups)
        if traffic.batch < 1 or values > _MAX_REQUEST_VALUES:
            raise InvalidArgumentError(
                f"A request would have {traffic.batch} samples and {values:,.0f} values. "
                f"Give a --batch and --bag-length that come to 1 to {_MAX_REQUEST_VALUES:,}."
            )
        self._block_requests = int(np.clip(_BLOCK_VALUES // max(1, values), 1, _MAX_BLOCK_REQUESTS))

    @property
    def model_name(self) -> str:
        return self._model.name

    @property
    def version(self) -> int:
        return self._version

    def without_trace(self) -> "Requests":
        """Requests of the same shape that use up neither the trace nor this one's random numbers."""
        traffic = self._traffic.without_trace(seed=self._traffic.seed + 2**64)
        return Requests(self._model, traffic, version=self._version, part=self._part[0])

    def notes(self, names_drawn: bool = True) -> list[str]:
        """What a reader of the results should know about these requests."""
        drawn = [name for name in self._names if self.trace and name not in self.trace.features]
        notes = (
            [f"The trace has no column for {listed(drawn, 5)}, whose ids were drawn at random."]
            if drawn and names_drawn
            else []
        )
        return notes + trace_notes(*dataclasses.astuple(self.counts))

    def __iter__(self) -> Iterator[bytes]:
        return (message.SerializeToString() for message in self.messages())

    def messages(self) -> Iterator[Any]:
        kind = pb.PredictRequest if self.method == "Predict" else pb.LookupRequest
        for inputs in self.inputs():
            message = kind(model=self._model.name, version=self._version)
            write_inputs(message, inputs)
            yield message

    def inputs(self) -> Iterator[Inputs]:
        return (inputs for inputs, _ in self.sized_inputs())

    def sized_inputs(self) -> Iterator[tuple[Inputs, int]]:
        """Yields each request with its number of samples, which is smaller where a block of a trace ends."""
        batch, rows = self._traffic.batch, self._traffic.batch * self._block_requests
        for block in self.trace.blocks(rows, *self._part) if self.trace else itertools.repeat({}):
            block = self._fit_to_model(block)
            whole, rest = divmod(len(next(iter(block.values())).lengths) if block else rows, batch)
            if whole:
                yield from self._block(block, 0, whole, batch)
            if rest:
                yield from self._block(block, whole * batch, 1, rest)

    def _block(self, block: Block, first_row: int, requests: int, batch: int) -> Iterator[tuple[Inputs, int]]:
        shared = frozenset(self._traffic.shared)
        dense = {
            tensor.name: self._dense(tensor, requests, 1 if tensor.name in shared else batch)
            for tensor in (() if self._maker else self._model.dense_inputs)
        }
        groups = [group.make(block, first_row, requests, batch, self._rng) for group in self._groups]
        fields = {f.name: block[f.name] for f in self._maker.fields if f.name in block} if self._maker else {}
        for number in range(requests):
            request_groups = [next(group) for group in groups]
            arrays = {name: array[number] for name, array in dense.items()}
            if self._maker:
                traced = {name: _rows(bags, first_row + number * batch, batch) for name, bags in fields.items()}
                arrays = self._maker.make(batch, id_counts(request_groups), traced, self._rng)
            yield Inputs(arrays, request_groups, shared), batch

    def _dense(self, tensor: Any, requests: int, batch: int) -> np.ndarray:
        dtype, shape = NUMPY_TYPES[tensor.dtype], (requests, batch, *map(abs, tensor.shape[1:]))
        # Integers may be indices, and metadata gives no range for them.
        values = self._rng.random(shape, np.float32) if dtype.kind == "f" else self._rng.integers(2, size=shape)
        return values.astype(dtype, copy=False)

    def _fit_to_model(self, block: Block) -> Block:
        """Folds a trace's ids into their tables' ranges, and cuts its bags to the longest length allowed."""
        fitted = dict(block)
        for feature in self._features if block else ():
            if feature.name in block:
                values, lengths = block[feature.name]
                if feature.max_length and (cut := int(np.count_nonzero(lengths > feature.max_length))):
                    kept = np.minimum(lengths, feature.max_length)
                    values, lengths = values[_spans(np.cumsum(lengths) - lengths, kept)], kept
                    self.counts.cut_bags += cut
                if feature.id_limit:
                    values, folded = fold_ids(values, feature.id_limit)
                    self.counts.folded_ids += folded
                self.counts.ids += len(values)
                fitted[feature.name] = Bags(values, lengths)
        return fitted


class _GroupMaker:
    """Makes one `FeatureGroup` for each request of a block, with a few numpy calls for them all."""

    def __init__(
        self,
        model: pb.ModelMetadata,
        recipe: Recipe | None,
        traffic: Traffic,
        features: list[Any],
        shared: bool,
        weighted: bool,
        traced: bool,
    ) -> None:
        self._names = tuple(feature.name for feature in features)
        self._shared, self._weighted, self._traced = shared, weighted, traced
        self.bags = 1 if shared else traffic.batch
        self.means = np.array(
            [bag_length(f.name, f.example_length, f.max_length, traffic.bag_lengths) for f in features]
        )
        table_of = {embedding.feature: embedding.table for embedding in model.embeddings}
        rows_of = {table.name: table.rows for table in model.tables}
        tables = [table_of.get(name, name) for name in self._names]
        usual = {field.input: field.id_limit for field in recipe.fields if field.is_feature} if recipe else {}
        rows = [
            f.id_limit or usual.get(f.name) or rows_of.get(table) or 1
            for f, table in zip(features, tables, strict=True)
        ]
        self._sampler = IdSampler(rows, traffic.zipf, [zlib.crc32(table.encode()) for table in tables])

    def make(
        self, block: Block, first_row: int, requests: int, batch: int, rng: np.random.Generator
    ) -> Iterator[FeatureGroup]:
        shape = (requests, len(self._names), 1 if self._shared else batch)
        if self._traced:
            columns = [block[name] for name in self._names]
            lengths = np.stack([column.lengths for column in columns])
            starts = np.cumsum(lengths).reshape(lengths.shape) - lengths
            # A shared feature takes the bag of its request's first row.
            rows = first_row + batch * np.arange(requests)[:, None] + np.arange(shape[2])
            lengths, starts = (array[:, rows].transpose(1, 0, 2) for array in (lengths, starts))
            values = np.concatenate([column.values for column in columns])[_spans(starts.ravel(), lengths.ravel())]
        else:
            whole, fraction = np.divmod(self.means[:, None], 1)
            lengths = np.broadcast_to(whole.astype(np.int32), shape)
            if fraction.any():
                lengths = lengths + (rng.random(shape) < fraction)
            tables = np.repeat(np.tile(np.arange(shape[1]), requests), lengths.sum(2).ravel())
            values = self._sampler.draw(tables, rng)
        weights = rng.random(len(values), np.float32) if self._weighted else None
        lengths = lengths.reshape(requests, -1)
        for bag_lengths, (start, end) in zip(lengths, itertools.pairwise([0, *lengths.sum(1).cumsum()]), strict=True):
            yield FeatureGroup(
                self._names, values[start:end], bag_lengths, None if weights is None else weights[start:end]
            )


def recipe_of(model: pb.ModelMetadata) -> Recipe | None:
    """Returns None for a model whose metadata is enough to make up requests from."""
    if model.recipe:
        return Recipe.model_validate_json(model.recipe)
    shapes = [list(tensor.declared_shape) for tensor in model.dense_inputs if tensor.declared_shape]
    if any(feature.computed for feature in model.features) or any(s[0] != -1 or min(s) < -1 for s in shapes):
        raise InvalidArgumentError(
            f"Requests for {quoted(model.name)} cannot be made up: at export, the model refused those that were "
            "tried. Send requests of your own with coldrow.Client, and read the figures with `coldrow status`."
        )
    return None


def id_counts(groups: list[FeatureGroup]) -> dict[str, int]:
    return {
        name: int(count)
        for group in groups
        for name, count in zip(group.names, group.lengths.reshape(len(group.names), -1).sum(1), strict=True)
    }


def _with_limit(feature: Any, recipe: Recipe | None) -> Any:
    """A feature that reaches its tables through the graph has its limit in the recipe."""
    for id_field in recipe.fields if recipe else ():
        if id_field.is_feature and id_field.input == feature.name and not id_field.takes_any_id:
            feature = copy.copy(feature)
            feature.id_limit = min(id_field.id_limit, feature.id_limit or id_field.id_limit)
    return feature


def _rows(bags: Bags, first: int, count: int) -> Bags:
    start, lengths = bags.lengths[:first].sum(), bags.lengths[first : first + count]
    return Bags(bags.values[start : start + lengths.sum()], lengths)


def _spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The positions in each span, end to end."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def bag_length(name: str, usual: float, longest: int, wanted: Mapping[str, float]) -> float:
    longest = longest or _MAX_REQUEST_VALUES
    length = wanted.get(name, min(wanted.get("", usual or 1), longest))
    if not 0 <= length <= longest:
        raise InvalidArgumentError(f"Feature {quoted(name)} takes bags of 0 to {longest} ids, not {length:g}.")
    return float(length)


def trace_notes(trace_ids: int, folded_ids: int, cut_bags: int) -> list[str]:
    """What was changed in a trace to make it fit the model."""
    notes = []
    if folded_ids:
        share = 100 * folded_ids / trace_ids
        notes.append(f"{share:.3g}% of the trace's ids were beyond their table, and were taken modulo its rows.")
    if cut_bags:
        notes.append(f"{cut_bags:,} of the trace's bags were cut to the longest length that the model takes.")
    return notes
