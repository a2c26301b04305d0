"""The task around a LightningModule."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from runner.config.values import as_list
from runner.runtime.errors import InputError
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.names import STEPS, hooks_not_called, is_from_lightning, overrides
from runner.tasks.task import Task


class Lightning(Task):
    """A LightningModule as it is. The data, optimizers and schedules that the config leaves out are the module's.

    Args:
        module: From `lightning` or `pytorch_lightning`. It becomes the task's `model`.
        datamodule: A LightningDataModule. Default: the module's own loaders.
        ignore_hooks: The module's hooks that Lockstep does not call, and that the result does not depend on.
    """

    def __init__(self, module: nn.Module, datamodule: Any = None, ignore_hooks: Sequence[str] = ()) -> None:
        super().__init__()
        if not is_from_lightning(module, "LightningModule"):
            raise InputError(f"Lightning's module is a {type(module).__name__}. Give a LightningModule.")
        if datamodule is not None and not is_from_lightning(datamodule, "LightningDataModule"):
            raise InputError(
                f"The datamodule is a {type(datamodule).__name__}. Give a LightningDataModule, or set data.train."
            )
        if not module.automatic_optimization:
            raise InputError(
                f"{type(module).__name__} uses manual optimization, which cannot be split among micro-batches. "
                "Write a runner.Task whose update(step) calls step.minimize for each optimizer."
            )
        self.model = module
        self._ignored_hooks = as_list(ignore_hooks)
        self.host = Host(module, datamodule)

    def refuse_hooks_not_called(self) -> None:
        """Raise if the module or its DataModule has a hook that training would do without."""
        for owner in (self.model, self.host.datamodule):
            hooks = [hook for hook in hooks_not_called(owner) if hook not in self._ignored_hooks]
            if hooks:
                raise InputError(
                    f"Lockstep does not call {type(owner).__name__}.{', '.join(hooks)}. Use the config or a callback "
                    f"in its place, and give runner.tasks.Lightning ignore_hooks={[*self._ignored_hooks, *hooks]}."
                )

    def forward(self, batch: Any) -> dict[str, Any]:
        """Return the loss of `batch` from the module's step, and the values that the step logs."""
        if self.training:
            split = "train"
        elif self.host.split == "test":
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
