"""Finds the tensors and the features in a model's arguments, and calls the model with others."""

import copy
import inspect
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ...bundle.manifest import Argument
from ...errors import ExportError, quoted, suggestion
from ...wire.inputs import as_array

Path = tuple[str, ...]


class Signature:
    """`dense` has the example's tensors by their names as inputs, and `keyed` has its KeyedJaggedTensors."""

    def __init__(self, model: torch.nn.Module, example_inputs: Any, method: str = "forward") -> None:
        self._method = method
        entry = self._entry(model)
        self._parameters = inspect.signature(entry.forward if isinstance(entry, torch.nn.Module) else entry)
        self._arguments = _bind(self._parameters, example_inputs, method)
        self._leaves: dict[Path, Any] = {}
        _map_leaves(self._arguments, (), self._note)

        tensors = {path: leaf for path, leaf in self._leaves.items() if isinstance(leaf, torch.Tensor)}
        endings = Counter(path[-1] for path in tensors)
        self._names = {
            path: path[-1] if endings[path[-1]] == 1 and not path[-1].isdigit() else ".".join(path) for path in tensors
        }
        self.dense = {self._names[path]: as_array(tensor, "") for path, tensor in tensors.items()}
        self.keyed = [leaf for leaf in self._leaves.values() if _is_keyed(leaf)]

    def call(self, model: torch.nn.Module, dense: Callable[[str], torch.Tensor], sparse: Callable[[Any], Any]) -> Any:
        """Calls `model` like the example, with each tensor and each KeyedJaggedTensor replaced."""

        def replace(path: Path, leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return dense(self._names[path]).to(leaf.dtype)
            return sparse(leaf) if _is_keyed(leaf) else leaf

        bound = inspect.BoundArguments(self._parameters, _map_leaves(self._arguments, (), replace))
        return self._entry(model)(*bound.args, **bound.kwargs)

    def arguments(self) -> list[Argument]:
        """Describes the example's tensors and scalars, and the scalar defaults of the parameters that it leaves out."""
        parameters = self._parameters.parameters
        defaults: dict[Path, Any] = {
            (name,): p.default for name, p in parameters.items() if name not in self._arguments
        }
        arguments = []
        for path, leaf in (self._leaves | defaults).items():
            if path not in self._names and not isinstance(leaf, bool | int | float | str | None):
                continue
            kind = parameters[path[0]].kind
            parts: Path = path
            position: int | None = list(parameters).index(path[0])
            if kind is inspect.Parameter.VAR_POSITIONAL:
                position, parts = list(parameters).index(path[0]) + int(path[1]), (f"{path[0]}_{path[1]}", *path[2:])
            elif kind in (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.KEYWORD_ONLY):
                position, parts = None, path[kind is inspect.Parameter.VAR_KEYWORD :]
            name = self._names.get(path)
            value, default = None if name else leaf, parameters[path[0]].default if len(path) == 1 else None
            is_optional = not name and type(default) is type(value) and default == value
            arguments.append(
                Argument(path=".".join(parts), position=position, input=name, value=value, is_optional=is_optional)
            )
        return arguments

    def _note(self, path: Path, leaf: Any) -> Any:
        """An object's private fields share its path, and its tensor goes before its other values."""
        if not isinstance(self._leaves.get(path), torch.Tensor) and not _is_keyed(self._leaves.get(path)):
            self._leaves[path] = leaf
        return leaf

    def _entry(self, model: torch.nn.Module) -> Any:
        if self._method == "forward":
            return model  # Calling the module also runs its hooks.
        try:
            entry = operator.attrgetter(self._method)(model)
        except (AttributeError, TypeError):
            entry = None
        if not callable(entry):
            methods = [name for name in dir(type(model)) if not (name[0] == "_" or hasattr(torch.nn.Module, name))]
            raise ExportError(
                f"method= names {quoted(self._method)}, which is no method of {type(model).__name__}."
                f"{suggestion(self._method, methods)}"
            )
        return entry


def _is_keyed(item: Any) -> bool:
    """Recognizes a KeyedJaggedTensor without importing TorchRec."""
    return hasattr(type(item), "variable_stride_per_key")


def _bind(parameters: inspect.Signature, example: Any, method: str) -> Any:
    """A tuple holds the arguments, and so does a dict whose keys are parameters. Anything else is one argument."""
    calls: list[tuple[Any, Any]] = [((example,), {})]
    if type(example) in (tuple, list):
        calls = [(example, {}), *(calls if type(example) is list else [])]
    elif isinstance(example, Mapping):
        calls.insert(0 if example.keys() <= parameters.parameters.keys() else 1, ((), example))
    errors = []
    for args, kwargs in calls:
        try:
            return dict(parameters.bind(*args, **kwargs).arguments)
        except TypeError as error:
            errors.append(error)
    raise ExportError(
        f"example_inputs does not fit the model's {method}({', '.join(parameters.parameters)}): {errors[0]}. "
        "Give a tuple of its arguments."
    )


def _map_leaves(item: Any, path: Path, replace: Callable[[Path, Any], Any]) -> Any:
    """Copies nested containers and batch objects, and replaces their leaves."""
    if isinstance(item, torch.Tensor) or _is_keyed(item):
        if (item if isinstance(item, torch.Tensor) else item.values()).is_meta:
            raise ExportError(
                f"{quoted('.'.join(path))} in example_inputs is on the meta device. Build the example on the CPU."
            )
        return replace(path, item)
    if isinstance(item, np.ndarray):
        raise ExportError(f"{quoted('.'.join(path))} in example_inputs is a numpy array. Give it as a tensor.")
    if isinstance(item, Mapping):
        mapped = {key: _map_leaves(child, (*path, str(key)), replace) for key, child in item.items()}
        if not isinstance(item, dict) or type(item) is dict:
            return mapped
        clone = copy.copy(item)  # A subclass may offer more than a dict does, such as its entries as attributes.
        clone.update(mapped)
        return clone
    if isinstance(item, list | tuple):
        keys = getattr(item, "_fields", map(str, range(len(item))))
        children = [_map_leaves(child, (*path, key), replace) for key, child in zip(keys, item, strict=True)]
        return type(item)(*children) if hasattr(item, "_fields") else type(item)(children)
    fields = [*getattr(item, "__dict__", ()), *getattr(item, "__slots__", ())]
    if not fields or callable(item) or len(path) > 8 or (clone := copy.copy(item)) is item:
        return replace(path, item)
    for name in fields:
        child_path = path if name.startswith("_") and len(path) > 1 else (*path, name.lstrip("_"))
        object.__setattr__(clone, name, _map_leaves(getattr(item, name), child_path, replace))
    return clone
