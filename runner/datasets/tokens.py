"""Token files: little-endian unsigned integers with no header, NumPy's files, or llm.c's."""

import bisect
import itertools
import math
import os
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from runner.datasets.files import Paths, list_files, read_at
from runner.datasets.lines import is_compressed
from runner.runtime.errors import InputError

_DTYPES = {"uint8": "u1", "uint16": "<u2", "uint32": "<u4"}
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by the magic number and the version in its header
_LLM_C_HEADER_BYTES = 1024


def _numpy_dtype(name: str) -> np.dtype[np.unsignedinteger]:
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
    numpy_dtype = _numpy_dtype(dtype)
    largest = np.iinfo(numpy_dtype).max
    count = 0
    with Path(path).open("wb") as file:
        for document in documents:
            tokens = _as_array(document)
            if tokens.size and (tokens.min() < 0 or tokens.max() > largest):
                raise InputError(f"{path}: the tokens {tokens.min()} to {tokens.max()} do not fit {dtype}. Use uint32.")
            file.write(tokens.astype(numpy_dtype).tobytes())
            count += tokens.size
    return count


def _as_array(document: Sequence[int]) -> NDArray[Any]:
    if isinstance(document, bytes):
        return np.frombuffer(document, np.uint8)
    return np.asarray(document, np.int64)


def has_tokens_suffix(path: Path) -> bool:
    """Return whether a file is named as token files are."""
    return path.suffix.lower() in (".bin", ".npy")


class _Shard:
    """One token file. `dtype` is the type of its tokens, unless it has a header that tells."""

    _dtype: np.dtype[Any]

    def __init__(self, path: Path, dtype: str) -> None:
        if is_compressed(path):
            raise InputError(f"{path} is compressed, and windows are read from all over it. Unpack it first.")
        size = path.stat().st_size
        given_dtype = _numpy_dtype(dtype)
        with path.open("rb") as file:
            header = _read_header(file)
        if header:
            self._dtype, self._offset, self.count = header
        else:
            self._dtype = given_dtype
            self._offset = 0
            self.count = size // given_dtype.itemsize

        if self._dtype.kind not in "iu" or self._offset + self.count * self._dtype.itemsize != size:
            kind = "integer" if header else dtype
            raise InputError(
                f"{path} is not a whole file of {kind} tokens. Make one with runner.datasets.write_tokens."
            )
        if dtype != "uint16" and given_dtype != self._dtype:  # uint16 is the default, so it says nothing
            raise InputError(f"{path} says that its tokens are {self._dtype}, and dtype is {dtype}. Remove dtype.")
        self.path = path
        self._version = path.stat().st_ino  # which no other file can get while this one is open

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Return the tokens from `start` to `stop`."""
        # A read, not a map: that would keep every page that was ever used among the process's own.
        size = self._dtype.itemsize
        data = read_at(self.path, self._version, self._offset + start * size, (stop - start) * size)
        return np.frombuffer(data, self._dtype)


def _read_header(file: BinaryIO) -> tuple[np.dtype[Any], int, int] | None:
    """Return the tokens' type, offset and count if the file is llm.c's or NumPy's, and else None."""
    head = file.read(12).ljust(12, b"\0")
    magic, version, count = struct.unpack("<3i", head)
    if (magic, version) in _LLM_C_DTYPES:
        return np.dtype(_LLM_C_DTYPES[magic, version]), _LLM_C_HEADER_BYTES, count
    if not head.startswith(np.lib.format.MAGIC_PREFIX):
        return None
    try:
        array = np.load(file.name, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{file.name} is not a whole array of tokens: {error} Save it again.") from None
    if not array.flags.c_contiguous:
        raise InputError(f"{file.name} is stored column by column. Save numpy.ascontiguousarray of it.")
    return array.dtype, array.offset, math.prod(array.shape)


class TokenFile(Dataset[dict[str, torch.Tensor]]):
    """Windows of token files, as `{"input_ids": ...}`. They overlap by one, so each token is predicted once.

    Args:
        path: A file that `write_tokens` or `numpy.save` made. Or shards, which are read as one: a folder, a glob or
            a list.
        length: The tokens in a window.
        dtype: `uint8`, `uint16` or `uint32`, for files that have no header.
        start: Where to begin, as a fraction of the tokens, to hold a part of them out.
        end: Where to stop, likewise.
        pattern: Which files of a folder to read. Default: `.bin` and `.npy`.
    """

    def __init__(
        self,
        path: Paths,
        length: int,
        dtype: str = "uint16",
        start: float = 0.0,
        end: float = 1.0,
        pattern: str | None = None,
    ) -> None:
        if not 0 <= start < end <= 1:
            raise InputError(f"TokenFile has start={start} and end={end}. Give fractions of the file, from 0 to 1.")
        if length < 2:
            raise InputError(f"A window of {length} tokens has nothing to predict. Give a length of 2 or more.")
        self._shards = [_Shard(file, dtype) for file in list_files(path, pattern or has_tokens_suffix)]
        self._starts = [0, *itertools.accumulate(shard.count for shard in self._shards)]  # and the last one's end
        total = self._starts[-1]
        self._length = length
        self._first = int(total * start)
        predicted = int(total * end) - self._first - 1  # all tokens but the first
        self._count = max(0, predicted // (length - 1))

    @property
    def files(self) -> list[Path]:
        """The files that the samples come from."""
        return [shard.path for shard in self._shards]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"input_ids": torch.from_numpy(self._read(self._start_of(index), self._length))}

    def source_of(self, index: int) -> str:
        """Return the file in which the window at `index` begins, and its place there."""
        shard, start = self._locate(self._start_of(index))
        return f"{shard.path}, tokens {start} to {start + self._length - 1}"

    def _start_of(self, index: int) -> int:
        """Return the position of a window's first token, among the tokens of all files."""
        index = range(self._count)[index]  # as a list does, it counts back from the end, and raises past it
        return self._first + index * (self._length - 1)

    def _locate(self, position: int) -> tuple[_Shard, int]:
        """Return the file that has the token at this position, and the token's position in that file."""
        number = bisect.bisect(self._starts, position) - 1
        return self._shards[number], position - self._starts[number]

    def _read(self, start: int, count: int) -> NDArray[np.int64]:
        """Return `count` tokens from `start` on. They may lie in several files."""
        tokens = np.empty(count, np.int64)
        done = 0
        while done < count:
            shard, first = self._locate(start + done)
            part = shard.read(first, min(shard.count, first + count - done))
            tokens[done : done + len(part)] = part
            done += len(part)
        return tokens
