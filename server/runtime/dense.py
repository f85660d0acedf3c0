"""Runs a bundle's dense graph."""

import bisect
import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import safetensors.torch
import torch

from ..bundle.documents import RESTORE
from ..bundle.folder import Bundle
from ..bundle.graph import Graph
from ..errors import BundleError
from . import linear
from .scripting import scripted
from .steps import Interpreter, decode
from .tuning import simplified

Runner = Callable[..., Sequence[torch.Tensor]]


class _Variant(NamedTuple):
    fast: Runner | None
    plain: Runner


class DenseProgram:
    """On the CPU there is a variant for each range of batch sizes, with the weights laid out as is fastest there."""

    def __init__(self, graph: Graph, weights: dict[str, torch.Tensor], device: torch.device) -> None:
        self.inputs = graph.inputs
        program = decode(graph, weights, device)
        on_cpu = device.type == "cpu"
        programs = linear.programs_by_size(simplified(program)) if on_cpu else {1: program}
        self._first_sizes = list(programs)
        self._variants = [_Variant(scripted(own) if on_cpu else None, Interpreter(own)) for own in programs.values()]

    @classmethod
    def load(cls, bundle: Bundle, device: torch.device) -> "DenseProgram":
        spec = bundle.manifest.dense
        assert spec
        graph = Graph.from_bytes(bundle.read(spec.graph), bundle.path / spec.graph.file)
        try:
            return cls(graph, safetensors.torch.load(bundle.read(spec.weights)), device)
        except (LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise BundleError(f"The dense part of {bundle.path} is not valid: {error!r}. {RESTORE}") from None

    @property
    def is_scripted(self) -> bool:
        return all(variant.fast for variant in self._variants)

    def __call__(self, inputs: Sequence[torch.Tensor], samples: int = 1) -> Sequence[torch.Tensor]:
        fast, plain = self._variants[bisect.bisect(self._first_sizes, samples, lo=1) - 1]
        with torch.inference_mode():
            if fast:
                # Its errors come wrapped in a graph dump. The plain run gives the operator's own.
                with contextlib.suppress(RuntimeError):
                    return fast(*inputs)
            return plain(*inputs)
