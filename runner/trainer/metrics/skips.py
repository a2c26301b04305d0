"""Skipped updates: reported, counted, and fatal when there are too many."""

import math
from collections.abc import Iterable
from typing import Any

from runner.config.schema import GuardSection
from runner.runtime import console
from runner.runtime.errors import RunError
from runner.runtime.run_folder import RunFolder

_FEWEST_FOR_A_SHARE = 3  # bad steps at a run's end. Fewer are accidents, however short the run
_SCALE_SEARCH_STEPS = 16  # that the loss scale may need to come down from its first value
_ADVICE = "Look for NaN in the data or the loss, lower optimizer.lr, or raise"


class Skips:
    """Counts and reports skipped updates, and ends a run whose gradients are too often non-finite.

    Args:
        guard: The config's `guard`, which has the limits.
        scaled: Whether the loss is scaled, as it is under fp16.
        folder: The run folder whose history gets the skips. Only rank zero has one.
    """

    def __init__(self, guard: GuardSection, scaled: bool, folder: RunFolder | None) -> None:
        self.count = 0
        self._guard = guard
        self._scaled = scaled
        self._folder = folder
        self._non_finite = 0  # steps with such a gradient
        self._in_a_row = 0  # of those, up to the last
        self._last_bad_step = -1

    def note(self, outcomes: Iterable[tuple[int, bool, float]]) -> None:
        """Take each update's step, whether it was skipped, and its gradient norm."""
        for step, skipped, norm in outcomes:
            if not skipped:
                continue
            self.count += 1
            if math.isfinite(norm):
                self._report(step, "spike", f"its gradient norm, {norm:.3g}, is far above the recent ones")
            else:
                self._note_non_finite(step)
            if self._in_a_row >= self._guard.max_skipped:
                raise RunError(
                    f"Steps {step - self._in_a_row + 1} to {step} all had non-finite gradients. None of them changed "
                    f"the weights, and the checkpoints are kept. {_ADVICE} guard.max_skipped."
                )
            self._check_share(step, fewest=self._guard.max_skipped)

    def check_whole_run(self, steps: int) -> None:
        """Raise if a run that ends after these steps has skipped too large a share of them."""
        self._check_share(steps, fewest=min(steps, _FEWEST_FOR_A_SHARE))

    def _check_share(self, steps: int, fewest: int) -> None:
        counted = self._non_finite - (_SCALE_SEARCH_STEPS if self._scaled else 0)
        if counted >= fewest and counted > self._guard.max_skipped_share * steps:
            raise RunError(
                f"{self._non_finite} of {steps} steps had a non-finite gradient and made no update, so their whole "
                f"batches were left out. {_ADVICE} guard.max_skipped_share."
            )

    def _note_non_finite(self, step: int) -> None:
        explanation = "its gradient is not finite"
        if self._scaled:
            explanation += ", so the loss scale is halved"
        self._report(step, "non-finite", explanation)

        self._non_finite += step != self._last_bad_step
        if step == self._last_bad_step + 1:
            self._in_a_row += 1
        elif step != self._last_bad_step:  # a step with several updates counts once
            self._in_a_row = 1
        self._last_bad_step = step

    def _report(self, step: int, cause: str, explanation: str) -> None:
        console.warn(f"Skipped the update of step {step}: {explanation}.")
        if self._folder:
            self._folder.record("skip", step=step, cause=cause)

    def state_dict(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "non_finite": self._non_finite,
            "in_a_row": self._in_a_row,
            "last_bad_step": self._last_bad_step,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self._non_finite = state["non_finite"]
        self._in_a_row = state["in_a_row"]
        self._last_bad_step = state["last_bad_step"]
