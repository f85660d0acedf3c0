"""The model of `sequence`: an HSTU (Zhai et al., 2024), in which each sample is a history and one candidate."""

import torch
from torch import Tensor, nn
from torch.nn import functional

TABLE_DIM, WIDTH, LAYERS, HEADS = 512, 128, 2, 2


class Layer(nn.Module):
    """Causal attention with a SiLU in the place of the softmax, whose result gates a fourth projection."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.norm, self.attended_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.project, self.output = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.bias_by_distance = nn.Parameter(0.1 * torch.randn(length))
        distance = torch.arange(length)[:, None] - torch.arange(length)
        self.register_buffer("distance", distance.abs())
        self.register_buffer("causal", (distance >= 0) / length)

    def forward(self, events: Tensor) -> Tensor:
        gate, *others = functional.silu(self.project(self.norm(events))).chunk(4, dim=2)
        query, key, value = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in others)
        weights = functional.silu(query @ key.transpose(2, 3) + self.bias_by_distance[self.distance]) * self.causal
        attended = (weights @ value).transpose(1, 2).flatten(2)
        return events + self.output(self.attended_norm(attended) * gate)


class HSTU(nn.Module):
    def __init__(self, table: Tensor, length: int) -> None:
        super().__init__()
        self.items, self.project = nn.Embedding.from_pretrained(table), nn.Linear(TABLE_DIM, WIDTH)
        self.layers, self.norm = nn.Sequential(*(Layer(length) for _ in range(LAYERS))), nn.LayerNorm(WIDTH)
        self.head = nn.Sequential(nn.Linear(2 * WIDTH, 64), nn.SiLU(), nn.Linear(64, 1))

    def forward(self, history: Tensor, candidate: Tensor) -> Tensor:
        """Takes `[samples, length]` and `[samples]` ids."""
        return self.score(self.encode(history), candidate.unsqueeze(1)).squeeze(1)

    def encode(self, history: Tensor) -> Tensor:
        return self.norm(self.layers(self.embed(history)))

    def score(self, encoded: Tensor, candidates: Tensor) -> Tensor:
        """Each of a history's row of candidates attends to the encoded events."""
        queries = self.embed(candidates)
        attended = (queries @ encoded.transpose(1, 2) / WIDTH**0.5).softmax(2) @ encoded
        return self.head(torch.cat([attended, queries], 2)).squeeze(2)

    def embed(self, ids: Tensor) -> Tensor:
        return self.project(self.items(ids).float())
