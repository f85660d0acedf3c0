"""Finds the tensors and the features in a model's arguments, and calls the model with others."""

import contextlib
import copy
import inspect
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from ...bundle.manifest import Argument
from ...errors import ExportError, quoted, suggestion
from ...system.torch_internals import is_fake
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
        self._unread: dict[Path, Any] = {}  # The model gets these in place of the example's values.
        self._takes_lists = False
        self._map(self._note)
        self.keyed = [leaf for leaf in self._leaves.values() if _is_keyed(leaf)]
        if not self.keyed:  # A list of numbers is an input, except beside a KeyedJaggedTensor, where it is a constant.
            self._leaves, self._takes_lists = {}, True
            self._map(self._note)

        tensors = {path: _as_tensor(path, leaf) for path, leaf in self._leaves.items() if _is_array(leaf)}
        endings = Counter(path[-1] for path in tensors)
        self._names = {
            path: path[-1] if endings[path[-1]] == 1 and not path[-1].isdigit() else ".".join(path) for path in tensors
        }
        self.dense = {self._names[path]: as_array(tensor, "") for path, tensor in tensors.items()}

    def call(self, model: torch.nn.Module, dense: Callable[[str], torch.Tensor], sparse: Callable[[Any], Any]) -> Any:
        """Calls `model` like the example, with each tensor and each KeyedJaggedTensor replaced."""

        def replace(path: Path, leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return dense(self._names[path]).to(leaf.dtype)
            if _is_array(leaf):  # Only the trace gets a tensor in its place.
                tensor = dense(self._names[path])
                return tensor if is_fake(tensor) else tensor.tolist() if type(leaf) is list else tensor.numpy()
            return sparse(leaf) if _is_keyed(leaf) else self._unread.get(path, leaf)

        bound = inspect.BoundArguments(self._parameters, self._map(replace))
        return self._entry(model)(*bound.args, **bound.kwargs)

    def find_unread(self, run: Callable[[], object]) -> None:
        """Finds the numbers and texts of a batch that the model never looks at, such as its size or its items' titles.

        Requests may have other values there. `run` calls the model on the example.
        """
        unread = [
            path
            for path, leaf in self._leaves.items()
            if _is_texts(leaf) or (len(path) > 1 and type(leaf) in (int, float, str))
        ]
        while unread:
            read: list[Path] = []
            self._unread = {path: _untouchable(path, read) for path in unread}
            with contextlib.suppress(ExportError):
                run()
                if not read:
                    break
            unread = [path for path in unread if read and path not in read]
        self._unread = {path: self._leaves[path] for path in unread}

    def arguments(self) -> list[Argument]:
        """Describes the example's tensors and scalars, and the scalar defaults of the parameters that it leaves out."""
        parameters = self._parameters.parameters
        defaults: dict[Path, Any] = {
            (name,): p.default for name, p in parameters.items() if name not in self._arguments
        }
        names = self._names | {path: ".".join(path) for path in self._unread}
        leaves: dict[Path, Any] = {}
        for path, leaf in self._leaves.items():
            is_list = _is_texts(leaf) and path not in names
            leaves |= {(*path, str(place)): text for place, text in enumerate(leaf)} if is_list else {path: leaf}
        arguments = []
        for path, leaf in (leaves | defaults).items():
            leaf = leaf.item() if isinstance(leaf, np.generic) else leaf
            if path not in names and not isinstance(leaf, bool | int | float | str | None):
                continue
            kind = parameters[path[0]].kind
            parts: Path = path
            position: int | None = list(parameters).index(path[0])
            if kind is inspect.Parameter.VAR_POSITIONAL:
                position, parts = list(parameters).index(path[0]) + int(path[1]), (f"{path[0]}_{path[1]}", *path[2:])
            elif kind in (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.KEYWORD_ONLY):
                position, parts = None, path[kind is inspect.Parameter.VAR_KEYWORD :]
            name = names.get(path)
            value, default = None if name else leaf, parameters[path[0]].default if len(path) == 1 else None
            is_optional = not name and type(default) is type(value) and default == value
            arguments.append(
                Argument(path=".".join(parts), position=position, input=name, value=value, is_optional=is_optional)
            )
        return arguments

    def _map(self, replace: Callable[[Path, Any], Any]) -> Any:
        return _map_leaves(self._arguments, (), replace, self._takes_lists)

    def _note(self, path: Path, leaf: Any) -> Any:
        """An object's private fields share its path, and its tensor goes before its other values."""
        if not _is_array(self._leaves.get(path)) and not _is_keyed(self._leaves.get(path)):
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


def _is_array(item: Any) -> bool:
    return isinstance(item, torch.Tensor | np.ndarray) or _is_numbers(item)


def _is_numbers(item: Any) -> bool:
    return type(item) is list and bool(item) and all(isinstance(x, int | float) or _is_numbers(x) for x in item)


def _is_texts(item: Any) -> bool:
    return type(item) in (list, tuple) and bool(item) and all(type(x) is str for x in item)


def _as_tensor(path: Path, array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor) and (array.is_nested or array.layout != torch.strided):
        raise ExportError(
            f"{quoted('.'.join(path))} in example_inputs is a nested or sparse tensor, which requests cannot send. "
            "Export a method that takes its values and offsets, or a padded tensor."
        )
    try:
        return torch.as_tensor(array.copy() if isinstance(array, np.ndarray) else array)
    except (TypeError, ValueError) as error:
        raise ExportError(
            f"{quoted('.'.join(path))} in example_inputs is no array of numbers: {error}. Give it as a tensor. "
            "Pad lists of several lengths, or give their values and offsets."
        ) from None


def _untouchable(path: Path, touched: list[Path]) -> object:
    """Returns an object that notes any use of it, and then fails."""

    def touch(*_: Any) -> NoReturn:
        touched.append(path)
        raise TypeError

    uses = "getattribute bool eq ne lt le gt ge hash repr format index int float len iter getitem contains neg abs"
    arithmetic = "add sub mul truediv floordiv mod pow".split()  # noqa: SIM905
    names = [*uses.split(), *arithmetic, *(f"r{name}" for name in arithmetic)]
    return type("Untouchable", (), {f"__{name}__": touch for name in names})()


def _bind(parameters: inspect.Signature, example: Any, method: str) -> Any:
    """A tuple holds the arguments, and so does a dict whose keys are parameters. Anything else is one argument."""
    calls: list[tuple[Any, Any]] = [((example,), {})]
    if type(example) in (tuple, list):
        calls = [(example, {}), *(calls if type(example) is list else [])]
    elif isinstance(example, Mapping):
        calls.insert(0 if example.keys() & parameters.parameters.keys() else 1, ((), example))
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


def _map_leaves(item: Any, path: Path, replace: Callable[[Path, Any], Any], takes_lists: bool) -> Any:
    """Copies nested containers and batch objects, and replaces their leaves."""
    if isinstance(item, torch.Tensor) or _is_keyed(item):
        if (item if isinstance(item, torch.Tensor) else item.values()).is_meta:
            raise ExportError(
                f"{quoted('.'.join(path))} in example_inputs is on the meta device. Build the example on the CPU."
            )
        return replace(path, item)
    if isinstance(item, np.ndarray) or _is_texts(item) or (takes_lists and _is_numbers(item)):
        return replace(path, item)
    if isinstance(item, Mapping):
        mapped = {key: _map_leaves(child, (*path, str(key)), replace, takes_lists) for key, child in item.items()}
        if not isinstance(item, dict) or type(item) is dict:
            return mapped
        clone = copy.copy(item)  # A subclass may offer more than a dict does, such as its entries as attributes.
        clone.update(mapped)
        return clone
    if isinstance(item, list | tuple):
        keys = getattr(item, "_fields", map(str, range(len(item))))
        children = [
            _map_leaves(child, (*path, key), replace, takes_lists) for key, child in zip(keys, item, strict=True)
        ]
        return type(item)(*children) if hasattr(item, "_fields") else type(item)(children)
    fields = [*getattr(item, "__dict__", ()), *getattr(item, "__slots__", ())]
    if not fields or callable(item) or len(path) > 8 or (clone := copy.copy(item)) is item:
        return replace(path, item)
    for name in fields:
        child_path = path if name.startswith("_") and len(path) > 1 else (*path, name.lstrip("_"))
        object.__setattr__(clone, name, _map_leaves(getattr(item, name), child_path, replace, takes_lists))
    return clone
