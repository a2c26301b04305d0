"""What a task's mean cross-entropy has divided by, for a task that has no `weight` to say so.

With ignored labels or class weights, that is not the number of samples. A watch on torch's functions notes it on the
loss, and carries the note through the arithmetic that follows, as long as that adds nothing but more of the same mean
and terms of the weights alone, such as a penalty.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from runner.tasks.losses import linear_cross_entropy
from runner.tasks.outputs import PER, read_output
from runner.tasks.task import IGNORED

_NOTE = "lockstep_mean_over"  # the attribute of a tensor that holds its note
_NO_DATA = "no data"  # the note on what has been computed from parameters alone
_OVER_SAMPLES = "lockstep_mean_over_samples"  # the attribute of an output that is no mean over labels
_LOSSES: list[Callable[..., Tensor]] = [functional.cross_entropy, functional.nll_loss, linear_cross_entropy]
if hasattr(functional, "linear_cross_entropy"):
    _LOSSES.append(functional.linear_cross_entropy)
_ARGUMENT_NAMES = {loss: list(inspect.signature(loss).parameters) for loss in _LOSSES}
_DIVISIONS = (Tensor.div, Tensor.div_, Tensor.true_divide, torch.div, Tensor.__truediv__, Tensor.__itruediv__)


class Labels(NamedTuple):
    """The labels that a cross-entropy was a mean over."""

    target: Tensor
    ignore_index: int
    class_weights: Tensor | None

    def counted(self) -> Tensor:
        """Return how many are not ignored."""
        return (self.target != self.ignore_index).sum(dtype=torch.float64)

    def denominator(self) -> Tensor:
        """Return what the loss has divided by: their count, or the sum of their classes' weights."""
        if self.class_weights is None:
            return self.counted()
        is_counted = self.target != self.ignore_index
        weights = self.class_weights.detach()[(self.target * is_counted).long()]
        return (weights * is_counted).sum(dtype=torch.float64)

    def are(self, other: "Labels") -> bool:
        """Return whether two losses were means over the very same labels."""
        is_same_target = self.target is other.target and self.ignore_index == other.ignore_index
        return is_same_target and self.class_weights is other.class_weights


class _Watch(TorchFunctionMode):
    """Puts the notes on tensors. `is_one_sample` says whether the micro-batch has a single sample."""

    def __init__(self, is_one_sample: bool) -> None:
        super().__init__()
        self._is_one_sample = is_one_sample

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor) or isinstance(result, nn.Parameter):
            return result
        if function in _ARGUMENT_NAMES:
            setattr(result, _NOTE, _labels_of(dict(zip(_ARGUMENT_NAMES[function], args, strict=False)) | kwargs))
        elif function is torch.zeros or function is torch.tensor:
            if result.ndim == 0:  # the start of a sum
                setattr(result, _NOTE, _NO_DATA)
        elif args and _note_on(args[0]) is not None:
            # A loop that takes the mean of each sample's own mean looks like this when there is one sample.
            is_mean_over_samples = self._is_one_sample and function in _DIVISIONS and _is_one(args[-1])
            setattr(result, _NOTE, None if is_mean_over_samples else _joint_note([*args, *kwargs.values()]))
        return result


def _is_one(value: Any) -> bool:
    return isinstance(value, int) and value == 1


def _labels_of(arguments: Mapping[str, Any]) -> Labels | None:
    """Return the labels in a call of a loss, or None unless it takes a mean over class indices."""
    target = arguments["target"] if "target" in arguments else arguments["labels"]
    is_old_style = arguments.get("size_average") is not None or arguments.get("reduce") is not None
    if arguments.get("reduction", "mean") != "mean" or is_old_style or target.is_floating_point():
        return None
    ignore_index = arguments.get("ignore_index")
    return Labels(target, IGNORED if ignore_index is None else ignore_index, arguments.get("weight"))


def _note_on(value: Any) -> Any:
    """Return a tensor's note, or None. A list has one only if it holds nothing but terms of the weights."""
    if isinstance(value, nn.Parameter):
        return _NO_DATA
    if isinstance(value, Tensor):
        return getattr(value, _NOTE, None)
    if isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, Tensor | list) and not isinstance(_note_on(item), str):
                return None
        return _NO_DATA if value and isinstance(value[0], Tensor) else None
    return None


def _joint_note(operands: list[Any]) -> Any:
    """Return the note for what is computed from these operands."""
    joint: Any = _NO_DATA
    for operand in operands:
        if isinstance(operand, list | tuple):
            if not any(isinstance(item, Tensor) for item in operand):  # a shape, say
                continue
        elif not isinstance(operand, Tensor):
            continue
        note = _note_on(operand)
        if note is None or (isinstance(note, Labels) and isinstance(joint, Labels) and not note.are(joint)):
            return None
        if isinstance(note, Labels):
            joint = note
    return joint


def as_mean_over_labels(loss: Tensor, target: Tensor) -> Tensor:
    """Return a loss that is no cross-entropy, with the note that it has divided by the count of these labels."""
    setattr(loss, _NOTE, Labels(target, IGNORED, None))
    return loss


def as_mean_over_samples(value: Tensor) -> Tensor:
    """Return an output of training, with the note that it is a mean over samples, although the loss is not."""
    setattr(value, _OVER_SAMPLES, True)
    return value


class LabelCounts(NamedTuple):
    """For a micro-batch whose loss is a mean over labels, what its outputs are means over, as scalars on the device."""

    denominator: Tensor  # of the loss
    labels: Tensor  # their count. Every output that is not made of the loss is taken for a mean over those
    like_loss: frozenset[str]  # the outputs that are
    over_samples: frozenset[str]  # and those that say that they are a mean over samples

    def of(self, name: str) -> Tensor:
        """Return what the output of this name is a mean over."""
        return self.denominator if name in self.like_loss else self.labels


def call_counting_labels(function: Callable[[Any], Any], data: Any, samples: float) -> tuple[Any, LabelCounts | None]:
    """Return what a task's `function` gives for a micro-batch, and the counts if its loss is a mean over labels."""
    with _Watch(is_one_sample=samples == 1):
        output = function(data)
    outputs = read_output(output)
    labels = _note_on(outputs["loss"])
    if not isinstance(labels, Labels):
        return output, None
    like_loss = frozenset(name for name, value in outputs.items() if isinstance(_note_on(value), Labels))
    count = labels.counted()
    denominator = count if labels.class_weights is None else labels.denominator()
    over_samples = frozenset(name for name, value in outputs.items() if hasattr(value, _OVER_SAMPLES))
    return output, LabelCounts(denominator, count, like_loss, over_samples)


def scaled(value: Any, factor: Tensor) -> Tensor:
    """Return `value * factor`, which is zero where the factor is: a mean over no labels is NaN."""
    value = torch.as_tensor(value, dtype=None if isinstance(value, Tensor) else torch.float32)
    factor = factor.to(value.device, torch.promote_types(value.dtype, torch.float32))
    return torch.where(factor > 0, value, 0) * factor


def as_means_over_labels(outputs: dict[str, Any], counts: LabelCounts | None, samples: float) -> dict[str, Any]:
    """Return a micro-batch's outputs in a form whose mean over a set, weighted by `samples`, counts each label once."""
    weighted = dict(outputs)
    for name, value in outputs.items():
        is_scalar = isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0)
        if not is_scalar or name.startswith(PER) or PER + name in outputs:
            continue
        weighted[PER + name] = 1.0
        if counts:
            weighted[PER + name] = counts.of(name) / samples
            weighted[name] = scaled(value, weighted[PER + name])
    return weighted
