"""Between the gradients and the weights: loss scaling, clipping, skipping a bad update, and the optimizer's step.

All of it is decided on the device. A fused optimizer takes the decision as tensors, so the host never waits for it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from runner.config.schema import GuardSection, TrainSection
from runner.optim.optimizers import parameters_of
from runner.runtime.torch_internals import foreach_div_, foreach_norm

# As torch's GradScaler has them.
_FIRST_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


class StepDecision(NamedTuple):
    """What to do with one update's gradient, as scalars on the device."""

    norm: Tensor  # before clipping
    divisor: Tensor | None  # undoes the loss scale, and clips
    skipped: Tensor  # 0.0 or 1.0


class GradGuard:
    """Decides from a gradient's norm how to clip it and whether to skip it. Under fp16 it keeps the loss scale."""

    def __init__(self, train: TrainSection, guard: GuardSection, device: torch.device) -> None:
        self._clip, self._spike_factor = train.clip_grad_norm, guard.spike_factor
        self.loss_scale = torch.tensor(_FIRST_SCALE, device=device) if train.precision == "fp16" else None
        self._good_steps = torch.zeros((), device=device)
        self._recent = torch.full((guard.spike_window,), torch.nan, device=device)
        # A Python number is wrapped in a tensor anew by each operation, which a small model's step would notice.
        self._zero, self._one = torch.zeros((), device=device), torch.ones((), device=device)
        self._offset = torch.tensor(1e-6 / (self._clip or 1), device=device)  # clip_grad_norm_ adds 1e-6 to the norm

    def decide(self, scaled_norm: Tensor) -> StepDecision:
        scale = self.loss_scale
        norm = scaled_norm if scale is None else scaled_norm / scale
        skipped = (norm * self._zero).nan_to_num_(1.0)
        divisor = torch.add(self._offset, norm, alpha=1 / self._clip).maximum(self._one) if self._clip else None
        if scale is not None:
            divisor = scale if divisor is None else divisor * scale
            self._rescale(scale, skipped.bool())
        if self._spike_factor:
            skipped = skipped.maximum(self._is_spike(norm, self._spike_factor))
        return StepDecision(norm, divisor, skipped)

    def _rescale(self, scale: Tensor, overflowed: Tensor) -> None:
        good_steps = torch.where(overflowed, 0, self._good_steps + 1)
        grows = good_steps >= _GROWTH_INTERVAL
        self.loss_scale = torch.where(overflowed, scale / 2, torch.where(grows, scale * 2, scale))
        self._good_steps = torch.where(grows, 0, good_steps)

    def _is_spike(self, norm: Tensor, factor: float) -> Tensor:
        recent = self._recent
        # Unknown norms are NaN and sort last, so the median comes without a read or a nondeterministic kernel.
        known = recent.isfinite().sum()
        median = recent.sort().values.gather(0, (known // 2).clamp(max=len(recent) - 1).view(1))[0]
        # Spikes are remembered too: a lasting change of level is accepted after half a window.
        self._recent = torch.where(norm.isfinite(), torch.cat([recent[1:], norm.view(1)]), recent)
        return ((known >= len(recent) // 2) & (median > 0) & (norm > factor * median)).float()

    def state_dict(self) -> dict[str, Tensor | None]:
        return {"loss_scale": self.loss_scale, "good_steps": self._good_steps, "recent_norms": self._recent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.loss_scale is not None and state["loss_scale"] is not None:
            self.loss_scale.copy_(state["loss_scale"])
            self._good_steps.copy_(state["good_steps"])
        kept = min(len(self._recent), len(state["recent_norms"]))
        self._recent[-kept:] = state["recent_norms"][-kept:]


def gradient_norm(parameters: Sequence[Tensor], device: torch.device) -> Tensor:
    """The norm of these parameters' gradients, taken as one vector."""
    gradients = _gradients_of(parameters)
    if not gradients:
        return torch.zeros((), device=device)
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    norm: Tensor = torch.linalg.vector_norm(torch.stack(foreach_norm(dense)))
    return norm.float()


def step_optimizer(optimizer: Optimizer, decision: StepDecision, step: Callable[[], Any] | None = None) -> None:
    """Step an optimizer as decided. `step` takes the place of its own method."""
    step = step or optimizer.step
    held = parameters_of(optimizer)
    if not held:  # all of its parameters are frozen
        return
    if optimizer.defaults.get("fused") and _ready_for_skip(optimizer):
        # The same two attributes that torch's GradScaler sets. Offloaded weights are on another device.
        device = held[0].device
        divisor = None if decision.divisor is None else decision.divisor.to(device)
        vars(optimizer).update(grad_scale=divisor, found_inf=decision.skipped.to(device))
        try:
            step()
        finally:
            del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
    elif not decision.skipped.item():
        divide_gradients(held, decision.divisor)
        step()


def divide_gradients(parameters: Sequence[Tensor], divisor: Tensor | None) -> None:
    """Divide these parameters' gradients in place."""
    gradients = _gradients_of(parameters)
    if divisor is not None and gradients:
        foreach_div_(gradients, divisor.to(gradients[0].device))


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
