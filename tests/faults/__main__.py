"""The long forms: python -m tests.faults [hosts|disks|rudeness|swaps|soak ...]"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from . import disks, hosts, rudeness, soak
from .mounts import NotAllowedError

PARTS = {
    "hosts": [hosts.run],
    "disks": [disks.run, disks.run_at_rest, disks.run_on_a_real_disk],
    "rudeness": [rudeness.run],
    "swaps": [soak.run_swaps],
    "soak": [soak.run],
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}. All of them by default.")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", default="/var/tmp", help="Where to work. It should be on a disk.")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    for name in arguments.parts or PARTS:
        for run in PARTS[name]:
            started = time.monotonic()
            with tempfile.TemporaryDirectory(prefix="faults-", dir=arguments.folder) as folder:
                try:
                    figures = run(Path(folder).resolve(), arguments.seed)
                except NotAllowedError as error:
                    print(f"{name}: SKIPPED {run.__name__}, as {error}", file=sys.stderr)
                    continue
            print(f"{name}: passed in {time.monotonic() - started:.0f} s")
            print(*(f"  {key}: {value}" for key, value in figures.items()), sep="\n", flush=True)


main()
