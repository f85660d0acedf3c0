"""Stands in for a KeyedJaggedTensor in a trace. Each feature is a graph input, so no size depends on data."""

import itertools
from typing import Any

import torch
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

from ..capture.trace import GraphValues
from . import internals


class TracedFeatures(KeyedJaggedTensor):
    def __init__(self, graph: GraphValues, like: KeyedJaggedTensor, keys: list[str] | None = None) -> None:
        self._graph, self._like = graph, like
        self._names = list(like.keys() if keys is None else keys)
        internals.set_keys(self, self._names)

    def __getitem__(self, key: str) -> JaggedTensor:
        weighted = self._like.weights_or_none() is not None
        return JaggedTensor(
            values=self._graph.get("values", key).to(self._like.values().dtype),
            lengths=self._graph.get("lengths", key).to(self._like.lengths().dtype),
            weights=self._graph.get("weights", key) if weighted else None,
        )

    def to_dict(self, *_: Any, **__: Any) -> dict[str, JaggedTensor]:
        return {key: self[key] for key in self._names}

    def values(self) -> torch.Tensor:
        return torch.cat([self[key].values() for key in self._names])

    def lengths(self) -> torch.Tensor:
        return torch.cat([self[key].lengths() for key in self._names])

    def offsets(self) -> torch.Tensor:
        return torch.ops.fbgemm.asynchronous_complete_cumsum(self.lengths())

    def weights(self) -> torch.Tensor:
        return torch.cat([self[key].weights() for key in self._names])

    def weights_or_none(self) -> torch.Tensor | None:
        return None if self._like.weights_or_none() is None else self.weights()

    lengths_or_none = lengths
    offsets_or_none = offsets

    def length_per_key(self) -> list[int]:
        return [self._graph.get("values", key).shape[0] for key in self._names]

    def offset_per_key(self) -> list[int]:
        return list(itertools.accumulate(self.length_per_key(), initial=0))

    def stride_per_key(self) -> list[int]:
        return [self.stride()] * len(self._names)

    def stride(self) -> int:
        return self._graph.get("pooled", "").shape[0]

    def variable_stride_per_key(self) -> bool:
        return False

    def device(self) -> torch.device:
        return torch.device("cpu")

    def permute(self, indices: list[int], *_: Any, **__: Any) -> "TracedFeatures":
        return TracedFeatures(self._graph, self._like, [self._names[index] for index in indices])

    def split(self, segments: list[int]) -> list["TracedFeatures"]:
        starts = [sum(segments[:index]) for index in range(len(segments))]
        return [self.permute(list(range(s, s + size))) for s, size in zip(starts, segments, strict=True)]

    def to(self, *_: Any, **__: Any) -> "TracedFeatures":
        return self

    sync = unsync = pin_memory = flatten_lengths = to
