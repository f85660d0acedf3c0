"""Works out which of a model's features and dense inputs a catalog gives, and in what shape."""

import math
from collections.abc import Collection
from typing import Literal

import numpy as np

from ...bundle.catalog_spec import CatalogSpec, FlatBags, ItemFeature, ItemInput
from ...bundle.manifest import DenseSpec, Manifest, TensorSpec
from ...devices.streams import Streams
from ...errors import ExportError, listed, quoted, suggestion
from ...graph.flat_bags import bag_inputs
from ...graph.stored import Graph
from ...wire.catalog import Catalog, Column, column_for, item_shape, weights_column
from ...wire.inputs import LONE_DENSE_NAME
from ...wire.ranking import CANDIDATES, UNKNOWN
from ..capture.samples import Samples


class Description:
    """`sources` names the catalog's columns that the model reads."""

    def __init__(self, catalog: Catalog, manifest: Manifest, graph: Graph, streams: Streams, example: Samples) -> None:
        assert manifest.dense
        self._catalog, self._dense, self._streams = catalog, manifest.dense, streams
        self._example = example
        if taken := [spec.name for spec in manifest.dense.outputs if spec.name in (CANDIDATES, UNKNOWN)]:
            raise ExportError(f"The result of rank has {listed(taken)} already. Give the model's output another name.")
        self._features = [f for f in manifest.features if f.required and self._column(f.name)]
        self._inputs = {spec.name: self._column(spec.name) for spec in manifest.dense.inputs if self._column(spec.name)}
        if len(manifest.dense.inputs) == 1 and not self._inputs and (lone := self._column(LONE_DENSE_NAME)):
            self._inputs = {manifest.dense.inputs[0].name: lone}
        self._flat_bags = _flat_bags(graph, manifest.dense, example)
        self.sources = [*(self._column(f.name) for f in self._features), *self._inputs.values()]
        self._check_names(manifest)
        weighted = [f.name for f in self._features if f.weighted] + [b.values for b in self._flat_bags if b.weights]
        self.sources += filter(None, (weights_column(name, catalog.names) for name in weighted if catalog.is_table))

    def spec(self, first: dict[str, Column]) -> CatalogSpec:
        """`first` has the first items' columns, which settle a padded length. The spec has no tables yet."""
        specs, inputs = {spec.name: spec for spec in self._dense.inputs}, []
        flat = {name for bags in self._flat_bags if bags.values in self._inputs for name in (bags.values, bags.weights)}
        for name, spec in specs.items():
            if name in flat:
                inputs.append(ItemInput(name=name, dtype=spec.dtype, shape=None))
            elif name in self._inputs:
                inputs.append(self._input(spec, first.get(self._inputs[name])))
        features = [
            ItemFeature(
                name=feature.name,
                id_limit=self._streams.id_limit(feature.name),
                max_length=self._streams.max_length(feature.name),
                weighted=feature.weighted,
            )
            for feature in self._features
        ]
        return CatalogSpec(tables=["-"], features=features, inputs=inputs, flat_bags=self._flat_bags)

    def _column(self, name: str) -> str:
        return column_for(name, self._catalog.names, self._catalog.is_table) or ""

    def _check_names(self, manifest: Manifest) -> None:
        known = [*(f.name for f in manifest.features if f.required), *(spec.name for spec in self._dense.inputs)]
        unread = {*self._dense.ignored_inputs, *(f.name for f in manifest.features if not f.computed)}
        given = [] if self._catalog.is_table else [name for name in self._catalog.names if name not in unread]
        if unknown := [name for name in given if name not in self.sources]:
            raise ExportError(
                f"The catalog has {quoted(unknown[0])}, and the model has no such feature or dense input."
                f"{suggestion(unknown[0], known)} It takes {listed(known)}."
            )
        if not self.sources:
            raise ExportError(
                f"The catalog gives none of the model's features and dense inputs. "
                f"It has {listed(self._catalog.names)}, and the model takes {listed(known)}. "
                "Name the items' columns as the model does."
            )
        if unknown := [name for name in self._catalog.columns if name not in (*self._inputs, *self._inputs.values())]:
            raise ExportError(
                f"The catalog's `columns` name {quoted(unknown[0])}, which is not a dense input that it has values for."
            )
        if given := [bags for bags in self._flat_bags if bags.boundaries in self._inputs]:
            raise ExportError(
                f"rank makes {quoted(given[0].boundaries)} itself. Leave it out of the catalog, and give the bags as "
                f"sparse={{{quoted(given[0].values)}: (values, lengths)}}."
            )

    def _input(self, spec: TensorSpec, first: Column | None) -> ItemInput:
        what, shape, width = f"the dense input {quoted(spec.name)}", spec.shape[1:], 0
        if spec.shape[:1] != [-1]:
            raise ExportError(
                f"The catalog gives {what}, which has no batch axis in this model and is not the ids of an "
                "nn.EmbeddingBag with offsets. Export the model with one row for each sample there, padded if need be."
            )
        columns = self._catalog.columns.get(spec.name) or self._catalog.columns.get(self._inputs[spec.name])
        if columns is not None:
            shape = list(self._example.dense[spec.name].shape[1:])
            if not shape or not all(-shape[-1] <= column < shape[-1] for column in columns):
                raise ExportError(f"The catalog's columns {columns} are not among those of {what}, {shape}.")
            width, shape = shape[-1], [*shape[:-1], len(columns)]
            columns = [column % width for column in columns]
            columns = None if columns == list(range(width)) else columns
        if len(given := item_shape(self._catalog, self._inputs[spec.name])) == len(shape):
            shape = [size if size >= 0 else of_items for size, of_items in zip(shape, given, strict=True)]
        size, fixed = int(first.lengths[0]) if first else None, math.prod(n for n in shape if n >= 0)
        free = [axis for axis, n in enumerate(shape) if n < 0]
        if len(free) == 1 and fixed and size is not None and size % fixed == 0:
            shape = [size // fixed if n < 0 else n for n in shape]
        elif free:
            raise ExportError(f"The catalog's first item does not tell the sizes that vary in {what}, {spec.shape}.")
        elif size not in (None, 0, fixed):
            raise ExportError(
                f"An item has {size} value(s) of {what}, and needs {fixed}. "
                f"If the items give only some of its columns, name those: columns={{{quoted(spec.name)}: [...]}}."
            )
        if len(axes := [n for n in given if n != 1]) > 1 and axes != [n for n in shape if n != 1]:
            raise ExportError(f"An item has the shape {list(given)} in {what}, and needs {shape}.")
        return ItemInput(name=spec.name, dtype=spec.dtype, shape=shape, columns=columns, width=width if columns else 0)


def _flat_bags(graph: Graph, dense: DenseSpec, example: Samples) -> list[FlatBags]:
    """The graph's edges say which inputs make an nn.EmbeddingBag's bags, and the example how they are cut."""
    specs, found = {spec.name: spec for spec in dense.inputs}, dict[str, FlatBags]()
    for ids, cuts, weights in bag_inputs(graph):
        if len(ids) == len(cuts) == 1 and len(weights) <= 1 and _are_flat(ids | cuts | weights, specs):
            (values,), (boundaries,) = ids, cuts
            if kind := _kind_of(example.dense[boundaries], len(example.dense[values]), example.size):
                weight = next(iter(weights), None) or (found[values].weights if values in found else None)
                found[values] = FlatBags(values=values, weights=weight, boundaries=boundaries, kind=kind)
    return list(found.values())


def _are_flat(names: Collection[str], specs: dict[str, TensorSpec]) -> bool:
    return all(name in specs and len(specs[name].shape) == 1 for name in names)


def _kind_of(boundaries: np.ndarray, ids: int, samples: int) -> Literal["offsets", "edges", "lengths"] | None:
    """Lengths that rise from 0 and add up to the ids are offsets too. Offsets are what nn.EmbeddingBag takes."""
    if boundaries[:1].tolist() == [0] and (np.diff(boundaries) >= 0).all() and boundaries[-1] <= ids:
        if len(boundaries) == samples + 1 and boundaries[-1] == ids:
            return "edges"
        return "offsets" if len(boundaries) == samples else None
    return "lengths" if len(boundaries) == samples and boundaries.sum() == ids else None
