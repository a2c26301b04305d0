"""The built-in schedules. Each is a function of the step, so there is no state to save or to get wrong."""

import math
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from runner.config.values import any_case

Fraction = Annotated[float, Field(ge=0, le=1)]
Span = Annotated[float, Field(ge=0)]  # below 1, a fraction of the run; else steps


def _in_steps(span: float, total: float) -> float:
    """Return a `Span` as a whole number of steps, and no more than the run's `total`."""
    steps = span * total if span < 1 else span
    return min(total, round(steps))


def _linear(start: float, end: float, fraction: float) -> float:
    """Return the value at this fraction of a straight line from `start` to `end`."""
    return (end - start) * fraction + start


def _cosine(start: float, end: float, fraction: float) -> float:
    """Return the value at this fraction of half a cosine from `start` to `end`."""
    return end + (start - end) / 2.0 * (math.cos(math.pi * fraction) + 1)


class Curve(BaseModel):
    """A learning rate for each step. Its fields are the keys of its section in the config."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def rate(self, peak: float, step: int, total: float) -> float:
        """Return the learning rate of the update that follows `step` finished ones, in a run of `total` steps."""
        raise NotImplementedError

    def unaffected_steps(self, total: float) -> float:
        """Return how many of the first updates would have the same rate in a longer run."""
        return 0

    def needs_total(self) -> bool:
        """Return whether the rates depend on the run's length."""
        return True

    def counts_from_end(self) -> bool:
        """Return whether a phase lasts for a number of steps before the run's end."""
        return False


class Constant(Curve):
    """A linear warm-up, and then the peak."""

    warmup: Span = 0

    def rate(self, peak: float, step: int, total: float) -> float:
        # A count of steps is not cut to the run's length, which may be unknown.
        warmup = round(self.warmup) if self.warmup >= 1 else _in_steps(self.warmup, total)
        if step < warmup:
            return peak * (step + 1) / warmup
        return self._rate_after_warmup(peak, step, warmup, total)

    def unaffected_steps(self, total: float) -> float:
        if self.needs_total():
            return 0
        return math.inf

    def needs_total(self) -> bool:
        return self._warmup_is_fraction()

    def _rate_after_warmup(self, peak: float, step: int, warmup: float, total: float) -> float:
        return peak

    def _warmup_is_fraction(self) -> bool:
        return 0 < self.warmup < 1


class Linear(Constant):
    """A warm-up, and then a straight line down."""

    final_fraction: Fraction = 0.0

    def needs_total(self) -> bool:
        return True

    def _rate_after_warmup(self, peak: float, step: int, warmup: float, total: float) -> float:
        return _linear(peak, peak * self.final_fraction, _fraction_done(step, warmup, total))


class Cosine(Linear):
    """A warm-up, and then half a cosine down."""

    def _rate_after_warmup(self, peak: float, step: int, warmup: float, total: float) -> float:
        return _cosine(peak, peak * self.final_fraction, _fraction_done(step, warmup, total))


class WarmupStableDecay(Linear):
    """A warm-up, the peak, and a straight line down at the end."""

    decay: Span = 0.2

    def counts_from_end(self) -> bool:
        return self.decay >= 1

    def unaffected_steps(self, total: float) -> float:
        if self._warmup_is_fraction():
            return 0
        return total - _in_steps(self.decay, total) + 1

    def _rate_after_warmup(self, peak: float, step: int, warmup: float, total: float) -> float:
        decay_start = max(warmup, total - _in_steps(self.decay, total))
        if step < decay_start:
            return peak
        return _linear(peak, peak * self.final_fraction, _fraction_done(step, decay_start, total))


def _fraction_done(step: int, start: float, total: float) -> float:
    """Return how far `step` is through a phase that lasts from `start` to the end of the run."""
    return (step - start) / max(1, total - start)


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
        last = first / self.final_div_factor
        if self.three_phase:
            return self._interpolate((first, peak, first, last), step, total)
        return self._interpolate((first, peak, last), step, total)

    def momentum(self, step: int, total: float) -> float:
        """Return the momentum of the update that follows `step` finished ones. It falls while the rate rises."""
        high = self.max_momentum
        low = self.base_momentum
        if self.three_phase:
            return self._interpolate((high, low, high, high), step, total)
        return self._interpolate((high, low, high), step, total)

    def _interpolate(self, levels: tuple[float, ...], step: int, total: float) -> float:
        """Return the value at a step, where each phase leads from one of `levels` to the next."""
        anneal = _cosine if self.anneal_strategy == "cos" else _linear
        place = min(step, total - 1)
        start = 0.0
        for phase, end in enumerate(self._phase_ends(total)):
            if place <= end:
                fraction = (place - start) / (end - start) if end > start else 1.0
                return anneal(levels[phase], levels[phase + 1], fraction)
            start = end
        raise AssertionError("the last phase ends with the run")

    def _phase_ends(self, total: float) -> tuple[float, ...]:
        """Return the last step of each phase."""
        rise = self.pct_start * total if self.warmup is None else _in_steps(self.warmup, total)
        if self.three_phase:
            return rise - 1, 2 * rise - 2, total - 1
        return rise - 1, total - 1


CURVES: dict[str, type[Curve]] = {
    "one_cycle": OneCycle,
    "cosine": Cosine,
    "linear": Linear,
    "wsd": WarmupStableDecay,
    "constant": Constant,
}
