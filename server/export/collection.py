"""TorchRec's embedding collections: finding them in a model, and what they hold and return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torchrec.modules import embedding_modules as float_modules
from torchrec.quant import embedding_modules as quantized_modules
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from ..bundle.encoding import ROW_TYPES
from ..bundle.manifest import POOLINGS, Pooling
from ..errors import ExportError, quoted
from .layout import choose
from .sources import FloatRows, QuantizedRows, RowSource

_POOLED = (float_modules.EmbeddingBagCollection, quantized_modules.EmbeddingBagCollection)
_UNPOOLED = (float_modules.EmbeddingCollection, quantized_modules.EmbeddingCollection)


@dataclass(frozen=True)
class Use:
    """One feature looked up in one table of a collection."""

    key: str  # Its name in the collection's output.
    feature: str
    table: str
    pooling: Pooling
    dim: int


class Collection:
    def __init__(self, path: str, module: Any) -> None:
        self.path = path
        self.module = module
        self.title = f"Module {quoted(path)} ({type(module).__name__})" if path else "The model"
        self.pooled = isinstance(module, _POOLED)
        self.quantized = hasattr(module, "_emb_modules")
        self.weighted = self.pooled and self.module.is_weighted()
        self._refuse_changed_behaviour()

        configs = self.module.embedding_bag_configs() if self.pooled else self.module.embedding_configs()
        if self.quantized:  # It regroups its tables, and its outputs with them.
            configs = [config for group in self.module._key_to_tables.values() for config in group]
        self.configs = {config.name: config for config in configs}
        self.uses = [
            Use(key, feature, config.name, self._pooling(config), config.embedding_dim)
            for config, keys in zip(configs, float_modules.get_embedding_names_by_table(configs), strict=True)
            for key, feature in zip(keys, config.feature_names, strict=True)
        ]

    def source(self, table: str) -> RowSource:
        config = self.configs[table]
        if not self.quantized:
            return FloatRows(
                table, (self.module.embedding_bags if self.pooled else self.module.embeddings)[table].weight
            )
        parts = [part for tbe in self.module._emb_modules for part in tbe.split_embedding_weights()]
        codes, scale_bias = parts[list(self.configs).index(table)]
        dtype = choose(config.data_type, ROW_TYPES, f"The data type of table {quoted(table)}")
        return QuantizedRows(codes, scale_bias, dtype, config.embedding_dim)

    def pooled_output(self, values: torch.Tensor) -> KeyedTensor:
        keys, dims = [use.key for use in self.uses], [use.dim for use in self.uses]
        return KeyedTensor(keys=keys, length_per_key=dims, values=values.to(self._output_dtype()))

    def unpooled_output(self, features: KeyedJaggedTensor, rows: Callable[[Use], torch.Tensor]) -> Any:
        return {
            use.key: JaggedTensor(
                values=rows(use).to(self._output_dtype()),
                lengths=features[use.feature].lengths(),
                weights=features[use.feature].values() if self.module.need_indices() else None,
            )
            for use in self.uses
        }

    def output(self, features: KeyedJaggedTensor, rows: Callable[[Use], torch.Tensor]) -> Any:
        if self.pooled:
            return self.pooled_output(torch.cat([rows(use) for use in self.uses], dim=1))
        return self.unpooled_output(features, rows)

    def _output_dtype(self) -> torch.dtype:
        return self.module.output_dtype() if self.quantized else torch.float32

    def _pooling(self, config: Any) -> Pooling:
        if getattr(config, "use_virtual_table", False):
            raise ExportError(f"Table {quoted(config.name)} is virtual, which this version of coldrow cannot serve.")
        return (
            choose(config.pooling, POOLINGS, f"The pooling of table {quoted(config.name)}") if self.pooled else "none"
        )

    def _refuse_changed_behaviour(self) -> None:
        module = self.module
        if type(module).forward not in [known.forward for known in _POOLED + _UNPOOLED] or (
            module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        ):
            raise ExportError(
                f"{self.title} has a forward or hooks of its own, which the server's lookup would skip. "
                "Put that code in a module around a plain collection."
            )
        if not self._output_dtype().is_floating_point:
            raise ExportError(f"{self.title} returns {self._output_dtype()}. Quantize it with a float output type.")


def find_collections(model: torch.nn.Module) -> list[Collection]:
    found: list[Collection] = []
    for path, module in model.named_modules():
        inside = any(path.startswith(f"{outer.path}.") or not outer.path for outer in found)
        if isinstance(module, _POOLED + _UNPOOLED) and not inside:
            found.append(Collection(path, module))
    if not found:
        raise ExportError(
            "The model holds no EmbeddingBagCollection or EmbeddingCollection. "
            "For tables of another kind, give their weights to coldrow.export_tables."
        )
    return found
