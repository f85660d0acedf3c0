"""The throughput to expect, from the probe's times and the reads a request."""

from typing import Literal

from ..config.settings import Settings
from .probe import Times

# For gRPC, the batcher and the reply. These and the shares are allowances, which `plan-speed` checks as a whole.
_CALL_SECONDS = 3e-4
_SECONDS_A_BYTE = 4e-9
_BUSY_SHARE = 0.75  # Of several cores, which lose time to each other's GIL and wake-ups. A lone one is always busy.
_DISK_SHARE = 0.9


def cpu_seconds(times: Times, reads: float) -> float:
    return _python_seconds(times) + times.sparse + times.dense + reads * times.read


def throughput(times: Times, reads: float, cores: int, settings: Settings) -> tuple[float, Literal["cpu", "disk"]]:
    """Saturated, with the clients on other cores."""
    threads = settings.workers * (settings.lanes(has_gpu=False) + 2)
    by_cpu = (_BUSY_SHARE if cores > 1 else 1) * min(
        min(cores, threads) / cpu_seconds(times, reads), settings.workers / _python_seconds(times)
    )
    by_disk = _DISK_SHARE * times.reads_a_second / reads if reads else float("inf")
    return (by_cpu, "cpu") if by_cpu <= by_disk else (by_disk, "disk")


def _python_seconds(times: Times) -> float:
    """These hold a worker's GIL."""
    return _CALL_SECONDS + _SECONDS_A_BYTE * times.request_bytes + times.decode
