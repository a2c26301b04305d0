"""Adam's fused kernel, called directly. On a small model, `step` takes longer to get ready than the kernel to run.

The optimizer still owns the state and the settings, and the result is the same bit for bit.
"""

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from runner.optim.optimizers import parameters_of
from runner.runtime.torch_internals import fused_adam_kernel, has_step_hooks


class _GroupState:
    """The optimizer's state for one parameter group, in the lists that the kernel takes."""

    def __init__(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        states = [optimizer.state[parameter] for parameter in parameters]
        self.exp_avgs = [state["exp_avg"] for state in states]
        self.exp_avg_sqs = [state["exp_avg_sq"] for state in states]

        # The step counts become views of one tensor, so that one addition advances them all.
        self.stacked_steps = torch.stack([state["step"] for state in states])
        self.steps = list(self.stacked_steps)
        for state, step in zip(states, self.steps, strict=True):
            state["step"] = step


class FusedAdam:
    """Steps a fused `Adam` or `AdamW` through its kernel, whenever that gives the same result."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._group_states: list[_GroupState] = []

    def step(self, divisor: Tensor | None, skipped: Tensor) -> bool:
        """Make the step and return True, or return False if the optimizer's own `step` must make it.

        Args:
            divisor: What the gradients are divided by, if anything.
            skipped: 1.0 to leave the weights and the state as they are, and else 0.0.
        """
        groups = self._optimizer.param_groups
        gradients_by_group = []
        for group in groups:
            gradients = [parameter.grad for parameter in group["params"]]
            if any(gradient is None for gradient in gradients):
                return False
            gradients_by_group.append(gradients)
        if not self._prepare():
            return False

        applied = torch.logical_not(skipped)
        for group, state, gradients in zip(groups, self._group_states, gradients_by_group, strict=True):
            state.stacked_steps.add_(applied)
            kernel = fused_adam_kernel(group["decoupled_weight_decay"])
            with torch.no_grad():
                kernel(
                    group["params"],
                    gradients,
                    state.exp_avgs,
                    state.exp_avg_sqs,
                    [],  # amsgrad's maxima
                    state.steps,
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

    def _prepare(self) -> bool:
        """Collect the optimizer's state if that is not done yet, and return whether the kernel can make the step."""
        optimizer = self._optimizer
        groups = optimizer.param_groups
        if type(optimizer) not in (Adam, AdamW):
            return False
        if has_step_hooks(optimizer) or "step" in vars(optimizer):  # a hook or a wrapper waits for a call of `step`
            return False
        if self._has_current_state():
            return len(groups) == len(self._group_states)

        for group in groups:
            if not group["fused"] or not group["params"] or group["amsgrad"]:
                return False
        for parameter in parameters_of(optimizer):
            # The optimizer's own first step makes the state.
            if parameter.dtype != torch.float32 or not optimizer.state.get(parameter):
                return False
        self._group_states = [_GroupState(optimizer, group["params"]) for group in groups]
        return True

    def _has_current_state(self) -> bool:
        """Return whether the collected tensors are still the optimizer's. Loading a state replaces them."""
        if not self._group_states:
            return False
        first_parameter = self._optimizer.param_groups[0]["params"][0]
        return self._optimizer.state[first_parameter].get("step") is self._group_states[0].steps[0]
