"""Describes what the server looks up for a TorchRec model, and does the same lookups without the bundle."""

from typing import Any

import numpy as np
import torch

from ...bundle.manifest import EmbeddingSpec
from ..assemble import embedding_names
from ..capture.trace import GraphValues
from ..verify.reference import embed
from . import internals
from .collection import Collection, FeatureUse
from .features import bags_of
from .id_maps import id_map
from .options import CollectionOptions
from .position_weights import position_weights
from .weights import Weights


class Lookups:
    def __init__(self, collections: list[Collection], options: CollectionOptions, weights: Weights) -> None:
        self.plans = {key: options.plan(key, weights.table(*key)) for key in options.names}
        self._id_maps = {
            key: id_map(*key, plan.name, plan.source.rows, options.get("index_remapping", key), weights)
            for key, plan in self.plans.items()
        }
        self.tensors = {
            f"{remap.spec.key}.{part}": array
            for remap in self._id_maps.values()
            if remap
            for part, array in remap.parts.items()
        }
        self.embeddings: dict[tuple[Collection, FeatureUse], EmbeddingSpec] = {}
        uses = [(collection, use) for collection in collections for use in collection.uses]
        names = embedding_names([(use.feature, options.names[collection, use.table]) for collection, use in uses])
        for name, (collection, use) in zip(names, uses, strict=True):
            remap, key = self._id_maps[collection, use.table], None
            if (by_position := position_weights(collection, use.feature, weights)) is not None:
                self.tensors[key := f"{name}.position_weights"] = by_position
            self.embeddings[collection, use] = EmbeddingSpec(
                name=name,
                feature=use.feature,
                table=options.names[collection, use.table],
                pooling=use.pooling,
                weighted=collection.weighted,
                position_weights=key,
                remap=remap.spec if remap else None,
            )
        # A runnable collection is called itself as the reference, which also checks how export has read its rows.
        changed = {key[0] for key, remap in self._id_maps.items() if remap} | {c for c in collections if c.processors}
        self._runnable = {
            c
            for c in collections
            if c.quantized and not (c.sharded or c in changed or weights.from_checkpoint)
            if c.module.device.type == "cpu"
        }

    def from_graph(self, values: GraphValues, collection: Collection, features: Any) -> Any:
        names = {use: self.embeddings[collection, use].name for use in collection.uses}
        if collection.pooled:
            return collection.pooled_output(values.pooled(names[collection.uses[0]], names[collection.uses[-1]]))
        return collection.unpooled_output(features, lambda use: values.get("rows", names[use]))

    def from_sources(self, collection: Collection, features: Any) -> Any:
        if collection in self._runnable:
            return internals.without_feature_order_cache(collection.module)(features)

        def rows(use: FeatureUse) -> torch.Tensor:
            spec, bags = self.embeddings[collection, use], bags_of(features[use.feature])
            if remap := self._id_maps[collection, use.table]:
                bags = bags._replace(values=remap.reference(bags.values))
            if spec.position_weights:
                places = np.concatenate([np.arange(length) for length in bags.lengths])
                bags = bags._replace(weights=self.tensors[spec.position_weights][places])
            weighted = spec.weighted or spec.position_weights is not None
            return embed(self.plans[collection, use.table], use.pooling, bags, weighted)

        return collection.output(features, rows)
