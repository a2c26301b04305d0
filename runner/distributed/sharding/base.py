"""What every sharding does: it steps, saves and loads state under the names that it has in the plain task."""

import itertools
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.checkpoint.shards import Cut, Shard, fill, read_whole
from runner.distributed.model import state_dict
from runner.distributed.model.prepared import PreparedModel
from runner.distributed.objective import Forward
from runner.distributed.world import World
from runner.optim.elementwise import is_elementwise_state, placed
from runner.optim.fused_adam import FusedAdam
from runner.optim.optimizers import parameters_of
from runner.optim.stepping import StepDecision, step_optimizer
from runner.tasks.task import members_of


class Sharding:
    """Knows which process holds which part of the weights and of the optimizers' state.

    A subclass puts the task on the device in its constructor, and overrides those methods of the first three sections
    that differ from holding everything whole. Saving and loading are written in terms of those. Public methods are
    collective unless they say otherwise.

    Under `train.parallel`, a subclass sees only this process's pieces of the split parameters, and takes those for
    whole. Saving and loading, here, put the pieces together.

    Args:
        model: The task and its optimizers.
        world: The processes.
        shard_size: How many processes share one copy of what is sharded. Default: all of them.
    """

    shards_weights = False
    shards_optimizer = False

    def __init__(self, model: PreparedModel, world: World, shard_size: int | None = None) -> None:
        self.shard_size = min(shard_size or world.replicas.size, world.replicas.size)
        # While it is a set, it collects the names of weights of which only a gathered copy was changed.
        self.lost_changes: set[str] | None = None
        self.around_handler: AbstractContextManager[Any] = nullcontext()  # entered for each of the user's handlers
        self._model = model
        self._world = world
        self._parameters = model.parameters
        self._names_by_id: dict[int, str] = {}
        self._fused_steps: dict[Optimizer, FusedAdam] = {}
        self._before_training: dict[str, Tensor] = {}  # weights that earlier checkpoints left out as frozen
        self._compared: set[nn.Parameter] = set()  # the weights whose copies a fingerprint shows to be equal
        self._loaded_frozen: set[str] = set()  # weights that the task cannot build again, so checkpoints hold them

    @property
    def copy_size(self) -> int:
        """How many processes in a row hold one whole copy of the weights and of the optimizers' state."""
        return self._world.tensor.size * max(self._world.expert.size, self.shard_size if self.shards_optimizer else 1)

    @property
    def calls_together(self) -> bool:
        """Whether all processes must make the same forward calls, also in validation."""
        return self.shards_weights or self._world.expert.size > 1

    # Where a parameter lives

    def name_of(self, parameter: Tensor) -> str:
        """Return a parameter's name in the plain task. Not collective."""
        if id(parameter) not in self._names_by_id:
            self._names_by_id = {id(value): name for name, value in self._parameters.items()}
        return self._names_by_id[id(parameter)]

    def sharers_of(self, parameter: Tensor) -> int:
        """Return how many of a parameter's replicas share one copy of it, if it is cut. Not collective."""
        if self._world.expert.size > 1 and self._model.is_expert(self.name_of(parameter)):
            return self.shard_size // self._world.expert.size
        return self.shard_size

    def shape(self, parameter: nn.Parameter) -> torch.Size:
        """Return the shape of the whole parameter. Not collective."""
        return parameter.shape

    def local(self, parameter: nn.Parameter) -> Tensor:
        """Return the part of a parameter that this process holds. Not collective."""
        return parameter.detach()

    def cut(self, parameter: nn.Parameter) -> Cut | None:
        """Return which process holds which part of a parameter, or None if each holds all of it. Not collective."""
        return None

    def start(self, parameter: nn.Parameter) -> int:
        """Return the element of the flattened parameter at which this process's part starts. Not collective."""
        cut = self.cut(parameter)
        if not cut:
            return 0
        place = self._model.replicas_of(self.name_of(parameter)).rank % self.sharers_of(parameter)
        return int(cut.part(place, self.shape(parameter).numel()).start)

    def gather(self, parameter: nn.Parameter) -> Tensor:
        """Return the whole parameter."""
        return parameter.detach()

    def gather_whole(self, parameter: nn.Parameter) -> Tensor:
        """Return the parameter as the plain task has it, with all its pieces."""
        return self.join_pieces(self.name_of(parameter), self.gather(parameter))

    def join_pieces(self, name: str, piece: Tensor) -> Tensor:
        """Return the whole of a tensor that is split as the parameter of this name is, if that is."""
        return self._model.splits[name].gather(piece) if name in self._model.splits else piece

    def drop_gathered(self) -> None:
        """Free any whole copies of sharded weights, which are about to be out of date."""

    def _load_parameter(self, parameter: nn.Parameter, saved: Tensor) -> None:
        """Set a parameter from its whole value, of which only this process's part is read."""
        fill(self.local(parameter), saved, self.start(parameter))

    # Calling the task, and stepping it

    def forward(self, function: Forward, data: Any) -> Any:
        """Return `function(data)`, during which the task's weights are whole whenever they are used."""
        return self._model.root.forward(function, data)

    def infer(self, function: Forward, data: Any) -> Any:
        """Make a `forward` call that no backward pass will follow."""
        return self.forward(function, data)

    def gradient_receivers(self) -> Mapping[str, Tensor]:
        """Return the tensors that a backward pass leaves its gradients in, by name. Not collective."""
        return self._parameters

    def set_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """Put this process's part of these whole gradients where `step` finds it. Not collective."""
        for name, gradient in gradients.items():
            self._parameters[name].grad = gradient

    def gather_gradient(self, name: str) -> Tensor | None:
        """Return the whole gradient that `step` would use for a parameter, if it has one."""
        return self._parameters[name].grad

    def step(self, optimizers: Sequence[Optimizer], decision: StepDecision) -> None:
        """Step these optimizers as decided, and clear their gradients."""
        for optimizer in optimizers:
            self._step_optimizer(optimizer, decision)
        for parameter in parameters_of(*optimizers):
            parameter.grad = None

    def _step_optimizer(self, optimizer: Optimizer, decision: StepDecision) -> None:
        if optimizer not in self._fused_steps:
            self._fused_steps[optimizer] = FusedAdam(optimizer)
        if not self._fused_steps[optimizer].step(decision.divisor, decision.skipped):
            step_optimizer(optimizer, decision)

    def _fill_optimizers(self, added: list[str]) -> None:
        """Have the optimizers hold every parameter that has joined the training, the `added` ones too."""
        self._model.freezing.fill_groups(self._parameters)

    # Where an optimizer's state lives

    def _optimizer_states(self, optimizer: Optimizer, names: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the optimizer's state for each of these parameters. What is no `Shard` need only be on rank zero."""
        for name in names:
            yield name, self._state_as_shards(name, optimizer.state.get(self._parameters[name], {}))

    def _load_optimizer_states(self, optimizer: Optimizer, states: Mapping[str, Mapping[str, Any]]) -> None:
        """Replace the optimizer's state for each parameter by name. The tensors are whole, and may be unread."""
        for name, state in states.items():
            self._set_local_state(optimizer, self._parameters[name], name, state)

    def history(self) -> dict[str, Any]:
        """Return what a resume under the same sharding needs, besides tensors, to round as an unbroken run does."""
        return {}

    def load_history(self, history: Mapping[str, Any]) -> None:
        """Take what `history` gave, under this sharding or another."""

    # The trained weights

    def add_trainable(self, names: list[str]) -> None:
        """Step these parameters too, which began frozen and have just joined the training."""
        self._fill_optimizers(names)
        self._fused_steps.clear()
        if not members_of(self._model.task).save_frozen:
            for name in names:
                self._before_training[name] = self.gather_whole(self._parameters[name]).to("cpu", copy=True)

    def local_weights(self, to_write: bool = False) -> list[Tensor]:
        """Return this process's part of each trained parameter. They may be changed if `to_write` is set."""
        if to_write:
            self.drop_gathered()
        return [self.local(self._parameters[name]) for name in self._model.freezing.joined]

    def local_parts(self) -> Iterator[tuple[str, Tensor, int | None]]:
        """Yield `local_weights` by name, each with the element at which it starts, or None if it is whole.

        Of the parts, each element comes on only one of a copy's processes. A piece's may come with zeros between them.
        """
        for name in self._model.freezing.joined:
            parameter = self._parameters[name]
            part = self.local(parameter)
            split = self._model.splits.get(name)
            if not (split or self.cut(parameter)):
                yield name, part, None
            elif self.is_first_holder(name, among=self.copy_size):
                start = self.start(parameter)
                flat = part.reshape(-1)[: self.shape(parameter).numel() - start]  # without any padding
                ranges = split.pieces.in_place(split.axis.rank, flat, start) if split else [(flat, start)]
                for values, first in ranges:
                    yield name, values, first

    def is_first_holder(self, name: str, among: int) -> bool:
        """Return whether none before this one, of so many processes in a row, has the same part. Not collective."""
        world = self._world
        parameter = self._parameters[name]
        is_expert = self._model.is_expert(name)
        if world.tensor.rank and (is_expert or name not in self._model.splits):
            return False
        holders = self.sharers_of(parameter) if self.cut(parameter) else 1
        return world.rank % among // world.tensor.size < holders * (world.expert.size if is_expert else 1)

    # Saving and loading

    def gather_state_dict(self) -> Iterator[tuple[str, Any]]:
        """Yield the task's state, one whole tensor at a time, under every key that it has."""
        self.drop_gathered()
        return state_dict.entries(
            self._model.task, self.gather_whole, every_key=True, also=self._saved_even_if_frozen()
        )

    def sharded_state_dict(self) -> Iterator[tuple[str, Any]]:
        """Yield the task's state, with a `Shard` for each weight that any rank may save. A tied weight comes once."""
        self.drop_gathered()
        return state_dict.entries(self._model.task, self.entry_of, also=self._saved_even_if_frozen())

    def saved_items(self) -> Iterator[tuple[str, Any]]:
        """Yield what `sharded_state_dict` does, with the parameters themselves. Not collective."""
        return state_dict.entries(self._model.task, lambda parameter: parameter, also=self._saved_even_if_frozen())

    def entry_of(self, parameter: nn.Parameter) -> Shard | Tensor:
        """Return a checkpoint's entry for a parameter. Not collective."""
        joined = self._model.freezing.joined
        if len(joined) != len(self._compared):
            self._compared = {self._parameters[name] for name in joined}
        if parameter in self._compared or self.cut(parameter) or self.name_of(parameter) in self._model.splits:
            return self._as_shard(self.local(parameter), parameter)
        return self.local(parameter)

    def why_saves_together(self) -> str | None:
        """Return why a save needs collectives, as a part of a sentence, or None if it needs none. Not collective."""
        return None

    def load_state_dict(self, saved: Mapping[str, Any], source: Path, skipped: Set[str] | None = None) -> None:
        """Give the task the `saved` weights and buffers, of which each process reads its part.

        Args:
            saved: Whole tensors by name, which may be unread.
            source: Where they are from, for error messages.
            skipped: For `train.init_from`, the names that `saved` may lack.
        """
        self.drop_gathered()
        frozen = state_dict.unsaved_frozen(self._model.task, saved)
        if frozen:
            differing = self._world.sum([self._differs(parameter, saved[key]) for parameter, key in frozen.values()])
            self._loaded_frozen.update(itertools.compress(frozen, differing))
        if self._before_training:
            saved = ChainMap(saved, self._before_training)  # type: ignore[arg-type]

        def load(parameter: nn.Parameter, whole: Tensor) -> None:
            self._load_parameter(parameter, self._piece_of(whole, parameter))

        state_dict.load(self._model.task, saved, source, self.whole_shape, load, skipped)

    def whole_shape(self, parameter: nn.Parameter) -> torch.Size:
        """Return the shape that a parameter has in the plain task. Not collective."""
        split = self._model.splits.get(self.name_of(parameter))
        return split.whole_shape if split else self.shape(parameter)

    def _piece_of(self, value: Any, parameter: nn.Parameter) -> Any:
        """Return this process's piece of a value that has a split parameter's whole shape. Any other stays as it is."""
        split = self._model.splits.get(self.name_of(parameter))
        is_split = split and isinstance(value, Tensor) and value.shape == split.whole_shape
        return split.piece_of(value) if split and is_split else value

    def sharded_optimizer_state(self) -> Iterator[tuple[str, Any]]:
        """Yield each piece of the optimizers' state as `<optimizer>/<parameter>/<key>`. Large ones are `Shard`s."""
        for optimizer_name, optimizer in self._model.optimizers.items():
            for name, state in self._optimizer_states(optimizer, self._model.freezing.held_by(optimizer_name)):
                for key, value in state.items():
                    yield f"{optimizer_name}/{name}/{key}", value

    def load_optimizer_state(self, saved: Mapping[str, Any], optimizer_names: Collection[str]) -> None:
        """Replace these optimizers' state with what `saved` has of them, in the form of `sharded_optimizer_state`."""
        by_owner: dict[str, dict[str, Any]] = {}
        for entry, value in saved.items():
            owner, _, key = entry.rpartition("/")
            by_owner.setdefault(owner, {})[key] = value
        for optimizer_name in optimizer_names:
            names = self._model.freezing.held_by(optimizer_name)
            states = {}
            for name in names:
                whole_state = by_owner.get(f"{optimizer_name}/{name}", {})
                states[name] = {
                    key: self._piece_of(value, self._parameters[name]) for key, value in whole_state.items()
                }
            self._load_optimizer_states(self._model.optimizers[optimizer_name], states)
        self._fused_steps.clear()

    def _saved_even_if_frozen(self) -> set[str]:
        return self._loaded_frozen | self._model.freezing.joined.keys()

    def _differs(self, parameter: nn.Parameter, saved: Tensor) -> bool:
        built = self.local(parameter).cpu()
        return not torch.equal(built, fill(built.clone(), self._piece_of(saved, parameter), self.start(parameter)))

    # Helpers for subclasses

    def _as_shard(self, local: Tensor, parameter: nn.Parameter) -> Shard:
        """Describe `local` as this process's part of a tensor that is cut as the parameter is."""
        cut = self.cut(parameter)
        name = self.name_of(parameter)
        split = self._model.splits.get(name)
        if not (cut or split):
            return Shard.whole(local)
        stride = self._model.replicas_of(name).stride
        group_size = stride * (self.sharers_of(parameter) if cut else 1)
        shard = Shard(local, self.whole_shape(parameter), cut or Cut(local.numel()), group_size, stride)
        return shard._replace(pieces=split.pieces, piece_stride=split.axis.stride) if split else shard

    def _state_as_shards(self, name: str, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return a parameter's optimizer state, with a `Shard` for each tensor that has a value for each element."""
        parameter = self._parameters[name]
        shape = self.local(parameter).shape
        described = dict(state)
        for key, value in state.items():
            if is_elementwise_state(key, value, shape):
                described[key] = self._as_shard(value, parameter)
        return described

    def _set_local_state(self, optimizer: Optimizer, held: Tensor, name: str, state: Mapping[str, Any]) -> None:
        """Give the optimizer, for the tensor that it has `held`, this process's part of a parameter's whole state."""
        if not state:
            optimizer.state.pop(held, None)
            return
        parameter = self._parameters[name]
        local = self.local(parameter)
        parts = {}
        others = {}
        for key, value in state.items():
            if is_elementwise_state(key, value, self.shape(parameter)):
                parts[key] = fill(torch.empty_like(local, dtype=value.dtype), value, self.start(parameter))
            else:
                others[key] = read_whole(value)
        optimizer.state[held] = placed(others, local, optimizer) | parts

    def _note_lost_changes(self, gathered: Mapping[str, Tensor]) -> None:
        """Add to `lost_changes` those of these whole copies, which are about to be freed, that have been changed."""
        if self.lost_changes is not None:
            self.lost_changes.update(self._changed_copies(gathered))

    def _changed_copies(self, gathered: Mapping[str, Tensor]) -> list[str]:
        """Return those of these whole copies that differ from this process's part of their parameters."""
        changed = []
        for name, whole in gathered.items():
            parameter = self._parameters[name]
            local = self.local(parameter).flatten()
            start = self.start(parameter)
            # The copy may have been gathered in 16 bits.
            part = whole.detach().flatten()[start : start + len(local)].to(self._model.root.dtype or local.dtype)
            if not torch.allclose(part, local[: len(part)].to(part), rtol=0, atol=0, equal_nan=True):
                changed.append(name)
        return changed
