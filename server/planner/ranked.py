"""The traffic of a model with a catalog: rank requests, each of one user and a batch of candidates."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..bundle.manifest import EmbeddingSpec, Manifest
from ..bundle.pooling import outdated_tables
from ..bundle.recipe import DenseInputs, IdField
from ..errors import InvalidArgumentError
from ..workload.ids import IdSampler
from ..workload.rankings import item_ids
from ..workload.traffic import Candidates

_SAMPLES = 64


class Popularity(NamedTuple):
    """Candidates are those of the `log`, in order, or else are drawn with the exponent `zipf`."""

    zipf: float = Candidates.zipf
    log: np.ndarray | None = None


USUAL_POPULARITY = Popularity()


def popularity_of(
    manifest: Manifest, items: str | os.PathLike[str] | None, column: str = "", zipf: float | None = None
) -> Popularity:
    if not manifest.catalog and (items or zipf is not None):
        raise InvalidArgumentError("--items and --item-zipf describe candidates, and this model has no catalog.")
    if column and not items:
        raise InvalidArgumentError("--item-column names a column of a log of candidates. Give --items too.")
    if items and zipf is not None:
        raise InvalidArgumentError("--item-zipf draws the candidates, and --items replays them. Give one.")
    zipf = Candidates.zipf if zipf is None else zipf
    IdSampler([1], zipf)  # Checks the exponent.
    return Popularity(zipf, item_ids(Path(items), column) if items else None)


def ids_a_request(manifest: Manifest, embedding: EmbeddingSpec, length: float, candidates: int) -> tuple[float, float]:
    """The rows that a request looks up for its user, and for its candidates. A sample has `length` ids in all.

    Each candidate has one record. The item's ids cost no lookup where the record has their vectors.
    """
    catalog = manifest.catalog
    assert catalog
    table = next(table for table in manifest.tables if table.name == embedding.table)
    if table.holds_records:
        return 0, candidates * table.rows / max(1, sum(t.rows for t in manifest.tables if t.holds_records))
    share = items_share(manifest, embedding.feature)
    is_stored = (
        any(stored.embedding == embedding.name for stored in catalog.stored)
        and table.name not in outdated_tables(manifest)
        and not manifest.part
        and (embedding.pooling == "none" or share == 1)  # A vector cannot stand for a bag that has the user's ids too.
    )
    return length * (1 - share), 0 if is_stored else length * share * candidates


def items_share(manifest: Manifest, feature: str) -> float:
    """The share of a feature's ids that come from the item. The recipe says which inputs a computed one comes from."""
    catalog, dense = manifest.catalog, manifest.dense
    if not (catalog and dense):
        return 0
    specs, of_items = {spec.name: spec for spec in manifest.features}, {spec.name for spec in catalog.features}
    if not specs[feature].computed:
        return float(feature in of_items)
    if not dense.recipe:
        return 1
    sent = {name: round(_SAMPLES * spec.example_length) for name, spec in specs.items()}
    inputs = DenseInputs(dense.recipe, {spec.name: (np.dtype(spec.dtype), spec.shape) for spec in dense.inputs})
    shapes = inputs.shapes(dense.recipe.sizes(_SAMPLES, sent))
    counts = dict(zip((field.name for field in inputs.fields), inputs.id_counts(shapes), strict=True))
    columns = {spec.name: spec.columns for spec in catalog.inputs}

    def share_of(field: IdField) -> float:
        if field.is_feature or field.input not in columns:
            return float(field.is_feature and field.input in of_items)
        places = np.arange(field.span.start, field.span.stop) % inputs.inputs[field.input][1][-1]
        return 1 if (given := columns[field.input]) is None else float(np.isin(places, given).mean())

    fields = [field for field in dense.recipe.fields if feature in field.lookups]
    weights = [max(1, sent[field.input] if field.is_feature else counts[field.name]) for field in fields]
    return float(np.average([*map(share_of, fields)], weights=weights)) if fields else 0
