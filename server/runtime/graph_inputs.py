"""Gathers the inputs of a model's graph from a batch's requests and embeddings."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..bundle.manifest import Manifest
from ..devices.batch import Batch
from ..devices.engine import SparseEngine
from ..devices.transfers import Transfers
from ..graph.stored import GraphInput
from ..kernels.slot import POOLED_OUTPUT
from .request import Request

_BY_ID = ("rows", "values", "weights")


class GraphInputs:
    def __init__(self, manifest: Manifest, engine: SparseEngine, gpu: Transfers | None) -> None:
        assert manifest.dense
        self._engine, self._gpu = engine, gpu
        self._dense_index = {spec.name: index for index, spec in enumerate(manifest.dense.inputs)}
        # The graph's pooled input has the embeddings of the request's features alone, and no computed ones.
        self._pooled_columns = None
        if computed := {feature.name for feature in manifest.features if feature.computed}:
            sent = [p for p in engine.places.values() if p.output == POOLED_OUTPUT and p.feature not in computed]
            columns = [column for place in sent for column in range(place.columns.start, place.columns.stop)]
            self._pooled_columns = torch.tensor(columns, dtype=torch.int64, device=gpu.device if gpu else None)

    def gather(self, items: list[GraphInput], requests: list[Request], batch: Batch) -> list[torch.Tensor]:
        tensors = []
        for item in items:
            data: Any
            if item.kind == "pooled":
                data = batch.outputs[POOLED_OUTPUT]
            elif item.kind == "rows":
                data = batch.outputs[self._engine.places[item.source].output]
            elif item.kind == "dense":
                index = self._dense_index[item.source]
                if len(requests) == 1:  # It is copied, as a message's memory is read-only.
                    data = requests[0].dense[index].copy()
                else:
                    data = np.ascontiguousarray(np.concatenate([request.dense[index] for request in requests]))
            else:
                data = self._of_feature(item.kind, item.source, requests)
            if type(data) is np.ndarray:
                data = self._gpu.upload(torch.from_numpy(data)) if self._gpu else torch.from_numpy(data)
            if self._pooled_columns is not None and item.kind == "pooled":
                data = data[: sum(batch.samples)].index_select(1, self._pooled_columns)
            tensors.append(data)
        return tensors

    def starts(self, item: GraphInput, requests: list[Request]) -> Callable[[int], int]:
        """Where each sample begins in an input."""
        if item.kind not in _BY_ID:
            return int
        feature = self._engine.places[item.source].feature if item.kind == "rows" else item.source
        return np.concatenate([[0], np.cumsum(self._of_feature("lengths", feature, requests))]).item

    def _of_feature(self, kind: str, feature: str, requests: list[Request]) -> np.ndarray:
        stream, parts = self._engine.streams.index[feature], []
        for request in requests:
            part = getattr(request.bags, "ids" if kind == "values" else kind)(stream)
            parts.append(np.tile(part, request.samples) if feature in request.shared else part)
        return np.concatenate(parts)
