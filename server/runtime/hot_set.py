"""Which rows are hot, by table and id, so that a new version or a restart can read them in first."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors
import safetensors.numpy

from ..bundle.documents import file_name_for, sync_folder, write_file
from ..bundle.encoding import row_bytes
from ..bundle.manifest import ShardSpec
from ..bundle.virtual import buckets_of
from ..kernels.store import RowStore
from .model import LoadedModel

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_ROWS_AT_ONCE = 512
_BOOKKEEPING_BYTES = 28


@dataclass(frozen=True)
class HotSet:
    # For each table: ids in order, and a small count of how much each was used lately.
    tables: dict[str, tuple[np.ndarray, np.ndarray]]

    @classmethod
    def of(cls, model: LoadedModel, store: RowStore) -> Self:
        shards = model.engine.placement.on_ssd()
        found: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
        for (table, shard, _), (rows, uses) in zip(shards, store.hot_rows([s[2] for s in shards]), strict=True):
            found.setdefault(table.name, []).append((rows + _first_id(shard), uses))
        tables = {}
        for name, parts in found.items():
            ids, first = np.unique(np.concatenate([ids for ids, _ in parts]), return_index=True)
            tables[name] = (ids, np.concatenate([uses for _, uses in parts])[first])
        return cls(tables)

    def split(self, model: LoadedModel, budget_bytes: int) -> tuple[Self, Self]:
        """The hottest rows that take at most `budget_bytes` of cache in `model`, and the rest."""
        sizes = {t.name: row_bytes(t.dtype, t.dim) + _BOOKKEEPING_BYTES for t in model.manifest.tables}
        bytes_by_uses = np.zeros(256)
        for name, (_, uses) in self.tables.items():
            bytes_by_uses += np.bincount(uses, minlength=256) * sizes.get(name, 0)
        hotter_bytes = bytes_by_uses[::-1].cumsum()[::-1] - bytes_by_uses
        # The share of the rows with each count that fits.
        share = (budget_bytes - hotter_bytes) / np.maximum(bytes_by_uses, 1)

        hot, rest = {}, {}
        for name, (ids, uses) in self.tables.items():
            fits = np.linspace(0, 1, len(ids), endpoint=False, dtype=np.float32) < share.astype(np.float32)[uses]
            hot[name], rest[name] = (ids[fits], uses[fits]), (ids[~fits], uses[~fits])
        return type(self)(hot), type(self)(rest)

    def read_into(self, model: LoadedModel, store: RowStore, skip: set[str], pace: Callable[[], bool]) -> None:
        """Warms the model's SSD shards, except the files with ids in `skip`, while `pace` returns True."""
        for table, shard, opened in model.engine.placement.on_ssd():
            if table.name not in self.tables or shard.file_id in skip:
                continue
            ids, uses = self.tables[table.name]
            if table.virtual:
                firsts = [own.first_bucket for own in table.shards]
                own = np.searchsorted(firsts, buckets_of(ids), side="right") == firsts.index(shard.first_bucket) + 1
                ids, uses = ids[own], uses[own]
            span = [shard.first_row, shard.first_row + shard.rows]
            first, end = (0, len(ids)) if table.virtual else np.searchsorted(ids, span)
            for start in range(first, end, _ROWS_AT_ONCE):
                part = slice(start, min(end, start + _ROWS_AT_ONCE))
                store.warm(opened, ids[part] - _first_id(shard), uses[part])
                if not pace():
                    return

    def save(self, path: Path) -> None:
        arrays = {}
        for index, (ids, uses) in enumerate(self.tables.values()):
            arrays[f"{index}.ids"], arrays[f"{index}.uses"] = ids, uses
        metadata = {"format_version": str(FORMAT_VERSION), "tables": json.dumps(list(self.tables))}
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".tmp")
        write_file(draft, safetensors.numpy.save(arrays, metadata))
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


def _first_id(shard: ShardSpec) -> int:
    return 0 if shard.index else shard.first_row


def hot_set_path(state_dir: Path, model: str) -> Path:
    return state_dir / "hot" / f"{file_name_for(model)}.safetensors"
