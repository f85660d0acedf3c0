"""The long form: five million inputs to the parsers and the C++ decoders, and then the C++ core under the sanitizers.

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

from . import decoders, engine, sanitizers
from .decoders import DECODERS
from .targets import TARGETS

CHECKS = {"stress": sanitizers.stress, "bindings": sanitizers.bindings}
GROUPS = {"parsers": TARGETS, "decoders": DECODERS, "sanitizers": CHECKS}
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


def fuzz(name, folder, options):
    if name in DECODERS:
        first, count = (0, round(DECODERS[name] * options.scale)) if options.only is None else (options.only, 1)
        return decoders.run(decoders.build(folder), name, options.seed, range(first, first + count))
    if options.only is None:
        return watched(name, options.seed, round(TARGETS[name][1] * options.scale))
    (tally,) = reports(name, options.seed, [options.only])
    return tally


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    known = [*TARGETS, *DECODERS, *CHECKS]
    parser.add_argument("names", nargs="*", help=f"Of {', '.join([*known, *GROUPS])}. Default: all.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1, help="Multiplies the amount of work.")
    parser.add_argument("--only", type=int, help="The number of one input.")
    options = parser.parse_args()
    names = [name for given in options.names or GROUPS for name in GROUPS.get(given, [given])]
    if unknown := set(names) - set(known):
        parser.error(f"there is no target {unknown.pop()}")

    total, targets = engine.Tally(), [name for name in names if name not in CHECKS]
    with tempfile.TemporaryDirectory(prefix="coldrow-sanitizers-") as folder:
        for name in targets:
            tally = fuzz(name, Path(folder), options)
            outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in tally.outcomes.most_common())
            print(f"{name}: {tally.outcomes.total():,} inputs in {tally.cpu_seconds:.0f} s of CPU: {outcomes}")
            for report in tally.findings.values():
                print(f"{name}, {report}")
            sys.stdout.flush()
            total.add(tally)
        if len(targets) > 1:
            print(f"{total.outcomes.total():,} inputs in {total.cpu_seconds:.0f} s, {total.outcomes['FAULT']} faults")
        are_clean = [CHECKS[name](Path(folder), options.seed, options.scale) for name in names if name in CHECKS]
    return int(bool(total.findings) or not all(are_clean))


if __name__ == "__main__":
    sys.exit(main())
