"""`coldrow.export_tables` makes a bundle from arrays, without TorchRec."""

import copy
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ..bundle.manifest import POOLINGS, EmbeddingSpec
from ..bundle.plan_file import TableChoice, choices_of
from ..errors import ExportError, listed, quoted
from ..wire.catalog import Catalog
from ..wire.inputs import Inputs, gather_inputs
from .assemble import BundleContents, assemble, check_catalog, embedding_names
from .capture.samples import Jagged, Samples
from .capture.trace import GraphValues, trace_dense
from .sharding import TablePlan, check_table_names, choose, plan_table
from .sources.keyed import KeyedRows
from .sources.kv_zch import kv_zch_columns
from .sources.rows import FloatRows, RowSource
from .verify.precision import DEFAULT_TOLERANCE, precision_of
from .verify.reference import embed
from .write.deltas import history_of


@dataclass(frozen=True, eq=False)
class Table:
    """An embedding table for `export_tables`.

    `weights` is `[rows, dim]` floats: an array (memory-mapped too), a tensor, or a handle with
    `shape`, `dtype` and `narrow`. `features` default to one with the table's name. `storage` is
    "ssd", "cpu" or "cuda", or a list with one for each shard. `ids`, one for each row, make it a
    virtual table, whose `eviction` policy goes by the rows' `timestamps` and `scores`.
    """

    name: str
    weights: Any
    features: Sequence[str] | None = None
    pooling: str = "sum"
    dtype: str = "int8"
    ids: Any = None
    storage: str | Sequence[str] = "ssd"
    _: KW_ONLY
    weighted: bool = False
    sharding: Any = None
    eviction: Any = None
    timestamps: Any = None
    scores: Any = None

    @classmethod
    def from_parquet(
        cls,
        name: str,
        path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        id_column: str = "id",
        row_column: str = "embedding",
        **options: Any,
    ) -> Self:
        """A virtual table from files or folders of them, with a column of ids and one of lists of floats.

        `timestamps` and `scores` may name columns too.
        """
        from .sources.parquet import ParquetColumn

        for key in ("timestamps", "scores"):
            if isinstance(options.get(key), str):
                options[key] = ParquetColumn(path, options[key])
        return cls(name, ParquetColumn(path, row_column), ids=ParquetColumn(path, id_column), **options)

    @classmethod
    def from_state_dict(cls, name: str, state: Mapping[str, Any], dim: int | None = None, **options: Any) -> Self:
        """A virtual table from TorchRec's KV-ZCH keys, such as `embeddings.NAME.weight_id`, or just `weight_id`."""
        if not isinstance(state, Mapping):
            raise ExportError(f"from_state_dict takes a dict of tensors, not a {type(state).__name__}. Load it first.")
        found = [key for key in state if key == "weight_id" or f".{key}".endswith(f".{name}.weight_id")]
        if len(found) != 1:
            raise ExportError(
                f"The state dict needs one key that ends in {quoted(name + '.weight_id')}. It has {listed(state, 10)}."
            )
        stem = found[0].removesuffix("weight_id")
        return cls(
            name, **kv_zch_columns(name, lambda part: state.get(stem + part), dim, options.get("eviction")) | options
        )


def export_tables(
    path: str | os.PathLike[str],
    tables: Sequence[Table],
    *,
    dense: torch.nn.Module | None = None,
    example_dense: Any = None,
    shard_dirs: Sequence[str | os.PathLike[str]] = (),
    base: int | str | os.PathLike[str] | None = None,
    changed: Mapping[str, Any] | None = None,
    update_sequence: int | None = None,
    plan: Any = None,
    merge: bool | None = None,
    lineage: str | None = None,
    catalog: Catalog | None = None,
    dense_dtype: str = "fp32",
    validation: Iterable[Any] | None = None,
    dense_tolerance: float = DEFAULT_TOLERANCE,
) -> Path:
    """Adds the next version under the model's folder `path`, and returns the version's path.

    Without `dense`, the model answers `lookup` only. With it, `predict` returns
    `dense(dense_input, embeddings)`, where `dense_input` is like `example_dense`, and `embeddings`
    maps each name to `[batch, dim]`, or to `(rows, lengths)` when unpooled. The arguments after those are
    as in `export`, except that a plan's storage and dtype go before a table's, and that each validation batch is the
    pair `(dense, sparse)` that `predict` takes.
    """
    if not isinstance(dense, torch.nn.Module | None):
        raise ExportError(f"dense= must be a torch.nn.Module, not a {type(dense).__name__}. Wrap it in one.")
    if dense is None and example_dense is not None:
        raise ExportError("example_dense= means nothing without dense=. Pass the dense module too.")
    check_catalog(catalog)
    precision = precision_of(dense_dtype, validation, dense_tolerance, _request_of)
    tables = [tables] if isinstance(tables, Table) else tuple(tables)
    embeddings, history = _embeddings(tables), history_of(path, base, changed, update_sequence, lineage)
    choices = choices_of(plan).tables
    check_table_names("plan", choices, [table.name for table in tables])
    plans = {table.name: _planned(table, choices.get(table.name)) for table in tables}
    example = _example(embeddings, example_dense)
    module = None if dense is None else copy.deepcopy(dense).cpu().eval()

    def call(inputs: dict[str, torch.Tensor], embedded: dict[str, Any]) -> Any:
        assert module is not None
        lone = next(iter(inputs.values()), None)
        return module(inputs if isinstance(example_dense, Mapping) else lone, embedded)

    def on_graph(values: GraphValues) -> Any:
        embedded = {
            e.name: (values.get("rows", e.name), values.get("lengths", e.feature))
            if e.pooling == "none"
            else values.pooled(e.name, e.name)
            for e in embeddings
        }
        return call({name: values.get("dense", name) for name in example.dense}, embedded)

    def reference(samples: Samples) -> Any:
        embedded: dict[str, Any] = {}
        for e in embeddings:
            bags = samples.sparse[e.feature]
            rows = embed(plans[e.table], e.pooling, bags, e.weighted)
            with_lengths = e.pooling == "none" and module is not None
            embedded[e.name] = (rows, torch.tensor(bags.lengths)) if with_lengths else rows
        if module is None:
            return embedded
        return call({name: torch.tensor(array) for name, array in samples.dense.items()}, embedded)

    dims = {name: planned.source.dim for name, planned in plans.items()}
    traced = None if module is None else trace_dense(module, on_graph, example, embeddings, dims)
    contents = BundleContents(
        list(plans.values()), embeddings, example, reference, traced, merge=merge, catalog=catalog, precision=precision
    )
    return assemble(path, contents, shard_dirs, history)


def _request_of(batch: Any) -> Inputs:
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise ExportError("It must be the pair (dense, sparse).")
    return gather_inputs(batch[0], batch[1], None)


def _planned(table: Table, choice: TableChoice | None) -> TablePlan:
    choice = choice or TableChoice()
    sharding = choice.sharding if table.sharding is None else table.sharding
    return plan_table(
        table.name, _source(table), choice.dtype or table.dtype, sharding, choice.storage or table.storage
    )


def _source(table: Table) -> RowSource:
    extras = (table.timestamps, table.scores, table.eviction)
    # The handle of a snapshot's virtual table carries its ids.
    ids = getattr(table.weights, "ids", None) if table.ids is None and hasattr(table.weights, "narrow") else table.ids
    if ids is not None:
        return KeyedRows(table.name, table.weights, ids, *extras)
    if any(extra is not None for extra in extras):
        raise ExportError(f"Table {quoted(table.name)} needs ids= for eviction=, timestamps= and scores=.")
    return FloatRows(table.name, table.weights)


def _embeddings(tables: Sequence[Table]) -> list[EmbeddingSpec]:
    if not tables or not all(isinstance(table, Table) for table in tables):
        raise ExportError("export_tables takes a list of one or more coldrow.Table.")
    uses: list[tuple[str, Table]] = []
    for table in tables:
        features = [table.features] if isinstance(table.features, str) else table.features or [table.name]
        if not all(isinstance(name, str) and name for name in (table.name, *features)):
            raise ExportError(f"Table {quoted(table.name)} and its features need names that are text.")
        uses += [(feature, table) for feature in features]

    names = embedding_names([(feature, table.name) for feature, table in uses])
    for kind, given in (("table", [table.name for table in tables]), ("feature", names)):
        if twice := [name for name, count in Counter(given).items() if count > 1]:
            raise ExportError(f"The {kind} name(s) {listed(twice)} are given twice. Rename or remove one.")

    embeddings = []
    for name, (feature, table) in zip(names, uses, strict=True):
        pooling = choose(table.pooling, POOLINGS, f"The pooling of table {quoted(table.name)}")
        if table.weighted and pooling == "none":
            raise ExportError(f"Table {quoted(table.name)} is weighted, which needs the pooling 'sum' or 'mean'.")
        weighted = bool(table.weighted)
        embeddings.append(
            EmbeddingSpec(name=name, feature=feature, table=table.name, pooling=pooling, weighted=weighted)
        )
    return embeddings


def _example(embeddings: list[EmbeddingSpec], example_dense: Any) -> Samples:
    given = gather_inputs(example_dense, None, None).dense
    dense = {name: array.astype(array.dtype.newbyteorder("=")) for name, array in given.items()}
    # numpy's default type is not what a float32 module means by its example.
    dense = {name: a.astype(np.float32) if a.dtype == np.float64 else a for name, a in dense.items()}
    sizes = {len(array) if array.ndim else 0 for array in dense.values()} or {2}
    if len(sizes) > 1 or 0 in sizes:
        raise ExportError("Every array of example_dense needs the same first dimension, the batch size.")
    (size,) = sizes
    weighted = {embedding.feature for embedding in embeddings if embedding.weighted}
    ids, lengths, weights = np.zeros(2 * size, np.int64), np.full(size, 2), np.full(2 * size, 0.5, np.float32)
    sparse = {e.feature: Jagged(ids, lengths, weights if e.feature in weighted else None) for e in embeddings}
    return Samples(size, dense, sparse)
