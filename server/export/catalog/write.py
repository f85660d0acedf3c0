"""Writes a catalog's records, in memory that does not grow with their number."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ...bundle.catalog_spec import CatalogSpec
from ...bundle.encoding import MAX_DIM
from ...bundle.folder import Bundle
from ...bundle.items import conformed
from ...bundle.manifest import BUCKETS, FeatureSpec, Manifest, ShardSpec, TableSpec, record_embedding
from ...bundle.pooling import as_pooled
from ...bundle.records import RecordFormat, Sections
from ...bundle.virtual import TAIL, VirtualWriter, records_of
from ...errors import ExportError, InvalidArgumentError, listed
from ...graph.stored import Graph
from ...kernels.record_pooling import RecordPooler
from ...kernels.store import RowStore
from ...models.loaded_model import Host, LoadedModel
from ...reports.progress import byte_progress
from ...wire.catalog import CATALOG_TABLE, Catalog, Items
from ..capture.samples import Samples
from ..verify.check import read_from_disk
from ..write.hash_order import SORTED_BYTES, HashOrder
from ..write.staging import Staging
from .describe import Description
from .item_ids import ItemIdFinder

_SAMPLED_BYTES = 32 << 20  # The first items settle the tables' widths.
_FITTING_SHARE = 0.95  # Of those items, this many fit the narrowest table.
_WIDER = 4  # Each further table is this many times as wide.
_SHARD_BYTES = 1 << 30
_POOLED_AT_ONCE_BYTES = 4 << 20
_RESIDENT_BYTES, _CACHE_BYTES = 1 << 30, 128 << 20  # For the rows that the stored vectors are pooled from.


def with_catalog(staging: Staging, draft: Bundle, catalog: Catalog, example: Samples) -> Manifest:
    if taken := [table.name for table in draft.manifest.tables if table.name.startswith(CATALOG_TABLE)]:
        raise ExportError(f"The catalog's tables have names such as {listed(taken)}. Rename the model's table.")
    model = LoadedModel(read_from_disk(draft), Host(RowStore(cache_bytes=1 << 20)))
    try:
        with contextlib.ExitStack() as owner:
            return _Writer(staging, draft, model, catalog, example).write(owner)
    except InvalidArgumentError as error:
        raise ExportError(f"The catalog does not fit the model. {error}") from None
    finally:
        model.release()


def inherited_catalog(staging: Staging, draft: Bundle, base: Bundle) -> Manifest:
    """A delta version links to its base's catalog. A lookup sees for itself which vectors the new runs make stale."""
    old, new, catalog = base.manifest, draft.manifest, base.manifest.catalog
    assert catalog and old.dense and new.dense
    tables = [table for table in old.tables if table.holds_records]
    manifest = _with_tables(new, catalog, tables)

    def wiring(version: Manifest) -> object:
        assert version.dense
        features = [(feature.name, feature.required, feature.weighted) for feature in version.features]
        return features, version.embeddings, [(spec.name, spec.dtype, spec.shape) for spec in version.dense.inputs]

    if wiring(old) != wiring(manifest):
        raise ExportError(f"The model takes other inputs than in {base.path}, so give catalog= again.")
    for file in (file for table in tables for file in table.files()):
        base.link_or_copy(file, staging.path / file, may_point=(base.path / file).is_symlink())
    return manifest


class _Writer:
    def __init__(self, staging: Staging, draft: Bundle, model: LoadedModel, catalog: Catalog, example: Samples) -> None:
        manifest = draft.manifest
        assert manifest.dense
        self._staging, self._draft, self._count = staging, draft, len(catalog)
        graph = Graph.from_bytes(draft.read(manifest.dense.graph), draft.path / manifest.dense.graph.file)
        description = Description(catalog, manifest, graph, model.engine.streams, example)
        given = catalog.chunks(description.sources)
        first = next(given, None)
        spec = description.spec(first.columns if first else {})
        self._chunks = (conformed(items, spec) for items in itertools.chain([first] if first else [], given))

        storages = {table.name: {shard.storage for shard in table.shards} for table in manifest.tables if table.rows}
        on_ssd = {name for name, used in storages.items() if "ssd" in used and "cuda" not in used}
        probed = conformed(first, spec) if first else Items(np.empty(0, np.int64), {})
        self._id_finder = ItemIdFinder(model, spec, on_ssd, example, probed)
        self._spec = spec.model_copy(update={"stored": self._id_finder.stored})
        self._format = RecordFormat(manifest, self._spec)
        self._ids = 0

    def write(self, owner: contextlib.ExitStack) -> Manifest:
        packed, sampled = map(self._packed, self._chunks), list[tuple[np.ndarray, Sections]]()
        while sum(sections.flat.nbytes for _, sections in sampled) < _SAMPLED_BYTES and (chunk := next(packed, None)):
            sampled.append(chunk)
        widths = self._widths([sections for _, sections in sampled])
        size_bytes = self._count * 4 * widths[0]
        with byte_progress("Sorting the catalog", size_bytes) as advance:
            sorters = self._sorted(itertools.chain(sampled, packed), widths, lambda n: advance(n * 4 * widths[0]))

        pooler = RecordPooler(self._draft, self._format, _RESIDENT_BYTES, _CACHE_BYTES, owner)
        disks: Iterator[Path | None] = itertools.cycle(self._staging.disks or [None])
        with byte_progress("Writing the catalog", size_bytes) as advance:
            tables = [
                self._table(number, width, sorter, pooler, disks, lambda n: advance(n * 4 * widths[0]))
                for number, (width, sorter) in enumerate(zip(widths, sorters, strict=True))
            ]
        settled = {"usual_ids": math.ceil(self._ids / max(1, self._count))}
        return as_pooled(_with_tables(self._draft.manifest, self._spec.model_copy(update=settled), tables))

    def _packed(self, items: Items) -> tuple[np.ndarray, Sections]:
        table_ids = self._id_finder.of(items)
        bags = [*(items.columns[feature.name] for feature in self._spec.features), *table_ids.values()]
        self._ids += sum(len(column.values) for column in bags)
        return items.ids, self._format.pack(items, table_ids)

    def _widths(self, sampled: list[Sections]) -> list[int]:
        sizes = np.concatenate([np.empty(0, np.int64), *(self._format.sizes(sections.words) for sections in sampled)])
        widths = [int(np.quantile(sizes, _FITTING_SHARE, method="higher")) if len(sizes) else 128]
        while widths[-1] < MAX_DIM:
            widths.append(min(MAX_DIM, max(256, _WIDER * widths[-1])))
        return widths

    def _sorted(
        self, packed: Iterator[tuple[np.ndarray, Sections]], widths: list[int], advance: Callable[[int], None]
    ) -> list[HashOrder]:
        """The ids are also sorted alone, as an id that is given twice may go to two tables."""
        sorters = [
            HashOrder(self._staging.path / f".catalog-{width}", 4 * width + TAIL.itemsize, self._count, (), _repeated)
            for width in (0, *widths)
        ]
        now = int(time.time())
        for ids, sections in packed:
            sorters[0].add(records_of(np.empty((len(ids), 0), np.uint8), ids, now, 1))
            for sorter, (chosen, rows) in zip(sorters[1:], self._format.by_width(sections, widths), strict=True):
                if len(rows):
                    sorter.add(records_of(rows, ids[chosen], now, 1))
            if sum(sorter.held_bytes for sorter in sorters) > SORTED_BYTES:
                max(sorters, key=lambda sorter: sorter.held_bytes).flush()
            advance(len(ids))
        for _ in sorters[0].between(0, BUCKETS):
            pass
        sorters[0].close()
        return sorters[1:]

    def _table(
        self,
        number: int,
        width: int,
        sorter: HashOrder,
        pooler: RecordPooler,
        disks: Iterator[Path | None],
        advance: Callable[[int], None],
    ) -> TableSpec:
        count = min(len(sorter.edges), 1 + sorter.rows * 4 * width // _SHARD_BYTES)
        cuts = [int(sorter.edges[len(sorter.edges) * n // count]) for n in range(count)]
        shards, rows, step = list[ShardSpec](), 0, max(1, _POOLED_AT_ONCE_BYTES // (4 * width))
        for first_bucket, end in itertools.pairwise([*cuts, BUCKETS]):
            listed_as = self._staging.path / f"catalog.{number}.{len(shards)}.records"
            with VirtualWriter(self._staging.place(listed_as.name, next(disks)), "raw", width) as writer:
                for records in sorter.between(first_bucket, end):
                    for first in range(0, len(records), step):
                        writer.write(pooler.refresh(records[first : first + step]))
                        advance(min(step, len(records) - first))
                shards.append(writer.finish(listed_as, first_bucket, rows, "ssd"))
            rows += shards[-1].rows
        sorter.close()
        name = f"{CATALOG_TABLE}.{number}" if number else CATALOG_TABLE
        return TableSpec(name=name, rows=rows, dim=width, dtype="raw", shards=shards, fixed=True)


def _with_tables(manifest: Manifest, catalog: CatalogSpec, tables: list[TableSpec]) -> Manifest:
    names = [table.name for table in tables]
    features = [FeatureSpec(name=name, required=False, computed=True, example_length=0) for name in names]
    return manifest.model_copy(
        update={
            "tables": manifest.tables + tables,
            "features": manifest.features + features,
            "embeddings": manifest.embeddings + [record_embedding(name) for name in names],
            "catalog": catalog.model_copy(update={"tables": names}),
        }
    )


def _repeated(item: int) -> ExportError:
    return ExportError(f"The catalog has the item {item} more than once. Keep one row for each id.")
