"""The made-up batch that export has run a bundle on, and that a server warms it up with.

The batch is stored in the metadata of the dense weights' file, so it is copied with them, and an older reader ignores
it. It holds no id and no dense value of the user's example.
"""

import json
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from ..errors import StorageError
from ..wire.inputs import Inputs, gather_inputs
from .documents import MAX_DOCUMENT_BYTES, RESTORE, Document, Record, open_regular_file
from .folder import Bundle
from .manifest import Count, Manifest

MOST_SAMPLES = 64
MOST_IDS = 1 << 20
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
    free_size: ClassVar[int] = 2  # Each free size of the inputs, such as a padded length, has this value.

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

    def inputs(self, manifest: Manifest, samples: int) -> Inputs:
        dense = {
            spec.name: np.broadcast_to(
                np.array(self.dense_value, spec.dtype),
                [size if size >= 0 else samples if size == -1 else self.free_size for size in spec.shape],
            )
            for spec in (manifest.dense.inputs if manifest.dense else ())
        }
        sparse = {}
        for feature in (feature for feature in manifest.features if not feature.computed):
            bag = self.bags.get(feature.name, _EMPTY)
            ids = np.full(samples * bag.length, bag.id)
            weights = np.ones(len(ids), np.float32) if feature.weighted else None
            sparse[feature.name] = (ids, np.full(samples, bag.length), weights)
        return gather_inputs(dense, sparse, None)

    @model_validator(mode="after")
    def _is_small(self) -> Self:
        if max(self.sizes) * sum(bag.length for bag in self.bags.values()) > MOST_IDS:
            raise ValueError(f"the warm-up batch has more than {MOST_IDS} ids")
        return self
