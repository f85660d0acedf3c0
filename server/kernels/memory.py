"""Memory for rows."""

import contextlib
import mmap

import numpy as np

from ..errors import ResourceExhaustedError
from ..sizes import format_size

_HUGE_PAGE_BYTES = 2 << 20


def allocate(size_bytes: int, purpose: str) -> np.ndarray:
    """Zeroed private memory, in huge pages where the system allows. Untouched pages cost nothing."""
    try:
        mapping = mmap.mmap(-1, size_bytes + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise ResourceExhaustedError(
            f"This host cannot give {format_size(size_bytes)} of memory for {purpose}."
        ) from None
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE_BYTES
    # Whole huge pages only: a partial one would take memory beyond the size that was asked for.
    if whole_bytes := size_bytes - size_bytes % _HUGE_PAGE_BYTES:
        with contextlib.suppress(OSError, AttributeError):
            mapping.madvise(mmap.MADV_HUGEPAGE, start, whole_bytes)
    return memory[start : start + size_bytes]
