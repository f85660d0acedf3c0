"""Says why a model cannot be traced: at which of its lines, and with which change it can be."""

import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.utils import rnn

from ...errors import quoted
from .bytecode import is_test
from .places import is_model_code, line_at

LAST_RESORT = "If the model cannot be changed, coldrow.offload keeps its tables on SSD and runs it in your own process."
_BRANCH_ON_SIZE = "Compute both cases and choose with torch.where(torch.tensor(condition), a, b), or keep only one."
PLAIN_OPERATORS = "Compute the same with PyTorch's own operators, at least `if torch.compiler.is_exporting()`."
_BRANCH = (
    "It branches on a tensor's values. Compute both cases and choose with torch.where(condition, a, b). An `assert`, "
    "or an `if` that only raises, may stay if it joins its conditions with & and |. Give a `while` a fixed number of "
    "rounds."
)
_COUNT = (
    "It needs a number from a tensor as a plain int, as range(), a list's index and some operators do. Go up to a "
    "constant or to the padded size, and mask the surplus steps."
)
_SIZE = (
    "An operator there has to know more about a size that comes from a tensor's values. State what always holds "
    "before that line, as in `assert x.shape[1] > 0`, or keep the padded size and mask the padding."
)
_NUMPY = "It hands a tensor to NumPy. Use the torch function of the same name, such as torch.log1p for np.log1p."
_PACKED = (
    "It packs sequences, and a packed sequence's shape depends on the lengths. Run the layer on the padded batch, and "
    "take each sequence's last step with outputs[torch.arange(len(outputs)), lengths - 1]. A backward "
    "direction needs each sequence reversed within its length, and a layer of its own."
)
_LOOP = (
    "A Python loop over a tensor or over range(len(x)), .tolist() and a constant in view() all do that. Work on the "
    "whole batch at once, with a mask where samples differ, and take sizes from x.shape."
)
_UNSEEN = (
    "Its forward does something that a trace cannot hold, such as Python code that depends on sizes, "
    "values or earlier calls. Write that part with tensor operations."
)
_OTHER = "Write that step with PyTorch's tensor operations, or export a method that stops before it with method=."


def explain(error: BaseException, model: torch.nn.Module) -> str:
    """`error` is what the trace raised."""
    chain = list(_causes(error))
    # PyTorch may wrap the error, and the wrapper's traceback then ends outside the model.
    error = next((cause for cause in chain if any(is_model_code(step.tb_frame) for step in _steps(cause))), error)
    paths = {id(module): path for path, module in model.named_modules()}
    owner, place, is_branch = "the model", "", False
    for step in _steps(error):
        frame = step.tb_frame
        module = frame.f_locals.get(next(iter(frame.f_code.co_varnames), ""))  # The first argument is `self`.
        if paths.get(id(module)):
            owner = f"module {quoted(paths[id(module)])} ({type(module).__name__})"
        if is_model_code(frame):
            place = f" at {line_at(frame.f_code.co_filename, step.tb_lineno)}"
            is_branch = is_test(frame.f_code, step.tb_lasti)
    lines = str(error).strip().splitlines() or [""]
    if "TorchScript interpreter" in lines[0]:  # TorchScript's traceback comes first, and then the cause.
        lines = [line.removeprefix("RuntimeError: ") for line in lines if re.match(r"\w+Error: ", line)] or lines
        owner, advice = f"{owner}, in TorchScript code,", _unscripted(model) or _OTHER
    else:
        advice = _advice(chain, is_branch)
    cause = f"PyTorch's error was {type(error).__name__}: {lines[0][:300]}"
    return f"torch.export cannot trace {owner}{place}. {advice} {LAST_RESORT} {cause}"


def explain_fixed_size(what: str, assumed: list[tuple[Any, str]], model: torch.nn.Module) -> str:
    """`assumed` has the conditions that the trace put on the size, in order, each with the line that asked for it."""
    alone = [(condition, place) for condition, place in assumed if len(condition.free_symbols) == 1]
    fixing = [place for condition, place in alone if condition.is_Equality]
    bounding = [place for condition, place in alone if getattr(condition, "rel_op", "==") not in ("==", "!=")]
    place, is_branch = next(iter(fixing + bounding), ""), bool(bounding and not fixing)
    advice = " ".join(filter(None, [_BRANCH_ON_SIZE if is_branch else _LOOP, _unscripted(model)]))
    return (
        f"The model {'branches on' if is_branch else 'fixes'} {what}{f' at {place}' if place else ''}, so its trace "
        f"would not hold for other requests. {advice} {LAST_RESORT}"
    )


def explain_difference(size_branches: list[str]) -> str:
    """Says why a bundle may answer otherwise than its model, given the lines that branched on a size."""
    if not size_branches:
        return f"{_UNSEEN} {LAST_RESORT}"
    places = ", and at ".join(list(dict.fromkeys(size_branches))[:3])
    return f"The model branches on a size at {places}, and a trace holds one branch. {_BRANCH_ON_SIZE} {LAST_RESORT}"


def _advice(chain: list[BaseException], is_branch: bool) -> str:
    frames = [frame for error in chain for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules, text = {frame.f_globals.get("__name__") for frame in frames}, " ".join(map(str, chain))
    if rnn.__name__ in modules or any(type(v) is rnn.PackedSequence for f in frames for v in f.f_locals.values()):
        return _PACKED
    if ".numpy()" in text:
        return _NUMPY
    if "fake impl" in text or "UnsupportedOperatorException" in {type(error).__name__ for error in chain}:
        return f"It calls a custom operator, which a server cannot run without your code. {PLAIN_OPERATORS}"
    for error in chain:
        if isinstance(error, GuardOnDataDependentSymNode):
            return _BRANCH if is_branch else _SIZE if error.cond.is_Boolean or error.cond.is_Relational else _COUNT
    return _OTHER


def _unscripted(model: torch.nn.Module) -> str:
    scripted = [path for path, module in model.named_modules() if isinstance(module, torch.jit.ScriptModule)]
    if not scripted:
        return ""
    return (
        f"TorchScript fixes any size that it reads, so give {quoted(scripted[0] or 'dense')} as it was before "
        "torch.jit.script or torch.jit.trace."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _steps(error: BaseException) -> Iterator[Any]:
    step = error.__traceback__
    while step:
        yield step
        step = step.tb_next
