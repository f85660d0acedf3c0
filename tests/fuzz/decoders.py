"""Runs the targets of decoders.cpp under the address and undefined-behaviour sanitizers."""

import resource
import subprocess

from . import engine, sanitizers

# Each target's number of inputs in the long form.
DECODERS = {
    "c++/key-sets": 1_200_000,
    "c++/run-indexes": 700_000,
    "c++/id-indexes": 800_000,
    "c++/layouts": 300_000,
    "c++/records": 1_000_000,
    "c++/stored-vectors": 400_000,
    "c++/slots": 400_000,
}
OUTCOMES = ("valid and right", "damaged and in bounds", "refused")


def build(folder, *options):
    return sanitizers.build(folder, sanitizers.MEMORY, [sanitizers.HERE / "decoders.cpp"], "decoders", *options)


def run(program, name, seed, numbers):
    """The first fault ends the target's run."""
    tally, started = engine.Tally(), _children_seconds()
    line = [program, name.removeprefix("c++/"), *map(str, (seed, numbers.start, len(numbers)))]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        tally.note(done.stdout.removeprefix("input ").strip(), name, done.stderr[:3000] or "no answer")
    else:
        tally.outcomes.update({outcome: int(n) for outcome, n in zip(OUTCOMES, done.stdout.split(), strict=True)})
    tally.outcomes, tally.cpu_seconds = +tally.outcomes, _children_seconds() - started
    return tally


def _children_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
