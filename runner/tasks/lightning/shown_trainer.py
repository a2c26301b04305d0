"""The Trainer that a LightningModule and its callbacks see. It is Lightning's own class, and never runs.

Its counters follow the run, and its strategy hands the work to the run. It shows a single process, since that is the
reference: its batch is the global batch.
"""

import importlib
import logging
import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner.runtime import environment
from runner.runtime.errors import InputError
from runner.tasks.lightning import lightning_internals
from runner.tasks.lightning.logs import Logs, StandInLogger
from runner.tasks.lightning.names import is_from_lightning, package_of
from runner.tasks.lightning.situation import FormerLayout, Situation

_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed", "fp8": "bf16-mixed"}  # Lightning's names for them
_STAGES = {"train": "train", "val": "validate", "test": "test", "predict": "predict"}
_AS_THE_USER_SET_THEM = (
    "limit_train_batches",
    "limit_val_batches",
    "limit_test_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
    "reload_dataloaders_every_n_epochs",
    "gradient_clip_val",
    "gradient_clip_algorithm",
)
_READ_ONCE = ("max_epochs", "max_steps", "accumulate_grad_batches", "val_check_batch", *_AS_THE_USER_SET_THEM[:-2])


def show_trainer(module: Any, datamodule: Any, users: Any, situation: Situation, logs: Logs) -> Any:
    """Return a Trainer of the module's package, with the run's settings and else those of the `users` own."""
    package = package_of(module)
    environments = importlib.import_module(f"{package.__name__}.plugins.environments")
    strategy = type("Strategy", (_Strategy, package.strategies.SingleDeviceStrategy), {})(situation)
    with ExitStack() as undo:
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)  # it would tell of the GPUs that it does not use
        trainer = package.Trainer(
            accelerator="cpu",
            devices=1,
            strategy=strategy,
            plugins=[environments.LightningEnvironment()],  # and not SLURM's, which checks how the job was started
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        )
    if users is not None:
        for name, value in vars(users).items():
            if name in _AS_THE_USER_SET_THEM or name not in vars(trainer):  # a library's subclass has some of its own
                setattr(trainer, name, value)
        trainer.fit_loop.min_epochs = users.min_epochs
        trainer.fit_loop.epoch_loop.min_steps = users.min_steps

    config = situation.config
    trainer.fit_loop.max_epochs = config.train.epochs or -1
    trainer.fit_loop.epoch_loop.max_steps = config.train.steps or -1
    trainer.accumulate_grad_batches = situation.former.accumulation
    trainer.log_every_n_steps = config.log.every_steps
    if config.train.clip_grad_norm:
        trainer.gradient_clip_val = config.train.clip_grad_norm
        if trainer.gradient_clip_algorithm == "value":
            trainer.gradient_clip_algorithm = None
    trainer.datamodule = datamodule
    trainer.loggers = [StandInLogger(logs, situation)]
    strategy.connect(module)

    trainer.__class__ = type("Trainer", (_Trainer, package.Trainer), {"__module__": __name__})
    trainer.follow(situation, logs)
    return trainer


class _Trainer(lightning_internals.LogsInto):
    """What differs from Lightning's `Trainer`. The properties mean what they do there."""

    def follow(self, situation: Situation, logs: Logs) -> None:
        self._situation = situation
        self.logs = logs
        self._settings = {name: getattr(self, name) for name in _READ_ONCE}

    def refuse_changed_settings(self) -> None:
        """Raise if a hook has changed a setting that the run has read."""
        for name, value in self._settings.items():
            if getattr(self, name) != value:
                raise InputError(
                    f"A hook or a callback has set trainer.{name} to {getattr(self, name)}, and Lockstep reads that "
                    "only at the start. Set it on the Trainer or in the config."
                )

    def show_optimizers(self, optimizers: list[Optimizer]) -> None:
        """Show the run's optimizers. The schedulers have been shown."""
        self.optimizers = optimizers
        self._in_use = self._optimizers_and_schedulers()

    def refuse_other_optimizers(self) -> None:
        """Raise if a hook has replaced an optimizer or a scheduler."""
        if self._optimizers_and_schedulers() != self._in_use:
            raise InputError(
                "A hook or a callback has replaced the Trainer's optimizers or schedulers, and Lockstep keeps those of "
                "the start. Change their settings in place, or start a second run with train.init_from."
            )

    def _optimizers_and_schedulers(self) -> list[Any]:
        trainer: Any = self
        may_swap = any(is_from_lightning(callback, "StochasticWeightAveraging") for callback in trainer.callbacks)
        return [*trainer.optimizers, *(each.scheduler for each in trainer.lr_scheduler_configs if not may_swap)]

    def __deepcopy__(self, memo: object) -> Any:
        return weakref.proxy(self)

    def fit(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "A hook has started the Trainer, which Lockstep never runs. Call the module itself, or use lockstep eval."
        )

    validate = fit
    test = fit
    predict = fit

    # Progress

    @property
    def current_epoch(self) -> int:
        if self._situation.progress is None:  # set-up tells by this that a loader follows the epoch
            self._situation.epoch_reads += 1
        return self._situation.epoch

    @property
    def global_step(self) -> int:
        return self._situation.global_step

    @property
    def fit_loop(self) -> Any:
        loop = vars(self)["fit_loop"]
        situation = self._situation
        steps = situation.progress.step if situation.progress else 0
        lightning_internals.set_progress(
            loop,
            epoch=situation.epoch,
            optimizer_steps=situation.global_step,
            steps=steps,
            batches=steps * situation.former.accumulation,
            batch_number=situation.batch_number,
            batches_per_epoch=situation.batches_per_epoch or math.inf,
        )
        return loop

    @property
    def state(self) -> Any:
        state = vars(self)["state"]
        split = self._situation.split
        states = package_of(self._module).trainer.states
        state.status = states.TrainerStatus.RUNNING
        state.fn = states.TrainerFn(split if split in ("test", "predict") else "fit")
        state.stage = states.RunningStage(_STAGES[split])
        return state

    @property
    def training(self) -> bool:
        return self._situation.split == "train"

    @property
    def estimated_stepping_batches(self) -> float:
        self._require_data("estimated_stepping_batches")
        return self._situation.total_steps or math.inf

    @property
    def num_training_batches(self) -> float:
        self._require_data("num_training_batches")
        return self._situation.batches_per_epoch or math.inf

    def _require_data(self, name: str) -> None:
        if self._situation.steps_per_epoch is None:
            raise InputError(f"trainer.{name} is known only once training is set up. Read it in configure_optimizers.")

    # The layout. A module may work out its rate or its schedule from that of the user's own Trainer

    @property
    def _layout(self) -> FormerLayout:
        return self._situation.former if self._situation.shows_former_layout else FormerLayout()

    @property
    def world_size(self) -> int:
        return self._layout.processes

    @property
    def num_devices(self) -> int:
        return self._layout.devices

    @property
    def num_nodes(self) -> int:
        return self._layout.nodes

    @property
    def global_rank(self) -> int:
        return environment.rank()

    @property
    def local_rank(self) -> int:
        return environment.local_rank()

    @property
    def precision(self) -> str:
        return _PRECISIONS.get(self._situation.config.train.precision, "32-true")

    # Data

    @property
    def _module(self) -> Any:
        return self.lightning_module  # type: ignore[attr-defined]

    @property
    def train_dataloader(self) -> Any:
        return self._situation.loaders.get("train")

    @property
    def val_dataloaders(self) -> Any:
        return self._situation.loaders.get("val")

    @property
    def test_dataloaders(self) -> Any:
        return self._situation.loaders.get("test")

    @property
    def predict_dataloaders(self) -> Any:
        return self._situation.loaders.get("predict")

    @property
    def enable_validation(self) -> bool:
        return self.val_dataloaders is not None

    @property
    def num_val_batches(self) -> list[float]:
        return _lengths(self.val_dataloaders)

    @property
    def num_test_batches(self) -> list[float]:
        return _lengths(self.test_dataloaders)

    # Logging

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        return self.logs.callback_metrics()  # type: ignore[no-any-return]

    logged_metrics = callback_metrics

    @property
    def log_dir(self) -> str:
        return self._situation.folder

    default_root_dir = log_dir


def _lengths(loaders: Any) -> list[float]:
    if loaders is None:
        return []
    several = loaders if isinstance(loaders, list) else [loaders]
    return [len(loader) if hasattr(loader, "__len__") else math.inf for loader in several]


class _Strategy:
    """What differs from Lightning's `SingleDeviceStrategy`. Within a step, the processes are not in step."""

    def __init__(self, situation: Situation) -> None:
        super().__init__()
        self._situation = situation

    @property
    def root_device(self) -> torch.device:
        return self._situation.device

    @property
    def is_global_zero(self) -> bool:
        return environment.rank() == 0

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self._situation.is_in_step else self._situation.link.gather(obj)[src]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = [decision] if self._situation.is_in_step else self._situation.link.gather(bool(decision))
        return min(decisions) if all else max(decisions)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Gather from one process. An epoch's lists, sums and metrics have all processes' samples already."""
        situation = self._situation
        if situation.is_in_step and situation.split == "train" and situation.is_batch_cut:
            raise InputError(
                "self.all_gather in training_step would give only that micro-batch. Set data.micro_batch_size to the "
                "batch's size, or write a runner.Task with global_loss."
            )
        return tensor.unsqueeze(0)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *arguments: Any, **options: Any) -> Tensor:
        self._situation.link.backward(closure_loss, *arguments, **options)
        return closure_loss.detach()

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **options: Any
    ) -> Any:
        return self._situation.link.step(optimizer, closure, **options)

    # Lightning's own checkpoint files

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._situation.link.weights(self.lightning_module)  # type: ignore[attr-defined]

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._situation.link.optimizer_state(optimizer)

    def save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if self._situation.link.writes_files:
            super().save_checkpoint(*arguments, **options)  # type: ignore[misc]

    def remove_checkpoint(self, *arguments: Any) -> None:
        if self._situation.link.writes_files:
            super().remove_checkpoint(*arguments)  # type: ignore[misc]
