"""A sum over the processes whose bits do not depend on how many there are, since no collective ever adds."""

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
    """

    def __init__(self, length: int, dtype: torch.dtype, world: World, keeps_whole: bool = True) -> None:
        self._world, width = world, aligned(-(-length // world.data.size))
        self._shape = world.data.size, width
        rows = torch.zeros(world.data.size if keeps_whole else 1, width, dtype=dtype, device=world.device)
        self.whole = rows.view(-1) if len(rows) == world.data.size else None
        self.own = rows[world.data.rank if keeps_whole else 0]

    def new_term(self, zeroed: bool = True) -> Tensor:
        """A vector to fill and `add`. It may be longer than was asked for."""
        return (self.own.new_zeros if zeroed else self.own.new_empty)(self._shape).view(-1)

    def add(self, term: Tensor) -> Wait:
        """Begin this round's exchange. The rounds must be waited for in their order. Collective."""
        if self._world.data.size == 1:
            return lambda: self.own.add_(term)
        slices = term.new_empty(self._shape)
        work = dist.all_to_all_single(
            slices.view(-1).view(torch.uint8), term.view(torch.uint8), group=self._world.data.group, async_op=True
        )

        def finish() -> None:
            work.wait()
            for each in slices:
                self.own.add_(each)

        return finish

    def gather(self) -> tuple[Tensor, Wait]:
        """Begin to bring the processes' slices together. Returns where the whole sum will be. Collective."""
        whole = self.own.new_empty(self._shape).view(-1) if self.whole is None else self.whole
        if self._world.data.size == 1:
            return whole, lambda: None
        rows = list(whole.view(self._shape).view(torch.uint8))
        return whole, dist.all_gather(rows, self.own.view(torch.uint8), self._world.data.group, async_op=True).wait
