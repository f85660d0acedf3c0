"""Converts between KeyedJaggedTensors and export's batches."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from ...errors import ExportError, InvalidArgumentError, listed, quoted
from ...wire.inputs import as_array, bags_by_sample
from ..capture.samples import Jagged, Samples


def bags_of(feature: Any) -> Jagged:
    """Converts a JaggedTensor of ids to arrays."""
    weights = feature.weights_or_none()
    return Jagged(
        as_array(feature.values(), ""),
        as_array(feature.lengths(), "").astype(np.int64),
        None if weights is None else as_array(weights.float(), ""),
    )


def features_of(samples: Samples, like: KeyedJaggedTensor) -> KeyedJaggedTensor:
    values, lengths, weights = zip(*(samples.sparse[key] for key in like.keys()), strict=True)  # noqa: SIM118
    return KeyedJaggedTensor(
        keys=like.keys(),
        values=torch.tensor(np.concatenate(values)).to(like.values().dtype),
        lengths=torch.tensor(np.concatenate(lengths)).to(like.lengths().dtype),
        weights=None if weights[0] is None else torch.tensor(np.concatenate(weights)),
        stride_per_key_per_rank=[[samples.size]] * len(values) if like.variable_stride_per_key() else None,
        inverse_indices=inverse_indices_like(like, samples.size),
    )


def inverse_indices_like(like: KeyedJaggedTensor, samples: int) -> tuple[list[str], torch.Tensor] | None:
    """A server gives each sample its own bags. A model that expects inverse indices gets ones that say so."""
    if not like.inverse_indices_or_none():
        return None
    keys, indices = like.inverse_indices()
    return keys, torch.arange(samples, dtype=indices.dtype).expand(len(keys), samples)


def example_of(dense: dict[str, np.ndarray], batches: list[KeyedJaggedTensor]) -> Samples:
    if not batches:
        return Samples(1, dense, {})
    keys = Counter(key for batch in batches for key in batch.keys())  # noqa: SIM118
    if twice := [key for key, count in keys.items() if count > 1]:
        raise ExportError(
            f"example_inputs has the feature(s) {listed(twice)} twice, and a request names each feature once. "
            "Give the second ones names of their own, and add those to their tables' feature_names."
        )
    try:
        sparse = {
            key: Jagged(values, lengths.astype(np.int64), weights)
            for batch in batches
            for key, (values, lengths, weights) in bags_by_sample(batch).items()
        }
    except InvalidArgumentError as error:
        raise ExportError(f"The example batch is not a valid request. {error}") from None
    size = len(next(iter(sparse.values())).lengths)
    for name, bags in sparse.items():
        if len(bags.lengths) != size or not size:
            raise ExportError(
                f"{quoted(name)} in example_inputs has {len(bags.lengths)} sample(s), and the first feature has "
                f"{size}. Every feature needs one bag for each sample, or inverse_indices that give it one, and the "
                "example needs at least one sample."
            )
    return Samples(size, dense, sparse)
