"""The peers of `catalog`: quantized TorchRec that holds the items in DRAM, and answers the same small request."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coldrow.protos import coldrow_v1_pb2 as pb
from coldrow.wire.messages import read_ranking, write_tensor

from .baseline import Service, prepared_forms, quantized_tables
from .catalog_workload import ITEM_FEATURES, USER_DENSE_INPUTS, USER_FEATURES, CatalogWorkload

_POOLED_AT_ONCE = 4096


class _Scorer(torch.nn.Module):
    """DLRM's own layers, with one lookup of the user's features for all candidates."""

    def __init__(self, workload: CatalogWorkload) -> None:
        super().__init__()
        model, self.dim = workload.model(), workload.dim
        self.dense_arch, self.inter_arch, self.over_arch = model.dense_arch, model.inter_arch, model.over_arch
        (self.user_tables,) = quantized_tables(workload, USER_FEATURES).tbes

    def forward(
        self, dense: torch.Tensor, user_ids: torch.Tensor, user_offsets: torch.Tensor, items: torch.Tensor
    ) -> torch.Tensor:
        user = self.user_tables(user_ids, user_offsets).expand(items.size(0), -1)
        sparse = torch.cat([user, items], 1).view(items.size(0), -1, self.dim)
        return self.over_arch(self.inter_arch(self.dense_arch(dense), sparse))


class _ItemBags:
    """Holds the items' ids and their tables, and pools the candidates' bags with TorchRec's kernel."""

    def __init__(self, workload: CatalogWorkload, bags: dict[str, np.ndarray]) -> None:
        (tables,) = quantized_tables(workload, ITEM_FEATURES).tbes
        self._tables = torch.jit.script(tables)
        self._ids = np.concatenate([bags[name] for name in ITEM_FEATURES], axis=1)
        self._lengths = tuple(workload.lengths[name] for name in ITEM_FEATURES)

    def __call__(self, items: np.ndarray) -> torch.Tensor:
        order, offsets = _by_feature(self._lengths, len(items))
        return self._tables(torch.from_numpy(self._ids.take(items, axis=0).take(order)), offsets)


class _ItemVectors:
    """Holds every item's pooled vectors, and neither the items' ids nor their tables."""

    def __init__(self, workload: CatalogWorkload, bags: dict[str, np.ndarray]) -> None:
        pool = _ItemBags(workload, bags)
        self._vectors = np.empty((workload.items, len(ITEM_FEATURES) * workload.dim), np.float32)
        for first in range(0, workload.items, _POOLED_AT_ONCE):
            items = np.arange(first, min(workload.items, first + _POOLED_AT_ONCE))
            self._vectors[items] = pool(items).numpy()

    def __call__(self, items: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self._vectors.take(items, axis=0))


@functools.cache
def _by_feature(lengths: tuple[int, ...], count: int) -> tuple[np.ndarray, torch.Tensor]:
    """Returns the order that puts the ids of `count` items feature by feature, and the offsets of their bags then."""
    places = np.arange(count * sum(lengths)).reshape(count, -1)
    order = np.concatenate([part.ravel() for part in np.split(places, np.cumsum(lengths)[:-1], axis=1)])
    return order, _offsets(np.repeat(lengths, count))


def _offsets(lengths: np.ndarray) -> torch.Tensor:
    offsets = np.zeros(len(lengths) + 1, np.int32)
    lengths.cumsum(out=offsets[1:])
    return torch.from_numpy(offsets)


class _Ranker(Service):
    """An item's id is its row in the arrays, so the peers pay for no index."""

    def __init__(self, model: Any, metadata: bytes, vectors_of: Any, dense: np.ndarray) -> None:
        super().__init__(model, metadata)
        self._vectors_of, self._dense = vectors_of, dense

    def Rank(self, request: pb.RankRequest, context: Any) -> pb.PredictResponse:
        (user_dense, (group,), _), candidates, top_k, _, _ = read_ranking(request)
        assert group.names == USER_FEATURES
        (dense,) = (np.repeat(row, len(candidates), axis=0) for row in user_dense.values())
        dense[:, USER_DENSE_INPUTS:] = self._dense.take(candidates, axis=0)
        with torch.inference_mode():
            ids, offsets = torch.from_numpy(group.values.astype(np.int32)), _offsets(group.lengths)
            scores = self._model(torch.from_numpy(dense), ids, offsets, self._vectors_of(candidates)).numpy()
        best = np.argsort(-scores[:, 0], kind="stable")[:top_k] if top_k else slice(None)
        response = pb.PredictResponse()
        write_tensor(response.outputs["candidates"], candidates[best])
        write_tensor(response.outputs["default"], scores[best])
        return response


def services(workload: CatalogWorkload, folder: Path, is_pooled: bool, metadata: bytes) -> dict[str, Service]:
    bags, dense = workload.item_inputs(folder)
    vectors_of, dense = (_ItemVectors if is_pooled else _ItemBags)(workload, bags), np.array(dense)
    forms = prepared_forms(_Scorer(workload))
    return {form: _Ranker(model, metadata, vectors_of, dense) for form, model in forms.items()}
