"""This operating-system process: its memory, its cores and its garbage collector."""

import gc
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

USABLE_GPU_MEMORY = 0.9  # the rest is for CUDA's context, NCCL's buffers and the allocator's gaps


def available_memory(groups: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the bytes that are free on the machine, or fewer under a control group's limit, such as a SLURM job's.

    Args:
        groups: The file that lists this process's control groups.
        root: The folder in which the control groups are mounted.
    """
    available: int = psutil.virtual_memory().available
    for limit_file in _memory_limit_files(groups, root):
        with suppress(OSError, ValueError, KeyError):  # this group has no limit
            lines = limit_file.with_name("memory.stat").read_text().splitlines()
            statistics = dict(line.split() for line in lines)
            used = int(statistics.get("total_rss") or statistics["anon"])  # its names in cgroups v1 and v2
            available = min(available, int(limit_file.read_text()) - used)
    return available


def _memory_limit_files(groups: Path, root: Path) -> Iterator[Path]:
    """Yield the files with the memory limits of this process's control groups, and of all groups above them."""
    if not groups.exists():
        return
    for line in groups.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        innermost = Path(name.lstrip("/"))
        for group in (innermost, *innermost.parents):
            if not controllers:  # cgroups v2
                yield root / group / "memory.max"
            elif "memory" in controllers.split(","):  # cgroups v1
                yield root / "memory" / group / "memory.limit_in_bytes"


def usable_cores() -> int:
    """Return the number of cores that this process may run on. Under SLURM those are the job's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def peak_memory() -> int:
    """Return the most bytes that this process has had resident."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


@contextmanager
def fast_imports() -> Iterator[None]:
    """Pause the garbage collector, which would walk a large library's objects again and again as it is imported.

    No object that exists at the end of the block is ever collected. So use it only in processes that Lockstep starts.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
