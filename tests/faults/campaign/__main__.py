"""python -m tests.faults.campaign [--seeds 1-40] [--processes 2]"""

import argparse
import multiprocessing
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from .seeds import run_seeds


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.campaign")
    parser.add_argument("--seeds", default="1-40", help="One seed, or FIRST-LAST. Each has 25 kills.")
    parser.add_argument("--processes", type=int, default=2, help="How many seeds run at once.")
    parser.add_argument("--folder", default="/var/tmp", help="Where to work. It should be on a disk.")
    parser.add_argument("--verbose", action="store_true", help="Print every step.")
    arguments = parser.parse_args()
    first, _, last = arguments.seeds.partition("-")
    seeds, started = range(int(first), int(last or first) + 1), time.monotonic()
    os.environ["OMP_NUM_THREADS"] = "1"  # Idle threads of PyTorch and NumPy would spin.
    count, context = min(arguments.processes, len(seeds)), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        queue = manager.Queue()
        for seed in [*seeds, *[None] * count]:
            queue.put(seed)
        runs = [pool.submit(run_seeds, queue, arguments.folder, arguments.verbose) for _ in range(count)]
        counts = sum((run.result() for run in runs), Counter())
    print(f"campaign: seeds {arguments.seeds} in {time.monotonic() - started:.0f} s")
    print(*(f"  {name}: {number:,}" for name, number in sorted(counts.items())), sep="\n")
    sys.exit(bool(counts["seeds FAILED"]))


if __name__ == "__main__":
    main()
