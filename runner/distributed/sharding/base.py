"""Where a strategy keeps the weights and the optimizers' state, and how they are read and written."""

import itertools
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.checkpoint.shards import Cut, Shard, fill, read_whole
from runner.distributed.model import state_dict
from runner.distributed.model.freezing import Freezing
from runner.distributed.world import World
from runner.optim.elementwise import is_elementwise_state, placed
from runner.runtime.torch_internals import plain_name
from runner.tasks.task import members_of


class Placement:
    """Gives and takes state under the names that it has in the plain task, however that is sharded.

    As it stands, every process holds all of it. Public methods are collective unless they say otherwise.
    """

    def __init__(
        self, task: nn.Module, optimizers: Mapping[str, Optimizer], world: World, shard_size: int | None
    ) -> None:
        self._task, self._optimizers, self._world = task, optimizers, world
        self._parameters = {plain_name(name): parameter for name, parameter in task.named_parameters()}
        self.freezing = Freezing(self._parameters, optimizers)
        self.shard_size = min(shard_size or world.size, world.size)  # the processes that share one copy
        self.lost_changes: set[str] | None = None  # a set here collects the weights whose gathered copy is changed
        self._untrained: dict[str, Tensor] = {}  # see `_keep_untrained`
        self._loaded_frozen: set[str] = set()  # which the task cannot build again, so checkpoints hold them

    def gather_state_dict(self) -> Iterator[tuple[str, Any]]:
        """The task's state, one whole tensor at a time, under every key that it has."""
        self._drop_gathered()
        return state_dict.entries(self._task, self._gather, True, None, self._loaded_frozen | set(self.freezing.joined))

    def sharded_state_dict(self, only_trainable: bool = False) -> Iterator[tuple[str, Any]]:
        """The task's state, with a `Shard` for each weight that any rank may save. A tied weight comes once."""
        self._drop_gathered()
        trained = self.freezing.joined.keys()
        compared = {self._parameters[name] for name in trained}  # a fingerprint has shown that their copies are equal

        def entry(parameter: nn.Parameter) -> Shard | Tensor:
            local = self._local(parameter)
            return self._shard(local, parameter) if parameter in compared or self._cut(parameter) else local

        only = trained if only_trainable else None
        return state_dict.entries(self._task, entry, False, only, self._loaded_frozen | trained)

    def load_state_dict(self, saved: Mapping[str, Any], source: Path, skipped: Set[str] | None = None) -> None:
        """Give the task the `saved` weights and buffers, of which it reads its part. `source` is named in errors."""
        self._drop_gathered()
        if frozen := state_dict.unsaved_frozen(self._task, saved):
            differing = self._world.sum([self._differs(parameter, saved[key]) for parameter, key in frozen.values()])
            self._loaded_frozen.update(itertools.compress(frozen, differing))
        whole = ChainMap(saved, self._untrained) if self._untrained else saved  # type: ignore[arg-type]
        state_dict.load(self._task, whole, source, self._shape, self._load, skipped)

    def _keep_untrained(self, names: list[str]) -> None:
        """Remember frozen parameters that are about to be trained, if the checkpoints so far lack them."""
        if not members_of(self._task).save_frozen:
            self._untrained |= {name: self._gather(self._parameters[name]).to("cpu", copy=True) for name in names}

    def _differs(self, parameter: nn.Parameter, saved: Tensor) -> bool:
        built = self._local(parameter).cpu()
        return not torch.equal(built, fill(built.clone(), saved, self._start(parameter)))

    def sharded_optimizer_state(self) -> Iterator[tuple[str, Any]]:
        """Each piece of the optimizers' state as `<optimizer>/<parameter>/<key>`. The large ones are `Shard`s."""
        for optimizer, instance in self._optimizers.items():
            for name, state in self._states(instance, self.freezing.held_by(optimizer)):
                yield from ((f"{optimizer}/{name}/{key}", value) for key, value in state.items())

    def load_optimizer_state(self, saved: Mapping[str, Any], optimizers: Collection[str]) -> None:
        """Give these `optimizers` the state that a checkpoint has of them."""
        keys: dict[str, list[str]] = {}
        for entry in saved:
            owner, _, key = entry.rpartition("/")
            keys.setdefault(owner, []).append(key)
        for optimizer in optimizers:
            for name in self.freezing.held_by(optimizer):
                if (owner := f"{optimizer}/{name}") in keys:
                    state = {key: saved[f"{owner}/{key}"] for key in keys[owner]}
                    self._load_state(self._optimizers[optimizer], name, state)

    def gather_gradients(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """The name, whole value and whole gradient of each parameter that has one. From `on_gradients` only."""
        for name, parameter in self._parameters.items():
            if name in self.freezing.joined and (gradient := self._gather_gradient(parameter)) is not None:
                yield name, self._gather(parameter), gradient

    def local_weights(self, to_write: bool = False) -> list[Tensor]:
        """This process's part of each parameter that an optimizer holds. They may be changed if `to_write` is set."""
        if to_write:
            self._drop_gathered()
        return [self._local(self._parameters[name]) for name in self.freezing.joined]

    def local_parts(self) -> Iterator[tuple[str, Tensor, int | None]]:
        """`local_weights` by name, each with the element at which it starts, or None if every process has all of it."""
        for name in self.freezing.joined:
            parameter = self._parameters[name]
            part, start = self._local(parameter), self._start(parameter)
            if self._cut(parameter):  # a shard may be padded
                yield name, part.view(-1)[: self._shape(parameter).numel() - start], start
            else:
                yield name, part, None

    def _compare_gathered(self, gathered: Mapping[str, Tensor], dtype: torch.dtype | None) -> None:
        """Add to `lost_changes`. These whole copies are about to be freed, and may have been rounded to `dtype`."""
        if self.lost_changes is None:
            return
        for name, whole in gathered.items():
            parameter = self._parameters[name]
            local, start = self._local(parameter).flatten(), self._start(parameter)
            part = whole.detach().flatten()[start : start + len(local)].to(dtype or local.dtype)
            if not torch.allclose(part, local[: len(part)].to(part), rtol=0, atol=0, equal_nan=True):
                self.lost_changes.add(name)

    def _start(self, parameter: nn.Parameter) -> int:
        """The element of the flattened parameter at which this process's part starts."""
        cut, elements = self._cut(parameter), self._shape(parameter).numel()
        return int(cut.part(self._world.rank % self.shard_size, elements).start) if cut else 0

    def _shard(self, local: Tensor, parameter: nn.Parameter) -> Shard:
        """`local`, which is this process's part of something that is sharded as the parameter is."""
        cut = self._cut(parameter)
        return Shard(local, self._shape(parameter), cut, self.shard_size) if cut else Shard.whole(local)

    # What a strategy overrides

    def _shape(self, parameter: nn.Parameter) -> torch.Size:
        """The shape of the whole parameter."""
        return parameter.shape

    def _local(self, parameter: nn.Parameter) -> Tensor:
        """The part of a parameter that this process holds."""
        return parameter.detach()

    def _cut(self, parameter: nn.Parameter) -> Cut | None:
        """Which process of a group holds which part, if the parameter is sharded."""
        return None

    def _gather(self, parameter: nn.Parameter) -> Tensor:
        """The whole parameter."""
        return parameter.detach()

    def _load(self, parameter: nn.Parameter, saved: Tensor) -> None:
        """Set a parameter from its whole value, which may be unread."""
        fill(self._local(parameter), saved, self._start(parameter))

    def _gather_gradient(self, parameter: nn.Parameter) -> Tensor | None:
        """The whole gradient, between `_reduce` and `_step`."""
        return parameter.grad

    def _drop_gathered(self) -> None:
        """Drop any whole copies of sharded weights, which are about to be out of date."""

    def _states(self, optimizer: Optimizer, names: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        """The optimizer's state for each of these parameters. What is not a `Shard` need only be on rank zero."""
        for name in names:
            yield name, self._sharded_like(name, optimizer.state.get(self._parameters[name], {}))

    def _sharded_like(self, name: str, state: Mapping[str, Any]) -> dict[str, Any]:
        parameter = self._parameters[name]
        shape = self._local(parameter).shape
        return {
            key: self._shard(value, parameter) if is_elementwise_state(key, value, shape) else value
            for key, value in state.items()
        }

    def _load_state(self, optimizer: Optimizer, name: str, state: Mapping[str, Any]) -> None:
        """Set the optimizer's state for the parameter `name` from whole tensors, which may be unread."""
        optimizer.state[self._parameters[name]] = self._own_state(optimizer, name, state)

    def _own_state(self, optimizer: Optimizer, name: str, state: Mapping[str, Any]) -> dict[str, Any]:
        parameter = self._parameters[name]
        local, start = self._local(parameter), self._start(parameter)
        parts = {
            key: fill(torch.empty_like(local, dtype=value.dtype), value, start)
            for key, value in state.items()
            if is_elementwise_state(key, value, self._shape(parameter))
        }
        return placed({key: read_whole(state[key]) for key in state if key not in parts}, local, optimizer) | parts
