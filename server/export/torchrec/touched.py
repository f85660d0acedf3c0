"""Follows a TorchRec model while it trains, to tell which rows may have changed."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ...errors import ExportError, quoted
from ..capture.modules import unwrapped
from ..plain.touched import Touched
from ..sources.sharded_tensor import TensorShard
from . import internals
from .collection import Collection, find_collections, table_names, training_group
from .id_maps import owners_of
from .key_value import KeyValueShard
from .weights import local_shards, weights_of


class TouchedRows:
    """A row counts as changed once a forward pass with gradients has looked it up. Each rank sees only its shards.

    A sharded collection reports through the hook that TorchRec's ModelDeltaTracker uses. That tracker is not used here,
    because it follows only one table of a feature, and no unsharded model. A tracker that is already attached keeps
    working.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._group = training_group(model)
        self.rank = self._group.rank() if self._group else 0
        self._collections = find_collections(unwrapped(model))
        self.module_types = tuple({type(collection.module) for collection in self._collections})
        self.names = table_names(self._collections)
        self._seen: defaultdict[tuple[Collection, str], list[torch.Tensor]] = defaultdict(list)
        self._undo: list[Any] = []
        for collection in self._collections:
            _check(collection)
        # The shards are views of the weights, which training changes in place.
        self._shards = {key: _shards_of(*key) for key in self.names}
        for collection in self._collections:
            self._watch(collection)

    def rows(self) -> Iterator[Touched]:
        """Yields the current values of the rows looked up since `forget`. Every rank must make this call."""
        for (collection, table), name in self.names.items():
            shards = self._shards[collection, table]
            looked_up = self._seen[collection, table]
            if _is_replicated(collection, table):
                by_rank: list[Any] = [None] * self._group.size()
                dist.all_gather_object(by_rank, [ids.cpu() for ids in looked_up], self._group)
                looked_up = [] if self.rank else [ids for of_rank in by_rank for ids in of_rank]
            if not (looked_up and shards):
                continue
            # Lookups on a rank count from its shard's first row.
            ids, counts = torch.cat(looked_up).to(shards[0].data.device).unique(return_counts=True)
            known = (ids >= 0) & (ids < len(shards[0].data))
            ids, counts = ids[known].long(), counts[known]
            with torch.no_grad():
                rows = torch.cat([shard.data[ids] for shard in sorted(shards, key=lambda t: t.offsets)], dim=1)
            ids = ids + (first_row := shards[0].offsets[0])
            if collection.collisions is None:
                yield Touched(name, ids, rows, counts)
                continue
            # Training moves ids between rows, and the served version's id map stays as it was exported. So a row goes
            # by its id. One without an id, such as the row of all unknown ids, keeps its number.
            owners, is_owned = owners_of(internals.collision_module(collection.collisions, table), ids, first_row)
            yield Touched(name, owners[is_owned], rows[is_owned], counts[is_owned], by_id=True)
            yield Touched(name, ids[~is_owned], rows[~is_owned], counts[~is_owned])

    def forget(self) -> None:
        self._seen.clear()

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _watch(self, collection: Collection) -> None:
        module = collection.inner

        def note(features: Any) -> None:
            if torch.is_grad_enabled():
                given = features.to_dict()
                for use in collection.uses:
                    if use.feature in given:
                        self._seen[collection, use.table].append(given[use.feature].values().detach().clone())

        if not collection.sharded:
            # The hooks go on the tables, because export refuses a collection that has hooks.
            for table, bag in (module.embedding_bags if collection.pooled else module.embeddings).items():
                self._undo.append(
                    bag.register_forward_pre_hook(self._noter(collection, table), with_kwargs=True).remove
                )
            return
        if collection.collisions is not None:  # Its wrapper goes round the step that calls the hook below.
            for lookup in internals.lookups(module):
                self._undo.append(lookup.register_forward_pre_hook(lambda _, arguments: note(arguments[0])).remove)
            return
        earlier = module.post_lookup_tracker_fn

        def after_lookup(features: Any, *others: Any) -> None:
            note(features)
            if earlier:
                earlier(features, *others)

        module.post_lookup_tracker_fn = after_lookup
        self._undo.append(lambda: setattr(module, "post_lookup_tracker_fn", earlier))

    def _noter(self, collection: Collection, table: str) -> Any:
        def note(module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            if torch.is_grad_enabled():
                self._seen[collection, table].append((arguments or (keywords["input"],))[0].detach().clone())

        return note


def _shards_of(collection: Collection, table: str) -> list[TensorShard]:
    if collection.sharded and collection.configs[table].use_virtual_table:
        shard = KeyValueShard.of(collection, table)
        return [TensorShard((shard.first_id, 0), shard)] if shard else []
    return [shard for shard in local_shards(weights_of(collection, table)) if len(shard.data)]


def _is_replicated(collection: Collection, table: str) -> bool:
    return collection.sharded and collection.inner.module_sharding_plan[table].sharding_spec is None


def _check(collection: Collection) -> None:
    by_hand = "Hand its rows to the streamer's `send` instead."
    if collection.quantized:
        raise ExportError(f"{collection.title} is quantized, so it does not train. {by_hand}")
    for table, config in collection.configs.items():
        if config.use_virtual_table and collection.sharded and collection.processors is not None:
            raise ExportError(f"Table {quoted(table)} is virtual, and its lookups are weighted by position. {by_hand}")
        if collection.sharded and not _is_replicated(collection, table):
            shards = collection.inner.module_sharding_plan[table].sharding_spec.shards
            holders = {(shard.shard_offsets[0], shard.placement.rank()) for shard in shards if shard.shard_sizes[0]}
            if not len(holders) == len(dict(holders)) == len({rank for _, rank in holders}):
                raise ExportError(
                    f"The rows of table {quoted(table)} are cut between ranks, and an update needs whole ones. "
                    "Shard it table-wise or row-wise."
                )
