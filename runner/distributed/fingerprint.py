"""A 64-bit hash of named tensors, made on their device from whichever parts of them a process holds.

It is the sum, modulo 2^64, of each word times an odd number that depends only on the tensor's name and the word's
place in it. So the parts' hashes add up to the whole's, and a change of any one word always shows.

A tensor's words are read as a table. A word's multiplier is its row's times its column's, so few have to be made.
"""

import functools
import zlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

MODULUS = 2**64
_COLUMNS = 2**12  # words in a row
_MOST_ROWS = {"cpu": 2**5, "cuda": 2**11}  # at a time: what fits a CPU's cache, and what keeps a GPU busy
_NARROW_WORDS = {1: torch.uint8, 2: torch.int16}  # by an element's bytes. Wider elements are read as int32


def hash_of(parts: Iterable[tuple[str, Tensor, int]]) -> int:
    """Return the hash of these parts, each given with its tensor's name and the element at which it starts."""
    row_sums = []
    row_keys = []
    scratch = torch.empty(0, dtype=torch.int64)  # reused, to spare page faults
    for name, part, start in parts:
        words = part.reshape(-1).view(_NARROW_WORDS.get(part.itemsize, torch.int32))
        words_per_element = max(1, part.itemsize // 4)
        name_key = zlib.crc32(name.encode()) << 31
        for row, column, block in _blocks(words, start * words_per_element):
            height, width = block.shape
            if len(scratch) < block.numel() or scratch.device != block.device:
                scratch = block.new_empty(block.numel(), dtype=torch.int64)
            products = scratch[: block.numel()].view(block.shape).copy_(block)
            products.mul_(_column_multipliers(block.device)[column : column + width])
            row_sums.append(products.sum(1))
            row_keys.append(torch.arange(height) + name_key + row)
    if not row_sums:
        return 0
    terms = torch.cat(row_sums).cpu() * _odd_noise(torch.cat(row_keys))
    return int(terms.sum()) % MODULUS


def _blocks(words: Tensor, start: int) -> Iterator[tuple[int, int, Tensor]]:
    """Yield words that begin at the table's word `start` as rectangles, each with its first row and column."""
    done = 0
    while done < len(words):
        left = len(words) - done
        row, column = divmod(start + done, _COLUMNS)
        width = min(_COLUMNS - column, left)
        if width == _COLUMNS:
            height = min(left // _COLUMNS, _MOST_ROWS[words.device.type])
        else:
            height = 1
        yield row, column, words[done : done + height * width].view(height, width)
        done += height * width


@functools.cache
def _column_multipliers(device: torch.device) -> Tensor:
    keys = -1 - torch.arange(_COLUMNS)  # no row has a negative key
    return _odd_noise(keys).to(device)


def _odd_noise(keys: Tensor) -> Tensor:
    """Return odd numbers that look unrelated to their keys. Products of int64 wrap around."""
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85):
        keys = keys * multiplier
        keys = keys ^ ((keys >> 32) & 0xFFFFFFFF)
    return keys | 1
