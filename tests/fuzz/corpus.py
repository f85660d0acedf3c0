"""Stored models of format 2, which compute their ids or have a catalog, and valid inputs for them."""

import functools
import json
import math
from pathlib import Path

import numpy as np

import coldrow
from tests.formats.stored import CATALOG_RELEASES, PLAIN_RELEASES

CORPUS = Path(__file__).with_name("corpus_models")
ROWS = 20  # Every table has at least so many.
ITEMS = range(100, 112)
MODELS = [
    PLAIN_RELEASES[-1] / "models/plain",
    *(PLAIN_RELEASES[-1] / "precisions" / dtype for dtype in ("int8", "bf16")),
    CATALOG_RELEASES[-1] / "models/catalog",
    *(CORPUS / name for name in ("fields", "attention", "weighted")),
]
_FREE_SIZE = 3
_OTHER_FREE_SIZES = {"user": 32}  # The lower precisions' layer takes 80 columns in all.


@functools.cache
def item_ids(name):
    if (CORPUS / name).exists():
        return list(ITEMS)
    return json.loads((CATALOG_RELEASES[-1] / "ranks.json").read_text())["exported"]["candidates"]


def prediction(manifest, random, samples):
    """Returns `dense` and `sparse`. The inputs that cut flat ids into bags have `offsets` in their names."""
    dense = {}
    for spec in manifest.dense.inputs:
        (first, *rest), free_size = spec.shape, _OTHER_FREE_SIZES.get(spec.name, _FREE_SIZE)
        shape = [samples * (1 if first == -1 else _FREE_SIZE), *(size if size > 0 else free_size for size in rest)]
        dense[spec.name] = np.arange(samples) * _FREE_SIZE if "offsets" in spec.name else _values(random, spec, shape)
    return dense, {f.name: _bags(random, samples, f.weighted) for f in manifest.features if f.required}


def user(manifest, random):
    """Returns the `dense` and `sparse` of a request to rank."""
    catalog, (dense, sparse) = manifest.catalog, prediction(manifest, random, 1)
    given = {spec.name for spec in (*catalog.features, *catalog.inputs) if not getattr(spec, "columns", None)}
    given |= {bags.boundaries for bags in catalog.flat_bags}
    return tuple({name: value for name, value in side.items() if name not in given} for side in (dense, sparse))


def items(manifest, random, ids):
    catalog = manifest.catalog
    sparse = {feature.name: _bags(random, len(ids), feature.weighted) for feature in catalog.features}
    flat = [bags for bags in catalog.flat_bags if any(spec.name == bags.values for spec in catalog.inputs)]
    sparse |= {bags.values: _bags(random, len(ids), bags.weights is not None) for bags in flat}
    dense = {s.name: _values(random, s, [len(ids), *s.shape]) for s in catalog.inputs if s.shape is not None}
    return coldrow.Catalog(ids, sparse, dense, {spec.name: spec.columns for spec in catalog.inputs if spec.columns})


def _values(random, spec, shape):
    return (random.random(math.prod(shape)) * ROWS).astype(spec.dtype).reshape(shape)


def _bags(random, count, is_weighted):
    lengths = random.integers(4, size=count, dtype=np.int32)
    ids = random.integers(ROWS, size=lengths.sum())
    return (ids, lengths, random.random(len(ids), np.float32)) if is_weighted else (ids, lengths)
