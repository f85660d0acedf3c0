"""Finds TorchRec's embedding collections in a model, and describes what they hold and return."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torchrec.distributed import embedding, embeddingbag, fp_embeddingbag, mc_embedding_modules
from torchrec.distributed.quant_embedding import ShardedQuantEmbeddingCollection
from torchrec.distributed.quant_embeddingbag import ShardedQuantEmbeddingBagCollection
from torchrec.distributed.types import ShardedModule
from torchrec.modules import embedding_modules as plain
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection, FusedEmbeddingCollection
from torchrec.modules.itep_embedding_modules import ITEPEmbeddingBagCollection, ITEPEmbeddingCollection
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.quant import embedding_modules as quantized
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedTensor

from ...bundle.manifest import POOLINGS, Pooling
from ...errors import ExportError, quoted
from ...system.torch_internals import has_forward_hooks
from ..capture import modules
from ..sharding import choose
from . import internals

_QUANTIZED = (
    quantized.EmbeddingBagCollection,
    quantized.EmbeddingCollection,
    ShardedQuantEmbeddingBagCollection,
    ShardedQuantEmbeddingCollection,
)
_FEATURE_PROCESSED = (
    FeatureProcessedEmbeddingBagCollection,
    fp_embeddingbag.ShardedFeatureProcessedEmbeddingBagCollection,
)
_MANAGED_COLLISION = (
    BaseManagedCollisionEmbeddingCollection,
    mc_embedding_modules.BaseShardedManagedCollisionEmbeddingCollection,
)
# These modules wrap a collection, and compute weights or remap ids on the way to it.
_WRAPPERS = (*_FEATURE_PROCESSED, *_MANAGED_COLLISION)
_COLLECTIONS = (
    plain.EmbeddingBagCollection,
    plain.EmbeddingCollection,
    FusedEmbeddingBagCollection,
    FusedEmbeddingCollection,
    embeddingbag.ShardedEmbeddingBagCollection,
    embedding.ShardedEmbeddingCollection,
    *_QUANTIZED,
    *_WRAPPERS,
)
_COLLECTION_NAMES = {kind.__name__ for kind in _COLLECTIONS}
_FROM_CHECKPOINT = "Save a checkpoint, and export the unsharded model with checkpoint=."
_REFUSED: dict[Any, str] = {
    (ITEPEmbeddingBagCollection, ITEPEmbeddingCollection): (
        "prunes its tables while it runs. Export the collection inside it, with its address lookups as "
        "index_remapping=."
    ),
    (FullyShardedDataParallel, FSDPModule): f"has its dense weights sharded. {_FROM_CHECKPOINT}",
    ShardedModule: f"is sharded in a way that export cannot read. {_FROM_CHECKPOINT}",
}


@dataclass(frozen=True)
class FeatureUse:
    """Describes the lookup of one feature in one table of a collection."""

    key: str  # This is the lookup's name in the collection's output.
    feature: str
    table: str
    pooling: Pooling
    dim: int


class Collection:
    def __init__(self, path: str, module: Any) -> None:
        self.path = path
        self.module = module
        self.title = _title(path, module)
        # `inner` is the module that has the tables.
        self.inner = internals.wrapped_collection(module) if isinstance(module, _WRAPPERS) else module
        self.collisions = internals.managed_collisions(module, required=isinstance(module, _MANAGED_COLLISION))
        self.processors = internals.feature_processors(module, required=isinstance(module, _FEATURE_PROCESSED))

        self.pooled = internals.is_pooled(self.inner)
        self.quantized = isinstance(self.inner, _QUANTIZED)
        self.sharded = isinstance(self.inner, ShardedModule)
        self.takes_weights = self.pooled and internals.is_weighted(self.inner)
        self._refuse_changed_behaviour()

        configs = internals.table_configs(self.inner)
        if self.quantized:  # A quantized collection regroups its tables, and its outputs with them.
            groups = [config.pooling if self.pooled else config.data_type for config in configs]
            configs = [configs[i] for i in sorted(range(len(configs)), key=lambda i: groups.index(groups[i]))]
        self.configs = {config.name: config for config in configs}
        self.uses = [
            FeatureUse(key, feature, config.name, self._pooling(config), config.embedding_dim)
            for config, keys in zip(configs, plain.get_embedding_names_by_table(configs), strict=True)
            for key, feature in zip(keys, config.feature_names, strict=True)
        ]

    def pooled_output(self, values: torch.Tensor) -> Any:
        keys, dims = [use.key for use in self.uses], [use.dim for use in self.uses]
        return self._returned(KeyedTensor(keys=keys, length_per_key=dims, values=values.to(self._output_dtype())))

    def output(
        self,
        bags: Mapping[FeatureUse, JaggedTensor],
        rows: Callable[[FeatureUse], torch.Tensor],
        inverse_indices: tuple[list[str], torch.Tensor] | None,
    ) -> Any:
        """`rows` gives a row for each of a lookup's bags, or for each of its ids if it is unpooled."""
        if self.pooled:
            parts = [rows(use) for use in self.uses]
            if inverse_indices:
                keys, indices = inverse_indices
                chosen = [indices[keys.index(use.feature)] for use in self.uses]
                parts = [part.index_select(0, places) for part, places in zip(parts, chosen, strict=True)]
            return self.pooled_output(torch.cat(parts, dim=1))
        with_ids = internals.needs_indices(self.inner) and self.collisions is None
        return self._returned(
            {
                use.key: JaggedTensor(
                    values=rows(use).to(self._output_dtype()),
                    lengths=bags[use].lengths(),
                    weights=bags[use].values() if with_ids else None,
                )
                for use in self.uses
            }
        )

    def _returned(self, embeddings: Any) -> Any:
        if self.collisions is None or not self.path:
            return embeddings
        has_ids = self.quantized or internals.returns_remapped_ids(self.module)
        return embeddings, _RemappedIds(self.title) if has_ids else None

    def _output_dtype(self) -> torch.dtype:
        if not self.quantized:
            return torch.float32
        if self.sharded:
            return internals.fused_params(self.module)["output_dtype"].as_dtype()
        return self.module.output_dtype()

    def _pooling(self, config: Any) -> Pooling:
        return (
            choose(config.pooling, POOLINGS, f"The pooling of table {quoted(config.name)}") if self.pooled else "none"
        )

    def _refuse_changed_behaviour(self) -> None:
        if not all(runs_only_torchrec(part) for part in (self.module, self.inner, self.collisions) if part is not None):
            raise ExportError(
                f"{self.title} has a forward or hooks of its own, which the server's lookup would skip. "
                "Put that code in a module around a plain collection."
            )
        if not self._output_dtype().is_floating_point:
            raise ExportError(f"{self.title} returns {self._output_dtype()}. Quantize it with a float output type.")


class _RemappedIds:
    """Stands in for a managed-collision collection's second result, and refuses a model that uses it."""

    def __init__(self, title: str) -> None:
        self._title = title

    def __getattr__(self, _: Any) -> NoReturn:
        raise ExportError(
            f"{self._title} returns remapped ids that the model goes on to use, but the server keeps those to "
            "itself. Take lengths from the model's input, and put every table of those ids in that collection."
        )

    __getitem__ = __getattr__


def runs_only_torchrec(module: Any) -> bool:
    """Tells whether calling the module runs TorchRec's code and no other."""
    customized = has_forward_hooks(module) or "forward" in vars(module)
    return not customized and type(module).forward.__module__.startswith("torchrec.")


def walk(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yields the modules down to the collections, with their paths."""
    return modules.walk(model, _COLLECTIONS)


def training_group(model: torch.nn.Module) -> Any:
    """Returns the process group that the model's tables are sharded over, or None if they are not sharded."""
    for _, module in walk(model):
        if isinstance(module, ShardedModule) and not isinstance(module, _QUANTIZED):
            return internals.process_group(module)
    return None


def table_names(collections: list[Collection]) -> dict[tuple[Collection, str], str]:
    """A table keeps its name, unless another collection has one of that name too."""
    uses = Counter(table for collection in collections for table in collection.configs)
    return {(c, t): t if uses[t] == 1 else f"{c.path}.{t}" for c in collections for t in c.configs}


def find_collections(model: torch.nn.Module) -> list[Collection]:
    internals.warn_if_untested()
    found: dict[int, Collection] = {}
    for path, module in walk(model):
        if isinstance(module, _COLLECTIONS):
            found.setdefault(id(module), Collection(path, module))
        elif isinstance(module, torch.jit.ScriptModule) and module.original_name in _COLLECTION_NAMES:
            raise ExportError(
                f"The collection {quoted(path)} is compiled to TorchScript, which hides its tables' configs. "
                "Export the model from before torch.jit.script. Modules of the dense part may stay scripted."
            )
        elif reason := next((text for kinds, text in _REFUSED.items() if isinstance(module, kinds)), None):
            raise ExportError(f"{_title(path, module)} {reason}")
    return list(found.values())


def _title(path: str, module: Any) -> str:
    return f"Module {quoted(path)} ({type(module).__name__})" if path else "The model"
