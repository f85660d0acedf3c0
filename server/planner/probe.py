"""Measures what cannot be worked out: the runtime's memory, the dense part, and the disk.

It runs in a process of its own, which loads what a server would and nothing else.
"""

import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from .. import errors
from ..bundle.folder import Bundle
from ..config.settings import Settings
from ..workload.traffic import Traffic


@dataclass(frozen=True)
class Task:
    bundles: list[Bundle]
    settings: Settings
    traffic: Traffic
    times: bool


@dataclass(frozen=True)
class Times:
    """CPU seconds, and what the disk delivers."""

    decode: float  # Of a request.
    request_bytes: int
    sparse: float  # Of a request whose rows are all in memory.
    dense: float  # Of a request, in a full batch.
    read: float
    reads_a_second: float


@dataclass
class Probe:
    program_bytes: int = 0  # Mapped libraries, which processes share.
    server_bytes: int = 0  # A worker's own, before it loads a model.
    helper_bytes: int = 0  # A process without PyTorch.
    dense_bytes: dict[str, int] = field(default_factory=dict)
    batch_bytes: int = 0
    has_gpu: bool = False
    times: Times | None = None
    notes: list[str] = field(default_factory=list)


def run_probe(task: Task) -> Probe:
    command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]
    done = subprocess.run(command, input=pickle.dumps(task), capture_output=True)
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = "it was killed, most likely for lack of memory" if done.returncode == -9 else last_line
        raise errors.ResourceExhaustedError(f"The process that measures the model failed: {cause}.")
    outcome = pickle.loads(done.stdout)
    if isinstance(outcome, errors.ColdrowError):
        raise outcome
    return outcome


def resident(name: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0])


def main() -> None:
    task, reply = pickle.load(sys.stdin.buffer), sys.stdout.buffer
    sys.stdout = sys.stderr
    from ..updates.writer import process  # noqa: F401

    probe = Probe(helper_bytes=resident("RssAnon"))
    from .trials import measure

    try:
        measure(task, probe)
        pickle.dump(probe, reply)
    except errors.ColdrowError as error:
        pickle.dump(error, reply)
