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
_FIRST_LOSS_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000  # steps without an overflow, after which the loss scale doubles

_CLIP_EPSILON = 1e-6  # what torch's clip_grad_norm_ adds to the norm


class StepDecision(NamedTuple):
    """What to do with one update's gradient, as scalars on the device."""

    norm: Tensor  # before clipping
    divisor: Tensor | None  # undoes the loss scale, and clips
    skipped: Tensor  # 0.0 or 1.0


class GradGuard:
    """Decides from a gradient's norm how to clip it and whether to skip it. Under fp16 it keeps the loss scale."""

    def __init__(self, train: TrainSection, guard: GuardSection, device: torch.device) -> None:
        self.loss_scale: Tensor | None = None
        if train.precision == "fp16":
            self.loss_scale = torch.tensor(_FIRST_LOSS_SCALE, device=device)
        self.sum_scale: Tensor | None = None  # a further factor in this update's gradient, known once it is summed
        self._good_steps = torch.zeros((), device=device)  # since the loss scale last changed

        self._max_norm = train.clip_grad_norm
        self._spike_factor = guard.spike_factor
        self._recent_norms = torch.full((guard.spike_window,), torch.nan, device=device)

        # A Python number is wrapped in a tensor anew by each operation, which a small model's step would notice.
        self._zero = torch.zeros((), device=device)
        self._one = torch.ones((), device=device)
        self._relative_epsilon = torch.tensor(_CLIP_EPSILON / (self._max_norm or 1), device=device)

    @property
    def gradient_scale(self) -> Tensor | None:
        """What the summed gradient has been multiplied by, if anything."""
        if self.loss_scale is None:
            return self.sum_scale
        return self.loss_scale if self.sum_scale is None else self.loss_scale * self.sum_scale

    def decide(self, scaled_norm: Tensor) -> StepDecision:
        """Decide on one update, from the norm of its gradient with the loss scale still in it.

        Call it once for each update, since it also adjusts the loss scale and remembers the norm.
        """
        scale = self.gradient_scale
        norm = scaled_norm if scale is None else scaled_norm / scale
        # Zero times a norm that is not finite is NaN, so this is 1.0 for such a norm and else 0.0.
        skipped = (norm * self._zero).nan_to_num_(1.0)

        divisor = None
        if self._max_norm:
            # (norm + epsilon) / max_norm, in one operation.
            ratio = torch.add(self._relative_epsilon, norm, alpha=1 / self._max_norm)
            divisor = ratio.maximum(self._one)
        if scale is not None:
            divisor = scale if divisor is None else divisor * scale
        if self.loss_scale is not None:
            self._adjust_loss_scale(self.loss_scale, overflowed=skipped.bool())
        if self._spike_factor:
            skipped = skipped.maximum(self._detect_spike(norm, self._spike_factor))
        return StepDecision(norm, divisor, skipped)

    def _adjust_loss_scale(self, scale: Tensor, overflowed: Tensor) -> None:
        """Halve the loss scale after an overflow, and double it after many steps without one."""
        good_steps = torch.where(overflowed, 0, self._good_steps + 1)
        grows = good_steps >= _GROWTH_INTERVAL
        self.loss_scale = torch.where(overflowed, scale / 2, torch.where(grows, scale * 2, scale))
        self._good_steps = torch.where(grows, 0, good_steps)

    def _detect_spike(self, norm: Tensor, factor: float) -> Tensor:
        """Return 1.0 if `norm` is over `factor` times the median of the recent norms, and else 0.0. Remember it."""
        recent = self._recent_norms
        window = len(recent)
        # Unknown norms are NaN and sort last, so the median comes without a read or a nondeterministic kernel.
        known = recent.isfinite().sum()
        middle = (known // 2).clamp(max=window - 1)
        median = recent.sort().values.gather(0, middle.view(1))[0]

        # Spikes are remembered too: a lasting change of level is accepted after half a window.
        with_this_norm = torch.cat([recent[1:], norm.view(1)])
        self._recent_norms = torch.where(norm.isfinite(), with_this_norm, recent)

        knows_enough = known >= window // 2
        is_spike = knows_enough & (median > 0) & (norm > factor * median)
        return is_spike.float()

    def state_dict(self) -> dict[str, Tensor | None]:
        return {"loss_scale": self.loss_scale, "good_steps": self._good_steps, "recent_norms": self._recent_norms}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The precision and the window may have changed since the state was saved.
        if self.loss_scale is not None and state["loss_scale"] is not None:
            self.loss_scale.copy_(state["loss_scale"])
            self._good_steps.copy_(state["good_steps"])
        kept = min(len(self._recent_norms), len(state["recent_norms"]))
        self._recent_norms[-kept:] = state["recent_norms"][-kept:]


def gradient_norm(parameters: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return the norm of these parameters' gradients, taken as one vector."""
    gradients = _gradients_of(parameters)
    if not gradients:
        return torch.zeros((), device=device)
    values = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    norm: Tensor = torch.linalg.vector_norm(torch.stack(foreach_norm(values)))
    return norm.float()


def step_optimizer(optimizer: Optimizer, decision: StepDecision, step: Callable[[], Any] | None = None) -> None:
    """Step an optimizer as decided. If `step` is given, it is called in place of the optimizer's own method."""
    if step is None:
        step = optimizer.step
    parameters = parameters_of(optimizer)
    if not parameters:  # all of its parameters are frozen
        return

    if optimizer.defaults.get("fused") and _prepare_for_skip(optimizer):
        # Offloaded weights are on another device than the decision.
        _step_fused(optimizer, decision, step, parameters[0].device)
    elif not decision.skipped.item():
        divide_gradients(parameters, decision.divisor)
        step()


def _step_fused(optimizer: Optimizer, decision: StepDecision, step: Callable[[], Any], device: torch.device) -> None:
    """Leave the division and the skip to the optimizer's kernel, by the two attributes that torch's GradScaler sets."""
    attributes = vars(optimizer)
    divisor = None if decision.divisor is None else decision.divisor.to(device)
    attributes.update(grad_scale=divisor, found_inf=decision.skipped.to(device))
    try:
        step()
    finally:
        del attributes["grad_scale"]
        del attributes["found_inf"]


def _prepare_for_skip(optimizer: Optimizer) -> bool:
    """Make it safe for a fused optimizer to skip its next step by itself. Return False if that cannot be done.

    Fused SGD leaves its momentum uninitialised when its first step is skipped, so the momentum is started from zeros.
    """
    if not isinstance(optimizer, SGD):
        return True
    for group in optimizer.param_groups:
        if not group["momentum"]:
            continue
        for parameter in group["params"]:
            is_first_step = parameter.grad is not None and not optimizer.state.get(parameter)
            if not is_first_step:
                continue
            if group["dampening"]:  # its first step is then not the same as one from zeros
                return False
            optimizer.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
    return True


def divide_gradients(parameters: Sequence[Tensor], divisor: Tensor | None) -> None:
    """Divide these parameters' gradients in place."""
    gradients = _gradients_of(parameters)
    if divisor is not None and gradients:
        foreach_div_(gradients, divisor.to(gradients[0].device))


def _gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
