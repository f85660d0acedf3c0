"""Turns feature processors that weigh each id by its position in the bag into an array for each feature."""

import numpy as np
import torch
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessorDictWrapper

from ...errors import ExportError, quoted
from . import internals
from .collection import Collection, runs_only_torchrec
from .weights import Weights


def position_weights(collection: Collection, feature: str, weights: Weights) -> np.ndarray | None:
    """Returns the weight of each position, or None if the feature has no processor and so all its ids weigh 1."""
    processor = collection.processors
    if isinstance(processor, FeatureProcessorDictWrapper) and runs_only_torchrec(processor):
        processor = internals.processors_by_feature(processor)
    if isinstance(processor, torch.nn.ModuleDict):
        processor = dict(processor.items()).get(feature)
    if processor is None:
        return None
    if not (
        isinstance(processor, PositionWeightedModule | PositionWeightedModuleCollection)
        and runs_only_torchrec(processor)
    ):
        raise ExportError(
            f"{collection.title} weighs feature {quoted(feature)} with a {type(processor).__name__}, whose code a "
            "server cannot run. Use PositionWeightedModule or PositionWeightedModuleCollection, or send the "
            "weights from the client and export the weighted collection inside."
        )
    if isinstance(processor, PositionWeightedModule):
        found = weights.tensor(collection, processor, "position_weight")
    elif feature in processor.position_weights:
        found = weights.tensor(collection, processor.position_weights, feature)
    else:
        return None
    return None if found is None else found.float().numpy().copy()
