"""Checks items against a catalog's description, and gives their columns the model's names and types."""

import math

import numpy as np

from ..errors import InvalidArgumentError, listed, quoted, suggestion
from ..wire.catalog import Column, Items, check_lengths, column_for, weights_column, weights_names
from ..wire.inputs import LONE_DENSE_NAME, as_integers, as_weights, changed_values, whole_numbers
from .catalog_spec import CatalogSpec, ItemFeature, ItemInput


def conformed(items: Items, catalog: CatalogSpec) -> Items:
    """The result has a column for each of the catalog's features and inputs. Conforming it again changes nothing."""
    given, columns = dict(items.columns), {}
    for name, column in given.items():
        if len(column.lengths) != len(items.ids):
            raise InvalidArgumentError(
                f"There are {len(items.ids)} items, but {len(column.lengths)} of {quoted(name)}."
            )
        check_lengths(name, column)
    names = [feature.name for feature in catalog.features] + [spec.name for spec in catalog.inputs]
    alias = LONE_DENSE_NAME if len(catalog.inputs) == 1 and LONE_DENSE_NAME not in names else ""
    if alias and alias in given and catalog.inputs[0].name not in given:
        given[catalog.inputs[0].name] = given.pop(alias)
    for bags in catalog.flat_bags:
        found = column_for(bags.values, given, items.is_table) if bags.weights not in given else None
        if bags.weights and found and (weights := _weights_of(found, given, items.is_table)) is not None:
            given[bags.weights] = Column(weights, given[found].lengths)
    if not items.is_table and (unknown := [name for name in given if name not in names]):
        raise InvalidArgumentError(
            f"The catalog's items have no {quoted(unknown[0])}.{suggestion(unknown[0], names)} "
            f"They have {listed(names)}."
        )
    sources = {name: column_for(name, given, items.is_table) or "" for name in names}
    if missing := [name for name, source in sources.items() if not source]:
        raise InvalidArgumentError(f"The items lack {listed(missing)}. An item is always given whole.")
    for feature in catalog.features:
        source = sources[feature.name]
        weights = _weights_of(source, given, items.is_table) if feature.weighted else None
        ids = whole_numbers(given[source].values) if items.is_table else given[source].values
        columns[feature.name] = _feature(items.ids, Column(ids, given[source].lengths, weights), feature)
    for spec in catalog.inputs:
        _check_columns(spec, items.meant_for.get(spec.name, items.meant_for.get(alias)))
        columns[spec.name] = _input(items.ids, given[sources[spec.name]], spec)
    for bags in catalog.flat_bags:
        if bags.weights in columns and (columns[bags.weights].lengths != columns[bags.values].lengths).any():
            raise InvalidArgumentError(f"{quoted(bags.weights)} needs a weight for each id of {quoted(bags.values)}.")
        first = next(other.values for other in catalog.flat_bags if other.boundaries == bags.boundaries)
        if {first, bags.values} <= columns.keys() and (columns[first].lengths != columns[bags.values].lengths).any():
            raise InvalidArgumentError(f"{listed([first, bags.values])} have the same offsets, so need equal lengths.")
    return Items(items.ids, columns, meant_for={spec.name: spec.columns or [] for spec in catalog.inputs})


def _check_columns(spec: ItemInput, meant: list[int] | None) -> None:
    width = spec.width or (spec.shape[-1] if spec.shape else 0)
    whole, meant = [[], list(range(width))], meant and [column + width * (column < 0) for column in meant]
    if meant is not None and meant not in ([spec.columns] if spec.columns else whole):
        raise InvalidArgumentError(
            f"The items give the columns {quoted(meant or 'all')} of {quoted(spec.name)}, and the catalog's items "
            f"give {quoted(spec.columns or 'all')}. Give those, in that order."
        )


def _weights_of(name: str, given: dict[str, Column], is_table: bool) -> np.ndarray | None:
    if not (is_table and (source := weights_column(name, given))):
        return given[name].weights
    if (given[source].lengths != given[name].lengths).any():
        raise InvalidArgumentError(f"{quoted(source)} needs a weight for each id of {quoted(name)}.")
    return given[source].values


def _feature(items: np.ndarray, column: Column, feature: ItemFeature) -> Column:
    what, lengths = f"feature {quoted(feature.name)}", column.lengths.astype(np.int64, copy=False)
    ids = as_integers(column.values, f"The ids of {what}").astype(np.int64, copy=False)
    if feature.id_limit is not None and (bad := (ids < -1) | (ids >= feature.id_limit)).any():
        raise InvalidArgumentError(
            f"Item {_item_at(items, lengths, bad)} has the id {ids[bad][0]} in {what}, "
            f"which takes 0 to {feature.id_limit - 1}, and -1 for no row."
        )
    if feature.max_length is not None and lengths.max(initial=0) > feature.max_length:
        raise InvalidArgumentError(
            f"Item {items[lengths.argmax()]} has {lengths.max()} ids in {what}, but the model has weights for "
            f"{feature.max_length} positions. Cut the bag to that length."
        )
    if not feature.weighted:
        return Column(ids, lengths)
    if column.weights is None:
        raise InvalidArgumentError(
            f"The items need a weight for each id of {what}: give (values, lengths, weights), "
            f"or in a file the column {' or '.join(map(quoted, weights_names(feature.name)))}."
        )
    return Column(ids, lengths, as_weights(column.weights, f"The weights of {what}"))


def _input(items: np.ndarray, column: Column, spec: ItemInput) -> Column:
    lengths = column.lengths.astype(np.int64, copy=False)
    if spec.shape is not None and (bad := lengths != math.prod(spec.shape)).any():
        raise InvalidArgumentError(
            f"Item {items[bad][0]} has {lengths[bad][0]} value(s) of {quoted(spec.name)}, and every item needs "
            f"{math.prod(spec.shape)}. Pad lists to one length, and fill nulls."
        )
    with np.errstate(all="ignore"):
        values = column.values.astype(spec.dtype, copy=False)
    if (bad := changed_values(column.values, values, column.values.dtype.kind != "f")).any():
        raise InvalidArgumentError(
            f"Item {_item_at(items, lengths, bad)} has the value {column.values[bad][0]} in {quoted(spec.name)}, "
            f"which is {spec.dtype} and cannot hold it."
        )
    return Column(values, lengths)


def _item_at(items: np.ndarray, lengths: np.ndarray, marked: np.ndarray) -> int:
    return int(items[lengths.cumsum().searchsorted(marked.argmax(), side="right")])
