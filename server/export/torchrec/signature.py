"""Finds the dense tensors and the features in a TorchRec model's arguments, and calls the model with others."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from ...errors import ExportError, InvalidArgumentError, listed, quoted
from ...wire.inputs import as_array, as_integers, split_features
from ..capture.samples import Jagged, Samples

Path = tuple[str, ...]
Leaf: TypeAlias = torch.Tensor | KeyedJaggedTensor


class Signature:
    def __init__(self, model: torch.nn.Module, example_inputs: Any) -> None:
        self._forward = inspect.signature(model.forward)
        self._arguments = _bind(self._forward, example_inputs)
        leaves: dict[Path, Leaf] = {}
        _map_leaves(self._arguments, (), lambda path, leaf: leaves.setdefault(path, leaf))

        tensors = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
        endings = Counter(path[-1] for path in tensors)
        self._names = {
            path: path[-1] if endings[path[-1]] == 1 and not path[-1].isdigit() else ".".join(path) for path in tensors
        }
        dense = {self._names[path]: as_array(tensor, "") for path, tensor in tensors.items()}
        self.example = _samples(dense, [leaf for leaf in leaves.values() if isinstance(leaf, KeyedJaggedTensor)])

    def call(
        self,
        model: torch.nn.Module,
        dense: Callable[[str], torch.Tensor],
        sparse: Callable[[KeyedJaggedTensor], KeyedJaggedTensor],
    ) -> Any:
        """Calls `model` like the example, with each tensor and each KeyedJaggedTensor replaced."""

        def replace(path: Path, leaf: Leaf) -> Leaf:
            return dense(self._names[path]).to(leaf.dtype) if isinstance(leaf, torch.Tensor) else sparse(leaf)

        bound = inspect.BoundArguments(self._forward, _map_leaves(self._arguments, (), replace))
        return model(*bound.args, **bound.kwargs)

    def call_on(self, model: torch.nn.Module, samples: Samples) -> Any:
        def features(like: KeyedJaggedTensor) -> KeyedJaggedTensor:
            values, lengths, weights = zip(*(samples.sparse[key] for key in like.keys()), strict=True)  # noqa: SIM118
            return KeyedJaggedTensor(
                keys=like.keys(),
                values=torch.tensor(np.concatenate(values)).to(like.values().dtype),
                lengths=torch.tensor(np.concatenate(lengths)).to(like.lengths().dtype),
                weights=None if weights[0] is None else torch.tensor(np.concatenate(weights)),
            )

        return self.call(model, lambda name: torch.tensor(samples.dense[name]), features)


def bags_of(feature: Any) -> Jagged:
    """Converts a JaggedTensor of ids to arrays."""
    weights = feature.weights_or_none()
    return Jagged(
        as_array(feature.values(), ""),
        as_array(feature.lengths(), "").astype(np.int64),
        None if weights is None else as_array(weights.float(), ""),
    )


def _bind(forward: inspect.Signature, example: Any) -> Any:
    args: tuple[Any, ...] = (example,)
    kwargs: Mapping[str, Any] = {}
    if type(example) in (tuple, list):
        args = tuple(example)
    elif isinstance(example, Mapping) and example.keys() <= forward.parameters.keys():
        args, kwargs = (), example
    try:
        return dict(forward.bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise ExportError(
            f"example_inputs does not fit the model's forward({', '.join(forward.parameters)}): {error}. "
            "Give a tuple of its arguments."
        ) from None


def _map_leaves(item: Any, path: Path, replace: Callable[[Path, Any], Any]) -> Any:
    """Copies nested containers and batch objects, and replaces their leaves. Anything else is kept as a constant."""
    if isinstance(item, torch.Tensor | KeyedJaggedTensor):
        if (item if isinstance(item, torch.Tensor) else item.values()).is_meta:
            raise ExportError(
                f"{quoted('.'.join(path))} in example_inputs is on the meta device. Build the example on the CPU."
            )
        return replace(path, item)
    if isinstance(item, np.ndarray):
        raise ExportError(f"{quoted('.'.join(path))} in example_inputs is a numpy array. Give it as a tensor.")
    if isinstance(item, Mapping):
        return {key: _map_leaves(child, (*path, str(key)), replace) for key, child in item.items()}
    if isinstance(item, list | tuple):
        keys = getattr(item, "_fields", map(str, range(len(item))))
        children = [_map_leaves(child, (*path, key), replace) for key, child in zip(keys, item, strict=True)]
        return type(item)(*children) if hasattr(item, "_fields") else type(item)(children)
    fields = [*getattr(item, "__dict__", ()), *getattr(item, "__slots__", ())]
    if not fields or callable(item) or len(path) > 8 or (clone := copy.copy(item)) is item:
        return item
    for name in fields:
        child_path = path if name.startswith("_") and len(path) > 1 else (*path, name.lstrip("_"))
        object.__setattr__(clone, name, _map_leaves(getattr(item, name), child_path, replace))
    return clone


def _samples(dense: dict[str, np.ndarray], batches: list[KeyedJaggedTensor]) -> Samples:
    if not batches:
        raise ExportError(
            "example_inputs holds no KeyedJaggedTensor. If the model builds its own from tensors, "
            "export a wrapper whose forward takes one."
        )
    keys = Counter(key for batch in batches for key in batch.keys())  # noqa: SIM118
    if twice := [key for key, count in keys.items() if count > 1]:
        raise ExportError(
            f"example_inputs has the feature(s) {listed(twice)} twice, and a request names each feature once. "
            "Give the second ones names of their own, and add those to their tables' feature_names."
        )
    try:
        sparse = {key: bags_of(feature) for batch in batches for key, feature in split_features(batch).items()}
        for key, bags in sparse.items():
            as_integers(bags.values, f"The ids of feature {quoted(key)}")
    except InvalidArgumentError as error:
        raise ExportError(f"The example batch is not a valid request. {error}") from None
    size = batches[0].stride()
    sizes = {key: len(bags.lengths) for key, bags in sparse.items()}
    for name, count in (sizes | {name: len(array) if array.ndim else 0 for name, array in dense.items()}).items():
        if count != size or not size:
            raise ExportError(
                f"{quoted(name)} in example_inputs has {count} sample(s), and the first KeyedJaggedTensor has "
                f"{size}. Every input needs the batch as its first dimension, with at least one sample. "
                "Keep a tensor that is the same for all requests in the model, as a buffer."
            )
    return Samples(size, dense, sparse)
