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
from runner.config.values import as_list
from runner.runtime.errors import InputError, suggest
from runner.tasks.outputs import PER
from runner.tasks.targets import LossKind, has_classes_last, kind_of_loss, matched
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
class _SampleNotes:
    """What `Supervised` has seen of its samples. Checkpoints keep it, under these names, for predictions."""

    inputs: int | None = None  # how many fields a sample has before its target
    has_classes_last: bool = False  # whether the model's scores for a sequence have the classes in their last dimension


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
        self._classes = list(classes)
        self.data_notes = _SampleNotes()
        self.model = model
        self.loss = _resolve(loss, _LOSSES, "loss")
        if getattr(self.loss, "reduction", "mean") not in ("mean", "batchmean"):
            raise InputError(f"The loss {type(self.loss).__name__} must give a mean. Use reduction='mean'.")
        self._ignored_class = getattr(self.loss, "ignore_index", IGNORED)

        self._loss_kind = kind_of_loss(self.loss)
        self._has_multiclass_loss = self._loss_kind is LossKind.CLASSES

        if not isinstance(metrics, Mapping | nn.ModuleDict):
            metrics = {_metric_name(metric): metric for metric in as_list(metrics)}
        threshold = 0.5 if self._gives_probabilities() else 0.0
        known_metrics = {"accuracy": partial(accuracy, ignore_index=self._ignored_class, threshold=threshold)}
        self.metrics = {name: _resolve(metric, known_metrics, "metric") for name, metric in metrics.items()}

        self._class_weights: Tensor | None = None
        if self._has_multiclass_loss and getattr(self.loss, "weight", None) is not None:
            # This copy stays on the CPU, where `weight` runs.
            self._class_weights = self.loss.weight.detach().cpu().clone()

    def _gives_probabilities(self) -> bool:
        """Return whether a yes-or-no prediction is between 0 and 1, and not a logit."""
        if self._loss_kind in (LossKind.PROBABILITIES, LossKind.VALUES):
            return True
        *_, last_layer = self.model.modules()
        return self._loss_kind is LossKind.OTHER and isinstance(last_layer, nn.Sigmoid)

    @property
    def knows_denominator(self) -> bool:
        """Whether `weight` is what the loss divides by. A function of the user's own may ignore labels unseen."""
        return self._loss_kind is not LossKind.OTHER or type(self).weight is not Supervised.weight

    def predict(self, *inputs: Any) -> Any:
        """Return the prediction for a micro-batch's `inputs`. Override it to change how the model is called."""
        return self.model(*inputs)

    def forward(self, batch: Sequence[Any]) -> dict[str, Any]:
        """Return the loss and the metrics of `batch`, by name."""
        inputs, target = _inputs_and_target(batch)
        prediction = self.predict(*inputs)
        if self._has_multiclass_loss and has_classes_last(prediction, target, self.data_notes.has_classes_last):
            self.data_notes.has_classes_last = True
            prediction = prediction.movedim(-1, 1)
        prediction, target = matched(self._loss_kind, prediction, target)
        outputs: dict[str, Any] = {"loss": self.loss(prediction, target)}
        for name, metric in self.metrics.items():
            if not is_torchmetric(metric):
                with torch.no_grad():
                    outputs[name] = metric(prediction, self._target_for_metric(name, target))
            elif not self.training:
                outputs[name] = self._arguments_of_torchmetric(metric, prediction, target)
        if self._class_weights is not None and not target.is_floating_point():
            self._undo_class_weights(outputs, target)
        return outputs

    def _target_for_metric(self, name: str, target: Any) -> Any:
        """Return the target that a metric compares with. For the accuracy, soft labels become their likeliest class."""
        if name == "accuracy" and self._has_multiclass_loss and target.is_floating_point():
            return target.argmax(1)
        return target

    def _arguments_of_torchmetric(self, metric: Any, prediction: Any, target: Any) -> tuple[Any, Any]:
        """Return the prediction in fp32 and the target. torchmetrics' classifiers get probabilities and whole labels.

        Those would take a micro-batch's logits for probabilities if all lay between 0 and 1.
        """
        if not isinstance(prediction, Tensor) or not isinstance(target, Tensor):
            return prediction, target
        prediction = prediction.float()
        is_one_column = prediction.ndim == 2 and prediction.shape[1] == 1 and not self._has_multiclass_loss
        if is_one_column and target.numel() == len(prediction):
            prediction = prediction.flatten()
            target = target.flatten()

        member: Any = next(metric.children()) if isinstance(metric, nn.ModuleDict) else metric  # of a MetricCollection
        update = type(member).update
        if not update.__module__.startswith("torchmetrics.classification"):
            return prediction, target
        if self._has_multiclass_loss:
            target = target.argmax(1) if target.is_floating_point() else target
            prediction = prediction.softmax(1)
            if update.__qualname__.startswith("Binary") and prediction.shape[1] == 2:
                prediction = prediction[:, 1]
            return prediction, target
        if self._loss_kind is LossKind.LOGITS:
            prediction = prediction.sigmoid()
        return prediction, (target > 0.5).long() if target.is_floating_point() else target

    def _undo_class_weights(self, outputs: dict[str, Any], target: Tensor) -> None:
        """Make the metrics in `outputs` count each label once, though the loss counts it by its class's weight."""
        is_counted = target != self._ignored_class
        labels_per_weight = is_counted.sum() / (self.loss.weight[target * is_counted] * is_counted).sum()
        for name, metric in self.metrics.items():
            if not is_torchmetric(metric):
                outputs[name] = outputs[name] * labels_per_weight
                outputs[PER + name] = labels_per_weight

    def predict_batch(self, batch: Any) -> dict[str, Any]:
        """Return the class and its scores under a loss for classes, or else the prediction. `batch` needs no target."""
        fields = batch if isinstance(batch, list | tuple) else [batch]
        input_count = self.data_notes.inputs or max(1, len(fields) - 1)
        prediction = self.predict(*fields[:input_count])
        if self._has_multiclass_loss:
            if self.data_notes.has_classes_last:
                prediction = prediction.movedim(-1, 1)
            return class_predictions(prediction, self._classes)
        if self._loss_kind is LossKind.LOGITS:
            return {"class": (prediction > 0).long(), "score": prediction.float().sigmoid()}
        if isinstance(prediction, Mapping):
            return dict(prediction)
        return {"prediction": prediction}

    def weight(self, batch: Sequence[Any]) -> float:
        """Return what the loss of `batch` is a mean over: the labels that are not ignored, each by its class weight."""
        inputs, target = _inputs_and_target(batch)
        self.data_notes.inputs = len(inputs)
        if not isinstance(target, Tensor):
            return len(inputs[0])
        if not self._has_multiclass_loss or target.is_floating_point():
            return len(target)
        labels = target.cpu().long().numpy()
        is_counted = labels != self._ignored_class
        if self._class_weights is None:
            return float(is_counted.sum())
        return float(self._class_weights.numpy()[labels[is_counted]].sum())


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
        """Return the predictions at the indices that `inputs` starts with."""
        indices = inputs[0]
        return self.model()[indices]

    @staticmethod
    def dataset(targets: Tensor, indices: Tensor | None = None) -> TensorDataset:
        """Return the data for this task. `targets` has one for each prediction, and `indices` picks a split of them."""
        if indices is None:
            indices = torch.arange(len(targets))
        return TensorDataset(indices, targets[indices])


class ModelLoss(Task):
    """A model that computes its own loss.

    Args:
        model: Called with a tuple's items by position, a dict's by keyword, and any other batch as it is.
        keys: The items of a dict to pass by position instead, in this order.
    """

    def __init__(self, model: nn.Module, keys: Sequence[str] | None = None) -> None:
        super().__init__()
        self.model = model
        self._keys = keys

    def forward(self, batch: Any) -> Any:
        """Return the model's output for `batch`."""
        if self._keys is not None:
            return self.model(*_values_at(batch, self._keys))
        if isinstance(batch, Mapping):
            return self.model(**batch)
        if isinstance(batch, list | tuple):
            return self.model(*batch)
        return self.model(batch)


def accuracy(prediction: Tensor, target: Tensor, ignore_index: int = IGNORED, threshold: float = 0.0) -> Tensor:
    """Return the share of the targets that are predicted rightly.

    Args:
        prediction: Class scores along dimension 1, or one score for each yes-or-no target.
        target: Classes, or zeros and ones.
        ignore_index: The class of targets that do not count.
        threshold: The score above which the answer is yes: 0 for logits, and 0.5 for probabilities.
    """
    if prediction.numel() == target.numel():
        is_right = (prediction.reshape(target.shape) > threshold) == (target > 0.5)
        return is_right.float().mean()
    predicted = prediction.argmax(1)
    target = target.reshape(predicted.shape)
    is_counted = target != ignore_index
    is_right = predicted == target
    return (is_right & is_counted).sum() / is_counted.sum()


def class_predictions(logits: Tensor, names: Sequence[str]) -> dict[str, Any]:
    """Return each sample's likeliest class, by name if there are `names`, its probability, and those of all classes."""
    scores = logits.float().softmax(1)
    best_scores, best_classes = scores.max(1)
    if names and len(names) != scores.shape[1]:
        raise InputError(f"The task has {len(names)} names in classes, and scores for {scores.shape[1]}. Name each.")
    classes: Tensor | list[str] = best_classes
    if names and best_classes.ndim == 1:
        classes = [names[index] for index in best_classes.tolist()]
    return {"class": classes, "score": best_scores, "scores": scores}


def _inputs_and_target(batch: Any) -> tuple[list[Any], Any]:
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise InputError(
            f"Supervised needs samples of (input, target), and the batch is a {type(batch).__name__}. "
            "For other batches, use runner.tasks.ModelLoss or a Task of your own."
        )
    *inputs, target = batch
    return inputs, target


def _values_at(batch: Any, keys: Sequence[str]) -> list[Any]:
    """Return the values that a dict batch has under `keys`, in that order."""
    fields = batch if isinstance(batch, Mapping) else {}
    for key in keys:
        if key not in fields:
            raise InputError(f"ModelLoss: the batch has no key {key}. {suggest(key, fields)}")
    return [fields[key] for key in keys]


def _metric_name(metric: Any) -> str:
    """Return the name to log a metric under: the end of its import path, or its function's or class's name."""
    if isinstance(metric, str):
        return metric.rpartition(".")[2]
    return getattr(metric, "__name__", type(metric).__name__)


def _resolve(value: Any, known: Mapping[str, Callable[..., Tensor]], kind: str) -> Any:
    """Return the loss or the metric that a name or an import path stands for, and any other value as it is."""
    if not isinstance(value, str):
        return value
    if "." in value:
        return locate(value)
    by_name = dict(known)
    for name, function in known.items():  # torch's name works too, such as mse_loss for mse
        by_name[getattr(function, "__name__", name)] = function
    if value.lower() not in by_name:
        raise InputError(f"There is no {kind} {value}. {suggest(value, known)} A function's import path works too.")
    return by_name[value.lower()]
