"""A plain model over padded histories, whose last step each test writes."""

import torch

import coldrow
from tests.support.reference import assert_close, on_ssd


class Sequential(torch.nn.Module):
    """Gives `head(model, rows, lengths)`, where `rows` is `[samples, length, 4]` and zero past each length."""

    def __init__(self, head, layer=None):
        super().__init__()
        torch.manual_seed(0)
        self.item, self.head, self.layer = torch.nn.Embedding(50, 4), head, layer

    def forward(self, ids, lengths):
        return self.head(self, self.item(ids) * (torch.arange(ids.shape[1]) < lengths[:, None])[..., None], lengths)


def histories(samples, length=5, seed=0):
    random = torch.Generator().manual_seed(seed)
    ids = torch.randint(50, (samples, length), generator=random)
    return ids, torch.randint(1, length + 1, (samples,), generator=random)


def export(model, path):
    return coldrow.export(model, path, histories(3), dtype="fp32", fused_params=on_ssd("item"))


def assert_serves(model, path, reference=None, lengths=(5,)):
    """Compares on other batch sizes and other longest lengths than the example's."""
    export(model, path)
    with coldrow.load(path) as served, torch.no_grad():
        for seed, samples in enumerate((1, 1, 2, 3, 7, 20)):
            request = histories(samples, lengths[seed % len(lengths)], seed + 1)
            assert_close(served(*request)["default"], (reference or model).eval()(*request).numpy(), 1e-4)
