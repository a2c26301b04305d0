"""A tensor that tensor or expert parallelism has split into equal pieces, and ranges of a piece or of the whole.

Flattened, such a tensor is a row of equally long runs, which go to the pieces in turn. That covers a split along any
dimension, and a fused layer's.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_ELEMENTS = 2**24  # of the whole tensor, that are worked on at a time

Read = Callable[[Tensor, int], object]  # fills a flat tensor with the elements from a start on


class Pieces(NamedTuple):
    """Element `i` of the flattened whole is in the piece `(i // run) % number`."""

    number: int
    run: int

    def take(self, whole: Tensor, index: int) -> Tensor:
        """Return one piece of a tensor, with a row for each run."""
        return whole.reshape(-1, self.number, self.run)[:, index]

    def join(self, pieces: Tensor) -> Tensor:
        """Return the flattened whole of all pieces, which are given one after the other."""
        return pieces.reshape(self.number, -1, self.run).transpose(0, 1).reshape(-1)

    def read_piece(self, read_whole: Read, index: int, flat: Tensor, start: int) -> None:
        """Fill `flat` with a piece's elements from `start` on."""
        for done, row, column, rows, width in _blocks(start, len(flat), self.run, self._most_rows):
            target = flat[done : done + rows * width]
            if rows == 1:
                read_whole(target, (row * self.number + index) * self.run + column)
            else:  # one long read is quicker than one for each run
                block = flat.new_empty(rows * self.number * self.run)
                read_whole(block, row * self.number * self.run)
                target.view(rows, width).copy_(self.take(block, index))

    def read_whole(self, read_pieces: Sequence[Read], flat: Tensor, start: int) -> None:
        """Fill `flat` with the whole's elements from `start` on."""
        for done, row, column, rows, width in _blocks(start, len(flat), self.number * self.run, self._most_rows):
            target = flat[done : done + rows * width].view(rows, width)
            for index, read in enumerate(read_pieces):
                first = max(column, index * self.run)
                last = min(column + width, (index + 1) * self.run)
                if first < last:
                    part = flat.new_empty(rows * (last - first))
                    read(part, row * self.run + first - index * self.run)
                    target[:, first - column : last - column] = part.view(rows, -1)

    def in_place(self, index: int, flat: Tensor, start: int) -> Iterator[tuple[Tensor, int]]:
        """Yield a piece's elements from `start` on as ranges of the whole, each with its start. The gaps are zeros."""
        for done, row, column, rows, width in _blocks(start, len(flat), self.run, self._most_rows):
            values = flat[done : done + rows * width]
            if rows == 1:
                yield values, (row * self.number + index) * self.run + column
            else:
                block = torch.zeros(rows * self.number * self.run, dtype=flat.dtype, device=flat.device)
                self.take(block, index).copy_(values.view(rows, width))
                yield block, row * self.number * self.run

    @property
    def _most_rows(self) -> int:
        return max(1, _MOST_ELEMENTS // (self.number * self.run))


def _blocks(start: int, length: int, row_length: int, most_rows: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Cut a range of a table into whole rows and parts of one.

    Yields:
        For each block: the range's elements before it, its first row and column, and its counts of rows and columns.
    """
    done = 0
    while done < length:
        row, column = divmod(start + done, row_length)
        width = min(row_length - column, length - done)
        rows = min((length - done) // row_length, most_rows) if width == row_length else 1
        yield done, row, column, rows, width
        done += rows * width
