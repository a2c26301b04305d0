"""What a LightningModule finds as its `trainer` and its `logger`.

The module is shown one process, since that is the reference: its batch is the global batch.
"""

import functools
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from runner.data.nested import map_leaves
from runner.runtime import console, environment
from runner.runtime.errors import InputError
from runner.tasks.lightning.names import spellings

if TYPE_CHECKING:
    from runner.tasks.lightning.host import Host


class _Part:
    """It holds its host weakly, so that a copy of the module, or a search of a dataset, does not reach the run."""

    __slots__ = ("_reference",)

    def __init__(self, host: "Host") -> None:
        self._reference = weakref.ref(host)

    @property
    def _host(self) -> Any:
        return self._reference()


class Trainer(_Part):
    """Lightning's `Trainer`, as far as modules commonly read it."""

    __slots__ = ()
    world_size = num_devices = num_nodes = accumulate_grad_batches = 1
    sanity_checking = fast_dev_run = barebones = False
    progress_bar_callback = checkpoint_callback = None
    callbacks = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in _FACTS:
            raise AttributeError(
                f"Lockstep's stand-in for Lightning's Trainer has no {name}. It has {', '.join(_FACTS)}."
            )
        if name in _OF_TRAINING and not self._host.run:
            raise InputError(f"trainer.{name} is known only once training is set up. Read it in configure_optimizers.")
        return _FACTS[name](self._host)

    @property
    def should_stop(self) -> bool:
        return False

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        if value:
            self._host.run.stop()

    def log(self, *arguments: Any, **options: Any) -> None:
        """In the place of the module's own `log`."""
        self._host.log(*arguments, **options)

    def own_optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """In the place of the module's `optimizers`."""
        first, *others = self.optimizers
        return [first, *others] if others else first

    def all_gather(self, data: Any, *_: Any, **__: Any) -> Any:
        """In the place of the module's own. An epoch's lists and metrics have all processes' samples already."""
        if self._host.is_in_step:
            warn_once(
                "self.all_gather in a step gives only that micro-batch. For a loss over the whole batch, write a "
                "runner.Task with global_loss."
            )
        return map_leaves(lambda each: each.unsqueeze(0), data)


class Logger(_Part):
    """A logger, and the TensorBoard writer that is its `experiment`."""

    __slots__ = ()
    name, version = "lockstep", 0

    @property
    def experiment(self) -> "Logger":
        return self

    @property
    def log_dir(self) -> str:
        return _folder(self._host)

    save_dir = log_dir

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            self._host.log(name, value)

    def add_scalar(self, tag: str, scalar_value: Any, *_: Any, **__: Any) -> None:
        self._host.log(tag, scalar_value)

    def add_text(self, tag: str, text_string: str, *_: Any, **__: Any) -> None:
        if self._host.run:
            self._host.run.log_text(tag, text_string)

    def add_image(self, tag: str, img_tensor: Any, *_: Any, **__: Any) -> None:
        if self._host.run:
            self._host.run.log_image(tag, img_tensor)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *_, **__: warn_once(
            f"The logger's {name} does nothing here. There are log_metrics, add_scalar, add_text and add_image."
        )


class _Metrics(dict[str, torch.Tensor]):
    """It lists `val/loss` as `val_loss`, and finds a metric under any name that it may have been logged with."""

    def __init__(self, latest: Mapping[str, float]) -> None:
        super().__init__({name.replace("/", "_", 1): torch.tensor(value) for name, value in latest.items()})
        self._latest = latest

    def __missing__(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise KeyError(name)
        return value

    def __contains__(self, name: object) -> bool:
        return self.get(str(name)) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return next((torch.tensor(self._latest[each]) for each in spellings(name) if each in self._latest), default)


@functools.cache
def warn_once(message: str) -> None:
    """For what happens in every step."""
    console.warn(message)


def _folder(host: "Host") -> str:
    return str(host.run.run_dir if host.run else Path.cwd())


_OF_TRAINING = ("estimated_stepping_batches", "num_training_batches", "is_last_batch", "optimizers")
_FACTS: dict[str, Any] = {
    "current_epoch": lambda host: host.run.epoch if host.run else host.saved.get("epoch", 0),
    "global_step": lambda host: host.run.step if host.run else host.saved.get("global_step", 0),
    "max_epochs": lambda host: host.config.train.epochs or -1,
    "max_steps": lambda host: host.config.train.steps or -1,
    "estimated_stepping_batches": lambda host: host.run.total_steps or float("inf"),
    "num_training_batches": lambda host: host.run.steps_per_epoch or float("inf"),
    "is_last_batch": lambda host: host.batch_number + 1 == host.run.steps_per_epoch,
    "log_every_n_steps": lambda host: host.config.log.every_steps,
    "gradient_clip_val": lambda host: host.config.train.clip_grad_norm,
    "precision": lambda host: {"bf16": "bf16-mixed", "fp16": "16-mixed"}.get(host.config.train.precision, "32-true"),
    "training": lambda host: host.split == "train",
    "validating": lambda host: host.split == "val",
    "testing": lambda host: host.split == "test",
    "evaluating": lambda host: host.split in ("val", "test"),
    "predicting": lambda host: host.split == "predict",
    "global_rank": lambda _: environment.rank(),
    "local_rank": lambda _: environment.local_rank(),
    "is_global_zero": lambda _: not environment.rank(),
    "lightning_module": lambda host: host.module,
    "model": lambda host: host.module,
    "datamodule": lambda host: host.datamodule,
    "train_dataloader": lambda host: host.loaders.get("train"),
    "val_dataloaders": lambda host: host.loaders.get("val"),
    "optimizers": lambda host: list(host.run.optimizers.values()),
    "lr_scheduler_configs": lambda host: host.scheduler_configs,
    "callback_metrics": lambda host: _Metrics(host.metrics()),
    "logged_metrics": lambda host: _Metrics(host.metrics()),
    "logger": Logger,
    "loggers": lambda host: [Logger(host)],
    "log_dir": _folder,
    "default_root_dir": _folder,
}
