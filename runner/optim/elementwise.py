"""What may be sharded: optimizers, and pieces of their state, that treat each element alone."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.optim.groups import settings_of


def is_elementwise(optimizer: Optimizer) -> bool:
    """Try it: such an optimizer moves a matrix just as it moves the matrix's flat pieces."""
    accepted = inspect.signature(type(optimizer)).parameters
    options = {key: value for key, value in settings_of(optimizer.defaults).items() if key in accepted}
    options["lr"] = 0.1
    start, *gradients = torch.randn(4, 24, generator=torch.Generator().manual_seed(0))

    def moved(cut: Callable[[Tensor], Sequence[Tensor]]) -> Tensor:
        parameters = [nn.Parameter(piece.clone()) for piece in cut(start)]
        trial = type(optimizer)(parameters, **options)
        for gradient in gradients:
            for parameter, piece in zip(parameters, cut(gradient), strict=True):
                parameter.grad = piece.clone()
            trial.step()
        return torch.cat([parameter.detach().flatten() for parameter in parameters])

    try:
        return torch.allclose(moved(lambda flat: [flat.view(4, 6)]), moved(lambda flat: flat.split(7)), atol=1e-6)
    except (ValueError, TypeError, RuntimeError):  # Muon takes only matrices, and LBFGS needs a closure
        return False


def is_elementwise_state(key: str, value: Any, shape: Sequence[int]) -> bool:
    """Whether a piece of optimizer state has one value for each element, and so is sharded with its parameter."""
    return isinstance(value, Tensor) and value.shape == tuple(shape) and key not in ("step", "mu_product", "eta", "mu")
