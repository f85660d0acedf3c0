"""Tells and records which files a catalog's stored vectors were pooled from. They hold for no others."""

import hashlib
from collections.abc import Collection

from .manifest import Manifest, ShardSpec, TableSpec


def shards_id(table: TableSpec) -> str:
    """Names the contents of the table's shards and of its pooled runs, without its other runs and its deltas."""
    ids = [*(shard.file_id for shard in table.shards), *(run.file_id for run in table.runs if run.pooled)]
    return hashlib.sha256("".join(ids).encode()).hexdigest()[:32]


def outdated_tables(manifest: Manifest) -> set[str]:
    """The pooled tables for which the vectors were pooled from other shards."""
    names, pooled_from = manifest.pooled_tables, manifest.catalog.pooled_from if manifest.catalog else {}
    return {t.name for t in manifest.tables if t.name in names and pooled_from.get(t.name) != shards_id(t)}


def as_pooled(manifest: Manifest, runs: Collection[str] | None = None, but: Collection[str] = ()) -> Manifest:
    """Records that the catalog's vectors hold for the shards as they are, `but` for those of some tables.

    The vectors have taken in the `runs` with these file ids, or else all runs.
    """

    def marked(shard: ShardSpec) -> ShardSpec:
        is_new = [runs is None or run.file_id in runs for run in shard.runs]
        new = [run.model_copy(update={"pooled": run.pooled or n}) for run, n in zip(shard.runs, is_new, strict=True)]
        return shard.model_copy(update={"runs": new})

    if not (manifest.catalog and (names := manifest.pooled_tables.difference(but))):
        return manifest
    tables = [t.with_shards(list(map(marked, t.shards))) if t.name in names else t for t in manifest.tables]
    pooled_from = manifest.catalog.pooled_from | {t.name: shards_id(t) for t in tables if t.name in names}
    catalog = manifest.catalog.model_copy(update={"pooled_from": pooled_from})
    return manifest.model_copy(update={"tables": tables, "catalog": catalog})
