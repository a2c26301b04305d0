"""The groups of processes that a model is split over, and the one collective that both tokens and experts need."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from runner.runtime.errors import InputError


class Mesh(dict[str, DeviceMesh]):
    """What `Task.parallelize` is given: a `DeviceMesh` under `tensor`, `context` and `expert`. Each may be of size 1.

    They are no dimensions of one mesh, since a layer's experts are spread over processes that have other tokens anyway.
    """

    is_idle = False
    """Whether this process is running a dummy micro-batch, only to take part in the others' collectives."""

    read: frozenset[str] = frozenset()
    """The names that have been asked for."""

    def __getitem__(self, name: str) -> DeviceMesh:
        self.read |= {name}
        return super().__getitem__(name)

    def check_divides(self, name: str, count: int, what: str) -> None:
        """Raise unless `count` things, such as `attention heads`, can be shared out evenly on the mesh of this name."""
        size = self[name].size()
        if count % size:
            raise InputError(
                f"train.parallel.{name} is {size}, which does not divide the model's {count} {what}. "
                "Give a number that does."
            )


def all_to_all(
    rows: Tensor, mesh: DeviceMesh, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """Send each process its rows, and return those that this one gets. By default they are shared out evenly."""
    return _AllToAll.apply(rows, mesh.get_group(), sent, received)  # type: ignore[no-any-return, no-untyped-call]


class _AllToAll(torch.autograd.Function):
    """torch's own differentiable collectives are private or deprecated."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, group: dist.ProcessGroup, sent: list[int] | None, received: list[int] | None
    ) -> Tensor:
        ctx.way_back = (group, received, sent)
        return _exchange(rows, group, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(gradient, *ctx.way_back), None, None, None


def _exchange(rows: Tensor, group: dist.ProcessGroup, sent: list[int] | None, received: list[int] | None) -> Tensor:
    result = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
    return result
