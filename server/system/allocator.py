"""Keeps the memory of one batch for the next."""

import ctypes
import os
import platform

# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD.
_OPTIONS = {-1: 64 << 20, -2: 4 << 20, -3: 16 << 20}


def keep_freed_memory() -> None:
    """glibc would return a batch's tensors to the kernel, and fault them in again. An operator's own tuning wins."""
    is_tuned = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        for option, value in _OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
