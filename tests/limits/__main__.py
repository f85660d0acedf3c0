"""Measures CPU time and memory at a usual size and at ten times that, and fails where either grows much faster."""

import argparse
import logging
import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from coldrow.system.allocator import return_freed_memory

from .caps import MIB, measured
from .models import serving
from .workloads import ON_A_SERVER, WORKLOADS

MOST_GROWTH = 20
# Below these, a cost is mostly noise.
LEAST_SECONDS, LEAST_BYTES = 0.05, 4 * MIB


def cost_of(name, size, server=None):
    """A small run comes first, which pays for imports and set-up."""
    workload, usual = WORKLOADS[name]
    for amount in (max(2, usual // 10), size):
        with tempfile.TemporaryDirectory(prefix="coldrow-limits-") as scratch:
            work = workload(server or Path(scratch), amount)
            return_freed_memory()
            with measured(server) as cost:
                work()
    return cost


def main():
    parser = argparse.ArgumentParser("python -m tests.limits", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Of {', '.join(WORKLOADS)}. Default: all.")
    names = parser.parse_args().names or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    logging.disable()
    warnings.simplefilter("ignore")

    steep = []

    def report(name, measure):
        size = WORKLOADS[name][1]
        usual, large = measure(name, size), measure(name, 10 * size)
        cells = [f"{cost.seconds * 1000:,.0f} ms, {cost.size_bytes / MIB:,.0f} MiB" for cost in (usual, large)]
        print(f"| {name} | {size:,} | {' | '.join(cells)} |", flush=True)
        time_growth = large.seconds / max(usual.seconds, LEAST_SECONDS)
        if max(time_growth, large.size_bytes / max(usual.size_bytes, LEAST_BYTES)) > MOST_GROWTH:
            steep.append(name)

    def in_a_child(name, size):
        """Memory that earlier work has freed would hide what this takes."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            return child.submit(cost_of, name, size).result()

    print("| What grows | Usual size | Cost | At ten times the size |\n|---|--:|--:|--:|")
    for name in (name for name in names if name not in ON_A_SERVER):
        report(name, in_a_child)
    if served := [name for name in names if name in ON_A_SERVER]:
        with tempfile.TemporaryDirectory(prefix="coldrow-limits-") as scratch, serving(Path(scratch)) as server:
            for name in served:
                report(name, lambda name, size: cost_of(name, size, server))
    if steep:
        print(f"These cost more than {MOST_GROWTH} times as much: {', '.join(steep)}")
    return int(bool(steep))


if __name__ == "__main__":
    sys.exit(main())
