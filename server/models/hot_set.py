"""Which rows are hot, by table and id, so that a new version or a restart can read them in first."""

import dataclasses
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors
import safetensors.numpy

from ..bundle.documents import file_name_for, sync_folder, write_file
from ..bundle.manifest import ShardSpec, TableSpec
from ..bundle.virtual import buckets_of
from ..kernels.store import RowStore
from .footprint import BOOKKEEPING_BYTES
from .loaded_model import LoadedModel

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_ROWS_AT_ONCE = 512
_SIFTED_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class HotSet:
    # For each table: ids in order, and a small count of how much each was used lately.
    tables: dict[str, tuple[np.ndarray, np.ndarray]]
    # For each count, the part of its rows that belongs to the set, from 0 to 1. So a split copies nothing.
    part: tuple[np.ndarray, np.ndarray] = (np.zeros(256), np.ones(256))

    @classmethod
    def of(cls, model: LoadedModel, store: RowStore) -> Self:
        shards = model.engine.placement.on_ssd()
        found: dict[str, list[tuple[ShardSpec, np.ndarray, np.ndarray]]] = {}
        for (table, shard, _), (rows, uses) in zip(shards, store.hot_rows([s[2] for s in shards]), strict=True):
            rows += _first_id(shard)
            found.setdefault(table.name, []).append((shard, rows, uses))
        return cls({name: _joined(found.pop(name)) for name in list(found)})

    def split(self, model: LoadedModel, budget_bytes: int) -> tuple[Self, Self]:
        """The hottest rows that take at most `budget_bytes` of cache in `model`, and the rest."""
        sizes = {t.name: t.row_bytes + BOOKKEEPING_BYTES for t in model.manifest.tables}
        bytes_by_uses = np.zeros(256)
        for name, (_, uses) in self.tables.items():
            for first in range(0, len(uses), _SIFTED_AT_ONCE):
                bytes_by_uses += np.bincount(uses[first : first + _SIFTED_AT_ONCE], minlength=256) * sizes.get(name, 0)
        hotter_bytes = bytes_by_uses[::-1].cumsum()[::-1] - bytes_by_uses
        fits = (budget_bytes - hotter_bytes) / np.maximum(bytes_by_uses, 1)
        return dataclasses.replace(self, part=(self.part[0], fits)), dataclasses.replace(
            self, part=(fits, self.part[1])
        )

    def read_into(self, model: LoadedModel, store: RowStore, skip: set[str], pace: Callable[[], bool]) -> None:
        """Warms the model's SSD shards, except the files with ids in `skip`, while `pace` returns True."""
        for table, shard, opened in model.engine.placement.on_ssd():
            if table.name not in self.tables or shard.file_id in skip:
                continue
            for ids, uses in self._of_shard(table, shard):
                for first in range(0, len(ids), _ROWS_AT_ONCE):
                    store.warm(opened, ids[first : first + _ROWS_AT_ONCE], uses[first : first + _ROWS_AT_ONCE])
                    if not pace():
                        return

    def _of_shard(self, table: TableSpec, shard: ShardSpec) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        ids, uses = self.tables[table.name]
        firsts = [other.first_bucket for other in table.shards]
        first, end = (
            (0, len(ids)) if table.virtual else ids.searchsorted([shard.first_row, shard.first_row + shard.rows])
        )
        for start in range(first, end, _SIFTED_AT_ONCE):
            span = slice(start, min(end, start + _SIFTED_AT_ONCE))
            positions = np.arange(span.start, span.stop) / len(ids)
            selected = (self.part[0][uses[span]] <= positions) & (positions < self.part[1][uses[span]])
            if table.virtual:
                selected &= (
                    np.searchsorted(firsts, buckets_of(ids[span]), "right") == firsts.index(shard.first_bucket) + 1
                )
            yield ids[span][selected] - _first_id(shard), uses[span][selected]

    def to_bytes(self) -> bytes:
        arrays = {}
        for index, (ids, uses) in enumerate(self.tables.values()):
            arrays[f"{index}.ids"], arrays[f"{index}.uses"] = ids, uses
        metadata = {"format_version": str(FORMAT_VERSION), "tables": json.dumps(list(self.tables))}
        return safetensors.numpy.save(arrays, metadata)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".tmp")
        write_file(draft, self.to_bytes())
        draft.replace(path)
        sync_folder(path.parent)

    @classmethod
    def load(cls, path: Path) -> Self:
        """The set only guides which rows are read, so an unusable file costs a cold start and no more."""
        tables = {}
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata()
                if int(metadata["format_version"]) > FORMAT_VERSION:
                    raise ValueError("a newer coldrow wrote it")
                for index, name in enumerate(json.loads(metadata["tables"])):
                    ids, uses = file.get_tensor(f"{index}.ids"), file.get_tensor(f"{index}.uses")
                    if (ids.dtype, uses.dtype, ids.ndim, ids.shape) != (np.int64, np.uint8, 1, uses.shape):
                        raise ValueError("its arrays do not match")
                    if (ids[1:] <= ids[:-1]).any():
                        raise ValueError("its ids are out of order")
                    tables[name] = (ids, uses)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            log.warning("the saved hot set is unusable", extra={"path": str(path), "error": str(error)})
            return cls({})
        return cls(tables)


def _joined(parts: list[tuple[ShardSpec, np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    if len(parts) == 1:
        return parts[0][1:]
    ids, uses = (np.concatenate([part[index] for part in parts]) for index in (1, 2))
    parts.clear()
    if (ids[1:] > ids[:-1]).all():
        return ids, uses
    ids, first = np.unique(ids, return_index=True)
    return ids, uses[first]


def _first_id(shard: ShardSpec) -> int:
    return 0 if shard.index else shard.first_row


def hot_set_path(state_dir: Path, model: str) -> Path:
    return state_dir / "hot" / f"{file_name_for(model)}.safetensors"
