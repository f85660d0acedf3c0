"""Loaded into a server by `Gate`: each batch signs in, then waits while the test holds the lock."""

import fcntl
import os

from coldrow.devices.engine import SparseEngine

_run = SparseEngine.run


def _run_behind_the_gate(*arguments, **keywords):
    with open(os.environ["BATCH_GATE"], "ab", buffering=0) as file:
        file.write(b".")
        fcntl.flock(file, fcntl.LOCK_SH)
    return _run(*arguments, **keywords)


SparseEngine.run = _run_behind_the_gate
