"""What the benchmarks share: interleaved rounds, medians with their ranges, and the disk's limit."""

import contextlib
import json
import os
import platform
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil


class MedianRange(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "MedianRange":
        return cls(statistics.median(values), min(values), max(values))


def interleaved(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Runs each contender once a round, so that changes in the machine's speed affect them alike."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def compared(results: Mapping[str, Sequence[float]], ours: str = "coldrow") -> dict[str, Any]:
    """Returns each contender's median and range, and those of the ratio of `ours` to it, taken round by round."""
    summary: dict[str, Any] = {name: MedianRange.of(values) for name, values in results.items()}
    for name, values in results.items():
        if name != ours and all(values):
            summary[f"{ours} / {name}"] = MedianRange.of([a / b for a, b in zip(results[ours], values, strict=True)])
    return summary


def rate(count: float, work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return count / (time.perf_counter() - started)


def fio_reads_per_second(file: Path, seconds: float) -> float:
    """Random 4 KiB direct reads at fio's best depth. Zero if fio is not installed."""
    if not shutil.which("fio"):
        return 0
    best = 0.0
    for depth in (128, 256, 512):
        options = {
            "name": "reads",
            "filename": str(file).replace(":", r"\:"),
            "rw": "randread",
            "bs": "4k",
            "direct": 1,
            "norandommap": 1,
            "ioengine": "libaio",
            "iodepth": depth,
            "iodepth_batch_submit": depth // 4,
            "iodepth_batch_complete_max": depth,
            "runtime": f"{int(seconds * 1000)}ms",
            "output-format": "json",
        }
        command = ["fio", "--readonly", "--time_based", *(f"--{key}={value}" for key, value in options.items())]
        report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        best = max(best, report["jobs"][0]["read"]["iops"])
    return best


def largest_table_file(model: Path) -> Path:
    return max(model.glob("*/*.rows"), key=lambda file: file.stat().st_size)


def drop_from_page_cache(file: Path) -> None:
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in family(pid))


def resident_bytes(pid: int) -> int:
    return psutil.Process(pid).memory_info().rss


def peak_resident_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def family_memory(pid: int) -> int:
    """Returns the memory of a process and its children.

    A mapped file counts once, and the page cache of scratch files not at all.
    """
    private, mapped = 0, {}
    for process in family(pid):
        with contextlib.suppress(psutil.Error, OSError):
            for mapping in process.memory_maps():
                private += mapping.anonymous
                if mapping.path.startswith("/") and not Path(mapping.path).name.startswith("#"):
                    mapped[mapping.path] = max(mapped.get(mapping.path, 0), mapping.rss - mapping.anonymous)
    return private + sum(mapped.values())


def hardware() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    return {"cpu": name, "cores": os.cpu_count(), "memory_gib": round(psutil.virtual_memory().total / 2**30)}
