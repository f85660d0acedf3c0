"""Deals with layers of the dense part that torch.ao has quantized. Their packed weights cannot be traced."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch.ao.nn.quantized import dynamic
from torch.ao.quantization import FakeQuantize

from ...errors import ExportError, quoted
from ...system.torch_internals import has_forward_hooks, packed_weights


def float_layers(modules: Iterable[tuple[str, torch.nn.Module]]) -> dict[int, torch.nn.Module]:
    """Maps the `id` of each quantized layer to a float layer that gives the same answers, and refuses any other."""
    layers: dict[int, torch.nn.Module] = {}
    replaced: list[str] = []
    for path, module in modules:
        if any(path.startswith(f"{parent}.") for parent in replaced):
            continue
        if type(module) is dynamic.Linear and module.weight().is_floating_point() and not has_forward_hooks(module):
            layers[id(module)] = _linear(module.weight(), module.bias())  # Its weights are rounded to float16.
            replaced.append(path)
        elif _is_packed(module):
            raise _refusal(path.partition("._")[0])
        elif isinstance(module, FakeQuantize):
            layers[id(module)] = _Refused(path.rpartition(".")[0] or path)
    return layers


class _Refused(torch.nn.Module):
    """Stands in for a module that does no harm unless the model calls it."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def forward(self, *_: Any) -> NoReturn:
        raise _refusal(self._path)


def _refusal(path: str) -> ExportError:
    return ExportError(
        f"Module {quoted(path)} of the dense part is quantized with torch.ao, and a server cannot run it. Export the "
        "model from before prepare, convert or quantize_dynamic, or put a float layer in its place, with "
        "layer.weight().dequantize() as its weight. The tables may stay quantized, and so may a Linear from "
        "quantize_dynamic(dtype=torch.float16)."
    )


def _is_packed(module: torch.nn.Module) -> bool:
    held: list[Any] = [*vars(module).values(), packed_weights(module)]
    return any(type(value) is torch.ScriptObject and "Params" in str(value) for value in held)


def _linear(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias.detach()}), assign=True)
    return layer
