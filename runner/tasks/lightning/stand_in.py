"""The objects that a LightningModule finds as its `trainer` and its `logger`.

The module is shown one process, since that is the reference: its batch is the global batch.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from runner.config.schema import Config
from runner.data.nested import map_leaves
from runner.runtime import console, environment
from runner.runtime.errors import InputError
from runner.tasks.lightning.names import spellings

_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed", "fp8": "bf16-mixed"}  # Lightning's names for them


@functools.cache
def warn_once(message: str) -> None:
    """Print a warning only the first time, for a cause that comes back in every step."""
    console.warn(message)


class HostView(Protocol):
    """The members of `Host` that the stand-ins use. They are described there."""

    module: Any
    datamodule: Any
    config: Config
    run: Any
    split: str
    batch_number: int
    is_batch_cut: bool
    loaders: dict[str, Any]
    scheduler_configs: list[Any]
    saved: dict[str, Any]

    @property
    def is_in_step(self) -> bool: ...

    @property
    def log(self) -> Callable[..., None]: ...

    def metrics(self) -> dict[str, float]: ...


class _StandIn:
    """Holds the host weakly, so that a copy of the module, or a search of a dataset, does not reach the run."""

    __slots__ = ("_host_reference",)

    def __init__(self, host: HostView) -> None:
        self._host_reference = weakref.ref(host)

    @property
    def _host(self) -> HostView:
        return self._host_reference()  # type: ignore[return-value]

    @property
    def _built_run(self) -> Any:
        """The run, or None until it is wholly built. In `configure_optimizers` the host has only its counters."""
        run = self._host.run
        return run if hasattr(run, "stop") else None

    @property
    def _folder(self) -> str:
        if self._host.run:
            return str(self._host.run.run_dir)
        return str(Path.cwd())


class StandInTrainer(_StandIn):
    """Lightning's `Trainer`, as far as modules commonly read it. Its properties mean what they do there."""

    __slots__ = ()

    world_size = 1
    num_devices = 1
    num_nodes = 1
    accumulate_grad_batches = 1
    sanity_checking = False
    fast_dev_run = False
    barebones = False
    progress_bar_callback = None
    checkpoint_callback = None
    callbacks = ()

    def __getattr__(self, name: str) -> Any:
        known = [key for key, member in vars(StandInTrainer).items() if isinstance(member, property)]
        raise AttributeError(f"Lockstep's stand-in for Lightning's Trainer has no {name}. It has {', '.join(known)}.")

    def _require_run(self, name: str) -> Any:
        """Return the host's run, or raise if the property `name` is read before there is one."""
        if not self._host.run:
            raise InputError(f"trainer.{name} is known only once training is set up. Read it in configure_optimizers.")
        return self._host.run

    # Progress

    @property
    def current_epoch(self) -> Any:
        if self._host.run:
            return self._host.run.epoch
        return self._host.saved.get("epoch", 0)

    @property
    def global_step(self) -> Any:
        if self._host.run:
            return self._host.run.step
        return self._host.saved.get("global_step", 0)

    @property
    def max_epochs(self) -> float:
        return self._host.config.train.epochs or -1

    @property
    def max_steps(self) -> int:
        return self._host.config.train.steps or -1

    @property
    def estimated_stepping_batches(self) -> float:
        return self._require_run("estimated_stepping_batches").total_steps or float("inf")

    @property
    def num_training_batches(self) -> float:
        return self._require_run("num_training_batches").steps_per_epoch or float("inf")

    @property
    def is_last_batch(self) -> bool:
        steps_per_epoch: int | None = self._require_run("is_last_batch").steps_per_epoch
        return self._host.batch_number + 1 == steps_per_epoch

    @property
    def should_stop(self) -> bool:
        return False

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        if not value:
            return
        if self._built_run is None:
            raise InputError("trainer.should_stop was set before training began. Set it in a step or a later hook.")
        self._built_run.stop()

    # Settings

    @property
    def log_every_n_steps(self) -> int | None:
        return self._host.config.log.every_steps

    @property
    def gradient_clip_val(self) -> float | None:
        return self._host.config.train.clip_grad_norm

    @property
    def precision(self) -> str:
        return _PRECISIONS.get(self._host.config.train.precision, "32-true")

    # The split that is under way

    @property
    def training(self) -> bool:
        return self._host.split == "train"

    @property
    def validating(self) -> bool:
        return self._host.split == "val"

    @property
    def testing(self) -> bool:
        return self._host.split == "test"

    @property
    def evaluating(self) -> bool:
        return self._host.split in ("val", "test")

    @property
    def predicting(self) -> bool:
        return self._host.split == "predict"

    # This process

    @property
    def global_rank(self) -> int:
        return environment.rank()

    @property
    def local_rank(self) -> int:
        return environment.local_rank()

    @property
    def is_global_zero(self) -> bool:
        return environment.rank() == 0

    # The module, and what it is trained with

    @property
    def lightning_module(self) -> Any:
        return self._host.module

    @property
    def model(self) -> Any:
        return self._host.module

    @property
    def datamodule(self) -> Any:
        return self._host.datamodule

    @property
    def train_dataloader(self) -> Any:
        return self._host.loaders.get("train")

    @property
    def val_dataloaders(self) -> Any:
        return self._host.loaders.get("val")

    @property
    def optimizers(self) -> list[Any]:
        self._require_run("optimizers")
        if self._built_run is None:  # as in Lightning, there are none until `configure_optimizers` has returned
            return []
        return list(self._built_run.optimizers.values())

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        return self._host.scheduler_configs

    # Logging

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        return _CallbackMetrics(self._host.metrics())

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        return _CallbackMetrics(self._host.metrics())

    @property
    def logger(self) -> "StandInLogger":
        return StandInLogger(self._host)

    @property
    def loggers(self) -> list["StandInLogger"]:
        return [self.logger]

    @property
    def log_dir(self) -> str:
        return self._folder

    @property
    def default_root_dir(self) -> str:
        return self._folder

    # Methods that the host puts in place of the module's

    def log(self, *arguments: Any, **options: Any) -> None:
        """Replace the module's `log`."""
        self._host.log(*arguments, **options)

    def module_optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """Replace the module's `optimizers`: return the only optimizer, or a list of them."""
        optimizers = self.optimizers
        return optimizers[0] if len(optimizers) == 1 else optimizers

    def all_gather(self, data: Any, *_: Any, **__: Any) -> Any:
        """Replace the module's `all_gather`. An epoch's lists and metrics have all processes' samples already."""
        if self._host.is_in_step and self._host.split == "train" and self._host.is_batch_cut:
            raise InputError(
                "self.all_gather in training_step would give only that micro-batch. Set data.micro_batch_size to the "
                "batch's size, or write a runner.Task with global_loss."
            )
        return map_leaves(lambda tensor: tensor.unsqueeze(0), data)


class StandInLogger(_StandIn):
    """A Lightning logger, and also the TensorBoard writer that is its `experiment`."""

    __slots__ = ()

    name = "lockstep"
    version = 0

    @property
    def experiment(self) -> "StandInLogger":
        return self

    @property
    def log_dir(self) -> str:
        return self._folder

    @property
    def save_dir(self) -> str:
        return self._folder

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            self._host.log(name, value)

    def add_scalar(self, tag: str, scalar_value: Any, *_: Any, **__: Any) -> None:
        self._host.log(tag, scalar_value)

    def add_text(self, tag: str, text_string: str, *_: Any, **__: Any) -> None:
        if self._built_run is not None:
            self._built_run.log_text(tag, text_string)

    def add_image(self, tag: str, img_tensor: Any, *_: Any, **__: Any) -> None:
        if self._built_run is not None:
            self._built_run.log_image(tag, img_tensor)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)

        def do_nothing(*_: Any, **__: Any) -> None:
            warn_once(
                f"The logger's {name} does nothing here. There are log_metrics, add_scalar, add_text and add_image."
            )

        return do_nothing


class _CallbackMetrics(dict[str, Tensor]):
    """The latest metrics. It lists `val/loss` as `val_loss`, and finds each under any name that Lightning may use."""

    def __init__(self, latest: Mapping[str, float]) -> None:
        super().__init__({name.replace("/", "_", 1): torch.tensor(value) for name, value in latest.items()})
        self._latest = latest

    def __missing__(self, name: str) -> Any:
        value = self.get(name)
        if value is None:
            raise KeyError(name)
        return value

    def __contains__(self, name: object) -> bool:
        return self.get(str(name)) is not None

    def get(self, name: str, default: Any = None) -> Any:
        for spelling in spellings(name):
            if spelling in self._latest:
                return torch.tensor(self._latest[spelling])
        return default
