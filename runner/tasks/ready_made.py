"""Ready-made tasks for the common ways of pairing a model with a loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from runner.config.targets import locate
from runner.runtime.errors import InputError, suggest
from runner.tasks.outputs import PER
from runner.tasks.task import IGNORED, Task, is_torchmetric

Loss = str | Callable[..., Tensor]
Metrics = str | Sequence[Any] | Mapping[str, Any] | nn.ModuleDict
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


@dataclass
class _DataNotes:
    """Checkpoints keep it, under these names."""

    inputs: int | None = None  # in a sample, before its target


class Supervised(Task):
    """A model that predicts a target, for batches of `(input, ..., target)`.

    Args:
        model: Called with the inputs.
        loss: A name such as `cross_entropy` or `mse`, an import path, or a function or module. It is called with the
            prediction and the target, and gives a mean.
        metrics: A list, a dict by name or a `MetricCollection`. Each is `accuracy`, a function like the loss or its
            import path, or a torchmetrics metric, which is computed over the whole validation or test set.
        classes: The classes' names, in order, for predictions.
    """

    def __init__(
        self, model: nn.Module, loss: Loss = "cross_entropy", metrics: Metrics = (), classes: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self._classes, self.data_notes = list(classes), _DataNotes()
        self.model, self.loss = model, _named(loss, _LOSSES, "loss")
        if getattr(self.loss, "reduction", "mean") != "mean":
            raise InputError(f"The loss {type(self.loss).__name__} must give a mean. Use reduction='mean'.")
        if not isinstance(metrics, Mapping | nn.ModuleDict):
            metrics = {_name_of(each): each for each in ([metrics] if isinstance(metrics, str) else metrics)}
        self._ignored = getattr(self.loss, "ignore_index", IGNORED)
        own_accuracy = partial(accuracy, ignore_index=self._ignored)
        self.metrics = {name: _named(each, {"accuracy": own_accuracy}, "metric") for name, each in metrics.items()}
        self._by_class = self.loss in (functional.cross_entropy, functional.nll_loss) or isinstance(
            self.loss, nn.CrossEntropyLoss | nn.NLLLoss
        )
        self._by_logit = self.loss is functional.binary_cross_entropy_with_logits or isinstance(
            self.loss, nn.BCEWithLogitsLoss
        )
        # A copy that stays on the CPU, where `weight` runs.
        class_weights = getattr(self.loss, "weight", None) if self._by_class else None
        self._class_weights = None if class_weights is None else class_weights.detach().cpu().clone()

    def predict(self, *inputs: Any) -> Any:
        """The prediction for a micro-batch's `inputs`. Override it to change how the model is called."""
        return self.model(*inputs)

    def forward(self, batch: Sequence[Any]) -> dict[str, Any]:
        """The loss and the metrics of `batch`, by name."""
        *inputs, target = _fields(batch)
        prediction = self.predict(*inputs)
        outputs: dict[str, Any] = {"loss": self.loss(prediction, target)}
        for name, metric in self.metrics.items():
            if not is_torchmetric(metric):
                with torch.no_grad():
                    soft = name == "accuracy" and self._by_class and target.is_floating_point()
                    outputs[name] = metric(prediction, target.argmax(1) if soft else target)
            elif not self.training:
                outputs[name] = (
                    self._for_metric(metric, prediction) if isinstance(prediction, Tensor) else prediction,
                    target,
                )
        if self._class_weights is not None and not target.is_floating_point():
            # The loss counts a label by its class's weight, and a metric counts it once.
            counted = target != self._ignored
            share = counted.sum() / (self.loss.weight[target * counted] * counted).sum()
            for name in [name for name, metric in self.metrics.items() if not is_torchmetric(metric)]:
                outputs[name], outputs[PER + name] = outputs[name] * share, share
        return outputs

    def _for_metric(self, metric: Any, prediction: Tensor) -> Tensor:
        """torchmetrics' classifiers would take a micro-batch's logits for probabilities if all lay between 0 and 1."""
        prediction, update = prediction.float(), type(metric).update
        if not update.__module__.startswith("torchmetrics.classification"):
            return prediction
        if update.__qualname__.startswith("Multiclass"):
            return prediction.softmax(1) if self._by_class else prediction
        return prediction.sigmoid() if self._by_logit else prediction

    def predict_batch(self, batch: Any) -> dict[str, Any]:
        """The class and its scores under a loss for classes, and else the prediction. `batch` needs no target."""
        fields = batch if isinstance(batch, list | tuple) else [batch]
        prediction = self.predict(*fields[: self.data_notes.inputs or max(1, len(fields) - 1)])
        if self._by_class:
            return classified(prediction, self._classes)
        if self._by_logit:
            return {"class": (prediction > 0).long(), "score": prediction.float().sigmoid()}
        return dict(prediction) if isinstance(prediction, Mapping) else {"prediction": prediction}

    def weight(self, batch: Sequence[Any]) -> float:
        """What the loss of `batch` is a mean over: the labels that are not ignored, each by its class's weight."""
        *inputs, target = _fields(batch)
        self.data_notes.inputs = len(inputs)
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
    """A model that predicts for a whole graph at once. Each step takes the loss on a slice of those predictions.

    Args:
        model: Called with no arguments.
        loss: As for `Supervised`.
        metrics: As for `Supervised`.
    """

    def __init__(self, model: nn.Module, loss: Loss = "bce_with_logits", metrics: Metrics = ()) -> None:
        super().__init__(model, loss, metrics)

    def predict(self, *inputs: Any) -> Any:
        """The predictions at the indices that `inputs` starts with."""
        return self.model()[inputs[0]]

    @staticmethod
    def dataset(targets: Tensor, indices: Tensor | None = None) -> TensorDataset:
        """The data for this task. `targets` has one for each prediction, and `indices` picks a split of them."""
        indices = torch.arange(len(targets)) if indices is None else indices
        return TensorDataset(indices, targets[indices])


class ModelLoss(Task):
    """A model that computes its own loss.

    Args:
        model: Called with a tuple's items by position, a dict's by keyword, and any other batch as it is.
        keys: The items of a dict to pass by position instead, in this order.
    """

    def __init__(self, model: nn.Module, keys: Sequence[str] | None = None) -> None:
        super().__init__()
        self.model, self._keys = model, keys

    def forward(self, batch: Any) -> Any:
        """What the model returns for `batch`."""
        if self._keys is not None:
            if missing := [key for key in self._keys if not isinstance(batch, Mapping) or key not in batch]:
                known = batch if isinstance(batch, Mapping) else ()
                raise InputError(f"ModelLoss: the batch has no key {missing[0]}. {suggest(missing[0], known)}")
            return self.model(*(batch[key] for key in self._keys))
        if isinstance(batch, Mapping):
            return self.model(**batch)
        return self.model(*batch) if isinstance(batch, list | tuple) else self.model(batch)


def accuracy(prediction: Tensor, target: Tensor, ignore_index: int = IGNORED) -> Tensor:
    """The share of the targets that are predicted rightly.

    Args:
        prediction: Class scores along dimension 1, or one logit for each yes-or-no target.
        target: Classes, or zeros and ones.
        ignore_index: The class of targets that do not count.
    """
    if prediction.numel() == target.numel():
        return ((prediction.reshape(target.shape) > 0) == (target > 0.5)).float().mean()
    counted = target != ignore_index
    return ((prediction.argmax(1) == target) & counted).sum() / counted.sum()


def classified(logits: Tensor, names: Sequence[str]) -> dict[str, Any]:
    """Each sample's likeliest class, its probability, and those of all classes."""
    scores = logits.float().softmax(1)
    score, number = scores.max(1)
    if names and len(names) != scores.shape[1]:
        raise InputError(f"The task has {len(names)} names in classes, and scores for {scores.shape[1]}. Name each.")
    named = [names[each] for each in number.tolist()] if names and number.ndim == 1 else number
    return {"class": named, "score": score, "scores": scores}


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
