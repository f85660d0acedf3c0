"""Plain PyTorch models that are written in place, and their comparison with a bundle."""

import copy

import numpy as np
import torch
from torch import nn

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.export.capture.outputs import named_outputs

ROWS, DIM = 40, 4


class Model(nn.Module):
    """Has the given modules and attributes, and a function `head(model, ...)` for a forward."""

    def __init__(self, head, **members):
        super().__init__()
        self.head = head
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.head(self, *args)


def table(**options):
    return nn.Embedding(ROWS, DIM, **options)


def ids(*shape, below=ROWS):
    return torch.randint(below, shape)


def padded(samples, length):
    """Returns sequences that end in zeros, and their lengths."""
    lengths = torch.randint(1, length + 1, (samples,))
    return (ids(samples, length, below=ROWS - 1) + 1) * (torch.arange(length) < lengths[:, None]), lengths


def export(model, path, example, **options):
    """Exports with every table on SSD, unrounded, and returns the manifest."""
    version = coldrow.export(model, path, example, **{"storage": {"*": "ssd"}, "dtype": "fp32"} | options)
    return ModelFolder.at(version).open().manifest


def assert_answers(served, model, *args, atol=1e-5, **kwargs):
    """`model` is a module or a method. It gets a copy of the arguments, because it may write to them."""
    with torch.no_grad():
        expected = named_outputs(model(*copy.deepcopy(args), **copy.deepcopy(kwargs)))
    answer = served(*args, **kwargs)
    assert list(answer) == list(expected)
    for name, tensor in expected.items():
        np.testing.assert_allclose(answer[name], tensor.numpy(), atol=atol, err_msg=name, strict=True)


def assert_exports(model, path, make, sizes=((1, 5), (7, 9), (2, 1)), atol=1e-5, **options):
    """`make(samples, length)` returns the arguments of a call. The example has 4 samples of the length 5."""
    manifest = export(model.eval(), path, make(4, 5), **options)
    with coldrow.load(path) as served:
        for samples, length in sizes:
            assert_answers(served, model, *make(samples, length), atol=atol)
    return manifest
