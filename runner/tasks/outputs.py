"""What a task may return."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import takes_mean

Term = tuple[str, Tensor | float, float]  # a value to log: its name, the value, and its weight in the mean
PER = "per "  # the mean of "per x" divides that of "x", for a value that is a mean over something else than the loss
_ADVICE = 'Return a scalar tensor such as loss.mean(), a tuple that starts with it, or a dict with it under "loss".'
_LINEAR = tuple(f"{name}Backward" for name in ("Add", "Sub", "Mul", "Neg", "View", "ToCopy"))  # nodes of a graph
_warned: set[str] = set()


def read_output(output: Any) -> dict[str, Any]:
    """The output by name, with a scalar tensor under "loss"."""
    if isinstance(output, Tensor):
        outputs = {"loss": output}
    elif hasattr(output, "loss"):
        outputs = {"loss": output.loss}
    elif isinstance(output, Mapping):
        outputs = dict(output)
    else:
        outputs = {"loss": output[0] if isinstance(output, tuple | list) and output else output}
    if "loss" not in outputs:
        raise InputError(f"The task returned a dict with the keys {list(outputs)}, and no loss. {_ADVICE}")
    loss = outputs["loss"]
    if not isinstance(loss, Tensor):
        raise InputError(
            f"The task returned {'None' if loss is None else f'a {type(loss).__name__}'} as its loss. {_ADVICE}"
        )
    if loss.ndim:
        if loss.numel() != 1:
            raise InputError(f"The task returned a loss of shape {tuple(loss.shape)}. {_ADVICE}")
        outputs["loss"] = loss.reshape(())
    return outputs


def loss_of(outputs: dict[str, Any]) -> Tensor:
    """The loss to run the backward pass from."""
    loss: Tensor = outputs["loss"]
    if not loss.requires_grad:
        raise InputError(
            "The task's loss does not depend on a trainable parameter. Look for a detach() or a no_grad()."
        )
    return loss


def terms_of(outputs: dict[str, Any], weight: float, copy: bool = False) -> list[Term]:
    """The scalars among the outputs. CUDA graphs reuse their outputs' memory, so compiled tasks need a `copy`."""
    terms: list[Term] = []
    for name, value in outputs.items():
        if isinstance(value, Tensor) and not value.ndim:
            terms.append((name, value.detach().clone() if copy else value.detach(), weight))
        elif isinstance(value, int | float) or getattr(value, "shape", None) == ():
            terms.append((name, float(value), weight))
        elif not isinstance(value, tuple) and name not in _warned:
            _warned.add(name)
            console.warn(f"The task's output {name} is not a scalar, so it is not logged. Return its mean to log it.")
    return terms


def is_surely_mean(loss: Tensor) -> bool:
    """Whether the loss's autograd graph shows it to be a mean, or a weighted sum of means."""
    pending: list[Any] = [loss.grad_fn]
    for node in itertools.islice(pending, 64):
        if node is not None and not takes_mean(node):
            if not node.name().startswith(_LINEAR):
                return False
            pending += [source for source, _ in node.next_functions]
    return len(pending) <= 64
