"""The probe's process, which reads a `Task` from standard input and writes a `Probe` to standard output.

The order of the imports is part of the measurement: memory is read once before PyTorch is loaded, and again after.
"""

import pickle
import sys

from .. import errors
from ..system.imports import lasting_objects
from .probe import Probe, resident


def main() -> None:
    task, reply = pickle.load(sys.stdin.buffer), sys.stdout.buffer
    sys.stdout = sys.stderr
    from ..updates.writer import process  # noqa: F401

    probe = Probe(helper_bytes=resident().anonymous)
    with lasting_objects():
        from .trials import measure

    try:
        measure(task, probe)
        pickle.dump(probe, reply)
    except errors.ColdrowError as error:
        pickle.dump(error, reply)
