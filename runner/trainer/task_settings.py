"""What is set on a task's modules outside their `state_dict`, and must outlast a validation and a resume."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from runner.checkpoint.format import Checkpoint
from runner.distributed.observer import Observer
from runner.distributed.world import World
from runner.runtime.attributes import SCALARS, Change, Place, Snapshot, Stamp
from runner.runtime.copies import AttributeCopies, Copier, Deferred
from runner.runtime.switches import Switches
from runner.runtime.torch_internals import BatchNorm
from runner.tasks.task import modules_of, plain_attributes

_CONTAINERS = (list, dict, set)


class TrainEvalModes(Observer):
    """Switches between training and evaluation. Frozen parts start in eval mode, and a handler's switch lasts.

    A part is frozen when none of its parameters needs a gradient, and it is either a direct child of the task or
    arrived in eval mode. So a teacher is, and the dropout in a LoRA model's frozen blocks stays on.

    Args:
        task: The user's module.
        momentum_teachers: The names of parts that train in training mode all the same.
    """

    def __init__(self, task: nn.Module, momentum_teachers: Collection[str] = ()) -> None:
        self._task = task
        self.assumed: list[str] = []  # the frozen parts with a BatchNorm that arrived in training mode
        self._frozen: list[str] = []  # by name, since SyncBatchNorm takes the place of the modules that it converts
        children = set(task.children())
        for name, module in task.named_modules():
            is_candidate = module in children or not module.training
            if is_candidate and _is_frozen(module) and name not in momentum_teachers:
                self._frozen.append(name)
                if _trains_batch_norm(module):
                    self.assumed.append(name)
        self._before_validation: dict[str, bool] | None = None
        self.switches = Switches(self._flags, self._set_flags)

    def train(self) -> None:
        """Put the task in training mode, but for its frozen parts."""
        self._task.train()
        for name in self._frozen:
            self._task.get_submodule(name).eval()

    def parameters_added(self) -> None:
        # The parts that have stopped being frozen go into training mode for good.
        parts = {name: self._task.get_submodule(name) for name in self._frozen}
        self._frozen = []
        for name, part in parts.items():
            is_trained = any(parameter.requires_grad for parameter in part.parameters())
            part.train(is_trained)
            if not is_trained:
                self._frozen.append(name)

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Wrap a validation and its events, so that what `before_eval` switches lasts for that validation alone."""
        self._before_validation = self._flags()
        try:
            yield
        finally:
            self._before_validation = None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the whole task in eval mode for the time of a `with` block."""
        flags = self._flags() if self._before_validation is None else self._before_validation
        self._before_validation = None
        self._task.eval()
        try:
            yield
        finally:
            self.train()
            self._set_flags(flags)

    def _flags(self) -> dict[str, bool]:
        return {name: module.training for name, module in modules_of(self._task).items()}

    def _set_flags(self, flags: Mapping[str, bool]) -> None:
        for name, module in modules_of(self._task).items():  # parents first, since they switch their children too
            if name in flags and flags[name] != module.training:
                module.train(flags[name])


def momentum_teachers(task: nn.Module) -> list[str]:
    """Return the task's frozen children with a BatchNorm in training mode that are copies of a trainable part."""
    trainable = [module for module in task.modules() if any(each.requires_grad for each in module.parameters())]
    return [
        name
        for name, child in task.named_children()
        if _is_frozen(child) and _trains_batch_norm(child) and any(_is_copy(child, other) for other in trainable)
    ]


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def _trains_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(layer, BatchNorm) and layer.training for layer in module.modules())


def _is_copy(module: nn.Module, other: nn.Module) -> bool:
    pairs = itertools.zip_longest(module.parameters(), other.parameters())
    return all(one is not None and two is not None and torch.equal(one, two) for one, two in pairs)


class TaskAttributes:
    """Keeps in checkpoints the plain attributes that have changed since `before_run`, whoever changed them.

    Every launch repeats `before_run`, so what that sets needs no saving. All processes get rank zero's values back,
    but for a number or a text in which they differed: of that, each gets its own.
    """

    def __init__(self, task: nn.Module, world: World) -> None:
        self._attributes = plain_attributes(task)
        self._copies = AttributeCopies(self._attributes)
        self._world = world
        self._at_start: Snapshot | None = None
        self._stamps: dict[Place, Stamp] = {}  # of the same moment
        self._loaded: list[Change] = []

    def reapply(self) -> None:
        """Note the attributes as `before_run` has left them, and then set those that were loaded."""
        self._at_start = self._attributes.snapshot()
        self._stamps = self._attributes.stamps()
        self._attributes.apply(self._loaded)

    @contextmanager
    def as_in(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Give the task an earlier checkpoint's numbers, texts and tensors, for the time of a `with` block.

        Lists and dicts stay, and so does what the block assigns, since a task may keep its test results there.
        """
        current = self._attributes.values()
        earlier = {place: self._stamps[place].value for place, _, _ in self._changes() if place in self._stamps}
        earlier |= {place: value for place, value, how in _changes_in(checkpoint) if how != "generator"}
        swapped = {
            place: value
            for place, value in earlier.items()
            if place in current and not isinstance(current[place], _CONTAINERS)
        }
        self._attributes.assign(swapped)
        try:
            yield
        finally:
            after = self._attributes.values()
            self._attributes.assign({place: current[place] for place in swapped if after.get(place) is swapped[place]})

    def state_dict(self) -> dict[str, Any]:
        changes = self._changes()
        scalars = [change for change in changes if type(change.value) in SCALARS]
        on_main, *on_others = self._world.gather(scalars)
        own = [[change for change in of_rank if change not in on_main] for of_rank in on_others]
        return {"changes": changes, "by_rank": [[], *own] if any(own) else []}

    def defer_state(self, copier: Copier) -> Deferred:
        read = self._copies.take(copier)

        def state() -> dict[str, Any]:
            loaded = [change.place for change in self._loaded]
            return {"changes": self._attributes.changes_since(self._stamps, loaded, read), "by_rank": []}

        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        changes = state["changes"]
        if self._world.rank < len(state["by_rank"]):
            changes = [*changes, *state["by_rank"][self._world.rank]]
        self._loaded = [Change(*change) for change in changes]
        if self._at_start:
            self._at_start.restore()
            self._attributes.apply(self._loaded)

    def _changes(self) -> list[Change]:
        if not self._at_start:
            return self._loaded
        return self._attributes.changes_since(self._stamps, also=[change.place for change in self._loaded])


def load_attributes(task: nn.Module, checkpoint: Checkpoint) -> None:
    """Give a task the attributes that `TaskAttributes` has kept in a checkpoint."""
    plain_attributes(task).apply(_changes_in(checkpoint))


def _changes_in(checkpoint: Checkpoint) -> list[Change]:
    if "state/attributes" not in checkpoint:
        return []
    return [Change(*change) for change in checkpoint["state/attributes"]["changes"]]
