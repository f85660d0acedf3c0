"""The made-up batch that export has run a bundle on, and that a server warms it up with.

The batch is stored in the metadata of the dense weights' file, so it is copied with them, and an older reader ignores
it. It holds no id and no dense value of the user's example.
"""

import json
import math
from collections.abc import Collection
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from ..errors import ResourceExhaustedError, StorageError
from ..wire.inputs import Inputs, gather_inputs
from .documents import MAX_DOCUMENT_BYTES, RESTORE, Document, Record, open_regular_file
from .folder import Bundle
from .manifest import Count, DenseSpec, Manifest
from .recipe import DenseInputs

MOST_SAMPLES = 64
MOST_IDS = 1 << 20
_MOST_VALUES = 1 << 24
_KEY = "warm_up"


class Bag(Record):
    """A bag that holds one id `length` times."""

    id: Literal[-1, 0, 1]
    length: Count


_EMPTY = Bag(id=-1, length=0)


class WarmUpBatch(Document):
    """A batch that repeats one sample."""

    sizes: Annotated[list[Annotated[int, Field(ge=1, le=MOST_SAMPLES)]], Field(min_length=1, max_length=MOST_SAMPLES)]
    dense_value: Literal[0, 1]
    bags: dict[str, Bag]  # The keys are features. A feature that is not listed has empty bags.

    @classmethod
    def of(cls, bundle: Bundle) -> Self | None:
        if bundle.manifest.dense is None:
            return None
        path = bundle.path / bundle.manifest.dense.weights.file
        # The safetensors library maps the file, which would make a disk error a signal, so the header is read here.
        try:
            with open(open_regular_file(path), "rb") as file:
                header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), MAX_DOCUMENT_BYTES)))
        except (OSError, ValueError) as error:
            raise StorageError(f"The header of {path} cannot be read: {error}. {RESTORE}") from None
        text = (header.get("__metadata__") or {}).get(_KEY)
        return None if text is None else cls.from_bytes(text.encode(), path)

    def metadata(self) -> dict[str, str]:
        return {_KEY: self.to_bytes().decode()}

    def inputs(self, manifest: Manifest, samples: int, without: Collection[str] = ()) -> Inputs:
        """`without` names features to leave out."""
        sparse = {}
        for feature in (feature for feature in manifest.features if not feature.computed):
            bag = self.bags.get(feature.name, _EMPTY)
            ids = np.full(samples * bag.length, bag.id)
            weights = np.ones(len(ids), np.float32) if feature.weighted else None
            sparse[feature.name] = (ids, np.full(samples, bag.length), weights)
        id_counts = {name: len(ids) for name, (ids, *_) in sparse.items()}
        sparse = {name: bags for name, bags in sparse.items() if name not in without}
        return gather_inputs(manifest.dense and self._dense(manifest.dense, samples, id_counts), sparse, None)

    def _dense(self, dense: DenseSpec, samples: int, id_counts: dict[str, int]) -> dict[str, np.ndarray]:
        """With a recipe, each field has its first id throughout, and `dense_value` stands for the fractions."""
        if dense.recipe is None:
            shapes = {spec.name: [samples if size < 0 else size for size in spec.shape] for spec in dense.inputs}
            return {s.name: np.broadcast_to(np.array(self.dense_value, s.dtype), shapes[s.name]) for s in dense.inputs}
        maker = DenseInputs(dense.recipe, {spec.name: (np.dtype(spec.dtype), spec.shape) for spec in dense.inputs})
        shapes = maker.shapes(dense.recipe.sizes(samples, id_counts))
        if sum(math.prod(max(1, size) for size in shape) for shape in shapes.values()) > _MOST_VALUES:
            raise ResourceExhaustedError(f"The warm-up batch would have more than {_MOST_VALUES} values.")
        ids = [np.full(n, f.least_drawn_id) for f, n in zip(maker.fields, maker.id_counts(shapes), strict=True)]
        return maker.make(shapes, ids, lambda shape: np.full(shape, self.dense_value), {})

    @model_validator(mode="after")
    def _is_small(self) -> Self:
        if max(self.sizes) * sum(bag.length for bag in self.bags.values()) > MOST_IDS:
            raise ValueError(f"the warm-up batch has more than {MOST_IDS} ids")
        return self
