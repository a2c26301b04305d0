"""What a LightningModule logs, and the objects through which it does that."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.runtime import console, environment
from runner.runtime.errors import InputError
from runner.tasks.lightning import lightning_internals
from runner.tasks.lightning.names import spellings, without_split
from runner.tasks.lightning.situation import Situation
from runner.tasks.outputs import PER, Term
from runner.tasks.task import is_torchmetric

UNLOGGED = "unlogged "  # begins the name of a total that only `as_in_lightning` is to have
_MEANS = ("mean", "avg", "default")
_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": torch.add,  # of a weighted sum and its weight
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


@functools.cache
def warn_once(message: str) -> None:
    """Print a warning only the first time, for a cause that comes back in every step."""
    console.warn(message)


class Reduced(NamedTuple):
    """The values of one name so far. The fields are part of the checkpoint format."""

    how: str
    value: Tensor

    def result(self) -> float:
        return float((self.value[0] / self.value[1] if self.how == "mean" else self.value).float())


def add_reduced(totals: dict[str, Reduced], name: str, how: str, value: Tensor) -> None:
    """Take one more value into the total of that name."""
    if name in totals:
        value = _REDUCTIONS[how](totals[name].value.to(value.device), value)
    totals[name] = Reduced(how, value)


def _add_value(totals: dict[str, Reduced], name: str, how: str, value: Tensor | float, weight: float = 1) -> None:
    number = torch.as_tensor(value, dtype=torch.float64)
    if how == "mean":
        number = torch.stack([number, torch.ones_like(number)]) * weight
    add_reduced(totals, name, how, number)


class Logs:
    """Takes what `LightningModule.log` hands its Trainer. Each value is over all processes' samples, unasked."""

    def __init__(self, module: nn.Module, situation: Situation) -> None:
        self._module = module
        self._situation = situation
        self.outputs: dict[str, Any] = {}  # the means that the step under way has logged
        self.logged: dict[str, Any] = {}  # outside the steps, until the run takes it
        self.measured: dict[str, float] = {}  # values that the run has yet to log
        self.step_means: list[Term] = []  # the same for all of this process's part of the latest training step
        # By the module's names, the training values that Lightning would show where the run has another mean.
        self.as_in_lightning: dict[str, float] = {}
        self.epoch_names: set[str] = set()  # those of the training values that are logged for the epoch too
        # This process's part of the other reductions, by Lockstep's names.
        self.of_step: dict[str, Reduced] = {}
        self.of_epoch: dict[str, dict[str, Reduced]] = {}  # by split
        # The torchmetrics, by split and name: each one's path in the module, and whether to log it at the epoch's end.
        self.torchmetrics: dict[str, dict[str, tuple[str, bool]]] = {}
        self._first_names: dict[str, str] = {}  # by Lockstep's name: the module's that first had it

    def log(
        self,
        hook: str,
        name: str,
        value: Any,
        on_step: bool = True,
        on_epoch: bool = False,
        reduce_fx: Any = "mean",
        batch_size: int | None = None,
        **_: Any,
    ) -> None:
        """Take a value. The arguments are those of Lightning's result collection, with a training step's defaults."""
        situation = self._situation
        key = self._key_for(name)
        is_training = situation.split == "train"
        if is_torchmetric(value):
            by_step = is_training and situation.is_in_step and on_step
            self._note_torchmetric(name, key, value, by_step=by_step, by_epoch=on_epoch or not by_step)
            value = lightning_internals.batch_value(value) if by_step else None
            if value is None:
                return
            reduce_fx = "mean"
        value = value.detach().float().reshape(()) if isinstance(value, Tensor) else float(value)

        how = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
        how = "mean" if how in _MEANS else how
        if how not in _REDUCTIONS:
            raise InputError(f"{name} is logged with reduce_fx={how}. As in Lightning, give mean, sum, max or min.")
        if situation.is_in_step and is_training and how == "mean":
            self._note_training_mean(name, key, value, on_epoch)
        if not situation.is_in_step:
            self._log_from_hook(key, how, value, on_step, on_epoch)
        elif how != "mean":
            self._reduce(key, how, value, by_step=is_training and on_step, by_epoch=on_epoch or not is_training)
        elif batch_size and situation.step_samples and not is_training:  # a mean over something else than the samples
            items_per_sample = batch_size / situation.step_samples
            self.outputs[PER + key] = items_per_sample
            self.outputs[key] = value * items_per_sample
        else:
            self.outputs[key] = value

    def reset(self, **_: Any) -> None:
        """Do nothing. Lightning calls this before a hook's first value."""

    def _key_for(self, name: str) -> str:
        """Return the key for a logged name within the current split. Two names never share one, as val_acc and acc."""
        split = self._situation.split
        key = without_split(split, name)
        first_name = self._first_names.setdefault(f"{split}/{key}", name)
        if first_name == name:
            return key
        key = name if key != name else f"{name}_2"
        warn_once(f"{first_name} and {name} would have one name here, so the second is logged as {split}/{key}.")
        return key

    def _with_set(self, key: str) -> str:
        situation = self._situation
        return f"{situation.set_number}/{key}" if situation.is_in_step and situation.set_number is not None else key

    def _note_training_mean(self, name: str, key: str, value: Tensor | float, on_epoch: bool) -> None:
        samples = self._situation.step_samples
        if samples is None:
            return
        self.step_means.append((name, value, samples))
        if on_epoch:
            self.epoch_names.add(name)
        if on_epoch and key == "loss":  # the run's mean is of what training_step returns
            _add_value(self.of_epoch.setdefault("train", {}), UNLOGGED + name, "mean", value, samples)

    def _log_from_hook(self, key: str, how: str, value: Any, on_step: bool, on_epoch: bool) -> None:
        """Take a value from outside the steps. All processes have it alike."""
        split = self._situation.split
        is_reduced = on_epoch and split == "train" and self._situation.is_in_batch
        if on_step or not is_reduced:
            self.logged[f"{split}/{key}"] = value
        if is_reduced and environment.rank() == 0:
            _add_value(self.of_epoch.setdefault(split, {}), f"train/{key}{'_epoch' * on_step}", how, value)

    def _reduce(self, key: str, how: str, value: Tensor | float, by_step: bool, by_epoch: bool) -> None:
        if self._situation.step_samples is None:
            return
        split = self._situation.split
        full_name = f"{split}/{self._with_set(key)}"
        if by_step and key != "loss":  # which is what training_step returns
            _add_value(self.of_step, full_name, how, value)
        if by_epoch:
            is_taken = by_step or full_name == "train/loss"
            _add_value(self.of_epoch.setdefault(split, {}), full_name + "_epoch" * is_taken, how, value)

    def _note_torchmetric(self, name: str, key: str, metric: Any, by_step: bool, by_epoch: bool) -> None:
        """Note a logged torchmetric, so that the epoch's end resets it and, with `by_epoch`, first logs its result."""
        path = next((path for path, part in self._module.named_modules() if part is metric), None)
        if path is None:
            raise InputError(f"The logged metric {name} is no attribute of the module. Make it one.")
        key = self._with_set(key) + "_epoch" * by_step
        self.torchmetrics.setdefault(self._situation.split, {})[key] = (path, by_epoch)

    def take_logged(self) -> dict[str, float]:
        """Return the values that hooks have logged since the last call, and forget them."""
        logged = self.logged
        self.logged = {}
        self.measured = {}
        return {name: float(value) for name, value in logged.items()}

    def callback_metrics(self) -> dict[str, Tensor]:
        """Return the latest value of each metric, as Lightning's `callback_metrics` has it."""
        run = self._situation.run
        latest = {**(run.metrics if run else {}), **self.measured, **self.logged}
        metrics = _CallbackMetrics({name: float(value) for name, value in latest.items()}, self._first_names)
        metrics.update({name: torch.tensor(value) for name, value in self.as_in_lightning.items()})
        return metrics


class _CallbackMetrics(dict[str, Tensor]):
    """Lists the metrics under the module's names, and finds each under any name that Lightning may use."""

    def __init__(self, latest: Mapping[str, float], modules_names: Mapping[str, str]) -> None:
        for name, value in latest.items():
            self[modules_names.get(name) or name.replace("/", "_", 1)] = torch.tensor(value)
        self._latest = latest

    def __missing__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        return torch.tensor(next(self._latest[spelling] for spelling in spellings(name) if spelling in self._latest))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or any(spelling in self._latest for spelling in spellings(str(name)))

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


class StandInLogger:
    """A Lightning logger that logs to the run, and also the TensorBoard writer that is its `experiment`."""

    # ModelCheckpoint makes its default folder of these.
    name = "lightning"
    version = ""

    def __init__(self, logs: Logs, situation: Situation) -> None:
        self._logs = logs
        self._situation = situation
        self.experiment = self
        self.log_dir = situation.folder
        self.save_dir = situation.folder

    def __deepcopy__(self, memo: object) -> "StandInLogger":
        return self

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            self._logs.log("", name, value)

    def add_scalar(self, tag: str, scalar_value: Any, *_: Any, **__: Any) -> None:
        self._logs.log("", tag, scalar_value)

    def add_text(self, tag: str, text_string: str, *_: Any, **__: Any) -> None:
        if self._situation.run:
            self._situation.run.log_text(tag, text_string)

    def add_image(self, tag: str, img_tensor: Any, *_: Any, **__: Any) -> None:
        if self._situation.run:
            self._situation.run.log_image(tag, img_tensor)

    def after_save_checkpoint(self, callback: object) -> None:
        """Do nothing. ModelCheckpoint tells every logger."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)

        def do_nothing(*_: Any, **__: Any) -> None:
            warn_once(
                f"The logger's {name} does nothing here. There are log_metrics, add_scalar, add_text and add_image."
            )

        return do_nothing
