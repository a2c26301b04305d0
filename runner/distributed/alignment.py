"""The padding that an exact run puts between tensors which share one buffer.

A kernel may round differently when its tensor starts at another address. With this padding, each tensor is aligned in
the buffer as it would be on its own.
"""

ALIGNMENT = 64  # elements


def aligned(length: int) -> int:
    """Return the least multiple of `ALIGNMENT` that holds this many elements."""
    return -(-length // ALIGNMENT) * ALIGNMENT
