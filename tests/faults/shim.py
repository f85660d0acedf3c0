"""Faults between a process and its system calls, through shim.c."""

import contextlib
import ctypes
import mmap
import os
import subprocess
from pathlib import Path

READ, WRITE, SYNC, CREATE, REMOVE, LINK = 1, 2, 4, 8, 16, 32
GROWTH = WRITE | CREATE
CHANGE = GROWTH | SYNC | REMOVE
PASS, FAIL, SHORTEN, HOLD, TRACE = range(5)


class _Plan(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int) for name in ("action", "calls", "error", "first", "end", "seen")),
        *((name, ctypes.c_char * 1024) for name in ("part", "trace")),
    ]


class Shim:
    """It acts on the processes that are started with its `environment`."""

    def __init__(self, folder):
        library, plan, self.trace = folder / "shim.so", folder / "plan", folder / "trace"
        source = Path(__file__).with_name("shim.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-o", library, source, "-ldl"], check=True)
        plan.write_bytes(bytes(_Plan(trace=os.fsencode(self.trace))))
        with plan.open("r+b") as file:
            self._plan = _Plan.from_buffer(mmap.mmap(file.fileno(), 0))
        self.environment = {"LD_PRELOAD": str(library), "FAULT_PLAN": str(plan)}

    @contextlib.contextmanager
    def doing(self, action, calls, part, error=0, after=0, times=1 << 30):
        """To those calls on paths that contain `part`. Gives a function that tells whether one has been hit."""
        plan = self._plan
        plan.calls, plan.error, plan.part = calls, error, os.fsencode(part)
        plan.first, plan.end, plan.seen = after, after + times, 0
        plan.action = action
        try:
            yield lambda: plan.seen > after
        finally:
            plan.action = PASS
