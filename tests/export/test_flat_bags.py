"""Flat ids with offsets or lengths are exported whatever sizes happen to be equal in the example."""

import pytest
import torch
from torch import nn

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.bundle.warm_up_batch import WarmUpBatch
from tests.export.models import two_tables
from tests.export.plain_models import DIM, ROWS, assert_answers, export, ids
from tests.support.reference import kjt


class TwoBags(nn.Module):
    def __init__(self, kind, is_weighted):
        super().__init__()
        self.kind, self.is_weighted, self.top = kind, is_weighted, nn.Linear(2 * DIM + 2, 1)
        self.tags, self.clicks = (
            nn.EmbeddingBag(ROWS, DIM, mode="sum", include_last_offset=kind == "edges") for _ in range(2)
        )

    def forward(self, dense, tags, tag_cuts, clicks, click_cuts, tag_weights=None, click_weights=None):
        if self.kind == "lengths":
            tag_cuts, click_cuts = tag_cuts.cumsum(0) - tag_cuts, click_cuts.cumsum(0) - click_cuts
        pooled = self.tags(tags, tag_cuts, tag_weights), self.clicks(clicks, click_cuts, click_weights)
        return self.top(torch.cat([dense, *pooled], 1))

    def arguments(self, *all_lengths):
        given = [torch.rand(len(all_lengths[0]), 2)]
        for lengths in all_lengths:
            edges = torch.tensor([0, *lengths]).cumsum(0)
            given += [ids(sum(lengths)), {"offsets": edges[:-1], "edges": edges, "lengths": edges.diff()}[self.kind]]
        return (*given, *(torch.rand(sum(lengths)) for lengths in all_lengths if self.is_weighted))


EXAMPLES = {
    "as-many-ids-as-samples": ([1, 1, 0, 0, 3, 1], [2, 1, 3, 1, 2, 2]),
    "offsets-end-at-the-other-count": ([1, 1, 0, 0, 3, 1], [2, 1, 1, 1, 1, 3]),
    "equal-counts": ([3, 0, 2, 2], [1, 4, 2, 0]),
    "one-id-each": ([1, 1, 1], [1, 1, 1]),
    "no-ids": ([0, 0, 0], [2, 1, 1]),
    "one-sample": ([1], [2]),
    "all-differ": ([2, 1, 4], [3, 5, 3]),
}
QUICK = {
    ("all-differ", "offsets", True),
    ("offsets-end-at-the-other-count", "offsets", False),
    ("as-many-ids-as-samples", "edges", True),
}
CASES = [
    (name, kind, weighted)
    for name in EXAMPLES
    for kind in ("offsets", "edges", "lengths")
    for weighted in (False, True)
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_serves(model, path, example):
    export(model, path, model.arguments(*EXAMPLES[example]))
    with coldrow.load(path) as served:
        for lengths in (([3], [1]), ([0, 2], [0, 0]), ([2, 0, 5, 1, 0], [1, 1, 0, 0, 2]), EXAMPLES[example]):
            assert_answers(served, model, *model.arguments(*lengths))
    assert WarmUpBatch.of(ModelFolder.at(path).open())


@pytest.mark.parametrize(
    ("example", "kind", "is_weighted"), [pytest.param(*c, marks=() if c in QUICK else pytest.mark.long) for c in CASES]
)
def test_sizes_that_coincide_in_the_example(tmp_path, example, kind, is_weighted):
    assert_serves(TwoBags(kind, is_weighted), tmp_path, example)


class WithUser(TwoBags):
    def __init__(self, kind):
        super().__init__(kind, is_weighted=False)
        self.account = nn.Embedding(ROWS, 2)

    def forward(self, account, tags, tag_cuts, clicks, click_cuts):
        return super().forward(self.account(account), tags, tag_cuts, clicks, click_cuts)

    def arguments(self, *all_lengths):
        dense, *bags = super().arguments(*all_lengths)
        return ids(len(dense)), *bags


@pytest.mark.parametrize("kind", ["offsets", "edges", "lengths"])
def test_flat_ids_as_long_as_an_input_of_one_id_a_sample(tmp_path, kind):
    assert_serves(WithUser(kind), tmp_path, "as-many-ids-as-samples")


class WeightsAfterOffsets(WithUser):
    def forward(self, account, tags, tag_cuts, tag_weights, clicks, click_cuts, click_weights):
        pooled = self.tags(tags, tag_cuts, tag_weights), self.clicks(clicks, click_cuts, click_weights)
        return self.top(torch.cat([self.account(account), *pooled], 1))

    def arguments(self, *all_lengths):
        account, tags, tag_cuts, clicks, click_cuts = super().arguments(*all_lengths)
        return account, tags, tag_cuts, torch.rand(len(tags)), clicks, click_cuts, torch.rand(len(clicks))


def test_weighted_bags_get_a_warm_up_batch(tmp_path):
    assert_serves(WeightsAfterOffsets("offsets"), tmp_path, "all-differ")


class WithFeatures(TwoBags):
    def __init__(self):
        super().__init__("offsets", is_weighted=True)
        self.pooled = two_tables()

    def forward(self, features, *bags):
        return super().forward(self.pooled(features).values()[:, :2], *bags)

    def arguments(self, *all_lengths):
        dense, *bags = super().arguments(*all_lengths)
        return kjt(
            {name: (ids(2 * len(dense), below=9).tolist(), [2] * len(dense)) for name in ("user", "item")}
        ), *bags


def test_flat_ids_as_many_as_the_samples_of_features(tmp_path):
    assert_serves(WithFeatures(), tmp_path, "as-many-ids-as-samples")
