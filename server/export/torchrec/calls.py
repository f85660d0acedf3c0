"""Finds out which collections a model calls, and which of their lookups take a request's own features."""

from typing import Any

import torch
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

from ...errors import ExportError, listed, quoted
from . import internals
from .collection import Collection, FeatureUse
from .processors import weighs_by_position
from .traced_features import TracedFeatures


class Calls:
    """Notes the lookups of one call of the model, and answers them with zeros."""

    def __init__(self, traced: TracedFeatures) -> None:
        self._traced = traced
        self.collections: list[Collection] = []
        self.as_sent: set[tuple[Collection, FeatureUse]] = set()
        self.computes_ids = False

    def look_up(self, collection: Collection, features: KeyedJaggedTensor) -> Any:
        if collection not in self.collections:
            self.collections.append(collection)
        bags = bags_by_use(collection, features)
        as_sent = {(collection, use) for use in bags if is_as_sent(self._traced, collection, use, bags[use])}
        self.as_sent |= as_sent
        self.computes_ids |= len(as_sent) < len(bags)

        def zeros(use: FeatureUse) -> torch.Tensor:
            return torch.zeros(len(bags[use].lengths() if collection.pooled else bags[use].values()), use.dim)

        return collection.output(bags, zeros, features.inverse_indices_or_none())


def is_weighted(collection: Collection) -> bool:
    """Tells whether the weights that come with the bags apply. Position weights replace them."""
    return collection.takes_weights and (collection.processors is None or not weighs_by_position(collection.processors))


def is_as_sent(traced: TracedFeatures, collection: Collection, use: FeatureUse, bags: JaggedTensor) -> bool:
    config = collection.configs[use.table]
    takes_any_id = collection.collisions is not None or config.use_virtual_table or config.num_embeddings > 2**31
    return traced.is_as_sent(use.feature, bags, is_weighted(collection), takes_any_id)


def bags_by_use(collection: Collection, features: KeyedJaggedTensor) -> dict[FeatureUse, JaggedTensor]:
    """Returns what each lookup of a collection gets from the collection's argument."""
    if not isinstance(features, KeyedJaggedTensor):
        raise ExportError(f"{collection.title} is given a {type(features).__name__}. Give it a KeyedJaggedTensor.")
    # A float collection reads the dict that `features` has cached, and a quantized one does not.
    given = (features.flatten_lengths() if collection.quantized else features).to_dict()
    if missing := list(dict.fromkeys(use.feature for use in collection.uses if use.feature not in given)):
        raise ExportError(
            f"{collection.title} reads the feature(s) {listed(missing)}, which example_inputs lacks or the model "
            "does not pass on."
        )
    bags = {}
    for use in collection.uses:
        bags[use] = sent = given[use.feature]
        if is_weighted(collection) and sent.weights_or_none() is None:
            raise ExportError(f"{collection.title} is weighted, but {quoted(use.feature)} comes to it with no weights.")
        if collection.collisions is not None:
            bags[use] = internals.hashed_input(internals.collision_module(collection.collisions, use.table), sent)
    return bags
