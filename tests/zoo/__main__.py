"""`python -m tests.zoo [PATTERN ...]` tries the models whose names match, or all, and prints a table of results."""

import argparse
import fnmatch
import sys
import tempfile
import traceback
from pathlib import Path

import coldrow
from coldrow.bundle.folder import ModelFolder
from coldrow.dense.dense_part import stored_dense_part
from coldrow.graph.merging import merging_of

from . import trial
from .catalog import ZOO


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.zoo", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as deepctr.DIN or 'rechub.*'")
    parser.add_argument("--export-only", action="store_true", help="start no server, and raise export's error")
    parser.add_argument("--keep", type=Path, help="leave the bundles in this folder")
    options = parser.parse_args()
    entries = [entry for name, entry in ZOO.items() if any(fnmatch.fnmatch(name, p) for p in options.patterns)]
    if not entries:
        parser.error(f"No model matches. The models are: {' '.join(ZOO)}")
    with tempfile.TemporaryDirectory() as scratch:
        models = options.keep or Path(scratch, "models")
        if options.export_only:
            for entry in entries:
                print(trial.export(entry, models))
            return 0
        rows = _try_all(entries, models, Path(scratch))

    print("| Model | Result | Merged | Reason |\n|---|---|---|---|")
    for entry in entries:
        print(f"| {entry.name} | {' | '.join(rows[entry.name])} |")
    results = [row[0] for row in rows.values()]
    print(f"\nOf {len(results)} models: " + ", ".join(f"{results.count(r)} {r}" for r in sorted(set(results))) + ".")
    return int("FAILED" in results)


def _try_all(entries, models, scratch):
    rows, exported = {}, []
    for entry in entries:
        print(f"Exporting {entry.name}", file=sys.stderr)
        try:
            trial.export(entry, models)
            exported.append(entry)
        except coldrow.ExportError as refusal:
            print(f"{entry.name} is refused: {refusal}", file=sys.stderr)
            rows[entry.name] = _row(_offloaded, entry, scratch / "offloaded", refusal)
        except Exception as error:
            rows[entry.name] = _failure(entry, error)
    server = trial.SharedServer(models, scratch)
    try:
        return rows | {entry.name: _row(_served, entry, server, models) for entry in exported}
    finally:
        server.stop()


def _served(entry, server, models):
    if server.check(entry):
        return "exact", "yes", ""
    bundle = ModelFolder.at(models / entry.name).open()
    with stored_dense_part(bundle) as (graph, weights):
        obstacle = merging_of(graph, weights, bundle.manifest)[1]
    assert obstacle, "The graph allows merging, and the server merged nothing."
    return "exact", "no", f"{obstacle}."


def _offloaded(entry, folder, refusal):
    if not entry.untraceable:
        raise refusal
    trial.check_offloaded(entry, folder)
    return "offload", "", entry.untraceable


def _row(check, entry, *arguments):
    try:
        return check(entry, *arguments)
    except Exception as error:
        return _failure(entry, error)


def _failure(entry, error):
    print(f"{entry.name} failed:\n{''.join(traceback.format_exception(error))}", file=sys.stderr)
    return "FAILED", "", type(error).__name__


if __name__ == "__main__":
    sys.exit(main())
