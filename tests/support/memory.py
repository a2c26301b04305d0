"""What this process holds, as glibc and Linux count it."""

import ctypes
import re
import threading
from contextlib import contextmanager
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them


class _Heap(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def allocated_bytes():
    """What malloc has handed out and not got back: mallinfo2's hblkhd and uordblks."""
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _Heap
    heap = read()
    return heap.field4 + heap.field7


@contextmanager
def added_peak_mb():
    """Yields a list, which afterwards holds how far the resident memory rose."""

    def status(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    # glibc raises this threshold as it goes, and then keeps freed tensors. So earlier tests would show in the figure.
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 2**20)
    Path("/proc/self/clear_refs").write_text("5")
    before, result = status("VmRSS"), []
    yield result
    result.append(status("VmHWM") - before)
    libc.mallopt(_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_TRIM_THRESHOLD, 2**26)


@contextmanager
def most_allocated_mb():
    """Yields a list, which afterwards holds how far malloc's total rose. Mapped files are not in that."""
    before, most, done = allocated_bytes(), [0], threading.Event()

    def watch():
        while not done.wait(0.002):
            most[0] = max(most[0], (allocated_bytes() - before) / 2**20)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield most
    finally:
        done.set()
        thread.join()
