"""Exports in processes that are cheap to kill: each is forked from one that has imported PyTorch."""

import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np

import coldrow
from tests.support.servers import ROOT

from .history import TABLES, ids_of, rows_of


class Exporter:
    def __init__(self, environment):
        line, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
        self._process = subprocess.Popen(line, stdin=pipe, stdout=pipe, text=True, env=environment, cwd=ROOT)
        self.pid = self._process.pid

    def run(self, job, *arguments):
        print(json.dumps([job, *arguments], default=str), file=self._process.stdin, flush=True)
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


def main():
    from coldrow.export import arrays, from_snapshot  # noqa: F401

    def of_snapshot(job):
        return lambda *paths: job(coldrow.open_snapshot(paths[0]), *map(Path, paths[1:]))

    jobs = {"export": export} | {name: of_snapshot(getattr(from_snapshot, name)) for name in ("publish", "restore")}
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115  For the progress bars.
    for line in sys.stdin:
        job, *arguments = json.loads(line)
        print("[", end="", flush=True)
        if not (child := os.fork()):
            try:
                jobs[job](*arguments)
            except coldrow.ColdrowError as error:
                print(json.dumps(str(error)), end=",", flush=True)
            except Exception:
                traceback.print_exc(file=sys.__stderr__)
                os._exit(1)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), "]", flush=True)


if __name__ == "__main__":
    main()
