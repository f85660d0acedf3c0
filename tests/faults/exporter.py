"""Exports in processes that are cheap to kill: each is forked from one that has imported PyTorch."""

import json
import os
import pickle
import signal
import subprocess
import sys
import traceback

import numpy as np

import coldrow
from tests.support.servers import ROOT

from .history import TABLES, ids_of, rows_of


class Exporter:
    def __init__(self, environment):
        line, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
        self._process = subprocess.Popen(line, stdin=pipe, stdout=pipe, env=environment, cwd=ROOT)
        self.pid = self._process.pid

    def run(self, job, *arguments, forks=True):
        """What a job imports when it does not fork is there for the later ones."""
        pickle.dump((job, arguments, forks), self._process.stdin)
        self._process.stdin.flush()
        *errors, status = json.loads(self._process.stdout.readline())
        if status == -signal.SIGKILL:
            raise coldrow.UnavailableError("The export was killed.")
        if errors:
            raise coldrow.ExportError(errors[0])
        assert status == 0, "an export ended with an error that is not coldrow's"

    def close(self):
        self._process.communicate()


def export(model, rows, number, sequence, shard_dirs):
    slots, tables = np.arange(rows), []
    for name, options in TABLES.items():
        ids = ids_of(name, slots) if name == "keyed" else None
        tables.append(coldrow.Table(name, rows_of(name, slots, -number), dtype="fp32", ids=ids, **options))
    coldrow.export_tables(model, tables, update_sequence=sequence, shard_dirs=shard_dirs)


def publish(snapshot, model):
    from coldrow.export import from_snapshot

    from_snapshot.publish(coldrow.open_snapshot(snapshot), model)


def restore(snapshot, model, state):
    from coldrow.export import from_snapshot

    from_snapshot.restore(coldrow.open_snapshot(snapshot), model, state)


def _status_of(job, arguments):
    try:
        job(*arguments)
    except coldrow.ColdrowError as error:
        print(json.dumps(str(error)), end=",", flush=True)
    except Exception:
        traceback.print_exc(file=sys.__stderr__)
        return 1
    return 0


def main():
    from coldrow.export import arrays, from_snapshot  # noqa: F401

    sys.stderr = open(os.devnull, "w")  # noqa: SIM115  For the progress bars.
    while sys.stdin.buffer.peek(1):
        job, arguments, forks = pickle.load(sys.stdin.buffer)
        print("[", end="", flush=True)
        if forks and not (child := os.fork()):
            os._exit(_status_of(job, arguments))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if forks else _status_of(job, arguments)
        print(status, "]", flush=True)


if __name__ == "__main__":
    main()
