"""The manifest: what a bundle holds, and how features, tables and the dense part connect."""

import hashlib
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from .documents import Document, FileName, Record
from .encoding import MAX_DIM, RowType, codes_per_byte, row_bytes

MANIFEST_NAME = "manifest.json"
BUCKETS = 1 << 16  # A virtual table's ids fall into these by their hashes, and each shard has a range of them.

Storage = Literal["ssd", "cpu", "cuda"]
Pooling = Literal["sum", "mean", "none"]
TensorType = Literal["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool"]
STORAGES: tuple[Storage, ...] = get_args(Storage)
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)
TENSOR_TYPES: tuple[TensorType, ...] = get_args(TensorType)

Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0, lt=2**48)]
Width = Annotated[int, Field(gt=0, le=MAX_DIM)]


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


class ShardSpec(Record):
    """A rectangle of a table, in a file of its own."""

    file: FileName
    # Names the contents, across versions and hosts. The file's header repeats it.
    file_id: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    first_row: Count
    rows: Count
    first_column: Count
    columns: Width
    storage: Storage
    # In a virtual table only.
    first_bucket: Annotated[int, Field(ge=0, lt=BUCKETS)] = 0
    index: IndexSpec | None = None

    def files(self) -> list[str]:
        return [self.file, *([self.index.data.file] if self.index else [])]


class DeltaSpec(Record):
    """Rows that replace those of the shards, and of earlier deltas."""

    ids: FileSpec  # int64: one for each row, and then those that are deleted.
    time: Count
    shards: list[ShardSpec]  # One for each band of columns.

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
    deltas: list[DeltaSpec] = []  # Oldest first.
    eviction: EvictionSpec | None = None

    @property
    def virtual(self) -> bool:
        """Then `rows` are those that the shards store, and any int64 is an id."""
        return self.shards[0].index is not None

    @property
    def size_bytes(self) -> int:
        return sum(map(self.shard_bytes, self.row_files()))

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.dtype, self.dim)

    def row_files(self) -> list[ShardSpec]:
        return [*self.shards, *(shard for delta in self.deltas for shard in delta.shards)]

    def small_files(self) -> list[FileSpec]:
        return [*(shard.index.data for shard in self.shards if shard.index), *(delta.ids for delta in self.deltas)]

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
        for delta in self.deltas:
            spans = [(s.first_column, s.columns) for s in delta.shards if s.rows == delta.rows and not s.index]
            if spans != self.band_spans() or delta.ids.size_bytes % 8 or delta.ids.size_bytes < 8 * delta.rows:
                raise ValueError(f"a delta of table {self.name!r} does not fit it")
        return self

    @model_validator(mode="after")
    def _buckets_are_in_order(self) -> Self:
        firsts = [shard.first_bucket for shard in self.shards]
        for shard in self.shards if any(shard.index for shard in self.shards) else ():
            index = shard.index
            sound = index and index.data.size_bytes == 16 * index.twins + 4 * (index.groups + 1) + 2 * shard.rows
            if not (sound and shard.columns == self.dim and shard.storage != "cuda" and firsts == sorted({0, *firsts})):
                raise ValueError(f"the shards of virtual table {self.name!r} do not fit their buckets or indexes")
        return self


class FeatureSpec(Record):
    name: Name
    # False for a feature that the example batch had but the model never reads. It may be sent.
    required: bool = True
    # Whether requests must give a weight for each id.
    weighted: bool = False
    # The example batch's mean bag length, from which made-up traffic takes its own.
    example_length: float = 1.0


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
    default_row: int = -1
    bucket_ids: Annotated[int, Field(ge=0, lt=2**63)] = 0
    divides: bool = False


class EmbeddingSpec(Record):
    """One feature looked up in one table: an output of `lookup`, and an input of the dense part."""

    name: Name
    feature: Name
    table: Name
    pooling: Pooling
    weighted: bool = False  # By the request's weights.
    position_weights: Name | None = None  # A key in the tensors file.
    remap: RemapSpec | None = None


class TensorSpec(Record):
    name: Name
    dtype: TensorType
    # -1 stands for a size that varies. In an input, that is the first one, the batch size.
    shape: list[Annotated[int, Field(ge=-1)]]


class DenseSpec(Record):
    graph: FileSpec
    weights: FileSpec
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    # Tensors of the example batch that the model never reads, such as labels. They may be sent.
    ignored_inputs: list[Name] = []
    # Whether every output has a row for each sample, which depends on that sample alone.
    batchable: bool


class Manifest(Document):
    created: str
    tables: list[TableSpec]
    features: list[FeatureSpec]  # In the order of the example batch.
    embeddings: list[EmbeddingSpec]  # The pooled ones lie side by side, in this order.
    tensors: FileSpec | None = None  # Remappings and position weights, as safetensors.
    dense: DenseSpec | None = None
    update_sequence: Annotated[int, Field(ge=0, lt=2**62)] = 0  # The last live update that the rows contain.

    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:32]

    def own_files(self) -> list[FileSpec]:
        """Those that belong to no table."""
        dense = [self.dense.graph, self.dense.weights] if self.dense else []
        return dense + ([self.tensors] if self.tensors else [])

    def small_files(self) -> list[FileSpec]:
        return self.own_files() + [spec for table in self.tables for spec in table.small_files()]

    def files(self) -> list[str]:
        """All but the manifest."""
        return [*(spec.file for spec in self.own_files()), *(file for table in self.tables for file in table.files())]

    def stored_bytes(self, storage: Storage) -> int:
        return sum(t.shard_bytes(s) for t in self.tables for s in t.row_files() if s.storage == storage)

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        tables = {table.name for table in self.tables}
        features = {feature.name for feature in self.features}
        distinct = len(tables), len(features), len({embedding.name for embedding in self.embeddings})
        if distinct != (len(self.tables), len(self.features), len(self.embeddings)):
            raise ValueError("two tables, features or embeddings have the same name")
        for embedding in self.embeddings:
            if embedding.table not in tables or embedding.feature not in features:
                raise ValueError(f"embedding {embedding.name!r} names a missing table or feature")
        return self
