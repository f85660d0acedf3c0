from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LogMessage(_message.Message):
    __slots__ = ("model", "batch", "part", "parts", "crc32")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    CRC32_FIELD_NUMBER: _ClassVar[int]
    model: str
    batch: bytes
    part: bytes
    parts: Parts
    crc32: int
    def __init__(self, model: _Optional[str] = ..., batch: _Optional[bytes] = ..., part: _Optional[bytes] = ..., parts: _Optional[_Union[Parts, _Mapping]] = ..., crc32: _Optional[int] = ...) -> None: ...

class Parts(_message.Message):
    __slots__ = ("last", "distances")
    LAST_FIELD_NUMBER: _ClassVar[int]
    DISTANCES_FIELD_NUMBER: _ClassVar[int]
    last: int
    distances: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, last: _Optional[int] = ..., distances: _Optional[_Iterable[int]] = ...) -> None: ...
