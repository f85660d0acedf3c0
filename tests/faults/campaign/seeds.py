"""One process's share of a long campaign."""

import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path


def run_seeds(queue, parent, verbose):
    """Takes seeds until it gets None. A seed that fails is reported, and the others go on."""
    from .deployment import Workshop  # The parent process does without PyTorch.

    with tempfile.TemporaryDirectory(prefix="campaign-", dir=parent) as top, Workshop(Path(top).resolve()) as workshop:
        return sum((_run_seed(workshop, seed, verbose) for seed in iter(queue.get, None)), Counter())


def _run_seed(workshop, seed, verbose):
    from ..mounts import NotAllowedError
    from .run import Setup, run

    started, steps, counts = time.monotonic(), [], Counter()

    def say(step):
        steps.append(f"{time.monotonic() - started:5.1f} s, {step}")
        if verbose:
            print(steps.pop(), file=sys.stderr)

    try:
        with tempfile.TemporaryDirectory(dir=workshop.folder) as folder:
            counts, outcome = run(workshop, Path(folder), seed, Setup.of(seed), say), "passed"
    except NotAllowedError as error:
        outcome = "SKIPPED"
        print(f"Seed {seed} has power cuts, and {error}", file=sys.stderr)
    except Exception:
        outcome = "FAILED"
        print(*steps[-8:], traceback.format_exc(), sep="\n", file=sys.stderr)
    print(f"seed {seed} {outcome} in {time.monotonic() - started:.0f} s", file=sys.stderr)
    return counts + Counter([f"seeds {outcome}"])
