"""Traces some calls in another form than PyTorch's, which would be lost or would hide or fix a size."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from ...system.torch_internals import is_fake, masks_taken_as_given, outside_trace
from .recurrent import traceable_layer
from .size_arrays import ranges_as_tensors

_TAKE_RANGES = (torch.tensor, torch.as_tensor, torch.Tensor.__getitem__, torch.Tensor.__setitem__)
_PRODUCTS = (torch.sparse.mm, torch.spmm, torch.mm, torch.matmul, torch.Tensor.mm, torch.Tensor.matmul)
_BAG_PARAMETERS = ("input", "weight", "offsets", "max_norm", "norm_type", "scale_grad_by_freq", "mode", "sparse")


@contextlib.contextmanager
def traceable_calls() -> Iterator[None]:
    """Wraps the call of a model that is being traced."""
    from_numpy = torch.from_numpy

    def from_array(array: Any) -> torch.Tensor:  # The trace has a tensor for each array of the example, or of sizes.
        return array if isinstance(array, torch.Tensor) else from_numpy(array)

    with _TraceableCalls(), masks_taken_as_given(), mock.patch.object(torch, "from_numpy", from_array):
        yield


class _TraceableCalls(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()  # The tracer does not see `.data`.
        if function in _TAKE_RANGES:
            args = ranges_as_tensors(args)
        if function in _PRODUCTS and len(args) == 2 and args[0].layout != torch.strided and not is_fake(args[0]):
            return _sparse_product(*args)
        if function is torch.nn.functional.embedding_bag:
            given = dict(zip((*_BAG_PARAMETERS, "per_sample_weights"), args, strict=False)) | kwargs
            if given["input"].ndim == 2 and given.get("offsets") is None and given["weight"].is_floating_point():
                return function(**given | _flat_bags(given["input"], given.get("per_sample_weights")))
        return traceable_layer(function, args)(*args, **kwargs)


def _flat_bags(ids: torch.Tensor, weights: torch.Tensor | None) -> dict[str, Any]:
    """PyTorch makes the offsets with a step, and the tracer cannot tell that there is then one for each row."""
    if weights is not None and weights.shape != ids.shape:  # The comparison also tells the tracer that they are equal.
        raise ValueError(f"per_sample_weights has the shape {weights.shape}, and the ids have {ids.shape}.")
    return {
        "input": ids.reshape(-1),
        "offsets": torch.arange(ids.shape[0], dtype=ids.dtype) * ids.shape[1],
        "per_sample_weights": None if weights is None else weights.reshape(-1),
        "include_last_offset": False,
    }


def _sparse_product(matrix: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """A bundle stores no sparse tensor, such as a graph's adjacency. Each of its rows is a weighted bag."""
    with outside_trace():
        rows = matrix.detach().to_sparse_csr()
        ids, edges, weights = (part.clone() for part in (rows.col_indices(), rows.crow_indices(), rows.values()))
    # The product with 1 keeps this from being taken for a lookup, where `factor` is a table.
    return torch.embedding_bag(factor * 1, ids, edges, per_sample_weights=weights, include_last_offset=True)[0]
