"""Refuses an update with an item that the model cannot score, as every request that named the item would fail."""

import logging

import numpy as np

from ..bundle.manifest import Manifest
from ..bundle.records import RecordFormat
from ..bundle.warm_up_batch import WarmUpBatch
from ..errors import BundleError, InvalidArgumentError, ResourceExhaustedError, StorageError
from ..protos import coldrow_v1_pb2 as pb
from ..runtime.candidates import Joiner
from ..updates.items import checked_items
from ..wire.inputs import Inputs
from .loaded_model import LoadedModel

log = logging.getLogger(__name__)
_ITEMS_AT_ONCE = 256


def try_items(request: pb.UpdateRequest, model: LoadedModel) -> None:
    """Scores the items for a made-up user. The writer has no dense part, so it can check only the features' ids."""
    manifest = model.manifest
    if model.is_shard or not _computes_ids(manifest) or not (change := checked_items(request, manifest)):
        return
    try:
        if len(change.items.ids) and (batch := WarmUpBatch.of(model.bundle)):
            trial = _Trial(model, batch)
            for _, ids, _, rows in change.record_changes(manifest):
                for first in range(0, len(ids), _ITEMS_AT_ONCE):
                    trial.run(ids, rows.view(np.uint32), np.arange(first, min(len(ids), first + _ITEMS_AT_ONCE)))
    except (BundleError, StorageError) as error:
        log.warning("items are written without a trial", extra={"model": model.name, "error": str(error)})


def _computes_ids(manifest: Manifest) -> bool:
    """Whole numbers in an item's dense inputs may also index a table that has stayed in the dense part."""
    return manifest.catalog is not None and (
        any(feature.computed for feature in manifest.model_features)
        or any(np.dtype(spec.dtype).kind in "iu" for spec in manifest.catalog.inputs)
    )


class _Trial:
    """An item is at fault if it fails in the same way for two users, as an id may also depend on the user's values."""

    def __init__(self, model: LoadedModel, batch: WarmUpBatch) -> None:
        catalog = model.manifest.catalog
        assert catalog and model.dense_spec
        self._model, self._format = model, RecordFormat(model.manifest, catalog)
        self._joiner = joiner = Joiner(self._format, model.dense_spec)
        sample = batch.inputs(model.manifest, 1, without={feature.name for feature in catalog.features})
        given = joiner.of_items | {bags.boundaries for bags in catalog.flat_bags}
        dense = {name: array for name, array in sample.dense.items() if name not in given}
        others = {name: (array + 1).astype(array.dtype) for name, array in dense.items()}
        self._user, self._other = (
            joiner.user_side(Inputs(each, sample.groups, frozenset())) for each in (dense, others)
        )

    def run(self, ids: np.ndarray, records: np.ndarray, chosen: np.ndarray) -> None:
        """Halving finds the item. A lone one is scored twice over, as some models take no batch of one."""
        rows = np.resize(chosen, max(2, len(chosen)))
        if (error := self._error(self._user, records, rows)) is None:
            return
        if len(chosen) > 1:
            for half in np.array_split(chosen, 2):
                self.run(ids, records, half)
        elif isinstance(error, InvalidArgumentError) and str(error) == str(self._error(self._other, records, rows)):
            raise InvalidArgumentError(f"The model cannot take item {ids[chosen[0]]}. {error} Nothing was changed.")

    def _error(self, user: Inputs, records: np.ndarray, rows: np.ndarray) -> Exception | None:
        inputs = self._joiner.inputs(user, self._format.unpack([records], rows))
        try:
            self._model.run([self._model.check("predict", inputs)])
        except (InvalidArgumentError, ResourceExhaustedError) as error:
            return error
        return None
