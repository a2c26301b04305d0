"""Steps sharded parameters with an optimizer that needs them whole, such as Muon or Adafactor."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from runner.checkpoint.shards import Cut, Shard, read_whole
from runner.data.nested import moved
from runner.distributed.world import Axis, World
from runner.optim.elementwise import placed
from runner.optim.stepping import StepDecision, step_optimizer


class WholeMatrices:
    """Each parameter has an owner among the processes that shard it, which keeps its state and makes its step.

    For a step the owner gets the parameter and its gradient, and afterwards hands the new shards back. So a process
    does its share of the work, and holds its share of the state.

    Args:
        world: The processes.
        shard_axis: Those that share one copy of the weights with this one.
    """

    def __init__(self, world: World, shard_axis: Axis) -> None:
        self._world = world
        self._group = shard_axis.group
        self._place = shard_axis.rank
        self.owners: dict[str, int] = {}  # by their places in the group
        self._shards: dict[str, Shard] = {}
        self._loads = [0] * shard_axis.size

    def add(self, shards: Mapping[str, Shard]) -> None:
        """Share out those that are new, the largest first. Each one's `local` is what the optimizer holds."""
        for name in sorted(shards.keys() - self.owners.keys(), key=lambda name: (-shards[name].shape.numel(), name)):
            self._shards[name], self.owners[name] = shards[name], self._loads.index(min(self._loads))
            self._loads[self.owners[name]] += shards[name].shape.numel()

    def step(self, optimizer: Optimizer, decision: StepDecision) -> None:
        """Step the parameters that have a gradient, and drop it. Collective."""
        names = [name for name, shard in self._shards.items() if shard.local.grad is not None]
        held = {name: self._shards[name].local for name in names}
        parts = {name: each.data for name, each in held.items()}
        owned = ([name for name in names if self.owners[name] == place] for place in range(len(self._loads)))
        rounds = list(itertools.zip_longest(*owned))  # one parameter for each owner, so that the buffers stay small
        for turn in rounds:
            gradient = self._to_owners(turn, {name: held[name].grad for name in turn if name})
            weights = self._to_owners(turn, parts)
            for name in filter(None, turn):
                held[name].grad = None
            if own := turn[self._place]:
                held[own].data = weights
                held[own].grad = gradient
        step_optimizer(optimizer, decision)
        for turn in rounds:
            own = turn[self._place]
            self._from_owners(turn, held[own].data if own else None, parts)
            if own:
                held[own].grad, held[own].data = None, parts[own]

    def _to_owners(self, turn: Sequence[str | None], parts: Mapping[str, Any]) -> Tensor:
        """Send each owner this process's part of its parameter. Returns this process's own, whole."""
        sent = [_bytes(parts[name]) if name else self._nothing() for name in turn]
        whole, sizes = self._nothing(), [0] * len(turn)
        if own := turn[self._place]:
            whole, sizes = parts[own].new_empty(self._shards[own].shape), self._sizes(own)
        dist.all_to_all_single(_bytes(whole), torch.cat(sent), sizes, list(map(len, sent)), self._group)
        return whole

    def _from_owners(self, turn: Sequence[str | None], whole: Tensor | None, parts: Mapping[str, Tensor]) -> None:
        targets = [_bytes(parts[name]) if name else self._nothing() for name in turn]
        own, sizes = turn[self._place], list(map(len, targets))
        received = self._nothing().new_empty(sum(sizes))
        sent = self._nothing() if whole is None else _bytes(whole)
        dist.all_to_all_single(received, sent, sizes, self._sizes(own) if own else [0] * len(turn), self._group)
        for target, values in zip(targets, received.split(sizes), strict=True):
            target.copy_(values)

    def _sizes(self, name: str) -> list[int]:
        """The bytes of each process's part."""
        shard = self._shards[name]
        parts = (shard.cut.part(place, shard.shape.numel()) for place in range(shard.group_size))
        return [(part.stop - part.start) * shard.local.itemsize for part in parts]

    def _nothing(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._world.device)

    def states(self, optimizer: Optimizer) -> dict[str, dict[str, Any]]:
        """Each parameter's state. Its tensors are `Shard`s that the owner has all of, and the rest is on rank zero."""
        own = {name: optimizer.state.get(shard.local, {}) for name, shard in self._shards.items() if self._owns(name)}
        pieces = [(name, key, value) for name, state in own.items() for key, value in state.items()]
        pieces *= self._world.rank < len(self._loads)  # the first group speaks for all
        tensors = [(name, key, value.shape, value.dtype) for name, key, value in pieces if _is_array(value)]
        others = [(name, key, moved(value, "cpu")) for name, key, value in pieces if not _is_array(value)]
        states: dict[str, dict[str, Any]] = {name: {} for name in self._shards}
        for name, key, shape, dtype in itertools.chain(*self._world.gather(tensors)):
            local = own[name][key] if name in own else torch.empty(0, dtype=dtype)
            cut = Cut(shape.numel(), self.owners[name] * shape.numel())
            states[name][key] = Shard(local, shape, cut, len(self._loads))
        for name, key, value in itertools.chain(*self._world.collect(others)):
            states[name][key] = value
        return states

    def load_state(self, optimizer: Optimizer, name: str, state: Mapping[str, Any]) -> None:
        """Only the owner reads it."""
        if self._owns(name):
            shard, whole = self._shards[name], {key: read_whole(value) for key, value in state.items()}
            optimizer.state[shard.local] = placed(whole, shard.local.new_empty(shard.shape), optimizer)

    def _owns(self, name: str) -> bool:
        return self.owners[name] == self._place


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)
