"""Tells the model's code from that of the libraries under it, so that messages can name the model's lines."""

import linecache
import sys
import traceback
from types import FrameType

_LIBRARIES = frozenset({"coldrow", "fbgemm_gpu", "mpmath", "numpy", "sympy", "torch", *sys.stdlib_module_names})


def is_model_code(frame: FrameType) -> bool:
    is_generated = frame.f_code.co_filename.startswith("<eval_with_key>")  # torch.fx has written it.
    return not is_generated and _module_of(frame).partition(".")[0] not in _LIBRARIES


def model_frame() -> FrameType | None:
    """Returns the innermost running frame of the model that is being traced."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if _module_of(frame).startswith("torch.export."):  # The frames further out have called export.
            break
        if is_model_code(frame):
            return frame
    return None


def line_at(file: str, number: int) -> str:
    text = linecache.getline(file, number).strip()
    return f"{file}:{number} (`{text[:120]}`)" if text else f"{file}:{number}"


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
