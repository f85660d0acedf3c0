"""A bundle's graph, cut into stages and ready to run."""

import bisect
import contextlib
import copy
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import safetensors.torch
import torch

from ..bundle.documents import RESTORE
from ..bundle.folder import Bundle
from ..bundle.manifest import DenseSpec, TensorSpec
from ..errors import BundleError, quoted
from ..graph.flat_bags import BagInputs, bag_inputs
from ..graph.guards import guarded
from ..graph.hoisting.rewrite import ONCE
from ..graph.merging import merging_of
from ..graph.program import Program, decode
from ..graph.simplify import simplified
from ..graph.stages import stages_of
from ..graph.stored import EMBEDDED_KINDS, Graph, GraphInput
from ..graph.wiring import check_wiring
from ..system.torch_internals import inference_mode
from . import linear
from .back_ends import BACK_ENDS
from .interpreter import Interpreter
from .user_side import UserSide, UserSides

log = logging.getLogger(__name__)

# What operators raise for arguments that they do not take.
_REFUSALS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class CompiledProgram:
    """On the CPU there is a variant for each range of batch sizes, with the weights in the fastest format for it."""

    def __init__(
        self, program: Program, device: torch.device, on_refusal: Callable[[str], object], copies: linear.Copies
    ) -> None:
        self.inputs, program = program.inputs, guarded(program)
        programs = linear.programs_by_size(program, copies) if device.type == "cpu" else {1: program}
        self._first_sizes = list(programs)
        self._variants = []
        for variant in programs.values():
            runners = (back_end(variant, on_refusal) for back_end in BACK_ENDS.get(device.type, ()))
            self._variants.append((next(filter(None, runners), None), Interpreter(variant)))

    def __call__(self, inputs: Sequence[torch.Tensor], samples: int) -> Sequence[torch.Tensor]:
        """A RuntimeError or an IndexError means that the program does not take these inputs."""
        compiled, interpreted = self._variants[bisect.bisect(self._first_sizes, samples, lo=1) - 1]
        with inference_mode(True):
            try:
                if compiled:
                    return compiled(*inputs)
            except RuntimeError:  # It comes wrapped in a graph dump. The interpreter gives the operator's message.
                pass
            try:
                return interpreted(*inputs)
            except (RuntimeError, IndexError):
                raise
            except _REFUSALS as error:  # Arithmetic on sizes is Python's.
                raise RuntimeError(repr(error)) from None


class DensePart:
    """`id_stages` compute the ids of each round of lookups, and calling the dense part runs the last stage.

    Most TorchRec models have that stage alone, and its inputs are then the graph's.
    """

    spec: DenseSpec  # What the runtime goes by. `load` sets it.
    user_sides: UserSides | None = None
    flat_bags: Sequence[BagInputs] = ()  # Those whose ids come from inputs without a batch axis.

    def __init__(self, graph: Graph, weights: dict[str, torch.Tensor], device: torch.device) -> None:
        self.inputs = graph.inputs
        self._promised: list[tuple[TensorSpec, torch.dtype, int]] = []
        self._device = device
        self._copies: linear.Copies = {}
        program = decode(graph, weights, device)
        self._program = simplified(program) if device.type == "cpu" else program
        self._compile(self._program)

    @classmethod
    def load(cls, bundle: Bundle, device: torch.device) -> "DensePart":
        with stored_dense_part(bundle) as (graph, weights):
            part = cls(graph, weights, device)
            part.spec, obstacle, proof = merging_of(graph, weights, bundle.manifest)
            if flat := {spec.name for spec in part.spec.inputs if spec.shape[:1] < [-1] and spec.shape}:
                part.flat_bags = [bags._replace(ids=bags.ids & flat) for bags in bag_inputs(graph) if bags.ids & flat]
        if proof:
            program = functools.partial(simplified, part._program)
            part.user_sides = UserSides(program, graph.inputs, proof, bundle.manifest)
        part._promised = [(out, getattr(torch, out.dtype), math.prod(out.shape[1:])) for out in part.spec.outputs]
        fields = {"model": bundle.name, "version": bundle.version}
        if not part.spec.batchable:
            level = logging.INFO if part.spec.merge is False else logging.WARNING
            log.log(level, "requests are not merged, which is slower", extra=fields | {"reason": obstacle})
        if part._refusals:
            fields["error"] = part._refusals[0]
            log.warning("the dense part runs operator by operator, which is slower", extra=fields)
        return part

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
        part._copies, part.user_sides = dict(self._copies), None
        part._compile(program)
        return part

    def _compile(self, program: Program) -> None:
        embedded = [item.name for item in self.inputs if item.kind in EMBEDDED_KINDS]
        self._refusals: list[str] = []
        stages = [
            (stage, CompiledProgram(stage.program, self._device, self._refusals.append, self._copies))
            for stage in stages_of(program, embedded)
        ]
        self.id_stages, self.last_stage = stages[:-1], stages[-1][1]
        self.slow_path = "plain_interpreter" if self._refusals else ""

    def __call__(self, inputs: Sequence[torch.Tensor], samples: int = 1) -> Sequence[torch.Tensor]:
        """A merged batch's outputs are cut apart by their shapes, so a wrong shape would mix requests up."""
        outputs = self.last_stage(inputs, samples)
        for output, (spec, dtype, values_a_sample) in zip(outputs, self._promised, strict=False):
            if not (isinstance(output, torch.Tensor) and output.dtype == dtype and output.layout == torch.strided):
                _blame_bundle(spec)
            if not self.spec.batchable:
                continue
            varies = -1 in spec.shape[1:]
            if not (output.shape[:1] == (samples,) if varies else output.numel() == samples * values_a_sample):
                if not (varies or list(output.shape[1:]) == spec.shape[1:]):
                    _blame_bundle(spec)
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
    except (*_REFUSALS, safetensors.SafetensorError) as error:
        raise BundleError(f"The dense part of {bundle.path} is not valid: {error!r}. {RESTORE}") from None


def _blame_bundle(spec: TensorSpec) -> NoReturn:
    raise BundleError(
        f"The dense part's output {quoted(spec.name)} is not {spec.dtype} of the shape {spec.shape}. {RESTORE}"
    )
