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

Turn = Sequence[str | None]  # the parameters of one exchange: by rank, one that the process owns, or None


class WholeMatrices:
    """Gives each parameter an owner among the processes that shard it, which keeps its state and makes its step.

    For a step the owner gets the parameter and its gradient, and afterwards hands the new shards back. So a process
    does its share of the work, and holds its share of the state.

    Args:
        world: The processes.
        shard_axis: Those that share one copy of the weights with this one.
    """

    def __init__(self, world: World, shard_axis: Axis) -> None:
        self.owners: dict[str, int] = {}  # for each parameter, its owner's rank on the axis
        self._world = world
        self._axis = shard_axis
        self._shards: dict[str, Shard] = {}
        self._loads = [0] * shard_axis.size  # how many elements each process owns

    def add(self, shards: Mapping[str, Shard]) -> None:
        """Give owners to the parameters that are new, the largest first. The optimizer holds each shard's `local`."""
        sizes = {name: shard.shape.numel() for name, shard in shards.items() if name not in self.owners}
        for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
            owner = self._loads.index(min(self._loads))
            self.owners[name] = owner
            self._shards[name] = shards[name]
            self._loads[owner] += sizes[name]

    # Stepping

    def step(self, optimizer: Optimizer, decision: StepDecision) -> None:
        """Step the parameters that have a gradient, and drop it. Collective."""
        held = {name: shard.local for name, shard in self._shards.items() if shard.local.grad is not None}
        parts = {name: tensor.data for name, tensor in held.items()}
        turns = self._in_turns(list(held))

        # What the optimizer holds becomes whole on its owner, and loses its gradient elsewhere.
        for turn in turns:
            names = [name for name in turn if name]
            whole_gradient = self._send_to_owners(turn, {name: held[name].grad for name in names})
            whole_weights = self._send_to_owners(turn, parts)
            for name in names:
                held[name].grad = None
            owned = turn[self._axis.rank]
            if owned:
                held[owned].data = whole_weights
                held[owned].grad = whole_gradient

        step_optimizer(optimizer, decision)

        for turn in turns:
            self._receive_from_owners(turn, held, parts)
            owned = turn[self._axis.rank]
            if owned:
                held[owned].grad = None
                held[owned].data = parts[owned]

    def _in_turns(self, names: list[str]) -> list[Turn]:
        """Return these parameters in turns. Each has one parameter for each owner, so that the buffers stay small."""
        by_owner: list[list[str]] = [[] for _ in range(self._axis.size)]
        for name in names:
            by_owner[self.owners[name]].append(name)
        return list(itertools.zip_longest(*by_owner))

    def _send_to_owners(self, turn: Turn, parts: Mapping[str, Any]) -> Tensor:
        """Send each owner this process's part of its tensor, and return the whole tensor that this process owns."""
        sent = self._bytes_by_owner(turn, parts)
        sent_sizes = [len(part) for part in sent]
        owned = turn[self._axis.rank]
        if owned:
            whole: Tensor = parts[owned].new_empty(self._shards[owned].shape)
        else:
            whole = self._no_bytes()
        dist.all_to_all_single(_as_bytes(whole), torch.cat(sent), self._part_sizes(owned), sent_sizes, self._axis.group)
        return whole

    def _receive_from_owners(self, turn: Turn, held: Mapping[str, Tensor], parts: Mapping[str, Tensor]) -> None:
        """Fill this process's `parts` from the whole parameters, which are in their owners' `held`."""
        targets = self._bytes_by_owner(turn, parts)
        received_sizes = [len(target) for target in targets]
        received = self._no_bytes().new_empty(sum(received_sizes))
        owned = turn[self._axis.rank]
        if owned:
            sent = _as_bytes(held[owned].data)
        else:
            sent = self._no_bytes()
        dist.all_to_all_single(received, sent, received_sizes, self._part_sizes(owned), self._axis.group)
        for target, values in zip(targets, received.split(received_sizes), strict=True):
            target.copy_(values)

    def _bytes_by_owner(self, turn: Turn, parts: Mapping[str, Tensor]) -> list[Tensor]:
        """Return this process's part of each parameter in the turn, as bytes."""
        return [_as_bytes(parts[name]) if name else self._no_bytes() for name in turn]

    def _part_sizes(self, name: str | None) -> list[int]:
        """Return how many bytes each process has of a parameter, which is none if there is no parameter."""
        if not name:
            return [0] * self._axis.size
        shard = self._shards[name]
        sizes = []
        for rank in range(shard.group_size):
            part = shard.cut.part(rank, shard.shape.numel())
            sizes.append((part.stop - part.start) * shard.local.itemsize)
        return sizes

    def _no_bytes(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._world.device)

    # Saving and loading

    def states(self, optimizer: Optimizer) -> dict[str, dict[str, Any]]:
        """Return each parameter's optimizer state. Collective.

        Its tensors are `Shard`s that the owner has all of. Scalars and other values are only on rank zero.
        """
        owned_states = {}
        for name, shard in self._shards.items():
            if self._owns(name):
                owned_states[name] = optimizer.state.get(shard.local, {})

        arrays = []
        others = []
        if self._world.rank < self._axis.size:  # every copy of the weights has the same state, so the first reports it
            for name, state in owned_states.items():
                for key, value in state.items():
                    if _is_array(value):
                        arrays.append((name, key, value.shape, value.dtype))
                    else:
                        others.append((name, key, moved(value, "cpu")))

        states: dict[str, dict[str, Any]] = {name: {} for name in self._shards}
        for name, key, shape, dtype in itertools.chain(*self._world.gather(arrays)):
            if name in owned_states:
                local = owned_states[name][key]
            else:
                local = torch.empty(0, dtype=dtype)
            all_on_owner = Cut(shape.numel(), self.owners[name] * shape.numel())
            states[name][key] = Shard(local, shape, all_on_owner, self._axis.size)
        for name, key, value in itertools.chain(*self._world.collect(others)):
            states[name][key] = value
        return states

    def load_state(self, optimizer: Optimizer, name: str, state: Mapping[str, Any]) -> None:
        """Give the optimizer a parameter's saved state. Only the owner reads it."""
        if not self._owns(name):
            return
        shard = self._shards[name]
        whole_state = {key: read_whole(value) for key, value in state.items()}
        optimizer.state[shard.local] = placed(whole_state, shard.local.new_empty(shard.shape), optimizer)

    def _owns(self, name: str) -> bool:
        return self.owners[name] == self._axis.rank


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)
