from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DATA_TYPE_UNSPECIFIED: _ClassVar[DataType]
    DATA_TYPE_FLOAT32: _ClassVar[DataType]
    DATA_TYPE_FLOAT16: _ClassVar[DataType]
    DATA_TYPE_FLOAT64: _ClassVar[DataType]
    DATA_TYPE_INT8: _ClassVar[DataType]
    DATA_TYPE_INT16: _ClassVar[DataType]
    DATA_TYPE_INT32: _ClassVar[DataType]
    DATA_TYPE_INT64: _ClassVar[DataType]
    DATA_TYPE_UINT8: _ClassVar[DataType]
    DATA_TYPE_UINT16: _ClassVar[DataType]
    DATA_TYPE_UINT32: _ClassVar[DataType]
    DATA_TYPE_UINT64: _ClassVar[DataType]
    DATA_TYPE_BOOL: _ClassVar[DataType]
DATA_TYPE_UNSPECIFIED: DataType
DATA_TYPE_FLOAT32: DataType
DATA_TYPE_FLOAT16: DataType
DATA_TYPE_FLOAT64: DataType
DATA_TYPE_INT8: DataType
DATA_TYPE_INT16: DataType
DATA_TYPE_INT32: DataType
DATA_TYPE_INT64: DataType
DATA_TYPE_UINT8: DataType
DATA_TYPE_UINT16: DataType
DATA_TYPE_UINT32: DataType
DATA_TYPE_UINT64: DataType
DATA_TYPE_BOOL: DataType

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    dtype: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class FeatureGroup(_message.Message):
    __slots__ = ("names", "values", "lengths", "weights", "id_counts")
    NAMES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ID_COUNTS_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    values: Tensor
    lengths: Tensor
    weights: Tensor
    id_counts: Tensor
    def __init__(self, names: _Optional[_Iterable[str]] = ..., values: _Optional[_Union[Tensor, _Mapping]] = ..., lengths: _Optional[_Union[Tensor, _Mapping]] = ..., weights: _Optional[_Union[Tensor, _Mapping]] = ..., id_counts: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class PredictRequest(_message.Message):
    __slots__ = ("model", "version", "dense", "sparse", "shared", "outputs", "min_update_sequence")
    class DenseEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DENSE_FIELD_NUMBER: _ClassVar[int]
    SPARSE_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    MIN_UPDATE_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    dense: _containers.MessageMap[str, Tensor]
    sparse: _containers.RepeatedCompositeFieldContainer[FeatureGroup]
    shared: _containers.RepeatedScalarFieldContainer[str]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    min_update_sequence: int
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., dense: _Optional[_Mapping[str, Tensor]] = ..., sparse: _Optional[_Iterable[_Union[FeatureGroup, _Mapping]]] = ..., shared: _Optional[_Iterable[str]] = ..., outputs: _Optional[_Iterable[str]] = ..., min_update_sequence: _Optional[int] = ...) -> None: ...

class PredictResponse(_message.Message):
    __slots__ = ("outputs", "version", "update_sequence", "output_order")
    class OutputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    UPDATE_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_ORDER_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.MessageMap[str, Tensor]
    version: int
    update_sequence: int
    output_order: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, outputs: _Optional[_Mapping[str, Tensor]] = ..., version: _Optional[int] = ..., update_sequence: _Optional[int] = ..., output_order: _Optional[_Iterable[str]] = ...) -> None: ...

class RankRequest(_message.Message):
    __slots__ = ("model", "version", "dense", "sparse", "candidates", "top_k", "by", "skip_unknown", "outputs", "min_update_sequence")
    class DenseEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DENSE_FIELD_NUMBER: _ClassVar[int]
    SPARSE_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    SKIP_UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    MIN_UPDATE_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    dense: _containers.MessageMap[str, Tensor]
    sparse: _containers.RepeatedCompositeFieldContainer[FeatureGroup]
    candidates: Tensor
    top_k: int
    by: str
    skip_unknown: bool
    outputs: _containers.RepeatedScalarFieldContainer[str]
    min_update_sequence: int
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., dense: _Optional[_Mapping[str, Tensor]] = ..., sparse: _Optional[_Iterable[_Union[FeatureGroup, _Mapping]]] = ..., candidates: _Optional[_Union[Tensor, _Mapping]] = ..., top_k: _Optional[int] = ..., by: _Optional[str] = ..., skip_unknown: _Optional[bool] = ..., outputs: _Optional[_Iterable[str]] = ..., min_update_sequence: _Optional[int] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("model", "version", "sparse", "shared", "outputs", "min_update_sequence")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SPARSE_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    MIN_UPDATE_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    sparse: _containers.RepeatedCompositeFieldContainer[FeatureGroup]
    shared: _containers.RepeatedScalarFieldContainer[str]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    min_update_sequence: int
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., sparse: _Optional[_Iterable[_Union[FeatureGroup, _Mapping]]] = ..., shared: _Optional[_Iterable[str]] = ..., outputs: _Optional[_Iterable[str]] = ..., min_update_sequence: _Optional[int] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("outputs", "version", "update_sequence")
    class OutputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    UPDATE_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.MessageMap[str, Tensor]
    version: int
    update_sequence: int
    def __init__(self, outputs: _Optional[_Mapping[str, Tensor]] = ..., version: _Optional[int] = ..., update_sequence: _Optional[int] = ...) -> None: ...

class GetModelRequest(_message.Message):
    __slots__ = ("model", "version", "lineage")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    lineage: str
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., lineage: _Optional[str] = ...) -> None: ...

class ModelMetadata(_message.Message):
    __slots__ = ("name", "version", "features", "dense_inputs", "outputs", "embeddings", "tables", "batchable", "update_sequence", "recipe", "catalog", "lineage")
    class TensorInfo(_message.Message):
        __slots__ = ("name", "dtype", "shape", "declared_shape")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        DECLARED_SHAPE_FIELD_NUMBER: _ClassVar[int]
        name: str
        dtype: DataType
        shape: _containers.RepeatedScalarFieldContainer[int]
        declared_shape: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., declared_shape: _Optional[_Iterable[int]] = ...) -> None: ...
    class Feature(_message.Message):
        __slots__ = ("name", "required", "weighted", "id_limit", "max_length", "example_length", "computed")
        NAME_FIELD_NUMBER: _ClassVar[int]
        REQUIRED_FIELD_NUMBER: _ClassVar[int]
        WEIGHTED_FIELD_NUMBER: _ClassVar[int]
        ID_LIMIT_FIELD_NUMBER: _ClassVar[int]
        MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
        EXAMPLE_LENGTH_FIELD_NUMBER: _ClassVar[int]
        COMPUTED_FIELD_NUMBER: _ClassVar[int]
        name: str
        required: bool
        weighted: bool
        id_limit: int
        max_length: int
        example_length: float
        computed: bool
        def __init__(self, name: _Optional[str] = ..., required: _Optional[bool] = ..., weighted: _Optional[bool] = ..., id_limit: _Optional[int] = ..., max_length: _Optional[int] = ..., example_length: _Optional[float] = ..., computed: _Optional[bool] = ...) -> None: ...
    class Embedding(_message.Message):
        __slots__ = ("name", "feature", "table", "pooling")
        NAME_FIELD_NUMBER: _ClassVar[int]
        FEATURE_FIELD_NUMBER: _ClassVar[int]
        TABLE_FIELD_NUMBER: _ClassVar[int]
        POOLING_FIELD_NUMBER: _ClassVar[int]
        name: str
        feature: str
        table: str
        pooling: str
        def __init__(self, name: _Optional[str] = ..., feature: _Optional[str] = ..., table: _Optional[str] = ..., pooling: _Optional[str] = ...) -> None: ...
    class Table(_message.Message):
        __slots__ = ("name", "rows", "dim", "dtype", "storage", "size_bytes", "virtual")
        NAME_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        DIM_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        STORAGE_FIELD_NUMBER: _ClassVar[int]
        SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
        VIRTUAL_FIELD_NUMBER: _ClassVar[int]
        name: str
        rows: int
        dim: int
        dtype: str
        storage: _containers.RepeatedScalarFieldContainer[str]
        size_bytes: int
        virtual: bool
        def __init__(self, name: _Optional[str] = ..., rows: _Optional[int] = ..., dim: _Optional[int] = ..., dtype: _Optional[str] = ..., storage: _Optional[_Iterable[str]] = ..., size_bytes: _Optional[int] = ..., virtual: _Optional[bool] = ...) -> None: ...
    class Catalog(_message.Message):
        __slots__ = ("items", "features", "dense_inputs", "size_bytes")
        class Input(_message.Message):
            __slots__ = ("name", "columns")
            NAME_FIELD_NUMBER: _ClassVar[int]
            COLUMNS_FIELD_NUMBER: _ClassVar[int]
            name: str
            columns: _containers.RepeatedScalarFieldContainer[int]
            def __init__(self, name: _Optional[str] = ..., columns: _Optional[_Iterable[int]] = ...) -> None: ...
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        FEATURES_FIELD_NUMBER: _ClassVar[int]
        DENSE_INPUTS_FIELD_NUMBER: _ClassVar[int]
        SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
        items: int
        features: _containers.RepeatedScalarFieldContainer[str]
        dense_inputs: _containers.RepeatedCompositeFieldContainer[ModelMetadata.Catalog.Input]
        size_bytes: int
        def __init__(self, items: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ..., dense_inputs: _Optional[_Iterable[_Union[ModelMetadata.Catalog.Input, _Mapping]]] = ..., size_bytes: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    DENSE_INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    BATCHABLE_FIELD_NUMBER: _ClassVar[int]
    UPDATE_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    CATALOG_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    features: _containers.RepeatedCompositeFieldContainer[ModelMetadata.Feature]
    dense_inputs: _containers.RepeatedCompositeFieldContainer[ModelMetadata.TensorInfo]
    outputs: _containers.RepeatedCompositeFieldContainer[ModelMetadata.TensorInfo]
    embeddings: _containers.RepeatedCompositeFieldContainer[ModelMetadata.Embedding]
    tables: _containers.RepeatedCompositeFieldContainer[ModelMetadata.Table]
    batchable: bool
    update_sequence: int
    recipe: str
    catalog: ModelMetadata.Catalog
    lineage: str
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., features: _Optional[_Iterable[_Union[ModelMetadata.Feature, _Mapping]]] = ..., dense_inputs: _Optional[_Iterable[_Union[ModelMetadata.TensorInfo, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[ModelMetadata.TensorInfo, _Mapping]]] = ..., embeddings: _Optional[_Iterable[_Union[ModelMetadata.Embedding, _Mapping]]] = ..., tables: _Optional[_Iterable[_Union[ModelMetadata.Table, _Mapping]]] = ..., batchable: _Optional[bool] = ..., update_sequence: _Optional[int] = ..., recipe: _Optional[str] = ..., catalog: _Optional[_Union[ModelMetadata.Catalog, _Mapping]] = ..., lineage: _Optional[str] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ModelStatus]
    def __init__(self, models: _Optional[_Iterable[_Union[ModelStatus, _Mapping]]] = ...) -> None: ...

class ModelStatus(_message.Message):
    __slots__ = ("name", "serving_version", "pinned_version", "loaded_versions", "versions_on_disk", "failed_versions", "unloaded", "pin_is_kept", "rolled_back_versions", "split", "split_is_kept", "lineages", "versions_under_older_updates")
    class FailedVersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    class LineagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    SERVING_VERSION_FIELD_NUMBER: _ClassVar[int]
    PINNED_VERSION_FIELD_NUMBER: _ClassVar[int]
    LOADED_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_ON_DISK_FIELD_NUMBER: _ClassVar[int]
    FAILED_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    UNLOADED_FIELD_NUMBER: _ClassVar[int]
    PIN_IS_KEPT_FIELD_NUMBER: _ClassVar[int]
    ROLLED_BACK_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    SPLIT_IS_KEPT_FIELD_NUMBER: _ClassVar[int]
    LINEAGES_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_UNDER_OLDER_UPDATES_FIELD_NUMBER: _ClassVar[int]
    name: str
    serving_version: int
    pinned_version: int
    loaded_versions: _containers.RepeatedScalarFieldContainer[int]
    versions_on_disk: _containers.RepeatedScalarFieldContainer[int]
    failed_versions: _containers.ScalarMap[int, str]
    unloaded: bool
    pin_is_kept: bool
    rolled_back_versions: _containers.RepeatedScalarFieldContainer[int]
    split: Split
    split_is_kept: bool
    lineages: _containers.ScalarMap[int, str]
    versions_under_older_updates: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., serving_version: _Optional[int] = ..., pinned_version: _Optional[int] = ..., loaded_versions: _Optional[_Iterable[int]] = ..., versions_on_disk: _Optional[_Iterable[int]] = ..., failed_versions: _Optional[_Mapping[int, str]] = ..., unloaded: _Optional[bool] = ..., pin_is_kept: _Optional[bool] = ..., rolled_back_versions: _Optional[_Iterable[int]] = ..., split: _Optional[_Union[Split, _Mapping]] = ..., split_is_kept: _Optional[bool] = ..., lineages: _Optional[_Mapping[int, str]] = ..., versions_under_older_updates: _Optional[_Iterable[int]] = ...) -> None: ...

class Split(_message.Message):
    __slots__ = ("shares", "shadow_version", "shadow_percent")
    class SharesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    SHARES_FIELD_NUMBER: _ClassVar[int]
    SHADOW_VERSION_FIELD_NUMBER: _ClassVar[int]
    SHADOW_PERCENT_FIELD_NUMBER: _ClassVar[int]
    shares: _containers.ScalarMap[int, float]
    shadow_version: int
    shadow_percent: float
    def __init__(self, shares: _Optional[_Mapping[int, float]] = ..., shadow_version: _Optional[int] = ..., shadow_percent: _Optional[float] = ...) -> None: ...

class SplitModelRequest(_message.Message):
    __slots__ = ("model", "split")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    model: str
    split: Split
    def __init__(self, model: _Optional[str] = ..., split: _Optional[_Union[Split, _Mapping]] = ...) -> None: ...

class GetMetricsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetMetricsResponse(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class LoadModelRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class UnloadModelRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class PinModelRequest(_message.Message):
    __slots__ = ("model", "version", "keep")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    keep: bool
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ..., keep: _Optional[bool] = ...) -> None: ...

class RollBackModelRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class UpdateRequest(_message.Message):
    __slots__ = ("model", "changes", "publisher", "sequence", "items", "lineage")
    class TableChange(_message.Message):
        __slots__ = ("table", "ids", "rows", "deleted_ids", "scores", "row_type", "table_by_id", "skip_unknown_ids", "request_ids", "id_map")
        TABLE_FIELD_NUMBER: _ClassVar[int]
        IDS_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        DELETED_IDS_FIELD_NUMBER: _ClassVar[int]
        SCORES_FIELD_NUMBER: _ClassVar[int]
        ROW_TYPE_FIELD_NUMBER: _ClassVar[int]
        TABLE_BY_ID_FIELD_NUMBER: _ClassVar[int]
        SKIP_UNKNOWN_IDS_FIELD_NUMBER: _ClassVar[int]
        REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
        ID_MAP_FIELD_NUMBER: _ClassVar[int]
        table: str
        ids: Tensor
        rows: Tensor
        deleted_ids: Tensor
        scores: Tensor
        row_type: str
        table_by_id: str
        skip_unknown_ids: bool
        request_ids: Tensor
        id_map: str
        def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Union[Tensor, _Mapping]] = ..., rows: _Optional[_Union[Tensor, _Mapping]] = ..., deleted_ids: _Optional[_Union[Tensor, _Mapping]] = ..., scores: _Optional[_Union[Tensor, _Mapping]] = ..., row_type: _Optional[str] = ..., table_by_id: _Optional[str] = ..., skip_unknown_ids: _Optional[bool] = ..., request_ids: _Optional[_Union[Tensor, _Mapping]] = ..., id_map: _Optional[str] = ...) -> None: ...
    class ItemChange(_message.Message):
        __slots__ = ("ids", "columns", "deleted_ids", "is_table")
        class Column(_message.Message):
            __slots__ = ("values", "lengths", "weights", "columns")
            VALUES_FIELD_NUMBER: _ClassVar[int]
            LENGTHS_FIELD_NUMBER: _ClassVar[int]
            WEIGHTS_FIELD_NUMBER: _ClassVar[int]
            COLUMNS_FIELD_NUMBER: _ClassVar[int]
            values: Tensor
            lengths: Tensor
            weights: Tensor
            columns: _containers.RepeatedScalarFieldContainer[int]
            def __init__(self, values: _Optional[_Union[Tensor, _Mapping]] = ..., lengths: _Optional[_Union[Tensor, _Mapping]] = ..., weights: _Optional[_Union[Tensor, _Mapping]] = ..., columns: _Optional[_Iterable[int]] = ...) -> None: ...
        class ColumnsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: UpdateRequest.ItemChange.Column
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[UpdateRequest.ItemChange.Column, _Mapping]] = ...) -> None: ...
        IDS_FIELD_NUMBER: _ClassVar[int]
        COLUMNS_FIELD_NUMBER: _ClassVar[int]
        DELETED_IDS_FIELD_NUMBER: _ClassVar[int]
        IS_TABLE_FIELD_NUMBER: _ClassVar[int]
        ids: Tensor
        columns: _containers.MessageMap[str, UpdateRequest.ItemChange.Column]
        deleted_ids: Tensor
        is_table: bool
        def __init__(self, ids: _Optional[_Union[Tensor, _Mapping]] = ..., columns: _Optional[_Mapping[str, UpdateRequest.ItemChange.Column]] = ..., deleted_ids: _Optional[_Union[Tensor, _Mapping]] = ..., is_table: _Optional[bool] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    PUBLISHER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    model: str
    changes: _containers.RepeatedCompositeFieldContainer[UpdateRequest.TableChange]
    publisher: str
    sequence: int
    items: UpdateRequest.ItemChange
    lineage: str
    def __init__(self, model: _Optional[str] = ..., changes: _Optional[_Iterable[_Union[UpdateRequest.TableChange, _Mapping]]] = ..., publisher: _Optional[str] = ..., sequence: _Optional[int] = ..., items: _Optional[_Union[UpdateRequest.ItemChange, _Mapping]] = ..., lineage: _Optional[str] = ...) -> None: ...

class UpdateResponse(_message.Message):
    __slots__ = ("update_sequence", "duplicate", "publisher_sequence", "skipped_ids")
    UPDATE_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    DUPLICATE_FIELD_NUMBER: _ClassVar[int]
    PUBLISHER_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_IDS_FIELD_NUMBER: _ClassVar[int]
    update_sequence: int
    duplicate: bool
    publisher_sequence: int
    skipped_ids: int
    def __init__(self, update_sequence: _Optional[int] = ..., duplicate: _Optional[bool] = ..., publisher_sequence: _Optional[int] = ..., skipped_ids: _Optional[int] = ...) -> None: ...

class CompactModelRequest(_message.Message):
    __slots__ = ("model", "evict")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    EVICT_FIELD_NUMBER: _ClassVar[int]
    model: str
    evict: bool
    def __init__(self, model: _Optional[str] = ..., evict: _Optional[bool] = ...) -> None: ...

class CompactModelResponse(_message.Message):
    __slots__ = ("name", "evicted_rows")
    class EvictedRowsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    EVICTED_ROWS_FIELD_NUMBER: _ClassVar[int]
    name: str
    evicted_rows: _containers.ScalarMap[str, int]
    def __init__(self, name: _Optional[str] = ..., evicted_rows: _Optional[_Mapping[str, int]] = ...) -> None: ...

class DiscardUpdatesRequest(_message.Message):
    __slots__ = ("model", "after_sequence")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    AFTER_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    model: str
    after_sequence: int
    def __init__(self, model: _Optional[str] = ..., after_sequence: _Optional[int] = ...) -> None: ...

class DiscardUpdatesResponse(_message.Message):
    __slots__ = ("name", "discarded_updates")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DISCARDED_UPDATES_FIELD_NUMBER: _ClassVar[int]
    name: str
    discarded_updates: int
    def __init__(self, name: _Optional[str] = ..., discarded_updates: _Optional[int] = ...) -> None: ...

class CreateSnapshotRequest(_message.Message):
    __slots__ = ("model", "name")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    model: str
    name: str
    def __init__(self, model: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class SnapshotInfo(_message.Message):
    __slots__ = ("name", "path", "model", "version", "update_sequence", "created", "tables")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    UPDATE_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    name: str
    path: str
    model: str
    version: int
    update_sequence: int
    created: str
    tables: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., path: _Optional[str] = ..., model: _Optional[str] = ..., version: _Optional[int] = ..., update_sequence: _Optional[int] = ..., created: _Optional[str] = ..., tables: _Optional[_Iterable[str]] = ...) -> None: ...

class ListSnapshotsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListSnapshotsResponse(_message.Message):
    __slots__ = ("snapshots",)
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    snapshots: _containers.RepeatedCompositeFieldContainer[SnapshotInfo]
    def __init__(self, snapshots: _Optional[_Iterable[_Union[SnapshotInfo, _Mapping]]] = ...) -> None: ...

class ClearSnapshotRequest(_message.Message):
    __slots__ = ("name", "tables")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    name: str
    tables: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., tables: _Optional[_Iterable[str]] = ...) -> None: ...
