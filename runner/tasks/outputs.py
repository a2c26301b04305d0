"""Reading what a task's `forward` returns: the loss, and the values to log."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from runner.runtime import console
from runner.runtime.errors import InputError

Term = tuple[str, Tensor | float, float]  # a value to log: its name, the value, and its weight in the mean
PER = "per "  # the mean of "per x" divides that of "x", for a value that is a mean over something else than the loss
_ADVICE = 'Return a scalar tensor such as loss.mean(), a tuple that starts with it, or a dict with it under "loss".'
_warned_names: set[str] = set()


def read_output(output: Any) -> dict[str, Any]:
    """Return a task's output as a dict by name, with a scalar tensor under "loss"."""
    if isinstance(output, Tensor):
        outputs = {"loss": output}
    elif hasattr(output, "loss"):
        outputs = {"loss": output.loss}
    elif isinstance(output, Mapping):
        outputs = dict(output)
    elif isinstance(output, tuple | list) and output:
        outputs = {"loss": output[0]}
    else:
        outputs = {"loss": output}

    if "loss" not in outputs:
        raise InputError(f"The task returned a dict with the keys {list(outputs)}, and no loss. {_ADVICE}")
    loss = outputs["loss"]
    if loss is None:
        raise InputError(f"The task returned None as its loss. {_ADVICE}")
    if not isinstance(loss, Tensor):
        raise InputError(f"The task returned a {type(loss).__name__} as its loss. {_ADVICE}")
    if loss.ndim:
        if loss.numel() != 1:
            raise InputError(f"The task returned a loss of shape {tuple(loss.shape)}. {_ADVICE}")
        outputs["loss"] = loss.reshape(())
    return outputs


def loss_of(outputs: dict[str, Any]) -> Tensor:
    """Return the loss to run the backward pass from."""
    loss: Tensor = outputs["loss"]
    if not loss.requires_grad:
        raise InputError(
            "The task's loss does not depend on a trainable parameter. Look for a detach() or a no_grad()."
        )
    return loss


def terms_of(outputs: dict[str, Any], weight: float, copy: bool = False) -> list[Term]:
    """Return the scalars among the outputs, to be logged.

    Args:
        outputs: As `read_output` returns them.
        weight: The micro-batch's weight.
        copy: Whether to copy the tensors. A compiled task needs that, since CUDA graphs reuse their outputs' memory.
    """
    terms: list[Term] = []
    for name, value in outputs.items():
        if isinstance(value, Tensor) and value.ndim == 0:
            scalar = value.detach()
            if copy:
                scalar = scalar.clone()
            terms.append((name, scalar, weight))
        elif isinstance(value, int | float) or getattr(value, "shape", None) == ():
            terms.append((name, float(value), weight))
        elif not isinstance(value, tuple) and name not in _warned_names:  # a tuple holds a torchmetric's arguments
            _warned_names.add(name)
            console.warn(f"The task's output {name} is not a scalar, so it is not logged. Return its mean to log it.")
    return terms
