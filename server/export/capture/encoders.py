"""Traces nn.TransformerEncoder as it runs in inference.

Without gradients, and when every sequence of a batch has its padding at the end, the encoder skips the padded places
and gives zeros there. A trace computes them, as training does. Most models never use those places.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .outputs import named_outputs
from .samples import TRACE_SAMPLES, Samples


def padding_shows(model: torch.nn.Module, run: Callable[[Samples], Any], example: Samples) -> bool:
    """Tells whether the outputs that `run` gets from the model depend on those zeros."""
    if not (encoders := _skipping_encoders(model)):
        return False
    tiled = example.tiled(TRACE_SAMPLES)
    for samples in (example, tiled.with_padding(), tiled.with_smaller_integers(np.random.default_rng(0))):
        answers = []
        for skips in (False, True):
            for encoder in encoders:
                encoder.use_nested_tensor = skips
            with torch.no_grad(), contextlib.suppress(Exception):  # The model need not take a made-up batch.
                answers.append(named_outputs(run(samples)).values())
        for computed, skipped in zip(*answers, strict=True) if len(answers) == 2 else ():
            if not torch.allclose(computed, skipped, rtol=1e-4, atol=1e-5, equal_nan=True):
                return True
    return False


@contextlib.contextmanager
def zeroed_padding(model: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for encoder in _skipping_encoders(model):
            hooks.enter_context(encoder.layers[-1].register_forward_hook(_with_zeros, with_kwargs=True))
        yield


def _skipping_encoders(model: torch.nn.Module) -> list[torch.nn.TransformerEncoder]:
    return [m for m in model.modules() if isinstance(m, torch.nn.TransformerEncoder) and m.use_nested_tensor]


def _with_zeros(layer: torch.nn.Module, args: Any, kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
    if kwargs.get("src_key_padding_mask") is None or kwargs.get("src_mask") is not None or output.ndim != 3:
        return output
    is_padding = kwargs["src_key_padding_mask"] != 0
    is_at_end = ((is_padding.cumsum(1) > 0) == is_padding).all()
    return output.masked_fill((is_padding & is_at_end).unsqueeze(-1), 0)
