"""The private parts of PyTorch that coldrow uses. PyTorch does not promise to keep them."""

import contextlib
import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils import _pytree

log = logging.getLogger(__name__)

TESTED_VERSIONS = ("2.13", "2.14")
inference_mode: Any = torch._C._InferenceMode  # It is `torch.inference_mode` without four calls of Python.
no_torch_function: Any = torch._C._disabled_torch_function_impl  # For a subclass that has only `__torch_dispatch__`.
tree_leaves: Any = _pytree.tree_leaves
tree_map_only: Any = _pytree.tree_map_only
# The loggers through which torch.export warns and dumps graphs.
TRACE_LOGGERS = ("torch._export.non_strict_utils", "torch.fx._symbolic_trace", "torch.fx.experimental.symbolic_shapes")


def check_version(version: str = torch.__version__) -> None:
    if ".".join(version.split(".")[:2]) not in TESTED_VERSIONS:
        log.warning("this PyTorch has not been tested", extra={"found": version, "tested": ", ".join(TESTED_VERSIONS)})


def is_operator(target: object) -> bool:
    """Whether it is one overload of a registered operator, such as `torch.ops.aten.add.Tensor`."""
    return isinstance(target, torch._ops.OpOverload)


def find_overload(namespace: str, name: str, overload: str) -> Any:
    """None if PyTorch has no such operator."""
    packet = getattr(getattr(torch.ops, namespace), name, None)
    is_known = isinstance(packet, torch._ops.OpOverloadPacket) and overload in packet.overloads()
    return getattr(packet, overload) if is_known else None


def schema_of(operator: Any) -> Any:
    return operator._schema


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of a call by its name, in the schema's order, with the defaults filled in."""
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def registered_tensors(module: Any) -> dict[str, Any]:
    """The module's parameters and buffers, without its children's, and with those that are tied or None."""
    return dict([*module._parameters.items(), *module._buffers.items()])


def children_of(module: Any) -> dict[str, Any]:
    """Unlike `named_children`, it has a child under each of its names."""
    return dict(module._modules.items())  # In TorchScript, `_modules` is not a dict.


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def packed_weights(module: torch.nn.Module) -> object:
    """What a layer of torch.ao keeps its quantized weights in, or None."""
    return getattr(module, "_packed_params", None)


def convert_tensors(module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.nn.Module:
    """Converts all of a model's tensors in place, as `Module.to` does."""
    return module._apply(convert)


def changes_in_place(tensor: torch.Tensor) -> int:
    """Counts the operators that have written to the tensor or to a view of it."""
    return tensor._version


def offset_in_archive(tensor: torch.Tensor) -> int | None:
    """Where a tensor that `torch.load` has put on the meta device has its storage in the file."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def without_storage(subclass: type, shape: Any, strides: Any, dtype: torch.dtype) -> Any:
    """An instance of a tensor subclass that seems to be on the CPU, and holds no values."""
    return torch.Tensor._make_wrapper_subclass(subclass, shape, strides, dtype=dtype, device=torch.device("cpu"))


def is_sharded_tensor(value: object) -> bool:
    from torch.distributed._shard.sharded_tensor import ShardedTensor  # A server has no need of it.

    return isinstance(value, ShardedTensor)


def local_part(distributed_tensor: Any) -> Any:
    """What this rank holds of a DTensor."""
    return distributed_tensor._local_tensor


def is_fake(value: object) -> bool:
    """Whether it is a tensor of a trace, which has sizes and no values."""
    return isinstance(value, torch._subclasses.FakeTensor)


def is_assertion(function: object) -> bool:
    return function is torch._assert


def numpy_in_torch(name: str, args: Any, kwargs: Any) -> torch.Tensor:
    """Computes one of NumPy's functions with tensor operations, which a trace can follow."""
    import torch._numpy  # A server has no need of it.

    return getattr(torch._numpy, name)(*args, **kwargs).tensor


def assume(condition: Any) -> None:
    """Tells a trace that a condition on symbolic numbers holds."""
    torch._check(condition)


def assert_tensor(condition: torch.Tensor, message: str) -> None:
    """Raises a RuntimeError unless the tensor is true, or adds that check to the graph that is being traced."""
    torch._assert_async(condition, message)


def symbol_of(size: torch.SymInt) -> Any:
    """The size's expression as it was made, before the trace replaced any symbol in it."""
    return size.node._expr


def evaluated(expression: Any, values: dict[Any, Any]) -> Any:
    """Works out an expression of a trace's sizes by applying Python's operators to the values of its symbols."""
    from torch.utils._sympy.interp import sympy_interp  # A server has no need of SymPy.
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, values, expression)


def symbolic_extremes() -> tuple[type, type]:
    """The classes of a minimum and a maximum in such an expression, which are not SymPy's own."""
    from torch.utils._sympy.functions import Max, Min

    return Min, Max


@contextlib.contextmanager
def trace_placed_by(find_frame: Callable[[], FrameType | None]) -> Iterator[None]:
    """Makes a trace note that frame's line with each node and assumption. By itself it notes only a `forward`'s."""
    from unittest import mock  # A server has no need of it.

    def frame_of_guard(_: object) -> FrameType:
        return find_frame() or sys._getframe()

    def stack(*_: object) -> traceback.StackSummary:
        return traceback.extract_stack(frame, limit=1) if (frame := find_frame()) else traceback.StackSummary()

    with (
        mock.patch("torch.fx.experimental.symbolic_shapes.ShapeEnv._get_user_frame", frame_of_guard),
        mock.patch("torch.fx.proxy.TracerBase._filter_traceback_frames", stack),
    ):
        yield


def line_of_guard(guard: Any) -> tuple[str, int] | None:
    """The file and line that `trace_placed_by` has noted with an assumption."""
    frame = guard.sloc.framework_loc
    is_noted = isinstance(frame, traceback.FrameSummary) and frame.filename != __file__
    return (frame.filename, frame.lineno) if is_noted else None


@contextlib.contextmanager
def outside_trace() -> Iterator[None]:
    """Inside a trace, this computes with real tensors and records nothing."""
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        yield


def masks_taken_as_given() -> Any:
    """While this context lasts, nn.Transformer's layers do not read a mask's values to see whether it is causal."""
    from unittest import mock

    return mock.patch.object(
        torch.nn.modules.transformer, "_detect_is_causal_mask", lambda mask, is_causal, size: is_causal is True
    )


def packed_bf16_linear(weight: torch.Tensor, rows: int) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """Multiplies so many rows by the weight with oneDNN. It is None if this CPU is too old for that."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return None
    packed, multiply = (
        torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows),
        torch.ops.mkldnn._linear_pointwise.default,
    )
    return lambda block: multiply(block, packed, None, "none", [], "")


def has_cuda_kernel(operator_name: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator_name, "CUDA")


def _is_for_users(record: logging.LogRecord) -> bool:
    """TorchRec's modules call `is_fx_tracing` whenever they run, and PyTorch's warning about that is for TorchRec."""
    return not str(record.msg).startswith("is_fx_tracing will return true")


logging.getLogger("torch.fx._symbolic_trace").addFilter(_is_for_users)
check_version()
