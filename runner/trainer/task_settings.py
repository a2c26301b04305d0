"""What is set on a task's modules outside their `state_dict`, and must outlast a validation and a resume."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from runner.checkpoint.format import Checkpoint
from runner.data.contents import PLAIN, is_same
from runner.distributed.world import World
from runner.hf.tasks import Pretrained
from runner.runtime.torch_internals import plain_name
from runner.tasks import Lightning, Supervised
from runner.tasks.lightning.host import KEPT_AS
from runner.tasks.task import is_torchmetric

Attribute = tuple[str, str]  # a module's name, and a key of its own
_MISSING = object()
_MOST_KEPT_ELEMENTS = 2**20


class TrainEvalModes:
    """Switches between training and evaluation. Frozen parts start in eval mode, and a handler's switch lasts.

    A part is frozen when none of its parameters needs a gradient, and it is either a direct child of the task or
    arrived in eval mode. So a teacher is, and the dropout in a LoRA model's frozen blocks stays on.
    """

    def __init__(self, task: nn.Module) -> None:
        self._task = task
        children = set(task.children())
        # By name, since SyncBatchNorm takes the place of the modules that it converts.
        self._frozen = [
            name
            for name, module in task.named_modules()
            if (module in children or not module.training)
            and {parameter.requires_grad for parameter in module.parameters()} == {False}
        ]
        self._at_start: dict[str, bool] = {}
        self._switched: dict[str, bool] = {}  # by earlier launches
        self._before_validation: dict[str, bool] | None = None

    def train(self) -> None:
        self._task.train()
        for name in self._frozen:
            self._task.get_submodule(name).eval()

    def release_unfrozen(self) -> None:
        """Put the parts that are no longer frozen in training mode, for good."""
        parts = {name: self._task.get_submodule(name) for name in self._frozen}
        self._frozen = [
            name for name, part in parts.items() if not any(each.requires_grad for each in part.parameters())
        ]
        for name, part in parts.items():
            part.train(name not in self._frozen)

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Around a validation and its events. What `before_eval` switches is meant for the validation alone."""
        self._before_validation = self._flags()
        try:
            yield
        finally:
            self._before_validation = None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within it, the whole task is in eval mode."""
        flags = self._flags() if self._before_validation is None else self._before_validation
        self._before_validation = None
        self._task.eval()
        try:
            yield
        finally:
            self.train()
            self._set(flags)

    def start(self) -> None:
        """Switch again what earlier launches switched. It follows `before_run`, which every launch repeats."""
        self._at_start = self._flags()
        self._set(self._switched)

    def state_dict(self) -> dict[str, bool]:
        flags = self._flags().items()
        return {name: flag for name, flag in flags if flag != self._at_start.get(name) or name in self._switched}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        self._switched = dict(state)

    def _flags(self) -> dict[str, bool]:
        """Empty if a handler has left the whole task in eval mode, which is not how it is trained."""
        modules = _modules(self._task) if self._task.training else {}
        return {name: module.training for name, module in modules.items()}

    def _set(self, flags: Mapping[str, bool]) -> None:
        for name, module in _modules(self._task).items():  # parents first, since they switch their children too
            if flags.get(name, module.training) != module.training:
                module.train(flags[name])


class EpochSettings:
    """The numbers and strings that handlers set on the task's modules between epochs, such as a loss's weight.

    A resume does not fire those events again, so checkpoints keep the values on which all processes agree.
    """

    def __init__(self, task: nn.Module, world: World) -> None:
        self._task, self._world = task, world
        self._originals: dict[Attribute, Any] = {}  # of those that have been set
        self._saved: dict[Attribute, Any] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        modules = {name: module for name, module in _modules(self._task).items() if not is_torchmetric(module)}
        before = {name: (dict(vars(module)), _tensor_ids(module)) for name, module in modules.items()}
        yield
        for name, module in modules.items():
            earlier, tensors = before[name]
            # A handler that runs the model may make a layer rebuild a table, whose length is of no use without it.
            if not name or _tensor_ids(module) == tensors:
                for key, value in vars(module).items():
                    old = earlier.get(key, _MISSING)
                    if type(value) in PLAIN and key != "training" and not is_same(old, value):
                        self._originals.setdefault((name, key), old)

    @contextmanager
    def as_in(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Within it, the task has the settings that it had at an earlier checkpoint."""
        current = self._current()
        originals = {attribute: old for attribute, old in self._originals.items() if old is not _MISSING}
        _assign(self._task, originals)
        _load_epoch_settings(self._task, checkpoint)
        try:
            yield
        finally:
            _assign(self._task, current)

    def start(self) -> None:
        """Set again what earlier launches set. It follows `before_run`, which every launch repeats."""
        modules = _modules(self._task)
        for name, key in self._saved:
            if name in modules:
                self._originals[name, key] = vars(modules[name]).get(key, _MISSING)
        _assign(self._task, self._saved)

    def state_dict(self) -> list[tuple[str, str, Any]]:
        first, *others = self._world.gather(self._current())
        return [
            (*attribute, value)
            for attribute, value in first.items()
            if all(other.get(attribute, _MISSING) == value for other in others)
        ]

    def load_state_dict(self, state: list[tuple[str, str, Any]]) -> None:
        self._saved = {(name, key): value for name, key, value in state}

    def _current(self) -> dict[Attribute, Any]:
        modules = _modules(self._task)
        values = {
            (name, key): vars(modules[name]).get(key, _MISSING) for name, key in self._originals if name in modules
        }
        return {attribute: value for attribute, value in values.items() if type(value) in PLAIN}


def load_task_settings(task: nn.Module, checkpoint: Checkpoint) -> None:
    """Give a task that is to be used, and not trained, what a checkpoint has of it besides tensors."""
    _load_epoch_settings(task, checkpoint)
    if isinstance(task, Pretrained | Supervised):
        vars(task.data_notes).update(checkpoint["about"]["data_notes"])
    if isinstance(task, Lightning) and f"state/{KEPT_AS}" in checkpoint:
        task.host.load_state_dict(checkpoint[f"state/{KEPT_AS}"])


def _load_epoch_settings(task: nn.Module, checkpoint: Checkpoint) -> None:
    if "state/settings" in checkpoint:
        _assign(task, {(name, key): value for name, key, value in checkpoint["state/settings"]})


@contextmanager
def attributes_restored(task: nn.Module) -> Iterator[None]:
    """Undo what forward calls do to the plain counters, lists and small tensors of the task's modules."""
    kept: list[tuple[dict[str, Any], str, Any, Any]] = [
        (vars(module), name, value, value.clone() if isinstance(value, Tensor) else copy.copy(value))
        for module in task.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | list) or (type(value) is Tensor and value.numel() <= _MOST_KEPT_ELEMENTS)
    ]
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
    held = *vars(module).values(), *module.buffers(recurse=False)
    return [id(each) for each in held if isinstance(each, Tensor)]
