"""Describes what the server looks up for a TorchRec model, and does the same lookups without the bundle."""

from typing import Any

import numpy as np
import torch

from ...bundle.manifest import EmbeddingSpec
from ...errors import quoted
from ..assemble import embedding_names
from ..capture.samples import Jagged
from ..capture.trace import GraphValues
from ..sources.keyed import KeyedRows
from ..verify.reference import embed
from . import internals
from .calls import Calls, bags_by_use, is_as_sent, is_weighted
from .collection import Collection, FeatureUse
from .features import bags_of
from .id_maps import id_map
from .options import CollectionOptions
from .processors import position_weights
from .traced_features import TracedFeatures
from .weights import Weights


class Lookups:
    """`sent` has the embeddings of the request's own features. The graph makes the other lookups itself."""

    def __init__(self, calls: Calls, options: CollectionOptions, weights: Weights) -> None:
        collections = calls.collections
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
        self._specs: dict[tuple[Collection, FeatureUse], EmbeddingSpec] = {}
        uses = [(collection, use) for collection in collections for use in collection.uses]
        names = embedding_names([(use.feature, options.names[collection, use.table]) for collection, use in uses])
        for name, (collection, use) in zip(names, uses, strict=True):
            remap, key = self._id_maps[collection, use.table], None
            weighted = is_weighted(collection)
            if not weighted and (by_position := position_weights(collection, use.feature, weights)) is not None:
                self.tensors[key := f"{name}.position_weights"] = by_position
            self._specs[collection, use] = EmbeddingSpec(
                name=name,
                feature=use.feature,
                table=options.names[collection, use.table],
                pooling=use.pooling,
                weighted=weighted,
                position_weights=key,
                remap=remap.spec if remap else None,
            )
        self.sent = {key: spec for key, spec in self._specs.items() if key in calls.as_sent}
        # A runnable collection is called itself as the reference, which also checks how export has read its rows.
        changed = {key[0] for key, remap in self._id_maps.items() if remap} | {c for c in collections if c.processors}
        self._runnable = {
            c
            for c in collections
            if c.quantized and not (c.sharded or c in changed or weights.from_checkpoint)
            if c.module.device.type == "cpu"
        }

    def from_graph(self, values: GraphValues, traced: TracedFeatures, collection: Collection, features: Any) -> Any:
        """A lookup of a request's own feature is an input of the graph, and any other is a node."""
        bags, inverse = bags_by_use(collection, features), features.inverse_indices_or_none()
        inverse = None if inverse and traced.gives_own_bags(inverse[1]) else inverse
        inputs = {
            use: self.sent[collection, use].name
            for use, jagged in bags.items()
            if (collection, use) in self.sent and is_as_sent(traced, collection, use, jagged)
        }
        if collection.pooled and len(inputs) == len(bags) and not inverse:
            return collection.pooled_output(values.pooled(inputs[collection.uses[0]], inputs[collection.uses[-1]]))

        def rows(use: FeatureUse) -> torch.Tensor:
            if name := inputs.get(use):
                return values.pooled(name, name) if collection.pooled else values.get("rows", name)
            spec, jagged = self._specs[collection, use], bags[use]
            spec, ids = spec.model_copy(update={"name": spec.table}), jagged.values().long()
            if not collection.pooled:
                return values.computed.rows(spec, ids, use.dim, allows_no_row=True)
            weights = jagged.weights().float() if spec.weighted else None
            return values.computed.bags(spec, ids, jagged.lengths(), weights, use.dim, allows_no_row=True)

        return collection.output(bags, rows, inverse)

    def from_sources(self, collection: Collection, features: Any) -> Any:
        bags = bags_by_use(collection, features)
        arrays = {use: self._as_the_table_gets(collection, use, bags_of(jagged)) for use, jagged in bags.items()}
        if collection in self._runnable and not features.variable_stride_per_key():
            return internals.without_feature_order_cache(collection.module)(features)

        def rows(use: FeatureUse) -> torch.Tensor:
            spec = self._specs[collection, use]
            weighted = spec.weighted or spec.position_weights is not None
            return embed(self.plans[collection, use.table], use.pooling, arrays[use], weighted)

        return collection.output(bags, rows, features.inverse_indices_or_none())

    def _as_the_table_gets(self, collection: Collection, use: FeatureUse, bags: Jagged) -> Jagged:
        spec, plan = self._specs[collection, use], self.plans[collection, use.table]
        if remap := self._id_maps[collection, use.table]:
            bags = bags._replace(values=remap.reference(bags.values))
        elif not isinstance(plan.source, KeyedRows):
            rows = plan.source.rows
            if len(wrong := bags.values[(bags.values < -1) | (bags.values >= rows)]):
                raise IndexError(f"Table {quoted(plan.name)} takes the ids 0 to {rows - 1}, not {wrong[0]}.")
        if spec.position_weights:
            places = np.arange(len(bags.values)) - np.repeat(bags.lengths.cumsum() - bags.lengths, bags.lengths)
            bags = bags._replace(weights=self.tensors[spec.position_weights][places])
        return bags
