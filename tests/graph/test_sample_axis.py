"""The proof, on random graphs and on the ways in which models are written."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.dense.dense_part import stored_dense_part
from coldrow.graph.sample_axis.proof import prove
from coldrow.graph.sample_axis.table import RULES
from coldrow.graph.sample_axis.values import BATCH_AXIS
from coldrow.kernels.fbgemm_kernel import import_fbgemm
from coldrow.kernels.store import RowStore
from coldrow.models.loaded_model import Host, LoadedModel
from coldrow.wire.inputs import gather_inputs

from . import random_graphs

import_fbgemm("This test")
fbgemm = torch.ops.fbgemm


@pytest.mark.filterwarnings("ignore")
def test_what_is_proved_of_a_random_graph_holds_when_it_runs():
    tally = random_graphs.Tally(Counter(), Counter())
    for seed in range(40):
        random_graphs.check(seed, tally)
    assert len(tally.compared) > 60 and tally.compared.total() > 3000
    assert tally.refused.total() > 300


def test_every_rule_is_for_an_operator_and_arguments_that_exist():
    for name, rule in RULES.items():
        namespace, base = name.split(".")
        if namespace != "python":
            packet = getattr(getattr(torch.ops, namespace), base)
            schemas = [getattr(packet, overload)._schema for overload in packet.overloads()]
            known = {"*", *(argument.name for schema in schemas for argument in schema.arguments)}
            assert not (named := rule.samples | rule.sizes | rule.wholes) or named & known, name


class Idioms(nn.Module):
    """Runs idioms on a dense `x`, a padded `seen` with its `count`, and the bags of `rows`."""

    def __init__(self, idioms):
        super().__init__()
        torch.manual_seed(0)
        self.idioms, self.bag, self.attention = idioms, nn.EmbeddingBag(9, 4), nn.MultiheadAttention(4, 2)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.gru, self.lstm, self.cell = nn.GRU(4, 2, batch_first=True), nn.LSTM(4, 2), nn.GRUCell(4, 4)

    def forward(self, dense, embeddings):
        rows, lengths = embeddings["history"]
        v = SimpleNamespace(**dense, model=self, rows=rows, lengths=lengths, samples=lengths.shape[0])
        v.recent, v.recent_lengths = embeddings["recent"]
        v.offsets = functional.pad(lengths.cumsum(0), (1, 0))
        v.owners = torch.repeat_interleave(torch.arange(v.samples), lengths, output_size=rows.shape[0])
        v.padded = fbgemm.jagged_to_padded_dense(rows, [v.offsets], [3])
        v.padding = torch.arange(3) >= v.count[:, None]
        v.sums = lambda terms: terms.new_zeros(v.samples, *terms.shape[1:]).index_add(0, v.owners, terms)
        return {name: idiom(v) for name, idiom in self.idioms.items()}


def bag_softmax(v, largest):
    scores = v.rows.sum(1) * v.x[:, 0][v.owners]
    weights = (scores - largest(scores)).exp()
    return v.sums(v.rows[:, 0] * weights / (v.sums(weights)[v.owners] + 1e-16))


def largest_of_bag(v, scores):
    return scores.new_zeros(v.samples).scatter_reduce(0, v.owners, scores, "amax", include_self=False)[v.owners]


def assigned_offsets(v):
    offsets = torch.zeros(v.samples + 1, dtype=torch.int64)
    offsets[1:] = v.lengths.cumsum(0)
    return fbgemm.jagged_2d_to_dense(v.rows, offsets, 2)


def checked(v):
    assert (v.count >= 0).all() & (v.lengths.max() < 100)
    assert v.count.min().item() > -5
    assert v.samples <= 1000
    if (v.count > 50).any():
        raise ValueError("This cannot be.")
    return v.x + 1


def filtered(v):
    counts = functional.pad((v.rows[:, 0] > 0.5).cumsum(0), (1, 0))[v.offsets].diff()
    return v.x.index_add(0, torch.repeat_interleave(counts), v.rows[v.rows[:, 0] > 0.5])


def unpadded(v):
    return fbgemm.dense_to_jagged(v.padded * 2, [v.offsets], v.rows.shape[0])[0]


APART = {
    "last by gather": lambda v: v.seen.gather(1, (v.count - 1)[:, None, None].expand(-1, 1, 4)),
    "last by index": lambda v: v.seen[torch.arange(v.samples), v.count - 1],
    "last when flat": lambda v: v.seen.flatten(0, 1)[torch.arange(v.samples) * 3 + (v.count - 1).clamp(0, 2)],
    "last of a bag": lambda v: v.recent[v.recent_lengths.cumsum(0) - 1],
    "folded": lambda v: v.seen.transpose(0, 1).reshape(-1, 4).softmax(1).view(3, -1, 4).sum(0),
    "two batches in one": lambda v: torch.mul(*torch.cat([v.x, v.x * 2]).tanh().chunk(2)),
    "attention": lambda v: v.model.attention(*[v.seen.transpose(0, 1)] * 3, key_padding_mask=v.padding)[0][0],
    "encoder": lambda v: v.model.encoder(v.seen, src_key_padding_mask=v.padding),
    "gru": lambda v: v.model.gru(v.seen)[1][0],
    "lstm": lambda v: v.model.lstm(v.seen.transpose(0, 1))[0][-1],
    "cell": lambda v: v.model.cell(v.x),
    "bag of a matrix": lambda v: v.model.bag(v.count[:, None].repeat(1, 2)),
    "softmax of a bag": lambda v: bag_softmax(v, lambda scores: largest_of_bag(v, scores)),
    "assigned offsets": assigned_offsets,
    "unpadded by fbgemm": lambda v: v.sums(unpadded(v) * v.rows),
    "unpadded by a mask": lambda v: v.sums(v.padded[torch.arange(3) < v.lengths[:, None]] * v.rows),
    "filtered": filtered,
    "assertion": checked,
    "squeezed": lambda v: v.x.sum(1, keepdim=True).squeeze().sigmoid(),
}
MIXED = {
    "longest with a floor": lambda v: v.sums(v.rows) / v.lengths.max().clamp(min=5),
    "largest behind a clamp": lambda v: v.x / v.x.abs().max().clamp(min=10),
    "missing gets the mean": lambda v: torch.where(v.x < 0, v.x.clamp(min=0).mean(), v.x),
    "penalty by rank": lambda v: v.x[:, 0] - (torch.arange(v.samples) >= 10).float(),
    "softmax by the largest of all": lambda v: bag_softmax(v, torch.max),
    "pooling as a product": lambda v: (v.owners[None] == torch.arange(v.samples)[:, None]).float() @ v.rows,
    "pooling by running sums": lambda v: functional.pad(v.rows.cumsum(0), (0, 0, 1, 0))[v.offsets].diff(dim=0),
    "less the best": lambda v: v.x[:, 0] - v.x[:, 0].max(),
    "last when flat": lambda v: v.seen.flatten(0, 1)[torch.arange(v.samples) * 3 + v.count - 1],
    "regrouped": lambda v: v.x.reshape(4, -1).t(),
    "attention along the batch": lambda v: v.model.attention(v.seen, v.seen, v.seen)[0],
    "by the batch size": lambda v: v.x / v.samples,
    "by a test of all": lambda v: v.x * (v.x > 0).all(),
}


def exported(folder, idioms):
    rows = np.random.default_rng(0).random((20, 4), np.float32)
    table = coldrow.Table("items", rows, features=["history", "recent"], pooling="none", dtype="fp32")
    example = {"x": torch.rand(2, 4), "seen": torch.rand(2, 3, 4), "count": torch.tensor([1, 3])}
    coldrow.export_tables(folder, [table], dense=Idioms(idioms), example_dense=example)
    return ModelFolder.at(folder).open()


def test_models_that_keep_samples_apart_are_merged_and_answer_as_alone(tmp_path):
    bundle, random = exported(tmp_path, APART), np.random.default_rng(0)
    model = LoadedModel(bundle, Host(RowStore(0)))
    assert model.dense_spec.batchable and model.dense_spec.fewest_merged_samples == 1
    limits = {rule.feature: (rule.shortest, rule.longest) for rule in model.dense_spec.merge_rules}
    assert limits == {"history": (0, 3), "recent": (1, None)}

    def request(value):
        dense = {"x": random.random((1, 4)) * value, "seen": random.random((1, 3, 4)) * value}
        lengths = {"history": random.integers(4), "recent": random.integers(1, 4)}
        sparse = {name: (random.integers(20, size=count), [count]) for name, count in lengths.items()}
        return model.check("predict", gather_inputs(dense | {"count": random.integers(1, 4, 1)}, sparse, None))

    requests = [request(value) for value in (1, np.nan, 1, np.inf, 1, 500, 1, 1)]
    assert all(request.can_merge for request in requests)
    for request, merged in list(zip(requests, model.run(requests)[0], strict=True))[::2]:
        for name, alone in model.run([request])[0][0].items():
            np.testing.assert_allclose(merged[name], alone, atol=1e-5, equal_nan=False, err_msg=name, strict=True)


def test_no_way_of_mixing_samples_is_proved(tmp_path):
    bundle = exported(tmp_path, MIXED | {"sound": lambda v: v.sums(v.rows)})
    with stored_dense_part(bundle) as (graph, weights):
        values = prove(graph, weights, bundle.manifest).values
    proved = [
        spec.name for spec, node in zip(bundle.manifest.dense.outputs, graph.outputs, strict=True) if node in values
    ]
    assert proved == ["sound"] and values[graph.outputs[-1]].shape == (BATCH_AXIS, 4)
    assert not bundle.manifest.dense.batchable
