"""Turns managed-collision modules and pruning into arrays that a server can remap ids with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule, TrainInputMapper
from torchrec.modules.mc_modules import MCHManagedCollisionModule
from torchrec.sparse.jagged_tensor import JaggedTensor

from ...bundle.manifest import RemapSpec
from ...errors import ExportError, quoted
from . import internals
from .collection import Collection, runs_only_torchrec
from .weights import Weights

_MAX_ID = 2**63 - 1


@dataclass(frozen=True)
class IdMap:
    spec: RemapSpec
    parts: dict[str, np.ndarray]
    # `reference` does the same mapping with TorchRec's code, where there is any, so that the bundle can be checked.
    reference: Callable[[np.ndarray], np.ndarray]


def id_map(collection: Collection, table: str, key: str, rows: int, given: Any, weights: Weights) -> IdMap | None:
    """`given` is the user's index remapping. Only the leader of several ranks gets a managed-collision map."""
    given = _kernel_remapping(collection, table) if given is None else given
    if collection.collisions is None:
        return None if given is None else _pruned(key, rows, given)
    if given is not None:
        raise ExportError(f"Table {quoted(table)} has both managed collisions and an index remapping. Drop one.")

    module = internals.collision_module(collection.collisions, table)

    def state(name: str) -> torch.Tensor | None:
        tensor = weights.tensor(collection, module, name)
        return None if tensor is None else tensor.flatten()

    what = f"{collection.title} remaps table {quoted(table)}"
    if not (
        runs_only_torchrec(module) and isinstance(module, MCHManagedCollisionModule | HashZchManagedCollisionModule)
    ):
        raise ExportError(
            f"{what} with a {type(module).__name__}, whose code a server cannot run. Use MCHManagedCollisionModule "
            "or HashZchManagedCollisionModule, or remap ids in the client and export the collection inside."
        )
    if isinstance(module, MCHManagedCollisionModule):
        ids, slots = map(state, internals.mch_buffer_names(module))
        return None if ids is None or slots is None else _mch(key, ids, slots)
    settings = internals.hash_zch_settings(module)
    poolings = {use.pooling for use in collection.uses if use.table == table}
    if settings.disable_fallback and (settings.no_bag or poolings != {"sum"}):
        raise ExportError(
            f"{what} with disable_fallback, which drops unknown ids from their bags. That is served for SUM "
            "pooling only. Build the module with disable_fallback=False for export."
        )
    identities = state(settings.identities_buffer)
    return None if identities is None else _hash_zch(key, module, settings, identities)


def owners_of(module: Any, rows: torch.Tensor, first_row: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the id to which a training module now gives each of these rows, and whether it gives it to any.

    The rows are sorted, and are numbered as in the whole table. The module has those from `first_row` on.
    """
    if isinstance(module, MCHManagedCollisionModule):
        raw_ids, slots = (getattr(module, name) for name in internals.mch_buffer_names(module))
        places = torch.isin(slots, rows).nonzero()[:, 0]
        owners = raw_ids[places[slots[places].argsort()]]
        return owners, owners != _MAX_ID
    settings = internals.hash_zch_settings(module)
    stored = getattr(module, settings.identities_buffer).detach().flatten()[rows - first_row]
    owners = _undivided(stored.cpu().numpy().astype(np.int64), rows.cpu().numpy(), settings)
    return torch.from_numpy(owners).to(rows.device), stored != -1


def _undivided(stored: np.ndarray, rows: np.ndarray, settings: internals.HashZchSettings) -> np.ndarray:
    """Returns the ids of requests. Hash ZCH may store each without the part that its row's bucket tells."""
    if not settings.divides_ids:
        return stored
    buckets = len(settings.output_segments) - 1
    bucket_ids = -(-settings.input_hash_size // buckets)
    bucket = np.searchsorted(settings.output_segments, rows, "right") - 1
    return np.where(stored < 0, -1, stored + bucket * bucket_ids) if bucket_ids else stored * buckets + bucket


def _kernel_remapping(collection: Collection, table: str) -> torch.Tensor | None:
    """Returns the remapping that was set on a quantized collection's FBGEMM kernel, if any."""
    for kernel in internals.kernels(collection.module) if collection.quantized and not collection.sharded else ():
        names = [spec[0] for spec in kernel.embedding_specs]
        if table not in names:
            continue
        if kernel.index_remapping_hash_table_cpu is not None or kernel.index_remapping_hash_table.numel():
            raise ExportError(
                f"{collection.title} keeps the pruning of table {quoted(table)} in a hash table, which cannot be "
                "read back. Pass the array that it was made from as index_remapping=."
            )
        if kernel.index_remappings_array.numel():
            start, end = kernel.index_remappings_array_offsets[names.index(table) :][:2].tolist()
            return kernel.index_remappings_array[start:end] if end > start else None
    return None


def _pruned(key: str, rows: int, given: Any) -> IdMap:
    array = given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
    if array.ndim != 1 or array.dtype.kind not in "iu" or not array.size or array.min() < -1 or array.max() >= rows:
        raise ExportError(
            f"The index remapping of table {quoted(key)} must be a flat array of integers: for each id its row, "
            f"from 0 to {rows - 1}, or -1 if it was pruned."
        )
    array = array.astype(np.int32 if rows < 2**31 else np.int64)
    return IdMap(RemapSpec(kind="direct", key=key), {"rows": array}, lambda ids: np.where(ids < 0, -1, array[ids]))


def _mch(key: str, raw_ids: torch.Tensor, slots: torch.Tensor) -> IdMap:
    # Each rank has sorted its own part. TorchRec sorts the whole too, when it loads them into one module.
    raw_ids, order = raw_ids.sort(stable=True)
    slots, last_row = slots[order], len(slots) - 1

    def reference(ids: np.ndarray) -> np.ndarray:
        bag = JaggedTensor(torch.tensor(ids, dtype=torch.int64), lengths=torch.tensor([len(ids)]))
        return internals.mch_remap({key: bag}, raw_ids, slots, last_row)[key].values().numpy()

    # Free slots hold the largest id. The first free slot is kept, because a lookup of that id finds it.
    used = int(torch.searchsorted(raw_ids, _MAX_ID)) + 1
    parts = {"ids": raw_ids[:used].numpy(), "rows": slots[:used].numpy()}
    return IdMap(RemapSpec(kind="sorted", key=key, default_row=last_row), parts, reference)


def _hash_zch(key: str, module: Any, settings: internals.HashZchSettings, identities: torch.Tensor) -> IdMap:
    """Probes for every stored id now, so that a server needs only a search and the hash for unknown ids."""
    edges = torch.tensor(settings.output_segments)
    starts, sizes, buckets = edges[:-1], edges.diff(), len(edges) - 1
    divides, reserved = settings.divides_ids, -1
    bucket_ids = -(-settings.input_hash_size // buckets)
    if settings.opt_in_prob != -1:
        reserved = module.get_reserved_slots_per_bucket()
    mapper = TrainInputMapper(settings.input_hash_size, buckets, sizes, starts, divides)

    def reference(ids: np.ndarray) -> np.ndarray:
        valid = (ids >= 0) | (bucket_ids == 0)
        values, bucket_sizes, bucket_starts = mapper(torch.tensor(np.where(valid, ids, 0), dtype=torch.int64))
        found, _ = torch.ops.fbgemm.zero_collision_hash(
            input=values,
            identities=identities[:, None],
            max_probe=settings.max_probe,
            circular_probe=True,
            readonly=True,
            local_sizes=bucket_sizes,
            offsets=bucket_starts,
            disable_fallback=settings.disable_fallback,
            opt_in_prob=settings.opt_in_prob,
            num_reserved_slots=reserved,
        )
        return np.where(valid, found.numpy(), -1)

    # An empty slot holds -1, and a lookup of the id -1 finds such a slot, so -1 counts as a stored id.
    ids = np.unique(_undivided(identities.numpy(), np.arange(len(identities)), settings))
    parts = {"ids": ids, "rows": reference(ids)}
    if settings.disable_fallback:
        return IdMap(RemapSpec(kind="sorted", key=key), parts, reference)
    parts["starts"] = (starts if reserved < 0 else edges[1:] - reserved).numpy()
    parts["sizes"] = (sizes if reserved < 0 else torch.full_like(sizes, reserved)).numpy()
    return IdMap(RemapSpec(kind="hashed", key=key, bucket_ids=bucket_ids, divides=divides), parts, reference)
