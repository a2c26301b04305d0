"""This operating-system process: its memory, its cores and its garbage collector."""

import gc
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def available_memory(groups: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """What the machine has free, or what is left under a control group's limit, such as a SLURM job's."""
    left: list[int] = [psutil.virtual_memory().available]
    for limit in _limit_files(groups, root):
        with suppress(OSError, ValueError, KeyError):  # no limit here
            stats = dict(row.split() for row in limit.with_name("memory.stat").read_text().splitlines())
            left.append(int(limit.read_text()) - int(stats.get("total_rss") or stats["anon"]))
    return min(left)


def _limit_files(groups: Path, root: Path) -> Iterator[Path]:
    """Those of this process's groups and of all above them, in either version of cgroups."""
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, own = line.split(":", 2)
        for group in (Path(own.lstrip("/")), *Path(own.lstrip("/")).parents):
            if not controllers:
                yield root / group / "memory.max"
            elif "memory" in controllers.split(","):
                yield root / "memory" / group / "memory.limit_in_bytes"


def usable_cores() -> int:
    """Those that this process may run on, which under SLURM are the job's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def fast_imports() -> Iterator[None]:
    """Pause the garbage collector, which would walk a large library's objects again and again as it is imported.

    All that exists at its end is never collected. So it is only for processes that Lockstep itself starts.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
