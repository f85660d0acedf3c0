"""Ways of writing a model that are common in public libraries, and that PyTorch alone traces for one size only."""

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import coldrow
from coldrow.bundle.folder import ModelFolder

ROWS, DIM = 30, 4


class Histories(nn.Module):
    def __init__(self, head, *layers):
        super().__init__()
        self.item, self.head, self.layers = nn.Embedding(ROWS, DIM), head, nn.ModuleList(layers)

    def forward(self, seen):
        return self.head(self, seen)


@torch.no_grad()
def check(model, path, sizes=((1, 1), (2, 3), (9, 14))):
    """Returns the manifest's dense part."""
    torch.manual_seed(0)
    coldrow.export(model.eval(), path, (torch.randint(ROWS, (3, 5)),), dtype="fp32", storage={"item": "ssd"})
    with coldrow.load(path) as served:
        for seen in (torch.randint(ROWS, size) for size in sizes):
            for answer, wanted in zip(served(seen).values(), tree_leaves(model(seen)), strict=True):
                torch.testing.assert_close(torch.tensor(answer), wanted)
    return ModelFolder.at(path).open().manifest.dense


def test_recurrent_layers_take_any_length_and_merge(tmp_path):
    def head(model, seen):
        gru, lstm, rnn = model.layers
        steps, last = gru(model.item(seen))
        model.last_steps = steps  # Models keep such tensors for plots, and the trace's cannot be copied.
        steps, states = lstm(steps.transpose(0, 1))
        return rnn(steps)[0].sum(0), [state[-1] for state in (last, *states)]

    layers = [
        nn.GRU(DIM, 3, batch_first=True),
        nn.LSTM(3, 5, num_layers=2, bidirectional=True, proj_size=3, dropout=0.5),
        nn.RNN(6, 3, nonlinearity="relu", bias=False),
    ]
    assert check(Histories(head, *layers), tmp_path).batchable


def test_ranges_and_numpy_arrays_that_are_built_from_sizes_take_any_size(tmp_path):
    def head(model, seen):
        samples, length = seen.shape
        positions = torch.LongTensor(np.tile(np.array(range(length)), [samples, 1]))
        rows = model.item(seen) + model.item(positions) * np.sqrt(DIM)
        earlier = torch.from_numpy(np.triu(np.ones((1, length, length)), k=1).astype(np.uint8)) == 0
        steps = (earlier.float() @ rows) * torch.tensor(range(length, 0, -1))[:, None]
        steps = steps + torch.as_tensor(np.full(seen.shape, 0.5, dtype=np.float32))[..., None]
        return steps[range(len(seen)), seen.argmax(1)], sum(rows[..., column] for column in range(rows.shape[2]))

    check(Histories(head), tmp_path)


class Flattened(nn.Module):
    """Takes each sample's history and its candidate in one flat array."""

    def __init__(self):
        super().__init__()
        self.item = nn.Embedding(ROWS, DIM)

    def forward(self, items, mask):
        rows = self.item(items).view(mask.shape[0], -1, DIM)
        history = rows[:, :-1].reshape(-1, DIM).view(*mask.shape, DIM)
        return ((history * mask[..., None]).sum(1) * rows[:, -1]).sum(1)


@torch.no_grad()
def test_a_model_with_flattened_histories_takes_a_single_sample(tmp_path):
    model = Flattened()
    coldrow.export(model, tmp_path, (torch.arange(24), torch.ones(4, 5)), dtype="fp32", storage={"item": "ssd"})
    with coldrow.load(tmp_path) as served:
        for samples, length in ((1, 5), (1, 8), (7, 3)):
            batch = torch.randint(ROWS, (samples * (length + 1),)), torch.rand(samples, length)
            torch.testing.assert_close(torch.tensor(served(*batch)["default"]), model(*batch))
