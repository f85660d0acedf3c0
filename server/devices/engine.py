"""The sparse part of a model: runs a batch through every device group and merges their parts."""

import functools
import itertools
import logging
import operator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _native
from ..bundle.folder import Bundle
from ..bundle.manifest import STORAGES, Storage
from ..bundle.overlay import Overlay
from ..bundle.parts import Piece, pieces_of
from ..bundle.pooling import outdated_tables
from ..kernels.slot import POOLED_OUTPUT, Slot
from ..kernels.store import RowStore
from .batch import LATEST, Batch
from .groups import CpuGroup, DeviceGroup, FbgemmGroup, NativeGroups, SsdGroup
from .placement import CpuKernel, Placement
from .remote import FilledBags, RemoteGroup, RemoteSlot
from .shard_servers import ShardServers
from .streams import Streams
from .transfers import Transfers

log = logging.getLogger(__name__)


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
        self._stored, self.slow_path = _stored_embeddings(bundle)

        slots: dict[Storage, list[Slot]] = {storage: [] for storage in STORAGES}
        remote: list[RemoteSlot] = []
        for piece in pieces_of(bundle.manifest):
            self._add_piece(piece, slots, remote if shard_servers else None)
        self._unpooled = [place for place in self.places.values() if place.output != POOLED_OUTPUT]
        self._columns_of = functools.lru_cache(64)(functools.partial(_pooled_columns, self.places))
        self.cuts_of = functools.lru_cache(64)(functools.partial(_cuts, self.places))
        self._widths = [output.width for output in self._outputs]
        self._groups = self._make_groups(slots, cpu_kernel)
        self.remote = RemoteGroup(bundle, remote, shard_servers) if remote and shard_servers else None
        self._groups += [self.remote] if self.remote else []
        owner.callback(self._groups.clear)
        owner.callback(self.streams.close)
        if gpu:
            self._host_columns = [
                torch.tensor(output.host_columns, dtype=torch.int64, device=gpu.device) for output in self._outputs
            ]

    def sequence(self) -> int:
        """The last update that a batch which starts now would see."""
        if self.remote:
            return self.remote.sequence()
        return self._overlay.changes.sequence if self._overlay else self._first_sequence

    @functools.cached_property
    def filled_bags(self) -> FilledBags:
        """For a shard server's replies."""
        columns = [place.columns if place.output == POOLED_OUTPUT else None for place in self.places.values()]
        return FilledBags(columns, self._widths[POOLED_OUTPUT])

    def heights_of(self, bags: _native.Bags, samples: int, shared: frozenset[str]) -> list[int]:
        """How many rows of each output belong to one request."""
        return [samples] + [bags.id_count(p.stream) * (samples if p.feature in shared else 1) for p in self._unpooled]

    def output_bytes(self, bags: _native.Bags, samples: int, shared: frozenset[str]) -> int:
        if not self._unpooled:
            return 4 * samples * self._widths[POOLED_OUTPUT]
        return 4 * sum(map(operator.mul, self.heights_of(bags, samples, shared), self._widths))

    def run(self, batch: Batch, stays_on_host: bool = False) -> None:
        """Fills in the batch's outputs. With `stays_on_host`, they are only what the host has computed."""
        shapes = [(sum(batch.samples), len(self._outputs[POOLED_OUTPUT].host_columns))]
        for place in self._unpooled:
            rows = 0
            for bags in batch.bags:
                rows += bags.id_count(place.stream)
            shapes.append((rows, len(self._outputs[place.output].host_columns)))
        pinned = [self._gpu.pinned(shape) for shape in shapes] if self._gpu and not stays_on_host else []
        batch.outputs = tuple([b.numpy() for b in pinned] if pinned else [np.empty(s, np.float32) for s in shapes])
        if batch.sequence == LATEST and not self.remote:  # On a front, the shards' replies settle it.
            batch.sequence = self._overlay.changes.sequence if self._overlay else self._first_sequence

        # The SSD group starts first and ends last, so the others work while its reads are in flight.
        started = [(group, group.input_dist(batch)) for group in self._groups]
        for group, pending in reversed(started):
            group.output_dist(batch, pending)

        if pinned:
            batch.outputs = tuple(self._merge_on_gpu(pinned, batch))
        if any(batch.shared):
            self._repeat_shared(batch)

    def _add_piece(self, piece: Piece, slots: dict[Storage, list[Slot]], remote: list[RemoteSlot] | None) -> None:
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
        groups, stored = self.placement.groups_of(table, piece.shards), None
        if embedding.name in self._stored and "cuda" not in groups:  # A GPU's part would be added to the vector.
            stored = (self._stored[embedding.name], first - columns.start)
        for group, shards in groups.items():
            column = first if group == "cuda" else len(output.host_columns)
            if group != "cuda":
                output.host_columns += range(first, output.width)
            slots[group].append(
                Slot(stream, embedding.pooling, weighted, table.dtype, dim, index, column, shards, layers, stored)
            )

    def _make_groups(self, slots: dict[Storage, list[Slot]], cpu_kernel: CpuKernel) -> list[DeviceGroup]:
        if cpu_kernel == "native" and not slots["cuda"] and (slots["ssd"] or slots["cpu"]):
            return [NativeGroups(slots["ssd"], slots["cpu"])]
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

    def repeated(self, place: Place, batch: Batch) -> Any:
        """An unpooled embedding's rows, with a copy of a shared feature's for each sample."""
        if not any(place.feature in shared for shared in batch.shared):
            return batch.outputs[place.output]
        rows, end = [], 0
        for bags, samples, shared in zip(batch.bags, batch.samples, batch.shared, strict=True):
            places = np.arange(end, end := end + bags.id_count(place.stream))
            rows.append(np.tile(places, samples) if place.feature in shared else places)
        return batch.outputs[place.output][np.concatenate(rows)]

    def outputs_of(self, batch: Batch) -> list[Any]:
        """All outputs, as a lookup's caller gets them."""
        return [batch.outputs[POOLED_OUTPUT], *(self.repeated(place, batch) for place in self._unpooled)]

    def _repeat_shared(self, batch: Batch) -> None:
        """Shared features were looked up once. This gives each sample its copy of the pooled ones."""
        pooled, firsts = batch.outputs[POOLED_OUTPUT], itertools.accumulate(batch.samples, initial=0)
        for samples, shared, first in zip(batch.samples, batch.shared, firsts, strict=False):
            for columns in self._columns_of(shared):
                pooled[first + 1 : first + samples, columns] = pooled[first, columns]


def _cuts(places: dict[str, Place], embeddings: tuple[str, ...]) -> list[tuple[str, int, tuple[slice, slice]]]:
    """For each embedding: its name, its output, and the index that cuts it out of that."""
    return [(name, places[name].output, (slice(None), places[name].columns)) for name in embeddings]


def _pooled_columns(places: dict[str, Place], features: frozenset[str]) -> list[slice]:
    """Neighbouring embeddings are joined, as one wide copy is faster than several."""
    spans: list[slice] = []
    for place in places.values():
        if place.feature in features and place.output == POOLED_OUTPUT:
            is_next = spans and spans[-1].stop == place.columns.start
            spans.append(slice(spans.pop().start, place.columns.stop) if is_next else place.columns)
    return spans


def _stored_embeddings(bundle: Bundle) -> tuple[dict[str, int], str]:
    """Numbers the embeddings whose stored vectors hold for these shards. If some do not, it names the slow path."""
    manifest, catalog = bundle.manifest, bundle.manifest.catalog
    if catalog is None or manifest.part:  # A front cannot see which rows have changed, so it asks for every row.
        return {}, "pooled_on_shards" if catalog and catalog.stored else ""
    outdated = outdated_tables(manifest)
    numbers = {spec.embedding: number for number, spec in enumerate(catalog.stored) if spec.table not in outdated}
    if len(numbers) == len(catalog.stored):
        return numbers, ""
    log.warning("the catalog's vectors are of other rows, and are pooled afresh", extra={"model": bundle.name})
    return numbers, "outdated_vectors"
