"""Writes a base and its changes as a new bundle. Shards that have not changed are linked."""

import contextlib
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...bundle.folder import Bundle, geometry_of
from ...bundle.manifest import Manifest, ShardSpec, TableSpec
from ...bundle.row_layout import order_of, write_packed
from ...bundle.table_file import TableFile, TableWriter
from ...bundle.virtual import VirtualWriter
from ..changes import NetChange
from .catalog import CatalogRefresh
from .eviction import EvictionPass
from .merged import MergedTable


class Folded(NamedTuple):
    manifest: Manifest  # For the caller to write, which completes the bundle.
    evicted: dict[str, int]


def share_file(base: Bundle, file: str, folder: Path, bases: Path | None) -> None:
    """Hard-links a base's file into `folder`, or copies it where that is impossible.

    If `bases` is given, a file outside that folder gets a symbolic link instead of a copy.
    """
    is_lasting = bases is not None and not (base.path / file).resolve().is_relative_to(bases.resolve())
    base.link_or_copy(file, folder / file, may_point=is_lasting)


class Folding:
    """`pace` is told the bytes of each stretch, and may sleep or raise. `bases` is as in `share_file`."""

    def __init__(self, target: Path, pace: Callable[[int], object], bases: Path | None = None) -> None:
        self._target, self._pace, self._bases = target, pace, bases

    def run(
        self, base: Bundle, changes: Mapping[str, NetChange], sequence: int, evict: Collection[str] = (), now: int = 0
    ) -> Folded:
        """`now` is the time against which eviction measures the rows' age, if that is not the present."""
        tables = []
        evicted: dict[str, int] = {}
        for table in base.manifest.embedding_tables:
            merged = MergedTable(base, table, changes.get(table.name))
            eviction = EvictionPass(table, now or time.time()) if table.name in evict and table.eviction else None
            tables.append(self._table(merged, eviction))
            evicted |= {table.name: eviction.evicted} if eviction else {}
        manifest = base.manifest.model_copy(update={"tables": tables, "update_sequence": sequence})
        if manifest.catalog:
            manifest = self._with_catalog(base, manifest, changes, [name for name, rows in evicted.items() if rows])
        for spool in {change.spool for change in changes.values()}:
            spool.check()
        for spec in base.manifest.non_table_files():
            base.link_or_copy(spec.file, self._target / spec.file)
        return Folded(manifest, evicted)

    def _with_catalog(
        self, base: Bundle, manifest: Manifest, changes: Mapping[str, NetChange], evicted: Collection[str]
    ) -> Manifest:
        """A shard server lacks rows to pool. Its records keep their vectors, which name the shards that they are of."""
        folded = Bundle(base.name, self._target, base.version, manifest)
        with contextlib.ExitStack() as owner:
            refresh = None if manifest.part else CatalogRefresh(base, folded, changes, evicted, owner)
            tables = [
                self._table(MergedTable(base, table, changes.get(table.name)), None, refresh)
                for table in base.manifest.tables
                if table.holds_records
            ]
        catalog = refresh.catalog if refresh else manifest.catalog
        return manifest.model_copy(update={"tables": manifest.tables + tables, "catalog": catalog})

    def _table(
        self, merged: MergedTable, eviction: EvictionPass | None, refresh: CatalogRefresh | None = None
    ) -> TableSpec:
        table, shards, rows = merged.table, [], 0
        if eviction and eviction.needs_survey:
            held = [shard for shard in table.shards if shard.is_held]
            eviction.survey(records for shard in held for records in self._paced(merged, shard))
        for shard in table.shards:
            changes, path = merged.changes_in(shard), self._target / shard.file
            is_due = changes.start < changes.stop or eviction or (refresh and refresh.has_new_rows and shard.rows)
            if not (shard.is_held and is_due):
                for file in shard.files() if shard.is_held else ():
                    share_file(merged.base, file, self._target, self._bases)
                shards.append(shard.model_copy(update={"first_row": rows}) if table.virtual else shard)
            elif table.virtual:
                with VirtualWriter(path, table.dtype, table.dim, direct=True) as virtual:
                    for records in self._paced(merged, shard):
                        records = refresh.refresh(records) if refresh else records
                        virtual.write(eviction.survivors(records) if eviction else records)
                    shards.append(virtual.finish(path, shard.first_bucket, rows, shard.storage))
            else:
                shards.append(shard.model_copy(update={"file_id": secrets.token_hex(16)}))
                with TableWriter(path, geometry_of(table, shards[-1]), direct=True) as writer:
                    for chunk in self._paced(merged, shard):
                        writer.write(chunk)
                    writer.finish()
                shards[-1] = self._repacked(merged.base, table, shards[-1])
            rows += shards[-1].rows
        return table.model_copy(update={"shards": shards, "deltas": [], "rows": rows if table.virtual else table.rows})

    def _repacked(self, base: Bundle, table: TableSpec, shard: ShardSpec) -> ShardSpec:
        """A layout keeps its order, and gets the new rows."""
        if (layout := shard.layout) is None:
            return shard
        base.link_or_copy(layout.index.file, self._target / layout.index.file)
        order = order_of(base.read(layout.index), shard.rows)
        with TableFile(self._target / shard.file, geometry_of(table, shard)) as source:
            file_id = write_packed(source, order, self._target / layout.file, self._pace)
        return shard.model_copy(update={"layout": layout.model_copy(update={"file_id": file_id})})

    def _paced(self, merged: MergedTable, shard: ShardSpec) -> Iterator[np.ndarray]:
        for _, rows in merged.scan(shard):
            yield rows
            self._pace(rows.nbytes)
