"""Where a run is, as the objects that a LightningModule talks to must know it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.config.schema import Config
from runner.runtime.errors import InputError


class FormerLayout(NamedTuple):
    """How many of a loader's batches made one step under the user's own Trainer."""

    devices: int = 1
    nodes: int = 1
    accumulation: int = 1

    @property
    def processes(self) -> int:
        return self.devices * self.nodes

    @property
    def batches(self) -> int:
        return self.processes * self.accumulation


class Link:
    """What a Lightning strategy asks of the run. This class answers before there is one."""

    writes_files = False  # whether the files that callbacks ask for are written. A replay or a trial writes none

    def gather(self, value: Any) -> list[Any]:
        """Return every process's value. Collective."""
        return [value]

    def backward(self, loss: Tensor, *arguments: Any, **options: Any) -> None:
        """Make the backward pass that `manual_backward` asks for."""
        raise InputError("manual_backward was called outside training_step. Call it there.")

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], **options: Any) -> Any:
        """Step an optimizer, with the hooks that come before that."""
        raise InputError("An optimizer was stepped before training began. Step it in training_step.")

    def weights(self, module: nn.Module) -> dict[str, Any]:
        """Return the module's whole `state_dict`. Collective if it is sharded."""
        return module.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return an optimizer's `state_dict`, or an empty dict if that is sharded."""
        return optimizer.state_dict()


@dataclass
class Situation:
    """Set-up and the run write it. The shown Trainer, the host and the logs read it."""

    config: Config = field(default_factory=Config)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    former: FormerLayout = field(default_factory=FormerLayout)
    link: Link = field(default_factory=Link)

    # What set-up has found.
    loaders: dict[str, Any] = field(default_factory=dict)  # by split, as Lightning would show them
    made_loaders: dict[str, bool] = field(default_factory=dict)  # the splits that hooks gave: whether by the epoch
    total_steps: int | None = None  # as estimated at the run's start
    steps_per_epoch: Callable[[], int | None] | None = None  # None until the data is set up
    saved: dict[str, Any] = field(default_factory=dict)  # the Lightning checkpoint that has been loaded

    # How far it has come.
    progress: Any = None  # has `step`, `epoch` and `step_in_epoch`, once training is set up
    run: Any = None  # the `Run`, once training has begun
    shown_epoch: int | None = None  # where Lightning's count is not the run's
    epoch_reads: int = 0  # how often the module has asked for it
    optimizer_steps: int | None = None  # under manual optimization, where Lightning counts those
    shows_former_layout: bool = False

    # What is under way.
    split: str = "train"
    set_number: int | None = None  # None if the split has only one set
    batch_number: int = 0  # Lightning's batch_idx
    is_in_batch: bool = False  # from the hooks before a training step to those after it
    is_in_step: bool = False  # one of the module's, such as training_step
    step_samples: float | None = None  # of that step's micro-batch, or None if the step does not count
    is_batch_cut: bool = False  # whether a training step is given only a part of its batch

    @property
    def epoch(self) -> int:
        """Lightning's `current_epoch`."""
        if self.shown_epoch is not None:
            return self.shown_epoch
        return int(self.progress.epoch if self.progress else self.saved.get("epoch", 0))

    @property
    def global_step(self) -> int:
        """Lightning's count of that name."""
        if self.optimizer_steps is not None:
            return self.optimizer_steps
        return int(self.progress.step if self.progress else self.saved.get("global_step", 0))

    @property
    def batches_per_epoch(self) -> int | None:
        """Lightning's `num_training_batches`, or None if that is not known."""
        steps = self.steps_per_epoch() if self.steps_per_epoch else None
        if not steps or self.former.accumulation == 1:
            return steps
        loader: Any = self.loaders.get("train")
        most = steps * self.former.accumulation
        return min(most, len(loader)) if hasattr(loader, "__len__") else most

    @property
    def folder(self) -> str:
        """The run folder."""
        return self.config.run_dir or str(Path.cwd())
