"""Trying `train.parallel` on a task without weights, as one process of many that do not exist."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.config.schema import ParallelSection
from runner.distributed.model.splits import Split, split_task
from runner.distributed.world import Axis, World
from runner.runtime.torch_internals import join_fake_group

T = TypeVar("T")


class OneOfMany(World):
    """A world without collectives, for a rank zero that takes all other processes to do just as it does."""

    def __init__(self, processes: int, parallel: ParallelSection | None = None, exact: bool = False) -> None:
        super().__init__(torch.device("cpu"), rank=0, size=processes, exact=exact)
        if parallel:
            self.arrange(parallel)

    def sum(self, values: list[float]) -> list[float]:
        return [float(value) * self.size for value in values]

    def gather(self, value: T) -> list[T]:
        return [value] * self.size

    def broadcast(self, value: T, source: int = 0) -> T:
        return value

    def from_first(self, tensor: Tensor, *axes: Axis) -> Tensor:
        return tensor.detach()


@contextmanager
def fake_processes(count: int) -> Iterator[None]:
    """Be rank zero of so many processes within a `with` block. Nothing else may use torch.distributed meanwhile."""
    join_fake_group(count)
    try:
        yield
    finally:
        dist.destroy_process_group()


def splits_of(task: nn.Module, world: World) -> dict[str, Split]:
    """Return how a task on the meta device would be split, or raise the error that a launch would."""
    return split_task(copy.deepcopy(task), {}, world) if world.mesh else {}


def layouts_for(processes: int, most_tensor: int) -> list[ParallelSection]:
    """Return the settings of `train.parallel` that fit these processes, the mildest first.

    Experts come first, as they leave each process its own micro-batch. Tensors come last, as they send the most.
    """
    sizes = [size for size in range(1, processes + 1) if processes % size == 0]
    layouts = [
        ParallelSection(tensor=tensor, context=context, expert=expert)
        for tensor, context, expert in itertools.product(sizes, repeat=3)
        if tensor <= most_tensor and most_tensor % tensor == 0
    ]
    fitting = [layout for layout in layouts if layout.least_processes > 1 and processes % layout.least_processes == 0]
    return sorted(fitting, key=lambda layout: (layout.team_size, layout.tensor, layout.expert))
