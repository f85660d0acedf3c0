"""Computes embeddings the slow and obvious way, straight from a table's source."""

import numpy as np
import torch

from ...bundle.encoding import decode
from ...bundle.manifest import Pooling
from ..capture.samples import Jagged
from ..sharding import TablePlan
from ..sources.keyed import KeyedRows


def embed(plan: TablePlan, pooling: Pooling, bags: Jagged, weighted: bool) -> torch.Tensor:
    """Reads only the rows that the bags name, and quantizes them as the bundle does."""
    distinct, inverse = np.unique(bags.values, return_inverse=True)
    places = plan.source.rows_of(distinct) if isinstance(plan.source, KeyedRows) else distinct
    table = np.zeros((len(distinct), plan.source.dim))
    for index, row in enumerate(places.tolist()):
        if 0 <= row < plan.source.rows:
            table[index] = decode(plan.source.read(row, 1, plan.dtype), plan.dtype)[0]
    rows = table[inverse]
    if pooling == "none":
        return torch.from_numpy(rows).float()
    if weighted:
        assert bags.weights is not None
        rows *= bags.weights[:, None]
    pooled = np.zeros((len(bags.lengths), plan.source.dim))
    np.add.at(pooled, np.repeat(np.arange(len(pooled)), bags.lengths), rows)
    if pooling == "mean":
        pooled /= np.maximum(bags.lengths, 1)[:, None]
    return torch.from_numpy(pooled).float()
