"""The throughput to expect, from the probe's times and the reads a request."""

from typing import Literal

from ..config.settings import Settings
from .probe import Times

# The cost of gRPC, the batcher and the reply. These constants are allowances, which the `plan-speed` benchmark checks
# as a whole.
_CALL_SECONDS = 3e-4
_SECONDS_A_BYTE = 4e-9
# The share of the time that several cores are busy, as threads wait for the GIL and for wake-ups. A single core is
# always busy.
_BUSY_SHARE = 0.75
_DISK_SHARE = 0.9
# A server takes this much more CPU time than the probe, which repeats each stage by itself.
_SERVING_FACTOR = 1.35


def cpu_seconds(times: Times, reads: float) -> float:
    return _SERVING_FACTOR * (_gil_seconds(times) + times.sparse + times.dense + reads * times.read)


def throughput(times: Times, reads: float, cores: int, settings: Settings) -> tuple[float, Literal["cpu", "disk"]]:
    """The requests a second of a saturated server whose clients run on other cores, and what limits them."""
    threads = settings.workers * (settings.batch_threads(has_gpu=False) + 2)
    by_cpu = (_BUSY_SHARE if cores > 1 else 1) * min(
        min(cores, threads) / cpu_seconds(times, reads), settings.workers / _gil_seconds(times)
    )
    by_disk = _DISK_SHARE * times.reads_a_second / reads if reads else float("inf")
    return (by_cpu, "cpu") if by_cpu <= by_disk else (by_disk, "disk")


def _gil_seconds(times: Times) -> float:
    """The seconds for which one request holds its worker's GIL."""
    return _CALL_SECONDS + _SECONDS_A_BYTE * times.request_bytes + times.decode
