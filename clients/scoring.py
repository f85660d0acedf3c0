"""Scores the rows of Parquet files, and writes them with their scores to another. Memory does not grow with them."""

import contextlib
import fnmatch
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import InvalidArgumentError, ResourceExhaustedError, is_overload, listed, quoted, suggestion
from ..protos import coldrow_v1_pb2 as pb
from ..system.arrow_columns import field_at, fields_of
from ..system.parquet_rows import ParquetRows
from ..wire.arrow_tables import DenseColumns, FeatureColumns, input_names
from ..wire.catalog import column_for
from ..wire.messages import NUMPY_TYPES
from ..wire.outputs import check_outputs

USUAL_BATCH = 1024
_VALUES_A_BATCH = 1 << 18
_ROW_GROUP_BYTES, _ROW_GROUP_BATCHES = 32 << 20, 256
_OVERLOAD_PAUSES = (0.05, 0.1, 0.2, 0.5, 1, *[2] * 30)


@dataclass(frozen=True)
class Choices:
    """Columns are given by name, or by a pattern with `*`."""

    columns: Mapping[str, Sequence[str]]  # By input, where it is not in the column of its own name.
    keep: Sequence[str]  # These columns are copied.
    outputs: Mapping[str, str]  # By the column that each is written to. Without any, all under their own names.
    batch: int
    concurrency: int


class Scoring:
    """`served` is a client or a loaded model. Every row is scored by the version that `model` describes."""

    def __init__(self, served: Any, model: pb.ModelMetadata, files: list[ParquetRows], choices: Choices) -> None:
        """Checks the columns of all files, so that a long run does not fail at its last one."""
        self._served, self._model, self._choices = served, model, choices
        self.nan_scores = 0
        if unknown := [name for name in choices.columns if name not in input_names(model)]:
            raise InvalidArgumentError(
                f"The model has no input {quoted(unknown[0])}.{suggestion(unknown[0], input_names(model))} "
                f"Its inputs are {listed(input_names(model))}."
            )
        with _naming(files[0].path):
            self._kept = _matching(choices.keep, files[0].schema.names, _fields_in(files[0]))
        self._sources = [_Source(file, model, choices, self._kept) for file in files]
        types = _output_types(model, self._sources[0].features)
        self._outputs = dict(choices.outputs or {name: name for name in types})
        check_outputs(self._outputs.values(), types)
        if both := [name for name in self._outputs if name in self._kept]:
            raise InvalidArgumentError(
                f"The input has a column {quoted(both[0])}, and an output would be written under that name too. "
                f"Rename the output with --outputs NEW={self._outputs[both[0]]}, or leave the column out of --keep."
            )
        self._types = {output: types[output] for output in self._outputs.values()}
        try:
            kept = pa.unify_schemas([source.kept_schema for source in self._sources], promote_options="permissive")
        except pa.ArrowException as error:
            raise InvalidArgumentError(f"The files differ in a type: {error}. Leave it out of --keep.") from None
        about = {"coldrow.model": model.name, "coldrow.version": str(model.version)}
        self._schema = pa.schema([*kept, *((name, types[output]) for name, output in self._outputs.items())], about)

    def write(self, path: Path, advance: Callable[[int], None]) -> None:
        """The file appears only once it is whole."""
        draft = path.with_name(f".{path.name[:100]}.{os.getpid()}.partial")
        try:
            with draft.open("wb") as file:
                with (
                    pq.ParquetWriter(file, self._schema) as writer,
                    contextlib.closing(self._scored(advance)) as scored,
                ):
                    for group in _row_groups(scored):
                        writer.write_table(group)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError as error:
            if not error.errno:  # A server that cannot be reached gives an OSError too.
                raise
            raise InvalidArgumentError(f"{path} cannot be written: {error.strerror}.") from None
        finally:
            draft.unlink(missing_ok=True)

    def _scored(self, advance: Callable[[int], None]) -> Any:
        """Yields the batches in the order of the files, while the next ones are under way."""
        under_way: deque[Future[Any]] = deque()

        def oldest() -> Any:
            batch, nan_scores = under_way.popleft().result()
            self.nan_scores += nan_scores
            advance(len(batch))
            return batch

        with ThreadPoolExecutor(self._choices.concurrency, "coldrow-score") as pool:
            for source in self._sources:
                done = 0
                for rows in source.batches(self._choices.batch):
                    if len(under_way) == self._choices.concurrency:
                        yield oldest()
                    under_way.append(pool.submit(self._score, source, rows, done))
                    done += len(rows)
            while under_way:
                yield oldest()

    def _score(self, source: "_Source", rows: Any, first: int) -> tuple[Any, int]:
        """Returns the batch to write, and its number of NaN scores."""
        try:
            groups = source.dense.alike_rows(rows)
        except InvalidArgumentError:  # Halving finds the row.
            groups = [np.arange(len(rows))]
        inputs = rows.select(source.inputs)  # Arrow cannot take rows from every type that a kept column may have.
        parts = [
            part
            for group in groups
            for part in self._answers(source, inputs if len(groups) == 1 else inputs.take(group), first + group)
        ]
        order, nan_scores, scores = np.argsort(np.concatenate(groups)), 0, {}
        for name, kind in self._types.items():
            nan_scores += sum(int(np.isnan(part[name]).sum()) for part in parts)
            scores[name] = pa.concat_arrays([_column(part[name], kind) for part in parts]).take(order)
        try:
            kept = [rows[column].cast(field.type) for column, field in zip(source.kept, self._schema, strict=False)]
        except pa.ArrowException as error:
            raise InvalidArgumentError(f"{source.file.path} differs from the other files in a type: {error}") from None
        return pa.record_batch([*kept, *(scores[name] for name in self._outputs.values())], self._schema), nan_scores

    def _answers(self, source: "_Source", rows: Any, numbers: np.ndarray) -> list[dict[str, np.ndarray]]:
        """Rows that are refused go again in halves, until they are within the server's limits or one is at fault."""
        try:
            answer = self._ask(source.dense.read(rows), source.features.read(rows))
        except (InvalidArgumentError, ResourceExhaustedError) as error:
            if isinstance(error, ResourceExhaustedError) and is_overload(error):
                raise
            if len(rows) == 1:
                raise InvalidArgumentError(f"{source.file.path}, row {numbers[0] + 1}: {error}") from None
        else:
            return [{name: _by_row(answer[name], len(rows), name, kind) for name, kind in self._types.items()}]
        half = len(rows) // 2
        return self._answers(source, rows[:half], numbers[:half]) + self._answers(source, rows[half:], numbers[half:])

    def _ask(self, dense: Any, sparse: Any) -> Any:
        options = {"outputs": list(self._types), "version": self._model.version}
        pauses = iter(_OVERLOAD_PAUSES)
        while True:
            try:
                if self._model.outputs:
                    return self._served.predict(dense, sparse, **options)
                return self._served.lookup(sparse, **options)
            except ResourceExhaustedError as error:
                if not is_overload(error) or (pause := next(pauses, None)) is None:
                    raise
            time.sleep(pause)


class _Source:
    """A file, and which of its columns are which."""

    def __init__(self, file: ParquetRows, model: pb.ModelMetadata, choices: Choices, kept: list[str]) -> None:
        self.file, fields = file, _fields_in(file)
        names = [*file.schema.names, *fields]
        with _naming(file.path):
            chosen = {name: _matching(given, file.schema.names, fields) for name, given in choices.columns.items()}
            self.kept = [_named(name, names) for name in kept]
            if twice := [name for name, count in Counter(names).items() if count > 1 and name in self.kept]:
                raise InvalidArgumentError(f"Several columns are named {quoted(twice[0])}. Leave it out of --keep.")
        with _naming(file.path, " To read an input from other columns, give --columns INPUT=COLUMN."):
            self.dense = DenseColumns(model, "predict", names, chosen)
            self.features = FeatureColumns(model, "predict" if model.outputs else "lookup", names, chosen)
        self.inputs = list({*self.dense.columns, *self.features.columns})
        self._places = {name: fields.get(name, (name, ())) for name in (*self.kept, *self.inputs)}
        kinds = [
            field_at(pa.nulls(0, file.schema.field(column).type), places).type
            for column, places in map(self._places.__getitem__, self.kept)
        ]
        self.kept_schema = pa.schema(zip(kept, kinds, strict=True))

    def batches(self, most_rows: int) -> Iterator[Any]:
        """Each field that is an input or is kept becomes a column."""
        for rows in self.file.batches({column for column, _ in self._places.values()}, most_rows, _VALUES_A_BATCH):
            yield pa.record_batch({name: field_at(rows[column], at) for name, (column, at) in self._places.items()})


def _fields_in(file: ParquetRows) -> dict[str, tuple[str, tuple[int, ...]]]:
    """By its dotted name, the column of each struct's field and its place there. A column of that name hides it."""
    return {
        name: (column.name, places)
        for column in file.schema
        for name, places in fields_of(column.name, column.type)
        if name not in file.schema.names
    }


@contextlib.contextmanager
def _naming(path: Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}{advice}") from None


def _named(name: str, names: list[str]) -> str:
    if (found := column_for(name, names, True)) is None:
        raise InvalidArgumentError(
            f"There is no column {quoted(name)}.{suggestion(name, names)} The columns are {listed(names)}."
        )
    return found


def _matching(patterns: Sequence[str], columns: list[str], fields: Iterable[str]) -> list[str]:
    """In the order of the patterns, and for one pattern in the file's. Letter case counts if a column has it.

    A pattern matches a struct's field only if it has a dot for each of the field's.
    """
    found: list[str] = []
    for pattern in patterns:
        names = [*columns, *(name for name in fields if "*" not in pattern or name.count(".") == pattern.count("."))]
        tried = names if "*" in pattern and pattern not in names else []
        matches = [name for name in tried if fnmatch.fnmatchcase(name, pattern)]
        matches = matches or [name for name in tried if fnmatch.fnmatchcase(name.lower(), pattern.lower())]
        found += matches or [_named(pattern, names)]
    return list(dict.fromkeys(found))


def _output_types(model: pb.ModelMetadata, features: FeatureColumns) -> dict[str, Any]:
    """An output with one value for each row is a plain column, and any other a column of lists."""
    types = {}
    for tensor in model.outputs:
        kind = pa.from_numpy_dtype(NUMPY_TYPES[tensor.dtype])
        is_one = all(size == 1 for size in tensor.shape[1:]) and tensor.shape[:1] in ([], [-1], [1])
        types[tensor.name] = kind if is_one else pa.list_(kind)
    pooled = [e.name for e in model.embeddings if e.feature in features.by_feature and e.pooling != "none"]
    if not (types or pooled):
        raise InvalidArgumentError("The model has no dense part, and none of the file's features is pooled.")
    return types or dict.fromkeys(pooled, pa.list_(pa.float32()))


def _by_row(array: np.ndarray, rows: int, name: str, kind: Any) -> np.ndarray:
    if (rows > 1 and array.shape[:1] != (rows,)) or (array.size != rows and not pa.types.is_list(kind)):
        raise InvalidArgumentError(
            f"The output {quoted(name)} has the shape {list(array.shape)} for {rows} row(s), so it is not a score "
            "of each. Name the others with --outputs."
        )
    return array.reshape(rows, array.size // rows)


def _column(matrix: np.ndarray, kind: Any) -> Any:
    values = pa.array(matrix.ravel())
    if not pa.types.is_list(kind):
        return values
    return pa.ListArray.from_arrays(np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1], values)


def _row_groups(batches: Iterable[Any]) -> Iterator[Any]:
    """A batch is too small to be a row group. Many small ones are joined early, as each takes memory of its own."""
    joined, recent, size_bytes = [], [], 0
    for batch in batches:
        recent.append(batch)
        size_bytes += batch.nbytes
        if len(recent) == _ROW_GROUP_BATCHES:
            joined += pa.Table.from_batches(recent).combine_chunks().to_batches()
            recent = []
        if size_bytes >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(joined + recent)
            joined, recent, size_bytes = [], [], 0
    if joined or recent:
        yield pa.Table.from_batches(joined + recent)
