"""Provides the functions that stand in for the collections in export's copy of a model."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from ...errors import ExportError, listed, quoted
from ..capture.modules import ModelFailure
from ..capture.samples import Jagged, Samples
from .collection import Collection, FeatureUse
from .features import bags_of

Lookup = Callable[[Collection, KeyedJaggedTensor], Any]
_PROBE_BAG_IDS = 2000


class _StandIn(torch.nn.Module):
    def __init__(self, collection: Collection, lookup: Lookup) -> None:
        super().__init__()
        self._look_up = lambda features: lookup(collection, features)
        self._collection = lambda: collection

    def forward(self, features: KeyedJaggedTensor, *_: Any, **__: Any) -> Any:
        return self._look_up(features)

    def __getattr__(self, name: str) -> Any:
        """Models ask their collections for configs. Those are passed through, and weights are not."""
        if name.startswith("__") or "_collection" not in vars(self):
            return super().__getattr__(name)
        collection = self._collection()
        found = getattr(collection.module, name)
        if isinstance(found, torch.nn.Module | torch.Tensor):
            raise ExportError(
                f"The model reaches into {quoted(collection.path + '.' + name)}, but tables are served by lookup "
                "only. Send the ids that it needs as a feature, or keep a small table in a torch.nn.Embedding."
            )
        return found


class StandIns:
    """`by_id` replaces the collections when the model is copied. `lookup` answers for them."""

    def __init__(self, collections: list[Collection]) -> None:
        self.lookup: Lookup
        self.by_id: dict[int, Any] = {}
        for collection in collections:
            # Should anything else refer to a table, the table is not copied for it.
            self.by_id |= {id(tensor): tensor for tensor in collection.module.parameters()}
            self.by_id[id(collection.module)] = _StandIn(collection, lambda called, given: self.lookup(called, given))


def collections_in_use(stand_ins: StandIns, run_model: Callable[[Samples], Any], example: Samples) -> list[Collection]:
    """Runs the model to see which collections it calls, and that they get the request's ids unchanged."""
    called: list[Collection] = []

    def run(samples: Samples) -> None:
        def lookup(collection: Collection, features: KeyedJaggedTensor) -> Any:
            _check_features(collection, features, samples)
            if collection not in called:
                called.append(collection)

            def zeros(use: FeatureUse) -> torch.Tensor:
                return torch.zeros(
                    samples.size if collection.pooled else len(samples.sparse[use.feature].values), use.dim
                )

            return collection.output(features, zeros)

        stand_ins.lookup = lookup
        run_model(samples)

    run(example)
    # Large ids and a long bag bring out a modulo, a clamp or a cut that the example happens to pass.
    probe = example.tiled(2).with_lengths({name: np.array([1, _PROBE_BAG_IDS]) for name in example.sparse})
    with contextlib.suppress(ModelFailure):  # The dense part need not take such a batch.
        run(probe.with_random_ids(dict.fromkeys(example.sparse, 2**31), np.random.default_rng(0)))
    return called


def _check_features(collection: Collection, features: KeyedJaggedTensor, samples: Samples) -> None:
    wanted = list(dict.fromkeys(use.feature for use in collection.uses))
    if missing := [name for name in wanted if name not in samples.sparse]:
        raise ExportError(f"{collection.title} reads the feature(s) {listed(missing)}, which example_inputs lacks.")
    given = features.to_dict()
    for name in wanted:
        sent = samples.sparse[name]
        if name not in given or not _same(bags_of(given[name]), sent, collection.weighted):
            raise ExportError(
                f"{collection.title} does not get feature {quoted(name)} as the request sends it: the model "
                "computes ids, lengths or weights before the lookup. The server looks rows up first, so "
                "do that step in the client and export the model without it. Position weights and managed "
                "collisions are served when they are in TorchRec's collections for them."
            )
        if collection.weighted and sent.weights is None:
            raise ExportError(f"{collection.title} is weighted, but {quoted(name)} in example_inputs has no weights.")


def _same(first: Jagged, second: Jagged, with_weights: bool) -> bool:
    parts: Any = zip(first, second[: 3 if with_weights else 2], strict=False)
    return all(np.array_equal(one, other) for one, other in parts)
