"""What is set on a task's modules outside their `state_dict`, and must outlast a validation and a resume."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from runner.checkpoint.format import Checkpoint
from runner.data.contents import PLAIN, is_same
from runner.distributed.observer import Observer
from runner.distributed.world import World
from runner.runtime.switches import Switches
from runner.runtime.torch_internals import plain_name
from runner.tasks.task import is_torchmetric

Attribute = tuple[str, str]  # a module's name, and the name of one of its attributes
_MISSING = object()
_MOST_KEPT_ELEMENTS = 2**20


class TrainEvalModes(Observer):
    """Switches between training and evaluation. Frozen parts start in eval mode, and a handler's switch lasts.

    A part is frozen when none of its parameters needs a gradient, and it is either a direct child of the task or
    arrived in eval mode. So a teacher is, and the dropout in a LoRA model's frozen blocks stays on.
    """

    def __init__(self, task: nn.Module) -> None:
        self._task = task
        self._frozen: list[str] = []  # by name, since SyncBatchNorm takes the place of the modules that it converts
        children = set(task.children())
        for name, module in task.named_modules():
            is_candidate = module in children or not module.training
            if is_candidate and {parameter.requires_grad for parameter in module.parameters()} == {False}:
                self._frozen.append(name)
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
        """Return each module's mode, or none if a handler has left the whole task in eval mode, as it never trains."""
        if not self._task.training:
            return {}
        return {name: module.training for name, module in _modules(self._task).items()}

    def _set_flags(self, flags: Mapping[str, bool]) -> None:
        for name, module in _modules(self._task).items():  # parents first, since they switch their children too
            if name in flags and flags[name] != module.training:
                module.train(flags[name])


class EpochSettings:
    """The numbers and strings that handlers set on the task's modules between epochs, such as a loss's weight.

    A resume does not fire those events again, so checkpoints keep the values on which all processes agree.
    """

    def __init__(self, task: nn.Module, world: World) -> None:
        self._task = task
        self._world = world
        self._originals: dict[Attribute, Any] = {}  # the values from before a handler first set them
        self._loaded: dict[Attribute, Any] = {}
        self._has_started = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note the attributes that a `with` block sets."""
        modules = {name: module for name, module in _modules(self._task).items() if not is_torchmetric(module)}
        attributes_before = {name: dict(vars(module)) for name, module in modules.items()}
        tensors_before = {name: _tensor_ids(module) for name, module in modules.items()}
        yield
        for name, module in modules.items():
            # A handler that runs the model may make a layer rebuild a table, whose length is of no use without it.
            if name and _tensor_ids(module) != tensors_before[name]:
                continue
            for key, value in vars(module).items():
                old = attributes_before[name].get(key, _MISSING)
                if type(value) in PLAIN and key != "training" and not is_same(old, value):
                    self._originals.setdefault((name, key), old)

    @contextmanager
    def as_in(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Give the task the settings of an earlier checkpoint for the time of a `with` block."""
        current = self._current()
        self._put_originals_back()
        load_epoch_settings(self._task, checkpoint)
        try:
            yield
        finally:
            _assign(self._task, current)

    def start(self) -> None:
        """Set what was loaded. It follows `before_run`, which every launch repeats."""
        self._has_started = True
        modules = _modules(self._task)
        for name, key in self._loaded:
            if name in modules:
                self._originals.setdefault((name, key), vars(modules[name]).get(key, _MISSING))
        _assign(self._task, self._loaded)

    def state_dict(self) -> list[tuple[str, str, Any]]:
        first, *others = self._world.gather(self._current())
        agreed = []
        for (name, key), value in first.items():
            if all(other.get((name, key), _MISSING) == value for other in others):
                agreed.append((name, key, value))
        return agreed

    def load_state_dict(self, state: list[tuple[str, str, Any]]) -> None:
        self._loaded = {(name, key): value for name, key, value in state}
        if self._has_started:
            self._put_originals_back()
            self.start()

    def _put_originals_back(self) -> None:
        _assign(self._task, {attribute: old for attribute, old in self._originals.items() if old is not _MISSING})

    def _current(self) -> dict[Attribute, Any]:
        """Return the values of the attributes that handlers have set."""
        modules = _modules(self._task)
        current = {}
        for name, key in self._originals:
            if name in modules:
                value = vars(modules[name]).get(key, _MISSING)
                if type(value) in PLAIN:
                    current[name, key] = value
        return current


def load_epoch_settings(task: nn.Module, checkpoint: Checkpoint) -> None:
    """Give a task the attributes that `EpochSettings` has kept in a checkpoint."""
    if "state/settings" in checkpoint:
        _assign(task, {(name, key): value for name, key, value in checkpoint["state/settings"]})


@contextmanager
def attributes_restored(task: nn.Module) -> Iterator[None]:
    """Undo what a `with` block does to the plain counters, lists and small tensors of the task's modules."""
    kept: list[tuple[dict[str, Any], str, Any, Any]] = []
    for module in task.modules():
        for name, value in vars(module).items():
            if isinstance(value, int | float | list):
                kept.append((vars(module), name, value, copy.copy(value)))
            elif type(value) is Tensor and value.numel() <= _MOST_KEPT_ELEMENTS:
                kept.append((vars(module), name, value, value.clone()))
    try:
        yield
    finally:
        for attributes, name, value, content in kept:
            attributes[name] = value
            if isinstance(value, list):
                value[:] = content
            elif isinstance(value, Tensor):
                with suppress(RuntimeError):  # such as a view that repeats its elements
                    value.data.copy_(content)


def _assign(task: nn.Module, values: Mapping[Attribute, Any]) -> None:
    modules = _modules(task)
    for (name, key), value in values.items():
        if name in modules:
            setattr(modules[name], key, value)


def _modules(task: nn.Module) -> dict[str, nn.Module]:
    return {plain_name(f"{name}.").removesuffix("."): module for name, module in task.named_modules()}


def _tensor_ids(module: nn.Module) -> list[int]:
    held = (*vars(module).values(), *module.buffers(recurse=False))
    return [id(value) for value in held if isinstance(value, Tensor)]
