"""Keeps the length of a recurrent layer's input free.

PyTorch finds such a layer's shapes by running it step by step, which fixes the number of steps. So the trace gets
an operator that only knows the shapes, and the stored graph gets PyTorch's operator back.
"""

from typing import Any

import torch

from ...system.torch_internals import schema_of

_LAYERS = {
    getattr(torch, name): getattr(torch.ops.aten, name).input for name in ("gru", "lstm", "rnn_tanh", "rnn_relu")
}


def traceable_layer(function: Any, args: Any) -> Any:
    """Returns what to call in the place of `function`, which is the same unless it is a layer over a padded batch."""
    is_padded = function in _LAYERS and len(args) == 9 and isinstance(args[3], bool)
    return _STAND_INS[_LAYERS[function]] if is_padded else function


def restore_layers(graph: torch.fx.Graph) -> None:
    for layer, stand_in in _STAND_INS.items():
        for node in graph.find_nodes(op="call_function", target=stand_in):
            node.target = layer


def _shapes(steps: torch.Tensor, state: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    states, is_bidirectional = [state] if isinstance(state, torch.Tensor) else state, options[-2]
    outputs = steps.new_empty((*steps.shape[:2], states[0].shape[2] * (1 + is_bidirectional)))
    return (outputs, *(steps.new_empty(each.shape) for each in states))


def _stand_in(layer: Any) -> Any:
    name, parameters = layer.overloadpacket.__name__, str(schema_of(layer)).partition("(")[2]
    torch.library.define(f"coldrow::{name}", f"({parameters}")
    torch.library.register_fake(f"coldrow::{name}", _shapes)
    return getattr(torch.ops.coldrow, name).default


_STAND_INS = {layer: _stand_in(layer) for layer in _LAYERS.values()}
