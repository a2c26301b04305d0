"""Context parallelism, as Ulysses does it: each process has a piece of every sequence.

For attention they trade those pieces for whole sequences of some of the heads, so any kernel and any mask works.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

from runner.parallel.mesh import all_to_all
from runner.runtime.errors import InputError
from runner.runtime.seeds import mix, seed_host_and_device


def piece_of(rows: Tensor, mesh: DeviceMesh, fill: int = 0) -> Tensor:
    """Return this process's piece of `rows`, whose last dimension is first padded with `fill` to divide evenly."""
    padded = functional.pad(rows, (0, -rows.shape[-1] % mesh.size()), value=fill)
    return padded.chunk(mesh.size(), -1)[mesh.get_local_rank()].contiguous()


def joined(piece: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return all processes' pieces, each shaped (sample, position, ...), as whole sequences with their padding."""
    pieces = all_to_all(piece.expand(mesh.size(), *piece.shape), mesh)
    return pieces.transpose(0, 1).flatten(1, 2)


def attend(
    attention: Callable[[Tensor, Tensor, Tensor], Tensor], query: Tensor, key: Tensor, value: Tensor, mesh: DeviceMesh
) -> Tensor:
    """Return this process's piece of `attention(query, key, value)` over the whole sequences.

    Each tensor is shaped (sample, head, position, head's width), and `attention` gets some of the heads.
    """
    size = mesh.size()
    if key.shape[1] % size:
        raise InputError(
            f"train.parallel.context is {size}, which does not divide the {key.shape[1]} attention heads that a "
            "process has. Give a number that does."
        )

    def whole_sequences(piece: Tensor) -> Tensor:
        by_process = piece.unflatten(1, (size, -1)).permute(1, 3, 0, 2, 4)  # process, position, sample, head, width
        return all_to_all(by_process, mesh).flatten(0, 1).permute(1, 2, 0, 3)

    output = attention(whole_sequences(query), whole_sequences(key), whole_sequences(value))
    by_process = output.permute(2, 0, 1, 3).unflatten(0, (size, -1))
    return all_to_all(by_process, mesh).permute(2, 0, 3, 1, 4).flatten(1, 2)


def mean_over(loss: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return the mean of the processes' losses. Each keeps its own gradient, since Lockstep averages those."""
    return _Mean.apply(loss, mesh.get_group())  # type: ignore[no-any-return, no-untyped-call]


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, group: dist.ProcessGroup) -> Tensor:
        total = loss.clone()
        dist.all_reduce(total, group=group)
        return total / dist.get_world_size(group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def seed_piece(mesh: DeviceMesh, device: torch.device) -> None:
    """Give this process random numbers of its own for the rest of the micro-batch. Else all pieces get one dropout."""
    seed_host_and_device(mix(torch.initial_seed(), mesh.get_local_rank()), device)
