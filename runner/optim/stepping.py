"""Measuring the gradients for the gate, and stepping an optimizer as its verdict says."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from runner.optim.gate import Verdict
from runner.optim.groups import parameters_of


def gradient_norm(parameters: Sequence[Tensor], device: torch.device) -> Tensor:
    gradients = _gradients_of(parameters)
    if not gradients:
        return torch.zeros((), device=device)
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense)))
    return norm.float()


def step_optimizer(optimizer: Optimizer, verdict: Verdict, step: Callable[[], Any] | None = None) -> None:
    step = step or optimizer.step
    held = parameters_of(optimizer)
    if optimizer.defaults.get("fused") and _ready_for_skip(optimizer):
        # The same two attributes that torch's GradScaler sets. Offloaded weights are on another device.
        device = held[0].device
        divisor = None if verdict.divisor is None else verdict.divisor.to(device)
        vars(optimizer).update(grad_scale=divisor, found_inf=verdict.skipped.to(device))
        try:
            step()
        finally:
            del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
    elif not verdict.skipped.item():
        divide_gradients(held, verdict.divisor)
        step()


def divide_gradients(parameters: Sequence[Tensor], divisor: Tensor | None) -> None:
    gradients = _gradients_of(parameters)
    if divisor is not None and gradients:
        torch._foreach_div_(gradients, divisor.to(gradients[0].device))


def _gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _ready_for_skip(optimizer: Optimizer) -> bool:
    """Fused SGD leaves its momentum uninitialised when its first step is skipped, so that starts from zeros."""
    if isinstance(optimizer, SGD):
        for group in optimizer.param_groups:
            fresh = [each for each in group["params"] if each.grad is not None and not optimizer.state.get(each)]
            if group["momentum"] and fresh:
                if group["dampening"]:  # its first step is then not the same as one from zeros
                    return False
                optimizer.state.update({each: {"momentum_buffer": torch.zeros_like(each)} for each in fresh})
    return True
