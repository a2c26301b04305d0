"""Calling the steps and hooks of a LightningModule, and the hooks of its callbacks."""

import copy
import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from runner.runtime.errors import InputError
from runner.tasks.lightning import lightning_internals
from runner.tasks.lightning.logs import Logs
from runner.tasks.lightning.names import STEPS, TRANSFER_HOOKS, WORDS, is_from_lightning, overrides
from runner.tasks.lightning.shown_trainer import show_trainer
from runner.tasks.lightning.situation import Situation
from runner.tasks.outputs import PER


class Host:
    """Calls a LightningModule in place of Lightning's Trainer. The run says where it is through `situation`.

    Args:
        module: The LightningModule.
        datamodule: Its DataModule, or None.
        users_trainer: The user's own Trainer, or None. It is only read.
        ignored_hooks: The hooks that are never called.
    """

    def __init__(self, module: Any, datamodule: Any, users_trainer: Any, ignored_hooks: Sequence[str]) -> None:
        self.module = module
        self.datamodule = datamodule
        self.users_trainer = users_trainer
        self.ignored_hooks = ignored_hooks
        self.in_eval_mode: list[Any] = []  # the module's parts that came in eval mode, unless all of it did
        self._undo = ExitStack()
        self._reset(Situation())

    def _reset(self, situation: Situation) -> None:
        self.situation = situation
        self.logs = Logs(self.module, situation)
        self.trainer: Any = None  # the one that is shown
        self.wanted_callbacks: list[Any] = []  # only a launch that trains has any
        self.callbacks: list[Any] = []  # those, once they are set up
        self.callback_calls = 0
        self.around_step: Callable[[Any], AbstractContextManager[None]] = lambda batch: nullcontext()
        self.backward_losses: list[Tensor] = []  # of the step under way, under manual optimization
        self.training_result: Any = None  # what the latest training_step returned
        self._listeners: dict[str, list[Any]] = {}

    # Set-up

    def attach(self, situation: Situation) -> None:
        """Show a Trainer to the module, to the LightningModules within it and to the DataModule."""
        self.close()
        self._reset(situation)
        self._undo.callback(self._reset, Situation())
        self.trainer = show_trainer(self.module, self.datamodule, self.users_trainer, situation, self.logs)
        shown = weakref.proxy(self.trainer)  # so that a search of a dataset or of a module does not reach the run
        if self.datamodule is not None:
            self.datamodule.trainer = shown
            self._undo.callback(setattr, self.datamodule, "trainer", None)
        for module in self.module.modules():
            if is_from_lightning(module, "LightningModule"):
                module.trainer = shown
                self._undo.callback(setattr, module, "trainer", None)
                lightning_internals.attach(module, situation.device)
                self._undo.callback(lightning_internals.detach, module)

    def close(self) -> None:
        """Call `teardown` for each stage that was set up, and undo `attach`."""
        self._undo.close()

    def prepare_data(self) -> None:
        """Call `prepare_data` of the DataModule and of the module."""
        if self.datamodule is not None:
            self.datamodule.prepare_data()
        self.module.prepare_data()

    def set_up(self, stage: str, apart: bool = False) -> Any:
        """Call `setup` for one of Lightning's stages, and return the DataModule that is set up for it.

        With `apart`, that is a copy, so the DataModule itself stays as an earlier stage left it.
        """
        datamodule = copy.copy(self.datamodule) if apart else self.datamodule
        if datamodule is not None:
            datamodule.setup(stage=stage)
            self._undo.callback(datamodule.teardown, stage=stage)
        if stage == "fit" or not overrides(datamodule, f"{stage}_dataloader"):
            with self.showing_former_layout():
                self.module.setup(stage=stage)
            self._undo.callback(self.module.teardown, stage=stage)

        if stage == "fit":
            self.call("configure_model")
            self.in_eval_mode = []
            if self.module.training:
                self.in_eval_mode = [part for part in self.module.modules() if not part.training]
        return datamodule

    def set_up_callbacks(self) -> None:
        """Call the hooks of the `wanted_callbacks` from now on."""
        callbacks = self.wanted_callbacks
        self.callbacks = callbacks
        self.trainer.callbacks = callbacks
        self._listeners = {}
        for callback in callbacks:
            callback.log = self.module.log
            callback.log_dict = self.module.log_dict
            callback.setup(self.trainer, self.module, stage="fit")
            self._undo.callback(callback.teardown, self.trainer, self.module, stage="fit")

    @contextmanager
    def showing_former_layout(self) -> Iterator[None]:
        """Show the devices and nodes of the user's own Trainer, for the time of a `with` block."""
        self.situation.shows_former_layout = True
        try:
            yield
        finally:
            self.situation.shows_former_layout = False

    # Hooks

    def listeners(self, hook: str) -> list[Any]:
        """Return the callbacks, and the module, that have a hook, in the order in which Lightning calls them."""
        if hook not in self._listeners:
            owners = [] if hook in self.ignored_hooks else [*self.callbacks, self.module]
            self._listeners[hook] = [owner for owner in owners if overrides(owner, hook)]
        return self._listeners[hook]

    def has(self, *hooks: str) -> bool:
        """Return whether the module or a callback has any of these hooks."""
        return any(self.listeners(hook) for hook in hooks)

    def fire(self, hook: str, *arguments: Any, owners: Sequence[Any] | None = None) -> Any:
        """Call a hook of all that have it, or of these `owners` among them. Return what the module's returned."""
        answer = None
        for owner in self.listeners(hook) if owners is None else owners:
            if owner is self.module:
                answer = _call_with_as_many(getattr(owner, hook), arguments)
            else:
                self.callback_calls += 1
                _call_with_as_many(getattr(owner, hook), (self.trainer, self.module, *arguments))
        return answer

    def call(self, hook: str, *arguments: Any) -> Any:
        """Call a method of the module, be it Lightning's own."""
        return _call_with_as_many(getattr(self.module, hook), arguments)

    # Steps

    def step(self, split: str, batch: Any) -> tuple[Any, dict[str, Any]]:
        """Call that split's step on a micro-batch. Return its result, and the means that it logged."""
        situation = self.situation
        outputs: dict[str, Any] = {}
        self.logs.outputs = outputs
        self.backward_losses = []
        situation.is_in_step = True
        try:
            with self.around_step(batch):
                indices = [situation.batch_number]  # Lightning's batch_idx and dataloader_idx
                if situation.set_number is not None and split != "train":
                    indices.append(situation.set_number)
                batch = self._apply_transfer_hooks(batch)
                # Training's batch hooks are called once for a whole step, and so not here.
                if split != "train":
                    self.fire(f"on_{WORDS[split]}_batch_start", batch, *indices)
                result = self.call(STEPS[split], batch, *indices)
                if split != "train":
                    self.fire(f"on_{WORDS[split]}_batch_end", result, batch, *indices)
                elif situation.step_samples is not None:
                    self._after_training_step(result)
        finally:
            situation.is_in_step = False
        return result, outputs

    def _after_training_step(self, result: Any) -> None:
        if self.has("on_train_batch_end"):
            self.training_result = result
        if self.module.automatic_optimization:
            self.fire("on_before_backward", _loss_in(result))

    def _apply_transfer_hooks(self, batch: Any) -> Any:
        """Pass a micro-batch through each transfer hook: the DataModule's if it has one, or else the module's."""
        set_number = self.situation.set_number or 0
        for hook in TRANSFER_HOOKS:
            if overrides(self.datamodule, hook):
                method = getattr(self.datamodule, hook)
            elif overrides(self.module, hook):
                method = getattr(self.module, hook)
            else:
                continue
            if hook == "transfer_batch_to_device":
                batch = method(batch, self.module.device, set_number)
            else:
                batch = method(batch, set_number)
        return batch

    def loss_and_metrics(self, split: str, batch: Any) -> dict[str, Any]:
        """Call that split's step, and return its loss and logged values as a task's `forward` does.

        Training takes the loss that the step returns. Validation prefers one that the step logs.
        """
        result, outputs = self.step(split, batch)
        returned_loss = _loss_in(result)
        if split == "train":
            outputs.pop("loss", None)
            outputs.pop(PER + "loss", None)
            loss = returned_loss if self.module.automatic_optimization else self._manual_loss(returned_loss)
            if loss is None:
                raise InputError("training_step returned no loss. To pass over a batch, return a loss times zero.")
        elif "loss" in outputs:
            loss = torch.as_tensor(outputs["loss"])
        elif isinstance(returned_loss, Tensor) and returned_loss.numel() == 1:
            loss = returned_loss
        else:
            loss = torch.as_tensor(math.nan)
        return outputs | {"loss": loss}

    def _manual_loss(self, returned: Any) -> Tensor:
        """Return the loss to log for a step that has made its own backward passes. Nothing is trained by it."""
        if isinstance(returned, Tensor) and returned.numel() == 1:
            return returned.detach().float().requires_grad_()
        losses = [torch.zeros((), device=self.situation.device), *self.backward_losses]
        return torch.stack([loss.float().sum() for loss in losses]).sum().requires_grad_()


def _loss_in(result: Any) -> Any:
    return result.get("loss") if isinstance(result, Mapping) else result


def _call_with_as_many(method: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Call a hook with as many of the arguments as it takes."""
    kinds = [parameter.kind for parameter in inspect.signature(method).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return method(*arguments)
    count = len(kinds) - kinds.count(inspect.Parameter.VAR_KEYWORD) - kinds.count(inspect.Parameter.KEYWORD_ONLY)
    return method(*arguments[:count])
