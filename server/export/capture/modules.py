"""Walks over a model's modules, and copies the model. The user's model is never changed."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from ...errors import ExportError, listed
from ...system.torch_internals import children_of, convert_tensors


class ModelFailure(ExportError):
    """The model itself raised an error on a batch."""


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Returns the module inside DistributedModelParallel, DistributedDataParallel, DataParallel and torch.compile."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrapped(module.module)
    children = children_of(module)
    inner = children.get("_dmp_wrapped_module", children.get("_orig_mod"))
    return module if inner is None else unwrapped(inner)


def walk(
    module: torch.nn.Module, leaves: tuple[type, ...] = (), path: str = ""
) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yields the modules down to those of the types `leaves`, parents first, under each of their paths.

    A wrapper has the path of what it wraps.
    """
    yield path, module
    if (inner := unwrapped(module)) is not module:
        yield from walk(inner, leaves, path)
    elif not isinstance(module, leaves):
        for name, child in children_of(module).items():
            if child is not None:
                yield from walk(child, leaves, f"{path}.{name}" if path else name)


def dense_copy(model: torch.nn.Module, leaves: tuple[type, ...], stand_ins: dict[int, Any]) -> torch.nn.Module:
    """Returns a copy in eval mode on the CPU, without wrappers. `stand_ins` replaces objects, by their `id`."""
    memo = dict(stand_ins)
    modules = [module for _, module in walk(model, leaves)]
    for value in (value for module in modules for value in vars(module).values()):
        if isinstance(value, torch.optim.Optimizer):  # Its state may be larger than the tables.
            memo[id(value)] = value
        elif isinstance(value, torch.Tensor) and not value.is_leaf:
            # deepcopy refuses computed tensors, such as the one that weight_norm keeps.
            memo.setdefault(id(value), value.detach().clone())
    try:
        for module in reversed(modules):
            if (inner := unwrapped(module)) is not module:
                memo[id(module)] = copy.deepcopy(inner, memo)
        copied = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise ExportError(
            f"Export works on a copy of the model's dense part, and it cannot be copied: {error} "
            "Remove the attribute that holds a lock, a file or a tensor of the last training step."
        ) from error
    copied.eval()
    return convert_tensors(copied, lambda tensor: tensor if tensor.is_meta else tensor.cpu())


def with_tensors(model: torch.nn.Module, replacements: dict[int, Any]) -> torch.nn.Module:
    """Returns a copy of a dense copy, with some tensors replaced by their `id`. It shares the other weights."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    optimizers = [v for m in model.modules() for v in vars(m).values() if isinstance(v, torch.optim.Optimizer)]
    return copy.deepcopy(model, shared | {id(optimizer): optimizer for optimizer in optimizers} | replacements)


@contextlib.contextmanager
def running(model: torch.nn.Module) -> Iterator[None]:
    """Turns gradients off, and explains an error that a dense copy raises on the example."""
    try:
        with torch.no_grad():
            yield
    except ExportError:
        raise
    except Exception as error:
        tensors = [*model.named_parameters(), *model.named_buffers()]
        if empty := [name for name, tensor in tensors if tensor.is_meta]:
            raise ModelFailure(
                f"{listed(empty, 5)} are on the meta device and have no values. Load them, or pass checkpoint=. "
                "Build buffers that a checkpoint does not hold on the CPU."
            ) from error
        raise ModelFailure(f"The model fails on example_inputs. {type(error).__name__}: {error}") from error
