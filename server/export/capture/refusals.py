"""Explains why a model cannot be traced."""

import re
import traceback

import torch

from ...errors import quoted


def explain(error: Exception, model: torch.nn.Module) -> str:
    paths = {id(module): path for path, module in model.named_modules()}
    place = "the model"
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_locals.get(next(iter(frame.f_code.co_varnames), ""))  # The first argument is `self`.
        if id(module) in paths and frame.f_code.co_name == "forward":
            name = f"module {quoted(paths[id(module)])}" if paths[id(module)] else "the model's forward"
            place = f"{name} ({type(module).__name__}, {frame.f_code.co_filename}:{line})"
    lines = str(error).strip().splitlines() or [""]
    if "TorchScript interpreter" in lines[0]:  # TorchScript's traceback comes first, and then the cause.
        place += ", in TorchScript code"
        lines = [line.removeprefix("RuntimeError: ") for line in lines if re.match(r"\w+Error: ", line)] or lines
    reason = lines[0][:300]
    return (
        f"torch.export cannot trace {place}. {type(error).__name__}: {reason}\n"
        "The dense part must be tensor operations only: no `if` or loop on a tensor's values (use torch.where "
        "or a mask), and no int(), .item(), .tolist() or numpy, so pad sequences to a constant length. Rewrite that "
        "module, or export a wrapper that stops before it and do the rest in the client."
    )
