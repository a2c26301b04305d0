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
from runner.tasks.lightning.names import STEPS, TRANSFERS, WORDS, is_from_lightning, overrides, within
from runner.tasks.lightning.stand_in import Trainer, warn_once
from runner.tasks.outputs import PER
from runner.tasks.task import is_torchmetric

KEPT_AS = "lightning"  # in checkpoints


class Host:
    """Stands where Lightning's Trainer would. The run tells it where it is, by setting its attributes."""

    def __init__(self, module: Any, datamodule: Any) -> None:
        self.module, self.datamodule = module, datamodule
        self.config = Config()
        self.run: Any = None  # while it is trained
        self.split, self.batch_number = "train", 0
        self.set_number: int | None = None  # if there are several
        self.in_eval_mode: list[Any] = []  # the module's parts that came so, unless it all did
        self.loaders: dict[str, Any] = {}
        self.scheduler_configs: list[Any] = []
        self.saved: dict[str, Any] = {}  # what `load_state_dict` was given
        self.around_step: Callable[[], AbstractContextManager[float | None]] = nullcontext  # gives its samples
        self.logged: dict[str, Any] = {}  # outside the steps, until the run takes it
        self.measured: dict[str, float] = {}  # values that the run has yet to log
        self.logged_metrics: dict[str, dict[str, tuple[str, bool]]] = {}  # by split and name: path, and whether to log
        self._outputs: dict[str, Any] | None = None  # of the step that is under way
        self._names: dict[tuple[str, str], str] = {}  # as they were logged, by their split and key
        self._samples: float | None = None
        self._undo = ExitStack()

    def attach(self, config: Config, device: torch.device) -> None:
        """Become the trainer of the module, of those within it, and of the DataModule."""
        self.close()
        self.config, trainer = config, Trainer(self)
        self.scheduler_configs, self.logged, self.logged_metrics = [], {}, {}
        self._undo.callback(vars(self).update, run=None, around_step=nullcontext)
        if self.datamodule is not None:
            self.datamodule.trainer = trainer
            self._undo.callback(setattr, self.datamodule, "trainer", None)
        own: dict[str, Any] = {
            "log": trainer.log,
            "all_gather": trainer.all_gather,
            "optimizers": trainer.own_optimizers,
        }
        for each in self.module.modules():
            if is_from_lightning(each, "LightningModule"):
                each.trainer = trainer
                self._undo.callback(setattr, each, "trainer", None)
                lightning_internals.set_device(each, device)
                for name in own.keys() - {name for name in own if overrides(each, name)}:
                    setattr(each, name, own[name])
                    self._undo.callback(delattr, each, name)

    def close(self) -> None:
        self._undo.close()

    def prepare_data(self) -> None:
        for owner in (self.datamodule, self.module):
            if owner is not None:
                owner.prepare_data()

    def set_up(self, stage: str, apart: bool = False) -> Any:
        """Returns the DataModule for Lightning's `stage`. With `apart`, a copy is set up in its place."""
        datamodule = copy.copy(self.datamodule) if apart else self.datamodule
        is_modules = stage == "fit" or not overrides(datamodule, f"{stage}_dataloader")
        for owner in (datamodule, self.module if is_modules else None):
            if owner is not None:
                owner.setup(stage=stage)
                self._undo.callback(owner.teardown, stage=stage)
        if stage == "fit":
            self.call("configure_model")
            self.in_eval_mode = [each for each in self.module.modules() if self.module.training and not each.training]
        return datamodule

    def call(self, hook: str, *arguments: Any) -> Any:
        """Call a hook of the module with as many of the arguments as it takes."""
        if not (method := getattr(self.module, hook, None)):
            return None
        parameters = inspect.signature(method).parameters.values()
        takes_all = any(each.kind is each.VAR_POSITIONAL for each in parameters)
        return method(
            *arguments[: None if takes_all else sum(each.kind is not each.VAR_KEYWORD for each in parameters)]
        )

    # Steps

    def step(self, split: str, batch: Any) -> tuple[Any, dict[str, Any]]:
        """What that split's step returns for a micro-batch, and what it logs."""
        place = [self.batch_number, *[self.set_number] * (self.set_number is not None and split != "train")]
        self._outputs = outputs = dict[str, Any]()
        try:
            with self.around_step() as self._samples:
                batch = self._transferred(batch)
                if split != "train":
                    self.call(f"on_{WORDS[split]}_batch_start", batch, *place)
                result = self.call(STEPS[split], batch, *place)
                if split != "train":
                    self.call(f"on_{WORDS[split]}_batch_end", result, batch, *place)
        finally:
            self._outputs = None
        return result, outputs

    def _transferred(self, batch: Any) -> Any:
        for hook in TRANSFERS:
            for owner in [each for each in (self.datamodule, self.module) if overrides(each, hook)][:1]:
                device = [self.module.device] * (hook == "transfer_batch_to_device")
                batch = getattr(owner, hook)(batch, *device, self.set_number or 0)
        return batch

    def loss_and_metrics(self, split: str, batch: Any) -> dict[str, Any]:
        """As a task's `forward` returns them. In validation, a logged loss comes before a returned one."""
        result, outputs = self.step(split, batch)
        loss = result.get("loss") if isinstance(result, Mapping) else result
        if split == "train":
            if loss is None:
                raise InputError("training_step returned no loss. To pass over a batch, return a loss times zero.")
            return {key: each for key, each in outputs.items() if key.removeprefix(PER) != "loss"} | {"loss": loss}
        if "loss" not in outputs:
            outputs["loss"] = loss if isinstance(loss, Tensor) and loss.numel() == 1 else math.nan
        return outputs | {"loss": torch.as_tensor(outputs["loss"])}

    # Logging

    @property
    def is_in_step(self) -> bool:
        return self._outputs is not None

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
        """Every value is a mean over all processes' samples, so the options for syncing have nothing left to do."""
        key, is_training = within(self.split, name), self.split == "train"
        if (first := self._names.setdefault((self.split, key), name)) != name:  # such as val_acc and acc
            key = name if key != name else f"{name}_2"
            warn_once(f"{first} and {name} would have one name here, so the second is logged as {self.split}/{key}.")
        if is_torchmetric(value):
            by_step = is_training and self.is_in_step and on_step is not False
            by_epoch = on_epoch or not by_step
            path = next((path for path, each in self.module.named_modules() if each is value), None)
            if path is None:
                raise InputError(f"The logged metric {name} is no attribute of the module. Make it one.")
            of_set = f"{self.set_number}/" if self.is_in_step and self.set_number is not None else ""
            self.logged_metrics.setdefault(self.split, {})[of_set + key + "_epoch" * by_step] = path, by_epoch
            if not by_step or (value := lightning_internals.batch_value(value)) is None:
                return
        value = value.detach().float().reshape(()) if isinstance(value, Tensor) else float(value)
        if self._outputs is None:
            self.logged[f"{self.split}/{key}"] = value
            return
        if getattr(reduce_fx, "__name__", reduce_fx) not in ("mean", "avg", "default"):
            warn_once(f"{name} is logged as a mean, and not by its reduce_fx. Use a torchmetric such as SumMetric.")
        if batch_size and self._samples and not is_training:  # it is a mean over something else than the samples
            self._outputs[PER + key] = batch_size / self._samples
            value = value * self._outputs[PER + key]
        self._outputs[key] = value

    def metrics(self) -> dict[str, float]:
        """The latest value of each, under Lockstep's names."""
        latest = {**(self.run.metrics if self.run else {}), **self.measured, **self.logged}
        return {name: float(value) for name, value in latest.items()}

    # Checkpoints

    def extras(self, counters: dict[str, Any]) -> dict[str, Any]:
        """The `counters`, with what `on_save_checkpoint` adds to them."""
        if not overrides(self.module, "on_save_checkpoint"):
            return counters
        weights = self.module.state_dict()
        self.call("on_save_checkpoint", checkpoint := counters | {"state_dict": dict(weights)})
        if checkpoint.pop("state_dict", {}).keys() != weights.keys():
            warn_once("on_save_checkpoint changes the state_dict, which has no effect: all weights are saved.")
        return checkpoint

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Entries that a checkpoint could not hold come from the module as it is now."""
        self.saved = dict(state["checkpoint"])
        if overrides(self.module, "on_load_checkpoint"):
            rebuilt = self.extras(dict(self.saved)) if state["left_out"] else {}
            self.call("on_load_checkpoint", rebuilt | self.saved | {"state_dict": self.module.state_dict()})
        if self.datamodule is not None and state["datamodule"]:
            self.datamodule.load_state_dict(state["datamodule"])
