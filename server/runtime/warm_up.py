"""Runs a model before it gets traffic."""

import contextlib

import numpy as np

from ..errors import InvalidArgumentError, ResourceExhaustedError, UnavailableError
from ..inputs import gather_inputs
from .model import LoadedModel


def warm_up(model: LoadedModel) -> None:
    """Runs the dense part on empty bags, so that the first request does not pay for its set-up."""
    if model.manifest.dense is None:
        return
    for samples in (1, 64):
        empty = (np.empty(0, np.int64), np.zeros(samples, np.int64), np.empty(0, np.float32))
        dense = {s.name: np.zeros([samples, *s.shape[1:]], s.dtype) for s in model.manifest.dense.inputs}
        sparse = {feature.name: empty for feature in model.manifest.features}
        # A model need not accept a made-up batch, and the server's limits may be below it. A shard may fail now.
        with contextlib.suppress(InvalidArgumentError, ResourceExhaustedError, UnavailableError):
            model.run([model.check("predict", gather_inputs(dense, sparse, None))])
