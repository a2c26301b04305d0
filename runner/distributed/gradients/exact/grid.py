"""A sum whose bits do not depend on the order of its terms, or on which process has which.

A tensor's sum is kept in fp64, and starts at 1.5 * 2^e. While it stays between 2^e and 2^(e + 1), every addition rounds
its term to a multiple of 2^(e - 52): the grid. Sums of such multiples are exact, so any order gives the same one.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from runner.distributed.alignment import aligned
from runner.distributed.world import Axis
from runner.runtime.torch_internals import foreach_add_, foreach_zero_

Wait = Callable[[], object]  # on a GPU it makes the stream wait, and not the host

# A term that lay half way between two points of the grid would be rounded by the sum's last bit, and so by the order.
_NO_TIES = 1 + 2**-52
_HEADROOM = 8  # bits by which a gradient may grow from one update to the next
_SLACK = 8  # bits by which it may shrink
_FEWEST_TERMS = 4  # that room is left for, so that `_NO_TIES` moves no term by half a step of the grid
_CHUNK = 2**17  # elements, of which an fp64 copy stays in a CPU's cache


class Grids:
    """Chooses each parameter's `e`, from the largest element of any term in the last update."""

    def __init__(self, exponents: Mapping[str, int]) -> None:
        self.exponents = dict(exponents)

    def start(self, name: str) -> float:
        """Return the value that this parameter's sum starts at."""
        return math.ldexp(1.5, self.exponents.get(name, 0))

    def follow(self, largest: Mapping[str, float], terms: int) -> bool:
        """Choose the next grids, and return whether the present ones have suited an update with these terms."""
        if not all(map(math.isfinite, largest.values())):  # it is skipped, whatever its sums are
            return True
        have_suited = True
        for name, value in largest.items():
            if value > 0:
                _, exponent = math.frexp(value * max(terms, _FEWEST_TERMS))
                needed = exponent + 1
                have_suited &= needed <= self.exponents.get(name, 0) <= needed + _HEADROOM + _SLACK
                self.exponents[name] = needed + _HEADROOM
        return have_suited


class Span(NamedTuple):
    """Some elements of a vector, and the value that their sums start at."""

    offset: int
    length: int
    start: float


def prepare_terms(terms: Sequence[Tensor], starts: Sequence[float]) -> None:
    """Round fp64 terms to their grids in place. They have no bits to spare for `_NO_TIES`, as narrower ones do."""
    for term, start in zip(terms, starts, strict=True):
        if term.dtype in (torch.float64, torch.complex128):
            real = torch.view_as_real(term) if term.is_complex() else term
            real.add_(start).sub_(start)


class GridSum:
    """The sum of some vectors over the processes, each of which ends up with one slice of it.

    Either each process adds up its own terms first, and `reduce` then follows once. Or every term is sent at once, in
    its own narrower type, with `send`.

    Args:
        length: Of the vectors.
        dtype: Their type.
        axis: The processes.
        device: This one's.
        keeps_whole: Whether to keep room for a whole sum, which adding up before sending needs.
    """

    def __init__(self, length: int, dtype: torch.dtype, axis: Axis, device: torch.device, keeps_whole: bool) -> None:
        self._axis = axis
        self._dtype = dtype
        self._width = aligned(math.ceil(length / self._axis.size))  # of a slice
        rows = self._axis.size if keeps_whole else 1
        wide_dtype = torch.promote_types(dtype, torch.float64)
        self.wide = torch.zeros(rows * self._width, dtype=wide_dtype, device=device)
        self._slice = self.wide.view(rows, -1)[self._axis.rank % rows]
        # The finished sum takes the place of the wide one.
        self.total = self.wide.view(dtype)[: len(self.wide)] if keeps_whole else None
        self._pieces: list[Tensor] = []
        self._starts: list[float | complex] = []

    def begin(self, spans: Sequence[Span], adds_first: bool) -> None:
        """Start the whole sum if this process `adds_first`, and else its slice."""
        memory = self.wide if adds_first else self._slice
        first = 0 if adds_first else self._axis.rank * self._width
        self._pieces = []
        self._starts = []
        for offset, length, start in spans:
            if offset + length > first and offset < first + len(memory) and length:
                self._pieces.append(memory[max(0, offset - first) : offset + length - first])
                self._starts.append(complex(start, start) if self._dtype.is_complex else start)
        if self._pieces:
            foreach_zero_(self._pieces)
            foreach_add_(self._pieces, self._starts)

    def take_starts_away(self) -> None:
        """Leave only the sum of the terms that this process has added."""
        if self._pieces:
            foreach_add_(self._pieces, [-start for start in self._starts])

    def new_term(self, zeroed: bool) -> Tensor:
        """Return a vector to fill and `send`. It may be longer than was asked for."""
        term = self.wide.new_empty(self._axis.size * self._width, dtype=self._dtype)
        return term.zero_() if zeroed else term

    def send(self, term: Tensor) -> Wait:
        """Begin to add one term of each process to the slices, and return what finishes that. Collective."""
        received, wait = self._exchanged(term)

        def finish() -> None:
            wait()
            add_terms([self._slice] * len(received), list(received))

        return finish

    def reduce(self) -> Wait:
        """Begin to add up the processes' whole sums in the slices, and return what finishes that. Collective."""
        if self._axis.size == 1:
            return lambda: None
        if self.wide.is_cuda and dist.get_backend(self._axis.group) != "gloo":
            own, whole = (memory.view(torch.float64) for memory in (self._slice, self.wide))
            return dist.reduce_scatter_tensor(own, whole, group=self._axis.group, async_op=True).wait  # type: ignore[no-any-return]
        received, wait = self._exchanged(self.wide)  # gloo's own reduce-scatter sends as much as an all-reduce

        def finish() -> None:
            wait()
            torch.sum(received, dim=0, out=self._slice)

        return finish

    def gather(self) -> tuple[Tensor, Wait]:
        """Begin to bring the slices together, in the terms' own type. Collective.

        Returns:
            Where the whole sum will be, and what waits until it is there.
        """
        part = self._slice.to(self._dtype, copy=True)
        total = self.new_term(zeroed=False) if self.total is None else self.total
        if self._axis.size == 1:
            return total.copy_(part), lambda: None
        slices = list(total.view(self._axis.size, -1).view(torch.uint8))
        return total, dist.all_gather(slices, part.view(torch.uint8), self._axis.group, async_op=True).wait

    def _exchanged(self, vector: Tensor) -> tuple[Tensor, Wait]:
        """Begin to fetch this process's slice of each process's vector. Return their rows, and what waits for them."""
        received = torch.empty_like(vector)
        work = dist.all_to_all_single(
            received.view(torch.uint8), vector.view(torch.uint8), group=self._axis.group, async_op=True
        )
        return received.view(self._axis.size, -1), work.wait


def add_terms(sums: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
    """Add each term to its sum, which rounds it to that sum's grid."""
    for total, term in zip(sums, terms, strict=True):
        # A CPU first copies a term into the sum's type.
        if total.is_cpu and total.numel() > _CHUNK and total.is_contiguous() and term.is_contiguous():
            for total_chunk, chunk in zip(total.view(-1).split(_CHUNK), term.view(-1).split(_CHUNK), strict=True):
                total_chunk.add_(chunk, alpha=_NO_TIES)
        else:
            total.add_(term, alpha=_NO_TIES)
