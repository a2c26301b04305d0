"""The built-in schedules. Each is a function of the step, so there is no state to save or to get wrong."""

import math
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from runner.config.values import any_case

Fraction = Annotated[float, Field(ge=0, le=1)]
Span = Annotated[float, Field(ge=0)]  # below 1, a fraction of the run; else steps


def _steps(span: float, total: float) -> float:
    return min(total, round(span * total if span < 1 else span))


def _linear(start: float, end: float, part: float) -> float:
    return (end - start) * part + start


def _cosine(start: float, end: float, part: float) -> float:
    return end + (start - end) / 2.0 * (math.cos(math.pi * part) + 1)


class Curve(BaseModel):
    """A learning rate for each step. Its fields are the keys of its section in the config."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def rate(self, peak: float, step: int, total: float) -> float:
        """The learning rate of the update that follows `step` finished ones."""
        raise NotImplementedError

    def unaffected_steps(self, total: float) -> float:
        """How many of the first updates would have the same rate in a longer run."""
        return 0

    def needs_total(self) -> bool:
        return True


class Constant(Curve):
    """A linear warm-up, and then the peak."""

    warmup: Span = 0

    def rate(self, peak: float, step: int, total: float) -> float:
        warmup = round(self.warmup) if self.warmup >= 1 else _steps(self.warmup, total)
        return peak * (step + 1) / warmup if step < warmup else self._after_warmup(peak, step, warmup, total)

    def _after_warmup(self, peak: float, step: int, warmup: float, total: float) -> float:
        return peak

    def unaffected_steps(self, total: float) -> float:
        return 0 if self.needs_total() else math.inf

    def needs_total(self) -> bool:
        return 0 < self.warmup < 1


class Linear(Constant):
    """A warm-up, and then a straight line down."""

    final_fraction: Fraction = 0.0

    def _after_warmup(self, peak: float, step: int, warmup: float, total: float) -> float:
        return _linear(peak, peak * self.final_fraction, (step - warmup) / max(1, total - warmup))

    def needs_total(self) -> bool:
        return True


class Cosine(Linear):
    """A warm-up, and then half a cosine down."""

    def _after_warmup(self, peak: float, step: int, warmup: float, total: float) -> float:
        return _cosine(peak, peak * self.final_fraction, (step - warmup) / max(1, total - warmup))


class WarmupStableDecay(Linear):
    """A warm-up, the peak, and a straight line down at the end."""

    decay: Span = 0.2

    def _after_warmup(self, peak: float, step: int, warmup: float, total: float) -> float:
        start = max(warmup, total - _steps(self.decay, total))
        return peak if step < start else super()._after_warmup(peak, step, start, total)

    def unaffected_steps(self, total: float) -> float:
        return 0 if 0 < self.warmup < 1 else total - _steps(self.decay, total) + 1


class OneCycle(Curve):
    """The values of torch's OneCycleLR, for a run of any length and an optimizer with or without momentum."""

    warmup: Span | None = None  # another way to give pct_start
    pct_start: Fraction = 0.3
    anneal_strategy: Annotated[Literal["cos", "linear"], any_case] = "cos"
    cycle_momentum: bool | None = None
    base_momentum: Fraction = 0.85
    max_momentum: Fraction = 0.95
    div_factor: Annotated[float, Field(gt=0)] = 25.0
    final_div_factor: Annotated[float, Field(gt=0)] = 1e4
    three_phase: bool = False

    def rate(self, peak: float, step: int, total: float) -> float:
        first = peak / self.div_factor
        levels = (first, peak, first) if self.three_phase else (first, peak)
        return self._between((*levels, first / self.final_div_factor), step, total)

    def momentum(self, step: int, total: float) -> float:
        high, low = self.max_momentum, self.base_momentum
        return self._between((high, low, high, high) if self.three_phase else (high, low, high), step, total)

    def _between(self, levels: tuple[float, ...], step: int, total: float) -> float:
        rise = self.pct_start * total if self.warmup is None else _steps(self.warmup, total)
        ends = (rise - 1, 2 * rise - 2, total - 1) if self.three_phase else (rise - 1, total - 1)
        anneal: Callable[[float, float, float], float] = _cosine if self.anneal_strategy == "cos" else _linear
        start, place = 0.0, min(step, total - 1)
        for index, end in enumerate(ends):
            if place <= end:
                return anneal(levels[index], levels[index + 1], (place - start) / (end - start) if end > start else 1.0)
            start = end
        raise AssertionError("the last phase ends with the run")


CURVES: dict[str, type[Curve]] = {
    "one_cycle": OneCycle,
    "cosine": Cosine,
    "linear": Linear,
    "wsd": WarmupStableDecay,
    "constant": Constant,
}
