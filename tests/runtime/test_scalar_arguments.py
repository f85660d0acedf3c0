"""A graph holds for the scalars that it was traced with, and a call may leave out those that are defaults."""

import pytest
import torch
from torch import nn

import coldrow

IDS = torch.tensor([1, 2, 3])


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.item = nn.Embedding(10, 4)

    def forward(self, ids, scale=2, shift=1, floor=0.5, mask=None):
        rows = self.item(ids) * (scale or 1) + (shift or 0)
        return rows if floor is None else rows.clamp(min=floor)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    model, path = Scaled().requires_grad_(False), tmp_path_factory.mktemp("scaled")
    coldrow.export(model, path, {"ids": IDS, "shift": 3, "floor": None}, dtype="fp32", storage={"item": "ssd"})
    with coldrow.load(path) as served:
        yield model, served


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {"shift": 3, "floor": None}), ((2, 3, None), {}), ((2, 3), {"floor": None, "mask": None})]
)
def test_a_call_that_means_the_traced_values_is_answered(pair, args, kwargs):
    model, served = pair
    torch.testing.assert_close(torch.tensor(served(IDS, *args, **kwargs)["default"]), model(IDS, *args, **kwargs))


@pytest.mark.parametrize(
    ("kwargs", "fixed"),
    [
        ({"floor": None}, "shift=3"),
        ({"shift": 3}, "floor=None"),
        ({"shift": 3, "floor": 0.5}, "floor=None"),
        ({"shift": 3, "floor": None, "scale": None}, "scale=2"),
        ({"shift": 3, "floor": None, "scale": 4}, "scale=2"),
    ],
)
def test_a_call_that_means_another_value_is_refused(pair, kwargs, fixed):
    with pytest.raises(coldrow.InvalidArgumentError, match=f"exported with {fixed},"):
        pair[1](IDS, **kwargs)
