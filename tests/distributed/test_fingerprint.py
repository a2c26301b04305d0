"""The hash of weights that is made from any parts of them."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from runner.distributed.fingerprint import MODULUS, hash_of

TYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float64])
LENGTHS = st.sampled_from([1, 7, 4096, 4097, 140_000])


def values(length, dtype):
    return torch.randn(length, generator=torch.Generator().manual_seed(length)).to(dtype)


@given(LENGTHS, TYPES, st.lists(st.floats(0, 1), max_size=4))
def test_the_parts_add_up_to_the_whole(length, dtype, shares):
    whole, cuts = values(length, dtype), [0, *sorted(int(share * length) for share in shares), length]
    parts = [hash_of([("w", whole[start:end], start)]) for start, end in itertools.pairwise(cuts)]
    assert sum(parts) % MODULUS == hash_of([("w", whole, 0)])


@given(LENGTHS, TYPES, st.floats(0, 0.999), st.integers(0, 7))
def test_any_flipped_bit_shows(length, dtype, place, bit):
    whole = values(length, dtype)
    changed = whole.clone()
    changed.view(torch.uint8)[int(place * whole.nbytes)] ^= 1 << bit
    assert hash_of([("w", changed, 0)]) != hash_of([("w", whole, 0)])


def test_it_follows_the_order_and_the_names_but_not_the_layout_in_memory():
    one, other = values(12, torch.float32).view(3, 4), values(13, torch.float32)[:12].view(3, 4)
    assert hash_of([("a", one, 0), ("b", other, 0)]) != hash_of([("a", other, 0), ("b", one, 0)])
    assert hash_of([("a", one, 0)]) != hash_of([("a", one.flip(0), 0)])
    assert hash_of([("a", one, 0)]) == hash_of([("a", one.T.contiguous().T, 0)])
