"""Joins one user's inputs with the catalog's records of some candidates, into the inputs of a prediction."""

import numpy as np

from .. import _native
from ..bundle.catalog_spec import CatalogSpec, FlatBags, ItemInput
from ..bundle.manifest import DenseSpec
from ..bundle.records import POOLED, RecordFormat, Sections
from ..errors import InvalidArgumentError, listed, quoted
from ..wire.inputs import LONE_DENSE_NAME, FeatureGroup, Inputs, changed_values


class Joiner:
    def __init__(self, records: RecordFormat, dense: DenseSpec) -> None:
        catalog: CatalogSpec = records.catalog
        self._records, self._inputs, self._flat_bags = records, catalog.inputs, catalog.flat_bags
        self._specs = {spec.name: spec for spec in dense.inputs}
        whole = {spec.name for spec in catalog.inputs if spec.columns is None}
        self._user_bags = [bags for bags in catalog.flat_bags if bags.values not in whole]
        self.of_items = whole | {bags.boundaries for bags in catalog.flat_bags if bags.values in whole}
        self.flat_inputs = {name for b in catalog.flat_bags for name in (b.values, b.weights, b.boundaries)}
        self._items_columns = {spec.name: np.array(spec.columns) for spec in catalog.inputs if spec.columns}
        self._users_columns = {
            spec.name: np.setdiff1d(np.arange(spec.width), spec.columns) for spec in catalog.inputs if spec.columns
        }
        self._item_features = frozenset(feature.name for feature in catalog.features)
        of_user = [name for name in self._specs if name not in self.of_items]
        self._lone_name = of_user[0] if len(of_user) == 1 else LONE_DENSE_NAME

    def user_side(self, user: Inputs) -> Inputs:
        """Names the user's inputs as the model does, and marks those that hold for every candidate as they are."""
        dense = dict(user.dense)
        if list(dense) == [LONE_DENSE_NAME] and LONE_DENSE_NAME not in self._specs:
            dense = {self._lone_name: dense[LONE_DENSE_NAME]}
        features = [name for group in user.groups for name in group.names]
        if twice := [*self._item_features.intersection(features), *self.of_items.intersection(dense)]:
            raise InvalidArgumentError(f"The catalog gives {listed(sorted(twice))}. Send only the user's inputs.")
        for group in user.groups:
            if len(group.lengths) != len(group.names):
                raise InvalidArgumentError(
                    f"rank takes one user, so one bag for each of {listed(group.names)}, "
                    f"and not {len(group.lengths)} bags in all."
                )
        shared = {*features, *dense}
        for spec in self._inputs:
            if spec.columns is not None:
                dense[spec.name] = self._user_columns(spec, dense.get(spec.name))
                shared.discard(spec.name)
        for bags in self._user_bags:
            sent = [dense[name] for name in (bags.values, bags.weights) if name in dense]
            boundaries = dense.pop(bags.boundaries, np.zeros(0))
            if any(array.ndim != 1 for array in sent) or boundaries.size > 1 + (bags.kind == "edges"):
                raise InvalidArgumentError(f"rank takes one user, so {quoted(bags.values)} is one flat bag of ids.")
            shared -= {bags.values, bags.weights, bags.boundaries}
        return Inputs(dense, user.groups, frozenset(shared))

    def inputs(self, user: Inputs, items: Sections) -> Inputs:
        """`user` comes from `user_side`."""
        count, dense, groups = len(items.states), dict(user.dense), list(user.groups)
        for names, ids, weights in self._records.groups:
            values, lengths = items.values(ids, ids + len(names)), items.lengths(ids, ids + len(names))
            of_ids = None if weights is None else items.values(weights, weights + len(names))
            groups.append(FeatureGroup(names, values, lengths, of_ids))
        for spec in self._inputs:
            values = items.values(self._records.section["values", spec.name])
            values = values if spec.shape is None else values.reshape(count, *spec.shape)
            if spec.columns is not None:
                whole = np.empty((count, *dense[spec.name].shape), dense[spec.name].dtype)
                whole[:], whole[..., self._items_columns[spec.name]] = dense[spec.name], values
                values = whole
            dense[spec.name] = values
        for bags in self._flat_bags:
            if bags not in self._user_bags:
                lengths = items.lengths(self._records.section["values", bags.values])
            else:
                lengths = np.full(count, len(dense.get(bags.values, ())))
                dense |= {name: np.tile(dense[name], count) for name in (bags.values, bags.weights) if name in dense}
            dense[bags.boundaries] = _boundaries(bags, lengths)
        return Inputs(dense, groups, user.shared)

    def add_vectors(self, vectors: _native.StoredVectors, items: Sections) -> None:
        is_pooled = items.states == POOLED
        for number, stored in enumerate(self._records.stored):
            vectors.add(
                number,
                stored.is_pooled,
                stored.table.dim,
                is_pooled,
                items.values(stored.ids),
                items.lengths(stored.ids),
                None if stored.weights is None else items.values(stored.weights),
                items.values(stored.vectors),
                items.lengths(stored.vectors),
            )

    def _user_columns(self, spec: ItemInput, sent: np.ndarray | None) -> np.ndarray:
        """One sample of the whole input. The user may send only the other columns, or all."""
        assert spec.columns and spec.shape
        shape, what = [*spec.shape[:-1], spec.width], f"The dense input {quoted(spec.name)}"
        others = [*shape[:-1], shape[-1] - len(spec.columns)]
        if sent is None:
            raise InvalidArgumentError(f"{what} needs the user's {others[-1]} column(s).")
        row, whole = sent[0] if sent.shape[:1] == (1,) and sent.ndim > len(shape) else sent, np.zeros(shape, spec.dtype)
        if list(row.shape) not in (shape, others):
            raise InvalidArgumentError(
                f"{what} has the shape {list(sent.shape)}. Send the user's columns as {others}, or all as {shape}."
            )
        of_user = self._users_columns[spec.name]
        row = row[..., of_user] if list(row.shape) == shape else row
        if row.dtype == whole.dtype:
            whole[..., of_user] = row
            return whole
        with np.errstate(all="ignore"):
            whole[..., of_user] = row
        if changed_values(row, whole[..., of_user], row.dtype.kind != "f").any():
            raise InvalidArgumentError(f"{what} is {spec.dtype}, which cannot hold the {sent.dtype} values given.")
        return whole


def _boundaries(bags: FlatBags, lengths: np.ndarray) -> np.ndarray:
    if bags.kind == "lengths":
        return lengths
    edges = np.concatenate([[0], lengths.cumsum()])
    return edges if bags.kind == "edges" else edges[:-1]
