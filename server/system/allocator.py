"""How much freed memory glibc keeps. An operator's own tuning wins."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8
_KEPT_BYTES = 64 << 20
_MAPPED_FROM_BYTES = 16 << 20
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory(most_bytes: int = _KEPT_BYTES) -> None:
    """glibc would return a batch's tensors to the kernel, and fault them in again. Each arena keeps up to so much."""
    kept_bytes = min(most_bytes, _KEPT_BYTES)
    _tune(
        {
            _TRIM_THRESHOLD: kept_bytes,
            _TOP_PAD: kept_bytes // 16,
            _MMAP_THRESHOLD: min(kept_bytes // 2, _MAPPED_FROM_BYTES),
        }
    )


def limit_arenas(count: int) -> None:
    """Call it before threads start. glibc would make eight for each core, and each would keep what it once held."""
    _tune({_ARENA_MAX: count})


def return_freed_memory() -> None:
    if _libc:
        _libc.malloc_trim(0)


def _tune(options: dict[int, int]) -> None:
    if _libc and not any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ):
        for option, value in options.items():
            _libc.mallopt(option, value)
