"""The long form: over a million inputs to the parsers, and then the C++ core under the sanitizers.

`python -m tests.fuzz kserve --only 1234` runs one input again, in this process.
"""

import argparse
import faulthandler
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import warnings
from pathlib import Path

from . import engine, sanitizers
from .targets import TARGETS

INPUTS_A_REPORT = 500
STALL_SECONDS = 300
MOST_DATA_BYTES = 8 << 30


def reports(name, seed, numbers, on_start=lambda number: None):
    logging.disable()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(prefix="coldrow-fuzz-") as scratch:
        target = TARGETS[name][0](Path(scratch))
        for first in range(0, len(numbers), INPUTS_A_REPORT):
            yield engine.run(target, seed, numbers[first : first + INPUTS_A_REPORT], on_start)


def feed(name, seed, numbers, current, pipe):
    faulthandler.enable()
    if "ASAN_OPTIONS" not in os.environ:  # Its shadow memory counts as data.
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_DATA_BYTES, MOST_DATA_BYTES))
    for tally in reports(name, seed, numbers, lambda number: setattr(current, "value", number)):
        pipe.send(tally)


def watched(name, seed, count):
    """In a child, so that a crash or a hang in native code names its input too. Either ends the target's run."""
    forks, total = multiprocessing.get_context("fork"), engine.Tally()
    current, (reading, writing) = forks.RawValue("q", -1), forks.Pipe(duplex=False)
    child = forks.Process(target=feed, args=(name, seed, range(count), current, writing))
    child.start()
    writing.close()
    try:
        while True:
            before = current.value
            if reading.poll(STALL_SECONDS):
                total.add(reading.recv())
            elif current.value == before:
                break
    except EOFError:
        child.join(STALL_SECONDS)
    finally:
        child.kill()
        child.join()
    if child.exitcode:
        total.note(current.value, "crash", f"the process hung, or ended with the status {child.exitcode}")
    return total


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Of {', '.join(TARGETS)}, parsers and sanitizers. Default: all.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1, help="Multiplies the amount of work.")
    parser.add_argument("--only", type=int, help="The number of one input.")
    options = parser.parse_args()
    names = options.names or ["parsers", "sanitizers"]
    if unknown := set(names) - {*TARGETS, "parsers", "sanitizers"}:
        parser.error(f"there is no target {unknown.pop()}")

    total = engine.Tally()
    for name in (name for name in TARGETS if name in names or "parsers" in names):
        if options.only is None:
            tally = watched(name, options.seed, round(TARGETS[name][1] * options.scale))
        else:
            (tally,) = reports(name, options.seed, [options.only])
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in tally.outcomes.most_common())
        print(f"{name}: {tally.outcomes.total():,} inputs in {tally.cpu_seconds:.0f} s of CPU: {outcomes}", flush=True)
        for report in tally.findings.values():
            print(f"{name}, {report}", flush=True)
        total.add(tally)
    if len(names) > 1 or names == ["parsers"]:
        print(f"{total.outcomes.total():,} inputs in {total.cpu_seconds:.0f} s, {total.outcomes['FAULT']} faults")
    is_clean = "sanitizers" not in names or sanitizers.run(options.seed, options.scale)
    return int(bool(total.findings) or not is_clean)


if __name__ == "__main__":
    sys.exit(main())
