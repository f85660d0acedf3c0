from coldrow.protos import coldrow_v1_pb2 as _coldrow_v1_pb2
from coldrow.protos import links_pb2 as _links_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Question(_message.Message):
    __slots__ = ("method", "deadline", "began")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    method: str
    deadline: float
    began: float
    def __init__(self, method: _Optional[str] = ..., deadline: _Optional[float] = ..., began: _Optional[float] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("kind", "message")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    message: bytes
    def __init__(self, kind: _Optional[str] = ..., message: _Optional[bytes] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Bundle(_message.Message):
    __slots__ = ("name", "path", "version", "manifest")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    path: bytes
    version: int
    manifest: bytes
    def __init__(self, name: _Optional[bytes] = ..., path: _Optional[bytes] = ..., version: _Optional[int] = ..., manifest: _Optional[bytes] = ...) -> None: ...

class Overlay(_message.Message):
    __slots__ = ("base", "folder", "discarded")
    class DiscardedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    BASE_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    DISCARDED_FIELD_NUMBER: _ClassVar[int]
    base: Bundle
    folder: bytes
    discarded: _containers.ScalarMap[int, int]
    def __init__(self, base: _Optional[_Union[Bundle, _Mapping]] = ..., folder: _Optional[bytes] = ..., discarded: _Optional[_Mapping[int, int]] = ...) -> None: ...

class UpdateRequest(_message.Message):
    __slots__ = ("model", "digest", "batch")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    model: bytes
    digest: str
    batch: bytes
    def __init__(self, model: _Optional[bytes] = ..., digest: _Optional[str] = ..., batch: _Optional[bytes] = ...) -> None: ...

class CompactRequest(_message.Message):
    __slots__ = ("origin", "evict")
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    EVICT_FIELD_NUMBER: _ClassVar[int]
    origin: Bundle
    evict: bool
    def __init__(self, origin: _Optional[_Union[Bundle, _Mapping]] = ..., evict: _Optional[bool] = ...) -> None: ...

class DiscardRequest(_message.Message):
    __slots__ = ("origin", "after_sequence")
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    AFTER_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    origin: Bundle
    after_sequence: int
    def __init__(self, origin: _Optional[_Union[Bundle, _Mapping]] = ..., after_sequence: _Optional[int] = ...) -> None: ...

class CreateSnapshotRequest(_message.Message):
    __slots__ = ("origin", "name")
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    origin: Bundle
    name: str
    def __init__(self, origin: _Optional[_Union[Bundle, _Mapping]] = ..., name: _Optional[str] = ...) -> None: ...

class WriterStats(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ModelStats]
    def __init__(self, models: _Optional[_Iterable[_Union[ModelStats, _Mapping]]] = ...) -> None: ...

class ModelStats(_message.Message):
    __slots__ = ("model", "batches", "duplicates", "upserts", "deletes", "compactions", "sequence", "log_bytes", "overlay_fullness", "queued", "evicted_rows", "skipped", "lag_messages", "lag_seconds", "copied_bytes", "unclaimed", "older_than_export")
    class EvictedRowsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    DUPLICATES_FIELD_NUMBER: _ClassVar[int]
    UPSERTS_FIELD_NUMBER: _ClassVar[int]
    DELETES_FIELD_NUMBER: _ClassVar[int]
    COMPACTIONS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    LOG_BYTES_FIELD_NUMBER: _ClassVar[int]
    OVERLAY_FULLNESS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_ROWS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    LAG_MESSAGES_FIELD_NUMBER: _ClassVar[int]
    LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COPIED_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNCLAIMED_FIELD_NUMBER: _ClassVar[int]
    OLDER_THAN_EXPORT_FIELD_NUMBER: _ClassVar[int]
    model: bytes
    batches: int
    duplicates: int
    upserts: int
    deletes: int
    compactions: int
    sequence: int
    log_bytes: int
    overlay_fullness: float
    queued: int
    evicted_rows: _containers.ScalarMap[str, int]
    skipped: int
    lag_messages: int
    lag_seconds: float
    copied_bytes: int
    unclaimed: int
    older_than_export: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, model: _Optional[bytes] = ..., batches: _Optional[int] = ..., duplicates: _Optional[int] = ..., upserts: _Optional[int] = ..., deletes: _Optional[int] = ..., compactions: _Optional[int] = ..., sequence: _Optional[int] = ..., log_bytes: _Optional[int] = ..., overlay_fullness: _Optional[float] = ..., queued: _Optional[int] = ..., evicted_rows: _Optional[_Mapping[str, int]] = ..., skipped: _Optional[int] = ..., lag_messages: _Optional[int] = ..., lag_seconds: _Optional[float] = ..., copied_bytes: _Optional[int] = ..., unclaimed: _Optional[int] = ..., older_than_export: _Optional[_Iterable[int]] = ...) -> None: ...

class Metrics(_message.Message):
    __slots__ = ("families",)
    class Sample(_message.Message):
        __slots__ = ("name", "labels", "value")
        class LabelsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        NAME_FIELD_NUMBER: _ClassVar[int]
        LABELS_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        name: str
        labels: _containers.ScalarMap[str, str]
        value: float
        def __init__(self, name: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., value: _Optional[float] = ...) -> None: ...
    class Family(_message.Message):
        __slots__ = ("name", "documentation", "type", "samples")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DOCUMENTATION_FIELD_NUMBER: _ClassVar[int]
        TYPE_FIELD_NUMBER: _ClassVar[int]
        SAMPLES_FIELD_NUMBER: _ClassVar[int]
        name: str
        documentation: str
        type: str
        samples: _containers.RepeatedCompositeFieldContainer[Metrics.Sample]
        def __init__(self, name: _Optional[str] = ..., documentation: _Optional[str] = ..., type: _Optional[str] = ..., samples: _Optional[_Iterable[_Union[Metrics.Sample, _Mapping]]] = ...) -> None: ...
    FAMILIES_FIELD_NUMBER: _ClassVar[int]
    families: _containers.RepeatedCompositeFieldContainer[Metrics.Family]
    def __init__(self, families: _Optional[_Iterable[_Union[Metrics.Family, _Mapping]]] = ...) -> None: ...

class Readiness(_message.Message):
    __slots__ = ("is_ready",)
    IS_READY_FIELD_NUMBER: _ClassVar[int]
    is_ready: bool
    def __init__(self, is_ready: _Optional[bool] = ...) -> None: ...

class SyncFaults(_message.Message):
    __slots__ = ("faults",)
    class Fault(_message.Message):
        __slots__ = ("model", "error")
        MODEL_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        model: bytes
        error: Error
        def __init__(self, model: _Optional[bytes] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    faults: _containers.RepeatedCompositeFieldContainer[SyncFaults.Fault]
    def __init__(self, faults: _Optional[_Iterable[_Union[SyncFaults.Fault, _Mapping]]] = ...) -> None: ...

class AdminRequest(_message.Message):
    __slots__ = ("method", "request")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    method: str
    request: bytes
    def __init__(self, method: _Optional[str] = ..., request: _Optional[bytes] = ...) -> None: ...

class AdminResponse(_message.Message):
    __slots__ = ("response",)
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    response: bytes
    def __init__(self, response: _Optional[bytes] = ...) -> None: ...

class StartReport(_message.Message):
    __slots__ = ("waiting", "ready", "error")
    class Ready(_message.Message):
        __slots__ = ("models",)
        MODELS_FIELD_NUMBER: _ClassVar[int]
        models: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, models: _Optional[_Iterable[bytes]] = ...) -> None: ...
    WAITING_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    waiting: Empty
    ready: StartReport.Ready
    error: Error
    def __init__(self, waiting: _Optional[_Union[Empty, _Mapping]] = ..., ready: _Optional[_Union[StartReport.Ready, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...
