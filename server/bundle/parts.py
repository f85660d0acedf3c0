"""A model divided among shard servers: which server holds each shard, and what each process sees of a version."""

from typing import NamedTuple

import numpy as np

from .manifest import BUCKETS, EmbeddingSpec, FeatureSpec, Manifest, Part, Pooling, ShardSpec, TableSpec
from .remap import id_map_names
from .virtual import buckets_of

_SIGNIFICANT_BITS = 3


class Piece(NamedTuple):
    """One band of an embedding's columns, which a shard server pools as a unit."""

    embedding: EmbeddingSpec
    table: TableSpec
    band: int
    shards: list[ShardSpec]


def part_of(manifest: Manifest, shard: int | None, count: int) -> Manifest:
    """Returns the manifest as shard server number `shard` of `count` sees it, or as a front does if `shard` is None.

    The view lists only that process's files, but tables keep their shapes. A shard server has a feature and an
    embedding for each of its pieces, and it pools only by summing.
    """
    holders, tables = iter(_holders(manifest, count)), []
    for table in manifest.tables:
        pairs = zip(table.shards, holders, strict=False)
        shards = [spec if holder == shard else spec.model_copy(update={"held_by": holder}) for spec, holder in pairs]
        deltas = table.deltas if any(spec.is_held for spec in shards) else []
        tables.append(table.model_copy(update={"shards": shards, "deltas": deltas}))
    part = Part(shard=shard, count=count, whole=manifest.digest())
    view = manifest.model_copy(update={"tables": tables, "part": part})
    if shard is None:
        return view.model_copy(update={"hot_set": None})

    pieces = [piece for piece in pieces_of(view) if any(spec.is_held for spec in piece.shards)]
    lengths = {feature.name: feature.example_length for feature in manifest.features}
    features, embeddings = [], []
    for embedding, table, band, _ in pieces:
        name, weighted = f"{embedding.name}/{band}", embedding.weighted or embedding.position_weights is not None
        features.append(FeatureSpec(name=name, weighted=weighted, example_length=lengths[embedding.feature]))
        pooling: Pooling = "none" if embedding.pooling == "none" else "sum"
        embeddings.append(EmbeddingSpec(name=name, feature=name, table=table.name, pooling=pooling, weighted=weighted))
    part = part.model_copy(update={"bands": [piece.band for piece in pieces], "id_maps": id_map_names(manifest)})
    changes = {"features": features, "embeddings": embeddings, "part": part, "dense": None, "tensors": None}
    return view.model_copy(update=changes)


def pieces_of(manifest: Manifest) -> list[Piece]:
    """Lists the pieces in the order of the outputs' columns."""
    tables = {table.name: table for table in manifest.tables}
    pieces = []
    for index, embedding in enumerate(manifest.embeddings):
        table = tables[embedding.table]
        for band, shards in enumerate(table.column_bands()):
            if not (manifest.part and manifest.part.bands) or manifest.part.bands[index] == band:
                pieces.append(Piece(embedding, table, band, shards))
    return pieces


def are_held(ids: np.ndarray, table: TableSpec) -> np.ndarray:
    """Whether this process has any columns of each id's row."""
    places, held = buckets_of(ids) if table.virtual else ids, np.zeros(len(ids), bool)
    for first, end in _held_spans(table):
        held |= (places >= first) & (places < end)
    return held


def held_share(table: TableSpec) -> float:
    """Returns the share of a virtual table's ids that this process holds."""
    return sum(end - first for first, end in _held_spans(table)) / BUCKETS


def _held_spans(table: TableSpec) -> list[tuple[int, int]]:
    if not table.virtual:
        return [(shard.first_row, shard.first_row + shard.rows) for shard in table.shards if shard.is_held]
    ends = [*(shard.first_bucket for shard in table.shards[1:]), BUCKETS]
    return [(shard.first_bucket, end) for shard, end in zip(table.shards, ends, strict=True) if shard.is_held]


def _holders(manifest: Manifest, count: int) -> list[int]:
    """The largest shard goes to the emptiest server. Sizes are rounded, so that a little growth moves nothing."""
    sizes = [_rounded(table.shard_bytes(shard)) for table in manifest.tables for shard in table.shards]
    holders, loads = [0] * len(sizes), [0] * count
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        holders[index] = loads.index(min(loads))
        loads[holders[index]] += sizes[index]
    return holders


def _rounded(size: int) -> int:
    dropped = max(0, size.bit_length() - _SIGNIFICANT_BITS)
    return max(1, (size + (1 << dropped >> 1)) >> dropped << dropped)
