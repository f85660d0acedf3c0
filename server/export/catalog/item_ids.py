"""Finds the ids that an item sends to each table on SSD, whose vectors its record then stores."""

import contextlib

import numpy as np

from ...bundle.catalog_spec import CatalogSpec
from ...bundle.manifest import EmbeddingSpec
from ...bundle.records import RecordFormat
from ...errors import ExportError, InvalidArgumentError
from ...models.loaded_model import LoadedModel
from ...runtime.candidates import Joiner
from ...wire.catalog import Column, Items
from ...wire.inputs import Inputs, gather_inputs
from ..capture.samples import Samples

_ITEMS_AT_ONCE = 256
_MOST_USERS = 3
Bags = tuple[np.ndarray, np.ndarray | None, np.ndarray | None]  # Ids, and for a pooled lookup lengths and weights.


class ItemIdFinder:
    """Where the model computes ids, this runs the model as far as its last lookups, with a user of the example.

    Which of those ids are the item's is a guess, and only speed depends on it: a lookup takes a stored vector only for
    the very ids that it was pooled from.
    """

    def __init__(
        self, model: LoadedModel, catalog: CatalogSpec, on_ssd: set[str], example: Samples, first: Items
    ) -> None:
        assert model.dense_spec
        self._model, self._plain = model, RecordFormat(model.manifest, catalog)
        self._joiner = Joiner(self._plain, model.dense_spec)
        self._users = [self._user(example, sample, catalog) for sample in range(min(_MOST_USERS, example.size))]
        self._embeddings = {e.name: e for e in model.manifest.embeddings if e.table in on_ssd}
        self._features = {feature.name for feature in catalog.features}
        self.stored = [
            e.as_stored(None if e.remap or e.position_weights else e.feature)
            for e in self._embeddings.values()
            if e.feature in self._features
        ]
        # For a computed embedding that is unpooled, this marks the item's among a sample's ids.
        self._positions: dict[str, np.ndarray | None] = {}
        if len(first.ids):
            self._find_computed(_part(first, 0))
        self.stored += [self._embeddings[name].as_stored(None) for name in self._positions]

    def of(self, items: Items) -> dict[str, Column]:
        """By embedding, for those whose ids are not a feature's as they are."""
        names = [stored.embedding for stored in self.stored if stored.feature is None]
        parts: dict[str, list[Column]] = {name: [] for name in names}
        for first in range(0, len(items.ids) if names else 0, _ITEMS_AT_ONCE):
            part = _part(items, first)
            bags = self._bags(part, self._users[0])
            for name in names:
                parts[name].append(self._column(self._embeddings[name], bags[name], len(part.ids)))
        return {name: Column.joined(columns) for name, columns in parts.items() if columns}

    def _find_computed(self, items: Items) -> None:
        """An id is taken for the item's if it differs between items, and is the same for every user."""
        count, first, others = len(items.ids), self._bags(items, self._users[0]), []
        for user in self._users[1:]:
            with contextlib.suppress(ExportError):
                others.append(self._bags(items, user))
        for name, (ids, lengths, _) in first.items():
            if self._embeddings[name].feature in self._features or not ids.size:
                continue
            alike = [other[name][0] for other in others]
            if lengths is not None:
                is_users = (
                    len(set(lengths.tolist())) == 1 and (ids.reshape(len(lengths), -1) == ids[: lengths[0]]).all()
                )
                if len(lengths) == count and not is_users and all(np.array_equal(ids, other) for other in alike):
                    self._positions[name] = None
            elif ids.shape[:1] == (count,) and all(other.shape == ids.shape for other in alike):
                is_items = (ids != ids[0]).any(axis=0) & np.all([(ids == other).all(axis=0) for other in alike], axis=0)
                if is_items.any():
                    self._positions[name] = np.asarray(is_items).reshape(-1)

    def _column(self, embedding: EmbeddingSpec, bags: Bags, count: int) -> Column:
        ids, lengths, weights = bags
        if (positions := self._positions.get(embedding.name)) is not None and ids.size == count * len(positions):
            ids = np.sort(ids.reshape(count, -1)[:, positions], axis=1)
            is_new = np.ones(ids.shape, bool)
            is_new[:, 1:] = ids[:, 1:] != ids[:, :-1]
            return Column(ids[is_new], is_new.sum(axis=1))
        if lengths is None or len(lengths) != count:  # These items' ids are not where the first items' were.
            return Column(np.empty(0, np.int64), np.zeros(count, np.int64), None if weights is None else weights[:0])
        return Column(ids, lengths, weights)

    def _bags(self, items: Items, user: Inputs) -> dict[str, Bags]:
        engine, scorer = self._model.engine, self._model.pipeline.scorer
        assert scorer
        try:
            request = self._model.check("predict", self._joiner.inputs(user, self._plain.pack(items)))
            rounds = scorer.computed_ids(request) if scorer.computes_ids else []
            computed = {name: found for each in rounds for name, found in each.items()}
            for feature, found in computed.items():
                limit = engine.streams.id_limit(feature)
                if limit is not None and (bad := (found.ids < -1) | (found.ids >= limit)).any():
                    raise engine.streams.out_of_range_error(engine.streams.index[feature], found.ids[bad][0])
        except InvalidArgumentError as error:
            if len(items.ids) > 1:  # Halving finds the item that is at fault.
                for is_first in (True, False):
                    self._bags(_chosen(items, (np.arange(len(items.ids)) < len(items.ids) // 2) == is_first), user)
            raise ExportError(f"The model cannot take item {items.ids[0]} of the catalog. {error}") from None
        bags: dict[str, Bags] = {}
        for name, embedding in self._embeddings.items():
            if embedding.feature in computed and not (embedding.remap or embedding.position_weights):
                ids, lengths, weights, shape = computed[embedding.feature]
                bags[name] = ids.astype(np.int64).reshape(shape if lengths is None else -1), lengths, weights
            elif embedding.feature in self._features:
                stream = engine.streams.of_embedding[name]
                bags[name] = request.bags.ids(stream), request.bags.lengths(stream), request.bags.weights(stream)
        return bags

    def _user(self, example: Samples, sample: int, catalog: CatalogSpec) -> Inputs:
        one = example.select([sample])
        dense = {name: array for name, array in one.dense.items() if name not in self._joiner.of_items}
        for bags in catalog.flat_bags:
            dense.pop(bags.boundaries, None)
        sparse = {name: bags for name, bags in one.sparse.items() if name not in {f.name for f in catalog.features}}
        return self._joiner.user_side(gather_inputs(dense, sparse, None))


def _part(items: Items, first: int) -> Items:
    ids, columns = items.ids[first : first + _ITEMS_AT_ONCE], {}
    for name, (values, lengths, weights) in items.columns.items():
        start, lengths = int(lengths[:first].sum()), lengths[first : first + len(ids)]
        span = slice(start, start + int(lengths.sum()))
        columns[name] = Column(values[span], lengths, None if weights is None else weights[span])
    return Items(ids, columns)


def _chosen(items: Items, chosen: np.ndarray) -> Items:
    return Items(items.ids[chosen], {name: column.of_items(chosen) for name, column in items.columns.items()})
