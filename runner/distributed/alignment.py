"""Kernels are chosen by their tensors' addresses, and round a vector's tail differently. An exact run pads for that."""

ALIGNMENT = 64  # elements


def aligned(length: int) -> int:
    """Return the least multiple of `ALIGNMENT` that holds this many elements."""
    return -(-length // ALIGNMENT) * ALIGNMENT
