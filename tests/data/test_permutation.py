"""The shuffle."""

import collections

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from runner.data.samplers import permute
from runner.runtime.seeds import Purpose, derive, mix


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_the_shuffle_is_a_permutation(length, key):
    assert sorted(permute(np.arange(length), length, key)) == list(range(length))


def test_the_shuffle_is_even():
    counts = collections.Counter(tuple(permute(np.arange(4), 4, mix(0, key))) for key in range(1200))
    assert len(counts) == 24
    assert sum((count - 50) ** 2 / 50 for count in counts.values()) < 49.7  # chi-squared at 0.001


def test_the_shuffle_and_the_seeds_never_change():
    """A resumed run depends on both. SplitMix64's first output from state 0 is a published value."""
    assert mix(0, 0) == 0xE220A8397B1DCDAF
    assert permute(np.arange(4), 10**9, derive(0, Purpose.SHUFFLE, 0)).tolist() == [
        990832227,
        844292748,
        336223067,
        560586243,
    ]
