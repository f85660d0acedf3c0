"""What a dense back end is, and which ones each kind of device tries."""

from collections.abc import Callable, Sequence

import torch

from ..graph.program import Program
from .torchscript import scripted

# It takes a program's inputs and gives its outputs. It raises a RuntimeError for inputs that the program does not take.
Runner = Callable[..., Sequence[torch.Tensor]]
# It compiles a program. If it cannot, it tells its second argument why, and returns None.
BackEnd = Callable[[Program, Callable[[str], object]], Runner | None]

# The first that takes a program runs it. If none does, interpreter.py runs it operator by operator.
BACK_ENDS: dict[str, list[BackEnd]] = {"cpu": [scripted], "cuda": []}
