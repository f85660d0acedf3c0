"""The sparse part of a model: runs a batch through every device group and merges their parts."""

import functools
import itertools
import operator
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ..bundle.folder import Bundle
from ..bundle.manifest import STORAGES, Storage
from ..bundle.overlay import Overlay
from ..bundle.parts import Piece, pieces_of
from ..kernels.slot import POOLED_OUTPUT, Slot
from ..kernels.store import RowStore
from .batch import Batch, SparseRequest
from .groups import CpuGroup, DeviceGroup, FbgemmGroup, SsdGroup
from .placement import CpuKernel, Placement
from .remote import FilledBags, RemoteGroup, RemoteSlot
from .shard_servers import ShardServers
from .streams import Streams
from .transfers import Transfers


class Place(NamedTuple):
    """Where an embedding lies among the outputs."""

    feature: str
    stream: int
    output: int
    columns: slice


@dataclass
class _Output:
    width: int = 0
    # The columns that the host computes. Only those are copied to a GPU, so they lie side by side.
    host_columns: list[int] = field(default_factory=list)


class Embedded(NamedTuple):
    outputs: list[Any]  # numpy arrays, or tensors on the GPU.
    reads: int
    read_seconds: float
    sequence: int


class SparseEngine:
    def __init__(
        self,
        bundle: Bundle,
        store: RowStore,
        gpu: Transfers | None,
        cpu_kernel: CpuKernel,
        overlay: Overlay | None,
        shard_servers: ShardServers | None,
        owner: ExitStack,
    ) -> None:
        """Its files and rows go when `owner` closes, whoever still has the engine."""
        self.streams = Streams(bundle.manifest, bundle.read_tensors())
        self.placement = Placement(bundle, store, gpu is not None, overlay, owner)
        self._overlay, self._first_sequence = overlay, bundle.manifest.update_sequence
        self.places: dict[str, Place] = {}
        self._gpu = gpu
        self._outputs = [_Output()]

        slots: dict[Storage, list[Slot]] = {storage: [] for storage in STORAGES}
        remote: list[RemoteSlot] = []
        for piece in pieces_of(bundle.manifest):
            self._lay_out(piece, slots, remote if shard_servers else None)
        self._unpooled = [place for place in self.places.values() if place.output != POOLED_OUTPUT]
        self._widths = [output.width for output in self._outputs]
        self._groups = self._make_groups(slots, cpu_kernel)
        self._remote = RemoteGroup(bundle, remote, shard_servers) if remote and shard_servers else None
        self._groups += [self._remote] if self._remote else []
        owner.callback(self._groups.clear)
        owner.callback(self.streams.close)
        if gpu:
            self._host_columns = [
                torch.tensor(output.host_columns, dtype=torch.int64, device=gpu.device) for output in self._outputs
            ]

    def sequence(self) -> int:
        """The last update that a batch which starts now would see."""
        if self._remote:
            return self._remote.sequence()
        return self._overlay.changes.sequence if self._overlay else self._first_sequence

    @functools.cached_property
    def filled_bags(self) -> FilledBags:
        """For a shard server's replies."""
        columns = [place.columns if place.output == POOLED_OUTPUT else None for place in self.places.values()]
        return FilledBags(columns, self._widths[POOLED_OUTPUT])

    def heights_of(self, request: SparseRequest) -> list[int]:
        """How many rows of each output belong to one request."""
        return [request.samples] + [_unpooled_rows(place, request) for place in self._unpooled]

    def output_bytes(self, request: SparseRequest) -> int:
        if not self._unpooled:
            return 4 * request.samples * self._widths[POOLED_OUTPUT]
        return 4 * sum(map(operator.mul, self.heights_of(request), self._widths))

    def run(
        self, requests: list[SparseRequest], sequence: int | None = None, deadlines: Sequence[float | None] = ()
    ) -> Embedded:
        bags, samples = [r.bags for r in requests], [r.samples for r in requests]
        heights = [sum(samples)] + [sum(b.id_count(place.stream) for b in bags) for place in self._unpooled]
        shapes = [(rows, len(out.host_columns)) for rows, out in zip(heights, self._outputs, strict=True)]
        pinned = [self._gpu.pinned(shape) for shape in shapes] if self._gpu else []
        host = [buffer.numpy() for buffer in pinned] or [np.empty(shape, np.float32) for shape in shapes]
        if sequence is None:
            sequence = self._first_sequence if self._remote else self.sequence()  # The shards' replies tell theirs.
        batch = Batch(bags, samples, tuple(host), sequence, deadlines)

        # The SSD group starts first and ends last, so the others work while its reads are in flight.
        started = [(group, group.input_dist(batch)) for group in self._groups]
        for group, pending in reversed(started):
            group.output_dist(batch, pending)

        outputs: list[Any] = self._merge_on_gpu(pinned, batch) if pinned else host
        if any(request.shared for request in requests):
            self._repeat_shared(outputs, requests)
        return Embedded(outputs, batch.reads, batch.read_seconds, batch.sequence)

    def _lay_out(self, piece: Piece, slots: dict[Storage, list[Slot]], remote: list[RemoteSlot] | None) -> None:
        embedding, table, dim = piece.embedding, piece.table, piece.shards[0].columns
        stream = self.streams.of_embedding[embedding.name]
        weighted = embedding.weighted or embedding.position_weights is not None
        earlier = self.places.get(embedding.name)
        if embedding.pooling == "none" and not earlier:
            self._outputs.append(_Output())
        index = len(self._outputs) - 1 if embedding.pooling == "none" else POOLED_OUTPUT
        output = self._outputs[index]
        first, output.width = output.width, output.width + dim
        columns = slice(earlier.columns.start if earlier else first, output.width)
        self.places[embedding.name] = Place(embedding.feature, stream, index, columns)
        if remote is not None:
            remote.append(RemoteSlot(piece, stream, weighted, index, slice(first, output.width)))
            output.host_columns += range(first, output.width)
            return
        layers = self.placement.layers[table.name][piece.band]
        for group, shards in self.placement.groups_of(table, piece.shards).items():
            column = first if group == "cuda" else len(output.host_columns)
            if group != "cuda":
                output.host_columns += range(first, output.width)
            slots[group].append(
                Slot(stream, embedding.pooling, weighted, table.dtype, dim, index, column, shards, layers)
            )

    def _make_groups(self, slots: dict[Storage, list[Slot]], cpu_kernel: CpuKernel) -> list[DeviceGroup]:
        groups: list[DeviceGroup] = []
        if slots["ssd"]:
            groups.append(SsdGroup(slots["ssd"]))
        if slots["cuda"] and self._gpu:
            groups.append(FbgemmGroup(slots["cuda"], self._gpu.device, parts_stay_on_device=True))
            self.placement.release("cuda")
        if slots["cpu"] and cpu_kernel == "fbgemm":
            groups.append(FbgemmGroup(slots["cpu"], torch.device("cpu"), parts_stay_on_device=False))
            self.placement.release("cpu")
        elif slots["cpu"]:
            groups.append(CpuGroup(slots["cpu"]))
        return groups

    def _merge_on_gpu(self, pinned: list[torch.Tensor], batch: Batch) -> list[torch.Tensor]:
        assert self._gpu
        merged = []
        for output, columns, buffer in zip(self._outputs, self._host_columns, pinned, strict=True):
            matrix = self._gpu.upload(buffer)
            if len(columns) < output.width:
                matrix = matrix.new_zeros(len(matrix), output.width).index_copy_(1, columns, matrix)
            merged.append(matrix)
        for index, columns, part in batch.device_parts:
            merged[index].index_add_(1, columns, part)
        return merged

    def _repeat_shared(self, outputs: list[Any], requests: list[SparseRequest]) -> None:
        """Shared features were looked up once. This gives each sample its copy."""
        pooled = outputs[POOLED_OUTPUT]
        firsts = itertools.accumulate((request.samples for request in requests), initial=0)
        for request, first in zip(requests, firsts, strict=False):
            for place in self.places.values():
                if place.feature in request.shared and place.output == POOLED_OUTPUT:
                    pooled[first + 1 : first + request.samples, place.columns] = pooled[first, place.columns]

        for place in self._unpooled:
            if any(place.feature in request.shared for request in requests):
                counts = [request.bags.id_count(place.stream) for request in requests]
                rows = [
                    np.resize(np.arange(end - count, end), _unpooled_rows(place, request))
                    for request, count, end in zip(requests, counts, itertools.accumulate(counts), strict=True)
                ]
                outputs[place.output] = outputs[place.output][np.concatenate(rows)]


def _unpooled_rows(place: Place, request: SparseRequest) -> int:
    return request.bags.id_count(place.stream) * (request.samples if place.feature in request.shared else 1)
