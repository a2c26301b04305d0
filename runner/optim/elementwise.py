"""Optimizers and pieces of their state that treat each element alone, and so may be sharded with the weights."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.optim.optimizers import settings_of


def is_elementwise(optimizer: Optimizer, across_processes: bool = True) -> bool:
    """Try it: such an optimizer moves a matrix just as it moves the matrix's flat pieces.

    With `across_processes`, each piece has an optimizer of its own, which sees no sum over the other pieces.
    """
    accepted = inspect.signature(type(optimizer)).parameters
    options = {key: value for key, value in settings_of(optimizer.defaults).items() if key in accepted}
    options["lr"] = 1.0
    start, trend, *noise = torch.randn(14, 24, generator=torch.Generator().manual_seed(0))
    start = start / 100  # so that the smallest steps show

    def movement(cut: Callable[[Tensor], Sequence[Tensor]]) -> Tensor:
        parameters = [nn.Parameter(piece.clone()) for piece in cut(start)]
        shares = [[each] for each in parameters] if across_processes else [parameters]
        trials: list[Any] = [type(optimizer)(share, **options) for share in shares]
        for trial in filter(has_modes, trials):
            trial.train()
        for each in noise:
            for parameter, piece in zip(parameters, cut(trend + each), strict=True):
                parameter.grad = piece.clone()
            for trial in trials:
                trial.step()
        return torch.cat([parameter.detach().flatten() for parameter in parameters]).sub(start)

    try:
        whole, in_pieces = movement(lambda flat: [flat.view(4, 6)]), movement(lambda flat: flat.split(7))
        return bool((whole - in_pieces).abs().max() <= 1e-4 * whole.abs().max())
    except (ValueError, TypeError, RuntimeError):  # Muon takes only matrices, and LBFGS needs a closure
        return False


def is_elementwise_state(key: str, value: Any, shape: Sequence[int]) -> bool:
    """Whether a piece of optimizer state has one value for each element, and so is sharded with its parameter."""
    return isinstance(value, Tensor) and value.shape == tuple(shape) and key not in ("step", "mu_product", "eta", "mu")


def placed(state: Mapping[str, Any], parameter: Tensor, optimizer: Optimizer) -> dict[str, Any]:
    """A copy of a parameter's optimizer state, with each piece on the device where torch keeps it."""
    return {key: _placed(key, value, parameter, optimizer) for key, value in state.items()}


def _placed(key: str, value: Any, parameter: Tensor, optimizer: Optimizer) -> Any:
    if isinstance(value, list):
        return [_placed(key, item, parameter, optimizer) for item in value]
    if not isinstance(value, Tensor):
        return value
    if is_elementwise_state(key, value, parameter.shape):  # a fused kernel takes it to have the parameter's strides
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    on_host = key == "step" and not (optimizer.defaults.get("fused") or optimizer.defaults.get("capturable"))
    return value.to("cpu" if on_host else parameter.device, copy=True)


def has_modes(optimizer: Any) -> bool:
    """Whether an optimizer has `train()` and `eval()`, which switch the weights between two points."""
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))
