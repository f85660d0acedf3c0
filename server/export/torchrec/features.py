"""Converts between KeyedJaggedTensors and export's batches."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from ...errors import ExportError, InvalidArgumentError, listed, quoted
from ...wire.inputs import as_array, as_integers, split_features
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
    )


def example_of(dense: dict[str, np.ndarray], batches: list[KeyedJaggedTensor]) -> Samples:
    if not batches:
        raise ExportError(
            "example_inputs holds no KeyedJaggedTensor. If the model builds its own from tensors, "
            "export a wrapper whose forward takes one."
        )
    keys = Counter(key for batch in batches for key in batch.keys())  # noqa: SIM118
    if twice := [key for key, count in keys.items() if count > 1]:
        raise ExportError(
            f"example_inputs has the feature(s) {listed(twice)} twice, and a request names each feature once. "
            "Give the second ones names of their own, and add those to their tables' feature_names."
        )
    try:
        sparse = {key: bags_of(feature) for batch in batches for key, feature in split_features(batch).items()}
        for key, bags in sparse.items():
            as_integers(bags.values, f"The ids of feature {quoted(key)}")
    except InvalidArgumentError as error:
        raise ExportError(f"The example batch is not a valid request. {error}") from None
    size = batches[0].stride()
    for name, bags in sparse.items():
        if len(bags.lengths) != size or not size:
            raise ExportError(
                f"{quoted(name)} in example_inputs has {len(bags.lengths)} sample(s), and the first KeyedJaggedTensor "
                f"has {size}. Every feature needs one bag for each sample, and the example at least one sample."
            )
    return Samples(size, dense, sparse)
