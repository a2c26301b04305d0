"""Adam's fused kernel, called directly. On a small model, `step` takes longer to get ready than the kernel to run.

The optimizer still owns the state and the settings, and the result is the same bit for bit.
"""

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from runner.optim.optimizers import parameters_of
from runner.runtime.torch_internals import fused_adam_kernel, has_step_hooks


class _Group:
    def __init__(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        states = [optimizer.state[parameter] for parameter in parameters]
        self.means, self.squares = [state["exp_avg"] for state in states], [state["exp_avg_sq"] for state in states]
        self.all_steps = torch.stack([state["step"] for state in states])  # so that one addition advances them all
        self.steps = list(self.all_steps)
        for state, step in zip(states, self.steps, strict=True):
            state["step"] = step


class FusedAdam:
    """Steps a fused `Adam` or `AdamW` through its kernel, whenever that gives the same result."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._groups: list[_Group] = []

    def step(self, divisor: Tensor | None, skipped: Tensor) -> bool:
        """Make the step, unless it is one that the optimizer's own `step` must make. Return whether it was made."""
        optimizer = self._optimizer
        gradients = [[each.grad for each in group["params"]] for group in optimizer.param_groups]
        if any(each is None for group in gradients for each in group) or not self._is_ready():
            return False
        applied = torch.logical_not(skipped)
        for group, held, own in zip(optimizer.param_groups, self._groups, gradients, strict=True):
            held.all_steps.add_(applied)
            kernel = fused_adam_kernel(group["decoupled_weight_decay"])
            with torch.no_grad():
                kernel(
                    *(group["params"], own, held.means, held.squares, [], held.steps),
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=group["maximize"],
                    grad_scale=divisor,
                    found_inf=skipped,
                )
        return True

    def _is_ready(self) -> bool:
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        watched = has_step_hooks(optimizer) or "step" in vars(optimizer)
        if type(optimizer) not in (Adam, AdamW) or watched:
            return False
        if self._groups and optimizer.state[groups[0]["params"][0]].get("step") is self._groups[0].steps[0]:
            return len(groups) == len(self._groups)
        plain = all(group["fused"] and group["params"] and not group["amsgrad"] for group in groups)
        parameters = parameters_of(optimizer)
        if not plain or not all(each.dtype == torch.float32 and optimizer.state.get(each) for each in parameters):
            return False
        self._groups = [_Group(optimizer, group["params"]) for group in groups]
        return True
