"""What the zoo knows of one model, and the parts from which its weights and batches are made."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

DIM = 8
USERS, ITEMS, GENRES, CITIES = 300, 200, 20, 30
LENGTH, LONGEST = 6, 12  # The padded length of the example, and the longest that any model is built for.
PACKS_AND_BRANCHES = "It packs its histories for a GRU, and branches on whether any has items."
_NORMS = (nn.LayerNorm, nn.BatchNorm1d)


@dataclass(frozen=True)
class Entry:
    """`construct()` makes the model, and `arguments(Draw)` makes the positional and keyword arguments of a call."""

    name: str
    construct: Callable
    arguments: Callable
    has_free_length: bool = False  # Whether the model itself takes padded lengths other than LENGTH.
    fewest_samples: int = 1  # Some models squeeze the batch axis away, and fail on one sample.
    is_repeatable: bool = True  # False if the model draws random numbers, or changes itself when it is called.
    untraceable: str = ""  # Why export refuses the model. The refusal of any other model is a failure.

    def build(self):
        """Every call gives the same weights."""
        torch.manual_seed(0)
        return _randomised(self.construct()).eval()

    def batch(self, samples=4, length=LENGTH, seed=0):
        """Returns `(args, kwargs)`. A size that the model cannot take becomes one that it can."""
        return self.arguments(Draw(max(samples, self.fewest_samples), length if self.has_free_length else LENGTH, seed))


class Draw:
    """Seeded inputs for one batch. Id 0 is padding, and every history has at least one item."""

    def __init__(self, samples, length, seed):
        self.samples, self.length = samples, length
        self._random = np.random.default_rng(seed)
        self.lengths = self.ids(length + 1)
        self.lengths[self._random.integers(samples)] = length  # A batch is padded to its longest history.
        self.mask = torch.arange(length) < self.lengths[:, None]

    def ids(self, rows, *shape):
        return torch.from_numpy(self._random.integers(1, rows, (self.samples, *shape)))

    def history(self, rows):
        return self.ids(rows, self.length) * self.mask

    def floats(self, *shape):
        return torch.from_numpy(self._random.uniform(0.1, 1, (self.samples, *shape)).astype(np.float32))


def table_paths(model):
    return [path for path, module in model.named_modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]


@torch.no_grad()
def _randomised(model):
    """Both libraries start their weights near zero, where any rows would give the same scores."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(module, nn.Embedding):
                weight.normal_(0, 0.4)
            elif weight.ndim > 1:
                weight.normal_(0, 1.5 * max(weight.shape[-2:]) ** -0.5)
            else:
                is_scale = name == "weight" and (isinstance(module, _NORMS) or "Norm" in type(module).__name__)
                weight.normal_(1 if is_scale else 0, 0.1)
        if isinstance(module, nn.BatchNorm1d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.5, 1.5)
    return model
