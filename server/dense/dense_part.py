"""Runs a bundle's dense graph."""

import bisect
import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import safetensors.torch
import torch

from ..bundle.documents import RESTORE
from ..bundle.folder import Bundle
from ..bundle.manifest import DenseSpec, Manifest
from ..errors import BundleError, quoted
from ..graph.program import Interpreter, decode
from ..graph.simplify import simplified
from ..graph.stored import Graph
from . import linear
from .torchscript import scripted

log = logging.getLogger(__name__)

Runner = Callable[..., Sequence[torch.Tensor]]
_MOST_VALUES_A_SAMPLE = 1 << 24
_MOST_AXES = 16
# What operators raise for arguments that they do not take.
_REFUSALS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class _Variant(NamedTuple):
    fast: Runner | None
    plain: Runner


class DenseProgram:
    """On the CPU there is a variant for each range of batch sizes, with the weights laid out as is fastest there."""

    def __init__(self, graph: Graph, weights: dict[str, torch.Tensor], device: torch.device) -> None:
        self.inputs = graph.inputs
        self._promised: DenseSpec | None = None
        program = decode(graph, weights, device)
        on_cpu = device.type == "cpu"
        programs = linear.programs_by_size(simplified(program)) if on_cpu else {1: program}
        self._first_sizes = list(programs)
        self._refusals: list[str] = []
        self._variants = [
            _Variant(scripted(own, self._refusals.append) if on_cpu else None, Interpreter(own))
            for own in programs.values()
        ]
        self.slow_path = "plain_interpreter" if self._refusals else ""

    @classmethod
    def load(cls, bundle: Bundle, device: torch.device) -> "DenseProgram":
        spec = bundle.manifest.dense
        assert spec
        graph = Graph.from_bytes(bundle.read(spec.graph), bundle.path / spec.graph.file)
        try:
            _check_wiring(graph, bundle.manifest, spec)
            program = cls(graph, safetensors.torch.load(bundle.read(spec.weights)), device)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except (*_REFUSALS, safetensors.SafetensorError) as error:
            raise BundleError(f"The dense part of {bundle.path} is not valid: {error!r}. {RESTORE}") from None
        program._promised = spec
        if program._refusals:
            fields = {"model": bundle.name, "version": bundle.version, "error": program._refusals[0]}
            log.warning("the dense part runs operator by operator, which is slower", extra=fields)
        return program

    @property
    def is_scripted(self) -> bool:
        return all(variant.fast for variant in self._variants)

    def __call__(self, inputs: Sequence[torch.Tensor], samples: int = 1) -> Sequence[torch.Tensor]:
        """A RuntimeError or an IndexError means that the graph does not take these inputs."""
        try:
            outputs = self._run(inputs, samples)
        except (RuntimeError, IndexError):
            raise
        except _REFUSALS as error:  # Arithmetic on sizes is Python's.
            raise RuntimeError(repr(error)) from None
        if self._promised:
            _check_outputs(outputs, self._promised, samples)
        return outputs

    def _run(self, inputs: Sequence[torch.Tensor], samples: int) -> Sequence[torch.Tensor]:
        fast, plain = self._variants[bisect.bisect(self._first_sizes, samples, lo=1) - 1]
        with torch.inference_mode():
            if fast:
                # Its errors come wrapped in a graph dump. The plain run gives the operator's own.
                with contextlib.suppress(RuntimeError):
                    return fast(*inputs)
            return plain(*inputs)


def _check_wiring(graph: Graph, manifest: Manifest, spec: DenseSpec) -> None:
    features = {feature.name for feature in manifest.features if feature.required}
    sources = {
        "dense": {own.name for own in spec.inputs},
        "rows": {embedding.name for embedding in manifest.embeddings if embedding.pooling == "none"},
        "values": features,
        "lengths": features,
        "weights": {feature.name for feature in manifest.features if feature.required and feature.weighted},
    }
    for item in graph.inputs:
        if item.kind != "pooled" and item.source not in sources[item.kind]:
            raise ValueError(f"it reads the {item.kind} of {quoted(item.source)}, which the manifest lacks")
    for rule in spec.merge_rules:
        if not {rule.feature, rule.as_long_as or rule.feature} <= features:
            raise ValueError(f"the rule for merging {quoted(rule.feature)} names a feature that the manifest lacks")
    if len(graph.outputs) != len(spec.outputs):
        raise ValueError(f"it has {len(graph.outputs)} outputs, and the manifest has {len(spec.outputs)}")
    for own in spec.inputs + (spec.outputs if spec.batchable else []):
        if own.shape[:1] != [-1] or -1 in own.shape[1:]:
            raise ValueError(f"the shape of {quoted(own.name)} must vary in its first size alone")
        if len(own.shape) > _MOST_AXES or math.prod(filter(None, own.shape[1:])) > _MOST_VALUES_A_SAMPLE:
            raise ValueError(f"{quoted(own.name)} has more than {_MOST_AXES} axes or {_MOST_VALUES_A_SAMPLE} values")


def _check_outputs(outputs: Sequence[object], spec: DenseSpec, samples: int) -> None:
    """A merged batch's outputs are cut apart by their shapes, so a wrong one would mix requests up."""
    for output, own in zip(outputs, spec.outputs, strict=True):
        kind = (getattr(torch, own.dtype), torch.strided)
        if isinstance(output, torch.Tensor) and (output.dtype, output.layout) == kind:
            if not spec.batchable or output.numel() == samples * math.prod(own.shape[1:]):
                continue
            if list(output.shape[1:]) == own.shape[1:]:  # Only the number of rows is wrong.
                raise RuntimeError(
                    f"its output {quoted(own.name)} has the shape {list(output.shape)} for {samples} sample(s). "
                    "Check that the bags' lengths are as the model expects them."
                )
        raise BundleError(
            f"The dense part's output {quoted(own.name)} is not {own.dtype} of the shape {own.shape}. {RESTORE}"
        )
