"""Feature processors compute the weights of ids.

Those of TorchRec that weigh an id by its position become an array for each feature. Any other is traced.
"""

from typing import Any

import numpy as np
import torch
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessorDictWrapper
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from . import internals
from .collection import Collection, runs_only_torchrec
from .weights import Weights


def weighs_by_position(processors: Any) -> bool:
    processors = _unwrapped(processors)
    return all(
        isinstance(one, PositionWeightedModule | PositionWeightedModuleCollection) and runs_only_torchrec(one)
        for one in (processors.values() if isinstance(processors, torch.nn.ModuleDict) else [processors])
    )


def position_weights(collection: Collection, feature: str, weights: Weights) -> np.ndarray | None:
    """Returns the weight of each position, or None if the feature has no processor and so all its ids weigh 1."""
    processor = _unwrapped(collection.processors)
    if isinstance(processor, torch.nn.ModuleDict):
        processor = dict(processor.items()).get(feature)
    if isinstance(processor, PositionWeightedModule):
        found = weights.tensor(collection, processor, "position_weight")
    elif processor is not None and feature in processor.position_weights:
        found = weights.tensor(collection, processor.position_weights, feature)
    else:
        return None
    return None if found is None else found.float().numpy().copy()


def processed(processors: Any, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Runs a collection's processors as the collection does."""
    if not isinstance(processors, torch.nn.ModuleDict):
        return processors(features)
    bags = features.to_dict()
    return KeyedJaggedTensor.from_jt_dict(
        {key: processor(bags[key]) for key, processor in processors.items() if key in bags}
    )


def _unwrapped(processors: Any) -> Any:
    is_wrapper = isinstance(processors, FeatureProcessorDictWrapper) and runs_only_torchrec(processors)
    return internals.processors_by_feature(processors) if is_wrapper else processors
