"""Watches one call of the model for the inputs that it makes flat bags of. Their sizes alone may be ambiguous."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .samples import Boundaries, Kind, Samples

_PARAMETERS = ("input", "weight", "offsets")


def seen_boundaries(example: Samples, is_taken: Callable[[Samples], bool]) -> dict[str, Boundaries]:
    """Returns the inputs that reach F.embedding_bag as its offsets, or whose running sums do."""
    if not any(array.ndim == 1 and array.dtype.kind == "i" for array in example.dense.values()):
        return {}
    watch = _Watch(example.dense)

    class Watched(Samples):
        def tensor(self, name: str) -> torch.Tensor:
            return watch.marked(super().tensor(name), {name})

    with watch:
        return watch.found if is_taken(Watched(example.size, example.dense, example.sparse)) else {}


class _Watch(TorchFunctionMode):
    """Notes which inputs each tensor is computed from."""

    def __init__(self, dense: dict[str, np.ndarray]) -> None:
        super().__init__()
        self.found: dict[str, Boundaries] = {}
        self._dense = dense
        self._marks: dict[int, tuple[torch.Tensor, set[str]]] = {}  # Holding a tensor keeps its id from being reused.

    def marked(self, tensor: torch.Tensor, inputs: set[str]) -> torch.Tensor:
        self._marks[id(tensor)] = tensor, inputs
        return tensor

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function is torch.nn.functional.embedding_bag:
            self._note(dict(zip(_PARAMETERS, args, strict=False)) | kwargs)
        if inputs := self._inputs_of([args, list(kwargs.values())]):
            for tensor in _tensors(args[0] if function is torch.Tensor.__setitem__ else result):
                self.marked(tensor, inputs)
        return result

    def _inputs_of(self, value: Any) -> set[str]:
        return {name for tensor in _tensors(value) if id(tensor) in self._marks for name in self._marks[id(tensor)][1]}

    def _note(self, given: dict[str, Any]) -> None:
        ids, offsets = given["input"], given.get("offsets")
        values = self._inputs_of(ids)
        cuts = self._inputs_of(offsets) - values
        if offsets is None or len(cuts) != 1 or {self._dense[name].shape for name in values} != {tuple(ids.shape)}:
            return
        (cut,), weights = cuts, self._inputs_of(given.get("per_sample_weights"))
        # Weights that are made with the offsets' help may come from an input with an entry for each sample.
        flat = values | {name for name in weights if cut not in weights and self._dense[name].shape[:1] == ids.shape}
        flat |= self.found[cut].flat if cut in self.found else set()
        edges = offsets.tolist() + ([] if given.get("include_last_offset") else [len(ids)])
        forms: dict[Kind, list[int]] = {"offsets": edges[:-1], "edges": edges, "lengths": np.diff(edges).tolist()}
        for kind, expected in forms.items():
            if self._dense[cut].tolist() == expected:
                self.found[cut] = Boundaries(kind, min(values), frozenset(flat))
                return


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
