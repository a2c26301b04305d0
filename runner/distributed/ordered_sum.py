"""A sum over the processes whose bits do not depend on how many there are, since no collective ever adds."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from runner.distributed.alignment import aligned
from runner.distributed.world import World

Wait = Callable[[], object]  # on a GPU it makes the stream wait, and not the host


class OrderedSum:
    """Adds vectors by round, and within a round by rank. Each process does so for one slice of them.

    A process with nothing to add sends zeros. They change no bit, since a sum that starts at +0 is never -0.

    Args:
        length: Of the vectors.
        dtype: Their type.
        world: The processes.
        keeps_whole: Whether to keep room for the whole sum. Else `gather` makes that each time.

    Attributes:
        local: This process's slice of the sum.
        whole: The room for the whole sum, if it is kept. `local` is then a view of it.
    """

    def __init__(self, length: int, dtype: torch.dtype, world: World, keeps_whole: bool = True) -> None:
        self._axis = world.data
        width = aligned(math.ceil(length / self._axis.size))
        self._shape = (self._axis.size, width)  # a row for each process's slice
        self.whole: Tensor | None = None
        if keeps_whole or self._axis.size == 1:
            slices = torch.zeros(self._shape, dtype=dtype, device=world.device)
            self.whole = slices.view(-1)
            self.local = slices[self._axis.rank]
        else:
            self.local = torch.zeros(width, dtype=dtype, device=world.device)

    def new_term(self, zeroed: bool = True) -> Tensor:
        """Return a vector to fill and `add`. It may be longer than was asked for."""
        if zeroed:
            return self.local.new_zeros(self._shape).view(-1)
        return self.local.new_empty(self._shape).view(-1)

    def add(self, term: Tensor) -> Wait:
        """Begin this round's exchange, and return what finishes it. Finish the rounds in their order. Collective."""
        if self._axis.size == 1:
            return lambda: self.local.add_(term)
        received = term.new_empty(self._shape)  # this process's slice of each process's term
        work = dist.all_to_all_single(
            received.view(-1).view(torch.uint8), term.view(torch.uint8), group=self._axis.group, async_op=True
        )

        def finish() -> None:
            work.wait()
            for slice_of_rank in received:
                self.local.add_(slice_of_rank)

        return finish

    def gather(self) -> tuple[Tensor, Wait]:
        """Begin to bring the processes' slices together. Collective.

        Returns:
            Where the whole sum will be, and what waits until it is there.
        """
        whole = self.whole
        if whole is None:
            whole = self.local.new_empty(self._shape).view(-1)
        if self._axis.size == 1:
            return whole, lambda: None
        slices = list(whole.view(self._shape).view(torch.uint8))
        work = dist.all_gather(slices, self.local.view(torch.uint8), self._axis.group, async_op=True)
        return whole, work.wait
