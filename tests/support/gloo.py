"""Runs a module as the two ranks of a training job."""

import os
import subprocess
import sys
from pathlib import Path

_RANK = """
import runpy, sys
from coldrow.system.imports import lasting_objects
with lasting_objects():
    import torchrec
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


def run_two_ranks(module, *arguments):
    """Each gets its rank as its last argument."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command, root = [sys.executable, "-c", _RANK, module, *map(str, arguments)], Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=root, env=environment) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
