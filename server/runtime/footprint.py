"""The memory that a version holds, and a budget that keeps the loaded ones within a server's plan."""

import gc
import logging
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .. import _native
from ..bundle.folder import Bundle, geometry_of
from ..bundle.manifest import Manifest, Storages, TableSpec
from ..errors import ResourceExhaustedError
from ..sizes import format_size

log = logging.getLogger(__name__)
Kind = Literal["rows", "cuda", "virtual", "deltas", "layouts", "remaps", "dense", "overlay"]
BOOKKEEPING_BYTES = 28  # Of a cached row.
AMPLE_BOOKKEEPING_BYTES = 48  # For sizing a cache that must have room for certain rows.
LISTING_BYTES = 18  # Of a cached row, while the hot set is listed or saved.
# While it loads: the file's bytes, the tensors, and two more layouts of them.
_DENSE_COPIES = 4
REMAP_COPIES = 2
_RETIRING_SECONDS = 3


class Holding(NamedTuple):
    kind: Kind
    key: str  # Versions with the same key share the memory.
    size_bytes: int


def holdings(manifest: Manifest, workers: int = 1, overlay_bytes: int = 0) -> list[Holding]:
    """`cuda` rows count too: they pass through DRAM on their way to the GPU."""
    found = [holding for table in manifest.tables for holding in _of_table(table)]
    digest = manifest.digest()
    if manifest.tensors:
        found.append(Holding("remaps", f"{digest}-remaps", workers * REMAP_COPIES * manifest.tensors.size_bytes))
    if manifest.dense:
        weights = manifest.dense.weights  # After a compaction, the version keeps its dense part.
        found.append(
            Holding("dense", f"{manifest.created}-{weights.crc32c}", workers * _DENSE_COPIES * weights.size_bytes)
        )
    return [*found, Holding("overlay", f"{digest}-overlay", overlay_bytes)]


def _of_table(table: TableSpec) -> Iterable[Holding]:
    for shard in table.held_shards():
        if shard.storage != "ssd":
            kind: Kind = "cuda" if shard.storage == "cuda" else "rows"
            yield Holding(kind, shard.file_id, shard.rows * geometry_of(table, shard).row_bytes)
        elif shard.layout:
            yield Holding("layouts", f"{shard.layout.file_id}-index", shard.layout.index.size_bytes)
        if shard.index:
            yield Holding("virtual", f"{shard.file_id}-index", shard.index.data.size_bytes)
    if table.deltas:
        changes = 1 + sum(delta.ids.size_bytes // 8 for delta in table.deltas)
        yield Holding("deltas", f"{table.deltas[-1].shards[0].file_id}-deltas", _native.ChangeIndex.bytes_for(changes))


@dataclass(frozen=True)
class Provision:
    """What a plan has settled for a server."""

    # By model: what a plan's file says, and the server's own choices, which give way to a later export's.
    storages: Mapping[str, Storages] = field(default_factory=dict)
    chosen: Mapping[str, Storages] = field(default_factory=dict)
    keeps_ssd: bool = False
    allowance_bytes: int | None = None  # For all loaded versions' holdings together.
    workers: int = 1
    overlay_bytes: int = 0

    def may_move(self, model: str, table: TableSpec) -> bool:
        is_settled = table.fixed or table.name in self.storages.get(model, {}) or not isinstance(table.storage, str)
        return not (is_settled or (self.keeps_ssd and table.storage == "ssd"))


class Budget:
    def __init__(self, provision: Provision | None = None) -> None:
        self._provision = provision or Provision()
        self._held: weakref.WeakKeyDictionary[object, list[Holding]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def planned(self, bundle: Bundle) -> Manifest:
        provision, chosen = self._provision, self._provision.chosen.get(bundle.name, {})
        free = [t.name for t in bundle.manifest.tables if t.name in chosen and provision.may_move(bundle.name, t)]
        return bundle.manifest.with_storage(
            {**{name: chosen[name] for name in free}, **provision.storages.get(bundle.name, {})}
        )

    def place(self, holder: object, bundle: Bundle) -> Manifest:
        """The version with its tables where the plan has them. It counts for as long as `holder` lives.

        If it has outgrown the plan, its largest tables go to SSD.
        """
        provision, manifest = self._provision, self.planned(bundle)
        if provision.allowance_bytes is None:
            return manifest
        with self._lock:
            deadline = time.monotonic() + _RETIRING_SECONDS
            while self._excess(manifest) > 0 and len(self._held) > 1 and time.monotonic() < deadline:
                gc.collect()
                time.sleep(0.25)
            movable = [t for t in manifest.tables if not t.fixed and t.storage != "ssd"]
            movable.sort(key=lambda table: table.size_bytes)
            moved = []
            while (excess := self._excess(manifest)) > 0:
                if not movable:
                    raise ResourceExhaustedError(
                        f"This version needs {format_size(excess)} more memory than the server has planned for its "
                        "models. Restart the server, so that it plans anew, or give it more --memory."
                    )
                moved.append(movable.pop().name)
                manifest = manifest.with_storage({moved[-1]: "ssd"})
            if moved:
                log.warning("tables go to SSD to fit the memory", extra={"model": bundle.name, "tables": moved})
            self._held[holder] = holdings(manifest, provision.workers, provision.overlay_bytes)
        return manifest

    def _excess(self, manifest: Manifest) -> int:
        new = holdings(manifest, self._provision.workers, self._provision.overlay_bytes)
        sizes = {own.key: own.size_bytes for held in (*self._held.values(), new) for own in held}
        return sum(sizes.values()) - (self._provision.allowance_bytes or 0)
