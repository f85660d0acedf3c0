"""Runs programs, commands and servers with the release's code or with today's, and compares what they give."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from coldrow.process import ServerProcess

BUILT = Path(os.environ["RELEASE"])
PROGRAMS = Path(__file__).with_name("programs")


class Side:
    """On both sides, a program's `tests` is the release's, so that it builds the same models."""

    def __init__(self, *packages):
        paths = (*packages, BUILT / "source", PROGRAMS)
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}

    def python(self, *arguments, status=0, **environment):
        line = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            line, cwd=BUILT / "source", env=self.environment | environment, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
        return done.stdout + done.stderr * bool(status)

    def command(self, *arguments, status=0):
        return self.python("-m", "coldrow", *arguments, status=status)

    def call(self, program, function, *arguments):
        """Returns what a function of one of the `programs` returns."""
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(pickle.dumps(arguments))
            self.python("-m", "call", program, function, file.name)
            return pickle.loads(Path(file.name).read_bytes())

    def serve(self, path, **settings):
        settings = {"cache_size": "3MiB", "update_index_size": "1MiB", "poll_seconds": 0.1} | settings
        return ServerProcess(path, environment=self.environment, **settings)


OLD, NEW = Side(BUILT / "site"), Side()


def differences(old, new, place="the result"):
    """Says where `new` does not keep what `old` has. It may have more keys or members, and a value for None."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            yield from (
                differences(old[key], new[key], f"{place}[{key!r}]") if key in new else [f"{place} lacks {key!r}"]
            )
    elif isinstance(old, set) and isinstance(new, set):
        yield from (f"{place} lacks {member!r}" for member in old - new)
    elif isinstance(old, list | tuple) and type(new) is type(old) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{place}[{index}]")
    elif isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            yield f"{place} was {old.dtype}{list(old.shape)}, and is {new.dtype}{list(new.shape)}"
        elif not (np.allclose(new, old, 1e-5, 1e-5, True) if old.dtype.kind == "f" else np.array_equal(new, old)):
            yield f"{place} differs by up to {np.abs(new.astype(float) - old).max():.3g}"
    elif old is not None and (type(old) is not type(new) or old != new):
        yield f"{place} was {old!r:.300}, and is {new!r:.300}"


def assert_kept(old, new):
    found = list(differences(old, new))
    assert old and not found, "\n".join(found)
