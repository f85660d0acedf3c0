"""From the ids of a request to the rows of a table, for tables where the two differ."""

import hashlib
from functools import cached_property
from typing import Protocol

import numpy as np

from ..errors import BundleError, quoted
from .documents import RESTORE
from .manifest import Manifest, RemapSpec

COMPUTED_IDS = "computed"


class Remap(Protocol):
    id_limit: int | None  # None when every 64-bit id is valid.

    def rows_of(self, ids: np.ndarray) -> np.ndarray: ...

    def exclusive_rows_of(self, ids: np.ndarray) -> np.ndarray:
        """Like `rows_of`, but with -1 for an id that the map lacks, or whose row it gives to another id too."""


class DirectRemap:
    def __init__(self, rows: np.ndarray) -> None:
        self._rows = rows
        self.id_limit: int | None = len(rows)

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        known = (ids >= 0) & (ids < len(self._rows))
        return np.where(known, self._rows.take(ids, mode="clip"), np.int64(-1))

    def exclusive_rows_of(self, ids: np.ndarray) -> np.ndarray:
        rows = self.rows_of(ids)
        return np.where(np.isin(rows, self._shared_rows), -1, rows)

    @cached_property
    def _shared_rows(self) -> np.ndarray:
        return _repeated(self._rows)


class SortedRemap:
    id_limit: int | None = None

    def __init__(self, ids: np.ndarray, rows: np.ndarray, default_row: int) -> None:
        self._ids, self._rows, self._default_row = ids, rows, np.int64(default_row)

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self._ids, ids)
        known = self._ids.take(places, mode="clip") == ids
        return np.where(known, self._rows.take(places, mode="clip"), self._default_row)

    def exclusive_rows_of(self, ids: np.ndarray) -> np.ndarray:
        rows = self.rows_of(ids)
        return np.where((rows == self._default_row) | np.isin(rows, self._shared_rows), -1, rows)

    @cached_property
    def _shared_rows(self) -> np.ndarray:
        # Hash ZCH lists the id -1, its mark of an empty slot, with whichever row a lookup of -1 falls back to.
        return _repeated(self._rows[self._ids != -1])


class HashedRemap:
    """TorchRec's hash ZCH: an id that training gave no slot shares one, chosen by its hash."""

    def __init__(self, spec: RemapSpec, known: SortedRemap, starts: np.ndarray, sizes: np.ndarray) -> None:
        self._spec, self._known = spec, known
        self._starts, self._sizes = starts, sizes.astype(np.uint64)
        self.id_limit: int | None = min(spec.bucket_ids * len(sizes), 2**63 - 1) or None

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        rows = self._known.rows_of(ids)
        unknown = rows < 0
        if self.id_limit:
            unknown &= (ids >= 0) & (ids < self.id_limit)
        if not unknown.any():
            return rows
        others = ids[unknown].astype(np.int64)
        if self._spec.bucket_ids:
            buckets, within = np.divmod(others, self._spec.bucket_ids)
        else:
            within, buckets = np.divmod(others, len(self._sizes))
        hashes = _murmur3((within if self._spec.divides else others).view(np.uint64))
        rows[unknown] = self._starts[buckets] + (hashes % self._sizes[buckets]).astype(np.int64)
        return rows

    def exclusive_rows_of(self, ids: np.ndarray) -> np.ndarray:
        return np.where(ids == -1, -1, self._known.exclusive_rows_of(ids))


def _repeated(rows: np.ndarray) -> np.ndarray:
    rows = np.sort(rows[rows >= 0])
    return np.unique(rows[1:][rows[1:] == rows[:-1]])


def _murmur3(words: np.ndarray) -> np.ndarray:
    """MurmurHash3 (x64, 128 bits, seed 0) of each word followed by a zero word, with its two halves xored."""

    def rotated(bits: np.ndarray, by: int) -> np.ndarray:
        return bits << by | bits >> (64 - by)

    def avalanche(bits: np.ndarray) -> np.ndarray:
        for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
            bits = (bits ^ bits >> 33) * factor
        return bits ^ bits >> 33

    low = rotated(rotated(words * 0x87C37B91114253D5, 31) * 0x4CF5AD432745937F, 27) * 5 + 0x52DCE729
    high = (low * 5 + 0x38495AB5) ^ 16
    low = (low ^ 16) + high
    low, high = avalanche(low), avalanche(low + high)
    return (low + high) ^ (low + 2 * high)


def flat_array(tensors: dict[str, np.ndarray], key: str, kind: str) -> np.ndarray:
    array = tensors.get(key)
    if array is None or array.ndim != 1 or array.dtype.kind != kind or not len(array):
        raise BundleError(f"The bundle's tensors file lacks {quoted(key)}, or has it in another form. {RESTORE}")
    return array


def make_remap(spec: RemapSpec, tensors: dict[str, np.ndarray]) -> Remap:
    def part(name: str, like: np.ndarray | None = None, least: int | None = None) -> np.ndarray:
        array = flat_array(tensors, f"{spec.key}.{name}", "i")
        if (like is not None and len(array) != len(like)) or (least and array.min() < least):
            raise BundleError(f"The arrays of the remapping {quoted(spec.key)} do not fit together. {RESTORE}")
        return array

    if spec.kind == "direct":
        return DirectRemap(part("rows"))
    ids = part("ids")
    known = SortedRemap(ids, part("rows", ids), spec.default_row)
    if spec.kind == "sorted":
        return known
    starts = part("starts")
    return HashedRemap(spec, known, starts, part("sizes", starts, 1))


def id_map_names(manifest: Manifest) -> dict[str, str]:
    """Versions with the same name for a table give its ids the same rows. A table whose ids are its rows has none."""
    if manifest.part and manifest.part.shard is not None:
        return manifest.part.id_maps
    computed, names = {feature.name for feature in manifest.features if feature.computed}, {}
    for embedding in manifest.embeddings:
        if embedding.feature in computed:
            names[embedding.table] = COMPUTED_IDS
        elif embedding.remap and manifest.tensors:
            described = embedding.remap.model_dump_json() + manifest.tensors.model_dump_json()
            names.setdefault(embedding.table, hashlib.sha256(described.encode()).hexdigest()[:16])
    return names
