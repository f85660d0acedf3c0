"""Captures the dense part with torch.export. Embeddings and raw features are the graph's inputs."""

import contextlib
import io
import itertools
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from ...bundle.manifest import TENSOR_TYPES, EmbeddingSpec, TensorSpec
from ...errors import ExportError, quoted
from ...graph.stored import Graph, GraphInput, InputKind
from .decompositions import decompositions
from .lowering import lower
from .outputs import named_outputs
from .samples import Samples, Sizes

# torch.export treats sizes of 0 and 1 as constants, so the example is repeated to this many samples.
_TRACE_SAMPLES = 11
_BY_SAMPLE = ("dense", "pooled", "lengths")
_LARGEST_PROBE = 1 << 14
_MOST_PROBES = 8


@dataclass(frozen=True)
class GraphValues:
    """Holds the graph's inputs while the graph is being traced."""

    tensors: dict[tuple[InputKind, str], torch.Tensor]
    pooled_columns: dict[str, slice]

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
) -> TracedDense:
    """`call` runs `model`, which holds the weights, on the graph's inputs. `dims` maps each table to its dimension."""
    columns, width = {}, 0
    for embedding in embeddings:
        if embedding.pooling != "none":
            columns[embedding.name] = slice(width, width := width + dims[embedding.table])
    inputs = _example_tensors(example, embeddings, dims, width)
    names: list[str] = []
    _restore_parameters(model)

    def run(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        outputs = named_outputs(call(GraphValues(dict(zip(inputs, tensors, strict=True)), columns)))
        names[:] = outputs
        return tuple(outputs.values())

    try:
        # TorchScript's optimizer would read the sizes, and so fix them.
        with _quiet(), torch.no_grad(), torch.jit.optimized_execution(False):
            shapes = ([{0: torch.export.Dim.AUTO} for _ in inputs],)
            program = torch.export.export(_Flat(model, run), (list(inputs.values()),), dynamic_shapes=shapes)
            untraced_sizes = _untraced_sizes(program, list(inputs), embeddings)
            program = program.run_decompositions(decompositions())
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(_explain(error, model)) from error

    by_name = {node.name: node for node in program.graph.nodes}
    placeholders = [by_name[cast(str, name)] for name in program.graph_signature.user_inputs]
    sizes = {key: node.meta["val"].shape[0] for key, node in zip(inputs, placeholders, strict=True)}
    for key, size in sizes.items():
        _check_is_free(program, key, size, model)
    batch_sizes = {str(size) for (kind, _), size in sizes.items() if kind in _BY_SAMPLE}

    declared = [GraphInput(name=n.name, kind=k, source=s) for (k, s), n in zip(inputs, placeholders, strict=True)]
    graph, weights, results = lower(program, declared)
    return TracedDense(
        graph,
        weights,
        [_spec(i.source, inputs["dense", i.source], by_sample=True) for i in graph.inputs if i.kind == "dense"],
        [_spec(name, result, by_sample=False) for name, result in zip(names, results, strict=True)],
        all(
            result.ndim and str(result.shape[0]) in batch_sizes and all(type(n) is int for n in result.shape[1:])
            for result in results
        ),
        untraced_sizes,
    )


def _restore_parameters(model: torch.nn.Module) -> None:
    """A copied TorchScript module has plain tensors for its parameters, which torch.export refuses."""
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            for name, tensor in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(tensor.detach(), requires_grad=False))


def _example_tensors(
    example: Samples, embeddings: list[EmbeddingSpec], dims: dict[str, int], pooled_width: int
) -> dict[tuple[InputKind, str], torch.Tensor]:
    batch = example.tiled(_TRACE_SAMPLES)
    batch = batch.with_lengths({name: np.maximum(bags.lengths, 1) for name, bags in batch.sparse.items()})
    arrays: dict[tuple[InputKind, str], np.ndarray] = {("dense", n): a for n, a in batch.dense.items()}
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


def _check_is_free(
    program: torch.export.ExportedProgram, key: tuple[InputKind, str], size: Any, model: torch.nn.Module
) -> None:
    """A trace that holds for some sizes only would give wrong answers for the others."""
    fixed = type(size) is int or size.node.expr.is_number
    if not fixed:
        bounds = [program.range_constraints.get(symbol) for symbol in size.node.expr.free_symbols]
        fixed = any(bound and (bound.lower > 2 or bound.upper < 2**24) for bound in bounds)
    if fixed:
        what = "the batch size" if key[0] in _BY_SAMPLE else f"the number of ids of {quoted(key[1])}"
        scripted = [path for path, module in model.named_modules() if isinstance(module, torch.jit.ScriptModule)]
        advice = (
            f" TorchScript fixes any size that it reads, so give {quoted(scripted[0] or 'dense')} as it was before "
            "torch.jit.script or torch.jit.trace."
            if scripted
            else ""
        )
        raise ExportError(
            f"The model's forward fixes or branches on {what}, so its trace would not hold for other requests. "
            f"Use x.shape[0] instead of len(x) or a stored size, and torch.where instead of an `if` on a size.{advice}"
        )


def _untraced_sizes(
    program: torch.export.ExportedProgram, inputs: list[tuple[InputKind, str]], embeddings: list[EmbeddingSpec]
) -> list[Sizes]:
    """Returns input sizes that break the trace's assumptions. Most are harmless, so the bundle check tries them."""
    by_name = {node.name: node for node in program.graph.nodes}
    fakes = [by_name[cast(str, name)].meta["val"] for name in program.graph_signature.user_inputs]
    feature_of = {embedding.name: embedding.feature for embedding in embeddings}
    counted: dict[Any, str | None] = {}  # A symbol counts one feature's ids, or the samples (None).
    for (kind, source), fake in zip(inputs, fakes, strict=True):
        if isinstance(size := fake.shape[0], torch.SymInt):
            counted[size.node._expr] = None if kind in _BY_SAMPLE else feature_of[source] if kind == "rows" else source

    found: list[Sizes] = []
    for assumed in dict.fromkeys(guard.expr for guard in fakes[0].fake_mode.shape_env.guards):
        if not assumed.free_symbols <= counted.keys():
            continue
        counted_by = {symbol: counted[symbol] for symbol in assumed.free_symbols}
        features = sorted({name for name in counted_by.values() if name})
        near = {abs(int(atom)) + step for atom in assumed.atoms() if atom.is_Integer for step in (-1, 0, 1)}
        numbers = sorted(n for n in near | {2, 3, 4, _TRACE_SAMPLES} if 2 <= n <= _LARGEST_PROBE)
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


def _spec(name: str, tensor: torch.Tensor, by_sample: bool) -> TensorSpec:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in TENSOR_TYPES:
        raise ExportError(f"{quoted(name)} is {dtype}, which cannot be sent. Use one of {', '.join(TENSOR_TYPES)}.")
    shape = [size if type(size) is int else -1 for size in tensor.shape]
    return TensorSpec(name=name, dtype=dtype, shape=[-1, *shape[1:]] if by_sample else shape)


def _explain(error: Exception, model: torch.nn.Module) -> str:
    paths = {id(module): path for path, module in model.named_modules()}
    place = "the model"
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_locals.get(next(iter(frame.f_code.co_varnames), ""))  # The first argument is `self`.
        if id(module) in paths and frame.f_code.co_name == "forward":
            name = f"module {quoted(paths[id(module)])}" if paths[id(module)] else "the model's forward"
            place = f"{name} ({type(module).__name__}, {frame.f_code.co_filename}:{line})"
    lines = str(error).strip().splitlines() or [""]
    if "TorchScript interpreter" in lines[0]:  # TorchScript's traceback comes first, and then the cause.
        place += ", in TorchScript code"
        lines = [line.removeprefix("RuntimeError: ") for line in lines if re.match(r"\w+Error: ", line)] or lines
    reason = lines[0][:300]
    return (
        f"torch.export cannot trace {place}. {type(error).__name__}: {reason}\n"
        "The dense part must be tensor operations only: no `if` or loop on a tensor's values (use torch.where "
        "or a mask), and no int(), .item(), .tolist() or numpy, so pad sequences to a constant length. Rewrite that "
        "module, or export a wrapper that stops before it and do the rest in the client."
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """torch.export's warnings and graph dumps are about the wrapper made here, and are nothing a user can act on."""
    names = ("torch._export.non_strict_utils", "torch.fx._symbolic_trace", "torch.fx.experimental.symbolic_shapes")
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
