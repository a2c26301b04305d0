"""The task around a LightningModule."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from runner.config.values import as_list
from runner.runtime.errors import InputError
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.names import STEPS, hooks_not_called, is_from_lightning, overrides
from runner.tasks.task import Task


class Lightning(Task):
    """A LightningModule as it is. What the config leaves out comes from the module and from its Trainer.

    Args:
        module: From `lightning` or `pytorch_lightning`. It becomes the task's `model`.
        datamodule: A LightningDataModule. Default: the module's own loaders.
        trainer: The Trainer that trained the module until now. It is read, and never run.
        ignore_hooks: Hooks of the module or of callbacks that the result does not depend on. They are not called.
    """

    def __init__(
        self, module: nn.Module, datamodule: Any = None, trainer: Any = None, ignore_hooks: Sequence[str] = ()
    ) -> None:
        super().__init__()
        if not is_from_lightning(module, "LightningModule"):
            raise InputError(f"Lightning's module is a {type(module).__name__}. Give a LightningModule.")
        if datamodule is not None and not is_from_lightning(datamodule, "LightningDataModule"):
            raise InputError(
                f"The datamodule is a {type(datamodule).__name__}. Give a LightningDataModule, or set data.train."
            )
        if trainer is not None and not is_from_lightning(trainer, "Trainer"):
            raise InputError(
                f"Lightning's trainer is a {type(trainer).__name__}. Give a lightning.Trainer. Hooks to leave out go "
                "in ignore_hooks=[...]."
            )
        self.model = module
        self.host = Host(module, datamodule, trainer, as_list(ignore_hooks))
        if "dataloader_iter" in inspect.signature(self.host.module.training_step).parameters:
            raise InputError(
                "training_step takes dataloader_iter, and Lockstep hands it batches. Have it take a batch."
            )

    @property
    def optimizes_manually(self) -> bool:
        """Whether `forward` makes the backward passes and steps the optimizers."""
        return not self.host.module.automatic_optimization

    def refuse_hooks_not_called(self) -> None:
        """Raise if the module has a hook that training would do without."""
        ignored = self.host.ignored_hooks
        hooks = [hook for hook in hooks_not_called(self.model) if hook not in ignored]
        if hooks:
            raise InputError(
                f"Lockstep does not call {type(self.model).__name__}.{', '.join(hooks)}. Use another hook in its "
                f"place, and give runner.tasks.Lightning ignore_hooks={[*ignored, *hooks]}."
            )

    def forward(self, batch: Any) -> dict[str, Any]:
        """Return the loss of `batch` from the module's step, and the values that the step logs."""
        if self.training:
            split = "train"
        elif self.host.situation.split == "test":
            split = "test"
        else:
            split = "val"
        if not overrides(self.model, STEPS[split]):
            split = "train"
        return self.host.loss_and_metrics(split, batch)

    def predict_batch(self, batch: Any) -> Mapping[str, Any]:
        """Return the result of the module's `predict_step` for `batch`, by name."""
        result, _ = self.host.step("predict", batch)
        if isinstance(result, tuple):
            numbered = [f"prediction_{number}" for number in range(len(result))]
            names = getattr(result, "_fields", numbered)
            return dict(zip(names, result, strict=True))
        if isinstance(result, Mapping):
            return result
        return {"prediction": result}
