"""The limits that a container, a batch scheduler or a service manager has put on this process, on Linux."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """How many threads can be kept busy: the cores that the process may run on, or its CPU quota if that is less."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_quotas()])


def _quotas() -> Iterator[int]:
    """The CPU quota, in whole cores, of each control group that sets one."""
    for version, folder in groups("cpu"):
        files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # no quota is written as "max", or as -1
            quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
            if quota > 0:
                yield math.ceil(quota / period)


def groups(controller: str) -> Iterator[tuple[int, Path]]:
    """The cgroup version and the folder of this process's group and of each one above it. Any may hold a limit."""
    with suppress(OSError):
        for _, names, group in (line.split(":", 2) for line in MEMBERSHIP.read_text().splitlines()):
            if not names or controller in names.split(","):
                top, own = ROOT / controller if names else ROOT, Path(group.lstrip("/"))
                yield from ((1 if names else 2, top / level) for level in (own, *own.parents))
