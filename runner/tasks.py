"""Ready-made tasks for the common ways of pairing a model with a loss."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from runner.config.targets import locate
from runner.errors import InputError, suggest
from runner.metrics.means import PER
from runner.metrics.whole_set import is_whole_set
from runner.task import IGNORED, Task

__all__ = ["ModelLoss", "Supervised", "WholeGraph", "accuracy"]

Loss = str | Callable[..., Tensor]
Metrics = str | Sequence[str] | Mapping[str, Any]
_LOSSES: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": functional.cross_entropy,
    "nll": functional.nll_loss,
    "bce": functional.binary_cross_entropy,
    "bce_with_logits": functional.binary_cross_entropy_with_logits,
    "mse": functional.mse_loss,
    "l1": functional.l1_loss,
    "smooth_l1": functional.smooth_l1_loss,
    "huber": functional.huber_loss,
}


class Supervised(Task):
    """For batches of `(input, ..., target)`. The loss and each metric are called with the prediction and the target.

    `metrics` may hold "accuracy", functions that give a mean over the micro-batch, and torchmetrics, which are
    computed over the whole validation or test set.
    """

    def __init__(self, model: nn.Module, loss: Loss = "cross_entropy", metrics: Metrics = ()) -> None:
        super().__init__()
        self.model, self.loss = model, _named(loss, _LOSSES, "loss")
        if getattr(self.loss, "reduction", "mean") != "mean":
            raise InputError(f"The loss {type(self.loss).__name__} must give a mean. Use reduction='mean'.")
        if not isinstance(metrics, Mapping):
            metrics = {_name_of(each): each for each in ([metrics] if isinstance(metrics, str) else metrics)}
        self._ignored = getattr(self.loss, "ignore_index", IGNORED)
        own_accuracy = partial(accuracy, ignore_index=self._ignored)
        self.metrics = {name: _named(each, {"accuracy": own_accuracy}, "metric") for name, each in metrics.items()}
        self._by_class = self.loss in (functional.cross_entropy, functional.nll_loss) or isinstance(
            self.loss, nn.CrossEntropyLoss | nn.NLLLoss
        )
        # A copy that stays on the CPU, where `weight` runs.
        class_weights = getattr(self.loss, "weight", None) if self._by_class else None
        self._class_weights = None if class_weights is None else class_weights.detach().cpu().clone()

    def predict(self, *inputs: Any) -> Any:
        return self.model(*inputs)

    def forward(self, batch: Sequence[Any]) -> dict[str, Any]:
        *inputs, target = _fields(batch)
        prediction = self.predict(*inputs)
        outputs: dict[str, Any] = {"loss": self.loss(prediction, target)}
        for name, metric in self.metrics.items():
            if not is_whole_set(metric):
                with torch.no_grad():
                    soft = name == "accuracy" and self._by_class and target.is_floating_point()
                    outputs[name] = metric(prediction, target.argmax(1) if soft else target)
            elif not self.training:
                outputs[name] = (prediction.float() if isinstance(prediction, Tensor) else prediction, target)
        if self._class_weights is not None and not target.is_floating_point():
            # The loss counts a label by its class's weight, and a metric counts it once.
            counted = target != self._ignored
            share = counted.sum() / (self.loss.weight[target * counted] * counted).sum()
            for name in [name for name, metric in self.metrics.items() if not is_whole_set(metric)]:
                outputs[name], outputs[PER + name] = outputs[name] * share, share
        return outputs

    def weight(self, batch: Sequence[Any]) -> float:
        """What torch's loss takes its mean over: the labels that are not ignored, each by its class's weight."""
        target = _fields(batch)[-1]
        if not isinstance(target, Tensor):
            return len(batch[0])
        if not self._by_class or target.is_floating_point():
            return len(target)
        labels = target.cpu().numpy()
        counted = labels != self._ignored
        return float(
            counted.sum() if self._class_weights is None else self._class_weights.numpy()[labels[counted]].sum()
        )


class WholeGraph(Supervised):
    """For a model whose `forward()` predicts for the whole graph. Each step takes the loss on a slice of that."""

    def __init__(self, model: nn.Module, loss: Loss = "bce_with_logits", metrics: Metrics = ()) -> None:
        super().__init__(model, loss, metrics)

    def predict(self, *inputs: Any) -> Any:
        return self.model()[inputs[0]]

    @staticmethod
    def dataset(targets: Tensor, indices: Tensor | None = None) -> TensorDataset:
        """The data for this task: one target for each prediction, of which `indices` picks a split."""
        indices = torch.arange(len(targets)) if indices is None else indices
        return TensorDataset(indices, targets[indices])


class ModelLoss(Task):
    """For a model that computes its own loss. A dict batch is passed by keyword, or by position in `keys`' order."""

    def __init__(self, model: nn.Module, keys: Sequence[str] | None = None) -> None:
        super().__init__()
        self.model, self._keys = model, keys

    def forward(self, batch: Any) -> Any:
        if self._keys is not None:
            if missing := [key for key in self._keys if not isinstance(batch, Mapping) or key not in batch]:
                known = batch if isinstance(batch, Mapping) else ()
                raise InputError(f"ModelLoss: the batch has no key {missing[0]}. {suggest(missing[0], known)}")
            return self.model(*(batch[key] for key in self._keys))
        if isinstance(batch, Mapping):
            return self.model(**batch)
        return self.model(*batch) if isinstance(batch, list | tuple) else self.model(batch)


def accuracy(prediction: Tensor, target: Tensor, ignore_index: int = IGNORED) -> Tensor:
    """For class scores along dimension 1, or one logit for each yes-or-no target."""
    if prediction.numel() == target.numel():
        return ((prediction.reshape(target.shape) > 0) == (target > 0.5)).float().mean()
    counted = target != ignore_index
    return ((prediction.argmax(1) == target) & counted).sum() / counted.sum()


def _fields(batch: Any) -> Sequence[Any]:
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise InputError(
            f"Supervised needs samples of (input, target), and the batch is a {type(batch).__name__}. "
            "For other batches, use runner.tasks.ModelLoss or a Task of your own."
        )
    return batch


def _name_of(metric: Any) -> str:
    return metric.rpartition(".")[2] if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)


def _named(value: Any, known: Mapping[str, Callable[..., Tensor]], what: str) -> Any:
    if not isinstance(value, str):
        return value
    if "." in value:
        return locate(value)
    by_name = {**known, **{getattr(function, "__name__", name): function for name, function in known.items()}}
    if value.lower() not in by_name:
        raise InputError(f"There is no {what} {value}. {suggest(value, known)} A function's import path works too.")
    return by_name[value.lower()]
