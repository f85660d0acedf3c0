"""Captures the dense part with torch.export. Embeddings and raw features are the graph's inputs."""

import contextlib
import io
import itertools
import logging
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...bundle.manifest import TENSOR_TYPES, EmbeddingSpec, TensorSpec
from ...errors import ExportError, quoted
from ...graph.stored import Graph, GraphInput, InputKind
from ...system.torch_internals import TRACE_LOGGERS, line_of_guard, symbol_of, trace_placed_by
from .computed import ComputedLookups
from .decompositions import decompositions
from .lowering import lower
from .outputs import named_outputs
from .places import line_at, model_frame
from .recurrent import restore_layers
from .refusals import explain, explain_difference, explain_fixed_size
from .rewrites import traceable_calls
from .samples import TRACE_SAMPLES, Samples, Sizes
from .scalars import symbolic_scalars
from .sizes import BY_SAMPLE, Axis, InputKey, InputSizes, assumptions, axes_of_columns, input_nodes

_LARGEST_PROBE = 1 << 14
_MOST_PROBES = 8


@dataclass(frozen=True)
class GraphValues:
    """Holds the graph's inputs while the graph is being traced."""

    tensors: dict[tuple[InputKind, str], torch.Tensor]
    pooled_columns: dict[str, slice]
    computed: ComputedLookups

    def dense(self, name: str) -> torch.Tensor:
        return self.tensors["dense", name]

    def get(self, kind: InputKind, source: str) -> torch.Tensor:
        return self.tensors[kind, source]

    def pooled(self, first: str, last: str) -> torch.Tensor:
        """Returns the pooled embeddings from `first` to `last`, side by side."""
        matrix = self.tensors["pooled", ""]
        start, stop = self.pooled_columns[first].start, self.pooled_columns[last].stop
        return matrix if stop - start == matrix.shape[1] else matrix[:, start:stop].contiguous()


@dataclass(frozen=True)
class TracedDense:
    graph: Graph
    weights: dict[str, torch.Tensor]
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    has_row_for_each_sample: bool
    untraced_sizes: list[Sizes]
    sizes: InputSizes
    computed: list[EmbeddingSpec]  # These are the graph's lookup nodes.
    is_half: bool  # Some of its arithmetic is in 16-bit floats.
    likely_fault: str  # This is what to say if the bundle answers otherwise than the model.
    sources: list[torch.Tensor]  # These are the model's tensors that `weights` were made from.


class TableRewriter(Protocol):
    """Finds the lookups of tables whose weights are placeholders in the traced model."""

    def rewrite(self, program: torch.export.ExportedProgram, computed: ComputedLookups) -> None: ...

    def dense_weight(self, tensor: torch.Tensor) -> torch.Tensor: ...


class _Flat(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, run: Callable[..., tuple[torch.Tensor, ...]]) -> None:
        super().__init__()
        self.model = model
        self._run = run

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return self._run(tensors)


def trace_dense(
    model: torch.nn.Module,
    call: Callable[[GraphValues], Any],
    example: Samples,
    embeddings: list[EmbeddingSpec],
    dims: dict[str, int],
    may_vary: Collection[Axis] = (),
    tables: TableRewriter | None = None,
) -> TracedDense:
    """`call` runs `model`, which holds the weights, on the graph's inputs.

    `embeddings` are those of the request's features, and `dims` maps each table to its dimension. Every input's
    first axis may vary, and so may the axes in `may_vary`.
    """
    columns, width = {}, 0
    for embedding in embeddings:
        if embedding.pooling != "none":
            columns[embedding.name] = slice(width, width := width + dims[embedding.table])
    inputs = _example_tensors(example, embeddings, dims, width)
    keys = list(inputs)
    names: list[str] = []
    size_branches: list[str] = []
    computed = ComputedLookups()
    _restore_parameters(model)

    def run(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        with traceable_calls(), symbolic_scalars(size_branches):
            outputs = named_outputs(call(GraphValues(dict(zip(keys, tensors, strict=True)), columns, computed)))
        names[:] = outputs
        return tuple(outputs.values())

    def trace(free: Collection[Axis]) -> torch.export.ExportedProgram:
        shapes = [
            {axis: torch.export.Dim.AUTO for axis in range(tensor.ndim) if not axis or (key, axis) in free}
            for key, tensor in inputs.items()
        ]
        return torch.export.export(_Flat(model, run), (list(inputs.values()),), dynamic_shapes=(shapes,))

    try:
        with (
            _quiet(),
            trace_placed_by(model_frame),
            torch.no_grad(),
            torch.jit.optimized_execution(False),  # TorchScript's optimizer would read the sizes, and so fix them.
            sdpa_kernel(SDPBackend.MATH),  # So would the choice of a kernel, which the server makes anew.
        ):
            program = _with_free_axes(trace, set(may_vary), keys, example)
            untraced_sizes = _untraced_sizes(program, keys, embeddings, example)
            assumed = assumptions(program)
            if tables:
                tables.rewrite(program, computed)
            program = program.run_decompositions(decompositions())
            restore_layers(program.graph)
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(explain(error, model)) from error

    placeholders = dict(zip(keys, input_nodes(program), strict=True))
    declared = [GraphInput(name=node.name, kind=kind, source=source) for (kind, source), node in placeholders.items()]
    sources: list[torch.Tensor] = []

    def stored(tensor: torch.Tensor) -> torch.Tensor:
        sources.append(tensor)
        return tables.dense_weight(tensor) if tables else tensor

    graph, weights, results = lower(program, declared, stored)
    graph, lookups = computed.named(graph, [*example.sparse, *(embedding.name for embedding in embeddings)])
    sizes = InputSizes(placeholders, graph, results, assumed(), example)

    first_sizes = {key: node.meta["val"].shape[0] for key, node in placeholders.items() if node.meta["val"].ndim}
    for key, size in first_sizes.items():
        must_vary = key[0] != "dense" or key[1] not in example.unbatched
        if must_vary and _is_fixed(program, size, sizes.is_watched(size)):
            _refuse_fixed(key, size, placeholders[key].meta["val"], model)
    batch_sizes = {str(size) for key, size in first_sizes.items() if _is_by_sample(key, sizes.example)}
    return TracedDense(
        graph,
        weights,
        [_spec(i.source, inputs["dense", i.source], sizes.shape(i.source)) for i in graph.inputs if i.kind == "dense"],
        [
            _spec(name, result, [size if type(size) is int else -1 for size in result.shape])
            for name, result in zip(names, results, strict=True)
        ],
        all(result.ndim and str(result.shape[0]) in batch_sizes for result in results),
        untraced_sizes,
        sizes,
        lookups,
        any(getattr(n.meta.get("val"), "dtype", None) in (torch.float16, torch.bfloat16) for n in program.graph.nodes),
        explain_difference(size_branches),
        sources,
    )


def _with_free_axes(
    trace: Callable[[Collection[Axis]], torch.export.ExportedProgram],
    may_vary: set[Axis],
    keys: list[InputKey],
    example: Samples,
) -> torch.export.ExportedProgram:
    """Traces with those axes free that the model neither fixes nor takes apart as columns."""
    if may_vary:
        try:
            program = trace(may_vary)
        except ExportError:
            raise
        except Exception:  # Some code takes sizes only as plain numbers.
            return trace(())
        if not (columns := axes_of_columns(program, keys, example)):
            return program
        may_vary -= columns
    return trace(may_vary)


def _is_by_sample(key: InputKey, example: Samples) -> bool:
    return key[0] in BY_SAMPLE or (key[0] == "dense" and key[1] not in example.unbatched)


def _restore_parameters(model: torch.nn.Module) -> None:
    """A copied TorchScript module has plain tensors for its parameters, which torch.export refuses."""
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            for name, tensor in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(tensor.detach(), requires_grad=False))


def _example_tensors(
    example: Samples, embeddings: list[EmbeddingSpec], dims: dict[str, int], pooled_width: int
) -> dict[tuple[InputKind, str], torch.Tensor]:
    batch = example.tiled(TRACE_SAMPLES)
    batch = batch.with_lengths({name: np.maximum(bags.lengths, 1) for name, bags in batch.sparse.items()})
    flat = {
        name: batch.dense[name].shape for bounds in batch.boundaries.values() for name in (bounds.values, *bounds.flat)
    }
    batch = batch.reshaped({name: [2, *shape[1:]] for name, shape in flat.items() if shape[0] < 2})
    arrays: dict[tuple[InputKind, str], np.ndarray] = {("dense", n): a for n, a in batch.dense.items()}
    if example.sparse:
        arrays["pooled", ""] = np.zeros((batch.size, pooled_width), np.float32)
    for name, (values, lengths, weights) in batch.sparse.items():
        arrays["values", name], arrays["lengths", name] = values.astype(np.int64), lengths.astype(np.int64)
        if weights is not None:
            arrays["weights", name] = weights
    for embedding in embeddings:
        if embedding.pooling == "none":
            shape = (len(batch.sparse[embedding.feature].values), dims[embedding.table])
            arrays["rows", embedding.name] = np.zeros(shape, np.float32)
    return {key: torch.tensor(array) for key, array in arrays.items()}


def _is_fixed(program: torch.export.ExportedProgram, size: Any, is_watched: bool) -> bool:
    """A trace that holds for some sizes only would give wrong answers for the others, unless it `is_watched`."""
    if type(size) is int or size.node.expr.is_number:
        return True
    bounds = [program.range_constraints.get(symbol) for symbol in size.node.expr.free_symbols]
    return not is_watched and any(bound and (bound.lower > 2 or bound.upper < 2**24) for bound in bounds)


def _refuse_fixed(key: InputKey, size: Any, fake: Any, model: torch.nn.Module) -> NoReturn:
    what = "the batch size" if key[0] in (*BY_SAMPLE, "dense") else f"the number of ids of {quoted(key[1])}"
    shape_env, symbols = fake.fake_mode.shape_env, free_symbols(size)
    guards = [g for g in shape_env.guards if not symbols or symbols & shape_env.replace(g.expr).free_symbols]
    assumed = [(guard.expr, line_at(*line)) for guard in guards if (line := line_of_guard(guard))]
    raise ExportError(explain_fixed_size(what, assumed, model))


def _untraced_sizes(
    program: torch.export.ExportedProgram, inputs: list[InputKey], embeddings: list[EmbeddingSpec], example: Samples
) -> list[Sizes]:
    """Returns input sizes that break the trace's assumptions. Most are harmless, so the bundle check tries them."""
    fakes = [node.meta["val"] for node in input_nodes(program)]
    feature_of = {embedding.name: embedding.feature for embedding in embeddings}
    counted: dict[Any, str | None] = {}  # A symbol counts one feature's ids, or the samples (None).
    for (kind, source), fake in zip(inputs, fakes, strict=True):
        if fake.ndim and isinstance(size := fake.shape[0], torch.SymInt):
            if _is_by_sample((kind, source), example):
                counted[symbol_of(size)] = None
            elif feature := {"rows": feature_of, "dense": example.by_id}.get(kind, {source: source}).get(source):
                counted[symbol_of(size)] = feature

    found: list[Sizes] = []
    for assumed in dict.fromkeys(guard.expr for guard in fakes[0].fake_mode.shape_env.guards) if counted else ():
        if not assumed.free_symbols <= counted.keys():
            continue
        counted_by = {symbol: counted[symbol] for symbol in assumed.free_symbols}
        features = sorted({name for name in counted_by.values() if name})
        near = {abs(int(atom)) + step for atom in assumed.atoms() if atom.is_Integer for step in (-1, 0, 1)}
        numbers = sorted(n for n in near | {2, 3, 4, TRACE_SAMPLES} if 2 <= n <= _LARGEST_PROBE)
        for samples, count, varied in itertools.product(
            numbers, numbers if features else [0], (features, features[:1])
        ):
            sizes = Sizes(samples, dict.fromkeys(varied, count))
            if not _holds(assumed, {s: sizes.ids.get(name or "", samples) for s, name in counted_by.items()}):
                found += [] if sizes in found else [sizes]
                break
    return found[:_MOST_PROBES]


def _holds(assumed: Any, sizes: dict[Any, int]) -> bool:
    try:
        return bool(assumed.subs(sizes))
    except ZeroDivisionError:  # There may be too few ids for one bag of a fixed length.
        return False


def _spec(name: str, tensor: torch.Tensor, shape: list[int]) -> TensorSpec:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in TENSOR_TYPES:
        raise ExportError(f"{quoted(name)} is {dtype}, which cannot be sent. Use one of {', '.join(TENSOR_TYPES)}.")
    return TensorSpec(name=name, dtype=dtype, shape=shape)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """torch.export's warnings and graph dumps are about the wrapper made here, and are nothing a user can act on."""
    levels = {logger: logger.level for logger in map(logging.getLogger, TRACE_LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
