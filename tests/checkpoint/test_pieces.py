"""Ranges of a split tensor and of its pieces, against plain slicing."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.checkpoint.pieces import Pieces


def reader_of(tensor):
    return lambda flat, start: flat.copy_(tensor.flatten()[start : start + len(flat)])


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 5), st.data())
def test_any_range_is_read_from_the_whole_and_from_the_pieces(number, rows, columns, data):
    whole = torch.arange(1.0, 1 + rows * number * columns).view(rows, -1)
    chunks = whole.chunk(number, dim=1)
    pieces = Pieces(number, run=columns)
    assert torch.equal(pieces.join(torch.stack(chunks)), whole.flatten())

    start, stop = sorted(data.draw(st.integers(0, whole.numel())) for _ in range(2))
    pieces.read_whole([reader_of(chunk) for chunk in chunks], read := torch.empty(stop - start), start)
    assert torch.equal(read, whole.flatten()[start:stop])

    index = data.draw(st.integers(0, number - 1))
    start, stop = sorted(data.draw(st.integers(0, rows * columns)) for _ in range(2))
    expected = chunks[index].flatten()[start:stop]
    pieces.read_piece(reader_of(whole), index, read := torch.empty(stop - start), start)
    assert torch.equal(read, expected)

    placed = torch.zeros(whole.numel())
    for values, first in pieces.in_place(index, expected, start):
        placed[first : first + len(values)] += values
    assert torch.equal(placed, whole.flatten() * torch.isin(whole.flatten(), expected))
