"""`coldrow.offload` keeps a model's tables on SSD, and leaves the rest of it to PyTorch in the caller's process."""

import os
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
import torch

from ..bundle.folder import ModelFolder
from ..errors import ExportError, InvalidArgumentError, listed, quoted
from ..models.local import DEFAULT_CACHE_SIZE, load
from ..sizes import parse_size
from .arrays import Table, export_tables
from .capture.modules import dense_copy, unwrapped, walk, with_tensors
from .options import matches
from .plain.table_weight import TableWeight
from .plain.tables import PlainTable, find_embeddings, stand_ins
from .sharding import check_table_names

Module = TypeVar("Module", bound=torch.nn.Module)


def offload(
    model: Module,
    path: str | os.PathLike[str],
    tables: Sequence[str],
    dtype: str = "int8",
    cache_size: int | str = DEFAULT_CACHE_SIZE,
    **unknown: object,
) -> Module:
    """Returns a copy of the model, in eval mode on the CPU, whose named tables read their rows from SSD.

    `tables` has module paths of nn.Embedding and nn.EmbeddingBag, or patterns with `*`. Their rows are written as
    the next version under the folder `path`. If they are all on the meta device, nothing is written, and the copy
    reads the newest version there. The files are closed when the copy is freed. docs/models.md has the rest.
    """
    if unknown:
        raise ExportError(
            f"coldrow.offload has no option {listed(unknown)}. It takes tables=, dtype= and cache_size=, and leaves "
            "the rest of the model to PyTorch, so convert the copy's layers yourself for a lower precision. "
            "Options such as dense_dtype= and catalog= belong to coldrow.export."
        )
    if not isinstance(model, torch.nn.Module):
        raise ExportError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    cache_bytes, inner = parse_size(cache_size), unwrapped(model)
    modules = list(walk(inner))
    chosen = _named_tables(modules, [tables] if isinstance(tables, str) else list(tables))
    copied = dense_copy(inner, (), stand_ins(chosen, (module for _, module in modules)))
    if all(table.weight.is_meta for table in chosen):
        version = _stored_version(path, chosen)
    else:
        version = export_tables(path, [Table(t.name, t.weight.detach(), pooling="none", dtype=dtype) for t in chosen])
    reader = _RowReader(version, cache_bytes)
    return cast(Module, with_tensors(copied, {id(table.placeholder): reader.weight_of(table) for table in chosen}))


def _named_tables(modules: list[tuple[str, torch.nn.Module]], patterns: list[str]) -> list[PlainTable]:
    if not patterns:
        raise ExportError("tables= is empty. Give the module paths of the tables, or ['*'] for all of them.")
    embeddings = find_embeddings(modules)
    paths = [path for embedding in embeddings for path in embedding.paths]
    check_table_names("tables", [p for p in patterns if not any(matches(p, path) for path in paths)], paths)
    return [PlainTable(e) for e in embeddings if any(matches(p, path) for p in patterns for path in e.paths)]


def _stored_version(path: str | os.PathLike[str], tables: list[PlainTable]) -> Path:
    advice = "Call coldrow.offload once with the tables' weights loaded."
    folder = ModelFolder.at(path)
    if not folder.versions():
        raise ExportError(f"The tables are on the meta device and have no values, and {path} holds none. {advice}")
    bundle = folder.open()
    shapes = {table.name: (table.rows, table.dim) for table in bundle.manifest.tables}
    unpooled = {e.name for e in bundle.manifest.embeddings if e.pooling == "none" and e.name == e.feature == e.table}
    for table in tables:
        if table.name not in unpooled or shapes[table.name] != table.weight.shape:
            raise ExportError(
                f"Table {quoted(table.name)} is on the meta device, and {bundle.path} has no offloaded table "
                f"of that name and the shape {list(table.weight.shape)}. {advice}"
            )
    return bundle.path


class _RowReader:
    """Only the weights that it makes refer to it, so its files and cache are freed with the last of them."""

    def __init__(self, version: Path, cache_bytes: int) -> None:
        self._loaded = load(version, cache_bytes, device="cpu")
        weakref.finalize(self, self._loaded.close)

    def weight_of(self, table: PlainTable) -> torch.Tensor:
        fetch, whole = partial(self._fetch, table.name), partial(_refuse_whole_table, table.name)
        return torch.nn.Parameter(TableWeight(table.weight.shape, table.weight.dtype, fetch, whole), False)

    def __reduce__(self) -> Any:
        raise InvalidArgumentError(
            "An offloaded table cannot be saved or sent to another process. Call coldrow.offload in that process."
        )

    def _fetch(self, table: str, ids: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._loaded.lookup({table: (ids.numpy(), np.array([len(ids)]))})[table])


def _refuse_whole_table(table: str) -> NoReturn:
    raise InvalidArgumentError(
        f"Table {quoted(table)} is on SSD, where rows are only looked up by id, and this call uses all of it at once, "
        "as `x @ weight.T` and `.half()` do. Leave it out of tables= in coldrow.offload, or look up the rows to score."
    )
