"""A bundle's graph, cut into stages and ready to run."""

import contextlib
import copy
import functools
import logging
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import safetensors.torch
import torch

from ..bundle.documents import RESTORE
from ..bundle.folder import Bundle
from ..bundle.manifest import DenseSpec, DenseType, TensorSpec
from ..errors import BundleError, quoted
from ..graph.flat_bags import BagInputs, bag_inputs
from ..graph.hoisting.rewrite import ONCE
from ..graph.merging import merging_of
from ..graph.operators import name_of
from ..graph.precision import Converted, with_precision
from ..graph.program import Program, decode
from ..graph.simplify import simplified
from ..graph.stages import stages_of
from ..graph.stored import EMBEDDED_KINDS, Graph, GraphInput
from ..graph.wiring import check_wiring
from .chains import SharedLayers
from .compiled_program import REFUSALS, CompiledProgram, Costs
from .interpreter import Array
from .user_side import UserSide, UserSides

log = logging.getLogger(__name__)

# Of an output's largest value, between two back ends. In a lower precision, a last bit can decide a rounding.
_TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2, "int8": 5e-2}


class BackEnds(NamedTuple):
    """How many operators each back end runs."""

    onnx_runtime: int
    native: int
    pytorch: int
    reasons: list[str]  # Each clause says why an operator is left to PyTorch.


class DensePart:
    """`id_stages` compute the ids of each round of lookups, and calling the dense part runs the last stage.

    Most TorchRec models have that stage alone, and its inputs are then the graph's.
    """

    spec: DenseSpec  # What the runtime goes by. `load` sets it.
    obstacle: str | None = None  # To merging requests.
    user_sides: UserSides | None = None
    flat_bags: Sequence[BagInputs] = ()  # Those whose ids come from inputs without a batch axis.

    def __init__(
        self, graph: Graph, weights: dict[str, torch.Tensor], device: torch.device, dtype: DenseType = "fp32"
    ) -> None:
        self.inputs, self.device = graph.inputs, device
        self.dtype: DenseType = dtype if device.type == "cpu" else "fp32"
        self._promised: list[tuple[TensorSpec, np.dtype, torch.dtype, int]] = []
        self._sources = {node.name: node.source for node in graph.nodes if node.source}
        self._layers: SharedLayers = {}
        self._converted: Converted = {}
        program = decode(graph, weights, device)
        self._program = simplified(program) if device.type == "cpu" else program
        self._cut(self._program)

    @classmethod
    def load(cls, bundle: Bundle, device: torch.device, is_quiet: bool = False) -> "DensePart":
        assert bundle.manifest.dense
        with stored_dense_part(bundle) as (graph, weights):
            part = cls(graph, weights, device, bundle.manifest.dense.dtype)
            part.spec, part.obstacle, proof = merging_of(graph, weights, bundle.manifest)
            if flat := {spec.name for spec in part.spec.inputs if spec.shape[:1] < [-1] and spec.shape}:
                part.flat_bags = [bags._replace(ids=bags.ids & flat) for bags in bag_inputs(graph) if bags.ids & flat]
        if proof:
            program = functools.partial(simplified, part._program)
            part.user_sides = UserSides(program, graph.inputs, proof, bundle.manifest)
        part._promised = [
            (out, np.dtype(out.dtype), getattr(torch, out.dtype), math.prod(out.shape[1:])) for out in part.spec.outputs
        ]
        if not (part.spec.batchable or is_quiet):
            level = logging.INFO if part.spec.merge is False else logging.WARNING
            fields = {"model": bundle.name, "version": bundle.version, "reason": part.obstacle}
            log.log(level, "requests are not merged, which is slower", extra=fields)
        return part

    @property
    def stages(self) -> list[CompiledProgram]:
        return [*(compiled for _, compiled in self.id_stages), self.last_stage]

    def back_ends(self) -> BackEnds | None:
        """It is None until the last stage has run."""
        if self.last_stage.left is None:
            return None
        stages = [(stage.program.steps, stage.left) for stage in self.stages if stage.left is not None]
        reasons = [
            " ".join(filter(None, [name_of(step.operator), self._place(step.name), left[step.name]]))
            for steps, left in stages
            for step in steps
            if left.get(step.name)
        ]
        in_pytorch = sum(len(left) for _, left in stages)
        native, in_all = sum(stage.native for stage in self.stages), sum(len(steps) for steps, _ in stages)
        return BackEnds(in_all - native - in_pytorch, native, in_pytorch, list(dict.fromkeys(reasons)))

    def id_sources(self) -> set[str]:
        """Returns the dense inputs and the features that the graph computes ids from."""
        read = {name for stage, _ in self.id_stages for name in stage.program.inputs}
        read |= {name for stage, _ in self.id_stages for step in stage.lookups for name in step.operands()}
        return {item.source for item in self.inputs if item.name in read}

    def computing_once(self, side: UserSide, is_alone: bool) -> "DensePart":
        """This dense part in the form that computes the user's side once. It shares this one's weights."""
        program, known = side.programs.alone if is_alone else side.programs.merged, {i.name: i for i in self.inputs}
        part = copy.copy(self)
        part.inputs = [
            known.get(name.removesuffix(ONCE), GraphInput(name=name, kind="dense")).model_copy(update={"name": name})
            for name in program.inputs
        ]
        part._layers, part.user_sides = ChainMap(side.layers, self._layers), None
        part._cut(program)
        return part

    def _cut(self, program: Program) -> None:
        """Only the last stage takes a lower precision, so that the ids stay the model's."""
        stages = stages_of(program, [item.name for item in self.inputs if item.kind in EMBEDDED_KINDS])
        self.id_stages = [
            (stage, CompiledProgram(stage.program, self.device, self._layers, _TOLERANCES["fp32"]))
            for stage in stages[:-1]
        ]
        last = with_precision(stages[-1].program, self.dtype, self._converted)
        self.last_stage = CompiledProgram(last, self.device, self._layers, _TOLERANCES[self.dtype])

    def _place(self, step_name: str) -> str:
        source = self._sources.get(step_name.partition(".")[0])
        return f"({source})" if source else ""

    def __call__(self, inputs: Sequence[Array], samples: int = 1, costs: Costs | None = None) -> Sequence[Array]:
        """A merged batch's outputs are cut apart by their shapes, so a wrong shape would mix requests up."""
        outputs = self.last_stage(inputs, costs)
        for output, (spec, numpy_type, dtype, values_a_sample) in zip(outputs, self._promised, strict=False):
            if not (
                output.dtype == numpy_type
                if type(output) is np.ndarray
                else isinstance(output, torch.Tensor) and output.dtype == dtype and output.layout == torch.strided
            ):
                blame_bundle(spec)
            if not self.spec.batchable:
                continue
            varies = -1 in spec.shape[1:]
            if not (output.shape[:1] == (samples,) if varies else math.prod(output.shape) == samples * values_a_sample):
                if not (varies or list(output.shape[1:]) == spec.shape[1:]):
                    blame_bundle(spec)
                raise RuntimeError(
                    f"its output {quoted(spec.name)} has the shape {list(output.shape)} for {samples} sample(s). "
                    "Check that the bags' lengths are as the model expects them."
                )
        return outputs


@contextlib.contextmanager
def stored_dense_part(bundle: Bundle) -> Iterator[tuple[Graph, dict[str, torch.Tensor]]]:
    """Gives the graph and its weights. An operator that refuses its arguments in the block is the bundle's fault."""
    spec = bundle.manifest.dense
    assert spec
    graph = Graph.from_bytes(bundle.read(spec.graph), bundle.path / spec.graph.file)
    try:
        check_wiring(graph, bundle.manifest, spec)
        yield graph, safetensors.torch.load(bundle.read(spec.weights))
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (*REFUSALS, safetensors.SafetensorError) as error:
        raise BundleError(f"The dense part of {bundle.path} is not valid: {error!r}. {RESTORE}") from None


def blame_bundle(spec: TensorSpec) -> NoReturn:
    raise BundleError(
        f"The dense part's output {quoted(spec.name)} is not {spec.dtype} of the shape {spec.shape}. {RESTORE}"
    )
