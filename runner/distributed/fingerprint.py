"""A 64-bit hash of named tensors, made on their device from whichever parts of them a process holds.

It is the sum, modulo 2^64, of each word times an odd number that depends only on the tensor's name and the word's
place in it. So the parts' hashes add up to the whole's, and a change of any one word always shows.
"""

import functools
import zlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

MODULUS = 2**64
_ROW = 2**12  # words. A word's multiplier is its row's times its column's, so neither table is large
_MOST_ROWS = {"cpu": 2**5, "cuda": 2**11}  # at a time: what fits a CPU's cache, and what keeps a GPU busy
_WORDS = {1: torch.uint8, 2: torch.int16}


def hash_of(parts: Iterable[tuple[str, Tensor, int]]) -> int:
    """The hash of these parts, each given with its tensor's name and the element at which it starts."""
    sums, rows, scratch = [], [], torch.empty(0, dtype=torch.int64)  # reused, to spare page faults
    for name, part, start in parts:
        words = part.reshape(-1).view(_WORDS.get(part.itemsize, torch.int32))
        for row, column, block in _blocks(words, start * max(1, part.itemsize // 4)):
            if len(scratch) < block.numel() or scratch.device != block.device:
                scratch = block.new_empty(block.numel(), dtype=torch.int64)
            products = scratch[: block.numel()].view(block.shape).copy_(block)
            sums.append(products.mul_(_columns(block.device)[column : column + block.shape[1]]).sum(1))
            rows.append(torch.arange(len(block)) + (zlib.crc32(name.encode()) << 31) + row)
    if not sums:
        return 0
    return int((torch.cat(sums).cpu() * _odd_noise(torch.cat(rows))).sum()) % MODULUS


def _blocks(words: Tensor, start: int) -> Iterator[tuple[int, int, Tensor]]:
    """The words as rectangles in a table of `_ROW` columns, each with its first row and column."""
    done = 0
    while left := len(words) - done:
        row, column = divmod(start + done, _ROW)
        width = min(_ROW - column, left)
        height = min(left // _ROW, _MOST_ROWS[words.device.type]) if width == _ROW else 1
        yield row, column, words[done : done + height * width].view(height, width)
        done += height * width


@functools.cache
def _columns(device: torch.device) -> Tensor:
    return _odd_noise(-1 - torch.arange(_ROW)).to(device)


def _odd_noise(keys: Tensor) -> Tensor:
    """Odd numbers that look unrelated to their keys. Products of int64 wrap around."""
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85):
        keys = keys * multiplier
        keys = keys ^ ((keys >> 32) & 0xFFFFFFFF)
    return keys | 1
