"""Values that would make an operator read another row, or write out of bounds."""

import numpy as np
import pytest
import torch
from torch import nn

import coldrow


class Repeating(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 2)

    def forward(self, x, counts, values):
        rows = self.table(x.long() % 10).sum(1)
        return rows.repeat_interleave(counts, output_size=values.shape[0]) * values


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    example = (torch.ones(3), torch.tensor([2, 1, 2]), torch.ones(5))
    with coldrow.load(
        coldrow.export(Repeating(), tmp_path_factory.mktemp("m"), example, storage={"*": "ssd"})
    ) as model:
        yield model


@pytest.mark.parametrize("counts", [[100_000, -99_997, 1], [2**63 - 1, 2**63 - 1, 6]])
def test_counts_whose_sum_is_right_must_each_be_right(served, counts):
    assert served([1.0, 2, 3], [1, 0, 3], np.ones(4))["default"].shape == (4,)
    with pytest.raises(coldrow.InvalidArgumentError, match="negative or huge"):
        served([1.0, 2, 3], counts, np.ones(4))


def test_an_id_that_float32_would_round_is_refused(served):
    assert served([2**24, 2**30], [1, 1], [0.1, 2**24 + 1])["default"].shape == (2,)
    with pytest.raises(coldrow.InvalidArgumentError, match="'x' is float32, which cannot hold"):
        served([2**24 + 1, 2], [1, 1], [1.0, 1.0])
