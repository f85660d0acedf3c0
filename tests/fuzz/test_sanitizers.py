"""Short runs of stress.cpp under each sanitizer, and of decoders.cpp."""

import subprocess

import pytest

from . import decoders
from .sanitizers import COMPILER, HERE, KINDS, MEMORY, build

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The programs share their objects."""
    return tmp_path_factory.mktemp("sanitizers")


def require(kinds, folder):
    line = [COMPILER, f"-fsanitize={kinds}", "-xc++", "-", "-o", folder / "empty"]
    if subprocess.run(line, input=b"int main() {}").returncode or subprocess.run(folder / "empty").returncode:
        pytest.skip(f"not even an empty program runs with -fsanitize={kinds} here")


@pytest.mark.parametrize("kinds", KINDS)
def test_the_core_is_clean(kinds, folder):
    require(kinds, folder)
    program = build(folder, kinds, [HERE / "stress.cpp"], f"stress-{kinds}", "-O0", "-DBATCHES_A_ROUND=10")
    done = subprocess.run([program, folder, "1", "0"], capture_output=True, text=True)
    assert done.returncode == 0 and "ids checked" in done.stdout, done.stdout + done.stderr


def test_the_decoders_are_clean(folder):
    require(MEMORY, folder)
    program = decoders.build(folder, "-O0")
    for name in decoders.DECODERS:
        tally = decoders.run(program, name, 0, range(3000))
        assert not tally.findings, "\n".join(tally.findings.values())
        assert all(tally.outcomes[outcome] > 300 for outcome in decoders.OUTCOMES[:2])
