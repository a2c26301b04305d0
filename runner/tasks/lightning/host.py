"""Calling a LightningModule's steps and hooks, and catching what it logs."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from runner.config.schema import Config
from runner.runtime.errors import InputError
from runner.tasks.lightning import lightning_internals
from runner.tasks.lightning.names import STEPS, TRANSFER_HOOKS, WORDS, is_from_lightning, overrides, without_split
from runner.tasks.lightning.stand_in import StandInTrainer, warn_once
from runner.tasks.outputs import PER
from runner.tasks.task import is_torchmetric

KEPT_AS = "lightning"  # the name of the module's extra state in checkpoints


class Host:
    """Calls a LightningModule in place of Lightning's Trainer. The run says where it is by setting the attributes."""

    def __init__(self, module: Any, datamodule: Any) -> None:
        self.module = module
        self.datamodule = datamodule
        self.config = Config()

        # Where the run is.
        # `run` is None outside training. In `configure_optimizers` it may have only `epoch`, `step`, `total_steps`,
        # `steps_per_epoch`, `run_dir` and `metrics`.
        self.run: Any = None
        self.split = "train"
        self.batch_number = 0
        self.is_batch_cut = False  # whether a training step is given only a part of its batch
        self.set_number: int | None = None  # None if the split has only one set
        # Entered around each of the module's steps. It gives the micro-batch's sample count.
        self.around_step: Callable[[], AbstractContextManager[float | None]] = nullcontext

        # What set-up has found.
        self.in_eval_mode: list[Any] = []  # the module's parts that came in eval mode, unless all of it did
        self.loaders: dict[str, Any] = {}  # by split, as the module or the DataModule returned them
        self.scheduler_configs: list[Any] = []
        self.saved: dict[str, Any] = {}  # the Lightning checkpoint that `load_state_dict` was given

        # What has been logged.
        self.logged: dict[str, Any] = {}  # by the module outside its steps, until the run takes it
        self.measured: dict[str, float] = {}  # values that the run has yet to log
        # The torchmetrics, by split and name: each one's path in the module, and whether to log it at the epoch's end.
        self.logged_metrics: dict[str, dict[str, tuple[str, bool]]] = {}
        self._first_names: dict[tuple[str, str], str] = {}  # by split and key: the name that first had that key

        # The step that is under way.
        self._step_outputs: dict[str, Any] | None = None
        self._step_samples: float | None = None

        self._undo = ExitStack()

    # Set-up

    def attach(self, config: Config, device: torch.device) -> None:
        """Give the module, the LightningModules within it and the DataModule a stand-in as their trainer."""
        self.close()
        self.config = config
        self.scheduler_configs = []
        self.logged = {}
        self.logged_metrics = {}
        self._undo.callback(self._forget_run)

        trainer = StandInTrainer(self)
        if self.datamodule is not None:
            self.datamodule.trainer = trainer
            self._undo.callback(setattr, self.datamodule, "trainer", None)
        for module in self.module.modules():
            if is_from_lightning(module, "LightningModule"):
                self._attach_module(module, trainer, device)

    def _attach_module(self, module: Any, trainer: StandInTrainer, device: torch.device) -> None:
        module.trainer = trainer
        self._undo.callback(setattr, module, "trainer", None)
        lightning_internals.set_device(module, device)
        replacements: dict[str, Any] = {
            "log": trainer.log,
            "all_gather": trainer.all_gather,
            "optimizers": trainer.module_optimizers,
        }
        for name, replacement in replacements.items():
            if not overrides(module, name):
                setattr(module, name, replacement)
                self._undo.callback(delattr, module, name)

    def _forget_run(self) -> None:
        self.run = None
        self.around_step = nullcontext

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
        owners = []
        if datamodule is not None:
            owners.append(datamodule)
        if stage == "fit" or not overrides(datamodule, f"{stage}_dataloader"):
            owners.append(self.module)
        for owner in owners:
            owner.setup(stage=stage)
            self._undo.callback(owner.teardown, stage=stage)

        if stage == "fit":
            self.call("configure_model")
            self.in_eval_mode = []
            if self.module.training:
                self.in_eval_mode = [part for part in self.module.modules() if not part.training]
        return datamodule

    # Hooks and steps

    def call(self, hook: str, *arguments: Any) -> Any:
        """Call a hook of the module, if it has that hook, with as many of the arguments as it takes."""
        method = getattr(self.module, hook, None)
        if not method:
            return None
        kinds = [parameter.kind for parameter in inspect.signature(method).parameters.values()]
        if inspect.Parameter.VAR_POSITIONAL in kinds:
            return method(*arguments)
        count = len(kinds) - kinds.count(inspect.Parameter.VAR_KEYWORD)
        return method(*arguments[:count])

    def step(self, split: str, batch: Any) -> tuple[Any, dict[str, Any]]:
        """Call that split's step on a micro-batch. Return its result, and the values that it logged."""
        indices = [self.batch_number]  # Lightning's batch_idx and dataloader_idx
        if self.set_number is not None and split != "train":
            indices.append(self.set_number)

        outputs: dict[str, Any] = {}
        self._step_outputs = outputs
        try:
            with self.around_step() as samples:
                self._step_samples = samples
                batch = self._apply_transfer_hooks(batch)
                # Training's batch hooks are called once for a whole step, and so not here.
                if split != "train":
                    self.call(f"on_{WORDS[split]}_batch_start", batch, *indices)
                result = self.call(STEPS[split], batch, *indices)
                if split != "train":
                    self.call(f"on_{WORDS[split]}_batch_end", result, batch, *indices)
        finally:
            self._step_outputs = None
        return result, outputs

    def _apply_transfer_hooks(self, batch: Any) -> Any:
        """Pass a micro-batch through each transfer hook: the DataModule's if it has one, or else the module's."""
        for hook in TRANSFER_HOOKS:
            if overrides(self.datamodule, hook):
                method = getattr(self.datamodule, hook)
            elif overrides(self.module, hook):
                method = getattr(self.module, hook)
            else:
                continue
            if hook == "transfer_batch_to_device":
                batch = method(batch, self.module.device, self.set_number or 0)
            else:
                batch = method(batch, self.set_number or 0)
        return batch

    def loss_and_metrics(self, split: str, batch: Any) -> dict[str, Any]:
        """Call that split's step, and return its loss and logged values as a task's `forward` does.

        Training takes the loss that the step returns. Validation prefers one that the step logs.
        """
        result, outputs = self.step(split, batch)
        returned_loss = result.get("loss") if isinstance(result, Mapping) else result
        if split == "train":
            if returned_loss is None:
                raise InputError("training_step returned no loss. To pass over a batch, return a loss times zero.")
            outputs.pop("loss", None)
            outputs.pop(PER + "loss", None)
            loss = returned_loss
        elif "loss" in outputs:
            loss = torch.as_tensor(outputs["loss"])
        elif isinstance(returned_loss, Tensor) and returned_loss.numel() == 1:
            loss = returned_loss
        else:
            loss = torch.as_tensor(math.nan)
        return outputs | {"loss": loss}

    # Logging

    @property
    def is_in_step(self) -> bool:
        """Whether one of the module's steps is under way."""
        return self._step_outputs is not None

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        *_: Any,
        batch_size: int | None = None,
        **__: Any,
    ) -> None:
        """Take a value that the module logs. The arguments are those of `LightningModule.log`.

        Every value is a mean over all processes' samples, so the options for syncing have nothing left to do.
        """
        key = self._key_for(name)
        is_training = self.split == "train"
        if is_torchmetric(value):
            by_step = is_training and self.is_in_step and on_step is not False
            self._note_torchmetric(name, key, value, by_step=by_step, by_epoch=on_epoch or not by_step)
            if not by_step:
                return
            value = lightning_internals.batch_value(value)
            if value is None:
                return
        value = _as_scalar(value)

        if self._step_outputs is None:
            self.logged[f"{self.split}/{key}"] = value
            return
        if getattr(reduce_fx, "__name__", reduce_fx) not in ("mean", "avg", "default"):
            warn_once(f"{name} is not logged, since only means are. Use a torchmetric such as SumMetric.")
            return
        if batch_size and self._step_samples and not is_training:
            # The value is a mean over something else than the samples.
            items_per_sample = batch_size / self._step_samples
            self._step_outputs[PER + key] = items_per_sample
            value = value * items_per_sample
        self._step_outputs[key] = value

    def _key_for(self, name: str) -> str:
        """Return the key for a logged name within the current split. Two names never share one, as val_acc and acc."""
        key = without_split(self.split, name)
        first_name = self._first_names.setdefault((self.split, key), name)
        if first_name == name:
            return key
        key = name if key != name else f"{name}_2"
        warn_once(f"{first_name} and {name} would have one name here, so the second is logged as {self.split}/{key}.")
        return key

    def _note_torchmetric(self, name: str, key: str, metric: Any, by_step: bool, by_epoch: bool) -> None:
        """Note a logged torchmetric, so that the epoch's end resets it and, with `by_epoch`, first logs its result."""
        path = next((path for path, part in self.module.named_modules() if part is metric), None)
        if path is None:
            raise InputError(f"The logged metric {name} is no attribute of the module. Make it one.")
        if self.is_in_step and self.set_number is not None:
            key = f"{self.set_number}/{key}"
        if by_step:
            key += "_epoch"
        self.logged_metrics.setdefault(self.split, {})[key] = (path, by_epoch)

    def metrics(self) -> dict[str, float]:
        """Return the latest value of each metric, under Lockstep's names."""
        latest: dict[str, Any] = {}
        if self.run:
            latest.update(self.run.metrics)
        latest.update(self.measured)
        latest.update(self.logged)
        return {name: float(value) for name, value in latest.items()}

    # Checkpoints

    def extras(self, counters: dict[str, Any]) -> dict[str, Any]:
        """Return the `counters`, with the entries that the module's `on_save_checkpoint` adds to them."""
        if not overrides(self.module, "on_save_checkpoint"):
            return counters
        weights = self.module.state_dict()
        checkpoint = counters | {"state_dict": dict(weights)}
        self.call("on_save_checkpoint", checkpoint)
        weights_after_hook = checkpoint.pop("state_dict", {})
        if weights_after_hook.keys() != weights.keys():
            warn_once("on_save_checkpoint changes the state_dict, which has no effect: all weights are saved.")
        return checkpoint

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call the module's `on_load_checkpoint`, and load the DataModule's state.

        Entries that the checkpoint could not hold come from the module as it was built.
        """
        self.saved = dict(state["checkpoint"])
        if overrides(self.module, "on_load_checkpoint"):
            checkpoint: dict[str, Any] = {}
            if state["left_out"]:
                checkpoint.update(self.extras(dict(self.saved)))
            checkpoint.update(self.saved)
            checkpoint["state_dict"] = self.module.state_dict()
            self.call("on_load_checkpoint", checkpoint)
        if self.datamodule is not None and state["datamodule"]:
            self.datamodule.load_state_dict(state["datamodule"])


def _as_scalar(value: Any) -> Tensor | float:
    if isinstance(value, Tensor):
        return value.detach().float().reshape(())
    return float(value)
