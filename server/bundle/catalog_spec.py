"""The part of a manifest that describes a catalog: what its records hold, and where that goes in a request."""

import math
from typing import Annotated, Literal

from pydantic import Field

from .documents import Record
from .fields import MOST_VALUES_A_SAMPLE, Count, Name, Pooling, TensorSpec, TensorType


class ItemFeature(Record):
    name: Name
    id_limit: Count | None  # With None, any 64-bit id is valid.
    max_length: Count | None = None
    weighted: bool = False


class ItemInput(Record):
    """A dense input that the items give, in whole or in some `columns` of its last axis."""

    name: Name
    dtype: TensorType
    shape: list[Count] | None  # Of one item's values. It is None for the values or weights of `FlatBags`.
    columns: list[Count] | None = None
    width: Count = 0  # With `columns`, that of the whole input. The model itself may take others too.

    def fits(self, spec: TensorSpec) -> bool:
        if self.shape is None:
            return self.dtype == spec.dtype and self.columns is None
        shape = self.shape if self.columns is None else [*self.shape[:-1], self.width]
        if self.columns is not None and not (
            self.shape[-1:] == [len(self.columns)] == [len(set(self.columns))]
            and max(self.columns, default=self.width) < self.width
        ):
            return False
        return (
            (self.dtype, spec.shape[:1], len(shape)) == (spec.dtype, [-1], len(spec.shape) - 1)
            and all(size == wanted or wanted < 0 for size, wanted in zip(shape, spec.shape[1:], strict=True))
            and math.prod(filter(None, shape)) <= MOST_VALUES_A_SAMPLE
        )


class FlatBags(Record):
    """Dense inputs that hold a bag for each sample, as an nn.EmbeddingBag takes them. Edges are offsets and an end."""

    values: Name
    weights: Name | None
    boundaries: Name
    kind: Literal["offsets", "edges", "lengths"]


class StoredEmbedding(Record):
    """An embedding whose vectors the records hold. A shard server's view lacks the embedding, so this repeats it."""

    embedding: Name
    table: Name
    pooling: Pooling
    weighted: bool  # By the request or by position.
    # The item feature whose bags are pooled as they are. With None, a record has the ids that reach the table too.
    feature: Name | None


class CatalogSpec(Record):
    tables: Annotated[list[Name], Field(min_length=1)]  # Narrowest first. A record is in the first that it fits.
    features: list[ItemFeature] = []
    inputs: list[ItemInput] = []
    flat_bags: list[FlatBags] = []  # Both the user's and the items'.
    stored: list[StoredEmbedding] = []
    usual_ids: Count = 0  # The mean number of ids that an item had at export. Memory is reserved by it.
    # For each table, the `shards_id` that its stored vectors were pooled from. They hold for no other shards.
    pooled_from: dict[Name, str] = {}
