"""Optimizers and pieces of their state that treat each element or each matrix alone, and so may be sharded."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.optim.optimizers import settings_of
from runner.runtime.collectives import collectives_refused

_Share = tuple[list[nn.Parameter], list[nn.Parameter]]  # what one copy of an optimizer holds, and gets gradients for
_Trial = tuple[Callable[[Tensor], Sequence[Tensor]], Callable[[list[nn.Parameter]], list[_Share]]]


def is_elementwise(optimizer: Optimizer, across_processes: bool = True) -> bool:
    """Try it: such an optimizer moves a matrix just as it moves the matrix's flat pieces.

    With `across_processes`, each piece has an optimizer of its own, which sees no sum over the other pieces.
    """

    def shares(pieces: list[nn.Parameter]) -> list[_Share]:
        return [([each], [each]) for each in pieces] if across_processes else _together(pieces)

    return _move_alike(optimizer, (lambda flat: [flat.view(4, 6)], _together), (lambda flat: flat.split(7), shares))


def steps_each_alone(optimizer: Optimizer) -> bool:
    """Try it: such an optimizer moves a whole matrix in one way, whichever others have a gradient beside it."""

    def cut(flat: Tensor) -> list[Tensor]:
        return [flat[:12].view(3, 4), flat[12:].view(6, 2)]

    def apart(pieces: list[nn.Parameter]) -> list[_Share]:
        return [*((pieces, [each]) for each in pieces), (pieces, [])]

    return _move_alike(optimizer, (cut, _together), (cut, apart))


def _together(pieces: list[nn.Parameter]) -> list[_Share]:
    return [(pieces, pieces)]


def _move_alike(optimizer: Optimizer, one: _Trial, other: _Trial) -> bool:
    accepted = inspect.signature(type(optimizer)).parameters
    options = {key: value for key, value in settings_of(optimizer.defaults).items() if key in accepted}
    options["lr"] = 1.0
    start, trend, *noise = torch.randn(14, 24, generator=torch.Generator().manual_seed(0))
    start = start / 100  # so that the smallest steps show

    def movement(trial: _Trial) -> Tensor:
        cut, shares = trial
        parameters = [nn.Parameter(piece.clone()) for piece in cut(start)]
        copies: list[Any] = [(type(optimizer)(held, **options), set(stepped)) for held, stepped in shares(parameters)]
        for copy in (copy for copy, _ in copies if has_modes(copy)):
            copy.train()
        for each in noise:
            for copy, stepped in copies:
                for parameter, piece in zip(parameters, cut(trend + each), strict=True):
                    parameter.grad = piece.clone() if parameter in stepped else None
                copy.step()
        return torch.cat([parameter.detach().flatten() for parameter in parameters]).sub(start)

    try:
        with torch.random.fork_rng([]), collectives_refused(lambda _: RuntimeError()):
            expected, actual = movement(one), movement(other)
        return bool((expected - actual).abs().max() <= 1e-4 * expected.abs().max())
    except (ValueError, TypeError, RuntimeError, AssertionError, LookupError):  # Muon takes only matrices, and so on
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
