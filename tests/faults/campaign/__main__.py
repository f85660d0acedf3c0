"""python -m tests.faults.campaign [--seeds 1-41] [--processes 2]"""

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
    parser.add_argument("--seeds", default="1-41", help="Such as 7, 1-20 or 3,8-9. Each has 25 kills.")
    parser.add_argument("--processes", type=int, default=2, help="How many seeds run at once.")
    parser.add_argument("--folder", default="/var/tmp", help="Where to work. It should be on a disk.")
    parser.add_argument("--verbose", action="store_true", help="Print every step.")
    arguments = parser.parse_args()
    spans = [[int(end) for end in span.split("-")] for span in arguments.seeds.split(",")]
    seeds, started = [seed for span in spans for seed in range(span[0], span[-1] + 1)], time.monotonic()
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
