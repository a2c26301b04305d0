"""A shuffle that is computed, not stored."""

import numpy as np
from numpy.typing import NDArray

from runner.seeds import mix

_ROUNDS = 8
_LEAST_BITS = 6  # narrower halves shuffle a tiny dataset unevenly


def permute(positions: NDArray[np.int64], length: int, key: int) -> NDArray[np.int64]:
    """Where `positions` land in the permutation of `range(length)` that `key` picks.

    A Feistel network permutes the numbers below the next power of two. One that lands beyond `length` goes through
    it again, until it is back in range.
    """
    bits = max((length - 1).bit_length(), _LEAST_BITS)
    keys = [np.uint64(mix(key, index)) for index in range(_ROUNDS)]
    values = _feistel(positions.astype(np.uint64), bits, keys)
    outside = np.flatnonzero(values >= length)
    while outside.size:
        values[outside] = _feistel(values[outside], bits, keys)
        outside = outside[values[outside] >= length]
    return values.astype(np.int64)


def _feistel(values: NDArray[np.uint64], bits: int, keys: list[np.uint64]) -> NDArray[np.uint64]:
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = values >> np.uint64(right_bits), values & np.uint64(2**right_bits - 1)
    for key in keys:
        stirred = (right ^ key) * np.uint64(0xBF58476D1CE4E5B9)
        stirred ^= stirred >> np.uint64(29)
        stirred *= np.uint64(0x94D049BB133111EB)
        left, right = right, left ^ (stirred >> np.uint64(64 - left_bits))
        left_bits, right_bits = right_bits, left_bits
    return np.asarray((left << np.uint64(right_bits)) | right)
