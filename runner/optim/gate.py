"""Between the gradients and the optimizer: loss scaling, clipping, and whether to skip the update.

All of it is decided on the device. A fused optimizer takes the verdict as tensors, so the host never waits for it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.config.schema import Config

# As torch's GradScaler has them.
_FIRST_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


class Verdict(NamedTuple):
    norm: Tensor  # before clipping
    divisor: Tensor | None  # undoes the loss scale, and clips
    skipped: Tensor  # 0.0 or 1.0


class Gate:
    def __init__(self, config: Config, device: torch.device) -> None:
        self._clip, self._spike_factor = config.train.clip_grad_norm, config.guard.spike_factor
        self.loss_scale = torch.tensor(_FIRST_SCALE, device=device) if config.train.precision == "fp16" else None
        self._good_steps = torch.zeros((), device=device)
        self._recent = torch.full((config.guard.spike_window,), torch.nan, device=device)
        # A Python number is wrapped in a tensor anew by each operation, which a small model's step would notice.
        self._zero, self._one = torch.zeros((), device=device), torch.ones((), device=device)
        self._offset = torch.tensor(1e-6 / (self._clip or 1), device=device)  # clip_grad_norm_ adds 1e-6 to the norm

    def decide(self, scaled_norm: Tensor) -> Verdict:
        scale = self.loss_scale
        norm = scaled_norm if scale is None else scaled_norm / scale
        skipped = (norm * self._zero).nan_to_num_(1.0)
        divisor = torch.add(self._offset, norm, alpha=1 / self._clip).maximum(self._one) if self._clip else None
        if scale is not None:
            divisor = scale if divisor is None else divisor * scale
            self._rescale(scale, skipped.bool())
        if self._spike_factor:
            skipped = skipped.maximum(self._is_spike(norm, self._spike_factor))
        return Verdict(norm, divisor, skipped)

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
