"""The types and bounds of the fields that the manifest and its catalog share."""

from typing import Annotated, Literal

from pydantic import Field

from .documents import Record

MOST_VALUES_A_SAMPLE = 1 << 24  # Of one dense input or output.

Pooling = Literal["sum", "mean", "none"]
TensorType = Literal["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool"]

Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0, lt=2**48)]


class TensorSpec(Record):
    name: Name
    dtype: TensorType
    # In an input, -1 is the batch size and comes first, if at all. -2 and below are free sizes, such as a padded
    # length: in one request, each of those numbers stands for one size. In an output, -1 is any size that varies.
    shape: list[Annotated[int, Field(ge=-(2**16))]]
