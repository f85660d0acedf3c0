"""The manifest: what a bundle holds, and how features, tables and the dense part connect."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import Field, model_serializer, model_validator

from .. import _native
from ..errors import InvalidArgumentError, listed, quoted, suggestion
from ..wire.lineage import MOST_LINEAGE_BYTES
from .catalog_spec import CatalogSpec, StoredEmbedding
from .documents import Document, FileName, Record
from .encoding import MAX_DIM, RowType, codes_per_byte, row_bytes
from .fields import Count, Name, Pooling, TensorSpec, TensorType
from .recipe import Recipe

MANIFEST_NAME = "manifest.json"
BUCKETS = 1 << 16  # A virtual table's ids are hashed into this many buckets, and each shard has a range of them.
MOST_RUN_KEYS = 2**32 - 1

Storage = Literal["ssd", "cpu", "cuda"]
STORAGES: tuple[Storage, ...] = get_args(Storage)
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)
TENSOR_TYPES: tuple[TensorType, ...] = get_args(TensorType)

Width = Annotated[int, Field(gt=0, le=MAX_DIM)]


FileId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
# Each table's name maps to one storage, or to one for each of its shards.
Storages = Mapping[str, Storage | Sequence[Storage]]


class _Viewed(Record):
    """Leaves `held_by` and `part` out of stored manifests. Only a process's view of a version (parts.py) sets them."""

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: Any) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value is not None or key not in ("held_by", "part")}


class Part(Record):
    shard: Count | None  # A front has None here.
    count: Count
    whole: str  # This is the digest of the whole manifest, of which the part is a view.
    bands: list[Count] = []  # On a shard server, each embedding is one band of its table.
    id_maps: dict[Name, str] = {}  # A shard server lacks the id maps, and knows only their names.


class FileSpec(Record):
    file: FileName
    size_bytes: Count
    crc32c: int


class IndexSpec(Record):
    """Finds the ids of a virtual table's shard. docs/format.md has the arrays."""

    data: FileSpec
    first_hash: Annotated[int, Field(ge=0, lt=2**64)]
    shift: Annotated[int, Field(ge=0, le=48)]
    groups: Count
    twins: Count


class LayoutSpec(Record):
    """A table file with a copy of some of a shard's rows, in the order in which traffic reads them."""

    file: FileName
    file_id: FileId
    rows: Annotated[int, Field(gt=0, lt=2**32)]
    index: FileSpec


class KeySetSpec(Record):
    """The shape of the arrays that hold some sorted keys."""

    first: Annotated[int, Field(ge=0, lt=2**64)] = 0
    shift: Annotated[int, Field(ge=0, le=57)] = 0
    groups: Annotated[int, Field(ge=0, le=MOST_RUN_KEYS)] = 0
    count: Annotated[int, Field(ge=0, le=MOST_RUN_KEYS)] = 0

    @property
    def size_bytes(self) -> int:
        return _native.KeySet.bytes_for(self.shift, self.groups, self.count)


class RunSpec(Record):
    """Changed rows of one shard, which replace those of the shard and of its older runs."""

    file: FileName
    file_id: FileId
    index: FileSpec
    written: KeySetSpec
    deleted: KeySetSpec
    first_sequence: Annotated[int, Field(ge=0, lt=2**62)]  # It has no earlier live update. 0 if it has a delta's rows.
    total_rows: Count  # Of the shard with this run and the older ones. In a large virtual shard, it is an estimate.
    pooled: bool = False  # Whether the catalog's vectors have its rows.

    @property
    def rows(self) -> int:
        return self.written.count

    @model_validator(mode="after")
    def _index_fits(self) -> Self:
        if not 0 < self.index.size_bytes == self.written.size_bytes + self.deleted.size_bytes:
            raise ValueError(f"the index of {self.file} does not fit it")
        return self


class ShardSpec(_Viewed):
    """A range of a table's rows and columns, stored in one file."""

    file: FileName
    # The id names the contents, across versions and hosts. The file's header repeats it.
    file_id: FileId
    first_row: Count
    rows: Count
    first_column: Count
    columns: Width
    storage: Storage
    layout: LayoutSpec | None = None
    runs: list[RunSpec] = []  # The oldest run comes first.
    # Only a virtual table's shards use the next two fields.
    first_bucket: Annotated[int, Field(ge=0, lt=BUCKETS)] = 0
    index: IndexSpec | None = None
    held_by: Count | None = None  # This names the shard server that holds the shard, unless this process does.

    @property
    def is_held(self) -> bool:
        return self.held_by is None

    @property
    def total_rows(self) -> int:
        return self.runs[-1].total_rows if self.runs else self.rows

    def files(self) -> list[str]:
        return [shard.file for shard in self.row_files()] + [spec.file for spec in self.small_files()]

    def row_files(self) -> list["ShardSpec"]:
        """Returns the shard, and the files of its layout and its runs."""
        return [self, *(self.file_of(spec) for spec in (self.layout, *self.runs) if spec)]

    def file_of(self, spec: LayoutSpec | RunSpec) -> "ShardSpec":
        """Describes the table file of the layout or of a run as if that were a shard."""
        own = {"file": spec.file, "file_id": spec.file_id, "rows": spec.rows}
        return self.model_copy(update=own | {"layout": None, "runs": []})

    def small_files(self) -> list[FileSpec]:
        return ([self.index.data] if self.index else []) + [spec.index for spec in (self.layout, *self.runs) if spec]

    @model_validator(mode="after")
    def _layout_fits(self) -> Self:
        if layout := self.layout:
            size_bytes = 12 * -(-self.rows // 64) + 4 * layout.rows
            if self.index or layout.rows > self.rows or layout.index.size_bytes != size_bytes:
                raise ValueError(f"the layout of {self.file} does not fit it")
        return self


class DeltaSpec(Record):
    """Rows that replace those of the shards, and of earlier deltas. Format version 1 has these in the place of runs."""

    ids: FileSpec  # The file has an int64 id for each row, followed by the deleted ids.
    time: Count
    shards: list[ShardSpec]  # There is one shard for each band of columns.

    @property
    def rows(self) -> int:
        return self.shards[0].rows


class EvictionSpec(Record):
    """A rule with a zero is off. `count_and_timestamp` needs both of its rules to hold."""

    kind: Literal["count", "timestamp", "count_and_timestamp", "l2_norm", "feature_score"]
    threshold: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    decay_rate: Annotated[float, Field(ge=0, le=1)] = 1
    ttl_minutes: Annotated[float, Field(ge=0, le=1e9)] = 0
    keep_rows: Count = 0
    trigger_rows: Count = 0


class TableSpec(Record):
    name: Name
    rows: Count
    dim: Width
    dtype: RowType
    shards: list[ShardSpec]
    deltas: list[DeltaSpec] = []  # The oldest delta comes first.
    eviction: EvictionSpec | None = None
    fixed: bool = False  # The export named its storage, so the planner leaves it.
    has_dense_copy: bool = False  # The dense part holds its rows too, where no update could reach them.

    @property
    def virtual(self) -> bool:
        """In a virtual table any int64 is an id, and `rows` counts only the rows that the shards store."""
        return self.shards[0].index is not None

    @property
    def runs(self) -> list[RunSpec]:
        return [run for shard in self.shards for run in shard.runs]

    @property
    def total_rows(self) -> int:
        """Unlike `rows`, this counts the ids that runs have added to a virtual table or deleted from it."""
        return sum(shard.total_rows for shard in self.shards) if self.virtual else self.rows

    @property
    def holds_records(self) -> bool:
        """Whether it is part of the catalog, and not an embedding table."""
        return self.dtype == "raw"

    @property
    def is_whole(self) -> bool:
        return all(shard.is_held for shard in self.shards)

    @property
    def size_bytes(self) -> int:
        runs = (shard.file_of(run) for shard in self.shards for run in shard.runs)
        return sum(map(self.shard_bytes, [*self._all_shards(), *runs]))

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.dtype, self.dim)

    @property
    def storage(self) -> Storage | list[Storage]:
        storages = [shard.storage for shard in self.shards]
        return storages[0] if len(set(storages)) == 1 else storages

    def with_storage(self, storage: Storage | Sequence[Storage]) -> Self:
        """Returns a copy with that storage, or this very table if the storage does not suit it."""
        storages = [storage] * len(self.shards) if isinstance(storage, str) else list(storage)
        if len(storages) != len(self.shards) or (self.virtual and "cuda" in storages):
            return self
        shards = [shard.model_copy(update={"storage": new}) for shard, new in zip(self.shards, storages, strict=True)]
        changes = {"storage": "ssd" if "ssd" in storages else "cpu"}
        deltas = [
            d.model_copy(update={"shards": [s.model_copy(update=changes) for s in d.shards]}) for d in self.deltas
        ]
        return self.model_copy(update={"shards": shards, "deltas": deltas})

    def with_shards(self, shards: list[ShardSpec]) -> Self:
        """A virtual table's rows are numbered anew, as a rewritten shard may have more or fewer."""
        if not self.virtual:
            return self.model_copy(update={"shards": shards})
        *firsts, rows = itertools.accumulate((shard.rows for shard in shards), initial=0)
        shards = [shard.model_copy(update={"first_row": first}) for shard, first in zip(shards, firsts, strict=True)]
        return self.model_copy(update={"shards": shards, "rows": rows})

    def held_shards(self) -> list[ShardSpec]:
        """Returns the shards of the table and of its deltas, except those that another server holds."""
        return [shard for shard in self._all_shards() if shard.is_held]

    def row_files(self) -> list[ShardSpec]:
        return [file for shard in self.held_shards() for file in shard.row_files()]

    def _all_shards(self) -> list[ShardSpec]:
        return [*self.shards, *(shard for delta in self.deltas for shard in delta.shards)]

    def small_files(self) -> list[FileSpec]:
        return [
            *(spec for shard in self.held_shards() for spec in shard.small_files()),
            *(delta.ids for delta in self.deltas),
        ]

    def files(self) -> list[str]:
        return [*(shard.file for shard in self.row_files()), *(spec.file for spec in self.small_files())]

    def band_spans(self) -> list[tuple[int, int]]:
        """The first column and the width of each band."""
        return [(band[0].first_column, band[0].columns) for band in self.column_bands()]

    def shard_bytes(self, shard: ShardSpec) -> int:
        return shard.rows * row_bytes(self.dtype, shard.columns)

    def column_bands(self) -> list[list[ShardSpec]]:
        """The shards that share their columns, left to right, each band from top to bottom."""
        bands: dict[int, list[ShardSpec]] = {}
        for shard in sorted(self.shards, key=lambda s: (s.first_column, s.first_bucket, s.first_row, s.rows)):
            bands.setdefault(shard.first_column, []).append(shard)
        return list(bands.values())

    @model_validator(mode="after")
    def _shards_tile_the_table(self) -> Self:
        column, sound = 0, True
        for band in self.column_bands():
            row, width = 0, band[0].columns
            for shard in band:
                sound &= (shard.first_row, shard.first_column, shard.columns) == (row, column, width)
                row += shard.rows
            sound &= row == self.rows and width % codes_per_byte(self.dtype) == 0
            column += width
        if not sound or column != self.dim:
            raise ValueError(f"the shards of table {self.name!r} do not cover it exactly")
        if self.deltas and (self.runs or any(shard.runs for delta in self.deltas for shard in delta.shards)):
            raise ValueError(f"table {self.name!r} has both deltas and runs")
        for delta in self.deltas:
            spans = [(s.first_column, s.columns) for s in delta.shards if s.rows == delta.rows and not s.index]
            if spans != self.band_spans() or delta.ids.size_bytes % 8 or delta.ids.size_bytes < 8 * delta.rows:
                raise ValueError(f"a delta of table {self.name!r} does not fit it")
        if sum(delta.ids.size_bytes // 8 for delta in self.deltas) >= 2**32 - 2:
            raise ValueError(f"the deltas of table {self.name!r} have more ids than their index holds")
        return self

    @model_validator(mode="after")
    def _buckets_are_in_order(self) -> Self:
        firsts = [shard.first_bucket for shard in self.shards]
        in_order = firsts == sorted({0, *firsts})
        for shard in self.shards if any(shard.index for shard in self.shards) else ():
            index = shard.index
            sound = index and index.data.size_bytes == 16 * index.twins + 4 * (index.groups + 1) + 2 * shard.rows
            if not (sound and shard.columns == self.dim and shard.storage != "cuda" and in_order):
                raise ValueError(f"the shards of virtual table {self.name!r} do not fit their buckets or indexes")
        return self


class FeatureSpec(Record):
    name: Name
    # This is False for a feature that the example batch had but the model never reads. Requests may still send it.
    required: bool = True
    # Whether requests must give a weight for each id.
    weighted: bool = False
    # This is the example batch's mean bag length, which generated traffic imitates.
    example_length: float = 1.0
    # The graph computes its ids, so a prediction does not send it. A lookup may.
    computed: bool = False


class RemapSpec(Record):
    """Turns a request's ids into rows. Its arrays are in the tensors file, under `<key>.<part>`.

    - `direct`: id i is row `rows[i]`, or nothing if that is -1. For pruned tables.
    - `sorted`: id `ids[i]` is row `rows[i]`, and any other id is row `default_row`.
    - `hashed`: as `sorted`, but any other id is row `starts[b] + murmur3(x) % sizes[b]`, as in TorchRec's
      hash ZCH. Its bucket b is `id // bucket_ids`, or `id % len(sizes)` if `bucket_ids` is 0. x is the
      id, or with `divides` the other result of that division.
    """

    kind: Literal["direct", "sorted", "hashed"]
    key: Name
    default_row: Annotated[int, Field(ge=-1, lt=2**48)] = -1
    bucket_ids: Annotated[int, Field(ge=0, lt=2**63)] = 0
    divides: bool = False


class EmbeddingSpec(Record):
    """One feature looked up in one table: an output of `lookup`, and an input of the dense part."""

    name: Name
    feature: Name
    table: Name
    pooling: Pooling
    weighted: bool = False  # The weights are those of the request.
    position_weights: Name | None = None  # This is a key in the tensors file.
    remap: RemapSpec | None = None

    def as_stored(self, feature: str | None) -> StoredEmbedding:
        weighted = self.weighted or self.position_weights is not None
        return StoredEmbedding(
            embedding=self.name, table=self.table, pooling=self.pooling, weighted=weighted, feature=feature
        )


class Argument(Record):
    """A tensor or a scalar in the call that the model was exported with."""

    path: Name  # Its parameter's name, and then the keys, fields and indices that lead to it, joined by dots.
    position: Count | None  # Of its parameter, unless that is keyword-only.
    input: Name | None = None  # The dense input that it is. None for a scalar, which the trace has fixed to `value`.
    value: bool | int | float | str | None = None
    is_optional: bool = False  # Whether a call that leaves the scalar out means `value`.


class MergeRule(Record):
    """What the dense part takes for granted of a feature's bags."""

    feature: Name
    shortest: int = 0
    longest: int | None = None
    as_long_as: Name | None = None  # Each bag must be as long as the same sample's bag of this other feature.


DenseType = Literal["fp32", "bf16", "int8"]


class ScoreChange(Record):
    """What a lower precision did to one output, on the validation batches of its export."""

    output: Name
    values: Count
    score_change: float  # The root mean square of the differences, as a share of the scores' standard deviation.
    order_change: float  # The share of pairs of scores that are no longer in their order.
    largest_change: float

    def __str__(self) -> str:
        return (
            f"the {self.values:,} validation scores of {quoted(self.output)} move by {self.score_change:.2%} of their "
            f"standard deviation, and by at most {self.largest_change:.2g}. {self.order_change:.2%} of their pairs "
            "change order"
        )


class DenseSpec(Record):
    graph: FileSpec
    weights: FileSpec
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    # Tensors of the example batch that the model never reads, such as labels. They may be sent.
    ignored_inputs: list[Name] = []
    # Whether every output has a row for each sample, which depends on that sample alone.
    batchable: bool
    # A request that breaks a rule runs alone, or it could shift the rows of the others in its batch.
    merge_rules: list[MergeRule] = []
    # A request of fewer samples runs alone, as the model treats a lone sample differently.
    fewest_merged_samples: Annotated[int, Field(ge=1, le=2)] = 1
    # So does a request with a smaller free size.
    smallest_merged_size: Annotated[int, Field(ge=1, le=2)] = 1
    # True or False settles whether requests merge. With None, the graph is analysed each time that it loads.
    merge: bool | None = None
    arguments: list[Argument] = []
    recipe: Recipe | None = None  # This says how to make up requests, where the inputs' shapes do not tell.
    dtype: DenseType = "fp32"  # Large linear layers multiply in this type on a CPU. Their stored weights are fp32.
    changes: list[ScoreChange] = []


class Manifest(Document, _Viewed):
    FORMAT_VERSION: ClassVar[int] = 2

    created: Annotated[str, Field(max_length=100)]  # The length limit also makes pydantic insist on valid Unicode.
    tables: list[TableSpec]
    features: list[FeatureSpec]  # The features are in the order of the example batch.
    embeddings: list[EmbeddingSpec]  # The pooled embeddings lie side by side in the output, in this order.
    tensors: FileSpec | None = None  # This safetensors file holds remappings and position weights.
    dense: DenseSpec | None = None
    hot_set: FileSpec | None = None  # This file lists the rows to cache at a first start.
    update_sequence: Annotated[int, Field(ge=0, lt=2**62)] = 0  # This is the last live update that the rows contain.
    # This names the training run. The version takes the updates of this lineage, and those without one.
    lineage: Annotated[str, Field(max_length=MOST_LINEAGE_BYTES)] = ""
    part: Part | None = None
    catalog: CatalogSpec | None = None

    @property
    def embedding_tables(self) -> list[TableSpec]:
        return [table for table in self.tables if not table.holds_records]

    @property
    def pooled_inputs(self) -> list[EmbeddingSpec]:
        """The embeddings that lie side by side in the graph's pooled input: those of the features that are sent."""
        computed = {feature.name for feature in self.features if feature.computed}
        return [e for e in self.embeddings if e.pooling != "none" and e.feature not in computed]

    @property
    def model_features(self) -> list[FeatureSpec]:
        """The features, without those through which a catalog's records are read."""
        return [feature for feature in self.features if not (self.catalog and feature.name in self.catalog.tables)]

    @property
    def pooled_tables(self) -> set[str]:
        """The tables that a catalog's vectors are pooled from. A front or a shard server uses no such vectors."""
        return {stored.table for stored in self.catalog.stored} if self.catalog and not self.part else set()

    @property
    def unpooled_runs(self) -> list[RunSpec]:
        names = self.pooled_tables
        return [run for table in self.tables if table.name in names for run in table.runs if not run.pooled]

    def digest(self) -> str:
        """State folders know a version by this. Defaults are left out, so that a new field does not change it."""
        described = self.model_dump_json(exclude_defaults=True, exclude={"part": {"id_maps"}})  # `whole` covers those.
        return hashlib.sha256(described.encode()).hexdigest()[:32]

    def non_table_files(self) -> list[FileSpec]:
        """Returns the files of the dense part, the tensors file and the hot set."""
        dense = [self.dense.graph, self.dense.weights] if self.dense else []
        return dense + [spec for spec in (self.tensors, self.hot_set) if spec]

    def small_files(self) -> list[FileSpec]:
        return self.non_table_files() + [spec for table in self.tables for spec in table.small_files()]

    def files(self) -> list[str]:
        """Returns the name of every file of the bundle except the manifest."""
        return [
            *(spec.file for spec in self.non_table_files()),
            *(file for table in self.tables for file in table.files()),
        ]

    def stored_bytes(self, storage: Storage) -> int:
        return sum(t.shard_bytes(s) for t in self.tables for s in t.held_shards() if s.storage == storage)

    def with_storage(self, storages: Storages) -> Self:
        tables = [
            table.with_storage(storages[table.name]) if table.name in storages else table for table in self.tables
        ]
        return self.model_copy(update={"tables": tables}) if storages else self

    def check_storage(self, storages: Storages) -> None:
        """Raises for the entries that `with_storage` would silently ignore."""
        tables = {table.name: table for table in self.tables}
        for name, storage in storages.items():
            if name not in tables:
                raise InvalidArgumentError(
                    f"The plan has the table {quoted(name)}, and the model does not.{suggestion(name, tables)} "
                    f"Its tables are {listed(tables)}."
                )
            if tables[name].with_storage(storage) is tables[name]:
                raise InvalidArgumentError(
                    f"Table {quoted(name)} cannot have the storage {quoted(storage)}. Give one, or one for each of its "
                    f"{len(tables[name].shards)} shard(s). A virtual table takes 'ssd' or 'cpu'."
                )

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        tables = {table.name for table in self.tables}
        features = {feature.name: feature for feature in self.features}
        distinct = len(tables), len(features), len({embedding.name for embedding in self.embeddings})
        if distinct != (len(self.tables), len(self.features), len(self.embeddings)):
            raise ValueError("two tables, features or embeddings have the same name")
        for embedding in self.embeddings:
            if embedding.table not in tables or embedding.feature not in features:
                raise ValueError(f"embedding {embedding.name!r} names a missing table or feature")
            if embedding.weighted and not features[embedding.feature].weighted:
                raise ValueError(f"embedding {embedding.name!r} is weighted, and its feature is not")
        if self.dense and self.dense.recipe:
            sent = [feature.name for feature in self.features if not feature.computed]
            self.dense.recipe.check({spec.name: spec.shape for spec in self.dense.inputs}, sent)
        return self

    @model_validator(mode="after")
    def _catalog_resolves(self) -> Self:
        catalog, records = self.catalog, [table for table in self.tables if table.holds_records]
        if [table.name for table in records] != (catalog.tables if catalog else []):
            raise ValueError("the catalog's tables are not those with raw rows")
        if catalog is None or (self.part and self.part.shard is not None):
            return self
        embeddings = {embedding.name: embedding for embedding in self.embeddings}
        inputs = {spec.name for spec in self.dense.inputs} if self.dense else set()
        flat = [name for bags in catalog.flat_bags for name in (bags.values, bags.weights, bags.boundaries) if name]
        item_features = {feature.name for feature in catalog.features}
        if not (
            self.dense
            and all(t.virtual and embeddings.get(t.name) == record_embedding(t.name) for t in records)
            and sum(embedding.table in catalog.tables for embedding in self.embeddings) == len(records)
            and item_features <= {feature.name for feature in self.features}
            and {*(spec.name for spec in catalog.inputs), *flat} <= inputs
            and all(s.embedding in embeddings and s.feature in {None, *item_features} for s in catalog.stored)
            and all(s == embeddings[s.embedding].as_stored(s.feature) for s in catalog.stored)
            and all(f.weighted for s in catalog.stored for f in catalog.features if s.weighted and s.feature == f.name)
        ):
            raise ValueError("the catalog names a missing table, feature, input or embedding")
        widths = [table.dim for table in records]
        names = [feature.name for feature in catalog.features] + [spec.name for spec in catalog.inputs]
        if widths != sorted({*widths, MAX_DIM}):
            raise ValueError(f"the catalog's tables do not grow wider, up to {MAX_DIM} words")
        if len(set(names)) < len(names) or len({s.embedding for s in catalog.stored}) < len(catalog.stored):
            raise ValueError("the catalog has a feature, an input or an embedding twice")
        specs = {spec.name: spec for spec in self.dense.inputs}
        in_bags = {name for b in catalog.flat_bags if b.values in names for name in (b.values, b.weights) if name}
        if in_bags != {spec.name for spec in catalog.inputs if spec.shape is None}:
            raise ValueError("the catalog's inputs without a shape are not those of its flat bags")
        if misfits := [spec.name for spec in catalog.inputs if not spec.fits(specs[spec.name])]:
            raise ValueError(f"the catalog's input {misfits[0]!r} does not fit the dense part's")
        return self

    @model_validator(mode="after")
    def _is_unicode(self) -> Self:
        """JSON can hold half of a surrogate pair, which neither the digest nor a message can."""
        self.digest()
        return self


def record_embedding(table: str) -> EmbeddingSpec:
    """Records are read as the unpooled rows of a computed feature, which has their table's name."""
    return EmbeddingSpec(name=table, feature=table, table=table, pooling="none")
