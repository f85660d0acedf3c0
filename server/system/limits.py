"""What this process may use: its container's memory, its cores, and its file descriptors."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

_NO_LIMIT_FROM = 1 << 60


def memory_limit(root: Path = Path("/")) -> int | None:
    """The lowest limit of this process's cgroup and those above it."""
    limits = [int(words[0]) for words in _values(root, "memory", "memory.max", "memory.limit_in_bytes")]
    return min((limit for limit in limits if limit < _NO_LIMIT_FROM), default=None)


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _values(root, "cpu", "cpu.max", "cpu.cfs_quota_us cpu.cfs_period_us")
    return min([cores, *(math.ceil(int(quota) / int(period)) for quota, period in quotas)])


def raise_file_limit() -> None:
    """Raises the soft limit to the hard one. The usual 1,024 is only there for programs that use select()."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _values(root: Path, controller: str, v2_files: str, v1_files: str) -> Iterator[list[str]]:
    """In a container, the mount may start at the container's cgroup, so every level of the path is tried."""
    lines = []
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        mount, cgroup = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(group.lstrip("/"))
        for level in (cgroup, *cgroup.parents):
            with contextlib.suppress(OSError):
                files = (v1_files if controllers else v2_files).split()
                words = [word for file in files for word in (mount / level / file).read_text().split()]
                if words and all(word.isdigit() for word in words):
                    yield words
