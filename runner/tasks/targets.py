"""Bringing a prediction and a target into the shapes and types that one of torch's losses expects."""

from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.runtime.errors import InputError


class LossKind(Enum):
    """What a loss takes a prediction for."""

    CLASSES = auto()  # a score for each class
    LOGITS = auto()  # of yes or no
    PROBABILITIES = auto()  # of yes or no
    VALUES = auto()  # the target itself
    OTHER = auto()


_KINDS = {
    LossKind.CLASSES: (nn.CrossEntropyLoss, functional.cross_entropy, nn.NLLLoss, functional.nll_loss),
    LossKind.LOGITS: (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits),
    LossKind.PROBABILITIES: (nn.BCELoss, functional.binary_cross_entropy),
    LossKind.VALUES: (
        *(nn.MSELoss, functional.mse_loss, nn.L1Loss, functional.l1_loss),
        *(nn.SmoothL1Loss, functional.smooth_l1_loss, nn.HuberLoss, functional.huber_loss),
    ),
}


def kind_of_loss(loss: Any) -> LossKind:
    """Return the kind of a loss function or module."""
    for kind, losses in _KINDS.items():
        if any(loss is known or (isinstance(known, type) and isinstance(loss, known)) for known in losses):
            return kind
    return LossKind.OTHER


def has_classes_last(scores: Any, target: Any, had_before: bool) -> bool:
    """Return whether a sequence's class scores are laid out as a transformer's, and not as torch's losses want them.

    Where the shapes allow both, that is as it was before.
    """
    if not isinstance(scores, Tensor) or not isinstance(target, Tensor) or scores.ndim < 3:
        return False
    fits_last = target.shape == scores.shape[:-1]
    fits_second = target.shape == (scores.shape[0], *scores.shape[2:])
    return fits_last and (had_before or not fits_second)


def matched(kind: LossKind, prediction: Any, target: Any) -> tuple[Any, Any]:
    """Return the two as a loss of this kind takes them. Raise where it would broadcast one over the other."""
    if kind is LossKind.OTHER or not isinstance(prediction, Tensor) or not isinstance(target, Tensor):
        return prediction, target
    if kind is LossKind.CLASSES:
        return prediction, _class_target(prediction, target)

    if target.shape != prediction.shape:
        if _without_ones(target) != _without_ones(prediction):
            raise InputError(
                f"The model predicts {list(prediction.shape)} values, and the target has {list(target.shape)}. "
                "This loss compares them one by one, so give both one shape. For classes, use cross_entropy."
            )
        target = target.reshape(prediction.shape)
    if prediction.itemsize == 2 and target.dtype == prediction.dtype:  # a model that is in 16 bits throughout
        return prediction, target
    return prediction, target.to(torch.promote_types(prediction.dtype, torch.float32))


def _class_target(scores: Tensor, target: Tensor) -> Tensor:
    if scores.ndim > 1 and scores.shape[1] == 1:
        raise InputError(
            "The model gives a score for only one class, so a cross-entropy is always zero. For yes or no, use the "
            "loss bce_with_logits."
        )
    if target.is_floating_point():
        if target.shape != scores.shape:
            raise InputError(
                f"The target is of floats, with the shape {list(target.shape)}. For classes, give integers; for their "
                f"probabilities, give the scores' shape, {list(scores.shape)}."
            )
        return target.to(torch.promote_types(scores.dtype, torch.float32))
    if target.ndim == scores.ndim and target.shape[1] == 1:  # a column of labels, or a mask with a channel
        target = target.squeeze(1)
    return target.long()


def _without_ones(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]
