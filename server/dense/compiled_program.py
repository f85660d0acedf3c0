"""One stage of a graph, on the fastest back ends that give PyTorch's answers."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
import torch

from ..graph.guards import guarded
from ..graph.precision import bf16_linear
from ..graph.program import Program
from .chains import SharedLayers
from .interpreter import Array, Interpreter, as_array, as_tensor
from .onnx_runtime.parts import Parts

log = logging.getLogger(__name__)

# What operators raise for arguments that they do not take.
REFUSALS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
SLOW_PATH = "plain_interpreter"
_MOST_TRIES = 8


class Costs(Protocol):
    slow_path: str


class CompiledProgram:
    """On the CPU, its first run is in PyTorch, which shows the type of every value and an answer to compare with.

    `left` then has the steps that stay in PyTorch, each with its reason if it has one. It is None until then.
    """

    def __init__(self, program: Program, device: torch.device, shared: SharedLayers, tolerance: float) -> None:
        self.inputs, self.program = program.inputs, guarded(program, device)
        self._shared, self._tolerance = shared, tolerance
        self._interpreter = Interpreter(self.program)
        self._fast: Callable[..., Sequence[Array]] | None = None
        self.left: dict[str, str] | None = None if device.type == "cpu" else self._all("")
        self._untried: Parts | None = None
        self._compiling, self._tries = threading.Lock(), 0
        self.native = 0  # The number of steps whose work a native kernel does.
        self._is_slow = self._has_warned = False

    def __call__(self, inputs: Sequence[Array], costs: Costs | None = None) -> Sequence[Array]:
        """A RuntimeError or an IndexError means that the program does not take these inputs."""
        if self._fast is None:
            if costs and self._is_slow:
                costs.slow_path = SLOW_PATH
            return self._interpret(inputs) if self.left is not None else self._compile(inputs)
        try:
            return self._fast(*inputs)
        except REFUSALS as error:
            cause = str(error)[:200]
        outputs = self._interpret(inputs)  # If the inputs are at fault, this gives the operator's own message.
        if costs:
            costs.slow_path = SLOW_PATH
        if not self._has_warned:
            self._has_warned = True
            log.warning("ONNX Runtime refused a batch that PyTorch then ran, which is slower", extra={"error": cause})
        return outputs

    def _interpret(self, inputs: Sequence[Array], types: dict[str, Any] | None = None) -> Sequence[Array]:
        try:
            return self._interpreter(*inputs, types=types)
        except (RuntimeError, IndexError):
            raise
        except REFUSALS as error:  # Arithmetic on sizes is Python's.
            raise RuntimeError(repr(error)) from None

    def _compile(self, inputs: Sequence[Array]) -> Sequence[Array]:
        types: dict[str, Any] = {}
        expected = self._interpret(inputs, types)
        with self._compiling:
            if self.left is None:
                self._try(types, inputs, expected)
        return self(inputs) if self._fast else expected

    def _try(self, types: dict[str, Any], inputs: Sequence[Array], expected: Sequence[Array]) -> None:
        try:
            if self._untried is None:
                with ThreadPoolExecutor(1) as thread:  # This thread's limit on tensors is not meant for weights.
                    self._untried = thread.submit(Parts, self.program, types, self._shared).result()
            parts = self._untried
            is_exact = all(map(self._agree, parts.runner()(*inputs), expected))
        except REFUSALS as error:  # It leaves some inputs to PyTorch, such as a NaN, so the next ones may tell more.
            self._tries += 1
            if self._untried is None or self._tries >= _MOST_TRIES:
                self._give_up(str(error)[:200])
            return
        if not is_exact:
            self._give_up("its answer is not PyTorch's")
            return
        if len(parts.left) < len(self.program.steps):
            self._fast, self.native = parts.runner(), parts.native
        self._is_slow = any(parts.left.get(s.name) and s.operator is not bf16_linear for s in self.program.steps)
        self._untried, self.left = None, parts.left

    def _give_up(self, fault: str) -> None:
        log.warning("a stage does not run on ONNX Runtime, which is slower", extra={"error": fault})
        self._untried, self._is_slow = None, True
        self.left = self._all(f"is in a stage that ONNX Runtime fails on: {fault}")

    def _agree(self, actual: Any, expected: Any) -> bool:
        if not isinstance(expected, torch.Tensor) or expected.layout != torch.strided:
            return True  # It cannot have come from ONNX Runtime.
        actual = as_tensor(actual)
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return False
        if not expected.is_floating_point():
            return torch.equal(actual, expected)
        actual, expected = as_array(actual.double()), as_array(expected.double())
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1e-2)
        return np.allclose(actual, expected, rtol=0, atol=self._tolerance * largest, equal_nan=True)

    def _all(self, reason: str) -> dict[str, str]:
        return {step.name: reason for step in self.program.steps}
