"""Loaded into a server by `Gate`: each batch signs in, then waits while the test holds the lock."""

import fcntl
import os

from coldrow.dense.dense_part import DensePart
from coldrow.devices.engine import SparseEngine


def _behind_a_gate(function, name):
    def gated(*arguments, **keywords):
        with open(os.path.join(os.environ["BATCH_GATES"], name), "ab", buffering=0) as file:
            file.write(b".")
            fcntl.flock(file, fcntl.LOCK_SH)
        return function(*arguments, **keywords)

    return gated


SparseEngine.run = _behind_a_gate(SparseEngine.run, "gate")
DensePart.__call__ = _behind_a_gate(DensePart.__call__, "dense-gate")
