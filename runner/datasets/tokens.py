"""Token files: little-endian unsigned integers, one after another, with no header."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from runner.datasets.files import read_at
from runner.runtime.errors import InputError

_DTYPES = {"uint8": "u1", "uint16": "<u2", "uint32": "<u4"}


def _dtype(name: str) -> np.dtype[np.unsignedinteger]:
    if name not in _DTYPES:
        raise InputError(f"A token file's dtype cannot be {name}. Choose from: {', '.join(_DTYPES)}.")
    return np.dtype(_DTYPES[name])


def write_tokens(documents: Iterable[Sequence[int]], path: str | os.PathLike[str], dtype: str = "uint16") -> int:
    """Write a token file, and return how many tokens it has.

    Args:
        documents: Sequences of tokens. They are written one after another, with nothing between them.
        path: The file to write.
        dtype: `uint8`, `uint16` or `uint32`.
    """
    kind, count = _dtype(dtype), 0
    with Path(path).open("wb") as file:
        for document in documents:
            tokens = (
                np.frombuffer(document, np.uint8) if isinstance(document, bytes) else np.asarray(document, np.int64)
            )
            if tokens.size and not 0 <= tokens.min() <= tokens.max() <= np.iinfo(kind).max:
                raise InputError(f"{path}: the tokens {tokens.min()} to {tokens.max()} do not fit {dtype}. Use uint32.")
            file.write(tokens.astype(kind).tobytes())
            count += tokens.size
    return count


class TokenFile(Dataset[dict[str, torch.Tensor]]):
    """Windows of a token file, as `{"input_ids": ...}`. They overlap by one, so each token is predicted once.

    Args:
        path: A file that `write_tokens` made, or one like it.
        length: The tokens in a window.
        dtype: `uint8`, `uint16` or `uint32`.
        start: Where to begin, as a fraction of the file, to hold a part of it out.
        end: Where to stop, likewise.
    """

    def __init__(
        self, path: str | os.PathLike[str], length: int, dtype: str = "uint16", start: float = 0.0, end: float = 1.0
    ) -> None:
        self._path, self._length, self._dtype = Path(path).absolute(), length, _dtype(dtype)
        if not self._path.is_file() or self._path.stat().st_size % self._dtype.itemsize:
            raise InputError(f"{path} is not a file of {dtype} tokens. Make one with runner.datasets.write_tokens.")
        if not 0 <= start < end <= 1:
            raise InputError(f"TokenFile has start={start} and end={end}. Give fractions of the file, from 0 to 1.")
        if length < 2:
            raise InputError(f"A window of {length} tokens has nothing to predict. Give a length of 2 or more.")
        total = self._path.stat().st_size // self._dtype.itemsize
        self._version = self._path.stat().st_ino  # which no other file can get while this one is open
        self._first = int(total * start)
        self._count = max(0, (int(total * end) - self._first - 1) // (length - 1))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"input_ids": torch.from_numpy(self._read(self._start_of(index), self._length).astype(np.int64))}

    def source_of(self, index: int) -> str:
        """Where a window lies in the file."""
        start = self._start_of(index)
        return f"{self._path}, tokens {start} to {start + self._length - 1}"

    def _start_of(self, index: int) -> int:
        return self._first + range(self._count)[index] * (self._length - 1)

    def _read(self, start: int, count: int) -> NDArray[np.unsignedinteger]:
        # A read, not a map: that would keep every page that was ever used among the process's own.
        size = self._dtype.itemsize
        return np.frombuffer(read_at(self._path, self._version, start * size, count * size), self._dtype)
