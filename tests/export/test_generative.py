"""A ranker with the habits of MLPerf's DLRMv3 exports as it is written, and gives its own answers."""

import numpy as np
import torch
from torch.nn import functional
from torchrec import EmbeddingCollection, KeyedJaggedTensor

import coldrow
from tests.export.models import sequence_table
from tests.support.reference import assert_close, kjt, on_ssd, randomized

fbgemm = torch.ops.fbgemm
DIM, HEADS = 8, 2


def longest_of(lengths):
    return int(lengths.max().item())


def joined(left, left_offsets, right, right_offsets, longest):
    """Puts each sample's rows of `right` after its rows of `left`."""
    parts = [(left, left_offsets), (right, right_offsets)]
    padded = torch.cat([fbgemm.jagged_to_padded_dense(rows, [offsets], [longest], 0.0) for rows, offsets in parts], 1)
    is_row = torch.cat([torch.arange(longest) < offsets.diff()[:, None] for _, offsets in parts], 1)
    return padded.flatten(0, 1)[is_row.view(-1), :]


class Ranker(torch.nn.Module):
    """Each sample has a history and some candidates. Their times are features without tables."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tables = randomized(EmbeddingCollection([sequence_table("item", 90, DIM, ["seen", "offered"])]))
        self.ages = torch.nn.Parameter(torch.randn(16, DIM))
        self.project, self.tasks = torch.nn.Linear(DIM, 4 * DIM), torch.nn.Linear(DIM, 2)

    def forward(self, history, candidates):
        with torch.profiler.record_function("lookups"):
            features = KeyedJaggedTensor.from_lengths_sync(
                keys=history.keys() + candidates.keys(),
                values=torch.cat([history.values(), candidates.values()]),
                lengths=torch.cat([history.lengths(), candidates.lengths()]),
            )
            rows = self.tables(features)
        seen, offered = history["seen"].lengths(), candidates.lengths().view(len(candidates.keys()), -1)[0]
        longest = longest_of(seen) + int(offered.max())
        left, right = fbgemm.asynchronous_complete_cumsum(seen), fbgemm.asynchronous_complete_cumsum(offered)
        events = joined(rows["seen"].values(), left, rows["offered"].values(), right, longest)
        times = joined(history["seen_at"].values()[:, None], left, candidates["now"].values()[:, None], right, longest)
        torch._assert(len(times) == len(events), "Each event needs a time.")
        events = events + self.ages.index_select(0, times.view(-1).float().sqrt().clamp(max=15).long())
        with torch.autocast("cpu", enabled=False):
            events = self.attend(events, left + right, seen, longest)
        padded = fbgemm.jagged_to_padded_dense(events, [left + right], [longest], 0.0)
        positions = torch.arange(longest)
        is_candidate = (positions >= seen[:, None]) & (positions < (seen + offered)[:, None])
        encoded = padded.flatten(0, 1)[is_candidate.view(-1), :]
        return self.tasks(encoded * rows["offered"].values()).sigmoid().T

    def attend(self, events, offsets, seen, longest):
        """A candidate sees the history and itself. The weights are divided by the longest sequence of the batch."""
        assert longest > 0, "The batch has no events."
        gate, *others = functional.silu(self.project(events)).split(DIM, dim=1)
        query, key, value = (
            fbgemm.jagged_to_padded_dense(rows, [offsets], [longest], 0.0)
            .view(-1, longest, HEADS, DIM // HEADS)
            .transpose(1, 2)
            for rows in others
        )
        positions = torch.arange(longest).view(1, longest).clamp(max=seen.view(-1, 1))
        is_seen = (positions.view(-1, longest, 1) > positions.view(-1, 1, longest)) | torch.eye(
            longest, dtype=torch.bool
        )
        weights = functional.silu(torch.einsum("bhqd,bhkd->bhqk", query, key)) / longest * is_seen.unsqueeze(1)
        attended = torch.einsum("bhqk,bhkd->bhqd", weights, value).transpose(1, 2).flatten(2, 3)
        return events + gate * fbgemm.dense_to_jagged(attended, [offsets], events.shape[0])[0]


def request(seen, offered):
    random = np.random.default_rng(seen + offered)

    def bags(lengths, limit):
        return random.integers(limit, size=sum(lengths)), np.array(lengths)

    history = {"seen": bags(seen, 90), "seen_at": bags(seen, 300)}
    return kjt(history), kjt({"offered": bags(offered, 90), "now": bags(offered, 300)})


def test_a_ranker_like_dlrm_v3(tmp_path, caplog):
    model = Ranker().eval()
    coldrow.export(model, tmp_path, request([3, 5], [2, 2]), dtype="fp32", fused_params=on_ssd("item"))
    with coldrow.load(tmp_path) as served, torch.no_grad():
        for lengths in ([1], [1]), ([0], [1]), ([40], [7]), ([2, 0, 9], [1, 4, 0]), ([*range(20)], [3] * 20):
            assert_close(served(*request(*lengths))["default"], model(*request(*lengths)).numpy())
    assert "operator by operator" not in caplog.text
