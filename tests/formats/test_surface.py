"""What users have written against stays as it is."""

import subprocess
import sys

import pytest

from tests.formats.surface import PINNED, signature_of
from tests.support.servers import ROOT


def test_nothing_public_is_removed_or_changed():
    script = "from tests.formats.surface import surface; print(*surface(), sep=chr(10))"
    today = set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).splitlines())
    gone = [line for line in PINNED.read_text().splitlines() if line not in today]
    assert not gone, "If users' code is meant to break, run `python -m tests.formats.surface`:\n" + "\n".join(gone)


@pytest.mark.parametrize(
    ("function", "fits"),
    [
        (lambda a, b=1, new=2, *, c=3, other=4: None, True),
        (lambda a, *, b=1, c=3: None, False),
        (lambda a, new=2, b=1, *, c=3: None, False),
        (lambda a, b=2, *, c=3: None, False),
        (lambda a, b=1, *, c=3, new: None, False),
        (lambda renamed, b=1, *, c=3: None, False),
    ],
)
def test_only_an_addition_keeps_a_signatures_lines(function, fits):
    assert (set(signature_of("f", lambda a, b=1, *, c=3: None)) <= set(signature_of("f", function))) == fits
