"""Feeds numbered inputs to a target, and notes each one that is not answered or refused as it should be.

A target is made from a scratch folder, and is called with a `random.Random`, from which it makes one
input. So a target's name, a seed and a number name an input, and run it again.
"""

import contextlib
import dataclasses
import random
import resource
import signal
import time
import traceback
from collections import Counter
from pathlib import Path

from coldrow import ColdrowError

MOST_CPU_SECONDS = 5
MOST_GROWTH_BYTES = 256 << 20


class Hang(BaseException):
    """Not an Exception, so that no handler in the product takes it."""


@dataclasses.dataclass
class Tally:
    outcomes: Counter = dataclasses.field(default_factory=Counter)  # "accepted", or the error's type.
    findings: dict = dataclasses.field(default_factory=dict)  # For each place in the code, the first input's report.
    cpu_seconds: float = 0.0

    def add(self, other):
        self.outcomes += other.outcomes
        self.findings = other.findings | self.findings
        self.cpu_seconds += other.cpu_seconds

    def note(self, number, place, report):
        self.outcomes["FAULT"] += 1
        self.findings.setdefault(place, f"input {number}: {report}")


def run(target, seed, numbers, on_start=lambda number: None):
    tally, started = Tally(), time.process_time()
    handler = signal.signal(signal.SIGPROF, _give_up)
    try:
        _forget_peak()
        for number in numbers:
            on_start(number)
            _try(target, seed, number, tally)
    finally:
        signal.signal(signal.SIGPROF, handler)
    tally.cpu_seconds = time.process_time() - started
    return tally


def _try(target, seed, number, tally):
    peak, outcome = _peak_bytes(), "accepted"
    try:
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)  # CPU time, which a busy machine does not stretch.
        try:
            target(random.Random(seed << 32 | number))
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except (Exception, Hang) as error:
        outcome = type(error).__name__
        if not isinstance(error, ColdrowError) or error.status == "INTERNAL":
            last = traceback.extract_tb(error.__traceback__)[-1]
            report = "".join(traceback.format_exception(error, limit=-4))
            _forget_peak()
            return tally.note(number, (outcome, last.filename, last.lineno), report[-3000:])
    if (growth := _peak_bytes() - peak) > MOST_GROWTH_BYTES:
        _forget_peak()
        return tally.note(number, "memory", f"the peak of memory grew by {growth >> 20} MiB")
    tally.outcomes[outcome] += 1
    return None


def _give_up(*_):
    raise Hang(f"no answer in {MOST_CPU_SECONDS} s of CPU time")


def _peak_bytes():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _forget_peak():
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
