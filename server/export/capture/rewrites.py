"""Traces some calls in another form than PyTorch's, which would be lost or would hide or fix a size."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .recurrent import traceable_layer
from .size_arrays import ranges_as_tensors

_TAKE_RANGES = (torch.tensor, torch.as_tensor, torch.Tensor.__getitem__, torch.Tensor.__setitem__)
_BAG_PARAMETERS = ("input", "weight", "offsets", "max_norm", "norm_type", "scale_grad_by_freq", "mode", "sparse")


class TraceableCalls(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()  # The tracer does not see `.data`.
        if function in _TAKE_RANGES:
            args = ranges_as_tensors(args)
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
