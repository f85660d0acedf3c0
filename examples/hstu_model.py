"""An HSTU in plain PyTorch, after "Actions Speak Louder than Words" (Zhai et al., 2024). It knows nothing of coldrow.

Its inputs are jagged: the histories of a batch lie end to end in one tensor, and `lengths` says where each one ends.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

MAX_LENGTH = 50


class Padding:
    """Moves rows between the jagged layout `[events, ...]` and the padded one `[users, longest, ...]`."""

    def __init__(self, lengths: Tensor, events: int) -> None:
        self.users, self.longest = len(lengths), int(lengths.max())
        assert self.longest <= MAX_LENGTH, "A history is too long: send only its latest events."
        self.user = torch.repeat_interleave(lengths, output_size=events)
        self.position = torch.arange(events) - (lengths.cumsum(0) - lengths)[self.user]

    def pad(self, rows: Tensor) -> Tensor:
        padded = rows.new_zeros(self.users, self.longest, *rows.shape[1:])
        padded[self.user, self.position] = rows
        return padded

    def unpad(self, padded: Tensor) -> Tensor:
        return padded[self.user, self.position]


class Layer(nn.Module):
    """Attention with a SiLU in the place of the softmax, whose result gates a fourth projection."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm, self.attended_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.project, self.output = nn.Linear(dim, 4 * dim), nn.Linear(dim, dim)
        self.bias_by_distance = nn.Parameter(torch.zeros(MAX_LENGTH))
        self.dropout = nn.Dropout(dropout)

    def forward(self, events: Tensor, padding: Padding) -> Tensor:
        gate, *others = functional.silu(self.project(self.norm(events))).chunk(4, dim=1)
        query, key, value = (padding.pad(rows.unflatten(1, (self.heads, -1))) for rows in others)
        positions = torch.arange(padding.longest)
        distance = positions[:, None] - positions
        logits = torch.einsum("bqhd,bkhd->bhqk", query, key) + self.bias_by_distance[distance.abs()]
        weights = functional.silu(logits) * (distance >= 0) / MAX_LENGTH
        attended = padding.unpad(torch.einsum("bhqk,bkhd->bqhd", weights, value)).flatten(1)
        return events + self.output(self.dropout(self.attended_norm(attended) * gate))


class HSTU(nn.Module):
    def __init__(self, movies: int, dim: int = 64, layers: int = 2, heads: int = 2, dropout: float = 0.3) -> None:
        super().__init__()
        self.movie, self.stars = nn.Embedding(movies, dim), nn.Embedding(6, dim)
        for table in (self.movie, self.stars):
            nn.init.normal_(table.weight, std=0.02)
        self.scale, self.dropout, self.norm = dim**0.5, nn.Dropout(dropout), nn.LayerNorm(dim)
        self.layers = nn.ModuleList(Layer(dim, heads, dropout) for _ in range(layers))

    def encode(self, movies: Tensor, stars: Tensor, lengths: Tensor) -> Tensor:
        """Returns a vector for each event, which sums up the history as far as that event."""
        padding = Padding(lengths, len(movies))
        events = self.dropout((self.movie(movies) + self.stars(stars)) * self.scale)
        for layer in self.layers:
            events = layer(events, padding)
        return self.norm(events)

    def forward(self, movies: Tensor, stars: Tensor, lengths: Tensor, candidates: Tensor) -> Tensor:
        """Scores each user's row of `candidates` as the movie that the user will rate next."""
        assert (lengths > 0).all(), "Every history needs at least one event."
        users = self.encode(movies, stars, lengths)[lengths.cumsum(0) - 1]
        return torch.einsum("bd,bcd->bc", users, self.movie(candidates))
