"""`python -m call PROGRAM FUNCTION FILE` replaces the pickled arguments in the file with the function's result.

The programs in this folder are written against the release, and run unchanged with today's code.
"""

import importlib
import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    _, program, function, file = sys.argv
    result = getattr(importlib.import_module(program), function)(*pickle.loads(Path(file).read_bytes()))
    Path(file).write_bytes(pickle.dumps(result))
