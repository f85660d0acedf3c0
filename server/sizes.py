"""Byte counts as people write and read them."""

import numbers
import re
from fractions import Fraction

from .errors import InvalidArgumentError, quoted

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(size: int | float | str) -> int:
    """Bytes from a number or from text such as '256MiB' (powers of 1024) or '1.5 GB' (of 1000)."""
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        # A number between 0 and 1 was probably meant as a share of the tables.
        if size == 0 or 1 <= size < 2**63:
            return int(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().replace("_", ""))):
        number, prefix, binary = match.groups()
        if prefix or "." not in number:
            power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
            return int(Fraction(number) * (1024 if binary else 1000) ** power)
    raise InvalidArgumentError(
        f"{quoted(size)} is not a size. Give bytes, or a number with a unit, such as '256MiB' or '1.5GB'."
    )


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if round(abs(size_bytes), 1) < 1024:
            return f"{size_bytes:.0f} B" if unit == "B" else f"{size_bytes:.1f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.1f} TiB"
