"""Reads a collection's values from the module itself, from its shards on several ranks, or from a checkpoint."""

from functools import cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ...bundle.encoding import ROW_TYPES, RowType, header_bytes, row_bytes
from ...errors import ExportError, quoted
from ...system.torch_internals import is_sharded_tensor, local_part
from ..distributed.process_group import ProcessGroup
from ..distributed.sharded_table import ShardedRows
from ..sharding import choose
from ..sources.checkpoint import Checkpoint
from ..sources.keyed import KeyedRows
from ..sources.kv_zch import kv_zch_columns
from ..sources.rows import FloatRows, QuantizedRows, RowSource
from ..sources.sharded_tensor import ShardedHandle, TensorShard, read_all
from . import internals
from .collection import Collection


class Weights:
    def __init__(self, checkpoint: Checkpoint | None, group: ProcessGroup) -> None:
        self._checkpoint, self._group = checkpoint, group
        self.from_checkpoint = checkpoint is not None
        self._state = cache(lambda module: module.state_dict())

    def table(self, collection: Collection, table: str) -> RowSource:
        if collection.configs[table].use_virtual_table:
            return _virtual_table(self._checkpoint, collection, table)
        if self._checkpoint:
            return _stored_table(self._checkpoint, collection, table)
        if collection.quantized:
            return _quantized_table(collection, table)
        config, rows = collection.configs[table], _kept_rows(collection, table)
        if not collection.sharded:
            return FloatRows(table, weights_of(collection, table), rows)
        shards = local_shards(self._state(collection.inner)[f"{_tables_attribute(collection)}.{table}.weight"])
        shape = (config.num_embeddings, config.embedding_dim)
        return ShardedRows(table, shape, shards, rows or shape[0], self._group)

    def tensor(self, collection: Collection, module: Any, name: str) -> torch.Tensor | None:
        """Returns a parameter or buffer of a module inside a collection. Only the leader gets a sharded one."""
        path = next(path for path, inner in torch.nn.Module.named_modules(collection.module) if inner is module)
        key, value = _joined(collection.path, path, name), getattr(module, name)
        if self._checkpoint:
            return read_all(self._checkpoint.get(key, None if collection.sharded else tuple(value.shape)))
        if value.is_meta:
            raise ExportError(f"{quoted(key)} is on the meta device and has no values. Load it, or pass checkpoint=.")
        if collection.sharded and not collection.quantized:
            saved = self._state(collection.module).get(_joined(path, name))
            if is_sharded_tensor(saved):
                by_rank = self._group.gather(
                    [TensorShard(offsets, read_all(data)) for offsets, data in local_shards(saved)]
                )
                shards = {shard.offsets: shard for of_rank in by_rank for shard in of_rank}
                return (
                    read_all(ShardedHandle(quoted(key), saved.size(), value.dtype, [*shards.values()]))
                    if by_rank
                    else None
                )
        return value.detach().cpu()


def weights_of(collection: Collection, table: str) -> Any:
    """Returns a table's weights from a float collection, which may be sharded."""
    if collection.sharded:
        return collection.inner.state_dict()[f"{_tables_attribute(collection)}.{table}.weight"]
    return getattr(collection.inner, _tables_attribute(collection))[table].weight


def table_key(collection: Collection, table: str) -> str:
    return _joined(collection.path, _tables_attribute(collection), table, "weight")


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _tables_attribute(collection: Collection) -> str:
    return "embedding_bags" if collection.pooled else "embeddings"


def _kept_rows(collection: Collection, table: str) -> int | None:
    """A pruned table keeps its first rows, as in TorchRec's quantizer."""
    marked = internals.rows_after_pruning(collection.module)
    return marked.get(table, collection.configs[table].num_embeddings_post_pruning) if collection.pooled else None


def _row_type(config: Any) -> RowType:
    return choose(config.data_type, ROW_TYPES, f"The data type of table {quoted(config.name)}")


def local_shards(value: Any) -> list[TensorShard]:
    if is_sharded_tensor(value):
        return [TensorShard(tuple(shard.metadata.shard_offsets), shard.tensor) for shard in value.local_shards()]
    if isinstance(value, DTensor):
        local = local_part(value)
        return list(map(TensorShard, map(tuple, local.local_offsets()), local.local_shards()))
    return [TensorShard((0, 0), value)]


def _virtual_table(checkpoint: Checkpoint | None, collection: Collection, table: str) -> RowSource:
    if checkpoint is None or collection.collisions is not None:
        raise ExportError(
            f"Table {quoted(table)} is virtual, so its ids and rows come from a checkpoint. Build the model on the "
            "meta device, without managed collisions for that table, and pass checkpoint=."
        )
    config, stem = collection.configs[table], table_key(collection, table).removesuffix("weight")
    policy = config.virtual_table_eviction_policy
    columns = kv_zch_columns(table, lambda part: checkpoint.find(stem + part), config.embedding_dim, policy)
    return KeyedRows(table, **columns, eviction=policy)


def _stored_table(checkpoint: Checkpoint, collection: Collection, table: str) -> RowSource:
    config, key, kept = collection.configs[table], table_key(collection, table), _kept_rows(collection, table)
    stored = checkpoint.get(key)
    rows = kept if kept and stored.shape[0] == kept else config.num_embeddings
    if stored.dtype != torch.uint8:
        source = FloatRows(table, checkpoint.get(key, (rows, config.embedding_dim)), kept)
        source.fixed_dtype = _row_type(config) if collection.quantized else None
        return source
    if not collection.quantized:
        raise ExportError(
            f"Table {quoted(table)} is quantized in the checkpoint, which does not say to what type. "
            "Quantize the model on the meta device in the same way, and export that."
        )
    dtype = _row_type(config)
    parts = [part for suffix in ("_qscale", "_qbias") if (part := checkpoint.find(key + suffix)) is not None]
    size = row_bytes(dtype, config.embedding_dim)
    padded = size + -size % getattr(collection.module, "row_alignment", 1)
    widths = [size - header_bytes(dtype)] if parts else [size, padded]
    checkpoint.get(key, (rows, stored.shape[-1] if stored.shape[-1] in widths else widths[-1]))
    return QuantizedRows([*parts, stored], dtype, config.embedding_dim)


def _quantized_table(collection: Collection, table: str) -> RowSource:
    """FBGEMM's kernels hand out codes and their scales apart. Side by side, they are the bundle's rows."""
    config, module = collection.configs[table], collection.module
    dtype, header = _row_type(config), header_bytes(_row_type(config))
    shards: list[TensorShard] = []
    scales: dict[int, torch.Tensor] = {}
    for kernel in module.tbes_configs() if collection.sharded else internals.kernels(module):
        for index, (codes, scale_bias) in enumerate(kernel.split_embedding_weights()):
            shard = module.tbes_configs()[kernel].embedding_tables[index] if collection.sharded else None
            if (shard.name if shard else kernel.embedding_specs[index][0]) != table or not len(codes):
                continue
            if codes.is_meta:
                raise ExportError(
                    f"Table {quoted(table)} is on the meta device and has no values. Load it, or pass checkpoint=."
                )
            top, left = shard.local_metadata.shard_offsets if shard else (0, 0)
            width = row_bytes(dtype, kernel.embedding_specs[index][2]) - header
            shards.append(TensorShard((top, row_bytes(dtype, left)), codes.view(torch.uint8)[:, :width]))
            if header and not torch.equal(scales.setdefault(top, scale_bias).cpu(), scale_bias.cpu()):
                raise ExportError(
                    f"The column shards of table {quoted(table)} were quantized apart, so a row has several "
                    "scales. Quantize the model before sharding it, or export the float model."
                )
    shards += [TensorShard((top, 0), scale_bias.view(torch.uint8)) for top, scale_bias in scales.items()]
    shape = (max((t.offsets[0] + len(t.data) for t in shards), default=0), row_bytes(dtype, config.embedding_dim))
    return QuantizedRows(
        [ShardedHandle(f"table {quoted(table)}", shape, torch.uint8, shards)], dtype, config.embedding_dim
    )
