"""Measures the CPU time and the memory that some work takes, in this process or in a server, and caps both."""

import contextlib
import dataclasses
import re
import resource
import time
from pathlib import Path

import psutil
import pytest

import coldrow

MIB = 1 << 20
_MOST_CPU_SECONDS = 300  # The kernel then ends the process.


@dataclasses.dataclass
class Cost:
    seconds: float = 0  # Of CPU, which a busy machine does not stretch.
    size_bytes: int = 0  # How far the resident memory rose.


@contextlib.contextmanager
def measured(server=None, mapped_gib=8):
    """Gives a `Cost`, which is filled in at the end. A server's is that of all its processes.

    No process can map more than `mapped_gib` of further memory, so a fault cannot fill the host.
    """
    root = psutil.Process(server and server.process.pid)
    pids, cost = [process.pid for process in (root, *(root.children(recursive=True) if server else ()))], Cost()
    with contextlib.ExitStack() as limits:
        for pid in pids:
            limits.enter_context(_limited(pid, resource.RLIMIT_DATA, _status(pid, "VmData") + (mapped_gib << 30)))
            limits.enter_context(_limited(pid, resource.RLIMIT_CPU, int(_cpu_seconds(pid)) + _MOST_CPU_SECONDS))
            Path(f"/proc/{pid}/clear_refs").write_text("5")
        resident, started = sum(_status(pid, "VmRSS") for pid in pids), sum(map(_cpu_seconds, pids))
        yield cost
        cost.seconds = sum(map(_cpu_seconds, pids)) - started
        cost.size_bytes = max(0, sum(_status(pid, "VmHWM") for pid in pids) - resident)


@contextlib.contextmanager
def capped(server=None, seconds=20, mib=256, mapped_gib=8):
    """The caps are several times what the work takes, so only work of another order passes them."""
    with measured(server, mapped_gib) as cost:
        yield
    print(f"{cost.seconds:.3f} s, {cost.size_bytes / MIB:.0f} MiB")
    assert cost.seconds < seconds and cost.size_bytes < mib * MIB, cost


@contextlib.contextmanager
def refused(message, server=None, mib=64):
    """`message` has the cause and the fix."""
    with capped(server, seconds=3, mib=mib), pytest.raises(coldrow.ColdrowError, match=message) as caught:
        yield
    assert caught.value.status != "INTERNAL"


@contextlib.contextmanager
def _limited(pid, kind, most):
    old = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (most if old[0] == resource.RLIM_INFINITY else min(most, old[0]), old[1]))
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, kind, old)


def _status(pid, field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def _cpu_seconds(pid):
    return time.clock_gettime(~pid << 3 | 2)  # The clock that clock_getcpuclockid gives.
