"""What users have written against stays as it is."""

import pytest

from tests.formats.surface import PINNED, broken_lines, signature_of, surface_in_a_new_process


def test_nothing_public_is_removed_or_changed():
    assert not broken_lines(PINNED.read_text().splitlines(), surface_in_a_new_process())


@pytest.mark.parametrize(
    ("function", "fits"),
    [
        (lambda a, b=1, new=2, *, c=3, other=4: None, True),
        (lambda a=0, b=1, *, c=3: None, True),
        (lambda *, a=0, b=1, c=3: None, False),
        (lambda a, b, *, c=3: None, False),
        (lambda a, *, b=1, c=3: None, False),
        (lambda a, new=2, b=1, *, c=3: None, False),
        (lambda a, b=2, *, c=3: None, False),
        (lambda a, b=1, *, c=3, new: None, False),
        (lambda renamed, b=1, *, c=3: None, False),
    ],
)
def test_only_an_addition_keeps_a_signatures_lines(function, fits):
    pinned = signature_of("f", lambda a, b=1, *, c=3: None)
    assert (not broken_lines(pinned, list(signature_of("f", function)))) == fits
