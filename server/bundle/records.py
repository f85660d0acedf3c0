"""A catalog's records: from items to raw rows, and back. docs/format.md has the bytes."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .. import _native
from ..errors import BundleError, InvalidArgumentError
from ..sizes import format_size
from ..wire.catalog import Column, Items
from .catalog_spec import CatalogSpec
from .documents import RESTORE
from .encoding import MAX_DIM
from .manifest import Manifest, Pooling, TableSpec

# A record's state. An id without a record reads as zeros.
ABSENT, UNPOOLED, POOLED = 0, 1, 2
# The kinds of rule for a section's length, which kernels/native/records.h defines.
_ANY, _FIXED, _PAIRED, _ID_VECTORS, _BAG_VECTOR = range(5)
_NO_VALUES = np.empty(0, np.uint32)


class Stored(NamedTuple):
    """An embedding whose vectors the records hold, and the sections that have its bags and its vectors."""

    pooling: Pooling
    table: TableSpec
    ids: int
    weights: int | None
    vectors: int

    @property
    def is_pooled(self) -> bool:
        return self.pooling != "none"


class Sections:
    """Some records, taken apart. A section has each record's values of one kind, end to end."""

    def __init__(self, types: list[np.dtype], states: np.ndarray, words: np.ndarray, flat: np.ndarray) -> None:
        """`words` is `[sections, records]`."""
        self._types, self.states, self.words, self.flat = types, states, words, flat
        self._starts = [0, *itertools.accumulate(words.sum(axis=1).tolist())]

    def values(self, first: int, end: int | None = None) -> np.ndarray:
        """The values of one section, or of several of one type. Only 4-byte values are a view."""
        words = self.flat[self._starts[first] : self._starts[first + 1 if end is None else end]]
        return (words if self._types[first].itemsize == 4 else words.copy()).view(self._types[first])

    def lengths(self, first: int, end: int | None = None) -> np.ndarray:
        words = self.words[first : first + 1 if end is None else end].reshape(-1)
        return words if self._types[first].itemsize == 4 else words >> 1

    def joined(self, chosen: np.ndarray, width: int) -> np.ndarray:
        return _native.join_records(self.states, self.words, self.flat, chosen, width).view(np.uint8)


class RecordFormat:
    """Features that have the same type of id and agree in having weights are neighbours, so they unpack together."""

    def __init__(self, manifest: Manifest, catalog: CatalogSpec) -> None:
        self.catalog = catalog
        self._types: list[np.dtype] = []
        self.section: dict[Hashable, int] = {}

        def kind(name: str) -> tuple[bool, bool]:
            feature = next(feature for feature in catalog.features if feature.name == name)
            return feature.id_limit is None or feature.id_limit >= 2**31, feature.weighted

        # Each group is its features, the section of the first one's ids, and that of its weights.
        self.groups: list[tuple[tuple[str, ...], int, int | None]] = []
        for (is_wide, weighted), members in itertools.groupby(
            sorted((f.name for f in catalog.features), key=kind), kind
        ):
            names = tuple(members)
            ids = [self._add(("values", name), np.int64 if is_wide else np.int32) for name in names]
            weights = [self._add(("weights", name), np.float32) for name in names] if weighted else [None]
            self.groups.append((names, ids[0], weights[0]))
        for given in catalog.inputs:
            dtype = np.dtype(given.dtype)
            self._add(("values", given.name), dtype if dtype.itemsize >= 4 else "f4" if dtype.kind == "f" else "i4")

        self._first_stored_section = len(self._types)
        tables, self.stored = {table.name: table for table in manifest.tables}, []
        for spec in catalog.stored:
            name, weighted = spec.feature or (spec.embedding,), spec.weighted
            if spec.feature is None:
                self._add(("values", name), np.int64)
            if spec.feature is None and weighted:
                self._add(("weights", name), np.float32)
            bags = self.section["values", name], self.section["weights", name] if weighted else None
            vectors = self._add(("vectors", spec.embedding), np.float32)
            self.stored.append(Stored(spec.pooling, tables[spec.table], *bags, vectors))
        self._header_words = (len(self._types) + 2) // 2
        self._rules = self._length_rules()

    def pack(self, items: Items, table_ids: Mapping[str, Column] = {}) -> Sections:
        """Takes conformed items, and by embedding the bags that reach its table, if they are not a feature's.

        The records have room for their vectors, unless that would make them too large, and are not pooled yet.
        """
        words, parts = self._without_vectors(items, table_ids)
        for stored in self.stored:
            parts[stored.vectors] = np.zeros(words[stored.vectors].sum(), np.uint32)
        return Sections(self._types, np.full(len(items.ids), UNPOOLED), words, np.concatenate(parts))

    def stored_bytes(self, items: Items, widths: Sequence[int]) -> int:
        """What the items' records would take in the catalog's tables. It refuses what `pack` refuses."""
        words, _ = self._without_vectors(items, {})
        return 4 * int(np.take(widths, np.searchsorted(widths, self.sizes(words))).sum())

    def _without_vectors(self, items: Items, table_ids: Mapping[str, Column]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Returns the lengths of all sections, and the words of those that are not vectors."""
        words, parts = np.zeros((len(self._types), len(items.ids)), np.int64), [_NO_VALUES] * len(self._types)
        for name, column in (*items.columns.items(), *(((name,), bags) for name, bags in table_ids.items())):
            for kind, values in (("values", column.values), ("weights", column.weights)):
                if values is not None and (section := self.section.get((kind, name))) is not None:
                    parts[section] = np.ascontiguousarray(values, self._types[section]).view(np.uint32)
                    words[section] = column.lengths * (self._types[section].itemsize // 4)
        for stored in self.stored:
            ids = words[stored.ids] // (self._types[stored.ids].itemsize // 4)
            words[stored.vectors] = stored.table.dim * (ids > 0 if stored.is_pooled else ids)

        if (is_large := self.sizes(words) > MAX_DIM).any():
            for section in range(self._first_stored_section, len(parts)):
                if len(parts[section]):
                    parts[section] = parts[section][(~is_large).repeat(words[section])]
                words[section, is_large] = 0
            if (sizes := self.sizes(words)).max() > MAX_DIM:
                raise InvalidArgumentError(
                    f"Item {items.ids[sizes.argmax()]} takes {format_size(4 * int(sizes.max()))}, and the limit is "
                    f"{format_size(4 * MAX_DIM)}. Cut its longest bags."
                )
        return words, parts

    def sizes(self, words: np.ndarray) -> np.ndarray:
        """Each record's size in words."""
        return self._header_words + words.sum(axis=0)

    def by_width(self, sections: Sections, widths: Sequence[int]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each of the catalog's tables, which records belong in it, and their rows."""
        numbers = np.searchsorted(widths, self.sizes(sections.words))
        return [(numbers == number, sections.joined(numbers == number, width)) for number, width in enumerate(widths)]

    def unpack(self, matrices: list[np.ndarray], rows: np.ndarray) -> Sections:
        """`rows` picks among the rows of the uint32 `matrices`, which are numbered through."""
        try:
            return Sections(self._types, *_native.split_records(matrices, rows, self._rules))
        except ValueError as error:
            raise BundleError(f"The catalog is not valid: {error}. {RESTORE}") from None

    def _length_rules(self) -> np.ndarray:
        """For each section: its kind of rule, a number of words, and the section that its length depends on."""
        section, words = self.section, [dtype.itemsize // 4 for dtype in self._types]
        rules = [(_ANY, size, 0) for size in words]
        names = [*(f.name for f in self.catalog.features), *((s.embedding,) for s in self.catalog.stored)]
        pairs = [(("weights", name), ("values", name)) for name in names]
        first_values: dict[str, str] = {}  # Flat bags with the same boundaries have the same lengths.
        for bags in (bags for bags in self.catalog.flat_bags if ("values", bags.values) in section):
            first = first_values.setdefault(bags.boundaries, bags.values)
            pairs += [(("values", name), ("values", first)) for name in (bags.values, bags.weights) if name]
        for own, source in pairs:
            if own in section and own != source:
                rules[section[own]] = _PAIRED, words[section[own]], section[source]
        for spec in self.catalog.inputs:
            if spec.shape is not None:
                number = section["values", spec.name]
                rules[number] = _FIXED, min(MAX_DIM, words[number] * math.prod(spec.shape)), 0
        for stored in self.stored:
            rules[stored.vectors] = _BAG_VECTOR if stored.is_pooled else _ID_VECTORS, stored.table.dim, stored.ids
        return np.array(rules, np.uint32).reshape(-1, 3)

    def _add(self, key: Hashable, dtype: object) -> int:
        self.section[key] = len(self._types)
        self._types.append(np.dtype(dtype))  # type: ignore[call-overload]
        return self.section[key]
