"""The zoo is complete, and its models would notice wrong rows."""

import sys
from unittest.mock import Mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from . import deepctr, rechub
from .catalog import ZOO
from .entry import table_paths

WITHOUT_TRANSFORMERS = [name for name in ZOO if name != "rechub.TIGER"]


def test_deepctr_s_check_for_a_newer_version_never_ran():
    stand_in = sys.modules["deepctr_torch"].check_version
    assert isinstance(stand_in, Mock) and stand_in.called and "deepctr_torch.utils" not in sys.modules


def test_the_zoo_has_every_model_of_both_libraries():
    listed = {f"deepctr.{name}" for name, value in vars(deepctr.models).items() if isinstance(value, type)}
    for family in (rechub.ranking, rechub.matching, rechub.multi_task, rechub.generative):
        listed |= {f"rechub.{name.removesuffix('Model')}" for name in family.__all__}
    assert set(ZOO) == listed | {"rechub.DSSM-SENet"}


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@torch.no_grad()
def test_every_model_s_answers_depend_on_its_rows():
    for name in WITHOUT_TRANSFORMERS:
        model, (args, kwargs) = ZOO[name].build(), ZOO[name].batch(16)
        torch.manual_seed(0)
        before = tree_leaves(model(*args, **kwargs))[0]
        for path in table_paths(model):
            weight = model.get_submodule(path).weight
            weight.copy_(weight.flip(0, 1))
        torch.manual_seed(0)
        assert (tree_leaves(model(*args, **kwargs))[0] - before).abs().max() > 0.01, name
