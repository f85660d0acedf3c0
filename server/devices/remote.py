"""The `remote` group of a front: tables whose rows are on shard servers."""

import itertools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..bundle.folder import Bundle
from ..bundle.manifest import BUCKETS
from ..bundle.parts import Piece, pieces_of
from ..bundle.virtual import buckets_of
from ..errors import ColdrowError, NotYetError, VersionNotYetError
from ..kernels.slot import POOLED_OUTPUT
from ..protos import links_pb2 as pb
from .batch import LATEST, Batch
from .shard_servers import ShardCalls, ShardLacksVersionError, ShardServers

_ASK_SECONDS = 2
_NO_SHARD = -1


class RemoteSlot(NamedTuple):
    piece: Piece
    stream: int
    weighted: bool
    output: int
    columns: slice


class FilledBags:
    """The bags of a pooled output that have any id, sample by sample. Only those travel from a shard server.

    They move as cells of the greatest width that divides every piece, not float by float.
    """

    def __init__(self, columns: Sequence[slice | None], width: int) -> None:
        """For each piece, its columns in an output of that width, or None if it is unpooled."""
        spans = {piece: span for piece, span in enumerate(columns) if span}
        self._cell = cell = math.gcd(width, *(end for span in spans.values() for end in (span.start, span.stop))) or 1
        cells = [(piece, at) for piece, span in spans.items() for at in range(span.start // cell, span.stop // cell)]
        self._pieces, self._cells = np.array(cells, np.int64).reshape(-1, 2).T
        self._cells_a_sample = width // cell

    def take(self, output: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return output.reshape(-1, self._cell).take(self._places(lengths), axis=0)

    def add(self, output: np.ndarray, lengths: np.ndarray, sums: np.ndarray) -> None:
        output.reshape(-1, self._cell)[self._places(lengths)] += sums.reshape(-1, self._cell)

    def _places(self, lengths: np.ndarray) -> np.ndarray:
        samples, cell_indexes = np.nonzero(lengths[self._pieces].T)
        return samples * self._cells_a_sample + self._cells[cell_indexes]


class _ShardSlots(NamedTuple):
    """What one shard server answers for."""

    slots: np.ndarray
    is_weighted: bool
    pooled: FilledBags
    unpooled: list[int]


class _Pending(NamedTuple):
    calls: ShardCalls
    lengths: np.ndarray  # [slots, samples]
    sent: dict[int, np.ndarray]  # The bag lengths that were sent to each shard.
    holders: np.ndarray  # The shard that holds each id.
    firsts: list[int]  # Where each slot's ids start, and where the last slot's end.


class RemoteGroup:
    def __init__(self, bundle: Bundle, slots: Sequence[RemoteSlot], servers: ShardServers) -> None:
        self._slots, self._servers, self._empty_requests = slots, servers, _empty_requests(bundle)
        self._slots_by_shard = {shard: _slots_of(shard, slots) for shard in self._empty_requests}
        self._virtual = [index for index, slot in enumerate(slots) if slot.piece.table.virtual]
        self._means = [index for index, slot in enumerate(slots) if slot.piece.embedding.pooling == "mean"]
        # All slots' rows, or buckets, lie end to end on one line, so one search finds every id's shard.
        sizes = [BUCKETS if slot.piece.table.virtual else slot.piece.table.rows for slot in slots]
        self._sizes, self._starts = np.array(sizes, np.uint64), np.cumsum([0, *sizes[:-1]])
        shards = [
            (start, shard) for start, slot in zip(self._starts, slots, strict=True) for shard in slot.piece.shards
        ]
        self._bounds = np.array([start + (s.first_bucket if s.index else s.first_row) for start, s in shards[1:]])
        self._holders = np.array([shard.held_by for _, shard in shards], np.int16)
        self._sequence = bundle.manifest.update_sequence

    def sequence(self) -> int:
        """Asks the shards. If one does not answer, it is the last that was seen."""
        try:
            self._sequence = min(reply.sequence for reply in _ask(self._servers, self._empty_requests).values())
        except ColdrowError:
            return self._sequence
        return self._sequence

    def sequence_from(self, least: int) -> int:
        """An update, that one or a later one, that a replica of every shard has."""
        requests = {shard: pb.PoolRequest(min_sequence=least) for shard in self._empty_requests}
        for shard, request in requests.items():
            request.MergeFrom(self._empty_requests[shard])
        return min(reply.sequence for reply in _ask(self._servers, requests).values())

    def input_dist(self, batch: Batch) -> _Pending:
        """Buckets the ids by shard, and starts one call to each."""
        lengths = self._lengths(batch)
        counts = lengths.sum(axis=1)
        firsts = [0, *itertools.accumulate(counts.tolist())]
        ids = np.concatenate([bags.ids(slot.stream) for slot in self._slots for bags in batch.bags])
        places = ids.copy() if self._virtual else ids
        for index in self._virtual:
            span = slice(firsts[index], firsts[index + 1])
            places[span] = buckets_of(ids[span])
        holders = self._holders[self._bounds.searchsorted(places + self._starts.repeat(counts), "right")]
        holders[places.view(np.uint64) >= self._sizes.repeat(counts)] = _NO_SHARD  # And -1.

        weights, requests, sent = self._weights(batch, firsts), {}, {}
        bags = np.arange(lengths.size).repeat(lengths.ravel())
        for shard, shard_slots in self._slots_by_shard.items():
            positions = np.flatnonzero(holders == shard)
            sent[shard] = np.bincount(bags[positions], minlength=lengths.size).reshape(lengths.shape)[shard_slots.slots]
            requests[shard] = request = pb.PoolRequest()
            request.CopyFrom(self._empty_requests[shard])
            request.ids, request.lengths = ids[positions].tobytes(), sent[shard].astype(np.int32).tobytes()
            if batch.sequence != LATEST:
                request.sequence = batch.sequence
            if shard_slots.is_weighted:
                request.weights = weights[positions].tobytes()
        return _Pending(self._servers.start(requests, batch.deadlines), lengths, sent, holders, firsts)

    def output_dist(self, batch: Batch, pending: _Pending) -> None:
        """Adds the shards' sums up, and puts unpooled rows back in the order of their ids."""
        for output in batch.outputs:
            output.fill(0)
        pooled, replies = batch.outputs[POOLED_OUTPUT], self._servers.finish(pending.calls)
        for shard, shard_slots in self._slots_by_shard.items():  # Always in one order, so that the last bits are too.
            first, *others = (np.frombuffer(data, np.float32) for data in replies[shard].outputs)
            shard_slots.pooled.add(pooled, pending.sent[shard], first)
            for index, rows in zip(shard_slots.unpooled, others, strict=True):
                slot, holders = self._slots[index], pending.holders[pending.firsts[index] : pending.firsts[index + 1]]
                width = slot.columns.stop - slot.columns.start
                batch.outputs[slot.output][holders == shard, slot.columns] = rows.reshape(-1, width)
            batch.sequence = self._sequence = replies[shard].sequence
        for index in self._means:
            pooled[:, self._slots[index].columns] *= 1 / pending.lengths[index, :, None].clip(1).astype(np.float32)

    def _lengths(self, batch: Batch) -> np.ndarray:
        """A shared feature has one bag, which fills its request's first row, and an absent one has none."""
        given = [bags.lengths(slot.stream) for slot in self._slots for bags in batch.bags]
        shape, joined = (len(self._slots), sum(batch.samples)), np.concatenate(given)
        if len(joined) == shape[0] * shape[1]:
            return joined.reshape(shape)
        counts, room = np.fromiter(map(len, given), np.int64), np.tile(batch.samples, shape[0])
        gaps = (room - counts).cumsum() - (room - counts)
        lengths = np.zeros(shape, np.int64)
        lengths.ravel()[np.arange(len(joined)) + gaps.repeat(counts)] = joined
        return lengths

    def _weights(self, batch: Batch, firsts: list[int]) -> np.ndarray:
        weights = np.ones(
            firsts[-1] if any(shard_slots.is_weighted for shard_slots in self._slots_by_shard.values()) else 0,
            np.float32,
        )
        for slot, first, end in zip(self._slots, firsts, firsts[1:], strict=False):
            if slot.weighted and first < end:
                given = [bags.weights(slot.stream) for bags in batch.bags]
                weights[first:end] = np.concatenate([part for part in given if part is not None])
        return weights


def require_version(bundle: Bundle, servers: ShardServers) -> None:
    """Returns if a replica of every shard has it. Asking makes one load it."""
    try:
        _ask(servers, _empty_requests(bundle))
    except ColdrowError as error:
        kind = VersionNotYetError if isinstance(error, ShardLacksVersionError) else NotYetError
        raise kind(f"Version {bundle.version} waits for its shards. {error}") from None


def _ask(servers: ShardServers, requests: dict[int, pb.PoolRequest]) -> dict[int, pb.PoolResponse]:
    return servers.start(requests, [time.monotonic() + _ASK_SECONDS]).wait()


def _empty_requests(bundle: Bundle) -> dict[int, pb.PoolRequest]:
    """A request without bags, for each shard that has any piece."""
    part = bundle.manifest.part
    assert part
    used = {shard.held_by for piece in pieces_of(bundle.manifest) for shard in piece.shards}
    return {
        shard: pb.PoolRequest(
            model=bundle.name, version=bundle.version, digest=part.whole, shard=shard, shards=part.count
        )
        for shard in range(part.count)
        if shard in used
    }


def _slots_of(shard: int, slots: Sequence[RemoteSlot]) -> _ShardSlots:
    held = [index for index, slot in enumerate(slots) if any(s.held_by == shard for s in slot.piece.shards)]
    columns = [slots[index].columns if slots[index].output == POOLED_OUTPUT else None for index in held]
    width = max((slot.columns.stop for slot in slots if slot.output == POOLED_OUTPUT), default=0)
    unpooled = [index for index in held if slots[index].output != POOLED_OUTPUT]
    return _ShardSlots(
        np.array(held), any(slots[index].weighted for index in held), FilledBags(columns, width), unpooled
    )
